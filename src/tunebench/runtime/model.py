"""A loaded model: call it with arrays."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from tunebench.backends.base import Storage
from tunebench.devices import interop
from tunebench.devices.base import Device
from tunebench.devices.cpu import Cpu
from tunebench.errors import (
    CallError,
    ConfigError,
    InputError,
    InvalidGeometryError,
    OutOfMemoryError,
)
from tunebench.frontends.network import Network, Workload
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Math
from tunebench.plan.file import Step
from tunebench.runtime.arguments import as_items, gather, name_outputs
from tunebench.runtime.batching import ByteBudget, split_batch, split_evenly
from tunebench.runtime.call_lock import CallLock
from tunebench.runtime.executable import Executable, ExecutableCache
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.telemetry import PHASES, Listener, Mode, Telemetry
from tunebench.runtime.transfers import Batch, Phases, TransferPipeline, run_on_cpu

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

LARGEST_UNTUNED_BATCH = {"cuda": 32, "cpu": 8}


@dataclass(frozen=True)
class Tuned:
    """A plan's steps for one batch size."""

    steps: Sequence[Step]
    median_ms: float


@dataclass(frozen=True)
class LoadedPlan:
    """What runs, as `load` has decided it."""

    network: Network
    backends: OpenBackends
    math: Math
    """Of the activations and of default steps. A tuned step has its own."""
    workload: Workload = field(default_factory=Workload)
    tuned: Mapping[int, Tuned] = field(default_factory=dict)
    strict: bool = False


@dataclass(frozen=True)
class CallOptions:
    """How calls are run."""

    label: str = "model"
    batch_bytes: int | None = None
    fill_ratio: float = 0.5
    cpu_fallback: bool = False
    listener: Listener | None = None


@dataclass
class _Call:
    graph: Graph
    phases: Phases
    batches: Sequence[Batch]
    failures: list[str] = field(default_factory=list)
    """Not the errors themselves, whose tracebacks would hold on to device memory."""


