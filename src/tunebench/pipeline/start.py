"""Runs while Snakemake reads the Snakefile: checks the request and finds the jobs that are due."""

import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunebench.config import settings_from
from tunebench.errors import ConfigError, MathUnsupportedError, SourceMissingError, TunebenchError
from tunebench.host.fingerprint import drop_tf32_overrides
from tunebench.ledger.rows import PLAN_BACKEND, Job
from tunebench.ledger.store import new_run_id
from tunebench.models.sources import HUB
from tunebench.pipeline.failure import crash_logs, read_failure, record_failure
from tunebench.pipeline.run import Run, say
from tunebench.pipeline.stations import find_stations
from tunebench.pipeline.survey import jobs_of, survey, why_due
from tunebench.settings import ModelSettings

RUNS = Path(".tunebench")
CHATTER = re.compile(r"Select jobs|Execute \d+ jobs|Finished jobid|Conda environments")


@dataclass
class Schedule:
    run: Run
    due: dict[Job, str] = field(default_factory=dict)
    """Each with the reason."""
    publish: bool = False

    @property
    def measurements(self) -> list[Job]:
        return [job for job in self.due if job.backend != PLAN_BACKEND]

    @property
    def confirmations(self) -> list[Job]:
        return [job for job in self.due if job.backend == PLAN_BACKEND]

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(job.host for job in self.due))

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(job.model for job in self.due))


def _due_jobs(model: ModelSettings, run: Run) -> dict[Job, str] | None:
    """None if the model is absent and may be skipped."""
    try:
        requests = survey(model, run, download=False).requests
    except SourceMissingError as error:
        if model.source.startswith(HUB):
            jobs = (
                pair for station in run.stations for pair in jobs_of(model, station, run.settings)
            )
            return {job: "not downloaded yet" for job, impossible in jobs if not impossible}
        if not run.settings.skip_missing:
            raise SourceMissingError(
                f"Model {model.id}: {error} To tune the others, pass --skip-missing."
            ) from error
        say(f"Skipping {model.id}: {error}")
        return None
    due = {r.job: why for r in requests if not r.impossible and (why := why_due(r, run))}
    return {replace(job, backend=PLAN_BACKEND): why for job, why in due.items()} | due


def _check_maths(run: Run) -> None:
    pairs = [
        p
        for model in run.settings.models
        for s in run.stations
        for p in jobs_of(model, s, run.settings)
    ]
    skipped = list(dict.fromkeys(f"{job.math} on {job.host}: {why}" for job, why in pairs if why))
    if all(why for _, why in pairs):
        raise MathUnsupportedError(
            f"Nothing can run. There is no {'; no '.join(skipped)}. Ask for fp32 instead."
        )
    for reason in skipped:
        say(f"Skipping {reason}.")


def _published(run: Run, models: list[str]) -> bool:
    """Whether the plans and reports are there, and newer than every shard."""
    store = run.store
    for host in (station.host.name for station in run.stations):
        folder = store.root / host
        files = [store.root / "RESULTS.md", folder / "report.md", folder / "timings.parquet"]
        files += [store.plan_path(host, model) for model in models]
        newest = max(
            (path.stat().st_mtime for path in folder.glob("shards/**/*.parquet")), default=0
        )
        if not all(path.exists() and path.stat().st_mtime >= newest for path in files):
            return False
    return True


def plan_run(config: Mapping[str, Any], base: Path | None) -> Schedule:
    settings, run_id = settings_from(config, base), new_run_id()
    if settings.dry_run:
        settings = replace(
            settings, results=str((RUNS / run_id / "results").absolute()), output=None
        )
    run = Run(run_id, settings, tuple(find_stations(settings)), os.getpid())
    for station in run.stations:
        where = f"device {', '.join(str(card.ordinal) for card in station.cards)}, " * bool(
            station.cards
        )
        tier = f"tier sm{station.target.tier}, " if station.target else ""
        say(
            f"Host: {station.host.title} ({where}{tier}backends {' + '.join(station.environments)})"
        )
    _check_maths(run)
    if Path(settings.results).is_file():
        raise ConfigError(f"The results folder {settings.results} is a file. Choose another.")
    if (
        settings.output
        and len(settings.models) * len(run.stations) > 1
        and Path(settings.output).is_file()
    ):
        raise ConfigError(
            f"For several plans, output must be a folder, and {settings.output} is a file."
        )

    found = {
        model.id: due for model in settings.models if (due := _due_jobs(model, run)) is not None
    }
    if not found:
        raise SourceMissingError("Every model's weights are absent, so there is nothing to tune.")
    due = {job: why for jobs in found.values() for job, why in jobs.items()}
    return Schedule(
        replace(run, models=tuple(found), due_jobs=len(due)),
        due,
        bool(due or settings.output) or not _published(run, list(found)),
    )


def start(config: Mapping[str, Any], config_files: Sequence[str | Path] | None) -> Schedule:
    drop_tf32_overrides()
    try:
        schedule = plan_run(
            config, Path(config_files[-1]).absolute().parent if config_files else None
        )
    except TunebenchError as error:
        record_failure(RUNS, error)
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(error.exit_status) from None
    for why, count in Counter(schedule.due.values()).items():
        say(f"{count} job{'s' * (count > 1)} due: {why}.")
    if not schedule.due:
        say(f"Up to date: nothing to measure. The results are in {schedule.run.settings.results}.")
    return schedule


def announce_failure(run_folder: str) -> None:
    """Gives the cause below Snakemake's own account, which has only an exit status."""
    if failure := read_failure(Path(run_folder)):
        print(f"\nError: {failure.message}", file=sys.stderr)
    for log in crash_logs(Path(run_folder)):
        print(f"\n{log.absolute()}:\n{log.read_text()[-2000:]}", file=sys.stderr)


def is_news(record: logging.LogRecord) -> bool:
    """False for the lines that Snakemake prints about every job."""
    return not CHATTER.match(str(record.msg))
