"""Which boundaries can take tf32 under a limit on the whole model's error."""

from collections.abc import Callable, Collection, Mapping

HEADROOM = 0.95
"""The share of the limit to use up, since other inputs give a slightly different error."""


def lowerable(
    gains_ms: Mapping[str, float], error_of: Callable[[Collection[str]], float], limit: float
) -> list[str]:
    """`error_of` runs the model with the named boundaries in tf32, and the rest in fp32.

    Independent errors add as squares, which orders the boundaries by the time that they save for
    their share of the limit. That is only a guess, so each one is admitted by a real run.
    """
    base = error_of(())
    squares = {name: error_of([name]) ** 2 - base**2 for name in gains_ms}
    fitting = [name for name in gains_ms if squares[name] + base**2 <= (HEADROOM * limit) ** 2]
    chosen: list[str] = []
    for name in sorted(fitting, key=lambda name: max(squares[name], 0) / gains_ms[name]):
        if error_of([*chosen, name]) <= HEADROOM * limit:
            chosen.append(name)
    return chosen
