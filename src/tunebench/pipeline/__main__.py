"""What the rules call: `python -m tunebench.pipeline RUN_FOLDER STEP ARGUMENT...`."""

import importlib
import sys
from pathlib import Path

from tunebench.errors import TunebenchError
from tunebench.pipeline.failure import record_failure
from tunebench.pipeline.run import RunFolder

# Each is imported only by the job that needs it.
STEPS = {
    "identify": "cluster.targets",
    "plan": "cluster.targets",
    "bundle": "cluster.submissions",
    "probe": "steps.prepare",
    "fetch": "steps.prepare",
    "compile": "steps.prepare",
    "measure": "jobs.attempt",
    "confirm": "jobs.attempt",
    "mix": "jobs.attempt",
    "ceilings": "steps.ceilings",
    "aggregate": "steps.choose",
    "select": "steps.choose",
    "report": "steps.finish",
    "verdict": "scheduling.gaps",
}


def main(folder: str, step: str, *arguments: str) -> int:
    module = importlib.import_module(f"tunebench.pipeline.{STEPS[step]}")
    try:
        getattr(module, f"{step}_step")(RunFolder(Path(folder)), *arguments)
    except TunebenchError as error:
        record_failure(Path(folder), error)
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
