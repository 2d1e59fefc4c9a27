"""A run's settings, once read and checked. The schema in workflow/schemas describes each."""

from dataclasses import dataclass, field
from typing import Literal

from tunebench.ir.precision import Math
from tunebench.names import full_name

Auto = Literal["auto"]
Objective = Literal["throughput", "latency", "energy"]


@dataclass(frozen=True)
class Budget:
    """What a recommendation is to aim for, and its limits."""

    objective: Objective | None = None
    """Throughput, if none was asked for."""
    max_latency_ms: float | None = None
    max_memory_mib: float | None = None
    max_error: float | None = None


@dataclass(frozen=True)
class ModelSettings:
    id: str
    source: str
    id_given: bool = False
    """Whether the user chose the id, which otherwise comes from the source's name."""
    task: Literal["auto", "features", "embedding"] = "auto"
    architecture: str | None = None
    math: tuple[Math, ...] | None = None
    batches: tuple[int, ...] | None = None
    sequence_length: int | None = None
    image_size: int | None = None
    samples: str | None = None
    usual_math: Math | None = None
    """Taken when no math is asked for, if the device has it."""
    prompt_tokens: tuple[int, ...] | None = None
    generated_tokens: tuple[int, ...] | None = None
    name: str | None = None
    gguf: tuple[str, ...] = ()
    """The files that llama-cpp is to time."""
    devices: tuple[str, ...] = ()
    estimated_ram_gb: float | None = None
    gguf_only: bool = False
    """Whether the source was found to be a GGUF file itself."""
    workload: str | None = None
    """Of a decoder, once the run has made one of these for each `pp<N>` and `tg<N>`."""
    dimensions: tuple[tuple[str, int], ...] = ()

    @property
    def full_name(self) -> str:
        return full_name(self.id, self.workload)


@dataclass(frozen=True)
class NodeKind:
    """One of the config's `targets`: a kind of node of a cluster."""

    name: str
    partition: str | None = None
    constraint: str | None = None
    gpu_type: str | None = None
    account: str | None = None
    label: str | None = None
    backends: tuple[str, ...] | None = None
    cpus: int = 4
    max_memory_mb: int | None = None
    max_minutes: int | None = None
    jobs_per_submission: int = 1


@dataclass(frozen=True)
class Settings:
    models: tuple[ModelSettings, ...]
    backends: tuple[str, ...] | Auto
    batches: tuple[int, ...] | Auto
    math: tuple[Math, ...] | Auto
    driver_only: bool
    device: int | Auto
    tier: str
    label: str | None
    threads: int
    candidates: int
    time_budget: float | None
    max_autotune: bool
    energy_seconds: float
    ceilings: bool
    budget: Budget
    targets: tuple[NodeKind, ...]
    cache: Literal["hot", "cold"]
    timeout: float
    max_load: float
    max_wait: float
    fit_host: bool
    skip_missing: bool
    remeasure: bool
    dry_run: bool
    results: str
    output: str | None
    plugins: tuple[str, ...] = ()
    """Files and modules: those of the config, and then those of entry points."""
    prompt_tokens: tuple[int, ...] = ()
    generated_tokens: tuple[int, ...] = ()
    repetitions: int | None = None
    llama_bench: str | None = None
    given_keys: tuple[str, ...] = field(default=(), compare=False)
    """Those that the user set, so that one which has no effect can be pointed out."""

    @property
    def ids(self) -> set[str]:
        return {model.id for model in self.models}

    def model(self, name: str) -> ModelSettings:
        return next(model for model in self.models if model.full_name == name)
