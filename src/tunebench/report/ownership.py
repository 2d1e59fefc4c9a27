"""Tells the files that tunebench wrote from the user's, so that only its own are replaced.

Ours are known by how they begin, which also holds for one that was cut short. A page ends in its
checksum, which shows whether it was edited since.
"""

import codecs
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from tunebench.devices.identity import Host
from tunebench.errors import ConfigError, PlanError
from tunebench.files import digest
from tunebench.plan.file import Plan
from tunebench.store.folder import Store

HEAD_BYTES = 4096
HTML_OPENING = b"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'sha256-"""
INDEX_OPENING = b"# Results\n\nEach host stands alone: timings are never pooled."
REPORT_PHRASE = b"[report.html](report.html) has the same with plots."
PLAN_OPENING = b'{\n "format_version": 1,\n "model": {\n  "id": '
EXPORT_OPENINGS = b"run_id,host,model,job_backend,", b'[{"run_id":', b"[]\n"
SIGNATURE = re.compile(rb"<!-- tunebench (\w+) -->")
CONTROL_CHARACTER = re.compile(rb"[\x00-\x08]")


def _head(path: Path) -> bytes:
    """Without what Git or an editor on Windows may have added."""
    with path.open("rb") as file:
        return file.read(HEAD_BYTES).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def _is_blank(path: Path) -> bool:
    """Whether it holds only zeros, as a file may after a power cut."""
    with path.open("rb") as file:
        return not any(block.strip(b"\0") for block in iter(partial(file.read, 1 << 20), b""))


def _opens_with(path: Path, *openings: bytes) -> bool:
    head = _head(path)
    return any(head.startswith(each) or each.startswith(head) for each in openings)


def _is_noise(head: bytes) -> bool:
    """Whether it is text in no encoding, and so nobody's page."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    undecodable = "\N{REPLACEMENT CHARACTER}" in head.decode(errors="replace")
    return head.startswith(bytes(4)) or (undecodable and bool(CONTROL_CHARACTER.search(head)))


def _checksum(page: bytes) -> bytes:
    """Blind to white space, which Git and editors change."""
    return digest(page.removeprefix(codecs.BOM_UTF8).split()).encode()


def signed(page: str) -> bytes:
    content = page.encode()
    return b"%b\n<!-- tunebench %b -->\n" % (content, _checksum(content))


def _is_page(opening: bytes, path: Path) -> bool:
    head, parts = _head(path), SIGNATURE.split(path.read_bytes(), maxsplit=1)
    if parts[1:] and b"\0" not in parts[0]:
        return parts[1] == _checksum(parts[0] + parts[2])
    return _opens_with(path, opening) or REPORT_PHRASE in head or _is_noise(head)


def _is_plan(path: Path) -> bool:
    if _head(path).lstrip().startswith(b"{"):  # A model's gigabytes are not read.
        with suppress(PlanError):
            return bool(Plan.read(path))
    return _opens_with(path, PLAN_OPENING)


def _check(path: Path, is_ours: Callable[[Path], bool], what: str, advice: str) -> None:
    try:
        if not path.exists() or (path.is_file() and (is_ours(path) or _is_blank(path))):
            return
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    raise ConfigError(f"{path} exists and is not {what}, so it will not be replaced. {advice}")


def check_pages(store: Store, hosts: Iterable[Host]) -> None:
    """Refuses if publishing these hosts would replace a page of the user's."""
    openings = {store.root / "index.html": HTML_OPENING, store.root / "RESULTS.md": INDEX_OPENING}
    for host in hosts:
        openings[store.root / host.name / "report.html"] = HTML_OPENING
        openings[store.root / host.name / "report.md"] = f"# {host.title}\n\nMeasured ".encode()
    advice = "Move it away, or choose another results folder."
    for path, opening in openings.items():
        _check(path, partial(_is_page, opening), "a report as tunebench wrote it", advice)


def check_plan_file(path: Path) -> None:
    _check(path, _is_plan, "a tunebench plan", "Choose another output, or move it away.")


def check_export_file(path: Path) -> None:
    advice = "Export to another file, or move it away."
    _check(path, lambda path: _opens_with(path, *EXPORT_OPENINGS), "an earlier export", advice)
