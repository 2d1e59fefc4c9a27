"""Stops the workflow when the command that started it ends, even by SIGKILL.

The watchdog is a process that reads a pipe from that command. The pipe closes however it ends.
"""

import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from tunebench.measure.processes import kill_tree

CANCELLING_S = 30
MAY_SUBMIT = "--may-submit"


def stop_workflow(snakemake: psutil.Process, may_submit: bool) -> None:
    """Killing is safe at any point, but only Snakemake can take its jobs off a cluster's queue."""
    if may_submit:
        with suppress(psutil.Error):
            snakemake.send_signal(signal.SIGINT)
            for process in snakemake.children(recursive=True):  # It would wait for its local jobs.
                with suppress(psutil.Error):
                    if "tunebench.pipeline" in process.cmdline():
                        kill_tree(process)
            snakemake.wait(CANCELLING_S)
    kill_tree(snakemake)


@contextmanager
def watched(pid: int, may_submit: bool) -> Iterator[None]:
    command = [sys.executable, "-m", __name__, str(pid), *[MAY_SUBMIT] * may_submit]
    # In a session of its own, so that Ctrl-C does not reach it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        yield
        watchdog.kill()


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        workflow = psutil.Process(int(sys.argv[1]))
        sys.stdin.read()
        stop_workflow(workflow, MAY_SUBMIT in sys.argv)
