"""Peers that take and give NumPy arrays, as callers of the model do."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from tunebench.config.settings import Settings
from tunebench.devices.base import DeviceKind, Launch
from tunebench.engines.base import Commission, Peer, Runner
from tunebench.errors import ExecutionError
from tunebench.ir.precision import Array
from tunebench.ir.results import PIECES, encoded

Function = Callable[..., Array | Sequence[Array]]


def read_calls(commission: Commission) -> list[list[Array]]:
    """The inputs of each call that a batch takes: copies, in the shapes that callers pass."""
    batch, math, device = commission.batch, commission.math, commission.device
    calls = 1 if commission.graph.batched else batch
    inputs = [
        device.read(buffer, port.tensor.layout(batch, math)).reshape(
            calls, batch // calls * port.rows, *port.shape
        )
        for port, buffer in zip(commission.graph.inputs, commission.inputs, strict=True)
    ]
    return [[x[call] for x in inputs] for call in range(calls)]


def write_results(commission: Commission, calls: Sequence[Sequence[Array]]) -> None:
    """Takes the outputs of each call. An item's outputs come to lie one after another."""
    items = commission.batch // len(calls)
    graph = commission.graph
    wanted = graph.output.tensor.layout(items, commission.math).size
    wanted -= items * (spare := int(bool(graph.index_checks)))
    wanted -= sum(items * y.size // PIECES * (PIECES - 1) for y in graph.results if y.in_pieces)
    if sum(y.size for y in calls[0]) != wanted:
        shapes = " and ".join(str(list(y.shape)) for y in calls[0])
        raise ExecutionError(f"it gave {shapes or 'nothing'}, and not {wanted} numbers")
    joined = np.concatenate([encoded(graph.results, outputs, items) for outputs in calls])
    commission.device.write(commission.output, np.pad(joined, ((0, 0), (0, spare))))


class ArrayPeer(Peer):
    """An engine on the CPU, as a function from the model's inputs to its outputs."""

    variant_names: ClassVar[tuple[str, ...]] = ("default",)

    @abstractmethod
    def build(self, commission: Commission, variant: str) -> Function:
        """Does all the set-up. Only calls of the function are timed."""

    @classmethod
    def devices(cls, settings: Settings) -> tuple[DeviceKind, ...]:
        return ("cpu",)

    def variants(self, commission: Commission) -> dict[str, Callable[[], Runner]]:
        return {name: partial(self._runner, commission, name) for name in self.variant_names}

    def _runner(self, commission: Commission, variant: str) -> Runner:
        function, calls = self.build(commission, variant), read_calls(commission)
        latest: list[Any] = []

        def launch() -> None:
            latest[:] = [function(*inputs) for inputs in calls]

        def collect(run: Launch) -> None:
            # The engine may hand out the same memory again.
            for inputs, result in zip(calls, latest, strict=False):
                for y in _as_arrays(result):
                    own = not any(np.may_share_memory(y, x) for x in inputs)
                    if own and y.dtype.kind == "f" and y.flags.writeable:
                        y.fill(np.nan)
            run()
            write_results(commission, list(map(_as_arrays, latest)))

        return Runner(launch, collect, False, self.name, "cpu", None)


def _as_arrays(result: Array | Sequence[Array]) -> list[Array]:
    return [np.asarray(y) for y in (result if isinstance(result, tuple | list) else [result])]
