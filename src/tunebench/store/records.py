"""The small files beside a host's shards: what the host is, and what was last asked of it.

A damaged one is read from its copy in a shard or plan, or else counts as absent.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tunebench.config.settings import Budget
from tunebench.devices.identity import Host
from tunebench.errors import PlanError, ShardError
from tunebench.files import write_json
from tunebench.ir.precision import Math
from tunebench.names import counts_tokens, id_of
from tunebench.plan.file import Plan
from tunebench.store.folder import Store, read_record
from tunebench.store.rows import Job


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


def _plans(store: Store, host: str) -> Iterator[Plan]:
    for path in sorted((store.root / host).glob("tuned/[!.]*.json")):
        with suppress(PlanError):
            yield from Plan.read(path).workloads


def write_host(store: Store, host: Host) -> None:
    write_json(store.root / host.name / "host.json", host)


def read_host(store: Store, name: str) -> Host:
    path = store.root / name / "host.json"
    if host := read_record(path, Host) or next((plan.host for plan in _plans(store, name)), None):
        return host
    for shard in store.finished_shards(name, "*"):
        if shard.header.host_json:
            return msgspec.json.decode(shard.header.host_json, type=Host)
    raise ShardError(
        f"{path} is missing or damaged, and no plan or shard has a copy. Tune again on that host, "
        "which keeps its measurements, or move its folder away."
    )


def write_ceilings(store: Store, host: str, ceilings: Ceilings) -> None:
    write_json(store.root / host / "ceilings.json", ceilings)


def read_ceilings(store: Store, host: str) -> Ceilings | None:
    return read_record(store.root / host / "ceilings.json", Ceilings)


def ceilings_are_damaged(store: Store, host: str) -> bool:
    return (store.root / host / "ceilings.json").exists() and not read_ceilings(store, host)


def budget_path(store: Store, host: str, model: str) -> Path:
    """A model's sizes share one. A decoder has one for each prompt and generation."""
    return store.root / host / "budgets" / f"{model if counts_tokens(model) else id_of(model)}.json"


def budgeted_models(store: Store, host: str) -> list[str]:
    return sorted(path.stem for path in (store.root / host).glob("budgets/[!.]*.json"))


def has_budget(store: Store, host: str, model: str, budget: Budget) -> bool:
    return read_record(budget_path(store, host, model), Budget) == budget


def write_budget(store: Store, host: str, model: str, budget: Budget) -> None:
    if not has_budget(store, host, model, budget):
        write_json(budget_path(store, host, model), budget)


def read_budget(store: Store, host: str, model: str) -> Budget:
    """The last one that a tune was given for this model. Losing it changes what `load` runs."""
    path = budget_path(store, host, model)
    if not path.exists():
        return Budget()
    plans = _plans(store, host)
    copies = (x.budget for x in plans if budget_path(store, host, x.model.full_name) == path)
    if budget := read_record(path, Budget) or next(copies, None):
        return budget
    raise ShardError(
        f"{path} is damaged, and no plan has a copy. Tune {model} with its objective and limits "
        "again, or delete that file to do without them."
    )


def mend_records(store: Store, host: str) -> None:
    """Writes again the damaged ones that have a copy."""
    if not read_record(store.root / host / "host.json", Host):
        write_json(store.root / host / "host.json", read_host(store, host))
    for model in budgeted_models(store, host):
        write_budget(store, host, model, read_budget(store, host, model))


def write_requests(store: Store, host: str, model: str, requests: list[Request]) -> None:
    write_json(store.root / host / "requested" / f"{model}.json", requests)


def requests_of(store: Store, host: str, model: str) -> list[Request] | None:
    return read_record(store.root / host / "requested" / f"{model}.json", list[Request])


def read_requests(store: Store, host: str) -> list[Request]:
    paths = sorted((store.root / host).glob("requested/[!.]*.json"))
    return [request for path in paths for request in read_record(path, list[Request]) or ()]
