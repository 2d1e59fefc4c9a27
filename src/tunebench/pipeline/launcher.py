"""Starts the Snakemake workflow for `tunebench tune`."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tunebench.errors import ConfigError, ExecutionError, StorageError, TunebenchError
from tunebench.files import cache_folder, expand_user, workflow_folder, write_json
from tunebench.pipeline.failure import crash_logs, prune_runs, read_failure

LOG_LINES, CANCELLING_S = 40, 30


def _working_folder() -> Path:
    parent = cache_folder() / "runs"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        prune_runs(parent)
        return Path(tempfile.mkdtemp(dir=parent))
    except OSError as error:
        raise StorageError(
            f"Cannot write {parent}: {error.strerror}. Set TUNEBENCH_CACHE to another folder."
        ) from error


def _locate_profile(name: str) -> str:
    """A folder of the user's, one of ours, or else a name that Snakemake looks up itself."""
    shipped = workflow_folder() / "workflow/profiles" / name
    places = [shipped] if name == "default" else [expand_user(name), shipped]
    return next((str(place.absolute()) for place in places if place.is_dir()), name)


def _unexplained_stop(log: Path, profile: str | None) -> TunebenchError:
    """For when Snakemake failed, and none of our steps did."""
    text = log.read_text()
    if executor := re.search(r"--executor\S*: invalid choice: '(.+?)'", text):
        return ConfigError(
            f"The profile {profile} needs Snakemake's {executor[1]} executor. Run "
            f"`pip install snakemake-executor-plugin-{executor[1]}`."
        )
    if "profile directory given" in text:
        shipped = sorted(path.name for path in (workflow_folder() / "workflow/profiles").iterdir())
        return ConfigError(
            f"There is no profile {profile}. Choose from {', '.join(shipped)}, or name a folder "
            "that holds a profile.yaml."
        )
    tail = "\n".join(text.splitlines()[-LOG_LINES:])
    return ExecutionError(
        f"Snakemake stopped unexpectedly. The logs are under {log.parent}.\n{tail}"
    )


def _stop(pid: int) -> None:
    """Killing is safe at any point, and Snakemake itself would wait for its running job."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def run_workflow(config: Mapping[str, Any], profile: str | None, cores: int | None) -> None:
    """`config` must hold absolute paths, since Snakemake works in a folder of its own."""
    folder = _working_folder()
    write_json(folder / "config.json", config)
    command = [
        sys.executable,
        "-m",
        "snakemake",
        "tune",
        "--snakefile",
        str(workflow_folder() / "Snakefile"),
    ]
    command += ["--directory", str(folder), "--configfile", str(folder / "config.json")]
    command += ["--profile", _locate_profile(profile)] if profile else []
    command += ["--workflow-profile", "none" if profile else _locate_profile("default")]
    command += ["--cores", str(cores)] if cores else []
    environment = dict(os.environ)
    if "PYTHONPATH" in environment:  # It may be relative, and the jobs run elsewhere.
        environment["PYTHONPATH"] = os.pathsep.join(
            map(os.path.abspath, environment["PYTHONPATH"].split(os.pathsep))
        )
    log = folder / "snakemake.log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, stderr=file, env=environment) as snakemake,
    ):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            status = snakemake.wait()
        except KeyboardInterrupt:
            if profile:  # Only Snakemake can take its jobs off a cluster's queue.
                snakemake.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    snakemake.wait(CANCELLING_S)
            _stop(snakemake.pid)
            shutil.rmtree(folder, ignore_errors=True)
            print(
                "Stopped. What was measured is kept, and the same command goes on.", file=sys.stderr
            )
            raise

    failure = read_failure(folder) if status else None  # A cluster job may fail and then succeed.
    if status and failure is None:
        raise _unexplained_stop(log, profile)
    if logs := crash_logs(folder):
        print(f"A worker crashed; see {logs[0]}", file=sys.stderr)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    if failure:
        error = TunebenchError(failure.message)
        error.exit_status = failure.exit_status
        raise error
