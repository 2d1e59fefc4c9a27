"""Finds the elementwise steps that take an attention's products to the input of its softmax."""

from dataclasses import dataclass, field, replace
from math import inf

import numpy as np

from tunebench.ir.ops import Call, MatMul
from tunebench.ir.values import Apply, Computed, Constant, Value, apply, scalar
from tunebench.lowering.epilogues import ReadOnce
from tunebench.lowering.idioms import factors
from tunebench.lowering.lines import Lines

CARRY_A_SCORE = {
    **dict.fromkeys(("add", "subtract", "multiply", "maximum", "minimum"), (0, 1)),
    **dict.fromkeys(("divide", "tanh"), (0,)),
    "where": (1, 2),
}
"""The arguments that a score may be. On random inputs, all of these are well conditioned."""
LONGEST_CHAIN = 12
MASKING = -1000
SWAMPING = -1e30
"""A score that is added to less than this is lost, even in float64."""


@dataclass
class Score:
    """Steps as `StridedAttention` numbers them, with lines in place of its loads."""

    products: Lines
    guarded: bool
    """Whether the model zeroes a softmax that is NaN."""
    steps: list[Lines | Call | float] = field(default_factory=list)

    @property
    def terms(self) -> list[Lines]:
        return [step for step in self.steps if isinstance(step, Lines)]

    def scale(self, factor: float) -> None:
        """Multiplies the products by it, before anything else is done to them."""
        later = [
            replace(x, arguments=tuple(n + 2 for n in x.arguments)) if isinstance(x, Call) else x
            for x in self.steps
        ]
        self.steps = [_as_float32(factor), Call("multiply", (0, 1)), *later]

    def extend(self, lines: Lines, function: Apply, place: int) -> None:
        """By `function`, whose argument at `place` is the score so far."""
        score, inputs = len(self.steps), function.inputs
        if function.function == "where" and not self.guarded and scalar(inputs[3 - place]) == -inf:
            # As a bias. A check's random conditions could hide a whole row, and that gives NaN.
            shown = _located(lines.of(inputs[0]))
            bias = apply("where", shown.value, *(0.0, -inf)[:: 1 if place == 1 else -1])
            self._add(Call("add", (score, self._term(shown.of(bias)))))
        elif function.function == "divide" and (divisor := scalar(inputs[1])):
            self._add(Call("multiply", (score, self._add(_as_float32(1 / divisor)))))
        else:
            numbers = [
                score if n == place else self._term(lines.of(x)) for n, x in enumerate(inputs)
            ]
            self._add(Call(function.function, tuple(numbers)))

    def _add(self, step: Lines | Call | float) -> int:
        self.steps.append(step)
        return len(self.steps)

    def _term(self, lines: Lines) -> int:
        """What joins constants and smaller tensors, as a bias and a mask, is never stored."""
        lines = _located(lines)
        if (number := scalar(value := lines.value)) is not None:
            return self._add(_as_float32(number))
        if isinstance(value, Apply) and self._can_compute(value):
            parts = [_located(lines.of(x)) for x in value.inputs]
            if all(isinstance(x.value, Constant) or x.value.size < value.size for x in parts):
                return self._add(Call(value.function, tuple(map(self._term, parts))))
        return self._add(lines)

    def _can_compute(self, value: Apply) -> bool:
        """A row that a check's random conditions hide must come out alike in every precision."""
        fills = [number for number in map(scalar, value.inputs) if number is not None]
        fair = all(x > MASKING or (x < SWAMPING and (x > -inf or self.guarded)) for x in fills)
        return value.function in ("add", "where") and _is_in_floats(value) and fair

    @property
    def can_be_checked(self) -> bool:
        """Not if masks may cover every key of a query, and leave its result to rounding."""
        return not (self._hides_a_row() or (self._chooses_at_run_time() and self._offsets_scores()))

    def _chooses_at_run_time(self) -> bool:
        calls = (x for x in self.steps if isinstance(x, Call) and x.function == "where")
        conditions = (self.steps[call.arguments[0] - 1] for call in calls)
        return any(not (isinstance(x, Lines) and isinstance(x.value, Constant)) for x in conditions)

    def _offsets_scores(self) -> bool:
        """Whether a mask such as -1e4 may be added to a score, of which some digits then remain."""
        *earlier, last = self.steps
        fills_last = isinstance(last, Call) and last.function == "where"
        numbers = [x for x in earlier[: -1 if fills_last else None] if isinstance(x, float)]
        tables = (x.value.compact for x in self.terms if isinstance(x.value, Constant))
        return any(np.any((x > SWAMPING) & (x < MASKING)) for x in (np.array(numbers), *tables))

    def _hides_a_row(self) -> bool:
        for term in self.terms:
            if isinstance(term.value, Constant) and term.value.compact.min() < MASKING:
                places = np.unique(term.starts)[:, None] + term.step * np.arange(term.length)
                if (term.value.array.ravel()[places].max(1) < MASKING).any():
                    return True
        return False


def _as_float32(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _is_in_floats(value: Apply) -> bool:
    return not (value.element or value.wide or value.integral)


def _located(lines: Lines) -> Lines:
    """In memory. A mask is often expanded by an AND with a constant that is all true."""
    lines = lines.in_memory()
    factor, others = factors(lines.value, depth=1)
    is_copy = factor == 1 and len(others) == 1 and others[0] is not lines.value
    return _located(lines.of(others[0])) if is_copy and not lines.value.wide else lines


def past_views(lines: Lines, read_once: ReadOnce) -> Lines | None:
    """None if anything on the way has other readers, for which it would be computed again."""
    while read_once(lines.value):
        if not (inner := lines.in_source()):
            return lines
        lines = inner
    return None


def score_of(
    logits: Lines, guarded: bool, read_once: ReadOnce, depth: int = LONGEST_CHAIN
) -> Score | None:
    if not (lines := past_views(logits, read_once)):
        return None
    value: Value = lines.value
    if isinstance(value, Computed) and isinstance(value.op, MatMul):
        return Score(lines, guarded)
    if not (depth and isinstance(value, Apply) and _is_in_floats(value)):
        return None
    if value.function == "divide" and not isinstance(value.inputs[1], Constant):
        return None
    for place in CARRY_A_SCORE.get(value.function, ()):
        if score := score_of(lines.of(value.inputs[place]), guarded, read_once, depth - 1):
            score.extend(lines, value, place)
            return score
    return None
