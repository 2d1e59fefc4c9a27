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

from tunebench.backends import BACKENDS
from tunebench.config import settings_from
from tunebench.errors import ConfigError, MathUnsupportedError, SourceMissingError, TunebenchError
from tunebench.host.fingerprint import changes, drop_tf32_overrides
from tunebench.ledger.records import read_budget, read_ceilings
from tunebench.ledger.rows import MIXED_BACKEND, PLAN_BACKEND, Job
from tunebench.ledger.store import new_run_id
from tunebench.models.sources import HUB
from tunebench.peers import PEERS
from tunebench.pipeline.failure import crash_logs, read_failure, record_failure
from tunebench.pipeline.run import Run, Station, say
from tunebench.pipeline.stations import find_stations
from tunebench.pipeline.survey import PURE_MATHS, jobs_of, skip_absent, survey, why_due
from tunebench.settings import ModelSettings

RUNS = Path(".tunebench")
JOBS_GETTING_READY = 3
CHATTER = re.compile(r"Select jobs|Execute \d+ jobs|Finished jobid|Conda environments")


@dataclass
class Schedule:
    run: Run
    due: dict[Job, str] = field(default_factory=dict)
    """Each with the reason."""
    publish: bool = False

    @property
    def measurements(self) -> list[Job]:
        return [job for job in self.due if job.backend in BACKENDS]

    @property
    def comparisons(self) -> list[Job]:
        return [job for job in self.due if job.backend in PEERS]

    @property
    def confirmations(self) -> list[Job]:
        return [job for job in self.due if job.backend == PLAN_BACKEND]

    @property
    def mixes(self) -> list[Job]:
        return [job for job in self.due if job.backend == MIXED_BACKEND]

    @property
    def without_ceilings(self) -> list[str]:
        """Of the hosts that are being tuned, those whose ceilings are absent or out of date."""
        run, tuned = self.run, {job.host for job in self.confirmations}

        def is_due(host: str) -> bool:
            known, now = read_ceilings(run.store, host), run.station(host).conditions(run.settings)
            return known is None or bool(changes(known.fingerprint, now, now))

        return [host for host in sorted(tuned) if run.settings.ceilings and is_due(host)]

    @property
    def queue_length(self) -> int:
        """How many GPU jobs may be under way: those that hold a card, and those that get ready."""
        cards = sum(len(station.cards) for station in self.run.stations)
        return cards + min(JOBS_GETTING_READY, self.run.settings.threads - 1)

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
            return {job: "not downloaded yet" for job, lacks in _all_jobs(model, run) if not lacks}
        skip_absent(model, run, error)
        return None
    due = {r.job: why for r in requests if not r.impossible and (why := why_due(r, run))}
    followers = {}
    for job, why in due.items():
        if job.backend not in (*PEERS, MIXED_BACKEND):
            followers[replace(job, backend=PLAN_BACKEND)] = why
            mixed = replace(job, backend=MIXED_BACKEND, math="tf32")
            if job.math in PURE_MATHS and any(request.job == mixed for request in requests):
                followers[mixed] = why
    return followers | due


def _all_jobs(model: ModelSettings, run: Run) -> list[tuple[Job, str | None]]:
    return [pair for station in run.stations for pair in jobs_of(model, station, run.settings)]


def _check_maths(run: Run) -> None:
    pairs = [pair for model in run.settings.models for pair in _all_jobs(model, run)]
    skipped = list(dict.fromkeys(f"{job.math} on {job.host}: {why}" for job, why in pairs if why))
    if all(why for _, why in pairs):
        raise MathUnsupportedError(
            f"Nothing can run. There is no {'; no '.join(skipped)}. Ask for fp32 instead."
        )
    for reason in skipped:
        say(f"Skipping {reason}.")


def _check_destinations(run: Run) -> None:
    results, output = run.settings.results, run.settings.output
    if Path(results).is_file():
        raise ConfigError(f"The results folder {results} is a file. Choose another.")
    if output and len(run.settings.models) * len(run.stations) > 1 and Path(output).is_file():
        raise ConfigError(f"For several plans, output must be a folder, and {output} is a file.")


def _describe(station: Station) -> str:
    details = [f"backends {' + '.join(station.environments)}"]
    if station.target:
        ordinals = ", ".join(str(card.ordinal) for card in station.cards)
        details = [f"device {ordinals}", f"tier sm{station.target.tier}", *details]
    return f"{station.host.title} ({', '.join(details)})"


def _published(run: Run, models: list[str]) -> bool:
    """Whether the plans and reports are there, and newer than every shard."""
    store = run.store
    for station in run.stations:
        host = station.host.name
        folder = store.root / host
        files = [store.root / "RESULTS.md", store.root / "index.html"]
        files += [folder / name for name in ("report.md", "report.html", "timings.parquet")]
        if station.confirms:
            files += [store.plan_path(host, model) for model in models]
        if any(read_budget(store, host, model) != run.settings.budget for model in models):
            return False
        newest = max(
            (path.stat().st_mtime for path in folder.glob("shards/**/*.parquet")), default=0
        )
        if not all(path.exists() and path.stat().st_mtime >= newest for path in files):
            return False
    return True


def plan_run(config: Mapping[str, Any], base: Path | None) -> Schedule:
    settings, run_id = settings_from(config, base), new_run_id()
    if settings.dry_run:
        scratch = (RUNS / run_id / "results").absolute()
        settings = replace(settings, results=str(scratch), output=None)
    run = Run(run_id, settings, tuple(find_stations(settings)), os.getpid())
    for station in run.stations:
        say(f"Host: {_describe(station)}")
    _check_maths(run)
    _check_destinations(run)

    found = {each.id: due for each in settings.models if (due := _due_jobs(each, run)) is not None}
    if not found:
        raise SourceMissingError("Every model's weights are absent, so there is nothing to tune.")
    due = {job: why for jobs in found.values() for job, why in jobs.items()}
    publish = bool(due or settings.output) or not _published(run, list(found))
    return Schedule(replace(run, models=tuple(found), due_jobs=len(due)), due, publish)


def start(config: Mapping[str, Any], config_files: Sequence[str | Path] | None) -> Schedule:
    drop_tf32_overrides()
    base = Path(config_files[-1]).absolute().parent if config_files else None
    try:
        schedule = plan_run(config, base)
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
