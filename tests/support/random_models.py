"""Seeded random ONNX graphs. ONNX Runtime computes each node as it is drawn."""

from contextlib import suppress
from math import prod, sqrt
from random import Random

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

OPSET, LARGEST = 20, 4000
SIZES = (1, 1, 2, 3, 4, 5, 8)
SCALES = (0.5, 1.0, 2.0, 4.0, 1 / 3, 2 / 3, 0.1, 0.6, 0.7, 1.1, 1.5, 5 / 3, 3.0)
MOVES = []


class Misfit(Exception):
    """What was drawn is not valid, or its values are not tame."""


def _declared(name, values, first=None):
    shape = [first, *values.shape[1:]] if first else values.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values.dtype), shape)


def _model(nodes, inputs, outputs, weights=()):
    graph = helper.make_graph(nodes, "random", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", OPSET)])


class Draft(Random):
    """`draft.Add(x, 1.0)` adds a node. A tensor goes by its name, and all else is a weight."""

    def __init__(self, seed):
        super().__init__(seed)
        self.rng, self.dynamic = np.random.default_rng(seed), self.chance(0.35)
        self.batch = 2 if self.dynamic else self.choice((1, 3))
        self.values, self.nodes, self.inputs, self.weights = {}, [], [], []
        self.options = onnxruntime.SessionOptions()
        self.options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.options.log_severity_level, self.options.intra_op_num_threads = 4, 1
        self.pool, wanted = [self.fresh(self.randint(1, 4))], self.randint(2, 8)
        while len(self.pool) < wanted:
            nodes, pool = len(self.nodes), len(self.pool)
            try:
                self.pool.append(self.choice(MOVES)(self))
            except Misfit:
                del self.nodes[nodes:], self.pool[pool:]
        read = {name for node in self.nodes for name in node.input}
        made = {name for node in self.nodes for name in node.output}
        *earlier, last = (x for x in self.pool if x in made)
        wanted = [x for x in earlier if x not in read or self.chance(0.15)]
        self.outputs = list(dict.fromkeys([*wanted, last]))

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.node(operator, *inputs, **attributes)

    def model(self):
        first = "batch" if self.dynamic else None
        return _model(
            self.nodes,
            [_declared(x, self.values[x], first) for x in self.inputs],
            [helper.make_empty_tensor_value_info(x) for x in self.outputs],
            [numpy_helper.from_array(self.values[x], x) for x in self.weights],
        )

    def node(self, operator, *given, outputs=1, **attributes):
        inputs = [x if isinstance(x, str) else self.named(x, self.weights) for x in given]
        names = [f"{operator}{len(self.values) + n}" for n in range(outputs)]
        node = helper.make_node(operator, inputs, names, **attributes)
        feeds = {x: self.values[x] for x in inputs if x}
        ends = map(helper.make_empty_tensor_value_info, names)
        alone = _model([node], [_declared(*each) for each in feeds.items()], ends)
        try:
            session = onnxruntime.InferenceSession(alone.SerializeToString(), self.options)
            results = session.run(None, feeds)
        except Exception as error:  # Its errors share no base class.
            raise Misfit from error
        if not all(0 < y.size <= LARGEST and not np.isnan(y).any() for y in results):
            raise Misfit
        self.values |= zip(names, results, strict=True)
        self.nodes.append(node)
        return self.choice(names)

    def named(self, values, kind):
        kind.append(name := f"t{len(self.values)}")
        array = np.asarray(values)
        self.values[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    def is_tame(self, x):
        return np.abs(self.values[x]).max() < 1000

    def chance(self, share=0.5):
        return self.random() < share

    def shape(self, x):
        return self.values[x].shape

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def fresh(self, rank):
        return self.named(self.normal(self.batch, *self.choices(SIZES, k=rank - 1)), self.inputs)

    def tensor(self, *ranks):
        """Usually a recent one, so that graphs are deep as well as wide."""
        fit = [x for x in self.pool if len(self.shape(x)) in (ranks or range(1, 6))]
        fit = [x for x in fit if self.is_tame(x)]
        if not fit:
            return self.fresh(self.choice(ranks or (2,)))
        return fit[-1] if self.chance(0.7) else self.choice(fit)

    def axis(self, x):
        rank = len(self.shape(x))
        if rank <= self.dynamic:
            raise Misfit
        return self.randrange(self.dynamic, rank) - rank * self.chance()

    def axes(self, x):
        return sorted({self.axis(x) % len(self.shape(x)) for _ in range(self.randint(1, 3))})

    def weight_for(self, x):
        shape = [n if self.chance() else 1 for n in self.shape(x)]
        shape[: self.dynamic] = [1] * self.dynamic
        return self.normal(*shape[self.randint(0, len(shape)) * self.chance() :])

    def partner(self, x):
        """Something that broadcasts with `x`."""
        fit = []
        for other in filter(self.is_tame, self.pool):
            with suppress(ValueError):
                np.broadcast_shapes(self.shape(x), self.shape(other))
                fit += [other] * (not self.dynamic or self.values[other].ndim == len(self.shape(x)))
        if self.chance(0.15) and self.shape(x)[:1] == (self.batch,):
            return self.named(self.normal(*self.shape(x)), self.inputs)
        return self.choice(fit) if fit and self.chance() else self.weight_for(x)

    def either_way(self, operator, a, b):
        return self.node(operator, *self.sample([a, b], 2))

    def near(self, usual, *others):
        """What a pattern has in this place, or now and then a near miss."""
        return self.choice(others) if self.chance(0.12) else usual

    def reshaped(self, x, *shape):
        return self.Reshape(x, [0 if self.dynamic else shape[0], *shape[1:]])


def move(function):
    MOVES.append(function)
    return function


@move
def activation(d, x=None):
    names = "Relu Relu Abs Gelu Neg Sigmoid Tanh Erf Sin Cos Softplus Softsign Elu Selu Celu Mish"
    names += " HardSwish HardSigmoid LeakyRelu ThresholdedRelu Identity Floor Ceil Round Sign"
    return d.node(d.choice(names.split()), x or d.tensor())


@move
def arithmetic(d, x=None):
    x = x or d.tensor()
    operator = d.choice(["Add", "Add", "Add", "Mul", "Mul", "Sub", "Max", "Min", "Mean"])
    return d.either_way(operator, x, d.partner(x))


@move
def partial_function(d):
    x = d.tensor()
    positive = d.Add(d.choice([d.Abs, d.Sigmoid, d.Softplus])(x), d.choice([0.1, 1.0]))
    if d.chance():
        return d.Div(d.partner(x), positive)
    if d.chance(0.3):
        return d.Pow(positive, d.choice([2.0, 3.0, 0.5, -1.5]))
    return d.choice([d.Log, d.Sqrt, d.Reciprocal])(positive)


@move
def variance_from_moments(d):
    """Its root is defined only because of how its two inputs are related."""
    axes = d.axes(x := d.tensor())
    mean, squares = d.ReduceMean(x, axes), d.ReduceMean(d.Mul(x, x), axes)
    return d.Div(d.Sub(x, mean), d.Sqrt(d.Add(d.Sub(squares, d.Mul(mean, mean)), 0.1)))


@move
def choice(d):
    x = d.tensor()
    truth = d.either_way(d.choice(["Less", "GreaterOrEqual"]), x, d.weight_for(x))
    if d.chance(0.3):
        truth = d.node(d.choice(["And", "Or", "Xor"]), d.Not(truth), d.Greater(x, 0.3))
    return d.Where(truth, *d.sample([x, d.partner(x)], 2)) if d.chance(0.7) else d.Cast(truth, to=1)


@move
def through_integers(d):
    x = d.Cast(d.Mul(d.tensor(), 2.7), to=7)
    x = d.Cast(d.either_way(d.choice(["Add", "Mul", "Max"]), x, d.randint(-3, 3)), to=1)
    return d.Cast(d.Cast(d.choice([pad, arithmetic, concat, reduce])(d, x), to=6), to=1)


@move
def integer_arithmetic(d):
    """It passes through what float32 cannot hold, and ends small."""
    x = d.Cast(d.Mul(d.tensor(), 2.7), to=7)
    for _ in range(d.randint(1, 3)):
        operator = d.choice(["Add", "Mul", "Div", "Mod", "BitwiseXor", "BitwiseAnd"])
        x = d.node(operator, x, d.choice([3, -7, 2**24 + 1, -(2**40) - 3]))
    x = d.Cast(d.Cast(x, to=d.choice([2, 3, 5, 6])), to=7) if d.chance(0.3) else x
    x = d.choice([d.ReduceMax, d.ReduceMin])(x, d.axes(x)) if d.chance(0.3) else x
    return d.Cast(d.Mod(x, d.choice([5, -11])), to=1)


@move
def ranking(d):
    """Of values that tie exactly, or not nearly."""
    x = d.Floor(d.Mul(d.tensor(), 2.7))
    length = d.shape(x)[axis := d.axis(x)]
    options = {"axis": axis, "keepdims": d.randint(0, 1), "select_last_index": d.randint(0, 1)}
    ways = [
        lambda: d.choice([d.ArgMax, d.ArgMin])(x, **options),
        lambda: d.TopK(x, [d.randint(1, length)], axis=axis, largest=d.randint(0, 1), outputs=2),
        lambda: d.OneHot(d.ArgMax(x, **options), length, [0.5, 2.0]),
        lambda: d.Hardmax(x, axis=axis),
    ]
    return d.Cast(d.choice(ways)(), to=1)


@move
def scatter(d):
    length = (shape := d.shape(x := d.tensor()))[axis := d.axis(x)]
    updates, reduction = activation(d, x), d.choice(["none", "add", "mul", "max", "min"])
    if d.chance():
        indices = d.Cast(d.Mul(d.Sin(arithmetic(d, x)), length - 0.01), to=7)
        return d.ScatterElements(x, indices, updates, axis=axis, reduction=reduction)
    if d.dynamic:
        raise Misfit
    start, step, axis = d.randrange(length), d.randint(1, 2), axis % len(shape)
    places = np.meshgrid(*map(range, shape[:axis]), range(start, length, step), indexing="ij")
    updates = d.Slice(updates, [start], [length], [axis], [step])
    return d.ScatterND(x, np.stack(places, -1), updates, reduction=reduction)


@move
def transpose(d):
    order = list(range(len(d.shape(x := d.tensor()))))
    order[d.dynamic :] = d.sample(order[d.dynamic :], len(order) - d.dynamic)
    return d.Transpose(x, perm=order)


@move
def reshape(d):
    shape = d.shape(x := d.tensor())
    sizes, left = list(shape[: d.dynamic]), prod(shape[d.dynamic :])
    for _ in range(d.randint(0, 3)):
        sizes.append(d.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= sizes[-1]
    return d.reshaped(x, *sizes, -1)


@move
def slice_(d):
    axes = d.axes(x := d.tensor())
    steps = d.choices([1, 1, 2, -1, -1, -2], k=len(axes))
    starts = [d.choice([0, 1, -2, -99] if step > 0 else [-1, -2, 1, 99]) for step in steps]
    ends = [d.choice([99, 99, -1, 3] if step > 0 else [-99, -99, 0]) for step in steps]
    return d.Slice(x, starts, ends, axes, steps)


@move
def split(d):
    return d.Split(x := d.tensor(), axis=d.axis(x), outputs=2, num_outputs=2)


@move
def concat(d, x=None):
    x = x or d.tensor()
    others = [each for each in d.pool if d.shape(each) == d.shape(x)] + [activation(d, x)]
    others += [] if d.dynamic else [d.normal(*d.shape(x))]
    return d.Concat(*d.sample([x, *d.choices(others, k=2)], d.randint(2, 3)), axis=d.axis(x))


@move
def pad(d, x=None):
    axes = d.axes(x := x or d.tensor())
    mode = d.choice(["constant", "constant", "edge", "reflect", "wrap"])
    most = 2 if mode == "constant" else min(d.shape(x)[axis] for axis in axes) - 1
    pads = [d.randint(-(mode == "constant"), min(most, 2)) for _ in 2 * axes]
    return d.Pad(x, pads, d.choice([0.0, 1.5]), axes, mode=mode)


@move
def repeat(d):
    x = d.tensor(1, 2, 3)
    if d.chance():
        x = d.Unsqueeze(x, [d.randint(1, len(d.shape(x)))])
    counts = [1, *(d.randint(1, 3) for _ in d.shape(x)[1:])]
    return d.Tile(x, counts) if d.chance() else d.Expand(x, counts)


@move
def gather(d):
    length = d.shape(x := d.tensor(1, 2, 3, 4))[axis := d.axis(x)]
    places = d.rng.integers(-length, length, d.choices((1, 2, 3), k=d.randint(0, 2)))
    return d.Gather(x, places, axis=axis)


@move
def look_up(d):
    rows, length = d.choice(SIZES), d.choice(SIZES)
    ids = d.named(d.rng.integers(0, rows, (d.batch, length)), d.inputs)
    ids = d.near(ids, d.Clip(d.Sub(ids, 1), 0, rows), d.Mul(ids, -1))
    return d.Gather(d.normal(rows, d.choice(SIZES)), ids)


@move
def elements_chosen_at_run_time(d):
    length = d.shape(x := d.tensor())[axis := d.axis(x)]
    indices = d.Cast(d.Mul(d.Sin(arithmetic(d, x)), length - 0.01), to=7)
    return d.GatherElements(x, indices, axis=axis)


@move
def running_sum(d):
    x, options = d.tensor(), {"exclusive": d.randint(0, 1), "reverse": d.randint(0, 1)}
    x = d.reshaped(x, d.shape(x)[0], -1) if d.shape(x) and d.chance() else x
    return d.CumSum(x, d.axis(x), **options)


@move
def triangle(d):
    return d.Trilu(d.tensor(3, 4), d.randint(-2, 2), upper=d.randint(0, 1))


@move
def einsum(d):
    sizes = dict(zip("abcdef", [*d.shape(x := d.tensor(2, 3, 4)), 2, 3, 1, 2], strict=False))
    left = "abcd"[: len(d.shape(x))]
    right = "".join(d.sample("bcdef", d.randint(1, 3)))
    other = d.normal(*(sizes[c] for c in right))
    if d.chance(0.3):
        right, other = left, activation(d, x)
    labels = sorted(set(left + right) - {"a"})
    result = "a" + "".join(d.sample(labels, d.randint(0, min(3, len(labels)))))
    equation = f"{left},{right}->{result}"
    return d.Einsum(x, other, equation=equation.replace("a", d.choice(["a", "..."])))


@move
def reduce(d, x=None):
    kind = d.choice(["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"])
    x, kind = (x, "Sum") if x else (d.tensor(), kind)
    return d.node(f"Reduce{kind}", x, d.axes(x), keepdims=d.randint(0, 1))


@move
def across_items(d):
    x = d.tensor()
    whole = d.ReduceMax(x) if d.chance() else d.ReduceMean(x, [0])
    return d.node(d.choice(["Sub", "Max"]), x, d.Sub(whole, d.choice([0.0, 1.0, 8.0])))


@move
def along_the_batch(d):
    """Each is harmless at one row, or at two."""
    if not (rank := len(d.shape(x := d.tensor()))):
        raise Misfit
    rows = d.Cast(d.Shape(x, end=1), to=1)
    ways = [
        lambda: d.Slice(d.Pad(x, [2, *[0] * (2 * rank - 1)]), [0], [-2]),
        lambda: d.Slice(x, [-1], [-99], [0], [-1]),
        lambda: d.CumSum(x, 0),
        lambda: d.Div(x, rows),
    ]
    return d.choice(ways)()


@move
def softmax(d):
    return d.choice([d.Softmax, d.LogSoftmax])(x := d.tensor(), axis=d.axis(x))


def epilogue(d, y):
    for _ in range(d.randint(0, 4)):
        d.pool += [y] * d.chance(0.2)
        if len(d.shape(y)) > 2 and d.chance(0.2):
            scale, shift, mean, spread = d.normal(4, d.shape(y)[1])
            y = d.BatchNormalization(y, scale, shift, mean, 0.5 + spread**2)
        else:
            y = d.choice([arithmetic, arithmetic, activation])(d, y)
    return y


def window(d, x, **more):
    rank = len(d.shape(x)) - 2
    sizes = d.choices((1, 2, 3), k=rank)
    pads = [d.randrange(n) for n in sizes] * 2 if d.chance() else [*map(d.randrange, sizes * 2)]
    return {"kernel_shape": sizes, "strides": d.choices((1, 1, 2, 3), k=rank), "pads": pads} | more


def fitting_window(d, x):
    options = window(d, x)
    if any(n < size for n, size in zip(d.shape(x)[2:], options["kernel_shape"], strict=True)):
        raise Misfit
    return options


@move
@move
def convolution(d):
    channels = d.shape(x := d.tensor(3, 4))[1]
    group = d.choice([1, 1, channels, 2 - channels % 2])
    options, each = window(d, x, group=group), d.choice((1, 2, 8))
    sizes = options["kernel_shape"]
    if d.chance(0.2):
        options["dilations"] = d.choices((1, 2), k=len(sizes))
    elif d.chance(0.2):
        del options["pads"]
        options |= {"auto_pad": d.choice(["SAME_UPPER", "SAME_LOWER"]), "strides": [1] * len(sizes)}
    bias = [d.normal(group * each)] * d.chance()
    if d.chance(0.75):
        y = d.Conv(x, d.normal(group * each, channels // group, *sizes) / 2, *bias, **options)
    else:
        options["output_padding"] = [*map(d.randrange, options["strides"])]
        y = d.ConvTranspose(x, d.normal(channels, each, *sizes) / 2, *bias, **options)
    return epilogue(d, y)


@move
def pool(d):
    options = window(d, x := d.tensor(3, 4, 5), ceil_mode=d.randint(0, 1))
    if any(n < size for n, size in zip(d.shape(x)[2:], options["kernel_shape"], strict=True)):
        return d.choice([d.GlobalAveragePool, d.GlobalMaxPool])(x)
    if d.chance():
        return d.MaxPool(x, **options)
    return d.AveragePool(x, count_include_pad=d.randint(0, 1), **options)


@move
def resize(d):
    x, scales = d.tensor(4), [1.0, 1.0, *d.choices(SCALES, k=2)]
    if d.chance():  # So that there is something to shrink.
        x = d.Concat(*[activation(d, x) for _ in range(d.choice((3, 5, 10)))], axis=3)
    modes = "half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners"
    mode, origin = d.choice(["nearest", "linear", "cubic"]), d.choice(modes)
    rounding = d.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    sizes = [*d.shape(x)[:2], d.randint(1, 9), d.randint(1, 14)]
    wanted = ["", sizes] if not d.dynamic and d.chance(0.3) else [scales]
    return d.Resize(
        x, "", *wanted, mode=mode, coordinate_transformation_mode=origin, nearest_mode=rounding
    )


@move
@move
def minus_infinity(d):
    """Masked places go through something that must keep them, and come out as zeros."""
    x = d.tensor(3, 4)
    x = d.Where(d.Less(x, d.choice([-0.5, 0.3, 1.0])), -np.inf, x)
    keepers = [
        lambda: d.ReduceLogSumExp(x, d.axes(x)),
        lambda: d.node(f"Reduce{d.choice(['Sum', 'Mean', 'Min'])}", x, d.axes(x)),
        lambda: d.AveragePool(x, count_include_pad=d.randint(0, 1), **fitting_window(d, x)),
        lambda: d.MaxPool(x, **fitting_window(d, x)),
        lambda: d.node(d.choice(["Relu", "Softplus", "Sigmoid", "Tanh", "Erf", "Elu"]), x),
        lambda: d.CumSum(x, d.axis(x)),
        lambda: d.Trilu(x),
        lambda: pad(d, x),
    ]
    return d.Exp(d.Min(d.choice(keepers)(), 3.0))


@move
def far_from_one(d):
    scale = d.choice([1e-6, 1e-3, 1e4])
    y = d.node(d.choice(["Erf", "Relu", "Softsign", "Abs"]), d.Mul(d.tensor(), scale))
    return d.Div(y, scale)


@move
def blocks(d):
    if d.chance():
        return d.SpaceToDepth(d.tensor(4), blocksize=2)
    return d.DepthToSpace(d.tensor(4), blocksize=2, mode=d.choice(["DCR", "CRD"]))


@move
@move
def product(d):
    shape, columns = d.shape(x := d.tensor(2, 3, 4)), d.choice(SIZES)
    if len(shape) == 2 and d.chance():
        y = d.Gemm(x, d.normal(columns, shape[1]), d.normal(columns), transB=1, alpha=0.5, beta=2.0)
    elif len(shape) > 2 and d.chance(0.3):
        y = d.MatMul(d.normal(*d.choice([(), (columns,)]), shape[-2]), x)
    elif len(shape) > 2 and d.chance(0.4):
        turned = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        y = d.either_way("MatMul", x, d.Transpose(activation(d, x), perm=turned))
    else:
        y = d.MatMul(x, d.normal(shape[-1], *d.near([columns], [])))
    return epilogue(d, y)


@move
def norm(d):
    shape = d.shape(x := d.tensor(3, 4))
    if d.chance():
        return epilogue(d, d.InstanceNormalization(x, *d.normal(2, shape[1]), epsilon=0.1))
    axis = d.axis(x)
    return epilogue(d, d.LayerNormalization(x, *d.normal(2, *shape[axis:]), axis=axis, epsilon=0.1))


@move
def spelt_out_layer_norm(d):
    axes = d.near([-1], d.axes(x := d.tensor(2, 3, 4)))
    centred = d.Sub(x, d.near(d.ReduceMean, d.ReduceMax)(d.near(x, d.Neg(x)), axes))
    squares = d.Pow(d.near(centred, x), 2.0) if d.chance() else d.Mul(centred, centred)
    variance = d.near(d.ReduceMean, d.ReduceSum)(squares, d.near(axes, d.axes(x)))
    return epilogue(d, d.Div(d.near(centred, x), d.Sqrt(d.either_way("Add", variance, 0.1))))


@move
def spelt_out_gelu(d):
    x = d.tensor()
    inner = d.near(x, d.Abs(x))
    scaled = d.Div(inner, d.near(sqrt(2), 1.4)) if d.chance() else d.Mul(sqrt(0.5), inner)
    a, b, c = d.sample([x, d.near(0.5, 0.6), d.Add(d.Erf(scaled), d.near(1.0, -1.0))], 3)
    return epilogue(d, d.either_way("Mul", d.Mul(a, b), c))


def key_mask(d, scores, length):
    kept = np.arange(length) < d.rng.integers(1, length + 1, (d.batch, 1))
    mask = d.Unsqueeze(d.named(kept.astype(np.int64), d.inputs), d.near([1, 2], [1, 3]))
    lowest = d.near(d.choice([-1e4, -3e38]), -2.0)
    if d.chance():
        return d.Where(d.Equal(mask, 0), lowest, scores)
    return d.either_way("Add", scores, d.Mul(d.Sub(1.0, d.Cast(mask, to=1)), max(lowest, -1e4)))


@move
def attention(d):
    count, length, width = d.shape(x := d.tensor(3))
    heads, head = d.choice((1, 2)), d.near(8, 4)

    def projected(order):
        y = d.MatMul(d.near(x, d.Neg(x)), d.normal(width, heads * head) / width)
        y = d.near(d.Add, d.Max)(y, d.normal(heads * head))
        if d.near(False, True):
            y = d.Transpose(d.reshaped(y, count, length, head, heads), perm=[0, 1, 3, 2])
        y = d.Transpose(d.reshaped(y, count, length, heads, head), perm=order)
        return d.Mul(y, 0.6) if d.chance(0.3) else y

    scores = d.MatMul(projected([0, 2, 1, 3]), projected([0, 2, 3, 1]))
    scores = d.near(d.Div(scores, 3.0), scores, d.Tanh(scores), d.Mul(scores, d.weight_for(scores)))
    if count == d.batch and d.chance(0.6):
        scores = key_mask(d, scores, length)
    causal = np.triu(np.full((length, length), d.choice([-1e4, -np.inf])), 1)
    scores = d.near(
        scores,
        d.Add(scores, causal),
        d.Where(causal == 0, scores, causal),
        d.Transpose(scores, perm=[0, 1, 3, 2]),
    )
    mixed = d.MatMul(d.Softmax(scores, axis=d.near(-1, 2)), projected([0, 2, 1, 3]))
    return d.reshaped(
        d.Transpose(mixed, perm=d.near([0, 2, 1, 3], [0, 2, 3, 1])), count, length, -1
    )


@move
def lstm(d):
    x, hidden = d.Transpose(d.tensor(3), perm=[1, 0, 2]), d.choice((1, 3, 32))
    direction = d.choice(["forward", "reverse", "bidirectional"])
    ways, (_, count, width) = 1 + (direction == "bidirectional"), d.shape(x)
    weights = [d.normal(ways, 4 * hidden, n) / n for n in (width, hidden)]
    starts = ["", *d.normal(2, ways, count, hidden)] * (not d.dynamic and d.chance())
    bias, options = d.normal(ways, 8 * hidden), {"hidden_size": hidden, "direction": direction}
    y = d.LSTM(x, *weights, bias, *starts, outputs=3, **options)
    return d.Transpose(y, perm=[2, 0, 1, 3] if len(d.shape(y)) == 4 else [1, 0, 2])
