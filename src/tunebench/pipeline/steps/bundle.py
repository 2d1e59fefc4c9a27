"""Runs several jobs in one submission, each in its own process. A retry does only what is left."""

import subprocess
import sys

from tunebench.errors import ExecutionError
from tunebench.pipeline.cluster.submissions import bundles
from tunebench.pipeline.run import RunFolder, rule_of
from tunebench.pipeline.scheduling.schedule import Schedule


def main(folder: RunFolder, host: str, stage: str, index: str) -> None:
    schedule = folder.read(folder.root / "schedule.json", Schedule)
    kind = next(each for each in folder.run.settings.targets if each.name == folder.root.name)
    jobs = bundles(schedule, kind, stage, host)[int(index)]
    command = [sys.executable, "-m", "tunebench.pipeline", str(folder.root)]
    for job in jobs:
        if not folder.receipt(job).exists():
            subprocess.run([*command, rule_of(job), job.key], check=False)
    if lost := [str(job) for job in jobs if not folder.receipt(job).exists()]:
        raise ExecutionError(f"These jobs did not finish: {', '.join(lost)}. Run again to resume.")
