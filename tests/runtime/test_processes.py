"""A loaded model in a program that forks or pickles."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.tiny import images, write_tiny

import tunebench
from tunebench.errors import ConfigError
from tunebench.runtime.call_lock import CallLock

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def exit_status_in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode


@pytest.fixture
def model(tmp_path):
    source = write_tiny(tmp_path / "tiny.safetensors")
    return tunebench.load(source, backend="cpu", telemetry=tunebench.Collector())


def test_a_child_that_is_forked_during_another_threads_call_can_call_the_model(model):
    x, inside, forking = images(2), threading.Event(), threading.Event()
    wanted = model(x)

    class SlowInput:
        def __array__(self, *_, **__):
            inside.set()
            forking.wait(0.3)
            return x

    caller = threading.Thread(target=model, args=[SlowInput()])
    caller.start()
    inside.wait()
    assert exit_status_in_a_child(lambda: np.testing.assert_array_equal(model(x), wanted)) == 0
    forking.set()
    caller.join()
    np.testing.assert_array_equal(model(x), wanted)


def test_a_gpu_model_in_a_forked_child_says_what_to_do():
    lock = CallLock(survives_fork=False)

    def call():
        with pytest.raises(ConfigError, match="'spawn'"), lock:
            pass

    with lock:
        assert exit_status_in_a_child(call) == 0


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_pickling_says_what_to_do(model, duplicate):
    with pytest.raises(ConfigError, match=r"call tunebench\.load in each process"):
        duplicate(model)


FORK_WHILE_A_CALL_USES_A_POOL = """
import os, threading
from tunebench.runtime.call_lock import CallLock  # As `tunebench.Collector` does, before `load`.
from concurrent.futures import ThreadPoolExecutor

lock, inside, forking = CallLock(), threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

def bind_a_new_size():
    with lock, ThreadPoolExecutor(1) as pool:
        inside.set()
        forking.wait()
        threading.Event().wait(0.2)
        pool.submit(int).result()

threading.Thread(target=bind_a_new_size).start()
inside.wait()
os.fork() or os._exit(0)
"""


def test_a_fork_waits_for_a_call_that_has_yet_to_hand_work_to_a_pool():
    subprocess.run([sys.executable, "-c", FORK_WHILE_A_CALL_USES_A_POOL], check=True, timeout=20)
