"""One start of the workflow: its settings, its hosts, and the folder where its jobs meet."""

import os
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from math import inf
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from tunebench.backends import BACKENDS
from tunebench.config.settings import Budget, ModelSettings, Settings
from tunebench.devices.base import DeviceKind
from tunebench.devices.cards import Card
from tunebench.devices.guards import QuietGuard, foreign_load
from tunebench.devices.identity import Host
from tunebench.devices.tiers import Target
from tunebench.engines.base import Subject
from tunebench.errors import ConfigError, LimitError, SourceError
from tunebench.frontends import open_network
from tunebench.frontends.gguf_file import GgufFile, read_gguf
from tunebench.frontends.network import Network, Workload, every_size
from tunebench.frontends.sources import Source, resolve
from tunebench.names import full_name, tokens_in
from tunebench.plan.fingerprint import Fingerprint
from tunebench.store.folder import Store
from tunebench.store.records import read_budget
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND, Job, is_peer

T = TypeVar("T")
COMPILING_SHARE = 0.25


def rule_of(job: Job) -> str:
    return {PLAN_BACKEND: "confirm", MIXED_BACKEND: "mix"}.get(job.backend, "measure")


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
    def device(self) -> DeviceKind:
        return "cuda" if self.cards else "cpu"

    @property
    def makes_plans(self) -> bool:
        """False if only peers run here."""
        return not all(map(is_peer, self.environments))

    def ceiling_conditions(self, settings: Settings) -> Fingerprint:
        """What its ceilings depend on."""
        ours = (fields for name, fields in self.environments.items() if name in BACKENDS)
        merged = {name: value for fields in ours for name, value in fields.items()}
        return merged if self.cards else merged | {"threads": str(settings.threads)}


@dataclass(frozen=True)
class RunModel:
    """A model of the config, with its sources resolved. There is one for each workload."""

    settings: ModelSettings
    source: Source
    twins: tuple[Source, ...] = ()
    """The same model as GGUF files."""
    workload: str | None = None
    """The label in its full name, if that has one."""

    @classmethod
    def of(cls, settings: ModelSettings) -> "RunModel":
        source, *twins = (resolve(x, download=False) for x in (settings.source, *settings.gguf))
        return cls(settings, source, tuple(twins))

    @property
    def id(self) -> str:
        return self.settings.id

    @property
    def full_name(self) -> str:
        return full_name(self.id, self.workload, self.named_by_size)

    @property
    def tokens(self) -> int | None:
        """Of a decoder's prompt or generation."""
        return tokens_in(self.workload)

    @property
    def named_by_size(self) -> bool:
        return bool(self.workload) and not self.tokens

    @property
    def sizes(self) -> list[Workload]:
        """As the config lists them. A model that is scheduled has one."""
        asked = self.settings
        return every_size(asked.sequence_length, asked.image_size, asked.dimensions)

    @property
    def is_gguf(self) -> bool:
        return self.source.format == "gguf"

    @property
    def gguf_files(self) -> list[GgufFile]:
        """Those that are present, its own first."""
        sources = (self.source, *self.twins) if self.is_gguf else self.twins
        return [_header(each.path, each.path.stat().st_mtime_ns) for each in sources if each.file]

    @cached_property
    def why_only_peers(self) -> str | None:
        """Of a GGUF source that we cannot run. Where the file is damaged, this raises."""
        if not (self.is_gguf and self.source.file):
            return None
        path = self.gguf_files[0].path
        try:
            self.network().graph(Workload.from_label(self.workload))
        except (SourceError, ConfigError, LimitError) as error:
            # Results keep the reason, and name no folder.
            return str(error).replace(str(path), "the file").partition(". ")[0].rstrip(".")
        return None

    def network(self) -> Network:
        asked = self.settings
        return open_network(self.source, task=asked.task, architecture=asked.architecture)

    def open(self) -> tuple[Network, Subject]:
        """Builds the graph at the configured sizes, which reads and checks every tensor."""
        network, (size,), tokens = self.network(), self.sizes, Workload.from_label(self.workload)
        asked = replace(
            size,
            prompt_tokens=tokens.prompt_tokens,
            generated_tokens=tokens.generated_tokens,
            depth=tokens.depth,
        )
        workload, file = network.complete(asked), self.source.path if self.source.file else None
        module = Path(self.settings.module) if self.settings.module else network.upstream
        return network, Subject(network.graph(workload), workload, network.export or file, module)


@cache
def _header(path: Path, changed_ns: int) -> GgufFile:
    return read_gguf(path)


@dataclass(frozen=True)
class Run:
    id: str
    settings: Settings
    models: tuple[RunModel, ...]
    pid: int | None
    """Snakemake's: the load of its descendants is the run's own. None for a cluster's target."""
    local_hosts: tuple[LocalHost, ...] = ()
    present: tuple[str, ...] = ()
    """The full names of the models that were not skipped from the start."""
    due_jobs: int = 0
    only_retries: bool = False
    """Whether some work is up to date, and all that is due was skipped or failed last time."""

    @property
    def on_a_cluster(self) -> bool:
        return self.pid is None

    @property
    def hosts_at_most(self) -> int:
        """The most hosts that can get a plan, counting the other targets of a cluster."""
        return max(sum(local.makes_plans for local in self.local_hosts), len(self.settings.targets))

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

    @property
    def guard(self) -> QuietGuard:
        load = partial(foreign_load, self.pid or os.getpid())
        return QuietGuard(self.settings.max_load, self.settings.max_wait, load)

    def model(self, name: str) -> RunModel:
        return next(model for model in self.models if model.full_name == name)

    def local_host(self, host: str) -> LocalHost:
        return next(local for local in self.local_hosts if local.host.name == host)

    def sets_budget(self, local: LocalHost, model: str) -> bool:
        """A run with no budget leaves the stored one, and so does a run of peers alone."""
        asked = any(model in (x.full_name, x.named_by_size and x.id) for x in self.models)
        has_plan = self.store.plan_path(local.host.name, model).exists()
        return asked and self.settings.budget != Budget() and (local.makes_plans or not has_plan)

    def budget_for(self, host: str, model: str) -> Budget:
        if self.sets_budget(self.local_host(host), model):
            return self.settings.budget
        return read_budget(self.store, host, model)


@dataclass(frozen=True)
class Receipt:
    """The output of a job's rule. The measurements themselves go to the results folder."""

    outcome: Literal["ok", "current", "skipped", "failed"]
    reason: str | None = None
    excused: bool = False
    """Whether it was skipped because `fit_host` allows that."""
    held_s: float = 0
    """How long a job that succeeded had its device."""
    began: float = 0
    """When it started, in seconds since 1970."""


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
        return self.output(rule_of(job), job.key)

    def receipts(self) -> list[Path]:
        folders = [self.root / rule for rule in ("measure", "confirm", "mix")]
        return [path for folder in folders for path in sorted(folder.rglob("*.json"))]

    @staticmethod
    def read(path: Path, kind: type[T]) -> T:
        return msgspec.json.decode(path.read_bytes(), type=kind)
