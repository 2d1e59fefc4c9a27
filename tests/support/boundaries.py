"""Small, awkward boundaries of every operation, and a way to check candidates on them."""

from dataclasses import replace

import numpy as np

from tunebench.backends.base import Site, Storage
from tunebench.errors import UnimplementedError
from tunebench.frontends import open_network
from tunebench.ir import ops
from tunebench.ir.ggml_blocks import BLOCK_TYPES
from tunebench.ir.graph import Boundary, Tensor
from tunebench.ir.ops import COMPARISONS, FUNCTIONS, TYPED_FUNCTIONS, Access, Call, Load, Map
from tunebench.ir.precision import EIGHT_BIT, MATHS, PRECISIONS
from tunebench.ir.quantised import QuantisedArray, StoredRows
from tunebench.ir.values import KEEP_INTEGERS
from tunebench.measure.case import Case
from tunebench.measure.oracle import Oracle

UNSCALED_MATHS = [math for math in MATHS if math not in EIGHT_BIT]
"""Those that any boundary takes. `eight_bit` has boundaries for the others."""


def boundary(op, *inputs, last=False, **weight_shapes):
    """Inputs are shapes or tensors. As the `last` boundary, it writes float32."""
    rng = np.random.default_rng(0)
    tensors = [x if isinstance(x, Tensor) else Tensor(f"x{i}", x) for i, x in enumerate(inputs)]
    weights = {
        name: rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        for name, shape in weight_shapes.items()
    }
    made = Boundary.alone("under_test", op, *tensors, **weights)
    made = replace(made, output=replace(made.output, count=tensors[0].count))
    return replace(made, output=replace(made.output, element="float32")) if last else made


def product(op, x, residual=False, last=False):
    weight = (op.channels, *getattr(op, "window", ()), x[-1])
    inputs = [x, op.output_shape(x)] if residual else [x]
    return boundary(op, *inputs, last=last, weight=weight, bias=(op.channels,))


def attention(length, heads, head, masked, groups=None, **options):
    mask = [Tensor("mask", (length,), "int64", "padding_mask")] if masked else []
    return boundary(
        ops.Attention(heads, groups=groups, **options),
        (length, (heads + 2 * (groups or heads)) * head),
        *mask,
    )


def strided_attention(outer, length, keys, size, value_size=None, scored=True, last=False):
    """Two heads. Queries come from one tensor, and keys and values side by side from another.

    If `scored`, it has a constant bias for each head, a computed one for each key, and a mask.
    """
    value_size, axes = value_size or size, (outer, 2, length)
    pitch = 2 * (size + value_size)
    q = Load(0, Access((length * 2 * size, size, 2 * size, 1)))
    k = Load(1, Access((keys * pitch, size, pitch, 1)))
    v = Load(1, Access((keys * pitch, value_size, pitch, 1), 2 * size))
    written = Access((length * 2 * value_size, value_size, 2 * value_size, 1))
    inputs = [Tensor("q", (outer * length * 2 * size,)), Tensor("kv", (outer * keys * pitch,))]
    inputs = [replace(x, content="fine") for x in inputs]
    score, weights = (size**-0.5, Call("multiply", (0, 1))), {}
    if scored:
        score += Load("w0", Access((0, length * keys, keys, 1))), Call("add", (2, 3))
        score += Load(2, Access((keys, 0, 0, 1))), Call("add", (4, 5))
        score += Load(3, Access((0, 0, 1, length))), float(np.finfo(np.float32).min)
        score += (Call("where", (7, 6, 8)),)
        inputs += [
            Tensor("bias", (outer * keys,)),
            Tensor("mask", (keys * length,), "int64", "integers"),
        ]
        weights = {"w0": (2 * length * keys,)}
    op = ops.StridedAttention(axes, keys, size, value_size, (q, k, v), written, score)
    return boundary(op, *inputs, last=last, **weights)


