"""The columns of a shard. docs/results.md describes each."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from tunebench.backends import BACKENDS, family_of
from tunebench.ir.precision import MATHS, Math
from tunebench.names import full_name
from tunebench.plan.file import Step

FORMAT_VERSION = 3
"""Only 8 bits need 3, and a mixed job 2, as its steps may be in any precision. Others write 1."""
PLAN_BACKEND = "plan"
MIXED_BACKEND = "mixed"
"""Of the job that finds a precision for each boundary under a budget, and of its rows."""
MIXED_MATH: Math = "tf32"
"""What that job is filed under, whichever precisions it mixes. Its inputs are float32."""

Status = Literal[
    "ok",
    "unsupported",
    "compile_error",
    "wrong",
    "crashed",
    "timeout",
    "out_of_memory",
    "skipped",
    "failed",
]
Outcome = Literal["ok", "skipped", "failed"]


def is_peer(backend: str) -> bool:
    """Going by the name alone, so that results can be read where the peer is not installed."""
    return family_of(backend) not in (*BACKENDS, PLAN_BACKEND, MIXED_BACKEND)


@dataclass(frozen=True, order=True)
class Job:
    """One measuring process: a backend's candidates, or with backend `plan` the confirmation."""

    host: str
    model: str
    """Its full name, which may have the workload in it."""
    backend: str
    batch: int
    math: Math
    quantisation: str = ""
    """Of a GGUF file's weights. The activations between its kernels are then in fp32."""

    @classmethod
    def of(cls, host: str, model: str, backend: str, batch: int, precision: str) -> "Job":
        for math in MATHS:
            if precision == math:
                return cls(host, model, backend, batch, math)
        return cls(host, model, backend, batch, "fp32", precision)

    @classmethod
    def from_key(cls, key: str) -> "Job":
        host, model, backend, case = key.split("/")
        batch, _, precision = case.partition("-")
        return cls.of(host, model, backend, int(batch[1:]), precision)

    @property
    def precision(self) -> str:
        """What the results call its math."""
        return self.quantisation or self.math

    @property
    def key(self) -> str:
        return f"{self.host}/{self.model}/{self.backend}/b{self.batch}-{self.precision}"

    def __str__(self) -> str:
        case = f"{self.model} {self.backend} batch {self.batch}"
        return case if self.backend == MIXED_BACKEND else f"{case} {self.precision}"


@dataclass(frozen=True)
class Header:
    """The columns that are the same in all rows of a shard."""

    run_id: str
    host: str
    model: str
    job_backend: str
    batch: int
    math: str
    """Or the quantisation of a GGUF file."""
    device: str
    outcome: Outcome
    measured_at: str
    fingerprint: str
    """A JSON object."""
    source: str
    seeded: bool
    architecture: str
    workload: str | None
    cache: str
    threads: int
    format_version: int = 1
    why_no_plan: str | None = None
    """Of a model that only peers can run."""
    model_name: str | None = None
    path_hashes: list[str] | None = None
    """Of a local source. They tell it from another file of its name, and reveal no folder."""
    host_json: str | None = None
    """What host.json says, so that it can be made again."""
    named_by_size: bool | None = None
    """Whether it is filed under `id@workload`, as one of several sizes."""
    task: str | None = None
    named_architecture: str | None = None
    """These two are the model's `task` and `architecture` settings, which `load` needs again."""

    @property
    def job(self) -> Job:
        name = full_name(self.model, self.workload, bool(self.named_by_size))
        return Job.of(self.host, name, self.job_backend, self.batch, self.math)


@dataclass(frozen=True)
class Row:
    boundary: str
    backend: str
    candidate: str | None = None
    status: Status = "ok"
    reason: str | None = None
    same_work: list[str] | None = None
    """Every boundary that this measurement stands for."""
    rank: int | None = None
    """Its place in the backend's own order of guesses."""
    backend_active: str | None = None
    device_active: str | None = None
    build: str | None = None
    device_name: str | None = None
    """These two are as a self-timed engine reports them."""
    same_file: bool | None = None
    """Of a self-timed engine's row: whether it ran the model's own file, and not a twin."""
    provider: str | None = None
    """Of a peer's row: the part of that engine that was seen to run, where it has several."""

    median_ms: float | None = None
    ci_low_ms: float | None = None
    ci_high_ms: float | None = None
    p95_ms: float | None = None
    mad_ms: float | None = None
    outliers: int | None = None
    samples_ms: list[float] | None = None
    stopped: str | None = None
    warning: str | None = None
    method: str | None = None
    launches_per_sample: int | None = None

    host_overhead_ms: float | None = None
    setup_ms: float | None = None
    backend_setup_ms: float | None = None
    flops: int | None = None
    bytes: int | None = None
    gib_per_s: float | None = None
    tflop_per_s: float | None = None
    rel_error: float | None = None
    worst_error: float | None = None
    sample_error: float | None = None
    top1_agreement: float | None = None
    least_cosine: float | None = None
    sample_count: int | None = None
    """Of a whole-model row: how many of the user's own inputs these three were measured on."""

    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: int | None = None
    power_w: float | None = None
    throttle_reasons: list[str] | None = None
    throttled: bool | None = None
    peak_memory_bytes: int | None = None
    model_memory_bytes: int | None = None
    """Of a whole-model row on a GPU: its weights, activations, workspaces and output."""

    # Of the kept plan and of a peer's fastest variant: whole calls, on device and NumPy arrays.
    call_ms: float | None = None
    end_to_end_ms: float | None = None
    end_to_end_p95_ms: float | None = None
    # Of those, for a decoder on a GPU: the run with the host's work at each step, and its interval.
    wall_ms: float | None = None
    wall_low_ms: float | None = None
    wall_high_ms: float | None = None
    # Of the kept plan: the phases of its calls on NumPy arrays.
    plan_ms: float | None = None
    pack_ms: float | None = None
    upload_ms: float | None = None
    gpu_ms: float | None = None
    readback_ms: float | None = None
    decode_ms: float | None = None
    cpu_ms: float | None = None
    joules_per_item: float | None = None

    steps: str | None = None
    """Of a whole-model row: its plan steps, as JSON."""

    @property
    def plan_steps(self) -> tuple[Step, ...]:
        return msgspec.json.decode(self.steps or "[]", type=tuple[Step, ...])
