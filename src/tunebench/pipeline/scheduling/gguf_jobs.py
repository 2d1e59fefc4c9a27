"""The jobs of llama-cpp: one for each GGUF file of a model, on each host.

The file decides the math, and llama-bench runs one sequence, so the run's lists do not apply.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from tunebench.config.settings import ModelSettings
from tunebench.devices.cards import usable_cards
from tunebench.devices.tiers import missing_math
from tunebench.engines.llama_cpp import LlamaCpp
from tunebench.errors import ConfigError, NoUsableGpuError, SourceMissingError
from tunebench.frontends.gguf_file import GgufFile, read_gguf
from tunebench.frontends.sources import BUILTIN, HUB, locate, source_format
from tunebench.output import say
from tunebench.pipeline.run import LocalHost, Run, skip_absent
from tunebench.pipeline.scheduling.footprints import (
    CPU_JOB_RAM,
    GPU_JOB_RAM,
    GPU_OVERHEAD,
    Footprint,
)
from tunebench.plan.fingerprint import Fingerprint, source_field
from tunebench.store.records import Request
from tunebench.store.rows import LLAMA_CPP, Job

WHY_NO_PLAN = "only llama.cpp runs a GGUF file"
ROOM, SECONDS = 1.25, 600.0
"""Beside the weights lie the cache and the activations."""


def is_gguf(source: str) -> bool:
    """By the name, as long as there is no file."""
    try:
        return (
            not source.startswith(BUILTIN)
            and source_format(locate(source, download=False)) == "gguf"
        )
    except SourceMissingError:
        return source.lower().endswith(".gguf")


def _local_hosts(run: Run) -> list[LocalHost]:
    return [local for local in run.local_hosts if LLAMA_CPP in local.environments]


def _fetched(source: str) -> str:
    """At once, since its jobs are named for what it holds."""
    try:
        path = locate(source, download=False)
    except SourceMissingError:
        if not source.startswith(HUB):
            raise
        say(f"Fetching {source}")
        path = locate(source, download=True)
    if "," in path.name:
        raise ConfigError(f"llama-bench cannot open {path}, whose name has a comma. Rename it.")
    return str(path)


def _present(source: str, model: ModelSettings, run: Run, part: str = "") -> list[str]:
    try:
        return [_fetched(source)]
    except SourceMissingError as error:
        skip_absent(model, run, error, part)
        return []


def with_gguf_files(model: ModelSettings, run: Run) -> ModelSettings | None:
    """With `gguf` as the paths to time, a GGUF source first. None if that is absent and skipped."""
    named = model.gguf if _local_hosts(run) else ()
    twins = [path for twin in named for path in _present(twin, model, run, "a GGUF twin of ")]
    if not is_gguf(model.source):
        return replace(model, gguf=tuple(twins))
    own = _present(model.source, model, run)
    return replace(model, gguf=(*own, *twins), gguf_only=True) if own else None


@cache
def _header(path: str, changed_ns: int) -> GgufFile:
    return read_gguf(Path(path))


def gguf_files(model: ModelSettings) -> list[GgufFile]:
    return [_header(path, Path(path).stat().st_mtime_ns) for path in model.gguf]


def files_by_job(model: ModelSettings, local: LocalHost) -> dict[Job, GgufFile]:
    has_tf32 = local.target and "tf32" not in missing_math(local.target.tier)
    found: dict[Job, GgufFile] = {}
    for file in gguf_files(model):
        # llama.cpp lets cuBLAS use TF32 on F32 weights, and a label must not promise more.
        precision = "tf32" if has_tf32 and file.precision == "fp32" else file.precision
        job = Job.of(local.host.name, model.full_name, LLAMA_CPP, 1, precision)
        if job in found:
            raise ConfigError(
                f"Model {model.id} has two GGUF files in {file.precision}: {found[job].path} and "
                f"{file.path}. List one as a model of its own."
            )
        found[job] = file
    return found


def _why_lacking(device: str) -> str:
    if device == "metal":
        return "this host has no Metal device that tunebench can use"
    if device == "cpu":
        return "this run is not on the CPU"
    try:
        usable_cards()
    except NoUsableGpuError:
        return "this host has no usable GPU"
    return "llama-bench sees no CUDA device; it may be a CPU build"


def skipped_devices(model: ModelSettings, run: Run) -> str | None:
    """Those that the model lists and this run lacks, each with the reason."""
    present = {local.device for local in _local_hosts(run)}
    lacking = [device for device in model.devices if device not in present]
    return (
        "; ".join(f"{device} is skipped, as {_why_lacking(device)}" for device in lacking) or None
    )


def gguf_jobs(model: ModelSettings, run: Run) -> Iterator[tuple[Job, GgufFile, str | None]]:
    """A model with no device to run on gets its jobs all the same, each with the reason."""
    local_hosts = _local_hosts(run)
    listed = [each for each in local_hosts if each.device in (model.devices or [each.device])]
    impossible = None if listed else skipped_devices(model, run)
    for local in listed or local_hosts[:1]:
        for job, file in files_by_job(model, local).items():
            yield job, file, impossible


def gguf_requests(model: ModelSettings, structure: str, run: Run) -> Iterator[Request]:
    settings = run.settings
    for job, file, impossible in gguf_jobs(model, run):
        local = run.local_host(job.host)
        own: Fingerprint = {"model": structure, "gguf": file.identity, "cache": "hot"}
        if not local.cards:
            own["threads"] = str(settings.threads)
        if settings.repetitions:
            own["repetitions"] = str(settings.repetitions)
        own |= source_field(LLAMA_CPP, LlamaCpp.sources())
        yield Request(job, local.environments[LLAMA_CPP] | own, impossible)


def gguf_footprints(model: ModelSettings, run: Run) -> dict[str, Footprint]:
    footprints = {}
    for job, file, _ in gguf_jobs(model, run):
        told, weights = int((model.estimated_ram_gb or 0) * 2**30), int(ROOM * file.nbytes)
        on_gpu = bool(run.local_host(job.host).cards)
        ram = told or weights + (GPU_JOB_RAM if on_gpu else CPU_JOB_RAM)
        footprints[job.key] = Footprint(ram, on_gpu * (GPU_OVERHEAD + weights), SECONDS)
    return footprints
