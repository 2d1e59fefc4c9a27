"""Takes benchmarks through their phases together, so that nothing is timed on a busy machine.

A benchmark has `tunes`, which maps each id to a model's name and its keys in the config, and:

    start_peers()   starts the workers that compile under PyTorch, and gives them
    start_plans()   starts those that will load a plan, and gives them
    warm_up()       has them load, and waits
    measure()       times one worker after another
    targets()       gives a `Target` for each, from whatever was measured
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import tunebench
from harness import card
from harness.figures import print_targets
from harness.flags import tuning_parser
from harness.models import save, source_of
from harness.workers import Worker
from tunebench.measure.processes import kill_tree

PREPARED_BY, TUNED_BY = 0.5, 0.87
"""Shares of the deadline. What is not done by then is dropped, so that the rest is timed."""
CORES = len(os.sched_getaffinity(0))


def parser_for(description):
    parser = tuning_parser(description)
    parser.add_argument(
        "--folder",
        type=lambda text: Path(text).absolute(),
        default=".tunebench/zoo",
        help="keeps the models, plans and logs for the next run (default: %(default)s)",
    )
    parser.add_argument(
        "--deadline", type=int, default=7200, help="seconds after which to report what there is"
    )
    return parser


def load(folder, name, plan_id, math=card.MATH):
    return tunebench.load(source_of(folder, name), folder / "results", id=plan_id, math=math)


def _start_tune(folder, tunes, flags):
    models = [
        {"id": plan_id, "source": str(source_of(folder, name)), **keys}
        for plan_id, (name, keys) in tunes.items()
    ]
    config = {"models": models, "results": str(folder / "results"), "device": 0}
    config |= {"math": [card.MATH], "backends": card.BACKENDS}
    # The guard would take our idle workers for intruders.
    config |= {"energy_seconds": 0, "ceilings": False, "max_load": 0}
    (file := folder / "tune.json").write_text(json.dumps(config))
    with (folder / "logs/tune.log").open("w") as log:
        command = [sys.executable, "-m", "tunebench", "tune", "--config", file, *flags]
        return psutil.Popen(command, stdout=log, stderr=log)


def _finish_tune(folder, tune, until):
    with suppress(psutil.TimeoutExpired):
        if tune.wait(max(0, until - time.monotonic())) == 0:
            return
    kill_tree(tune)
    last_lines = (folder / "logs/tune.log").read_text().splitlines()[-8:]
    print("The tune is incomplete. It ended with:", *last_lines, sep="\n  ", flush=True)
    # This writes the plans that were confirmed.
    command = [sys.executable, "-m", "tunebench", "report", "--results", folder / "results"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=False)


def _phases(benchmarks, folder, deadline, flags):
    start = time.monotonic()

    def announce(what):
        print(f"{time.monotonic() - start:.0f} s: {what}", flush=True)

    tunes = {plan_id: x for each in benchmarks for plan_id, x in each.tunes.items()}
    names = dict.fromkeys(name for name, _ in tunes.values())
    with card.reserved():
        savers = {name: Worker(folder, f"save-{name}", save, folder, name) for name in names}
        workers = [worker for each in benchmarks for worker in each.start_peers()]
        for saver in savers.values():
            saver.wait(start + PREPARED_BY * deadline)
        announce("the models are saved")
        saved = {plan_id: x for plan_id, x in tunes.items() if not savers[x[0]].failed}
        tune = _start_tune(folder, saved, flags)
        workers += [worker for each in benchmarks for worker in each.start_plans()]
        for worker in workers:
            worker.wait(start + PREPARED_BY * deadline)
        announce("the peers are compiled")
    _finish_tune(folder, tune, start + TUNED_BY * deadline)
    announce("the tune has ended")
    for each in benchmarks:
        each.warm_up()
    announce("the plans are loaded")
    for each in benchmarks:
        each.measure()
    announce("all is timed")


def run(benchmarks, options, flags):
    """Gives the exit status."""
    for part in ("logs", "models"):
        (options.folder / part).mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    signal.alarm(options.deadline)
    try:
        _phases(benchmarks, options.folder, options.deadline, flags)
    except KeyboardInterrupt:
        print("Stopped early.")
    finally:
        signal.alarm(0)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()

    return print_targets([target for each in benchmarks for target in each.targets()])
