"""The small files beside a host's shards: what the host is, and what was last asked of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from tunebench.errors import ShardError
from tunebench.files import write_json
from tunebench.graph.precision import Math
from tunebench.host.identity import Host
from tunebench.ledger.rows import Job
from tunebench.ledger.store import Store
from tunebench.settings import Budget

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """A job of the latest run, with the fingerprint it was to have. Reports list the unmet."""

    job: Job
    fingerprint: dict[str, str | None]
    impossible: str | None = None
    """Why this host cannot run it at all."""


@dataclass(frozen=True)
class Ceilings:
    """The most that a host was seen to do: on a large copy, and on a large matrix product."""

    gib_per_s: float
    tflop_per_s: dict[Math, float]
    measured_at: str
    fingerprint: dict[str, str | None]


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


def write_ceilings(store: Store, host: str, ceilings: Ceilings) -> None:
    write_json(store.root / host / "ceilings.json", ceilings)


def read_ceilings(store: Store, host: str) -> Ceilings | None:
    path = store.root / host / "ceilings.json"
    return _read(path, Ceilings) if path.exists() else None


def write_budget(store: Store, host: str, model: str, budget: Budget) -> None:
    if budget != read_budget(store, host, model):
        write_json(store.root / host / "budgets" / f"{model}.json", budget)


def read_budget(store: Store, host: str, model: str) -> Budget:
    """What the config asked of this model when it was last tuned."""
    path = store.root / host / "budgets" / f"{model}.json"
    return _read(path, Budget) if path.exists() else Budget()


def write_requests(store: Store, host: str, model: str, requests: list[Request]) -> None:
    write_json(store.root / host / "requested" / f"{model}.json", requests)


def read_requests(store: Store, host: str) -> list[Request]:
    paths = sorted((store.root / host / "requested").glob("*.json"))
    return [request for path in paths for request in _read(path, list[Request])]