def windowed_attention(
    windows, heads, length, head, scale=None, by_head=True, by_window=False, masked=False
):
    """As in Swin or T5: constant biases for each head and each window, and a padding mask."""
    width, square = heads * head, length * length
    strides = length * 3 * width, head, 3 * width, 1
    operands = tuple(Load(0, Access(strides, part * width)) for part in range(3))
    inputs, weights = [Tensor("x", (windows * length * 3 * width,), content="fine")], {}
    score = [scale or head**-0.5, Call("multiply", (0, 1))]
    if by_head:
        score += Load("w0", Access((0, square, length, 1))), Call("add", (2, 3))
        weights["w0"] = (heads * square,)
    if by_window:
        n = len(score)
        score += Load("w1", Access((square, 0, length, 1))), Call("add", (n, n + 1))
        weights["w1"] = (windows * square,)
    if masked:
        n, lowest = len(score), float(np.finfo(np.float32).min)
        score += Load(1, Access((0, 0, 0, 1))), 0.0, lowest, Call("where", (n + 1, n + 2, n + 3))
        score += (Call("add", (n, n + 4)),)
        inputs.append(Tensor("mask", (length,), "float32", "integers"))
    written = Access((length * width, head, width, 1))
    sizes = (windows, heads, length), length, head, head
    return boundary(
        ops.StridedAttention(*sizes, operands, written, tuple(score)), *inputs, **weights
    )


def strided_attention_shape(draw, math):
    sizes = (draw(1, 16) * 2 ** draw(0, 3) for _ in range(2))
    return strided_attention(draw(1, 3), draw(1, 90), draw(1, 300), *sizes, draw(0, 1), draw(0, 1))


def matmul_shape(draw, math):
    height, depth, width = (draw(1, 20) * 2 ** draw(0, 3) for _ in range(3))
    return boundary(ops.MatMul(width), (height, depth), (depth, width), last=draw(0, 1))


def embedding(padding_id):
    ids = Tensor("ids", (37,), "int64", "tokens", 5)
    return boundary(ops.TokenEmbedding(5, 24, padding_id), ids, words=(5, 24), positions=(40, 24))


def pool_tokens(mode, packed=False):
    if not packed:
        mask = Tensor("mask", (75,), "int64", "padding_mask")
        return boundary(ops.PoolTokens(mode), (75, 24), mask)
    spans = Tensor("spans", (70, 2), "int64", "spans")
    return boundary(ops.PoolTokens(mode, sequences=70), (75, 13), spans, last=True)


def lstm(frames, width, hidden, layers):
    shapes = {}
    for n in range(layers):
        shapes[f"{n}.weight"] = 8 * hidden, 2 * hidden if n else width
        shapes[f"{n}.bias"] = (8 * hidden,)
        shapes[f"{n}.recurrent"] = 2, 4 * hidden, hidden
    made = boundary(ops.Lstm(hidden, layers), (1, frames, width), **shapes)
    for n in range(layers):
        made.weights[f"{n}.recurrent"] *= np.sqrt(4 * hidden)
    return made


def projection(op, x, residual=False, last=False):
    inputs = [x, op.output_shape(x)] if residual else [x]
    bias = {"bias": (op.columns,)} if op.biased else {}
    return boundary(op, *inputs, last=last, weight=(op.columns, x[-1]), **bias)


