"""A loaded model that ONNX Runtime runs, behind the same call as any other."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tunebench.cores import usable_cores
from tunebench.devices.base import Device
from tunebench.devices.interop import ArrayLibrary, DeviceLibrary, to_host, type_name
from tunebench.errors import CallError, InputError
from tunebench.frontends.onnx.assembly import port_of
from tunebench.frontends.onnx.deferred import SELECTING
from tunebench.frontends.onnx.reading import Declared, OnnxFile, dtype_of, math_of
from tunebench.ir.graph import WHOLE_MODEL, Graph, Port, Tensor
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array
from tunebench.plan.file import Entry
from tunebench.runtime.arguments import checked_out, match, value_checks
from tunebench.runtime.batching import split_evenly
from tunebench.runtime.host_outputs import for_caller, joined
from tunebench.runtime.model import CallOptions, Model
from tunebench.runtime.ort import ONNX_RUNTIME, PROVIDERS, UNFUSED
from tunebench.runtime.ort.runs import Runs, Shapes
from tunebench.runtime.ort.sessions import SessionSettings
from tunebench.runtime.sizes import LARGEST_UNTUNED_BATCH
from tunebench.runtime.transfers import Phases


@dataclass(frozen=True)
class OrtPlan:
    """What `load` has decided, as `LoadedPlan` holds it for our own steps."""

    file: OnnxFile
    device: Device
    graph: Graph | None = None
    """The file at its first size, if it was imported."""
    tuned: Sequence[tuple[Graph, Entry]] = field(default_factory=tuple)
    """At each size and batch. The first is the one that chose ONNX Runtime."""
    tf32: bool = False
    check_call: Callable[[Shapes], None] = lambda _: None
    """Refuses shapes that the file takes, and was not exported for."""

    @property
    def is_ours(self) -> bool:
        """Whether our own steps could run it too. Its calls then meet the same checks."""
        return bool(self.graph and not self.graph.unsupported)


class OrtBackedModel(Model):
    def __init__(self, plan: OrtPlan, options: CallOptions) -> None:
        self._plan, self._declared = plan, plan.file.inputs
        self._set_up(_ports_of(plan), plan.device, options)
        pick = plan.tuned[0][1].peer if plan.tuned else None
        self._variant = pick.variant if pick else PROVIDERS[plan.device.kind]
        fused = not self._variant.endswith(UNFUSED)
        self._settings = SessionSettings(
            plan.device.kind, self._ordinal, usable_cores(), plan.tf32, fused
        )
        tuned = [self._shapes_of(graph, entry.batch) for graph, entry in plan.tuned]
        self._runs = Runs(plan.file, self._settings, tuned)
        self._lock, self._check_call = self._runs.lock, lru_cache(plan.check_call)
        with self._device.in_use():
            self._runs.session(next(iter(tuned), None))

    def _shapes_of(self, graph: Graph, batch: int) -> Shapes:
        return tuple(
            (port.rows * (batch if graph.batched else 1), *port.shape)[: len(x.dimensions)]
            for x, port in zip(self._declared, graph.inputs, strict=True)
        )

    @property
    def math(self) -> str:
        """It computes in the types that the file has."""
        own = math_of(self._plan.file.model.graph)
        return "tf32" if self._plan.tf32 and own == "fp32" else own

    @property
    def tuned_batches(self) -> tuple[int, ...]:
        return tuple(sorted({entry.batch for _, entry in self._plan.tuned}))

    def _candidates(self, batch: int) -> dict[str, str]:
        return {WHOLE_MODEL: f"{ONNX_RUNTIME}:{self._variant}"}

    def __repr__(self) -> str:
        return f"<tunebench.Model onnx {self._how}, run by ONNX Runtime ({ONNX_RUNTIME})>"

    def __call__(self, /, *inputs: Any, out: Any = None, label: Any = None, **named: Any) -> Any:
        """As any model's, except that a call on device arrays waits for its result."""
        phases, failures = Phases(time.perf_counter()), list[str]()
        out, label = self._own_keywords(len(inputs), named, out, label)
        self._lock.check_process()
        with self._device.in_use():
            library, (_, *names), arrays = self._converted(inputs, named)
            arrays = self._checked(names, arrays, library)
            count, pieces = self._pieces([tuple(x.shape) for x in arrays], library.on_host)
            phases.lap("plan_ms")
            in_place = self._runs.takes_device_arrays and len(pieces) == 1
            if isinstance(library, DeviceLibrary) and in_place:
                made = self._runs.on_device(list(map(library.view, arrays)), library)
            else:
                made = self._on_host(arrays, count, pieces, failures, library)
            phases.lap("cpu_ms" if self._mode(len(failures), len(pieces)) == "cpu" else "gpu_ms")
            outputs = made if len(made) > 1 else next(iter(made.values()))
            outputs = outputs if out is None else _written_to(out, outputs, library)
        self._record(
            phases,
            label,
            mode=self._mode(len(failures), len(pieces)),
            items=count,
            batches=len(pieces),
            bytes_in=_nbytes(arrays),
            bytes_out=_nbytes(list(made.values())),
            fallback=failures[0] if failures else None,
        )
        return outputs

    def _checked(self, names: list[str], arrays: list[Any], library: ArrayLibrary) -> list[Any]:
        """The inputs in the file's order, with their defaults."""
        found = match(self._ports, names, arrays)
        checks = value_checks(self._ports, found, arrays, on_host=True)
        for place, check in checks if self._plan.is_ours and library.on_host else ():
            check(arrays[place])
        given = [*arrays, *found.defaults]
        placed = zip(self._declared, (given[place] for place in found.places), strict=True)
        given = [y[None] if x.has_rank and not y.shape else y for x, y in placed]
        for x, values in zip(self._declared, given, strict=True):
            if library.on_host:
                _check_range(x, values)
        return given

    def _pieces(self, shapes: Sequence[Shape], on_host: bool) -> tuple[int, list[slice]]:
        """How many items a call has, and those of each run."""
        graph, firsts = self._plan.graph, [(*x.dimensions, 1)[0] for x in self._declared]
        count = 1
        if not all(x.has_rank for x in self._declared):  # ONNX Runtime checks the others.
            return count, [slice(0, 1)]
        if all(isinstance(rows, int) for rows in firsts) and firsts[0]:
            count = shapes[0][0] // int(firsts[0]) or 1
        named: dict[str, int] = {}
        for x, shape in zip(self._declared, shapes, strict=True):
            _check_shape(x, shape, count, named if self._plan.is_ours else {})
        self._check_call(tuple(shapes))
        if not (graph and graph.batched and len({shape[0] for shape in shapes}) == 1):
            return count, split_evenly(count, 1)
        count, tuned = shapes[0][0], self._plan.tuned
        # Rows are known to stay apart only at the graph's own sizes.
        alike = all(
            shape[1:] == port.shape for shape, port in zip(shapes, graph.inputs, strict=True)
        )
        if graph.tail or not (alike and on_host and count):
            return count, [slice(0, count)]
        most = tuned[0][1].batch if tuned else LARGEST_UNTUNED_BATCH[self._device.kind]
        return count, split_evenly(count, most)

    def _on_host(
        self,
        arrays: Sequence[Any],
        count: int,
        pieces: Sequence[slice],
        failures: list[str],
        library: ArrayLibrary,
    ) -> dict[str, Any]:
        inputs, runs = list(map(to_host, arrays)), []
        for items in pieces:
            part = [_rows_of(x, items, count) for x in inputs] if pieces[1:] else inputs
            try:
                runs.append(self._runs.on_host(part))
            except CallError as error:
                if not (self._options.cpu_fallback and self.device == "cuda"):
                    raise
                failures.append(str(error))
                runs.append(self._on_cpu.on_host(part))
        return {name: for_caller(y, library) for name, y in joined(runs, self._ragged).items()}

    @cached_property
    def _on_cpu(self) -> Runs:
        return Runs(self._plan.file, replace(self._settings, device="cpu"), ())

    @cached_property
    def _ragged(self) -> Sequence[str]:
        """The outputs whose size may depend on the data."""
        graph, file = self._plan.graph, self._plan.file
        if graph and not graph.unchecked:
            return graph.tail.writes if graph.tail else ()
        varies = not file.operators.isdisjoint(SELECTING)
        return [y.name for y in file.model.graph.output if varies]


