"""Finds the jobs that are due on the hosts of one target."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from tunebench.errors import ConfigError, SourceMissingError, TunebenchError
from tunebench.ledger.records import Request, read_budget
from tunebench.ledger.rows import MIXED_BACKEND, PLAN_BACKEND, Job
from tunebench.limits import JOBS
from tunebench.models.sources import HUB, public_name
from tunebench.names import id_of
from tunebench.output import say
from tunebench.peers import is_peer
from tunebench.pipeline.due import PURE_MATHS, ceilings_are_due, why_due
from tunebench.pipeline.footprints import Footprint
from tunebench.pipeline.gguf_jobs import gguf_jobs
from tunebench.pipeline.recording import unrecorded_refusals
from tunebench.pipeline.refusals import check_maths, refusals_of
from tunebench.pipeline.run import Run, Station, skip_absent
from tunebench.pipeline.survey import all_jobs, survey
from tunebench.pipeline.workloads import by_workload
from tunebench.tuning.plan import Plan

JOBS_GETTING_READY = 3


@dataclass
class Schedule:
    run: Run
    reasons: list[tuple[Job, str]] = field(default_factory=list)
    """The jobs that are due, and why."""
    publish: bool = False
    without_ceilings: list[str] = field(default_factory=list)
    footprints: dict[str, Footprint] = field(default_factory=dict)
    declined: list[str] = field(default_factory=list)
    """The models with a job that cannot run, where the results have yet to say so."""

    @cached_property
    def due(self) -> dict[Job, str]:
        return dict(self.reasons)

    def jobs(self, backends: Collection[str], host: str | None = None) -> list[Job]:
        return [job for job in self.due if job.backend in backends and host in (None, job.host)]

    @property
    def queue_length(self) -> int:
        """How many GPU jobs may be under way: those that hold a card, and those that get ready.

        It is zero if a job is due on the CPU, since getting ready would disturb its timings.
        """
        cards = sum(len(station.cards) for station in self.run.stations)
        if not cards or not all(self.run.station(host).cards for host in self.hosts):
            return 0
        return cards + min(JOBS_GETTING_READY, self.run.settings.threads - 1)

    @cached_property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(job.host for job in self.due))

    @cached_property
    def models(self) -> list[str]:
        return list(dict.fromkeys([*(job.model for job in self.due), *self.declined]))


def _due_jobs(requests: Sequence[Request], run: Run) -> dict[Job, str]:
    """With the jobs that draw on them."""
    asked = {request.job for request in requests}
    due = {r.job: why for r in requests if not r.impossible and (why := why_due(r, run))}
    followers = {}
    for job, why in due.items():
        if job.backend != MIXED_BACKEND and not is_peer(job.backend):
            followers[replace(job, backend=PLAN_BACKEND)] = why
            mixed = replace(job, backend=MIXED_BACKEND, math="tf32")
            if job.math in PURE_MATHS and mixed in asked:
                followers[mixed] = why
    return followers | due


def _check_count(run: Run) -> None:
    jobs = (job for model in run.settings.models for job in all_jobs(model, run))
    JOBS.check_so_far(len(list(islice(jobs, JOBS.most + 1))), "The run")


def _check_destinations(run: Run) -> None:
    results, output = run.settings.results, run.settings.output
    if Path(results).is_file():
        raise ConfigError(f"The results folder {results} is a file. Choose another.")
    if output and len(run.settings.ids) * run.hosts_at_most > 1 and Path(output).is_file():
        raise ConfigError(f"For several plans, output must be a folder, and {output} is a file.")


def _describe(station: Station) -> str:
    details = [f"backends {' + '.join(station.environments)}"]
    if station.target:
        ordinals = ", ".join(str(card.ordinal) for card in station.cards)
        details = [f"device {ordinals}", f"tier sm{station.target.tier}", *details]
    return f"{station.host.title} ({', '.join(details)})"


def _published(run: Run, station: Station, planned: list[str]) -> bool:
    host, planned = station.host.name, planned if station.confirms else []
    budgets = {
        read_budget(run.store, host, model)
        for model in run.models
        if run.sets_budget(station, model)
    }
    return run.store.is_published(host, planned) and budgets <= {run.settings.budget}


def _warn_of_replaced_plans(run: Run, due: Collection[Job]) -> None:
    """Ids come from file names, so two models easily have the same."""
    planned = {(job.host, id_of(job.model)) for job in due if job.backend == PLAN_BACKEND}
    sources = {model.id: public_name(model.source) for model in run.settings.models}
    for host, model_id in sorted(planned):
        with suppress(TunebenchError):  # There is no plan, or none that could be used.
            earlier = Plan.read(run.store.plan_path(host, model_id)).model.source
            if earlier != sources[model_id]:
                say(
                    f"The plan {model_id} is for {earlier}, and will be replaced by one for "
                    f"{sources[model_id]}. To keep both, stop now and give this model another id."
                )


def schedule_for(run: Run, download: bool = False) -> Schedule:
    for station in run.stations:
        say(f"Host: {_describe(station)}")
    run = by_workload(run, download)
    _check_count(run)
    check_maths(run)
    _check_destinations(run)

    due: dict[Job, str] = {}
    footprints: dict[str, Footprint] = {}
    present, surveys = [], []
    for model in run.settings.models:
        try:
            found = survey(model, run, download)
        except SourceMissingError as error:
            if download or not model.source.startswith(HUB):
                skip_absent(model, run, error)
                continue
            due |= {job: "not downloaded yet" for job, lacks in all_jobs(model, run) if not lacks}
            due |= {job: "not downloaded yet" for job, _, why in gguf_jobs(model, run) if not why}
        else:
            due, footprints = due | _due_jobs(found.requests, run), footprints | found.footprints
            surveys.append(found)
        present.append(model.full_name)
    if not present:
        raise SourceMissingError("Every model's weights are absent, so there is nothing to tune.")
    refusals = dict.fromkeys(line for found in surveys for line in refusals_of(found, run))
    if not due and all(request.impossible for found in surveys for request in found.requests):
        raise ConfigError(" ".join(["Nothing can run.", *refusals]))
    for line in refusals:
        say(line)

    for why, count in Counter(due.values()).items():
        say(f"{count} job{'s' * (count > 1)} due: {why}.")
    _warn_of_replaced_plans(run, due)
    if not due:
        say(f"Up to date: nothing to measure. The results are in {run.settings.results}.")
    run = replace(run, models=tuple(present), due_jobs=len(due))
    unplanned = {found.model.full_name for found in surveys if found.why_no_plan}
    planned = [model for model in present if model not in unplanned]
    published = all(_published(run, station, planned) for station in run.stations)
    declined = [found.model.full_name for found in surveys if unrecorded_refusals(run, found)]
    publish = bool(due or declined or run.settings.output) or not published
    tuned = sorted({job.host for job in due if job.backend == PLAN_BACKEND})
    ceilings = [host for host in tuned if ceilings_are_due(run, host)]
    return Schedule(run, list(due.items()), publish, ceilings, footprints, declined)
