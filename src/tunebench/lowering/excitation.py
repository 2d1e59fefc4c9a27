"""Finds squeeze-and-excitation: an image times a gate that two linears make of its mean pixel."""

from tunebench.ir import ops
from tunebench.ir.ops import Access, Call, Function, with_fewest_axes
from tunebench.ir.values import Computed, Value, View, unreshaped
from tunebench.lowering.attention import made_by
from tunebench.lowering.epilogues import ReadOnce
from tunebench.lowering.idioms import either_way_round, same
from tunebench.lowering.unary import as_function

MOST_WEIGHTS = 1 << 19
"""Of each linear. Every item reads them all, so larger ones are better left to a product."""
MOST_HIDDEN = 1024
"""A block has a thread for each."""


def _after_a_linear(value: Value) -> tuple[Computed, Function] | None:
    """The linear that `value` is a function of, and that function with the linear's own first."""
    if not (found := as_function(value)):
        return None
    linear, steps = found
    op = linear.op
    if not isinstance(op, ops.Linear) or op.options or linear.inputs[1:]:
        return None
    if op.activation == "none":
        return found
    later = (
        Call(x.function, tuple(n + 1 for n in x.arguments)) if isinstance(x, Call) else x
        for x in steps
    )
    is_elementwise = op.activation in ops.ELEMENTWISE_ACTIVATIONS
    return (linear, (Call(op.activation, (0,)), *later)) if is_elementwise else None


def _repeats_rows(gains: View, form: ops.Shape) -> bool:
    """Whether it is [count, channels] spread to `form`, which is [count, length, channels]."""
    spread = Access((form[2], 0, 1))
    return with_fewest_axes(gains.shape, [gains.access]) == with_fewest_axes(form, [spread])


def _excited(x: Value, gains: View) -> Computed | None:
    if not (second := _after_a_linear(gains.inputs[0])):
        return None
    if not (first := _after_a_linear(second[0].inputs[0])):
        return None
    (squeeze, between), (excite, gate) = first, second
    mean = made_by(squeeze.inputs[0], ops.Reduce)
    if not mean or mean.op != ops.Reduce("add", averaged=True):
        return None
    form, hidden = mean.forms[0], squeeze.weights["bias"].size
    if not same(unreshaped(x), unreshaped(mean.inputs[0])) or not _repeats_rows(gains, form):
        return None
    shapes = squeeze.weights["weight"].shape, excite.weights["weight"].shape
    if shapes != ((hidden, form[2]), (form[2], hidden)):
        return None
    if hidden > MOST_HIDDEN or hidden * form[2] > MOST_WEIGHTS:
        return None
    weights = {"squeeze": squeeze.weights["weight"], "squeeze_bias": squeeze.weights["bias"]}
    weights |= {"excite": excite.weights["weight"], "excite_bias": excite.weights["bias"]}
    op = ops.SqueezeExcite(hidden, between, gate)
    return Computed(shape=x.shape, inputs=(x,), op=op, forms=(form,), weights=weights)


def recognised(value: Value, _: ReadOnce) -> Value | None:
    for x, gains in () if value.integral or value.wide else either_way_round(value):
        if isinstance(gains, View) and gains.is_strided and (excited := _excited(x, gains)):
            return excited
    return None
