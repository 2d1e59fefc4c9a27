"""Traces a call with `torch.export`, keeping as many of its sizes dynamic as the module allows."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tunebench.files import digest
from tunebench.frontends.pytorch.calls import ModuleCall
from tunebench.frontends.pytorch.record import BATCH, FORMAT_VERSION, broken_condition
from tunebench.frontends.pytorch.workarounds import Substituting, recurrence_as_loops

Axes = tuple[tuple[int, ...], ...]
"""For each input."""
BATCHES_TRIED = range(2, 1025)
LONGEST_FORMULA = 150
"""In characters. Those of SegFormer, which is still quick to trace, reach 73."""
_SIZE = re.compile(r"L\['tensors'\]\[(\d+)\]\.size\(\)\[(\d+)\]")


def resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or repeated along each axis, so that ids and masks stay what they are."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return x


class SizesTooInvolved(Exception):
    """Its trace would take hours, since each layer builds on the formulas of those before it."""


@contextmanager
def _short_formulas(module: nn.Module) -> Iterator[None]:
    """Ends a trace whose sizes are padded or rounded again and again, as Swin's are."""

    def check(layer: nn.Module, _: Any, output: Any) -> None:
        for y in output if isinstance(output, tuple) else [output]:
            if isinstance(y, Tensor) and any(len(str(n)) > LONGEST_FORMULA for n in y.shape):
                raise SizesTooInvolved(
                    f"the sizes after {type(layer).__name__} have no short formula"
                )

    with ExitStack() as hooks:
        for layer in module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                hooks.enter_context(layer.register_forward_hook(check))
        yield


