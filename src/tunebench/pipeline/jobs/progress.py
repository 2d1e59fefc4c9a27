"""A progress bar on a terminal, and nothing elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each unit of work."""
    if not sys.stdout.isatty():
        yield lambda: None
        return
    from rich.markup import escape
    from rich.progress import Progress

    # No refresh thread, which would compete with what is being timed.
    with Progress(transient=True, auto_refresh=False, redirect_stderr=False) as bar:
        spec = bar.add_task(escape(title), total=total)
        yield lambda: bar.update(spec, advance=1, refresh=True)
