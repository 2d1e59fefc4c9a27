"""Peers that take and give NumPy arrays, as callers of the model do."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from tunebench.devices.base import DeviceKind, Launch
from tunebench.errors import ExecutionError
from tunebench.graph.precision import Array
from tunebench.peers.base import Commission, Peer, Runner
from tunebench.settings import Settings

Function = Callable[..., Array | Sequence[Array]]


def read_inputs(commission: Commission) -> list[Array]:
    """Copies on the host, in the shapes that callers pass."""
    batch, math, device = commission.batch, commission.math, commission.device
    return [
        device.read(buffer, port.tensor.layout(batch, math)).reshape(-1, *port.shape)
        for port, buffer in zip(commission.graph.inputs, commission.inputs, strict=True)
    ]


def write_outputs(commission: Commission, results: Sequence[Array]) -> None:
    """Each result has the batch first. An item's outputs lie one after another."""
    wanted = commission.graph.output.tensor.layout(commission.batch, commission.math)
    if sum(each.size for each in results) != wanted.size:
        shapes = " and ".join(str(list(each.shape)) for each in results)
        raise ExecutionError(f"it gave {shapes or 'nothing'}, and not {wanted.size} numbers")
    items = np.concatenate([each.reshape(commission.batch, -1) for each in results], axis=1)
    commission.device.write(commission.output, np.ascontiguousarray(items, np.float32))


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
        function, inputs = self.build(commission, variant), read_inputs(commission)
        latest: list[Array] = []

        def launch() -> None:
            result = function(*inputs)
            latest[:] = result if isinstance(result, tuple | list) else [np.asarray(result)]

        def collect(run: Launch) -> None:
            for stale in latest:  # The engine may hand out the same memory again.
                own = not any(np.may_share_memory(stale, x) for x in inputs)
                if own and stale.dtype.kind == "f" and stale.flags.writeable:
                    stale.fill(np.nan)
            run()
            write_outputs(commission, latest)

        return Runner(launch, collect, False, self.name, "cpu", None)
