"""Runs an ONNX file in ONNX Runtime, with its inputs and outputs bound on the device."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import onnx.parser
import onnxruntime as ort

from tunebench.devices.base import Launch
from tunebench.engines.arrays import read_calls, write_results
from tunebench.engines.base import Call, Calls, Commission, Runner
from tunebench.engines.ort.providers import PROVIDERS
from tunebench.errors import ExecutionError
from tunebench.frontends.sources.companions import read_onnx
from tunebench.ir.precision import Array

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

Feed = dict[str, Array]
ERRORS_ONLY = 3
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


def _open(model: str | bytes, options: Any, provider: str, settings: Mapping[str, int]) -> Any:
    if provider == PROVIDERS["cuda"] and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # Finds the cuDNN and cuBLAS that pip installed.
    session = ort.InferenceSession(model, options, [(provider, settings)])
    session.disable_fallback()
    return session


def _poisoned(right: Array) -> Array:
    return np.full_like(right, np.nan) if right.dtype.kind == "f" else np.array(~right)


def try_provider(provider: str) -> str:
    """Runs one node, for `doctor`."""
    model, x = onnx.parser.parse_model(ONE_RELU), np.array([-1, 2], np.float32)
    try:
        session = _open(model.SerializeToString(), ort.SessionOptions(), provider, {})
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

    @cached_property
    def _declared(self) -> dict[str, Any]:
        """The type of each input, as the file has it."""
        assert self._commission.file
        inputs = read_onnx(self._commission.file).graph.input
        return {each.name: each.type.tensor_type for each in inputs}

    @cached_property
    def _feeds(self) -> list[Feed]:
        """One for each call."""
        names = [port.tensor.name for port in self._commission.graph.inputs]
        return [
            {name: self._as_declared(name, x) for name, x in zip(names, inputs, strict=True)}
            for inputs in read_calls(self._commission)
        ]

    def _as_declared(self, name: str, x: Array) -> Array:
        declared = self._declared[name]
        is_scalar = declared.HasField("shape") and not declared.shape.dim
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        return np.array(x.reshape(()) if is_scalar else x, dtype)

    def _options(self, fused: bool) -> Any:
        """With every size fixed, as in our plans, it can fold the arithmetic on shapes."""
        options, sizes = ort.SessionOptions(), dict[str, set[int]]()
        options.intra_op_num_threads, options.log_severity_level = self._threads, ERRORS_ONLY
        if not fused:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for name, x in self._feeds[0].items():
            for dimension, size in zip(self._declared[name].shape.dim, x.shape, strict=False):
                sizes.setdefault(dimension.dim_param, set()).add(size)
        for name, (size, *others) in sizes.items():
            if name and not others:
                options.add_free_dimension_override_by_name(name, size)
        return options

    def _session(self, options: Any, graphed: bool = False) -> Any:
        settings = {}
        if self._device == "cuda":
            settings = {
                "device_id": self._ordinal,
                "use_tf32": int(self._commission.math == "tf32"),
                "enable_cuda_graph": int(graphed),
            }
        return _open(str(self._commission.file), options, PROVIDERS[self._device], settings)

    def _trial(self, fused: bool) -> tuple[Any, list[Array], Placement]:
        """A session after its first run, that run's outputs, and where its nodes ran."""
        with tempfile.TemporaryDirectory() as folder:
            options = self._options(fused)
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            session = self._session(options)
            outputs = session.run(None, self._feeds[0])
            profile = json.loads(Path(session.end_profiling()).read_bytes())
        return session, outputs, Placement.of(profile)

    def runner(self, graphed: bool = False, fused: bool = True) -> Runner:
        session, first_outputs, placement = self._trial(fused)
        session = self._session(self._options(fused), graphed) if graphed else session
        # A session whose CUDA provider did not load has only the CPU's.
        loaded = PROVIDERS[self._device] in session.get_providers()
        seen = placement if loaded else Placement(Counter())
        where = (self._device, self._ordinal) if loaded else ("cpu", 0)

        def place(values: Array) -> Any:
            return ort.OrtValue.ortvalue_from_numpy(values, *where)

        names = [output.name for output in session.get_outputs()]
        bindings, inputs, results = [], [], []
        for feed in self._feeds:
            bindings.append(session.io_binding())
            inputs.append({name: place(x) for name, x in feed.items()})
            results.append([place(_poisoned(y)) for y in first_outputs])
            for name, value in inputs[-1].items():
                bindings[-1].bind_ortvalue_input(name, value)
            for name, value in zip(names, results[-1], strict=True):
                bindings[-1].bind_ortvalue_output(name, value)

        def launch(_alive: object = inputs) -> None:
            for binding in bindings:
                session.run_with_iobinding(binding)

        def collect(run: Launch) -> None:
            for outputs in results:
                for value, right in zip(outputs, first_outputs, strict=True):
                    value.update_inplace(_poisoned(right))
            run()
            store(read())

        def read() -> list[list[Array]]:
            return [[y.numpy() for y in ys] for ys in results]

        def from_numpy() -> list[list[Array]]:
            for feed, placed in zip(self._feeds, inputs, strict=True):
                for name, x in feed.items():
                    placed[name].update_inplace(x)
            launch()
            return read()

        store = partial(write_results, self._commission)
        # A binding reads and writes its caller's device arrays in place, and waits.
        calls = Calls(Call(launch, lambda _: store(read())), Call(from_numpy, store))
        active = "onnxruntime", seen.device
        return Runner(launch, collect, False, *active, None, str(seen), lambda _: calls)