@dataclass(frozen=True)
class Trace:
    """A program of `torch.export`, and the sizes at which it is the module."""

    call: ModuleCall
    program: Any
    widened: bool
    """Whether images and their masks were traced at twice their width."""

    @classmethod
    def of(cls, call: ModuleCall, axes: Axes, widened: bool = False) -> "Trace":
        images = {x.shape[2:] for x in call.inputs.values() if widened and _is_image(x)}

        def traced(x: Tensor, dynamic: Sequence[int]) -> Tensor:
            # The exporter takes a size of 1 as fixed.
            shape = [max(n, 2) if axis in dynamic else n for axis, n in enumerate(x.shape)]
            if x.shape[-2:] in images:
                shape[-1] *= 2
            return resized(x, shape).clone()

        inputs = list(map(traced, call.inputs.values(), axes))
        shapes = tuple(dict.fromkeys(free, torch.export.Dim.AUTO) for free in axes)
        with call.inference(), recurrence_as_loops(), Substituting(), _short_formulas(call):
            program = torch.export.export(
                call, tuple(inputs), dynamic_shapes=(shapes,), strict=False
            )
        return cls(call, program, widened)

    @cached_property
    def dimensions(self) -> list[list[int | str]]:
        """Of each input. A dynamic one has a name, which those that must be equal share."""
        places = [node for node in self.program.graph.nodes if node.op == "placeholder"]
        traced = [node.meta["val"] for node in places[-len(self.call.inputs) :]]
        names: dict[str, str] = {}

        def named(name: str, x: Tensor, axis: int) -> int | str:
            size = str(x.shape[axis])
            if not size.isdecimal() and size not in names:
                own = re.sub(r"\W|^(?=\d)", "_", f"{name}_{axis}", flags=re.ASCII)
                role = _role(x, axis, is_first=x is traced[0])
                names[size] = role if role and role not in names.values() else own
            return names.get(size) or int(size)

        pairs = zip(self.call.inputs, traced, strict=True)
        return [[named(name, x, axis) for axis in range(x.ndim)] for name, x in pairs]

    @property
    def dynamic_axes(self) -> Axes:
        return tuple(
            tuple(axis for axis, size in enumerate(sizes) if isinstance(size, str))
            for sizes in self.dimensions
        )

    @cached_property
    def usual_sizes(self) -> dict[str, int]:
        pairs = zip(self.dimensions, self.call.inputs.values(), strict=True)
        every = (pair for sizes, x in pairs for pair in zip(sizes, x.shape, strict=True))
        return {name: size for name, size in every if isinstance(name, str)}

    @cached_property
    def conditions(self) -> tuple[str, ...]:
        """ONNX has no place for them, so without these a file would be wrong at other sizes."""

        def dimension(size: re.Match[str]) -> str:
            return str(self.dimensions[int(size[1])][int(size[2])])

        guards = (_SIZE.sub(dimension, guard) for guard in self.program._guards_code)
        # What is left of an input is its strides, which the graph does not see.
        on_sizes = (ast.unparse(ast.parse(each)) for each in guards if "L[" not in each)
        always_true = re.compile(r"(\w+) == \1")
        found = dict.fromkeys(x for x in on_sizes if not always_true.fullmatch(x))
        if not self.widened:
            return tuple(found)
        # The comparison with the module shows whether it is right at the example's size too.
        usual = self.usual_sizes
        exception = f"height == {usual['height']} and width == {usual['width']}"
        return tuple(f"{x} or {exception}" if broken_condition([x], usual) else x for x in found)

    @property
    def misfit(self) -> str | None:
        """Why it does not take its own example, as may be if it was traced at other sizes."""
        for x, example in zip(
            self.inputs_at(self.usual_sizes), self.call.inputs.values(), strict=True
        ):
            if x.shape != example.shape:
                return f"it takes {list(x.shape)} where its example has {list(example.shape)}"
        broken = broken_condition(self.conditions, self.usual_sizes)
        return broken and f"its example does not meet {broken}"

    @property
    def keeps_its_image_size(self) -> bool:
        """As a ViT's does that interpolates its positions at any size but its own."""
        if not any(map(_is_image, self.call.inputs.values())):
            return False
        sizes = self.usual_sizes
        wider = sizes | {"width": 2 * sizes.get("width", 0)}
        return "width" not in sizes or bool(broken_condition(self.conditions, wider))

    @property
    def any_batch(self) -> bool:
        on_batch = [each for each in self.conditions if re.search(rf"\b{BATCH}\b", each)]
        sizes = (self.usual_sizes | {BATCH: batch} for batch in BATCHES_TRIED)
        return not any(broken_condition(on_batch, each) for each in sizes)

    @cached_property
    def structure(self) -> str:
        """A hash of the program, but not of its weights' values."""
        parts = self.program.graph_module.modules()
        code = [each.code for each in parts if isinstance(each, torch.fx.GraphModule)]
        shapes = [(name, tuple(x.shape), x.dtype) for name, x in self._weights.items()]
        inputs = [(name, x.dtype) for name, x in self.call.inputs.items()]
        return digest([f"{code} {shapes} {inputs} {self.dimensions}".encode()])

    @cached_property
    def identity(self) -> str:
        def parts() -> Iterator[bytes | memoryview]:
            yield f"{FORMAT_VERSION} {torch.__version__} {self.structure}".encode()
            yield str(self.conditions).encode()
            for x in self._weights.values():
                yield x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data

        return digest(parts())

    @property
    def _weights(self) -> dict[str, Tensor]:
        stored = self.program.state_dict | self.program.constants
        return {name: x for name, x in stored.items() if isinstance(x, Tensor)}

    def inputs_at(self, sizes: Mapping[str, int]) -> list[Tensor]:
        return [
            resized(x, [sizes[n] if isinstance(n, str) else n for n in dimensions])
            for x, dimensions in zip(self.call.inputs.values(), self.dimensions, strict=True)
        ]

    def other_sizes(self, sizes: Mapping[str, int], larger: bool) -> dict[str, int]:
        """Unlike `sizes` in every dimension that can change by itself, by a quarter if it may."""
        others = dict(sizes)
        for name in sizes:
            size = max(sizes[name], 2)
            if larger or size == 2:
                choices, aim = range(size + 1, 2 * size + 2), size + size // 4 + 1
            else:
                choices, aim = range(2, size), size - size // 4 - 1
            near = (n for _, n in sorted((abs(n - aim), n) for n in choices))
            allowed = (n for n in near if not broken_condition(self.conditions, others | {name: n}))
            others[name] = next(allowed, others[name])
        return others


def _is_image(x: Tensor) -> bool:
    return x.ndim == 4 and str(x.shape[1]) in ("1", "3")


def _role(x: Tensor, axis: int, is_first: bool) -> str | None:
    if axis == 0:
        return BATCH if is_first else None
    if _is_image(x) and axis > 1:
        return "height" if axis == 2 else "width"
    return "sequence_length" if x.ndim == 2 and not x.is_floating_point() else None


def axes_to_try(inputs: Sequence[Tensor]) -> list[Axes]:
    """From all that could vary down to none. A size of 1 can only be that of a batch."""

    def leading(count: int, ones: bool) -> Axes:
        return tuple(
            tuple(a for a, n in enumerate(x.shape[:count]) if n > 1 or (n and ones and not a))
            for x in inputs
        )

    most = max(x.ndim for x in inputs)
    ladder = [(most, True), (2, True), (1, True), (most, False), (0, False)]
    return list(dict.fromkeys(leading(*rung) for rung in ladder))
