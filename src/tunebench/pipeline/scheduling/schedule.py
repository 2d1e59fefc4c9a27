"""Finds the jobs that are due on the hosts of one target."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, product

from tunebench.config.settings import Budget
from tunebench.errors import ConfigError, SourceMissingError
from tunebench.limits import JOBS
from tunebench.output import say
from tunebench.pipeline.run import LocalHost, Run
from tunebench.pipeline.scheduling.asked_jobs import all_jobs
from tunebench.pipeline.scheduling.due import ceilings_are_due, mixable_maths, why_due
from tunebench.pipeline.scheduling.footprints import Footprint
from tunebench.pipeline.scheduling.gaps import foreseen_gaps, unfilled
from tunebench.pipeline.scheduling.id_clashes import check_id_clashes
from tunebench.pipeline.scheduling.model_jobs import ModelJobs, model_jobs
from tunebench.pipeline.scheduling.models import models_to_schedule, skip_absent
from tunebench.pipeline.scheduling.outputs import check_destinations
from tunebench.pipeline.scheduling.recording import absence_shards, is_recorded
from tunebench.pipeline.scheduling.refusals import check_maths, refusals_of
from tunebench.store.checksums import is_published
from tunebench.store.origin import Origin
from tunebench.store.records import Request, budget_path, ceilings_are_damaged, has_budget
from tunebench.store.rows import MIXED_BACKEND, MIXED_MATH, PLAN_BACKEND, Job, is_peer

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
    """The models that have a gap to report, or jobs that the results have yet to list."""

    @cached_property
    def due(self) -> dict[Job, str]:
        return dict(self.reasons)

    @property
    def queue_length(self) -> int:
        """How many GPU jobs may be under way: those that hold a card, and those that get ready.

        It is zero if a job is due on the CPU, since getting ready would disturb its timings.
        """
        cards = sum(len(local.cards) for local in self.run.local_hosts)
        if not cards or not all(self.run.local_host(host).cards for host in self.hosts):
            return 0
        return cards + min(JOBS_GETTING_READY, self.run.settings.threads - 1)

    @cached_property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(job.host for job in self.due))

    @cached_property
    def models(self) -> list[str]:
        return list(dict.fromkeys([*(job.model for job in self.due), *self.declined]))


def _due_jobs(requests: Sequence[Request], run: Run) -> dict[Job, str]:
    """With the confirmations and mixed plans that depend on them."""
    asked = {request.job for request in requests}
    due = {r.job: why for r in requests if not r.impossible and (why := why_due(r, run))}
    followers = {}
    for job, why in due.items():
        if job.backend != MIXED_BACKEND and not is_peer(job.backend):
            followers[replace(job, backend=PLAN_BACKEND)] = why
            mixed = replace(job, backend=MIXED_BACKEND, math=MIXED_MATH)
            if job.math in mixable_maths(job.model) and mixed in asked:
                followers[mixed] = why
    return followers | due


def _check_count(run: Run) -> None:
    jobs = (job for model in run.models for job in all_jobs(model, run))
    JOBS.check_so_far(len(list(islice(jobs, JOBS.most + 1))), "The run")


def _describe(local: LocalHost) -> str:
    details = [f"backends {' + '.join(local.environments)}"]
    if local.target:
        ordinals = ", ".join(str(card.ordinal) for card in local.cards)
        details = [f"device {ordinals}", f"tier sm{local.target.tier}", *details]
    return f"{local.host.title} ({', '.join(details)})"


def _published(run: Run, local: LocalHost) -> bool:
    host, budget = local.host.name, run.settings.budget
    budgeted = (model for model in run.present if run.sets_budget(local, model))
    stored = all(has_budget(run.store, host, model, budget) for model in budgeted)
    return stored and is_published(run.store, host)


def _tell_of_kept_budgets(run: Run) -> None:
    kept = {
        budget_path(run.store, local.host.name, model)
        for local, model in product(run.local_hosts, run.present)
        if not run.sets_budget(local, model) and run.budget_for(local.host.name, model) != Budget()
    }
    for path in sorted(kept):
        say(f"{path.stem} keeps the budget that it was tuned under. To drop that, delete {path}.")


def _check_ids(run: Run, present: Collection[str], known: Sequence[ModelJobs]) -> None:
    """Once for each id. A model that is not downloaded yet is not among the `known`."""
    for model in {m.id: m for m in run.models if m.full_name in present}.values():
        own = [found for found in known if found.model.id == model.id]
        fingerprints = [request.fingerprint for found in own for request in found.requests]
        hashes = own[0].model.path_hashes if own else ()
        check_id_clashes(run, model, Origin(model.source.public_name, hashes, fingerprints))


def _only_retries(run: Run, due: Collection[Job], known: Sequence[ModelJobs]) -> bool:
    """A confirmation that had nothing to confirm left no shard, and is a retry all the same."""

    def case(job: Job) -> Job:
        return replace(job, backend="")

    retried = {case(job) for job in due if run.store.history(job).failure}
    possible = {r.job for found in known for r in found.requests if not r.impossible}
    return retried == set(map(case, due)) and not possible <= set(due)


def _has_a_gap(run: Run, found: ModelJobs) -> bool:
    return bool(unfilled(list(foreseen_gaps(run, found)), run.local_hosts))


def schedule_for(run: Run) -> Schedule:
    for local in run.local_hosts:
        say(f"Host: {_describe(local)}")
    hosts = [local.host.name for local in run.local_hosts]
    run = replace(run, id=run.store.run_id_after_all(run.id, hosts), models=models_to_schedule(run))
    check_destinations(run)
    _check_count(run)
    check_maths(run)

    due: dict[Job, str] = {}
    footprints: dict[str, Footprint] = {}
    present, known, vanished = [], [], []
    for model in run.models:
        try:
            found = model_jobs(model, run)
        except SourceMissingError as error:
            if not model.source.awaits_download:
                skip_absent(model, run, error)
                vanished += [model.full_name] if absence_shards(run, model.id) else []
                continue
            due |= {job: "not downloaded yet" for job, lacks in all_jobs(model, run) if not lacks}
        else:
            due, footprints = due | _due_jobs(found.requests, run), footprints | found.footprints
            known.append(found)
        present.append(model.full_name)
    if not present:
        raise SourceMissingError("Every model's weights are absent, so there is nothing to tune.")
    refusals = dict.fromkeys(line for found in known for line in refusals_of(found, run))
    if not due and all(request.impossible for found in known for request in found.requests):
        raise ConfigError(" ".join(["Nothing can run.", *refusals]))
    _check_ids(run, present, known)
    for line in refusals:
        say(line)

    for why, count in Counter(due.values()).items():
        say(f"{count} job{'s' * (count > 1)} to measure: {why}.")
    retries = _only_retries(run, due, known)
    run = replace(run, present=tuple(present), due_jobs=len(due), only_retries=retries)
    _tell_of_kept_budgets(run)
    tuned = {job.host for job in due if job.backend == PLAN_BACKEND}
    ceilings = [
        host
        for host in (local.host.name for local in run.local_hosts if local.makes_plans)
        if (host in tuned or ceilings_are_damaged(run.store, host)) and ceilings_are_due(run, host)
    ]
    published = all(_published(run, local) for local in run.local_hosts)
    if not (due or ceilings):
        say(f"Up to date: nothing to measure. The results are in {run.settings.results}.")
        say("`tunebench report` prints what to deploy, and the line that loads it.")
        if not published:
            say("The plans or reports are outdated or damaged, and will be written again.")
    declined = [f.model.full_name for f in known if _has_a_gap(run, f) or not is_recorded(run, f)]
    declined += vanished
    publish = bool(due or declined or ceilings or run.settings.output) or not published
    return Schedule(run, list(due.items()), publish, ceilings, footprints, declined)
