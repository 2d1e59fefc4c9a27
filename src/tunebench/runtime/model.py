"""A loaded model: call it with arrays."""

import time
from abc import ABCMeta
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tunebench.backends.base import Storage
from tunebench.devices import interop
from tunebench.devices.base import Device
from tunebench.devices.collection import collector_paused
from tunebench.devices.interop import ArrayLibrary, DeviceLibrary
from tunebench.errors import ConfigError, InputError
from tunebench.frontends.network import Workload
from tunebench.ir.graph import Graph, Port
from tunebench.ir.ops import Shape
from tunebench.ir.precision import EIGHT_BIT
from tunebench.lowering.shorter_rows import with_rows_of
from tunebench.lowering.token_types import ports_with_token_types, with_token_types
from tunebench.runtime.arguments import as_array, match, names_of
from tunebench.runtime.batching import ByteBudget
from tunebench.runtime.binding import BoundCall, bind_call
from tunebench.runtime.device_calls import DeviceCalls
from tunebench.runtime.host_calls import HostCalls
from tunebench.runtime.host_outputs import after_tail
from tunebench.runtime.packed_calls import Packers
from tunebench.runtime.result_pool import ResultPool
from tunebench.runtime.sizes import LoadedPlan, Sizes
from tunebench.runtime.telemetry import PHASES, Listener, Mode, Telemetry
from tunebench.runtime.transfers import Phases

KEPT_SIGNATURES = 512
Signature = tuple[Any, ...]
"""A call's library, its count of positional arguments with the others' names, and their forms."""


@dataclass(frozen=True)
class CallOptions:
    """How calls are run."""

    label: str = "model"
    batch_bytes: int | None = None
    fill_ratio: float = 0.5
    cpu_fallback: bool = False
    listener: Listener | None = None


def _telemetry(phases: Phases, facts: dict[str, Any]) -> Telemetry:
    """It is made only when it is asked for, since that takes as long as a launch."""
    fields: dict[str, Any] = {phase: phases[phase] for phase in PHASES} | facts
    return Telemetry(calls=1, **fields)


