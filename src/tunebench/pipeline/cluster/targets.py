"""A cluster target's first steps: find its host on one of its nodes, and plan its jobs."""

from contextlib import suppress
from dataclasses import replace

import msgspec

from tunebench.backends import backends_on
from tunebench.config.settings import NodeKind, Settings
from tunebench.errors import TunebenchError
from tunebench.files import write_json
from tunebench.output import say
from tunebench.pipeline.run import LocalHost, Run, RunFolder
from tunebench.pipeline.scheduling.local_hosts import find_local_hosts, only_gguf
from tunebench.pipeline.scheduling.schedule import Schedule, schedule_for
from tunebench.store.rows import LLAMA_CPP


def run_for(kind: NodeKind, run_id: str, settings: Settings) -> Run:
    """`auto` means a GPU here, so that a node without one is an error and not a CPU's results."""
    on_a_gpu = tuple(backends_on("cuda", settings.driver_only))
    usual = (LLAMA_CPP,) if only_gguf(settings) else on_a_gpu
    backends = kind.backends or (usual if settings.backends == "auto" else settings.backends)
    own = replace(
        settings, backends=backends, label=kind.label or settings.label, threads=kind.cpus
    )
    return Run(run_id, own, (), pid=None)


def identify_step(folder: RunFolder, encoded: str) -> None:
    run = msgspec.json.decode(encoded, type=Run)
    try:
        local_hosts = find_local_hosts(run.settings)
    except TunebenchError as error:
        raise TunebenchError(f"On target {folder.root.name}: {error}") from error
    write_json(folder.root / "identity.json", replace(run, local_hosts=tuple(local_hosts)))


def _claim(folder: RunFolder, local: LocalHost) -> bool:
    """The first target to find a host measures it. None waits for another, which may be dead."""
    claim = folder.root.parent / f".{local.host.name}"
    with suppress(FileExistsError):
        claim.symlink_to(folder.root.name)
    if (owner := claim.readlink().name) != folder.root.name:
        say(
            f"Targets {folder.root.name} and {owner} are both {local.host.title}, so it is "
            "measured once. Give them labels to keep them apart."
        )
    return owner == folder.root.name


def plan_step(folder: RunFolder) -> None:
    run = folder.read(folder.root / "identity.json", Run)
    run = replace(run, local_hosts=tuple(each for each in run.local_hosts if _claim(folder, each)))
    schedule = schedule_for(run, download=True) if run.local_hosts else Schedule(run)
    write_json(folder.root / "schedule.json", schedule)