def _ports_of(plan: OrtPlan) -> Sequence[Port]:
    """For the inputs' names and types. Their shapes are checked against the file."""
    if plan.graph and plan.is_ours:
        return plan.graph.inputs
    return [
        port_of(Tensor(x.name, (), content="integers" if x.integral else "values"))
        for x in plan.file.inputs
    ]


def _rows_of(x: Array, items: slice, count: int) -> Array:
    return x[items.start * len(x) // count : items.stop * len(x) // count]


def _check_shape(x: Declared, shape: Shape, count: int, named: dict[str, int]) -> None:
    """`named` has the sizes of the earlier inputs' dimensions, and gains this one's."""
    first, *others = x.dimensions or (1,)
    wanted = [first * count if isinstance(first, int) else first, *others]
    wanted = [named.get(n, n) if isinstance(n, str) else n for n in wanted]
    sizes = zip(wanted, shape, strict=False)
    if len(shape) != len(wanted) or any(isinstance(n, int) and n != size for n, size in sizes):
        expected = ", ".join(map(str, wanted))
        raise InputError(f"{x.name} has shape {list(shape)}, expected [{expected}].")
    named |= {n: size for n, size in zip(wanted, shape, strict=True) if isinstance(n, str)}


def _check_range(x: Declared, values: Any) -> None:
    """A cast to the file's type of integers would wrap."""
    dtype: np.dtype[Any] = np.dtype(dtype_of(x.element))
    if dtype.kind in "iu" and values.size and not np.can_cast(values.dtype, dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if not low <= int(values.min()) <= int(values.max()) <= high:
            raise InputError(
                f"{x.name} holds values from {values.min()} to {values.max()}, and the model "
                f"takes {low} to {high}."
            )


def _written_to(out: Any, result: Any, library: ArrayLibrary) -> Any:
    if not hasattr(result, "dtype"):
        raise InputError("out takes one array, and this model has several outputs. Drop it.")
    result = library.view(result)
    checked_out(out, tuple(result.shape), type_name(result), library)[...] = result
    return out


def _nbytes(value: Any) -> int:
    return sum(map(_nbytes, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