class Model(metaclass=ABCMeta):  # noqa: B024
    """What `tunebench.load` returns. Threads may share one."""

    def __init__(
        self,
        plans: Sequence[LoadedPlan],
        options: CallOptions = CallOptions(),
        storage: Storage | None = None,
    ) -> None:
        """One plan for each tuned workload, all with the same backends and precision."""
        self._loaded, device = plans[0], plans[0].backends.device
        self._calls: dict[Signature, BoundCall] = {}
        with device.in_use():
            nbytes = options.batch_bytes or int(options.fill_ratio * device.free_bytes())
            budget = ByteBudget(nbytes, plans[0].math)
            self._sizes = Sizes(plans, storage or Storage(device), budget)
            self._sizes.prepare(may_fail=options.cpu_fallback)
        self._set_up(ports_with_token_types(self._sizes.graph), device, options)
        self._lock = self._sizes.executables.lock
        self._results = ResultPool(device, self._lock)
        self._packers = Packers(self._sizes)
        self._device_calls = DeviceCalls(self._sizes)
        self._host_calls = HostCalls(self._sizes, options.cpu_fallback)

    def _set_up(self, ports: Sequence[Port], device: Device, options: CallOptions) -> None:
        """What calls need, whichever engine runs them."""
        self._ports, self._device, self._options = ports, device, options
        self._names = [port.tensor.name for port in ports]
        self._ordinal: int = getattr(getattr(device, "card", None), "ordinal", 0)
        self._libraries: dict[type, ArrayLibrary] = {}
        self._last_call: tuple[Phases, dict[str, Any]] | None = None

    @property
    def last_call(self) -> Telemetry | None:
        return _telemetry(*self._last_call) if self._last_call else None

    @property
    def math(self) -> str:
        """`mixed` where each boundary has a precision of its own."""
        steps = (step for each in self._loaded.tuned.values() for step in each.steps)
        math = self._loaded.math
        usual = (math, "fp16") if math in EIGHT_BIT else (math,)
        return "mixed" if any(step.math not in usual for step in steps) else math

    @property
    def device(self) -> str:
        """`cuda` or `cpu`."""
        return self._device.kind

    @property
    def tuned_batches(self) -> tuple[int, ...]:
        """Those that are within the byte budget."""
        return tuple(sorted({size for sizes in self._sizes.picks.values() for size in sizes}))

    def candidates(self, batch: int) -> dict[str, str]:
        """What runs each boundary at this batch size, as `backend:candidate`."""
        if batch < 1:
            raise InputError(f"A batch size is at least 1, not {batch}.")
        return self._candidates(batch)

    def _candidates(self, batch: int) -> dict[str, str]:
        with self._lock, self._device.in_use():
            found = self._sizes.executable(self._sizes.graph, self._sizes.workload, batch)
        return {name: f"{x.backend}:{x.candidate}" for name, x in found.program.steps.items()}

    @property
    def _how(self) -> str:
        batches = list(self.tuned_batches)
        tuning = f"tuned for batches {batches}" if batches else "untuned"
        return f"on {self.device} in {self.math}, {tuning}"

    def __repr__(self) -> str:
        tail = self._sizes.graph.tail
        more = f", with a tail on the CPU from {tail.cause} on" if tail else ""
        return f"<tunebench.Model {self._loaded.network.architecture.name} {self._how}{more}>"

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            "A loaded model holds a device's memory, and cannot be pickled or copied. Send its "
            "source and plan instead, and call tunebench.load in each process, for example in a "
            "pool's initializer."
        )

    def __call__(self, /, *inputs: Any, out: Any = None, label: Any = None, **named: Any) -> Any:
        """The result is of the inputs' kind: NumPy's, CuPy's or PyTorch's.

        It is float32, unless the file says that it is integers, booleans or doubles.
        A model with several outputs gives a dict of them.
        The result is the only allocation that grows with the items, and `out` spares that too.
        Where the model has an input called `out` or `label`, that keyword means the input.
        """
        start = time.perf_counter()
        if out is not None or label is not None:
            out, label = self._own_keywords(len(inputs), named, out, label)
        self._lock.check_process()
        with self._device.in_use():
            given = (*inputs, *named.values())
            signature, call = self._look_up(given, (len(inputs), *named))
            if call:
                arrays: Sequence[Any] = given
            else:
                signature, arrays = self._made_ready(signature, given, inputs, named)
                call = self._calls.get(signature) or self._bind(signature, arrays)
            library = signature[0]
            if not library.on_host and call.is_one_launch and out is None and arrays is given:
                result = self._device_calls.launch(call, library, given)
                outputs, phases, batches = call.outputs(result, library), Phases(start), 1
                failures: Sequence[str] = ()
                phases.lap("plan_ms")
            else:
                call, phases = self._for_token_types(call, signature, arrays), Phases(start)
                outputs, batches, failures = self._run(call, library, given, arrays, out, phases)
        self._record(
            phases,
            label,
            mode=self._mode(len(failures), batches),
            items=call.count,
            batches=batches,
            bytes_in=call.count * sum(call.item_bytes[:-1]),
            bytes_out=call.count * call.item_bytes[-1],
            fallback=failures[0] if failures else None,
            gpu_ms=phases["gpu_ms"] if library.on_host else None,
        )
        return outputs

    def _look_up(
        self, given: Sequence[Any], names: tuple[Any, ...]
    ) -> tuple[Signature, BoundCall | None]:
        """The signature is empty where some argument is of another kind than the first."""
        try:
            library = self._libraries[type(given[0])]
            signature = library, names, *map(library.form_of, given)
            return signature, self._calls.get(signature)
        except (LookupError, AttributeError, TypeError, ValueError):
            return (), None

    def _made_ready(
        self,
        signature: Signature,
        given: Sequence[Any],
        inputs: Sequence[Any],
        named: dict[str, Any],
    ) -> tuple[Signature, Sequence[Any]]:
        """The `given` arguments, converted unless they are ready, with their signature."""
        if signature and all(map(signature[0].is_ready, given)):
            return signature, given
        library, names, arrays = self._converted(inputs, named)
        return (library, names, *map(library.form_of, arrays)), arrays

    def _for_token_types(
        self, call: BoundCall, signature: Signature, arrays: Sequence[Any]
    ) -> BoundCall:
        """The call that reads them, unless they are known to be all 0."""
        library, types = signature[0], call.token_types
        if types is None or (library.on_host and not np.count_nonzero(arrays[types])):
            return call
        signature = *signature, "with token types"
        return self._calls.get(signature) or self._bind(signature, arrays, with_types=True)

    def _run(
        self,
        call: BoundCall,
        library: ArrayLibrary,
        given: Sequence[Any],
        arrays: Sequence[Any],
        out: Any,
        phases: Phases,
    ) -> tuple[Any, int, Sequence[str]]:
        """The outputs, the count of batches, and why any fell back to the CPU.

        `arrays` are the `given` arguments as one library's.
        """
        for place, check in call.checks:
            check(arrays[place] if library.on_host else interop.to_host(arrays[place]))
        ready = call.in_order(arrays)
        empty = (library if isinstance(library, DeviceLibrary) else self._results).empty
        result = empty(call.result_shape) if out is None else call.result_in(out, library)
        batches = len(call.batches)
        failures: Sequence[str] = ()
        if isinstance(library, DeviceLibrary):
            foreign = arrays is not given or (out is not None and result is not out)
            streams = interop.streams_of([*given, out], self._ordinal) if foreign else ()
            self._device_calls.run(call, library, ready, result, streams, out is not None)
            phases.lap("plan_ms")
        else:
            converts = out is not None and call.graph.needs_decoding
            target = empty(call.result_shape) if converts else result
            batches, failures = self._host_calls.run(call, ready, target, phases)
            call.check_indices(target)
            if converts:
                result[...] = call.arrays_in(target, library)[0]
        outputs = call.outputs(result, library) if out is None else out
        if call.graph.tail:
            outputs = after_tail(call.graph, call.count, outputs, library)
            phases.lap("cpu_ms")
        return outputs, batches, failures

    def _own_keywords(
        self, positional: int, named: dict[str, Any], out: Any, label: Any
    ) -> tuple[Any, Any]:
        """`out` and `label`, less those that are inputs, which it moves to `named`."""
        own = {"out": out, "label": label}
        inputs = (name for name in self._names[positional:] if own.get(name) is not None)
        named |= {name: own.pop(name) for name in inputs}
        return own.get("out"), own.get("label")

    def _record(self, phases: Phases, label: str | None, **facts: Any) -> None:
        facts["wall_ms"] = 1e3 * (time.perf_counter() - phases.start)
        facts["label"] = self._options.label if label is None else str(label)
        self._last_call = phases, facts
        if self._options.listener:
            self._options.listener(_telemetry(phases, facts))

    def _mode(self, failures: int, batches: int) -> Mode:
        if self._device.kind == "cpu" or 0 < failures == batches:
            return "cpu"
        return "mixed" if failures else "gpu"

    def _converted(
        self, inputs: Sequence[Any], named: dict[str, Any]
    ) -> tuple[ArrayLibrary, tuple[Any, ...], list[Any]]:
        """Arguments of any kind, as arrays of one library that are all passed by name."""
        names = names_of(self._ports, len(inputs), list(named))
        pairs = zip(names, (*inputs, *named.values()), strict=True)
        given = {name: value for name, value in pairs if value is not None}
        if self._device.kind == "cpu" and any(map(interop.is_device_array, given.values())):
            raise InputError(
                "This model runs on the CPU, and got device arrays. Pass NumPy arrays."
            )
        library = interop.library_for(list(given.values()), self._ordinal)
        arrays = [as_array(name, value, library) for name, value in given.items()]
        if isinstance(library, DeviceLibrary):
            arrays = [library.dense(library.on_its_gpu(each)) for each in arrays]
        if given and library.is_ready(first := next(iter(given.values()))):
            self._libraries[type(first)] = library
        return library, (0, *given), arrays

    def _fitting(self, shapes: Sequence[Shape]) -> tuple[Graph, Workload]:
        return self._sizes.fitting(shapes)

    def _bind(
        self, signature: Signature, arrays: Sequence[Any], with_types: bool = False
    ) -> BoundCall:
        library, (positional, *named), *_ = signature
        ports = self._sizes.graph.inputs
        found = match(
            self._ports if with_types else ports, names_of(self._ports, positional, named), arrays
        )
        shapes = found.shapes[: len(ports)]
        with self._lock, collector_paused():
            is_planned = bool(self._sizes.planned(shapes))
            needs_import = self._sizes.graph.imported and not is_planned
            packer = self._packers.for_shapes(shapes) if library.on_host or needs_import else None
            packer = packer.with_types if packer and with_types else packer
            if is_planned or not packer:
                graph, workload = self._fitting(shapes)
                graph = with_token_types(graph) if with_types else graph
            elif library.on_host:
                graph, workload = packer.encoder.ports_at(shapes[0][1]), self._sizes.workload
            else:  # To pack, it would have to read the mask, which stalls the caller's stream.
                workload, found = Workload(shapes[0][1]), found.with_positions(len(arrays))
                make = partial(with_rows_of, packer.encoder, shapes[0][1])
                graph = self._sizes.graph_at(workload, make)
            call = bind_call(self._sizes, graph, workload, found, arrays, library, packer)
            kept = [each for each in self._calls.items() if self._sizes.keeps(each[1].workload)]
            self._calls = dict([*kept[-KEPT_SIGNATURES:], (signature, call)])
        return call
