"""A loaded model: call it with arrays."""

import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tunebench.backends.base import Storage
from tunebench.devices import interop
from tunebench.devices.base import Buffer, Device, Launch
from tunebench.errors import ConfigError, InputError, InvalidGeometryError, PlanError, PlanWarning
from tunebench.graph.graph import Graph
from tunebench.graph.precision import Math
from tunebench.models.network import Network, Workload
from tunebench.runtime.arguments import as_items, gather
from tunebench.runtime.batching import split_batch
from tunebench.runtime.program import Assembler, BoundStep, Toolbox
from tunebench.tuning.plan import Step

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

LARGEST_UNTUNED_BATCH = {"cuda": 32, "cpu": 8}
KEPT_UNTUNED = 8


@dataclass(frozen=True)
class Tuned:
    """A plan's steps for one batch size."""

    steps: Sequence[Step]
    median_ms: float


@dataclass(frozen=True)
class Recipe:
    """All that `load` has decided."""

    network: Network
    toolbox: Toolbox
    math: Math
    workload: Workload = field(default_factory=Workload)
    tuned: Mapping[int, Tuned] = field(default_factory=dict)
    strict: bool = False


@dataclass(frozen=True)
class Executable:
    """One batch size, bound to memory of its own and recorded as one CUDA graph."""

    inputs: Sequence[Buffer]
    output: Buffer
    run: Launch
    steps: Mapping[str, BoundStep]


