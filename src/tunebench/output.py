"""Standard output. A reader that leaves early, as `head` does, must not cost any work."""

import os
import sys
from pathlib import Path


def discard_output() -> None:
    """From here on, and what is still buffered too."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


def say(message: str) -> None:
    """For the user. A job's standard error goes to its log."""
    try:
        print(message, flush=True)
    except BrokenPipeError:
        discard_output()
