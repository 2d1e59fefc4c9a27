"""Ends a process with all that it started."""

from contextlib import suppress

import psutil


def kill_tree(process: psutil.Process) -> None:
    """Each is paused first, so that it starts nothing while its children are being ended."""
    with suppress(psutil.Error):
        process.suspend()
        for child in process.children():
            kill_tree(child)
        process.kill()
