"""The quiet-host guard of a run."""

from functools import partial

from tunebench.host.guards import QuietGuard, foreign_load
from tunebench.pipeline.run import Run


def guard_of(run: Run) -> QuietGuard:
    return QuietGuard(run.settings.max_load, run.settings.max_wait, partial(foreign_load, run.pid))
