"""On a cluster's login node: downloads the weights, and finds the jobs due on a target's host."""

from contextlib import suppress
from dataclasses import replace

from tunebench.files import write_json
from tunebench.output import say
from tunebench.pipeline.run import LocalHost, Run, RunFolder
from tunebench.pipeline.scheduling.schedule import Schedule, schedule_for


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


def main(folder: RunFolder) -> None:
    run = folder.read(folder.root / "identity.json", Run)
    run = replace(run, local_hosts=tuple(each for each in run.local_hosts if _claim(folder, each)))
    schedule = schedule_for(run) if run.local_hosts else Schedule(run)
    write_json(folder.root / "schedule.json", schedule)
