"""What a cluster is asked for: which jobs share a submission, and each one's resources."""

import subprocess
import sys
from collections.abc import Iterable, Sequence
from math import ceil

from tunebench.backends import BACKENDS
from tunebench.config.settings import NodeKind
from tunebench.engines import is_peer, peer_class
from tunebench.errors import ExecutionError
from tunebench.files import write_json
from tunebench.pipeline.run import RULES, Receipt, Run, RunFolder
from tunebench.pipeline.scheduling.footprints import Footprint
from tunebench.pipeline.scheduling.local_hosts import cuda_is_wanted
from tunebench.pipeline.scheduling.schedule import Schedule
from tunebench.store.rows import LLAMA_CPP, Job

OVERHEAD = Footprint(ram_bytes=1 << 30, gpu_bytes=0, seconds=240)
"""Of Snakemake itself, and of starting Python from a shared file system."""


def _jobs(schedule: Schedule, stage: str, host: str) -> list[Job]:
    """Those of a stage become ready together: `measure`, `peers`, `confirm` or `mix`."""
    backends = {job.backend for job in schedule.due}
    stages = {name: "peers" if is_peer(name) else RULES.get(name, "measure") for name in backends}
    return schedule.jobs([name for name in backends if stages[name] == stage], host)


def bundles(schedule: Schedule, kind: NodeKind, stage: str, host: str) -> list[list[Job]]:
    jobs, size = _jobs(schedule, stage, host), kind.jobs_per_submission
    return [jobs[start : start + size] for start in range(0, len(jobs), size)]


def receipts(
    schedule: Schedule, kind: NodeKind | None, folder: RunFolder, stage: str, hosts: Iterable[str]
) -> list[str]:
    """The outputs to ask Snakemake for, so that a stage's due jobs run."""
    if kind is None or kind.jobs_per_submission == 1:
        return [str(folder.receipt(job)) for h in hosts for job in _jobs(schedule, stage, h)]
    return [
        str(folder.output("bundle", f"{host}/{stage}-{index}"))
        for host in hosts
        for index, _ in enumerate(bundles(schedule, kind, stage, host))
    ]


def step_arguments(job: Job) -> list[str]:
    step, batch = RULES.get(job.backend, "measure"), str(job.batch)
    rest = {
        "measure": [job.backend, batch, job.precision],
        "confirm": [batch, job.math],
        "mix": [batch],
    }
    return [step, job.host, job.model, *rest[step]]


def bundle_step(folder: RunFolder, host: str, stage: str, index: str) -> None:
    """Each job still has a process of its own. Another attempt does only what is left."""
    schedule = folder.read(folder.root / "schedule.json", Schedule)
    kind = next(each for each in folder.run.settings.targets if each.name == folder.root.name)
    jobs = bundles(schedule, kind, stage, host)[int(index)]
    command = [sys.executable, "-m", "tunebench.pipeline", str(folder.root)]
    for job in jobs:
        if not folder.receipt(job).exists():
            subprocess.run([*command, *step_arguments(job)], check=False)
    if lost := [str(job) for job in jobs if not folder.receipt(job).exists()]:
        raise ExecutionError(f"These jobs did not finish: {', '.join(lost)}. Run again to resume.")
    write_json(folder.output("bundle", f"{host}/{stage}-{index}"), Receipt("ok"))


def needs_a_gpu(run: Run) -> bool:
    settings = run.settings
    if settings.backends == "auto":
        return True
    if ours := [name for name in settings.backends if name in BACKENDS]:
        return any(BACKENDS[name].device == "cuda" for name in ours)
    if LLAMA_CPP in settings.backends:  # Only a node with a GPU could tell if its build uses one.
        return cuda_is_wanted(settings)
    return any(
        "cuda" in peer_class(name, settings.plugins).devices(settings) for name in settings.backends
    )


def resources(
    kind: NodeKind, gpu: bool, footprints: Sequence[Footprint], attempt: int
) -> dict[str, int | str | None]:
    """For jobs that run one after another. Each attempt doubles the last, up to the limits."""
    more = 2 ** (attempt - 1)
    nbytes = OVERHEAD.ram_bytes + max((each.ram_bytes for each in footprints), default=0)
    seconds = OVERHEAD.seconds + sum(each.seconds for each in footprints)
    cards = ":".join(filter(None, (kind.gpu_type, "1"))) if gpu else "0"
    # Slurm takes a hyphen in a type. Its plugin does not in `gres`, so sbatch is asked directly.
    directly = "-" in cards
    return {
        "mem_mb": min(more * ceil(nbytes / 2**20), kind.max_memory_mb or sys.maxsize),
        "runtime": min(more * ceil(seconds / 60), kind.max_minutes or sys.maxsize),
        "cpus_per_task": kind.cpus,
        "slurm_partition": kind.partition,
        "slurm_account": kind.account,
        "constraint": kind.constraint,
        "gres": f"gpu:{cards}" if gpu and not directly else None,
        "slurm_extra": f"--gpus-per-node={cards}" if directly else None,
        # For cluster-generic, whose command line needs a value for each.
        "gpu_count": int(gpu),
        "gpu_request": cards,
        "queue": kind.partition or "",
    }


RESOURCES = tuple(resources(NodeKind(""), False, (), 1))
