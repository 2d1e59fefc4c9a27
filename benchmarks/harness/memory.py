"""The peak private memory (RssAnon) of a command and all that it starts. It needs Linux."""

import re
import subprocess
import time
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import NamedTuple

import psutil

from tunebench.measure.processes import kill_tree


class Usage(NamedTuple):
    status: int
    seconds: float
    peak_bytes: int


def _private_bytes(process):
    total = 0
    for each in (process, *process.children(recursive=True)):
        with suppress(OSError):  # It has just ended.
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text())
            total += 1024 * int(found[1]) if found else 0
    return total


def watched(command, output=subprocess.DEVNULL, stop_at_bytes=inf, **options):
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=output, **options)
    while process.poll() is None:
        if (peak := max(peak, _private_bytes(process))) > stop_at_bytes:
            kill_tree(process)
            return Usage(1, time.perf_counter() - start, peak)
        time.sleep(0.02)
    return Usage(process.returncode, time.perf_counter() - start, peak)
