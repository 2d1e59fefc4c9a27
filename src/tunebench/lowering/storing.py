"""Decides which values are written to memory. The others are computed where they are needed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import gcd, prod

from tunebench.ir import ops
from tunebench.ir.precision import LARGEST_HALF
from tunebench.ir.values import Apply, Computed, Constant, Value, View, Weight, unreshaped

LONGEST_SUM = 8192
"""In a check on random inputs, a longer sum of squares could be beyond fp16."""
SMALL = 4096
"""With no more elements than this, a launch costs more than computing a value several times."""
SHORTEST_RUN = 4
DEEPEST = 6
"""Of maps within maps, each of which may be computed several times over if it is small."""


def _in_floats(order: Sequence[Value]) -> set[Value]:
    """Those that follow from floats alone, with no integer, mask or look-up since an operation."""
    found = set[Value]()
    for x in order:
        if isinstance(x, Constant):
            ends = x.compact.min(initial=0), x.compact.max(initial=0)
            fits = not x.wide and all(abs(float(end)) <= LARGEST_HALF for end in ends)
        elif isinstance(x, View):
            fits = not x.access.choices and abs(x.access.fill) <= LARGEST_HALF
        else:
            fits = not (x.integral or x.wide or (isinstance(x, Apply) and x.element))
        if fits and not x.is_scale and (isinstance(x, Computed) or found.issuperset(x.inputs)):
            found.add(x)
    return found


def _elements_read(view: View) -> int:
    return prod(end - start for start, end in view.access.box) if view.access.box else view.size


def _reads_runs(view: View) -> bool:
    """Whether it takes neighbours together, so that they can be computed a vector at a time."""
    _, (access,) = ops.with_fewest_axes(view.shape, [view.access])
    return unreshaped(view) is not view or gcd(access.alignment, view.size) % SHORTEST_RUN == 0


def _can_follow_a_map(value: Computed) -> bool:
    match value.op:
        case ops.Reduce("add", averaged=False):
            return value.forms[0][1] <= LONGEST_SUM
        case ops.Reduce(function):
            return function != "multiply"
    return isinstance(value.op, ops.LayerNorm)


def stored_values(order: Sequence[Value], given: Iterable[Value], inlining: bool) -> set[Value]:
    """With `inlining`, what a view, a layer norm or a reduction reads need not be among them."""
    stored, needed_by = {order[-1], *given}, defaultdict[Value, set[Value]](set)
    in_floats = _in_floats(order) if inlining else set()
    depth = Counter[Value]()  # How many maps it would lie inside.
    read = Counter[Value]()  # How many of its elements views and operations take, in all.

    def is_inlined(x: Value, reader: Value, needing: set[Value]) -> bool:
        if not (isinstance(x, Apply | View) and x in in_floats and needing <= in_floats):
            return False
        if isinstance(reader, Computed):
            is_fast = isinstance(x, Apply) or x.size <= SMALL or _reads_runs(x)
            return _can_follow_a_map(reader) and is_fast
        assert isinstance(reader, View)
        if reader in stored and unreshaped(reader) is not reader:
            return False  # It is only another name for `x`.
        is_small = all(max(each.size, each.inputs[0].size) <= SMALL for each in needing)
        return depth[x] <= DEEPEST and (is_small or _reads_runs(reader))

    for value in reversed(order):
        is_shared = len(needed_by[value]) > 1 and (isinstance(value, Apply) or read[value])
        is_repeated = isinstance(value, Apply) and read[value] > max(value.size, SMALL)
        if isinstance(value, Computed) or is_shared or is_repeated:
            stored.add(value)
        needing = {value} if value in stored else needed_by[value]
        times = 1 if value in stored else max(1, read[value] // max(value.size, 1))
        for place, x in enumerate(value.inputs):
            is_source = isinstance(value, View) and place == 0
            depth[x] = max(depth[x], is_source + depth[value] * (value not in stored))
            if isinstance(value, Computed) or (is_source and not isinstance(x, Constant | Weight)):
                if not is_inlined(x, value, needing):
                    stored.add(x)
                read[x] += times * _elements_read(value) if isinstance(value, View) else x.size
            needed_by[x] |= needing
    return stored
