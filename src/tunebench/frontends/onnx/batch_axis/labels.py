"""Where each axis of an operator's inputs goes, written as in an einsum.

Axes with the same label correspond, and the operator treats each place along them alone. An axis
that it works along has None, lies past the end of its term, or has a label that the outputs lack.
An input with no term, such as a weight, may not depend on the batch.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from tunebench.frontends.onnx.batch_axis.dependence import Dependence, require
from tunebench.frontends.onnx.nodes import Node
from tunebench.frontends.onnx.operators import arithmetic, microsoft, products, reductions
from tunebench.frontends.onnx.operators.microsoft import fused
from tunebench.ir.ops import Shape

Term = Sequence[Hashable]


class Labels(NamedTuple):
    inputs: Sequence[Term | None]
    outputs: Sequence[Term]
    broadcasts: bool = False


Rule = Callable[[Node], Labels]


def carried(
    labels: Labels, shapes: Sequence[Shape | None], given: Sequence[Dependence]
) -> list[Dependence]:
    """The batch axis of each output. A shape is None where an input is left out."""
    operands = [
        (term or (), shape, x)
        for term, shape, x in zip_longest(labels.inputs, shapes, given)
        if shape is not None
    ]
    batches, runs = set(), set[int]()
    for term, shape, x in operands:
        if x.axis is None:
            require(x.is_fixed)
        else:
            require(x.axis < len(term) and term.count(term[x.axis]) == 1)
            batches.add((term[x.axis], shape[x.axis]))
            runs |= {x.run} if x.run else set()
    require(len(batches) == 1 and len(runs) <= 1)
    ((label, _),) = batches
    require(label is not None and all(label in term for term in labels.outputs))
    for term, shape, x in operands:
        if x.axis is None and label in term:
            require(labels.broadcasts and shape[term.index(label)] == 1)
    return [Dependence(term.index(label), max(runs, default=None)) for term in labels.outputs]


def from_the_right(rank: int) -> Term:
    return range(-rank, 0)


def _elementwise(node: Node) -> Labels:
    inputs = [from_the_right(x.rank) if x else None for x in node.inputs]
    return Labels(inputs, [from_the_right(node.outputs[0].rank)] * len(node.outputs), True)


def _along(node: Node, axes: Iterable[int], operands: int = 1, dropped: bool = False) -> Labels:
    rank = node.inputs[0].rank
    chosen = {axis % rank for axis in axes}
    term = [None if axis in chosen else axis for axis in range(rank)]
    result = [axis for axis in term if axis is not None] if dropped else term
    return Labels([term] * operands, [result] * len(node.outputs))


def _axis(node: Node, default: int) -> int:
    return int(node.attributes.get("axis", default) % node.inputs[0].rank)


def _from_its_axis_on(node: Node, default: int = -1) -> Labels:
    return _along(node, range(_axis(node, default), node.inputs[0].rank))


def _softmax(node: Node) -> Labels:
    return _from_its_axis_on(node, 1) if node.opset < 13 else _along(node, [_axis(node, -1)])


def _reduction(node: Node) -> Labels:
    every = range(0 if node.attributes.get("noop_with_empty_axes") else node.inputs[0].rank)
    axes = [_axis(node, 0)] if node.operator.startswith("Arg") else node.integers(1, "axes")
    return _along(node, axes or every, dropped=not node.attributes.get("keepdims", 1))


def _by_sample(node: Node, operands: int = 1) -> Labels:
    """The first axis alone is kept apart."""
    return Labels([["sample"]] * operands, [["sample"]])


def _batch_norm(node: Node) -> Labels:
    require(len(node.outputs) == 1 and not node.attributes.get("training_mode"))
    return _by_sample(node)


def _pad(node: Node) -> Labels:
    pads, axes = node.integers(1, "pads"), node.integers(3) or range(node.inputs[0].rank)
    return _along(node, [axis for n, axis in enumerate(axes) if any(pads[n :: len(axes)])])


def _squeeze(node: Node) -> Labels:
    single = [axis for axis, n in enumerate(node.inputs[0].shape) if n == 1]
    return _along(node, node.integers(1, "axes") or single, dropped=True)


def _unsqueeze(node: Node) -> Labels:
    rank = node.outputs[0].rank
    added = {axis % rank for axis in node.integers(1, "axes")}
    return Labels([[axis for axis in range(rank) if axis not in added]], [range(rank)])


def _transpose(node: Node) -> Labels:
    axes = range(node.inputs[0].rank)
    return Labels([axes], [node.attributes.get("perm") or axes[::-1]])


def _gather(node: Node, usual: int = 0) -> Labels:
    axis, table, indices = _axis(node, usual), range(node.inputs[0].rank), node.inputs[1]
    chosen = from_the_right(indices.rank)
    return Labels([table, chosen], [[*table[:axis], *chosen, *table[axis + 1 :]]])


def _gather_elements(node: Node) -> Labels:
    axes = range(node.inputs[0].rank)
    return Labels([[None if axis == _axis(node, 0) else axis for axis in axes], axes], [axes])


def _gather_nd(node: Node) -> Labels:
    (table, indices), shared = node.inputs, node.attributes.get("batch_dims", 0)
    chosen, rest = range(indices.rank - 1), from_the_right(table.rank - shared - indices.shape[-1])
    of_table = [*range(shared), *[None] * indices.shape[-1], *rest]
    return Labels([of_table, chosen], [[*chosen, *rest]])


def _scatter_nd(node: Node) -> Labels:
    table, indices, _ = node.inputs
    rest = from_the_right(table.rank - indices.shape[-1])
    of_table = [*[None] * indices.shape[-1], *rest]
    return Labels([of_table, None, [*[None] * (indices.rank - 1), *rest]], [of_table])


def _one_hot(node: Node) -> Labels:
    axes = range(node.inputs[0].rank)
    axis = node.attributes.get("axis", -1) % (len(axes) + 1)
    return Labels([axes], [[*axes[:axis], None, *axes[axis:]]])


def _matmul(node: Node, second: int = 1) -> Labels:
    """`second` is the place of the second operand among the inputs."""
    a, b = node.inputs[0].rank, node.inputs[second].rank
    rows, columns = ["row"] * (a > 1), ["column"] * (b > 1)
    left, right = [*from_the_right(a - 2), *rows, None], [*from_the_right(b - 2), None, *columns]
    result = [*from_the_right(max(a, b) - 2), *rows, *columns]
    return Labels([left, *[None] * (second - 1), right], [result], True)


def _fused_matmul(node: Node) -> Labels:
    plain, terms = _matmul(node), []
    for term, side in zip(plain.inputs, "AB", strict=True):
        assert term
        flags = (node.attributes.get(name + side, 0) for name in ("trans", "transBatch"))
        axes = fused.operand_axes(len(term), *flags)
        terms.append([term[axes.index(axis)] for axis in range(len(term))])
    return plain._replace(inputs=terms)


def _skip_norm(node: Node) -> Labels:
    terms = [from_the_right(x.rank)[:-1] for x in node.inputs[:2]]
    return Labels(terms, terms[:1] * len(node.outputs), True)


def _packed_attention(node: Node) -> Labels:
    """Keys and values lie along the first axis of its past and its present."""
    row, cache = ("sample",), (None, "sample")
    return Labels([row, None, None, row, cache, row], [row, cache][: len(node.outputs)], True)


def _gemm(node: Node, second: int = 1, third: int = 2) -> Labels:
    a = "km" if node.attributes.get("transA") else "mk"
    b = "nk" if node.attributes.get("transB") else "kn"
    terms = [
        {0: a, second: b, third: "mn"[2 - x.rank :]}.get(place) if x else None
        for place, x in enumerate(node.inputs)
    ]
    return Labels(terms, ["mn"], True)


def _quantiser(node: Node) -> Labels:
    return _along(node, [_axis(node, 1)] if node.inputs[1].size > 1 else [])


def _quantised_concat(node: Node) -> Labels:
    rank = node.outputs[0].rank
    term = [None if axis == node.attributes["axis"] % rank else axis for axis in range(rank)]
    return Labels([term if n % 3 == 2 else None for n in range(len(node.inputs))], [term])


def _einsum(node: Node) -> Labels:
    terms, result = products.einsum_labels(node.attributes["equation"], node.inputs)
    return Labels(terms, [result], True)


def _recurrent(node: Node) -> Labels:
    sample = 0 if node.attributes.get("layout") else 1
    x = state = [*[None] * sample, "sample"]
    y = [*[None] * 2 * sample, "sample"]
    return Labels([x, None, None, None, ["sample"], state, state], [y, state, state])


def _reverse_sequence(node: Node) -> Labels:
    x = [*[None] * node.attributes.get("batch_axis", 1), "sample"]
    return Labels([x, ["sample"]], [x])


def _dft(node: Node) -> Labels:
    usual = node.attributes.get("axis", 1) if node.opset < 20 else -2
    return _along(node, [*(node.integers(2) or [usual]), -1])


def _by_shared_sample(*ranks: int | None) -> Rule:
    """The first axis of each input that has at least that many axes. One row may serve all."""

    def rule(node: Node) -> Labels:
        pairs = zip(node.inputs, ranks, strict=False)
        terms = [["sample"] if x and rank and x.rank >= rank else None for x, rank in pairs]
        return Labels(terms, [["sample"]] * len(node.outputs), True)

    return rule


def _all(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


OF_ONNX_RUNTIME: dict[str, Rule] = {
    **_all("Gelu BiasGelu FastGelu QuickGelu", _elementwise),
    **_all("SkipLayerNormalization SkipSimplifiedLayerNormalization", _skip_norm),
    "Attention": _packed_attention,
    "EmbedLayerNormalization": _by_shared_sample(2, 2, *[None] * 5, 2, 2),
    "FusedConv": _by_shared_sample(3, None, None, 3),
    "FusedGemm": _gemm,
    "FusedMatMul": _fused_matmul,
    "MultiHeadAttention": _by_shared_sample(3, 3, 3, None, 1, 4, 4, 4),
    "RotaryEmbedding": _by_shared_sample(3, 2),
    **_all("QuantizeLinear DequantizeLinear", _quantiser),
    **_all("QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearWhere", _elementwise),
    **_all("QLinearAveragePool QLinearGlobalAveragePool", _by_sample),
    "GatherBlockQuantized": lambda node: _gather(node, node.attributes.get("gather_axis", 0)),
    "MatMulIntegerToFloat": _matmul,
    "MatMulNBits": lambda node: _along(node, [-1]),
    "QGemm": lambda node: _gemm(node, 3, 6),
    "QLinearConcat": _quantised_concat,
    "QLinearSoftmax": _from_its_axis_on,
}
LABELS: dict[str, Rule] = {
    **{f"{microsoft.DOMAIN}.{name}": rule for name, rule in OF_ONNX_RUNTIME.items()},
    **dict.fromkeys(arithmetic.OPERATORS, _elementwise),
    **{f"Reduce{name}": _reduction for name in reductions.REDUCERS},
    **_all("ArgMax ArgMin", _reduction),
    **_all("Softmax LogSoftmax Hardmax", _softmax),
    **_all("LayerNormalization SimplifiedLayerNormalization RMSNormalization", _from_its_axis_on),
    **_all("Conv ConvTranspose ConvInteger QLinearConv", _by_sample),
    **_all("Col2Im DepthToSpace SpaceToDepth", _by_sample),
    **_all("MaxPool AveragePool LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool", _by_sample),
    **_all("InstanceNormalization GroupNormalization LRN STFT", _by_sample),
    **_all("MatMul MatMulInteger", _matmul),
    **_all("LSTM GRU RNN", _recurrent),
    **_all("Scatter ScatterElements", lambda node: _along(node, [_axis(node, 0)], 3)),
    **_all("TopK LpNormalization", lambda node: _along(node, [_axis(node, -1)])),
    **_all("QuantizeLinear DequantizeLinear", _quantiser),
    "Attention": _by_shared_sample(3, 3, 3, 4, 4, 4, 1),
    "BatchNormalization": _batch_norm,
    "CenterCropPad": lambda node: _along(
        node, node.attributes.get("axes", range(node.inputs[0].rank))
    ),
    "MeanVarianceNormalization": lambda node: _along(
        node, node.attributes.get("axes", reductions.STANDARDISED_AXES)
    ),
    "Concat": lambda node: _along(node, [_axis(node, 0)], len(node.inputs)),
    "CumSum": lambda node: _along(node, node.integers(1)),
    "DFT": _dft,
    "Det": lambda node: _along(node, [-2, -1], dropped=True),
    "Einsum": _einsum,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GridSample": lambda node: _by_sample(node, 2),
    "OneHot": _one_hot,
    "Pad": _pad,
    "QLinearMatMul": lambda node: _matmul(node, 3),
    "ReverseSequence": _reverse_sequence,
    "RotaryEmbedding": _by_shared_sample(3, 3, 3, 2),
    "ScatterND": _scatter_nd,
    "Split": lambda node: _along(node, [_axis(node, 0)]),
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Trilu": lambda node: _along(node, [-2, -1]),
    "Unsqueeze": _unsqueeze,
}
"""It has operators that we do not implement too, so that ONNX Runtime is timed on whole batches."""
