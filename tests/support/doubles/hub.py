"""A Hugging Face Hub that answers the real client from memory, with no socket."""

import hashlib
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

import httpx2

COMMIT = "c" * 40


@dataclass
class Hub:
    """It has one repository, some/model."""

    files: dict[str, bytes] = field(default_factory=dict)
    commit: str = COMMIT
    withheld: str | None = None
    """A file that is listed, and whose download fails."""
    gated: bool = False
    reachable: bool = True
    downloads: list[str] = field(default_factory=list)
    requests: int = 0

    def client(self):
        return httpx2.Client(transport=httpx2.MockTransport(self._answer))

    def _answer(self, request):
        self.requests += 1
        if not self.reachable:
            raise httpx2.ConnectError("no network")
        path = unquote(request.url.path)
        asked = re.fullmatch(r"(?:/api/models)?/some/model(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not asked:
            return _refusal(401, "RepoNotFound")
        action, revision, name = asked.groups()
        if revision not in (None, "main", "v2", self.commit):
            return _refusal(404, "RevisionNotFound")
        if action != "resolve":  # The files of a gated repository are listed to anyone.
            siblings = [{"rfilename": name} for name in self.files]
            info = {"id": "some/model", "sha": self.commit, "siblings": siblings}
            return httpx2.Response(200, json=info)
        if self.gated:
            return _refusal(401, "GatedRepo")
        if name == self.withheld:
            return httpx2.Response(403)
        if name not in self.files:
            return _refusal(404, "EntryNotFound")
        content = self.files[name]
        self.downloads += [name] * (request.method == "GET")
        headers = {"X-Repo-Commit": self.commit, "ETag": hashlib.sha256(content).hexdigest()}
        return httpx2.Response(200, headers=headers, content=content)


def _refusal(status, code):
    return httpx2.Response(status, headers={"X-Error-Code": code, "X-Repo-Commit": COMMIT})
