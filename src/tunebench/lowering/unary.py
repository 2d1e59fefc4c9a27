"""Finds elementwise work on one value and numbers alone, and tells which activation it is."""

import numpy as np

from tunebench.ir.ops import ELEMENTWISE_ACTIVATIONS, Call, Function, activate, through
from tunebench.ir.precision import Array
from tunebench.ir.values import Apply, Computed, Value, apply, reshaped, scalar, unreshaped
from tunebench.lowering.epilogues import ReadOnce

MOST_STEPS = 24
TRIED = np.concatenate([np.linspace(0, 8, 257), np.geomspace(1e-6, 1e30, 256), [np.inf, np.nan]])
"""With their negatives. Activations bend among the first, and clips show among the others."""
LARGEST_ERROR = 1e-6
"""It allows for constants that were rounded to float32."""
STEEPEST = 2
"""Of a SiLU that is stored that many times larger, which costs some of fp16's range."""


def as_function(value: Value) -> tuple[Computed, Function] | None:
    """The one operation's output that `value` is a function of, through any reshapes."""
    steps, numbers = list[Call | float](), dict[Value, int]()

    def number_of(x: Value, depth: int) -> int | None:
        if (x := unreshaped(x)) in numbers:
            return numbers[x]
        if isinstance(x, Computed) and 0 not in numbers.values():
            return numbers.setdefault(x, 0)
        if max(depth, len(steps)) >= MOST_STEPS or x.wide or x.is_scale:
            return None
        if isinstance(x, Apply) and not x.element:
            arguments = []
            for operand in x.inputs:
                if (argument := number_of(operand, depth + 1)) is None:
                    return None
                arguments.append(argument)
            steps.append(Call(x.function, tuple(arguments)))
        elif (number := scalar(x)) is not None:
            steps.append(number)
        else:
            return None
        return numbers.setdefault(x, len(steps))

    found = number_of(value, 0) is not None
    argument = next((x for x in numbers if isinstance(x, Computed)), None)
    return (argument, tuple(steps)) if found and argument and not argument.integral else None


def _agree(ours: Array, theirs: Array, tried: Array) -> bool:
    """A spelling may lose an infinity to NaN. One that replaces NaN or an infinity must stay."""
    allowed = LARGEST_ERROR * np.maximum(np.abs(theirs), np.minimum(np.abs(tried), 1))
    is_close = np.isfinite(theirs) & (np.abs(ours - theirs) <= allowed)
    return bool((is_close | (ours == theirs) | (np.isnan(theirs) & ~np.isfinite(tried))).all())


def named(value: Value, _: ReadOnce) -> Value | None:
    """Exporters spell an activation in many ways, so this tries it on numbers."""
    found = as_function(value) if isinstance(value, Apply) else None
    if not found or len(found[1]) == 1:
        return None
    x, function = reshaped(found[0], value.shape), found[1]
    numbers = [step for step in function if isinstance(step, float)]
    tried = np.append(TRIED, numbers)
    tried = np.append(tried, -tried)[None]
    with np.errstate(all="ignore"):
        results = through(function, tried)
        for name in ELEMENTWISE_ACTIVATIONS:
            if _agree(activate(tried, name), results, tried):
                return apply(name, x)
        # CLIP's x sigmoid(1.702 x) is a SiLU between two scales, which its linears can take up.
        for slope in (number for number in numbers if 1 < number <= STEEPEST):
            if _agree(activate(tried * slope, "silu") / slope, results, tried):
                return apply("silu", x * slope) / slope
    return None
