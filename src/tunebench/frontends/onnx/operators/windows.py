"""How a convolution's or a pool's window slides, from ONNX's attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.lib.stride_tricks import sliding_window_view

from tunebench.ir.indexing import padded
from tunebench.ir.values import Value, rearranged, sliced

Integers = Sequence[int]


@dataclass(frozen=True)
class Slide:
    """Along one axis."""

    length: int
    window: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return self.dilation * (self.window - 1) + 1

    def steps(self, ceil_mode: bool = False) -> int:
        room = self.length + self.before + self.after - self.reach
        if not ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        return count - ((count - 1) * self.stride >= self.length + self.before)


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Padding before and after. The odd one goes after only under SAME_UPPER."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def slides(
    x: Value,
    filters: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> list[Slide]:
    """Its keywords are the attributes that an operator takes as `**window`."""
    lengths, windows = x.shape[2:], filters.shape[2:] if filters else kernel_shape
    rank, found = len(lengths), []
    for axis, length in enumerate(lengths):
        stride, dilation = strides[axis] if strides else 1, dilations[axis] if dilations else 1
        margins = (pads[axis], pads[axis + rank]) if pads else (0, 0)
        if auto_pad.startswith("SAME"):
            covered = (-(-length // stride) - 1) * stride + dilation * (windows[axis] - 1) + 1
            margins = halves(max(0, covered - length), auto_pad)
        found.append(Slide(length, windows[axis], stride, dilation, *margins))
    return found


def windows(x: Value, along: Mapping[int, Slide]) -> Value:
    """Those axes come to count the window's positions, and new last ones run through it."""
    margins = [(along[n].before, along[n].after) if n in along else (0, 0) for n in range(x.rank)]
    reaches: Any = [slide.reach for slide in along.values()]
    y = rearranged(padded(x, margins), lambda a: sliding_window_view(a, reaches, tuple(along)))
    steps = {axis: slice(None, None, slide.stride) for axis, slide in along.items()}
    taps = {n: slice(None, None, a.dilation) for n, a in enumerate(along.values(), x.rank)}
    return sliced(y, steps | taps)
