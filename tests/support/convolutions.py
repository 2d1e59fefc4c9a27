"""Grouped, depthwise, dilated and strided convolutions: chosen ones, and random ones."""

from support.boundaries import grouped
from tunebench.ir import ops


def convolution(x, window, stride=1, dilation=1, groups=1, channels=None, **options):
    """Padded by half its window. With a height of 1, the input is a signal."""
    padding = options.get("padding", window // 2 * dilation)
    sizes = (window, 1), (stride, 1), (padding, 0), (dilation, 1)
    *geometry, gaps = ((other if x[0] == 1 else size, size) for size, other in sizes)
    activation = options.get("activation", "relu")
    op = ops.Conv(channels or x[-1], *geometry, activation, dilation=gaps, groups=groups)
    return grouped(op, x, options.get("residual", False))


CHOSEN = {
    "depthwise with residual": lambda: convolution((9, 13, 40), 5, groups=40, residual=True),
    "depthwise of a wide window": lambda: convolution((12, 15, 16), 13, groups=16),
    "depthwise and dilated": lambda: convolution((11, 14, 24), 3, 2, 3, 24, activation="silu"),
    "depthwise along a signal": lambda: convolution((1, 77, 24), 31, groups=24),
    "depthwise of odd channels": lambda: convolution((7, 6, 5), 3, groups=5),
    "depthwise with a multiplier": lambda: convolution((7, 9, 16), 3, groups=16, channels=32),
    "groups of four": lambda: convolution((9, 11, 48), 3, 2, groups=12, residual=True),
    "groups along a signal": lambda: convolution((1, 45, 96), 32, groups=2, activation="gelu"),
    "stem": lambda: convolution((18, 20, 4), 3, 2, channels=16),
    "stem of one channel": lambda: convolution((9, 16, 1), 3, channels=8),
    "few outputs": lambda: convolution((7, 16, 24), 5, channels=3),
    "pointwise of odd channels": lambda: convolution((6, 7, 26), 1, channels=58, residual=True),
    "patch embedding": lambda: convolution((28, 42, 4), 14, 14, channels=40, padding=0),
}


def _random(draw, channels, columns, groups, widest):
    window, stride = (draw(1, widest), draw(1, widest)), (draw(1, 2), draw(1, 3))
    dilation = draw(1, 1 + 2 * draw(0, 1)), draw(1, 1 + 2 * draw(0, 1))
    if not draw(0, 4):
        window, dilation = (1, draw(2, 31)), (1, dilation[1])
    spans = [(n - 1) * gap + 1 for n, gap in zip(window, dilation, strict=True)]
    padding = tuple(draw(0, span - 1) for span in spans)
    height, width = (
        max(1, span - 2 * pad) + draw(0, 20) for span, pad in zip(spans, padding, strict=True)
    )
    x = 1 if window[0] == 1 and draw(0, 2) else height, width, channels
    activation = ("none", "relu", "gelu")[draw(0, 2)]
    op = ops.Conv(columns, window, stride, padding, activation, dilation=dilation, groups=groups)
    return grouped(op, x, residual=draw(0, 1), last=not draw(0, 5))


def depthwise_shape(draw, math):
    channels = draw(1, 11) * (8 if draw(0, 3) else 3)
    return _random(draw, channels, channels, channels, 8)


def grouped_shape(draw, math):
    groups, depth, columns = 2 ** draw(0, 3), draw(1, 7) * 2 ** draw(1, 3), draw(1, 7) * 8
    return _random(draw, groups * depth, groups * (columns >> draw(0, 1)), groups, 4)


def odd_shape(draw, math):
    window, stride = (draw(1, 4), draw(1, 5)), (draw(1, 2), draw(1, 2))
    padding = draw(0, window[0] // 2), (window[1] - 1) // 2
    x = draw(4, 9), 8 * stride[1] * draw(1, 3), draw(1, 16) * draw(1, 4)
    op = ops.Conv(draw(1, 15) * draw(1, 2), window, stride, padding, "relu")
    return grouped(op, x, residual=draw(0, 1), last=not draw(0, 3))


def stem_shape(draw, math):
    stride = tuple(draw(1, 14 if draw(0, 1) else 2) for _ in range(2))
    window = stride if draw(0, 1) else (draw(1, 7), draw(2, 9))
    padding = (0, 0) if window == stride else (draw(0, window[0] // 2), (window[1] - 1) // 2)
    x = stride[0] * draw(7, 9), 8 * stride[1] * draw(2, 3), draw(1, 4)
    return grouped(ops.Conv(8 * draw(1, 6), window, stride, padding, "relu"), x)
