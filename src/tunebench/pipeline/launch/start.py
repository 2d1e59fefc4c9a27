"""What the Snakefile calls: it checks the request, and says which jobs each target needs."""

import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunebench.config.reader import from_snakemake, settings_from
from tunebench.config.settings import NodeKind, Settings
from tunebench.engines.names import check_backends
from tunebench.errors import SourceMissingError, TunebenchError
from tunebench.frontends.gguf_file import read_gguf
from tunebench.frontends.sources import HUB, locate, refresh
from tunebench.pipeline.cluster.targets import run_for
from tunebench.pipeline.failure import claim_run, crash_logs, read_failure, record_failure
from tunebench.pipeline.run import Run, RunFolder, skip_absent
from tunebench.pipeline.scheduling.configured import open_graph
from tunebench.pipeline.scheduling.gguf_jobs import is_gguf
from tunebench.pipeline.scheduling.local_hosts import find_local_hosts
from tunebench.pipeline.scheduling.schedule import Schedule, schedule_for
from tunebench.plan.fingerprint import drop_tf32_overrides
from tunebench.store.folder import new_run_id

RUNS = Path(".tunebench")
THIS_MACHINE = "local"
RUN_VARIABLE = "TUNEBENCH_RUN"
"""Tells a cluster job, which reads the Snakefile again, the start that it belongs to."""
CHATTER = re.compile(r"Select jobs|Execute \d+ jobs|Finished jobid|Conda environments")


@dataclass
class Start:
    id: str
    settings: Settings
    schedules: dict[str, Schedule] = field(default_factory=dict)
    """By target. This machine's is known at once, and a cluster target's after its probe."""

    @property
    def folder(self) -> Path:
        return RUNS / self.id

    @property
    def targets(self) -> list[str]:
        return [kind.name for kind in self.settings.targets] or [THIS_MACHINE]

    def kind(self, target: str) -> NodeKind | None:
        return next((kind for kind in self.settings.targets if kind.name == target), None)

    def run_of(self, target: str) -> Run:
        """As far as it is known before any host is."""
        settings = self.settings
        if settings.dry_run:
            scratch = (self.folder / target / "results").absolute()
            settings = replace(settings, results=str(scratch), output=None)
        kind = self.kind(target)
        return run_for(kind, self.id, settings) if kind else Run(self.id, settings, (), os.getpid())

    def schedule(self, target: str, wait: Callable[[], object]) -> Schedule:
        """`wait` leaves by an exception as long as the target has not been probed."""
        if target not in self.schedules:
            wait()
            self.schedules[target] = RunFolder.read(
                self.folder / target / "schedule.json", Schedule
            )
        return self.schedules[target]


def _check_models(run: Run) -> None:
    """A bad file should not have to wait in a queue to be found."""
    for model in run.settings.models:
        try:
            if is_gguf(model.source):
                read_gguf(locate(model.source, download=False))
            else:
                open_graph(model)
        except SourceMissingError as error:
            if not (model.source.startswith(HUB) or run.settings.skip_missing):
                skip_absent(model, run, error)


def begin(settings: Settings, submits: bool = False, submitted: bool = False) -> Start:
    if (submits or submitted) and not settings.targets:
        settings = replace(settings, targets=(NodeKind("cluster"),))
    if submitted:
        return Start(os.environ[RUN_VARIABLE], settings)
    check_backends(settings)
    for source in {each for model in settings.models for each in (model.source, *model.gguf)}:
        refresh(source)
    begun = Start(new_run_id(), settings)
    os.environ[RUN_VARIABLE] = begun.id
    if settings.targets:
        _check_models(begun.run_of(begun.targets[0]))
    else:
        run = begun.run_of(THIS_MACHINE)
        found = replace(run, local_hosts=tuple(find_local_hosts(run.settings)))
        begun.schedules[THIS_MACHINE] = schedule_for(found)
    return begun


def start(
    config: Mapping[str, Any],
    files: Sequence[str | Path],
    flags: Collection[str],
    submits: bool,
    submitted: bool,
) -> Start:
    """Snakemake `submits` jobs to a cluster, or is itself one that was `submitted`, or neither.

    `files` are those that `config` was merged from, and `flags` the keys that `--config` set.
    """
    drop_tf32_overrides()
    try:
        absolute = from_snakemake(config, [Path(file) for file in files], flags)
        begun = begin(settings_from(absolute), submits, submitted)
        has_jobs = begun.settings.targets or begun.schedules[THIS_MACHINE].publish
        if has_jobs and not submitted:
            claim_run(begun.folder)  # For as long as Snakemake lives.
        return begun
    except TunebenchError as error:
        record_failure(RUNS, error)
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(error.exit_status) from None


def announce_failure(run_folder: Path) -> None:
    """Gives the cause below Snakemake's own account, which has only an exit status."""
    if failure := read_failure(run_folder):
        print(f"\nError: {failure.message}", file=sys.stderr)
    for log in crash_logs(run_folder):
        print(f"\n{log.absolute()}:\n{log.read_text()[-2000:]}", file=sys.stderr)


def is_news(record: logging.LogRecord) -> bool:
    """False for the lines that Snakemake prints about every job."""
    return not CHATTER.match(str(record.msg))
