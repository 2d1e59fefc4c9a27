"""Whether a job is due (needs measuring), and what earlier jobs it draws on."""

from collections.abc import Set
from dataclasses import replace

from tunebench.backends import backends_on, is_plugged
from tunebench.ir.precision import MATHS, PRECISIONS, Math
from tunebench.names import counts_tokens
from tunebench.pipeline.run import Run
from tunebench.plan.fingerprint import Fingerprint, changes
from tunebench.store.folder import History
from tunebench.store.records import Request, read_ceilings
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND, Job
from tunebench.store.shard import Shard


def evidence_for(request: Request, run: Run) -> dict[str, History]:
    """The measurements that a confirmation draws on, by backend.

    They include backends that this run leaves out, so narrowing a run takes nothing from its plans.
    A plugin counts only if this run has it, and only as it is now.
    """
    local = run.local_host(request.job.host)
    backends = backends_on(local.device, run.settings.driver_only)
    backends += filter(is_plugged, local.environments)
    histories = {name: run.store.history(replace(request.job, backend=name)) for name in backends}

    def applies(name: str, found: Fingerprint) -> bool:
        fields = ["model", f"{name}_kernels"] if is_plugged(name) else ["model"]
        return not changes(found, request.fingerprint, fields)

    return {name: each for name, each in histories.items() if applies(name, each.fingerprint)}


def mixable_maths(model: str) -> list[Math]:
    """A language model's prompts and generations share its caches, which so have one type."""
    is_decoder = counts_tokens(model)
    return [x for x in MATHS if not is_decoder or PRECISIONS[x].activations == "float32"]


def confirmed_plans(job: Job, run: Run) -> list[Shard]:
    """Those of a mixed job's batch that are of the latest shapes, the most precise first."""
    jobs = (replace(job, backend=PLAN_BACKEND, math=math) for math in mixable_maths(job.model))
    shards = [shard for each in jobs if (shard := run.store.history(each).good)]
    latest = sorted(shards, key=lambda shard: shard.header.run_id)[-1:]
    return [x for x in shards if x.fingerprint["model"] == latest[0].fingerprint["model"]]


def has_maths_to_mix(job: Job, tuned_now: Set[Math], run: Run) -> bool:
    """Earlier tunes count, or a run of one math would outdate the mixed plan and leave none."""
    now = tuned_now & {*mixable_maths(job.model)}
    return bool(now) and len({*now, *(x.header.math for x in confirmed_plans(job, run))}) > 1


def pure_plans(job: Job, run: Run) -> list[Shard]:
    """The confirmations that a mixed plan draws on. At least two, or none."""
    return shards if len(shards := confirmed_plans(job, run)) > 1 else []


def full_fingerprint(request: Request, run: Run) -> Fingerprint:
    """A confirmation's fingerprint also covers its evidence, so it changes as that comes in."""
    if request.job.backend == MIXED_BACKEND:
        pure = pure_plans(request.job, run)
        runs = ", ".join(f"{shard.header.math} {shard.header.run_id}" for shard in pure)
        return (pure[-1].fingerprint if pure else {}) | request.fingerprint | {"measurements": runs}
    if request.job.backend != PLAN_BACKEND:
        return request.fingerprint
    evidence, inherited = evidence_for(request, run), Fingerprint()
    for history in evidence.values():
        inherited |= history.fingerprint
    shards = ", ".join(
        f"{name} {each.good.header.run_id}" for name, each in evidence.items() if each.good
    )
    return inherited | request.fingerprint | {"measurements": shards}


def why_due(request: Request, run: Run) -> str | None:
    history = run.store.history(request.job)
    if any(each and each.header.run_id == run.id for each in (history.good, history.failure)):
        return None  # A cluster is running the job again, after it had done its work.
    if history.failure:
        skipped = history.failure.header.outcome == "skipped"
        return f"its last attempt {'was skipped' if skipped else 'failed'}"
    if history.good is None:
        return "new"
    if differences := changes(history.fingerprint, full_fingerprint(request, run)):
        causes = [each for each in differences if not each.startswith("measurements ")]
        return "; ".join(causes or differences)
    job, structure = request.job, request.fingerprint["model"]
    if job.backend == PLAN_BACKEND and run.store.latest_structure(job.host, job.model) != structure:
        return "the plan is now for other shapes"
    return "remeasuring as asked" if run.settings.remeasure else None


def ceilings_are_due(run: Run, host: str) -> bool:
    known, now = (
        read_ceilings(run.store, host),
        run.local_host(host).ceiling_conditions(run.settings),
    )
    outdated = known is None or bool(changes(known.fingerprint, now, now))
    return run.settings.ceilings and (run.settings.remeasure or outdated)
