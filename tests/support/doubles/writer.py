"""One of many processes that write to a store. It imports little, so that they start quickly."""

import os
import signal

from support.doubles.records import shard, timed
from tunebench.files import write_atomically
from tunebench.store.folder import Store


def write_and_check(folder, writer):
    if writer == 0:  # Dies with its bytes written, just before they would take their name.
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    Store(folder).add(shard([timed(ms=writer + 1.0)] * 200, run_id=f"run-{writer:02}"))
    for _ in range(20):
        write_atomically(folder / "cached", bytes([writer]) * 200_000)
        assert len(set((folder / "cached").read_bytes())) == 1
