"""What the Snakefile calls: it checks the request, and says which jobs each target needs."""

import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tunebench.config.reader import from_snakemake, settings_from
from tunebench.config.settings import NodeKind, Settings
from tunebench.engines.names import check_backends
from tunebench.errors import SourceMissingError, TunebenchError
from tunebench.files import write_json
from tunebench.frontends.gguf_file import read_gguf
from tunebench.frontends.sources import refresh
from tunebench.pipeline.failure import claim_run, crash_logs, read_failure, record_failure
from tunebench.pipeline.run import Run, RunFolder, RunModel
from tunebench.pipeline.scheduling.local_hosts import asked_backends, find_local_hosts
from tunebench.pipeline.scheduling.models import skip_absent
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
    """One start of Snakemake. It has a run for each target."""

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

    @cached_property
    def models(self) -> tuple[RunModel, ...]:
        """The one place where a tune resolves its sources."""
        return tuple(map(RunModel.of, self.settings.models))

    def run_of(self, target: str) -> Run:
        """As far as it is known before any host is."""
        settings = self.settings
        if settings.dry_run:
            scratch = (self.folder / target / "results").absolute()
            settings = replace(settings, results=str(scratch), output=None)
        if (kind := self.kind(target)) is None:
            return Run(self.id, settings, self.models, os.getpid())
        label = kind.label or settings.label
        run = Run(self.id, replace(settings, label=label, threads=kind.cpus), self.models, None)
        # With `auto` made explicit, a node without a GPU is an error and not a CPU's results.
        backends = kind.backends or tuple(asked_backends(run))
        return replace(run, settings=replace(run.settings, backends=backends))

    def hand_over(self) -> None:
        """Makes the run's folder, with what each target's first rule reads."""
        claim_run(self.folder)  # For as long as Snakemake lives.
        for target in self.targets:
            if target in self.schedules:
                write_json(self.folder / target / "schedule.json", self.schedules[target])
            else:
                write_json(self.folder / target / "request.json", self.run_of(target))

    def schedule(self, target: str, wait: Callable[[], object]) -> Schedule:
        """`wait` raises as long as the target has not been probed."""
        if target not in self.schedules:
            wait()
            self.schedules[target] = RunFolder.read(
                self.folder / target / "schedule.json", Schedule
            )
        return self.schedules[target]


def _check_models(run: Run) -> None:
    """A bad file should not have to wait in a queue to be found."""
    for model in run.models:
        try:
            read_gguf(model.source.path) if model.is_gguf else model.open()
        except SourceMissingError as error:
            if not (model.source.awaits_download or run.settings.skip_missing):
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
        begun.schedules[THIS_MACHINE] = schedule_for(
            replace(run, local_hosts=find_local_hosts(run))
        )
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
        if not submitted and (begun.settings.targets or begun.schedules[THIS_MACHINE].publish):
            begun.hand_over()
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
