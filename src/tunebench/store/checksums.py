"""Says whether the plans and reports are intact, and were made from the present shards.

File times cannot tell: clocks are set back, and copies and checkouts reset them.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from tunebench.files import digest, write_atomically
from tunebench.store.folder import Store

FILE = "tunebench-checksum"
RECORDS = (
    "host.json",
    "ceilings.json",
    "requested/[!.]*.json",
    "budgets/[!.]*.json",
    "sizes/[!.]*.json",
)
DERIVED = "report.html", "report.md", "timings.parquet", "tuned/[!.]*.json"
INDEXES = "index.html", "RESULTS.md"


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _of_files(folder: Path, patterns: Iterable[str]) -> str:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return digest(part for path in paths for part in (bytes(Path(path.name)), _content(path)))


def of_sources(store: Store, host: str) -> str:
    """Of all that a host's plans and reports are made from. A shard never changes."""
    shards = sorted(bytes(path.relative_to(store.root)) for path in store.shard_paths(host))
    return digest([*shards, _of_files(store.root / host, RECORDS).encode()])


def _checksums(store: Store, sources: Mapping[str, str]) -> dict[Path, bytes]:
    hosts = digest(bytes(Path(name)) for name in store.hosts())
    lines = {store.root: f"{hosts} {_of_files(store.root, INDEXES)}\n"}
    for host, checksum in sources.items():
        lines[store.root / host] = f"{checksum} {_of_files(store.root / host, DERIVED)}\n"
    return {folder / FILE: line.encode() for folder, line in lines.items()}


def mark_published(store: Store, sources: Mapping[str, str]) -> None:
    """`sources` has each host's `of_sources` from before its shards were read."""
    for path, line in _checksums(store, sources).items():
        write_atomically(path, line)


def is_published(store: Store, host: str) -> bool:
    expected = _checksums(store, {host: of_sources(store, host)})
    return all(_content(path) == line for path, line in expected.items())
