"""Runs an ONNX file in ONNX Runtime, with its inputs and outputs bound on the device."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import onnx.parser
import onnxruntime as ort

from tunebench.devices.base import DeviceKind, Launch
from tunebench.engines.arrays import read_calls, write_results
from tunebench.engines.base import Call, Calls, Commission, Runner
from tunebench.errors import ExecutionError
from tunebench.frontends.onnx.reading import OnnxFile, dtype_of
from tunebench.ir.precision import Array
from tunebench.runtime.ort import PROVIDERS
from tunebench.runtime.ort.sessions import SessionSettings, named_sizes

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

Feed = dict[str, Array]
ONE_RELU = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) {y = Relu(x)}'


@dataclass(frozen=True)
class Placement:
    """How many nodes each provider ran. A session falls back to the CPU without saying so."""

    nodes: Counter[str]

    @classmethod
    def of(cls, profile: Iterable[Mapping[str, Any]]) -> "Placement":
        """Arithmetic on shapes stays on the CPU by design, so nodes that give floats count."""
        runs = [event["args"] for event in profile if "provider" in event.get("args", ())]
        floats = [run for run in runs if "float" in str(run.get("output_type_shape"))]
        return cls(Counter(run["provider"] for run in floats or runs))

    @property
    def device(self) -> str:
        return "cuda" if 2 * self.nodes[PROVIDERS["cuda"]] > self.nodes.total() else "cpu"

    def __str__(self) -> str:
        if len(self.nodes) < 2:
            return next(iter(self.nodes), PROVIDERS["cpu"])
        return " + ".join(f"{name} ({n} nodes)" for name, n in self.nodes.most_common())


def _poisoned(right: Array) -> Array:
    return np.full_like(right, np.nan) if right.dtype.kind == "f" else np.array(~right)


def try_provider(device: DeviceKind) -> str:
    """Runs one node, for `doctor`."""
    provider = PROVIDERS[device]
    model, x = onnx.parser.parse_model(ONE_RELU), np.array([-1, 2], np.float32)
    try:
        session = SessionSettings(device).open(model.SerializeToString(), {})
        right = session.run(None, {"x": x})[0].tolist() == [0, 2]
        problem = None if right else "it gave a wrong result"
        if provider not in session.get_providers():
            problem = "it fell back to the CPU"
    except Exception as error:  # Its errors share no other base class.
        problem = str(error)
    if problem:
        raise ExecutionError(
            f"{provider} does not work: {problem}. Install the build of ONNX Runtime for this "
            "machine's CUDA and cuDNN."
        )
    return provider


class OrtModel:
    def __init__(self, commission: Commission, threads: int) -> None:
        self._commission, self._threads = commission, threads
        self._device = commission.device.kind
        self._ordinal = cast("Gpu", commission.device).card.ordinal if self._device == "cuda" else 0
        self._checked = [each.name for each in commission.graph.results]

    @cached_property
    def _file(self) -> OnnxFile:
        assert self._commission.file
        return OnnxFile(self._commission.file)

    @cached_property
    def _feeds(self) -> list[Feed]:
        """One for each call."""
        return [
            {
                x.name: np.array(
                    values if x.dimensions else values.reshape(()), dtype_of(x.element)
                )
                for x, values in zip(self._file.inputs, inputs, strict=True)
            }
            for inputs in read_calls(self._commission)
        ]

    def _session(self, fused: bool, graphed: bool = False, profile: str = "") -> Any:
        """What a tail reads is what gets checked, so it is among the outputs."""
        tf32 = self._commission.math == "tf32"
        settings = SessionSettings(self._device, self._ordinal, self._threads, tf32, fused, graphed)
        sizes = named_sizes(self._file, [x.shape for x in self._feeds[0].values()])
        return settings.open(self._file.for_a_session(self._checked), sizes, profile)

    def _trial(self, fused: bool) -> tuple[Any, list[Array], Placement]:
        """A session after its first run, that run's checked outputs, and where its nodes ran."""
        with tempfile.TemporaryDirectory() as folder:
            session = self._session(fused, profile=f"{folder}/profile")
            try:
                outputs = session.run(self._checked, self._feeds[0])[: len(self._checked)]
            except Exception as error:  # Its errors share no other base class.
                advice = " If it needs particular inputs, give the model `samples` in a config."
                is_unchecked = bool(self._commission.graph.unchecked)
                raise ExecutionError(str(error).strip() + advice * is_unchecked) from error
            finally:
                profile = json.loads(Path(session.end_profiling()).read_bytes())
        return session, outputs, Placement.of(profile)

    def runner(self, graphed: bool = False, fused: bool = True) -> Runner:
        session, first_outputs, placement = self._trial(fused)
        session = self._session(fused, graphed) if graphed else session
        # A session whose CUDA provider did not load has only the CPU's.
        loaded = PROVIDERS[self._device] in session.get_providers()
        seen = placement if loaded else Placement(Counter())
        where = (self._device, self._ordinal) if loaded else ("cpu", 0)

        def place(values: Array) -> Any:
            return ort.OrtValue.ortvalue_from_numpy(values, *where)

        unsized = [y.name for y in session.get_outputs() if y.name not in self._checked]
        bindings, inputs, results = [], [], []
        for feed in self._feeds:
            bindings.append(session.io_binding())
            inputs.append({name: place(x) for name, x in feed.items()})
            results.append([place(_poisoned(y)) for y in first_outputs])
            for name, value in inputs[-1].items():
                bindings[-1].bind_ortvalue_input(name, value)
            for name, value in zip(self._checked, results[-1], strict=True):
                bindings[-1].bind_ortvalue_output(name, value)

        def launch(_alive: object = inputs) -> None:
            for binding in bindings:
                for name in unsized:  # Or it would reuse the last run's array.
                    binding.bind_output(name, *where)
                session.run_with_iobinding(binding)

        def collect(run: Launch) -> None:
            for outputs in results:
                for value, right in zip(outputs, first_outputs, strict=True):
                    value.update_inplace(_poisoned(right))
            run()
            store(read())

        def read() -> list[list[Array]]:
            # An output that is an input takes the place of the array that was bound for it.
            count = len(self._checked)
            return [[y.numpy() for y in each.get_outputs()[:count]] for each in bindings]

        def from_numpy() -> list[list[Array]]:
            for feed, placed in zip(self._feeds, inputs, strict=True):
                for name, x in feed.items():
                    placed[name].update_inplace(x)
            launch()
            return read()

        def store(outputs: list[list[Array]]) -> None:
            if self._checked:
                write_results(self._commission, outputs)

        # A binding reads and writes its caller's device arrays in place, and waits.
        calls = Calls(Call(launch, lambda _: store(read())), Call(from_numpy, store))
        active = "onnxruntime", seen.device
        return Runner(launch, collect, False, *active, None, str(seen), lambda _: calls)
