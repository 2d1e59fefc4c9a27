"""What the worker of a `measure` job does."""

import time
from dataclasses import replace

from tunebench.errors import ExecutionError
from tunebench.ledger.rows import Row
from tunebench.measure.race import StoppingRule
from tunebench.pipeline.workshop import Workshop

SEARCH = {"cuda": StoppingRule(0.01, cap_s=0.02), "cpu": StoppingRule(0.03, cap_s=0.05)}


def measure(shop: Workshop) -> None:
    backend, width, start = (
        shop.task.job.backend,
        shop.task.run.settings.candidates,
        time.perf_counter(),
    )
    shop.toolbox.backend(backend)
    opening_ms = 1e3 * (time.perf_counter() - start)
    for group in shop.unfinished():
        first, names = group[0], [boundary.name for boundary in group]
        try:
            if field := shop.offers(backend, first):
                rows = shop.race(group, field, SEARCH[shop.device.kind], width)
            else:
                reason = f"the {backend} backend has no candidate for {type(first.op).__name__}"
                rows = [Row(first.name, backend, None, "unsupported", reason, names)]
        except ExecutionError as error:
            error.where = shop.where(first.name)
            raise
        shop.deliver([replace(row, backend_setup_ms=opening_ms) for row in rows])
