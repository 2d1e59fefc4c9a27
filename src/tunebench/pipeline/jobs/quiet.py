"""The quiet-host guard of a run."""

import os
from functools import partial

from tunebench.devices.guards import QuietGuard, foreign_load
from tunebench.pipeline.run import Run


def guard_of(run: Run) -> QuietGuard:
    load = partial(foreign_load, run.pid or os.getpid())
    return QuietGuard(run.settings.max_load, run.settings.max_wait, load)
