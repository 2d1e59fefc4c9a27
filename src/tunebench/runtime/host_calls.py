"""Runs calls on host arrays: through a GPU, on the CPU, or on the CPU where the GPU fails."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from tunebench.backends.base import Storage
from tunebench.devices.cpu import Cpu
from tunebench.errors import CallError
from tunebench.ir.precision import Array
from tunebench.runtime.batching import ByteBudget
from tunebench.runtime.binding import BoundCall
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan, Sizes
from tunebench.runtime.transfers import Batch, Phases, TransferPipeline, run_on_cpu


class HostCalls:
    def __init__(self, sizes: Sizes, cpu_fallback: bool) -> None:
        self._sizes, self._cpu_fallback = sizes, cpu_fallback
        self._transfers = TransferPipeline(sizes.device, sizes.executables.lock)

    @cached_property
    def _on_cpu(self) -> Sizes:
        cpu, sizes = Cpu(), self._sizes
        plan = LoadedPlan(sizes.network, OpenBackends(cpu, ["cpu"]), "fp32", sizes.workload)
        return Sizes([plan], Storage(cpu), ByteBudget(sizes.budget.nbytes, "fp32"))

    def run(
        self, call: BoundCall, inputs: Sequence[Array], result: Array, phases: Phases
    ) -> tuple[int, list[str]]:
        """Gives the number of batches, and why any fell back to the CPU."""
        graph, packer, failures = call.graph, call.packer, []
        result = result.reshape(call.count, call.item_bytes[-1] // result.itemsize)
        if packer and graph.boundaries:
            mask = inputs[packer.mask]
            packer = packer if np.count_nonzero(mask) < mask.size else None
        if not packer:
            given = zip(graph.inputs, inputs, strict=True)
            inputs = [x.reshape(call.count, port.rows, *port.shape) for port, x in given]

        def batches(sizes: Sizes, spans: Sequence[slice]) -> Iterator[Batch]:
            for items in spans:
                if packer:
                    yield from packer.batches(sizes, inputs, result, items)
                else:
                    size = items.stop - items.start
                    found = partial(sizes.executable, graph, call.workload, size)
                    yield Batch(items, found, [x[items] for x in inputs], result[items])

        def rescue(batch: Batch, error: CallError) -> None:
            if not self._cpu_fallback:
                raise error
            failures.append(str(error))  # The error itself would hold on to device memory.
            # The CPU gains nothing from a batch.
            singly = [slice(at, at + 1) for at in range(batch.items.start, batch.items.stop)]
            for item in batches(self._on_cpu, singly):
                run_on_cpu(item, self._on_cpu.device, phases)

        planned, count = batches(self._sizes, [slice(0, call.count)] if packer else call.batches), 0
        if self._sizes.device.kind == "cuda":
            return self._transfers.run(planned, phases, rescue), failures
        for batch in planned:
            run_on_cpu(batch, self._sizes.device, phases)
            count += 1
        return count, failures
