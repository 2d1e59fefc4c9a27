"""Watching the memory, and crowding the cores."""

import subprocess
import sys
import time
import tracemalloc
from contextlib import contextmanager

import psutil
import pytest

from tunebench.errors import LimitError


@contextmanager
def refused(message):
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@contextmanager
def busy_cores(niceness=0):
    burners = [
        subprocess.Popen(
            [sys.executable, "-c", f"import os; os.nice({niceness})\nwhile True: pass"]
        )
        for _ in range(2 * psutil.cpu_count())
    ]
    try:
        time.sleep(0.5)
        yield
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
