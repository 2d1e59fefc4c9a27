"""What the worker of a `measure` job does."""

import time
from dataclasses import replace
from functools import partial
from math import inf

from tunebench.errors import ExecutionError
from tunebench.ledger.rows import Row
from tunebench.measure.bench import Entrant, Reach
from tunebench.measure.contenders import PeerContender
from tunebench.measure.race import StoppingRule
from tunebench.peers.base import Commission, Runner
from tunebench.pipeline.workshop import Workshop

SEARCH = {"cuda": StoppingRule(0.01, cap_s=0.02), "cpu": StoppingRule(0.03, cap_s=0.05)}
WHOLE = {
    "cuda": StoppingRule(0.002, cap_s=0.1, fewest=15, behind=inf, outclassed=inf),
    "cpu": StoppingRule(0.02, cap_s=1.5, behind=inf, outclassed=inf),
}


def whole_rule(shop: Workshop) -> StoppingRule:
    count = shop.task.run.settings.repetitions
    if count and shop.task.model.workload:
        return StoppingRule.exactly(count)
    return WHOLE[shop.device.kind]


def measure_peer(shop: Workshop) -> None:
    job, peer, case = shop.task.job, shop.ready.peer, shop.case(shop.question(None))
    assert peer
    subject = shop.ready.subject
    given = case.inputs, case.output, subject.file
    variants = peer.variants(Commission(shop.graph, job.batch, job.math, shop.device, *given))

    runners: dict[str | None, Runner] = {}

    def bind(name: str) -> PeerContender:
        runner = runners[name] = variants[name]()
        if (runner.backend_active, runner.device_active) != (job.backend, shop.device.kind):
            raise ExecutionError(
                f"it ran as {runner.provider or runner.backend_active} on {runner.device_active}, "
                f"and not as {job.backend} on {shop.device.kind}"
            )
        return PeerContender(shop.device, runner)

    entrants = [
        Entrant(replace(shop.whole_row(), candidate=name, rank=rank), partial(bind, name))
        for rank, name in enumerate(variants)
    ]
    if not entrants:
        raise ExecutionError(f"The {job.backend} backend offers no variant. Give it one.")
    rows = [
        replace(row, provider=runners[row.candidate].provider) if row.candidate in runners else row
        for row in shop.bench.measure(case, entrants, whole_rule(shop))
    ]
    best, *others = sorted(rows, key=lambda row: row.median_ms or inf)
    if best.status == "ok":
        joules = shop.joules_per_item(runners[best.candidate].launch, best.median_ms)
        best = replace(best, joules_per_item=joules)
    shop.deliver([best, *others])


def measure(shop: Workshop) -> None:
    backend, start = shop.task.job.backend, time.perf_counter()
    shop.toolbox.backend(backend)
    opening_ms = shop.ready.loading_ms + 1e3 * (time.perf_counter() - start)
    groups = shop.unfinished()
    for done, group in enumerate(groups):
        first, names = group[0], [boundary.name for boundary in group]
        # Half of a boundary's time goes to admitting candidates, and half to racing them.
        share_s = (shop.deadline - time.monotonic()) / (len(groups) - done) / 2
        reach = Reach(shop.task.run.settings.candidates, time.monotonic() + share_s)
        try:
            if field := shop.offers(backend, first):
                rows = shop.race(group, field, SEARCH[shop.device.kind], reach)
            else:
                reason = f"the {backend} backend has no candidate for {type(first.op).__name__}"
                rows = [Row(first.name, backend, None, "unsupported", reason, names)]
        except ExecutionError as error:
            error.where = shop.where(first.name)
            raise
        shop.deliver([replace(row, backend_setup_ms=opening_ms) for row in rows])