class Model:
    """What `tunebench.load` returns. Calls from several threads take turns."""

    def __init__(
        self,
        loaded: LoadedPlan,
        options: CallOptions = CallOptions(),
        storage: Storage | None = None,
    ) -> None:
        self._loaded, self._options = loaded, options
        self._device: Device = loaded.backends.device
        self._lock = CallLock(survives_fork=self._device.kind == "cpu")
        storage = storage or Storage(self._device)
        self._workload = loaded.network.complete(loaded.workload)
        self._graph = loaded.network.graph(self._workload)
        self._graph.require_own(loaded.network.checkpoint.origin)
        self.last_call: Telemetry | None = None
        self._graph.check_weights([loaded.math])
        with self._device.in_use():
            nbytes = options.batch_bytes or int(options.fill_ratio * self._device.free_bytes())
            self._budget = ByteBudget(nbytes, loaded.math)
            self._executables = ExecutableCache(
                loaded.backends, storage, self._budget, loaded.strict
            )
            most = self._budget.most_items(self._graph)
            self._tuned = {size: each for size, each in loaded.tuned.items() if size <= most}
            for size in self._tuned:
                with suppress(*[OutOfMemoryError] * options.cpu_fallback):  # A call tries again.
                    self._executable(self._graph, size)

    @property
    def math(self) -> str:
        """`mixed` where each boundary has a precision of its own."""
        steps = (step for each in self._loaded.tuned.values() for step in each.steps)
        return "mixed" if any(s.math != self._loaded.math for s in steps) else self._loaded.math

    @property
    def device(self) -> str:
        """`cuda` or `cpu`."""
        return self._device.kind

    @property
    def tuned_batches(self) -> tuple[int, ...]:
        """Those that are within the byte budget."""
        return tuple(sorted(self._tuned))

    def candidates(self, batch: int) -> dict[str, str]:
        """What runs each boundary at this batch size, as `backend:candidate`."""
        if batch < 1:
            raise InputError(f"A batch size is at least 1, not {batch}.")
        with self._lock, self._device.in_use():
            steps = self._executable(self._graph, batch).steps
        return {name: f"{step.backend}:{step.candidate}" for name, step in steps.items()}

    def __repr__(self) -> str:
        batches = list(self.tuned_batches)
        tuning = f"tuned for batches {batches}" if batches else "untuned"
        return (
            f"<tunebench.Model {self._loaded.network.architecture.name} on {self.device} in "
            f"{self.math}, {tuning}>"
        )

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            "A loaded model holds a device's memory, and cannot be pickled or copied. Send its "
            "source and plan instead, and call tunebench.load in each process, for example in a "
            "pool's initializer."
        )

    def __call__(
        self, *inputs: Any, out: Any = None, label: str | None = None, **named: Any
    ) -> Any:
        """NumPy in, NumPy out; device arrays give a CuPy array. The result is float32.

        A model with several outputs gives a dict of them.
        The result is the only allocation that grows with the items, and `out` spares that too.
        """
        with self._lock, self._device.in_use():
            start, phases = time.perf_counter(), Phases()
            with phases.timing("plan_ms"):
                arrays, xp = gather(self._graph.inputs, inputs, named)
                graph = self._graph_for(arrays)
                items = as_items(graph.inputs, arrays, xp)
                result = self._result(graph, len(items[0]), out, xp)
                rows = result.reshape(len(items[0]), *graph.output.tensor.shape)
                call = _Call(graph, phases, self._batches(graph, items, rows))
            if xp is not np:
                streams = interop.streams_of([*inputs, *named.values(), out])
                self._run_in_place(call, [*items, result], streams)
            elif self._device.kind == "cuda":
                self._run_through_gpu(call)
            else:
                for batch in call.batches:
                    with phases.timing("plan_ms"):
                        executable = batch.executable()
                    run_on_cpu(batch, executable, phases)
            record = self._record(
                start,
                phases,
                label,
                mode=self._mode(call),
                items=len(rows),
                batches=len(call.batches),
                bytes_in=sum(p.tensor.layout(len(rows), "fp32").nbytes for p in graph.inputs),
                bytes_out=result.nbytes,
                fallback=call.failures[0] if call.failures else None,
                gpu_ms=phases["gpu_ms"] if xp is np else None,
            )
        if self._options.listener:
            self._options.listener(record)
        return name_outputs(graph, result, xp) if out is None else out

    def _record(self, start: float, phases: Phases, label: str | None, **facts: Any) -> Telemetry:
        facts = {phase: phases[phase] for phase in PHASES} | facts
        self.last_call = Telemetry(
            label=self._options.label if label is None else str(label),
            calls=1,
            wall_ms=1e3 * (time.perf_counter() - start),
            **facts,
        )
        return self.last_call

    def _mode(self, call: _Call) -> Mode:
        if self._device.kind == "cpu" or 0 < len(call.failures) == len(call.batches):
            return "cpu"
        return "mixed" if call.failures else "gpu"

    def _graph_for(self, arrays: Sequence[Any]) -> Graph:
        graph = self._graph
        if all(
            x.shape[1:] == port.shape and (graph.batched or x.shape[:1] == (port.rows,))
            for x, port in zip(arrays, graph.inputs, strict=True)
        ):
            return graph  # Shapes cannot tell all workloads apart.
        network = self._loaded.network
        workload = network.workload_of([array.shape for array in arrays])
        try:
            graph = graph if workload == self._workload else network.graph(workload)
        except (ConfigError, InvalidGeometryError) as error:
            raise InputError(
                f"An input of shape {list(arrays[0].shape)} does not fit. {error}"
            ) from error
        graph.require_own(network.checkpoint.origin)
        return graph

    def _result(self, graph: Graph, count: int, out: Any, xp: Any) -> Any:
        shape = count * graph.output.rows, *graph.output.shape
        if out is None:
            return xp.empty(shape, np.float32)
        if graph.results[1:]:
            raise InputError("out takes one array, and this model has several outputs. Drop it.")
        result = interop.as_cupy(out) if interop.is_device_array(out) else out
        usable = (
            isinstance(result, xp.ndarray)
            and result.flags.c_contiguous
            and getattr(result.flags, "writeable", True)
        )
        if not usable or (result.shape, result.dtype) != (shape, np.float32):
            raise InputError(
                f"out must be a contiguous float32 array of shape {list(shape)}, where the "
                "inputs are."
            )
        return result

    def _batches(self, graph: Graph, items: Sequence[Any], result: Any) -> list[Batch]:
        if self._tuned and graph is self._graph:
            sizes = split_batch(len(result), {n: each.median_ms for n, each in self._tuned.items()})
        else:
            most = min(self._budget.require_one(graph), LARGEST_UNTUNED_BATCH[self._device.kind])
            sizes = split_evenly(len(result), most)
        return [
            Batch(
                [x[end - size : end] for x in items],
                result[end - size : end],
                partial(self._executable, graph, size),
            )
            for size, end in zip(sizes, accumulate(sizes), strict=True)
        ]

    def _executable(self, graph: Graph, size: int) -> Executable:
        if graph is self._graph and size in self._tuned:
            return self._executables.tuned(graph, size, self._tuned[size].steps)
        return self._executables.untuned(graph, size)

    @cached_property
    def _transfers(self) -> TransferPipeline:
        return TransferPipeline(self._device)

    @cached_property
    def _cpu_executables(self) -> ExecutableCache:
        cpu = Cpu()
        return ExecutableCache(
            OpenBackends(cpu, ["cpu"]), Storage(cpu), ByteBudget(self._budget.nbytes, "fp32")
        )

    def _run_through_gpu(self, call: _Call) -> None:
        def rescue(batch: Batch, error: CallError) -> None:
            if not self._options.cpu_fallback:
                raise error
            call.failures.append(str(error))
            for start in range(len(batch.result)):
                one = slice(start, start + 1)  # The CPU gains nothing from a batch.
                item = Batch([x[one] for x in batch.inputs], batch.result[one], batch.executable)
                run_on_cpu(item, self._cpu_executables.untuned(call.graph, 1), call.phases)

        try:
            transfers = self._transfers
        except CallError as error:
            for batch in call.batches:
                rescue(batch, error)
        else:
            transfers.run(call.batches, call.phases, rescue)

    def _run_in_place(self, call: _Call, arrays: Sequence[Any], streams: set[int]) -> None:
        """Device arrays. The work is ordered on the caller's streams, and nothing waits for it."""
        if self._device.kind != "cuda":
            raise InputError(
                "This model runs on the CPU, and got device arrays. Pass NumPy arrays."
            )
        gpu = cast("Gpu", self._device)
        if strays := [each.device.id for each in arrays if each.device.id != gpu.card.ordinal]:
            raise InputError(
                f"This model runs on device {gpu.card.ordinal}, and an array is on device "
                f"{strays[0]}."
            )
        with gpu.following(streams):
            for batch in call.batches:
                executable = batch.executable()
                *inputs, (output, _) = executable.ports
                for (buffer, _), array in zip(inputs, batch.inputs, strict=True):
                    gpu.copy(buffer.part(0, array.nbytes), interop.buffer_of(array))
                executable.run()
                gpu.copy(interop.buffer_of(batch.result), output.part(0, batch.result.nbytes))
