"""The jobs that the config asks for, before any graph is built."""

from collections.abc import Iterator
from itertools import product
from math import prod

import psutil

from tunebench.config.settings import Settings
from tunebench.devices.cards import usable_cards
from tunebench.engines import engine_of, is_self_timed
from tunebench.engines.base import Plans, SelfTimedEngine
from tunebench.errors import ConfigError, NoUsableGpuError
from tunebench.frontends.gguf_file import GgufFile
from tunebench.ir.precision import EIGHT_BIT, PRECISIONS, Math
from tunebench.pipeline.run import LocalHost, Run, RunModel
from tunebench.pipeline.scheduling.due import has_maths_to_mix
from tunebench.pipeline.scheduling.footprints import COPIES
from tunebench.store.rows import MIXED_BACKEND, MIXED_MATH, PLAN_BACKEND, Job, is_peer

GPU_BATCHES, CPU_BATCHES = (1, 8, 32), (1,)
GPU_MATHS = tuple(math for math, each in PRECISIONS.items() if each.automatic)

AskedJobs = Iterator[tuple[Job, str | None]]
"""Each job, with the reason if it cannot run."""


def _usual_math(model: RunModel) -> Math | None:
    """A GGUF source is tuned as its peer runs it, and with quantised weights that is in halves."""
    if not (model.is_gguf and model.source.file):
        return model.settings.usual_math
    file = model.gguf_files[0]
    if file.precision == "fp32":
        return "tf32"
    overflows_fp16 = file.architecture.startswith("gemma")
    return "bf16" if file.precision == "bf16" or overflows_fp16 else "fp16"


def _maths(model: RunModel, local: LocalHost, settings: Settings) -> tuple[Math, ...]:
    if model.settings.math:
        return model.settings.math
    if settings.math != "auto":
        return settings.math
    usual = _usual_math(model)
    if local.target is None or usual in Plans.missing_math(local.target):
        return ("fp32",)
    return (usual,) if usual else GPU_MATHS


def why_left_to_peers(model: RunModel, local: LocalHost, run: Run) -> str | None:
    """Of a GGUF source that we could run, on a host where it is to get no plan."""
    if not (model.is_gguf and model.source.file):
        return None
    if local.device not in (model.settings.devices or [local.device]):
        return f"its `devices` lack {local.device}"
    if local.cards or run.settings.backends != "auto":
        return None
    needed = COPIES * 4 * sum(prod(each.shape) for each in model.gguf_files[0].tensors.values())
    too_large = f"the cpu backend unpacks its weights, and would need {needed / 2**30:.1f} GiB"
    return too_large if needed > psutil.virtual_memory().total else None


def graph_jobs(model: RunModel, local: LocalHost, run: Run) -> AskedJobs:
    """One for each backend, batch and math. A confirmation comes after the jobs that it needs."""
    if model.why_only_peers or why_left_to_peers(model, local, run):
        return
    settings, host, name = run.settings, local.host.name, model.full_name
    has_files = model.twins or model.is_gguf
    backends = [each for each in local.environments if not (has_files and is_self_timed(each))]
    backends += [PLAN_BACKEND] * local.makes_plans
    lacking = {b: engine_of(b, settings.plugins).missing_math(local.target) for b in backends}
    for peer in filter(is_peer, backends):
        lacking[peer] |= dict.fromkeys(EIGHT_BIT, "only tunebench's own plans are calibrated")
    usual = GPU_BATCHES if local.target and not model.is_gguf else CPU_BATCHES
    batches = model.settings.batches or (usual if settings.batches == "auto" else settings.batches)
    maths = _maths(model, local, settings)
    pure = set(maths) - Plans.missing_math(local.target).keys()
    mixes = local.makes_plans and run.budget_for(host, name).accuracy_limits
    for batch in batches:
        for math in maths:
            yield from ((Job(host, name, b, batch, math), lacking[b].get(math)) for b in backends)
        mixed = Job(host, name, MIXED_BACKEND, batch, MIXED_MATH)
        if mixes and has_maths_to_mix(mixed, pure, run):
            yield mixed, None


def _why_lacking(device: str, backend: str) -> str:
    if device == "metal":
        return "this host has no Metal device that tunebench can use"
    if device == "cpu":
        return "this run is not on the CPU"
    try:
        usable_cards()
    except NoUsableGpuError:
        return "this host has no usable GPU"
    return f"{backend} sees no CUDA device; it may be a CPU build"


def skipped_devices(model: RunModel, backend: str, run: Run) -> str | None:
    """Those that the model lists and a self-timed engine lacks here, each with the reason."""
    present = {local.device for local in run.local_hosts if backend in local.environments}
    lacking = [device for device in model.settings.devices if device not in present]
    return (
        "; ".join(f"{each} is skipped, as {_why_lacking(each, backend)}" for each in lacking)
        or None
    )


def file_jobs(model: RunModel, run: Run) -> dict[Job, tuple[GgufFile, str | None]]:
    """Of self-timed engines: one for each GGUF file and listed device.

    A model with no device to run on gets its jobs all the same, each with the reason.
    """
    jobs: dict[Job, tuple[GgufFile, str | None]] = {}
    for backend in {name: None for local in run.local_hosts for name in local.environments}:
        if not issubclass(engine := engine_of(backend, run.settings.plugins), SelfTimedEngine):
            continue
        hosts = [local for local in run.local_hosts if backend in local.environments]
        listed = [x for x in hosts if x.device in (model.settings.devices or [x.device])]
        impossible = None if listed else skipped_devices(model, backend, run)
        for local, file in product(listed or hosts[:1], model.gguf_files):
            precision = engine.precision_of(file, local.target)
            job = Job.of(local.host.name, model.full_name, backend, 1, precision)
            if job in jobs:
                raise ConfigError(
                    f"Model {model.id} has two GGUF files in {file.precision}: "
                    f"{jobs[job][0].path} and {file.path}. List one as a model of its own."
                )
            jobs[job] = file, impossible
    return jobs


def all_jobs(model: RunModel, run: Run) -> AskedJobs:
    for local in run.local_hosts:
        yield from graph_jobs(model, local, run)
    yield from ((job, why) for job, (_, why) in file_jobs(model, run).items())
