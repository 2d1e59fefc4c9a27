"""Decides which values are written to memory. The others are computed where they are needed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import gcd, prod

from tunebench.ir import ops
from tunebench.ir.precision import LARGEST_HALF
from tunebench.ir.values import Apply, Computed, Constant, Value, View, Weight, unreshaped

SMALL = 4096
"""With no more elements than this, a launch costs more than computing a value several times."""
SHORTEST_RUN = 4
DEEPEST = 6
"""Of maps within maps."""
MOST_COPIES = 16
"""Of a value's code in one kernel. They multiply from one map to the next."""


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


def reads_runs(view: View) -> bool:
    """Whether it takes neighbours together, so that they can be computed a vector at a time."""
    _, (access,) = ops.with_fewest_axes(view.shape, [view.access])
    return unreshaped(view) is not view or gcd(access.alignment, view.size) % SHORTEST_RUN == 0


def _can_compute_its_input(op: ops.Op) -> bool:
    """A long product of random numbers would be 0 or infinite, and could not be checked."""
    is_reduction = isinstance(op, ops.Reduce) and op.function != "multiply"
    return is_reduction or isinstance(op, ops.LayerNorm)


@dataclass
class _Uses:
    """What the readers of a value want of it."""

    needed_by: set[Value] = field(default_factory=set)
    """The stored values whose kernels would compute it."""
    routes: set[tuple[View, ...]] = field(default_factory=set)
    """The views that lead to it from those. A kernel has a copy of its code for each route."""
    elements: int = 0
    """How many views and operations take, in all. Elementwise readers do not count."""

    def call_for_storing(self, value: Value) -> bool:
        if isinstance(value, Apply) and self.elements > max(value.size, SMALL):
            return True
        is_work = isinstance(value, Apply) or self.elements > 0  # And not just one more load.
        is_tangled = len(self.routes) > MOST_COPIES or any(len(x) > DEEPEST for x in self.routes)
        return is_work and (len(self.needed_by) > 1 or is_tangled)


def stored_values(order: Sequence[Value], given: Iterable[Value], inlining: bool) -> set[Value]:
    """With `inlining`, what a view, a layer norm or a reduction reads need not be among them."""
    stored, uses = {order[-1], *given}, defaultdict[Value, _Uses](_Uses)
    in_floats = _in_floats(order) if inlining else set()

    def is_inlined(x: Value, reader: Value, needing: set[Value]) -> bool:
        if not (isinstance(x, Apply | View) and x in in_floats and needing <= in_floats):
            return False
        if isinstance(reader, Computed):
            is_fast = isinstance(x, Apply) or x.size <= SMALL or reads_runs(x)
            return _can_compute_its_input(reader.op) and is_fast
        assert isinstance(reader, View)
        if reader in stored and unreshaped(reader) is not reader:
            return False  # It is only another name for `x`.
        is_small = all(max(each.size, each.inputs[0].size) <= SMALL for each in needing)
        return is_small or reads_runs(reader)

    for value in reversed(order):
        if isinstance(value, Computed) or uses[value].call_for_storing(value):
            stored.add(value)
        own = _Uses({value}, {()}) if value in stored else uses[value]
        for place, x in enumerate(value.inputs):
            routes, taken = own.routes, None  # Stays None where `x` is one more step of a map.
            if isinstance(value, Computed):
                taken = x.size
            elif isinstance(value, View) and place == 0 and not isinstance(x, Constant | Weight):
                routes = {(*route, value) for route in routes}
                taken = _elements_read(value) * max(1, own.elements // max(value.size, 1))
            if taken is not None and not is_inlined(x, value, own.needed_by):
                stored.add(x)
            uses[x].needed_by |= own.needed_by
            uses[x].routes |= routes
            uses[x].elements += taken or 0
    return stored
