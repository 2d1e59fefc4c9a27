"""Holds Python's garbage collector off while a model is bound or captured.

What it frees would synchronise the device, which spoils a capture. And the many objects of a new
size would set off a full collection, which takes 0.1 s in a process that has imported PyTorch.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
_pauses: list[bool] = []
"""For each that is under way, whether the collector was on when it began."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """Threads may overlap in this. The last to leave puts back what the first found."""
    with _lock:
        _pauses.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _pauses.pop() and not _pauses:
                gc.enable()
