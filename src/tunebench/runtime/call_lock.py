"""The lock under which calls take turns, made safe against `os.fork`.

A child has only the thread that forked. Had another been inside a call, its lock and those of BLAS
would stay taken for ever, so a fork waits for the calls that are under way.
"""

import concurrent.futures.thread  # noqa: F401
import os
import threading
import weakref

from tunebench.errors import ConfigError

_locks: "weakref.WeakSet[CallLock]" = weakref.WeakSet()
_forking = threading.RLock()
_held_over_the_fork: "list[threading.RLock]" = []


class CallLock:
    def __init__(self, survives_fork: bool = True) -> None:
        self.bare = threading.RLock()  # The thread that forks may itself be inside a call.
        """Quicker to take, for a call that has checked its process already."""
        self._only_in = None if survives_fork else os.getpid()
        with _forking:
            _locks.add(self)

    def check_process(self) -> None:
        if self._only_in and self._only_in != os.getpid():
            raise ConfigError(
                "This model was loaded on a GPU before the process forked, and CUDA does not work "
                "in a forked child. Start processes with multiprocessing's 'spawn' method, and "
                "call tunebench.load in each."
            )

    def __enter__(self) -> None:
        self.check_process()
        self.bare.acquire()

    def __exit__(self, *_: object) -> None:
        self.bare.release()


def _take_all() -> None:
    _forking.acquire()
    for each in list(_locks):
        each.bare.acquire()
        _held_over_the_fork.append(each.bare)


def _release_all() -> None:
    while _held_over_the_fork:
        _held_over_the_fork.pop().release()
    _forking.release()


# The latest hook runs first. That of thread pools, which is why they are imported here, locks
# `submit`. It must run after this one, or a call that is waited for could never end.
os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
