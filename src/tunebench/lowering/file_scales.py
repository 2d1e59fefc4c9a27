"""Finds the scales of an ONNX file that quantises and dequantises its own activations (QDQ)."""

from tunebench.ir.graph import Graph
from tunebench.ir.ops import Call, Map
from tunebench.ir.scales import Scale
from tunebench.lowering.eight_bit import Readers, Scales

DEQUANTISING = (
    ("multiply", None),
    ("subtract", 0),
    ("multiply", 1),
    ("minimum", None),
    ("maximum", None),
)
"""A map's last calls, from the last back. Each has a constant, which some may go without."""


def _scale_of(op: Map) -> Scale | None:
    """Where it ends by clamping integers to a byte's range, and dequantising them."""
    last, constants = op.steps[-1], list[float]()
    for function, neutral in DEQUANTISING:
        is_next = isinstance(last, Call) and last.function == function
        arguments = [op.steps[n] for n in last.arguments] if isinstance(last, Call) else []
        if is_next and isinstance(constant := arguments[1], float):
            last, constants = arguments[0], [*constants, constant]
        elif neutral is None:
            return None
        else:
            constants.append(neutral)
    while isinstance(last, Call) and last.function == "add":  # The zero point.
        last, added = (op.steps[n] for n in last.arguments)
        if not (isinstance(added, float) and added.is_integer()):
            return None
    step, zero, one, high, low = constants
    is_rounded = isinstance(last, Call) and last.function == "rint"
    if not (is_rounded and step > 0 and one == 1 and high - low == 255 and low <= zero <= high):
        return None
    if zero - low == 128:
        return Scale("qint8", step)
    return Scale("quint8", step, zero=int(zero - low))


def file_scales(graph: Graph) -> Scales:
    """Of the tensors that products read. Stored with these, they lose nothing."""
    readers = Readers(graph)
    writers = (readers.writers[name] for name in readers.roundable) if graph.quantised else ()
    found = {each.name: _scale_of(each.op) for each in writers if isinstance(each.op, Map)}
    return {name: scale for name, scale in found.items() if scale}
