"""The small files beside a host's shards: what the host is, and what was last asked of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from tunebench.errors import ShardError
from tunebench.files import write_json
from tunebench.host.identity import Host
from tunebench.ledger.rows import Job
from tunebench.ledger.store import Store

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """A job of the latest run, with the fingerprint it was to have. Reports list the unmet."""

    job: Job
    fingerprint: dict[str, str | None]
    impossible: str | None = None
    """Why this host cannot run it at all."""


def _read(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.MsgspecError) as error:
        raise ShardError(
            f"Cannot read {path} ({error}). Delete it and tune again on that host."
        ) from error


def write_host(store: Store, host: Host) -> None:
    write_json(store.root / host.name / "host.json", host)


def read_host(store: Store, name: str) -> Host:
    return _read(store.root / name / "host.json", Host)


def write_requests(store: Store, host: str, model: str, requests: list[Request]) -> None:
    write_json(store.root / host / "requested" / f"{model}.json", requests)


def read_requests(store: Store, host: str) -> list[Request]:
    paths = sorted((store.root / host / "requested").glob("*.json"))
    return [request for path in paths for request in _read(path, list[Request])]