def random_blocks(kind, rows, depth, seed=0):
    """Every bit is random, but for the factors, which keep the weights near 1 / sqrt(depth)."""
    block, rng = BLOCK_TYPES[kind], np.random.default_rng([seed, rows])
    content = rng.integers(0, 256, (rows, depth // block.size, block.nbytes), np.uint8)
    factors = content[..., block.scales].view(np.float16)
    factors[:] = 1
    stored = StoredRows(kind, depth, np.arange(rows), lambda at, n: content.ravel()[at : at + n])
    factors[:] = rng.uniform(-2, 2, factors.shape) / stored.values().std() / np.sqrt(depth)
    return stored


def quantised(made, name, *bands, scaled=False):
    """The boundary with that weight in blocks. Each band is a type and a count of rows."""
    depth = made.weights[name].shape[-1]
    array = QuantisedArray.of([random_blocks(*band, depth) for band in bands])
    made.weights[name] = array * np.linspace(0.5, 1.5, depth) if scaled else array
    return replace(made, op=replace(made.op, quantised=array.bands))


def position(length):
    return Tensor("position", (1,), "int64", "position", length)


def causal_attention(length, heads, groups, head, step=False, **options):
    qkv = 1 if step else length, (heads + 2 * groups) * head
    depth = options.get("depth", 0)
    cache = Tensor("cache", (2, groups, depth + length + 3, head), content="cache", depth=depth)
    op = ops.Attention(heads, groups=groups, length=depth + length, **options)
    gains = {} if op.eps is None else {"gains": (2, head)}
    made = boundary(op, qkv, cache, *[position(length)] * step, frequencies=(head // 2,), **gains)
    for name in gains:
        made.weights[name] = 1 + made.weights[name]
    return made


def word_embedding(step, width=24):
    ids = Tensor("ids", (37,), "int64", "tokens", 50)
    op = ops.TokenEmbedding(50, width, positioned=False, step=step)
    return boundary(op, ids, *[position(37)] * step, words=(50, width))


def filterbank(samples):
    real = open_network("builtin://embedding").graph().boundaries[0]
    waveform = Tensor("waveform", (samples,), "float32", "waveform")
    return Boundary.alone("under_test", real.op, waveform, **real.weights)


def every_function():
    """The sum of them all, on values where each is defined."""
    steps = [Load(0, Access((1,))), Load(1, Access((1,))), Call("less", (0, 1))]
    for name, function in FUNCTIONS.items():
        arguments = (2, 0, 1) if name == "where" else (0, 1)[: getattr(function, "nin", 1)]
        steps += [Call(name, arguments), Call("add", (len(steps) - 1, len(steps)))]
    inputs = (Tensor(name, (520,), content="positive") for name in "ab")
    return boundary(Map((520,), tuple(steps)), *inputs)


def every_typed_function(element):
    """The sum of all that this type has. Dividing by an integer input is often dividing by 0."""
    of_integers = {"quotient", *(name for name in TYPED_FUNCTIONS if "_" in name)}
    if element == "float64":
        names, wide = {*FUNCTIONS, *TYPED_FUNCTIONS} - of_integers - {"bits"}, element
    else:
        names, wide = (
            of_integers | KEEP_INTEGERS | COMPARISONS | {"cast", "fmod", "modulo"},
            "int64",
        )
    steps = [Load(n, Access((1,)), element=wide) for n in (0, 1)] + [Call("less", (0, 1), element)]
    for name in sorted(names):
        count = 2 if name == "quotient" else getattr((FUNCTIONS | TYPED_FUNCTIONS)[name], "nin", 1)
        arguments = (2, 0, 1) if name == "where" else (0, 1)[:count]
        steps += [Call(name, arguments, element), Call("add", (len(steps) - 1, len(steps)), wide)]
    content = "positive" if element == "float64" else "integers"
    made = boundary(
        Map((520,), tuple(steps)), *(Tensor(x, (520,), wide, content, 70) for x in "ab")
    )
    return replace(made, output=replace(made.output, element=wide))


def top_k(op, shape, element=None):
    x = Tensor("x", shape, element, "integers" if element else "fine", vocabulary=200)
    return boundary(op, x, last=True)


def scatter(function, lists):
    rows = Tensor("rows", (70, lists), "float32", "integers", vocabulary=40)
    return boundary(ops.Scatter(function), (37, 5), (70, 5), rows)


def rearrangement():
    """Whole vectors with a ragged box, a reversed transpose, and a broadcast weight."""
    steps = (
        Load(0, Access((16, 1), 2, box=((1, 5), (2, 13)), fill=-1.5)),
        Load(1, Access((-1, 6), 5)),
        Load("w0", Access((0, 1))),
        Call("multiply", (1, 2)),
        Call("maximum", (0, 3)),
    )
    return boundary(Map((6, 16), steps), (4, 16), (16, 6), w0=(16,))


def look_up():
    """Rows of a weight, and then columns of an input."""
    steps = (
        Load(0, Access((1, 0))),
        Load("w0", Access((0, 1), choices=8, choice_stride=8), index=0),
        Load(0, Access((0, -1), 7)),
        Load(1, Access((8, 0), choices=8, choice_stride=1), index=2),
        Call("add", (1, 3)),
    )
    ids = Tensor("ids", (8,), "int64", "integers", 8)
    return boundary(Map((8, 8), steps), ids, (8, 8), w0=(8, 8))


def transpose(height, width, last=False):
    return boundary(
        Map((width, height), (Load(0, Access((1, width))),)), (height, width), last=last
    )


def concatenation(rows, *widths):
    """Of the inputs' columns, and then a ReLU."""
    steps, start = [], 0
    for number, width in enumerate(widths):
        steps.append(Load(number, Access((width, 1), box=((0, rows), (start, start + width)))))
        steps += [Call("add", (len(steps) - 2, len(steps) - 1))] * (number > 0)
        start += width
    op = Map((rows, start), (*steps, Call("relu", (len(steps) - 1,))))
    return boundary(op, *((rows, width) for width in widths))


def shifted_windows(side, window, channels, shift):
    """A map that rolls an image along both axes, and lays it out window by window."""

    def rolled(source, rows, width, by):
        before = Load(source, Access((width, 1), by, ((0, rows), (0, width - by))))
        after = Load(source, Access((width, 1), 0, ((0, rows), (width - by, width))))
        return Map((rows, width), (before, after, Call("add", (0, 1))))

    row, run, count = side * channels, window * channels, side // window
    image = rolled(rolled(0, 1, side * row, shift * row), side, row, shift * channels)
    by_window = Access((window * row, run, row, 1))
    return Map((count, count, window, run), (Load(image if shift else 0, by_window),))


def norm_of_windows(side, window, channels, shift):
    moved, x = shifted_windows(side, window, channels, shift), (side * side, channels)
    op = ops.AfterMap(moved, ops.LayerNorm(1e-5), (1, *x))
    return boundary(op, x, scale=(channels,), shift=(channels,))


def mean_square(length, channels):
    squares = Map((length * channels,), (Load(0, Access((1,))), Call("multiply", (0, 0))))
    op = ops.AfterMap(squares, ops.Reduce("add", averaged=True), (1, length, channels))
    return boundary(op, (length, channels))


def squeeze_excite(length, channels, hidden, residual=False, last=False):
    """Its first weights are large, so that the means of random pixels decide the gate."""
    between, gate = (Call("silu", (0,)),), (0.5, Call("add", (0, 1)), Call("sigmoid", (2,)))
    op = ops.SqueezeExcite(hidden, between, gate, "relu" if residual else "none")
    weights = {"squeeze": (hidden, channels), "squeeze_bias": (hidden,)}
    weights |= {"excite": (channels, hidden), "excite_bias": (channels,)}
    made = boundary(op, *[(length, channels)] * (1 + residual), last=last, **weights)
    made.weights["squeeze"] *= np.sqrt(length)
    return made


def group_norm(length, channels, groups, activation="none", last=False):
    op = ops.GroupNorm(groups, 1e-5, activation)
    return boundary(op, (length, channels), last=last, scale=(channels,), shift=(channels,))


def squeeze_excite_shape(draw, math):
    channels = draw(1, 90) * 2 ** draw(0, 3)
    return squeeze_excite(draw(1, 400), channels, draw(1, 70), draw(0, 1), draw(0, 1))


def group_norm_shape(draw, math):
    groups, size = (draw(1, 6) * 2 ** draw(0, 3) for _ in range(2))
    return group_norm(draw(4, 400), groups * size, groups, "silu", draw(0, 1))


def windows_shape(draw, math):
    window = draw(2, 7)
    return norm_of_windows(window * draw(1, 3), window, draw(2, 30) * 2 ** draw(1, 3), draw(0, 1))


def mean_square_shape(draw, math):
    return mean_square(draw(2, 900), draw(1, 40) * 2 ** draw(0, 3))


def softmax_shape(draw, math):
    return boundary(
        ops.Softmax(), Tensor("x", (draw(1, 300) * 2 ** draw(0, 3), 1), count=draw(1, 9))
    )


def transpose_shape(draw, math):
    return transpose(*(draw(1, 30) * 2 ** draw(0, 3) for _ in range(2)), draw(0, 1))


SHAPES_OF_PASSES = [
    *(squeeze_excite_shape, group_norm_shape, windows_shape),
    *(mean_square_shape, softmax_shape, transpose_shape),
]


def resample(function):
    made = boundary(ops.Resample(5, 3, function), (7, 24), places=(5, 3), shares=(5, 3))
    made.weights["places"][:] = np.random.default_rng(0).integers(0, 7, (5, 3))
    return made


def grouped(op, x, residual=False, last=False):
    weight = op.channels, *op.window, x[-1] // op.groups
    inputs = [x, op.output_shape(x)] if residual else [x]
    return boundary(op, *inputs, last=last, weight=weight, bias=(op.channels,))


GEMMA_LIKE = {"scale": 0.3, "cap": 1.5, "eps": 0.1}
BOUNDARIES = {
    "conv 3x3 with residual": lambda: product(
        ops.Conv(32, (3, 3), padding=(1, 1), activation="relu"), (9, 11, 32), residual=True
    ),
    "conv 3x3 of 64": lambda: product(
        ops.Conv(64, (3, 3), padding=(1, 1), activation="relu"), (7, 9, 64)
    ),
    "conv strided, wide": lambda: product(ops.Conv(136, (3, 2), (2, 1), (1, 0)), (9, 6, 40)),
    "conv 1x1 strided": lambda: product(ops.Conv(40, (1, 1), (2, 2)), (7, 8, 32)),
    "conv stem": lambda: product(ops.Conv(24, (7, 7), (2, 2), (3, 3), "relu"), (13, 14, 4)),
    "conv stem of 64": lambda: product(ops.Conv(64, (7, 7), (2, 2), (3, 3), "relu"), (21, 36, 4)),
    "conv 3x3 strided": lambda: product(
        ops.Conv(64, (3, 3), (2, 2), (1, 1), "relu"), (19, 20, 32), residual=True
    ),
    "conv of one channel": lambda: product(
        ops.Conv(32, (3, 3), padding=(1, 1), activation="relu"), (9, 10, 1)
    ),
    "conv of odd channels": lambda: product(
        ops.Conv(7, (2, 3), (1, 2), (1, 2), "gelu"), (5, 7, 3), residual=True
    ),
    "conv sinc with pool": lambda: product(
        ops.Conv(20, (1, 51), (1, 10), activation="abs", pool=3), (1, 700, 1)
    ),
    "conv with pool": lambda: product(ops.Conv(60, (1, 5), pool=3), (1, 79, 80)),
    "conv with unfused pool": lambda: product(ops.Conv(6, (1, 3), pool=2), (2, 9, 3)),
    "linear gelu": lambda: product(ops.Linear(264, "gelu"), (19, 72)),
    "linear with residual": lambda: product(ops.Linear(48), (5, 520), residual=True),
    "linear last": lambda: product(ops.Linear(50), (128,), last=True),
    "linear log-softmax": lambda: product(ops.Linear(7, "log_softmax"), (1, 21, 32), last=True),
    "linear of odd depth": lambda: product(ops.Linear(9, "leaky_relu"), (3, 37)),
    "channels last": lambda: boundary(ops.ChannelsLast(4), Tensor("x", (3, 9, 11), "float32")),
    "max pool": lambda: boundary(ops.MaxPool((3, 3), (2, 2), (1, 1)), (9, 10, 24)),
    "mean pool": lambda: boundary(ops.MeanPool(), (7, 7, 40)),
    "layer norm": lambda: boundary(ops.LayerNorm(1e-12), (5, 392), scale=(392,), shift=(392,)),
    "layer norm last": lambda: boundary(
        ops.LayerNorm(1e-5), (3, 37), last=True, scale=(37,), shift=(37,)
    ),
    "instance norm": lambda: boundary(
        ops.InstanceNorm(1e-5, "leaky_relu"), (1, 211, 60), scale=(60,), shift=(60,)
    ),
    "instance norm of a waveform": lambda: boundary(
        ops.InstanceNorm(1e-5), Tensor("x", (1, 9001, 1), "float32"), scale=(1,), shift=(1,)
    ),
    "attention masked": lambda: attention(70, heads=2, head=32, masked=True),
    "attention": lambda: attention(19, heads=1, head=64, masked=False),
    "attention packed": lambda: boundary(
        ops.Attention(2, packed=True), (150, 192), Tensor("spans", (150, 2), "int64", "spans")
    ),
    "attention grouped": lambda: attention(21, heads=4, head=16, masked=True, groups=2),
    "strided attention": lambda: strided_attention(2, 21, 70, 32),
    "attention with a bias for each window": lambda: windowed_attention(
        2, 3, 49, 32, by_window=True
    ),
    "attention with a position bias": lambda: windowed_attention(1, 2, 140, 64, masked=True),
    "strided attention of odd heads": lambda: strided_attention(1, 3, 270, 7, 19, False, last=True),
    "token embedding": lambda: embedding(padding_id=None),
    "token embedding with padding": lambda: embedding(padding_id=1),
    "class token": lambda: boundary(ops.ClassToken(), (2, 3, 24), positions=(7, 24)),
    "first token": lambda: boundary(ops.FirstToken(), (7, 24)),
    "pool tokens to a mean": lambda: pool_tokens("mean"),
    "pool tokens to a weighted mean": lambda: pool_tokens("weighted_mean"),
    "pool tokens to the last": lambda: pool_tokens("last"),
    "pool tokens packed to a maximum": lambda: pool_tokens("maximum", packed=True),
    "lstm": lambda: lstm(frames=6, width=60, hidden=128, layers=2),
    "map of every function": every_function,
    "map of doubles": lambda: every_typed_function("float64"),
    "map of integers": lambda: every_typed_function("int32"),
    "map of bytes": lambda: every_typed_function("uint8"),
    "argmax": lambda: top_k(ops.TopK(1), (1100, 1)),
    "argmin, the last of equals": lambda: top_k(ops.TopK(1, False, last=True), (9, 37)),
    "top k": lambda: top_k(ops.TopK(45), (2100, 2)),
    "top k of all, of integers": lambda: top_k(ops.TopK(290, False), (290, 1), "int64"),
    "scatter of rows": lambda: scatter(None, lists=1),
    "scatter that adds": lambda: scatter("add", lists=5),
    "map that rearranges": rearrangement,
    "map that looks up": look_up,
    "map that transposes": lambda: transpose(48, 37),
    "map that concatenates": lambda: concatenation(5, 16, 8, 24),
    "map of maps": lambda: boundary(shifted_windows(6, 3, 4, shift=1), (36, 4)),
    "layer norm of shifted windows": lambda: norm_of_windows(6, 3, 24, shift=2),
    "mean square": lambda: mean_square(75, 40),
    "squeeze and excite": lambda: squeeze_excite(75, 136, 13),
    "squeeze and excite with residual": lambda: squeeze_excite(300, 7, 40, True, last=True),
    "group norm": lambda: group_norm(75, 120, 12, "silu"),
    "group norm of one group": lambda: group_norm(301, 38, 1, last=True),
    "conv with hard swish": lambda: product(
        ops.Conv(24, (1, 1), activation="hard_swish"), (5, 7, 16)
    ),
    "linear with gelu by tanh": lambda: product(ops.Linear(40, "gelu_tanh"), (19, 72)),
    "conv depthwise with relu6": lambda: grouped(
        ops.Conv(8, (3, 3), activation="relu6", groups=8), (9, 13, 8)
    ),
    "reduce to a mean": lambda: boundary(ops.Reduce("add", averaged=True), (1100, 24)),
    "reduce to a minimum": lambda: boundary(ops.Reduce("minimum"), (37, 1), last=True),
    "softmax": lambda: boundary(ops.Softmax(), (1100, 1)),
    "softmax of short rows": lambda: boundary(
        ops.Softmax(logarithm=True), Tensor("x", (72, 1), count=5), last=True
    ),
    "softmax down columns": lambda: boundary(ops.Softmax(logarithm=True), (9, 37)),
    "resample": lambda: resample("add"),
    "matmul": lambda: boundary(ops.MatMul(70), (67, 21), (21, 70)),
    "matmul of whole vectors": lambda: boundary(ops.MatMul(24), (37, 72), (72, 24), last=True),
    "recurrence": lambda: boundary(ops.Lstm(37, 1, bare=True), (6, 148), recurrent=(148, 37)),
    "gru": lambda: boundary(ops.Gru(37, True), (6, 111), recurrent=(111, 37), bias=(37,)),
    "gru that resets first": lambda: boundary(
        ops.Gru(200, False, "relu"), (4, 600), last=True, recurrent=(600, 200), bias=(200,)
    ),
    "conv into float32": lambda: product(
        ops.Conv(64, (3, 3), (1, 1), (1, 1)), (9, 10, 64), last=True
    ),
    "conv depthwise": lambda: grouped(
        ops.Conv(24, (5, 3), (2, 2), (2, 1), "relu", groups=24), (9, 13, 24)
    ),
    "conv grouped and dilated": lambda: grouped(
        ops.Conv(32, (3, 3), (1, 1), (1, 2), dilation=(2, 3), groups=2), (8, 11, 16)
    ),
    "conv depthwise with residual": lambda: grouped(
        ops.Conv(40, (7, 7), (1, 1), (3, 3), groups=40), (9, 13, 40), residual=True
    ),
    "conv dilated with residual": lambda: grouped(
        ops.Conv(24, (3, 3), (1, 2), (4, 2), dilation=(4, 2)), (10, 13, 40), residual=True
    ),
    "word embedding": lambda: word_embedding(step=False),
    "word embedding of a step": lambda: word_embedding(step=True),
    "last token": lambda: boundary(ops.LastToken(), (7, 24)),
    "projection gated": lambda: projection(ops.Linear(40, eps=1e-5, gated=True), (3, 72)),
    "projection deep with residual": lambda: projection(
        ops.Linear(21, biased=False), (1, 3272), residual=True
    ),
    "projection normed with gelu": lambda: projection(ops.Linear(24, "gelu", eps=0.1), (2, 40)),
    "projection in whole slabs": lambda: projection(ops.Linear(70, eps=0.1, gated=True), (9, 128)),
    "projection last": lambda: projection(
        ops.Linear(50, eps=0.1, biased=False), (1, 72), last=True
    ),
    "quantised projection gated": lambda: quantised(
        projection(ops.Linear(21, eps=1e-5, gated=True), (3, 512)),
        *("weight", ("Q4_K", 42)),
        scaled=True,
    ),
    "quantised projection of three types": lambda: quantised(
        projection(ops.Linear(44, eps=1e-5), (1, 768)),
        *("weight", ("Q5_K", 25), ("Q6_K", 9), ("Q8_0", 10)),
        scaled=True,
    ),
    "quantised projection deep with residual": lambda: quantised(
        projection(ops.Linear(21, biased=False), (1, 3296), residual=True), "weight", ("Q4_0", 21)
    ),
    "quantised projection last": lambda: quantised(
        projection(ops.Linear(600, biased=False), (1, 64), last=True), "weight", ("Q5_0", 600)
    ),
    "quantised word embedding": lambda: quantised(
        word_embedding(step=False, width=256), "words", ("Q6_K", 50), scaled=True
    ),
    "quantised word embedding of a step": lambda: quantised(
        word_embedding(step=True, width=96), "words", ("Q5_1", 50)
    ),
    "causal attention": lambda: causal_attention(150, heads=4, groups=2, head=32),
    "causal attention at a depth": lambda: causal_attention(70, 2, 1, 32, depth=101, window=90),
    "causal attention step": lambda: causal_attention(700, heads=2, groups=1, head=48, step=True),
    "causal attention step of shared keys": lambda: causal_attention(900, 6, 2, 96, step=True),
    "causal attention step of many heads in a window": lambda: causal_attention(
        700, heads=14, groups=1, head=64, step=True, window=300, **GEMMA_LIKE
    ),
    "causal attention first step": lambda: causal_attention(1, 4, groups=2, head=32, step=True),
    "causal attention in a window": lambda: causal_attention(
        150, heads=2, groups=1, head=16, window=20, **GEMMA_LIKE
    ),
    "causal attention step in a window": lambda: causal_attention(
        700, heads=2, groups=1, head=48, step=True, window=300, **GEMMA_LIKE
    ),
    "causal attention of wide heads": lambda: causal_attention(19, heads=1, groups=1, head=256),
    "causal attention step of wide heads": lambda: causal_attention(40, 1, 1, head=256, step=True),
    "attention in a window": lambda: attention(140, 1, 16, masked=True, window=9, cap=1.5),
    "projection gated by gelu": lambda: projection(
        ops.Linear(24, gated=True, gate="gelu_tanh"), (2, 40)
    ),
    "rms norm with residual": lambda: boundary(ops.RmsNorm(0.1), (5, 72), (5, 72), scale=(72,)),
    "rms norm last": lambda: boundary(ops.RmsNorm(1e-6), (3, 70), last=True, scale=(70,)),
    "soft cap": lambda: boundary(ops.SoftCap(1.5), (3, 50), last=True),
    "filterbank": lambda: filterbank(2100),
    "stats pool": lambda: boundary(
        ops.StatsPool(3), (13, 2, 20), Tensor("masks", (3, 59), "float32", "frame_weights")
    ),
}


def faults(backend, under_test, batch, math, choose=list):
    """What is wrong with each chosen candidate, by name: None for one that is right."""
    device, problem, found = backend.device, under_test.problem(batch, math), {}
    case = Case(
        Oracle.of_boundary(under_test), device, batch, math, PRECISIONS[math].boundary_error
    )
    for candidate in choose(backend.candidates(problem)):
        site = Site("x", problem, case.inputs, case.output, under_test.weights, Storage(device))
        try:
            launch = candidate.bind(site)
        except UnimplementedError:
            continue
        # Twice, since a kernel must also leave its counters and scratch fit for the next launch.
        fault = case.fault(case.deviation_of(launch)) or case.fault(case.deviation_of(launch))
        found[candidate.name] = fault or (None if case.intact() else "it wrote out of bounds")
    return found


def one_of_each_technique(candidates):
    """For checks that are too slow for every variant."""
    chosen = {}
    for each in candidates:
        key = (
            each.kernels[0].source,
            "split_k" in each.name,
            "cluster4" in each.name,
            "cluster2" in each.name,
            "two_launches" in each.name,
        )
        chosen.setdefault(key, each)
    return chosen.values()


def assert_all_right(found):
    assert found, "there was no candidate"
    assert {name: fault for name, fault in found.items() if fault} == {}
