"""Objects in processes of their own, which get ready side by side and are timed in turn."""

import multiprocessing
import os
import sys
import time
import traceback
from contextlib import suppress

import psutil
import torch

from tunebench.measure.processes import kill_tree

ANSWER_S = 60


def _serve(pipe, log, make, arguments):
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    torch.set_num_threads(1)
    try:
        held = make(*arguments)
        pipe.send((None, None))
        while held is not None:
            method, *arguments = pipe.recv()
            pipe.send((getattr(held, method)(*arguments), None))
    except Exception:
        pipe.send((None, traceback.format_exc(-6)))
        raise


class Worker:
    """Holds what `make(*arguments)` gives. Once it has failed, its answers are None."""

    def __init__(self, folder, title, make, *arguments):
        self.title, self.failed, self._pending = title, False, 1
        context, log = multiprocessing.get_context("spawn"), folder / "logs" / f"{title}.log"
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, log, make, arguments))
        self._process.start()
        theirs.close()

    def begin(self, method, *arguments):
        self._pending += 1
        with suppress(OSError):  # `wait` says why it ended.
            self._pipe.send((method, *arguments))

    def wait(self, until=None):
        """For all that was begun, and gives the last answer. `until` is a `time.monotonic`."""
        answer, until = None, until or time.monotonic() + ANSWER_S
        while self._pending and not self.failed:
            self._pending -= 1
            try:
                answered = self._pipe.poll(max(0, until - time.monotonic()))
                answer, failure = self._pipe.recv() if answered else (None, "It took too long.")
            except (EOFError, OSError):
                failure = "It crashed."
            if failure:
                print(f"{self.title} failed. {failure}", flush=True)
                self.failed = True
                with suppress(psutil.NoSuchProcess):
                    kill_tree(psutil.Process(self._process.pid))
        return None if self.failed else answer

    def ask(self, method, *arguments):
        self.begin(method, *arguments)
        return self.wait()
