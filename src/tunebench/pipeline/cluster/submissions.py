"""What a cluster is asked for: which jobs share a submission, and each one's resources."""

import sys
from collections.abc import Iterable, Sequence
from math import ceil

from tunebench.backends import BACKENDS
from tunebench.config.settings import NodeKind
from tunebench.engines import engine_of
from tunebench.pipeline.run import Run, RunFolder, rule_of
from tunebench.pipeline.scheduling.footprints import Footprint
from tunebench.pipeline.scheduling.local_hosts import asked_backends
from tunebench.pipeline.scheduling.schedule import Schedule
from tunebench.store.rows import Job, is_peer

OVERHEAD = Footprint(ram_bytes=1 << 30, gpu_bytes=0, seconds=240)
"""Of Snakemake itself, and of starting Python from a shared file system."""


def _jobs(schedule: Schedule, stage: str, host: str) -> list[Job]:
    """The jobs of a stage become ready together. It is `measure`, `peers`, `confirm` or `mix`."""
    jobs = (job for job in schedule.due if job.host == host)
    return [job for job in jobs if stage == ("peers" if is_peer(job.backend) else rule_of(job))]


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
        str(folder.output("bundle", f"{host}/{stage}-{index}", "done"))
        for host in hosts
        for index, _ in enumerate(bundles(schedule, kind, stage, host))
    ]


def needs_a_gpu(run: Run) -> bool:
    settings, backends = run.settings, asked_backends(run)
    if ours := [name for name in backends if name in BACKENDS]:
        return any(BACKENDS[name] == "cuda" for name in ours)
    return any(engine_of(name, settings.plugins).wants_a_gpu(settings) for name in backends)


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
