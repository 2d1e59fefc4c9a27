"""What the worker of a `measure` job does."""

import time
from dataclasses import replace
from functools import partial
from math import inf

from tunebench.engines.base import Commission, Runner
from tunebench.errors import ExecutionError
from tunebench.measure.bench import SearchLimit, UnboundCandidate
from tunebench.measure.bound import BoundPeer
from tunebench.measure.race import StoppingRule
from tunebench.pipeline.jobs.context import JobContext
from tunebench.store.rows import Row

SEARCH = {"cuda": StoppingRule(0.01, cap_s=0.02), "cpu": StoppingRule(0.03, cap_s=0.05)}
WHOLE = {
    "cuda": StoppingRule(0.002, cap_s=0.1, fewest=15, behind=inf, outclassed=inf),
    "cpu": StoppingRule(0.02, cap_s=1.5, behind=inf, outclassed=inf),
}


def whole_rule(context: JobContext) -> StoppingRule:
    count = context.task.run.settings.repetitions
    if count and context.task.model.workload:
        return StoppingRule.exactly(count)
    return WHOLE[context.device.kind]


def measure_peer(context: JobContext) -> None:
    job, peer, case = context.task.job, context.ready.peer, context.case(context.oracle(None))
    assert peer
    subject = context.ready.subject
    given = case.inputs, case.output, subject.file
    variants = peer.variants(Commission(context.graph, job.batch, job.math, context.device, *given))

    runners: dict[str | None, Runner] = {}

    def bind(name: str) -> BoundPeer:
        runner = runners[name] = variants[name]()
        if (runner.backend_active, runner.device_active) != (job.backend, context.device.kind):
            raise ExecutionError(
                f"it ran as {runner.provider or runner.backend_active} on {runner.device_active}, "
                f"and not as {job.backend} on {context.device.kind}"
            )
        return BoundPeer(context.device, runner)

    candidates = [
        UnboundCandidate(
            replace(context.whole_row(), candidate=name, rank=rank), partial(bind, name)
        )
        for rank, name in enumerate(variants)
    ]
    if not candidates:
        raise ExecutionError(f"The {job.backend} backend offers no variant. Give it one.")
    rows = [
        replace(row, provider=runners[row.candidate].provider) if row.candidate in runners else row
        for row in context.bench.measure(case, candidates, whole_rule(context))
    ]
    best, *others = sorted(rows, key=lambda row: row.median_ms or inf)
    if best.status == "ok":
        joules = context.joules_per_item(runners[best.candidate].launch, best.median_ms)
        best = replace(best, joules_per_item=joules)
    context.deliver([best, *others])


def measure(context: JobContext) -> None:
    backend, start = context.task.job.backend, time.perf_counter()
    context.backends.backend(backend)
    opening_ms = context.ready.loading_ms + 1e3 * (time.perf_counter() - start)
    groups = context.unfinished()
    for done, group in enumerate(groups):
        first, names = group[0], [boundary.name for boundary in group]
        # Half of a boundary's time goes to admitting candidates, and half to racing them.
        share_s = (context.deadline - time.monotonic()) / (len(groups) - done) / 2
        search_limit = SearchLimit(context.task.run.settings.candidates, time.monotonic() + share_s)
        try:
            if field := context.offers(backend, first):
                rows = context.race(group, field, SEARCH[context.device.kind], search_limit)
            else:
                reason = f"the {backend} backend has no candidate for {type(first.op).__name__}"
                rows = [Row(first.name, backend, None, "unsupported", reason, names)]
        except ExecutionError as error:
            error.where = context.where(first.name)
            raise
        context.deliver([replace(row, backend_setup_ms=opening_ms) for row in rows])
