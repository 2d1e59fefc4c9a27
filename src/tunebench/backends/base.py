"""The protocol between backends and whoever runs or times their candidates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from tunebench.devices.base import Buffer, Device, Launch
from tunebench.devices.compiler import Kernel
from tunebench.devices.tiers import Target
from tunebench.ir.ops import Weights
from tunebench.ir.precision import Array
from tunebench.ir.problem import Problem

Maker = Callable[[], Array | Buffer]


@dataclass
class Storage:
    """The memory that steps need beside their activations.

    Steps run one after another, so they all share the same scratch slots.
    """

    device: Device
    constants: dict[Hashable, Buffer] = field(default_factory=dict)
    slots: dict[int, Buffer] = field(default_factory=dict)
    arrays: dict[str, Weights] = field(default_factory=dict)
    """By boundary, the weights that the cpu backend has read, and computes on in place."""

    def scratch(self, slot: int, nbytes: int) -> Buffer:
        if slot not in self.slots or self.slots[slot].nbytes < nbytes:
            self.slots[slot] = self.device.allocate(nbytes)
        return self.slots[slot].part(0, nbytes)


@dataclass
class MemoryUse:
    """What one step has taken from its storage: constants, and bytes of scratch."""

    constants: dict[Hashable, Buffer] = field(default_factory=dict)
    scratch: list[int] = field(default_factory=list)

    @staticmethod
    def total(steps: Iterable["MemoryUse"]) -> int:
        """What an empty storage holds once these steps are bound."""
        constants, largest, scratch = dict[Hashable, Buffer](), dict[int, int](), 0
        for step in steps:
            constants |= step.constants
            for slot, nbytes in enumerate(step.scratch):
                if nbytes > largest.get(slot, 0):  # Earlier steps keep the slot's old memory.
                    largest[slot], scratch = nbytes, scratch + nbytes
        return sum(each.nbytes for each in constants.values()) + scratch


@dataclass(frozen=True)
class Site:
    """Where a candidate is to run: one boundary's buffers and weights."""

    name: str
    problem: Problem
    inputs: tuple[Buffer, ...]
    output: Buffer
    weights: Weights
    storage: Storage
    variants: Mapping[str, str] = field(default_factory=dict)
    """As the boundary's."""
    memory: MemoryUse = field(default_factory=MemoryUse)
    plain_weight: Buffer | None = None
    """Where a linear's weight will lie, in whole tiles, if its product need not upload it."""

    def __post_init__(self) -> None:
        layouts = (*self.problem.inputs, self.problem.output)
        for buffer, layout in zip((*self.inputs, self.output), layouts, strict=True):
            buffer.expect(layout.nbytes, f"Boundary {self.name}'s tensor {list(layout.shape)}")

    @property
    def device(self) -> Device:
        return self.storage.device

    @property
    def x(self) -> Buffer:
        return self.inputs[0]

    @property
    def second_input(self) -> Buffer | None:
        """The residual or the mask, where there is one."""
        return self.inputs[1] if self.inputs[1:] else None

    def constant(self, label: Hashable, make: Maker) -> Buffer:
        """Weights in the form that `label` names, uploaded once for all who ask."""
        return self._uploaded((label, *self.variants.values()), make)

    def matrix(self, label: Hashable, make: Maker) -> Buffer:
        """As `constant`, for a form that is a linear's weight as it is, in the input's type."""
        return self.plain_weight or self.constant(label, make)

    def _uploaded(self, label: Hashable, make: Maker) -> Buffer:
        return self._held((self.name, self.problem.math, label), make)

    def _held(self, key: Hashable, make: Maker) -> Buffer:
        if key not in self.storage.constants:
            made = make()
            self.storage.constants[key] = (
                made if isinstance(made, Buffer) else self.device.upload(made)
            )
        self.memory.constants[key] = self.storage.constants[key]
        return self.storage.constants[key]

    def weight(self, name: str) -> Buffer:
        """A weight as it is, in float32."""
        return self._uploaded((name, self.variants.get(name)), lambda: self.weights[name])

    def scratch(self, nbytes: int) -> Buffer:
        """Memory that is this step's while it runs, and holds anything before."""
        self.memory.scratch.append(nbytes)
        return self.storage.scratch(len(self.memory.scratch) - 1, nbytes)

    def zeros(self, nbytes: int) -> Buffer:
        """As `scratch`, but each step finds it zero, and must leave it so."""
        return self._held(("zeros", nbytes), lambda: np.zeros(nbytes, np.uint8))

    def part(
        self,
        label: str,
        problem: Problem,
        inputs: Sequence[Buffer],
        output: Buffer,
        weights: Weights | None = None,
    ) -> "Site":
        """The site of one part of a candidate that is built from others."""
        return replace(
            self,
            name=f"{self.name}/{label}",
            problem=problem,
            inputs=tuple(inputs),
            output=output,
            weights=self.weights if weights is None else weights,
        )


@dataclass(frozen=True)
class Candidate:
    """One implementation of a problem, named by its technique and parameters."""

    name: str
    bind: Callable[[Site], Launch]
    """Does all the set-up. It may still decline, with `UnimplementedError`."""
    kernels: tuple[Kernel, ...] = ()
    """What it needs compiled, so that this can be done ahead and in parallel."""
    effort: int = 1
    """What it counts for in a search's width. One that is slow to build counts for several."""


class Backend(ABC):
    name: ClassVar[str]

    def __init__(self, device: Device) -> None:
        self.device = device

    @abstractmethod
    def candidates(self, problem: Problem) -> Iterable[Candidate]:
        """Every candidate, the best guess first. A plan's default is the first that binds."""

    def named(self, problem: Problem, name: str) -> Iterable[Candidate]:
        """The candidate of this name, where it can be made without listing the others.

        That is quicker, and finds those that are among too many combinations to list.
        """
        return ()

    def refitted(self, problem: Problem, name: str) -> str:
        """The name of what to run in place of a candidate that was picked at another size."""
        return name

    @classmethod
    @abstractmethod
    def versions(cls) -> dict[str, str]:
        """The libraries that it runs on. Raises `LibraryMissingError` if one is absent."""

    @classmethod
    @abstractmethod
    def sources(cls, problem: Problem, target: Target | None) -> Iterable[Path]:
        """The files that decide how it runs a problem. An edit to one calls for new timings."""

    @classmethod
    def kernels(cls, problem: Problem, target: Target, width: int) -> Iterable[Kernel]:
        """What its first `width` candidates need compiled."""
        return ()
