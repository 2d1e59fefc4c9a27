"""Starts the Snakemake workflow for `tunebench tune`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from tunebench.devices.cards import Card
from tunebench.devices.sensors import CALLER_VARIABLE
from tunebench.errors import ConfigError, ExecutionError, StorageError, TunebenchError
from tunebench.files import cache_folder, expand_user, workflow_folder, write_json
from tunebench.pipeline.failure import claim_run, crash_logs, prune_runs, read_failure
from tunebench.pipeline.launch.user import missing_user_variables
from tunebench.pipeline.launch.watchdog import stop_workflow, watched

LOG_LINES = 40
SHARED_FILES = (
    "input-output persistence sources storage-local-copies software-deployment "
    "software-deployment-cache"
)
"""As in the default profile: all but Snakemake's source cache, which would be in the home."""


def _working_folder() -> tuple[Path, int]:
    """With the descriptor that keeps it from being pruned."""
    parent = cache_folder() / "runs"
    try:
        parent.mkdir(exist_ok=True)
        prune_runs(parent)
        folder = Path(tempfile.mkdtemp(dir=parent))
        return folder, claim_run(folder)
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


def _command(folder: Path, profile: str | None, cores: int | None) -> list[str]:
    command = [sys.executable, "-m", "snakemake", "tune"]
    command += ["--snakefile", str(workflow_folder() / "Snakefile")]
    command += ["--directory", str(folder), "--configfile", str(folder / "config.json")]
    command += ["--shared-fs-usage", *SHARED_FILES.split()]
    command += ["--profile", _locate_profile(profile)] if profile else []
    command += ["--workflow-profile", "none" if profile else _locate_profile("default")]
    return command + (["--cores", str(cores)] if cores else [])


def _environment(caller_cards: Sequence[Card]) -> dict[str, str]:
    environment = os.environ | missing_user_variables()
    environment[CALLER_VARIABLE] = " ".join(card.uuid for card in caller_cards)
    if "PYTHONPATH" in environment:  # It may be relative, and the jobs run elsewhere.
        environment["PYTHONPATH"] = os.pathsep.join(
            map(os.path.abspath, environment["PYTHONPATH"].split(os.pathsep))
        )
    return environment


def _run_snakemake(
    command: list[str], environment: dict[str, str], log: Path, may_submit: bool
) -> int | None:
    """Its exit status, or None if it was stopped."""
    # A notebook shows what is written to `sys.stdout`, and not what a child writes.
    output = None if sys.stdout is sys.__stdout__ else subprocess.PIPE
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, stdout=output, stderr=file, env=environment, text=True, errors="replace"
        ) as snakemake,
        watched(snakemake.pid, may_submit),
    ):
        try:
            for line in snakemake.stdout or ():
                print(line, end="", flush=True)
            return snakemake.wait()
        except KeyboardInterrupt:
            if snakemake.poll() is None:
                stop_workflow(psutil.Process(snakemake.pid), may_submit)
            return None


def run_workflow(
    config: Mapping[str, Any],
    profile: str | None,
    cores: int | None = None,
    caller_cards: Sequence[Card] = (),
) -> None:
    """`config` must hold absolute paths, since Snakemake works in a folder of its own."""
    folder, claim = _working_folder()
    log = folder / "snakemake.log"
    try:
        write_json(folder / "config.json", config)
        command, environment = _command(folder, profile, cores), _environment(caller_cards)
        status = _run_snakemake(command, environment, log, may_submit=bool(profile))
    finally:
        os.close(claim)
    if status is None:
        shutil.rmtree(folder, ignore_errors=True)
        print("Stopped. What was measured is kept, and the same command goes on.", file=sys.stderr)
        raise KeyboardInterrupt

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
