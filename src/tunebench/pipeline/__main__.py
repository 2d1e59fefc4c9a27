"""What the rules call: `python -m tunebench.pipeline RUN_FOLDER RULE ARGUMENT...`."""

import importlib
import sys
from pathlib import Path

from tunebench.errors import TunebenchError
from tunebench.pipeline.failure import record_failure
from tunebench.pipeline.run import RunFolder


def main(folder: str, rule: str, *arguments: str) -> int:
    step = importlib.import_module(f"tunebench.pipeline.steps.{rule}")
    try:
        step.main(RunFolder(Path(folder)), *arguments)
    except TunebenchError as error:
        record_failure(Path(folder), error)
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
