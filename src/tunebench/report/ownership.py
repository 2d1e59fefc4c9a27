"""Tells the files that tunebench wrote from the user's, so that only its own are replaced.

Ours are known by how they begin, which also holds for one that was cut short. A page ends in its
checksum, which shows whether it was edited since.
"""

import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from tunebench.devices.identity import Host
from tunebench.errors import ConfigError, PlanError
from tunebench.files import digest
from tunebench.plan.file import Plan
from tunebench.store.folder import Store

HEAD_LENGTH = 4096
HTML_OPENING = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'sha256-"""
INDEX_OPENING = "# Results\n\nEach host stands alone: timings are never pooled."
REPORT_PHRASE = "[report.html](report.html) has the same with plots."
PLAN_OPENINGS = [f'{{\n "format_version": {n},\n "model": {{\n  "id": ' for n in (1, 2)]
EXPORT_OPENINGS = "run_id,host,model,job_backend,", '[{"run_id":', "[]\n"
SIGNATURE = re.compile(r"<!-- tunebench (\w+) -->")


def _text(path: Path, length: int = -1) -> str:
    """Without the mark and the line ends that Git or an editor on Windows may have added."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(length)


def _is_blank(path: Path) -> bool:
    """Whether it holds only zeros, as a file may after a power cut."""
    with path.open("rb") as file:
        return not any(block.strip(b"\0") for block in iter(partial(file.read, 1 << 20), b""))


def _opens_with(path: Path, *openings: str) -> bool:
    head = _text(path, HEAD_LENGTH)
    return any(head.startswith(each) or each.startswith(head) for each in openings)


def _is_noise(content: bytes) -> bool:
    """Whether it is too random to be anybody's page. Text of this length always compresses."""
    return content.startswith(bytes(4)) or 1024 <= len(content) <= len(zlib.compress(content))


def _checksum(page: str) -> str:
    """Blind to white space, which Git and editors change."""
    return digest(page.encode().split())


def signed(page: str) -> bytes:
    return f"{page}\n<!-- tunebench {_checksum(page)} -->\n".encode()


def _is_page(opening: str, path: Path) -> bool:
    page, *signature_and_rest = SIGNATURE.split(_text(path), maxsplit=1)
    if signature_and_rest and "\0" not in page:
        signature, rest = signature_and_rest
        return signature == _checksum(page + rest)
    is_ours = _opens_with(path, opening) or REPORT_PHRASE in page[:HEAD_LENGTH]
    return is_ours or _is_noise(path.read_bytes())


def _is_plan(path: Path) -> bool:
    if _text(path, HEAD_LENGTH).lstrip().startswith("{"):  # A model's gigabytes are not read.
        with suppress(PlanError):
            return bool(Plan.read(path))
    return _opens_with(path, *PLAN_OPENINGS)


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
        openings[store.root / host.name / "report.md"] = f"# {host.title}\n\nMeasured "
    advice = "Move it away, or choose another results folder."
    for path, opening in openings.items():
        _check(path, partial(_is_page, opening), "a report as tunebench wrote it", advice)


def check_plan_file(path: Path) -> None:
    _check(path, _is_plan, "a tunebench plan", "Choose another output, or move it away.")


def check_export_file(path: Path) -> None:
    advice = "Export to another file, or move it away."
    _check(path, lambda path: _opens_with(path, *EXPORT_OPENINGS), "an earlier export", advice)