class Model:
    """What `tunebench.load` returns. Calls from several threads take turns."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._lock = recipe, threading.Lock()
        self._device: Device = recipe.toolbox.device
        self._storage = Storage(self._device)
        self._workload = recipe.network.complete(recipe.workload)
        self._graph = recipe.network.graph(self._workload)
        if recipe.math == "fp16":
            self._graph.check_fp16_range()
        with self._device.in_use():
            self._tuned = {
                size: self._build(self._graph, size, each.steps)
                for size, each in recipe.tuned.items()
            }
        self._untuned: dict[tuple[Workload, int], Executable] = {}

    @property
    def math(self) -> str:
        return self._recipe.math

    @property
    def device(self) -> str:
        """`cuda` or `cpu`."""
        return self._device.kind

    @property
    def tuned_batches(self) -> tuple[int, ...]:
        return tuple(sorted(self._tuned))

    def candidates(self, batch: int) -> dict[str, str]:
        """What runs each boundary at this batch size, as `backend:candidate`."""
        if batch < 1:
            raise InputError(f"A batch size is at least 1, not {batch}.")
        with self._lock, self._device.in_use():
            steps = self._executable(self._workload, self._graph, batch).steps
        return {name: f"{step.backend}:{step.candidate}" for name, step in steps.items()}

    def __repr__(self) -> str:
        tuning = f"tuned for batches {list(self.tuned_batches)}" if self._tuned else "untuned"
        return (
            f"<tunebench.Model {self._recipe.network.architecture.name} on {self.device} in "
            f"{self.math}, {tuning}>"
        )

    def __call__(self, *inputs: Any, out: Any = None, **named: Any) -> Any:
        """NumPy in, NumPy out; device arrays give a CuPy array. The result is float32.

        The result is the only allocation, and `out` spares that too.
        """
        with self._lock, self._device.in_use():
            arrays, xp = gather(self._graph.inputs, inputs, named)
            workload, graph = self._graph_for(arrays)
            items = as_items(graph.inputs, arrays, xp)
            result = self._result(graph, len(items[0]), out, xp)
            with self._in_order_with(xp, [*items, result]):
                self._run(
                    workload,
                    graph,
                    items,
                    result.reshape(len(items[0]), *graph.output.tensor.shape),
                )
            return result if out is None else out

    def _graph_for(self, arrays: Sequence[Any]) -> tuple[Workload, Graph]:
        network = self._recipe.network
        workload = network.workload_of([array.shape for array in arrays])
        try:
            return workload, self._graph if workload == self._workload else network.graph(workload)
        except (ConfigError, InvalidGeometryError) as error:
            raise InputError(
                f"An input of shape {list(arrays[0].shape)} does not fit. {error}"
            ) from error

    def _result(self, graph: Graph, count: int, out: Any, xp: Any) -> Any:
        shape = count * graph.output.rows, *graph.output.shape
        if out is None:
            return xp.empty(shape, np.float32)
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

    def _in_order_with(self, xp: Any, items: Sequence[Any]) -> AbstractContextManager[None]:
        if xp is np:
            return nullcontext()
        if self._device.kind != "cuda":
            raise InputError(
                "This model runs on the CPU, and got device arrays. Pass NumPy arrays."
            )
        gpu = cast("Gpu", self._device)
        if strays := [item.device.id for item in items if item.device.id != gpu.card.ordinal]:
            raise InputError(
                f"This model runs on device {gpu.card.ordinal}, and an array is on device "
                f"{strays[0]}."
            )
        return gpu.following(xp.cuda.get_current_stream().ptr)

    def _sizes(self, workload: Workload, count: int) -> list[int]:
        if self._tuned and workload == self._workload:
            return split_batch(
                count, {size: each.median_ms for size, each in self._recipe.tuned.items()}
            )
        largest = LARGEST_UNTUNED_BATCH[self._device.kind]
        return [min(largest, count - start) for start in range(0, count, largest)]

    def _run(self, workload: Workload, graph: Graph, items: Sequence[Any], result: Any) -> None:
        device, start = self._device, 0
        for size in self._sizes(workload, len(result)):
            # In a partly empty batch the spare places keep older items, which harms no other item.
            executable, chunk = self._executable(workload, graph, size), slice(start, start + size)
            for buffer, array in zip(executable.inputs, items, strict=True):
                target = buffer.part(0, array[chunk].nbytes)
                if isinstance(array, np.ndarray):
                    device.write(target, array[chunk])
                else:
                    device.copy(target, interop.buffer_of(array[chunk]))
            executable.run()
            source = executable.output.part(0, result[chunk].nbytes)
            if isinstance(result, np.ndarray):
                device.read_into(result[chunk], source)
            else:
                device.copy(interop.buffer_of(result[chunk]), source)
            start += size

    def _executable(self, workload: Workload, graph: Graph, size: int) -> Executable:
        if workload == self._workload and size in self._tuned:
            return self._tuned[size]
        executable = self._untuned.pop((workload, size), None) or self._build(graph, size, ())
        self._untuned[workload, size] = executable  # The most recently used comes last.
        if len(self._untuned) > KEPT_UNTUNED:
            self._device.synchronize()
            del self._untuned[next(iter(self._untuned))]
        return executable

    def _build(self, graph: Graph, size: int, steps: Sequence[Step]) -> Executable:
        device, recipe = self._device, self._recipe
        *inputs, output = (
            device.allocate(p.tensor.layout(size, recipe.math).nbytes)
            for p in (*graph.inputs, graph.output)
        )
        for buffer in inputs:
            device.fill(buffer, 0)
        assembler = Assembler(
            graph, size, recipe.math, recipe.toolbox, self._storage, inputs, output
        )
        program = assembler.assemble({name: step for step in steps for name in step.boundaries})
        if program.gone:
            names = ", ".join([f"{lost} at {name}" for name, lost in program.gone.items()][:3])
            problem = (
                f"At batch {size}, {len(program.gone)} of the plan's candidates no longer exist "
                f"({names})."
            )
            if recipe.strict:
                raise PlanError(f"{problem} Tune again, or drop strict=True.")
            warnings.warn(
                f"{problem} Defaults take their place; tune again for full speed.",
                PlanWarning,
                stacklevel=5,
            )
        if device.kind == "cuda":
            program.launch()  # Libraries finish loading now, which a capture would forbid.
        return Executable(inputs, output, device.record(program.launch), program.steps)
