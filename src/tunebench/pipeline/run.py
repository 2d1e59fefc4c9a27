"""One start of the workflow: its settings, its hosts, and the folder where its jobs meet."""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from tunebench.backends import BACKENDS
from tunebench.config.settings import Budget, ModelSettings, Settings
from tunebench.devices.cards import Card
from tunebench.devices.identity import Host
from tunebench.devices.tiers import Target
from tunebench.engines import is_peer
from tunebench.errors import SourceMissingError
from tunebench.output import say
from tunebench.plan.fingerprint import Fingerprint
from tunebench.store.folder import Store
from tunebench.store.records import read_budget
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND, Job

T = TypeVar("T")
COMPILING_SHARE = 0.25
RULES = {PLAN_BACKEND: "confirm", MIXED_BACKEND: "mix"}


@dataclass(frozen=True)
class LocalHost:
    """A host as found on this machine."""

    host: Host
    cards: tuple[Card, ...]
    """Interchangeable, and none for the CPU."""
    target: Target | None
    environments: dict[str, Fingerprint]
    """The device and the libraries, for each backend that is to run here."""

    @property
    def device(self) -> str:
        return "cuda" if self.cards else "cpu"

    @property
    def confirms(self) -> bool:
        """Whether plans are made here, which they are not if only peers run."""
        return not all(map(is_peer, self.environments))

    def conditions(self, settings: Settings) -> Fingerprint:
        """What its ceilings depend on."""
        ours = (fields for name, fields in self.environments.items() if name in BACKENDS)
        merged = {name: value for fields in ours for name, value in fields.items()}
        return merged if self.cards else merged | {"threads": str(settings.threads)}


@dataclass(frozen=True)
class Run:
    id: str
    settings: Settings
    local_hosts: tuple[LocalHost, ...]
    pid: int | None
    """Snakemake's: the load of its descendants is the run's own. None for a cluster's target."""
    models: tuple[str, ...] = ()
    """The ids of those that were not skipped from the start."""
    due_jobs: int = 0
    only_retries: bool = False
    """Whether some work is up to date, and all that is due was skipped or failed last time."""

    @property
    def on_a_cluster(self) -> bool:
        return self.pid is None

    @property
    def hosts_at_most(self) -> int:
        """Those with plans, of the whole start, in which this run may be one target's."""
        return max(sum(local.confirms for local in self.local_hosts), len(self.settings.targets))

    @property
    def compile_seconds(self) -> float:
        """The part of the time budget that goes to compiling ahead."""
        return (self.settings.time_budget or inf) * COMPILING_SHARE

    @property
    def job_seconds(self) -> float:
        """Each job's part of the time budget."""
        return (self.settings.time_budget or inf) * (1 - COMPILING_SHARE) / max(1, self.due_jobs)

    @property
    def store(self) -> Store:
        return Store(Path(self.settings.results))

    def local_host(self, host: str) -> LocalHost:
        return next(local for local in self.local_hosts if local.host.name == host)

    def sets_budget(self, local: LocalHost, model: str) -> bool:
        """A run with no budget leaves the stored one, and so does a run of peers alone."""
        asked = model in {each.full_name for each in self.settings.models}
        has_plan = self.store.plan_path(local.host.name, model).exists()
        return asked and self.settings.budget != Budget() and (local.confirms or not has_plan)

    def budget_for(self, host: str, model: str) -> Budget:
        if self.sets_budget(self.local_host(host), model):
            return self.settings.budget
        return read_budget(self.store, host, model)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


@dataclass(frozen=True)
class Receipt:
    outcome: Literal["ok", "current", "skipped", "failed"]
    reason: str | None = None
    excused: bool = False
    """Whether it was skipped because `fit_host` allows that."""


@dataclass(frozen=True)
class RunFolder:
    """The paths that the rules declare. Each target has a folder, and a run, of its own."""

    root: Path

    @cached_property
    def run(self) -> Run:
        return self.read(self.root / "run.json", Run)

    def output(self, rule: str, name: str, suffix: str = "json") -> Path:
        return self.root / rule / f"{name}.{suffix}"

    def receipt(self, job: Job) -> Path:
        return self.output(RULES.get(job.backend, "measure"), job.key)

    def receipts(self) -> list[Path]:
        folders = [self.root / rule for rule in ("measure", *RULES.values())]
        return [path for folder in folders for path in sorted(folder.rglob("*.json"))]

    @staticmethod
    def read(path: Path, kind: type[T]) -> T:
        return msgspec.json.decode(path.read_bytes(), type=kind)


def skip_absent(model: ModelSettings, run: Run, error: SourceMissingError, part: str = "") -> None:
    """Say that the model is skipped, or refuse to go on where that was not allowed."""
    if not run.settings.skip_missing:
        advice = " To tune the others, pass --skip-missing." * (len(run.settings.ids) > 1)
        raise SourceMissingError(f"Model {model.id}: {error}{advice}") from error
    say(f"Skipping {part}{model.full_name}: {error}")
