"""Turns whatever a plugin's code raises into an error that names the plugin and the line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunebench.errors import InvalidGeometryError, PluginError, TunebenchError

PACKAGE = Path(__file__).parents[1]


def _place(error: BaseException) -> str:
    """The line of the plugin at which the trouble began."""
    if isinstance(error, SyntaxError):
        return ""  # Its own message says.
    frames = traceback.extract_tb(error.__traceback__)
    theirs = (
        f" at {path.name}:{frame.lineno}"
        for frame in frames
        if (path := Path(frame.filename)).is_file()
        and PACKAGE not in path.parents
        and path.name != "contextlib.py"
        and path.parent.name != "importlib"
    )
    return next(theirs, "")


@contextmanager
def blaming(plugin: str, doing: str) -> Iterator[None]:
    try:
        yield
    except InvalidGeometryError as error:  # From our own kernels, this would end the job.
        raise PluginError(
            f"Plugin {plugin} asked for a launch that no GPU takes{_place(error)}. A grid needs a "
            "block along each axis, and a block has 1 to 1024 threads."
        ) from error
    except TunebenchError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"Plugin {plugin} failed {doing}{_place(error)}: {type(error).__name__}: {error}. "
            "Mend it, or take it out."
        ) from error
