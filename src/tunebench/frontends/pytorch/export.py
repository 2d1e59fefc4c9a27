"""Writes a module as an ONNX file, once our reading of that file has matched the module itself."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec
import onnx
import torch
from torch import Tensor

from tunebench.errors import InputError, SizeMismatchError, SourceError, TunebenchError
from tunebench.frontends.onnx.evaluators import CannotRun
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.frontends.pytorch import record
from tunebench.frontends.pytorch.calls import RESULT, ModuleCall, leaves, tensors_of
from tunebench.frontends.pytorch.comparison import as_numpy, difference, limit_for
from tunebench.frontends.pytorch.network import ExportedNetwork
from tunebench.frontends.pytorch.record import ExportRecord, broken_condition, not_one
from tunebench.frontends.pytorch.tracing import Axes, Trace, axes_to_try

OPSET = 23
"""The first that has attention, RMS norm and rotary embeddings as single nodes."""


class _Unfaithful(Exception):
    """An export does not compute what its module does."""


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters print whole graphs for attempts that we then recover from."""
    level, nowhere = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(nowhere),
            redirect_stderr(nowhere),
        ):
            yield
    finally:
        logging.disable(level)


def _first_line(error: BaseException) -> str:
    while error.__cause__:  # The ONNX exporter wraps the cause in pages of advice.
        error = error.__cause__
    line = next(iter(str(error).strip().splitlines()), "")[:300].rstrip(". ")
    return line if isinstance(error, _Unfaithful) else f"{type(error).__name__}: {line}"


class Exporter:
    """Where an attempt fails, the next keeps fewer sizes dynamic."""

    def __init__(self, call: ModuleCall, name: str) -> None:
        self._call, self._name, self._inputs = call, name, list(call.inputs.values())
        try:
            self.example_result = call.result_for(self._inputs)
        except TunebenchError:
            raise
        except Exception as error:  # The module is anyone's code.
            raise InputError(
                f"{name} fails on its example inputs: {_first_line(error)}."
            ) from error
        if not tensors_of(leaves(self.example_result)):
            raise SourceError(f"{name} returns no tensor, so there is nothing to tune.")
        self._traces = self._each_trace()
        self._failure: Exception | None = None

    @cached_property
    def first_trace(self) -> Trace:
        """It is quick to make, and tells one module from another."""
        return next(self._traces)

    def _traced(self, axes: Axes, widened: bool = False) -> Trace | None:
        try:
            with quietly():
                trace = Trace.of(self._call, axes, widened)
            if broken := broken_condition(trace.conditions, trace.usual_sizes):
                raise _Unfaithful(f"its example does not meet {broken}")
        except Exception as error:  # The exporter's errors share no base class.
            self._failure = error
            return None
        return trace

    def _each_trace(self) -> Iterator[Trace]:
        tried: set[Axes] = set()
        for rung, axes in enumerate(axes_to_try(self._inputs)):
            if axes not in tried and (trace := self._traced(axes)):
                tried.add(trace.dynamic_axes)
                if not rung and trace.keeps_its_image_size:
                    yield from filter(None, [self._traced(axes, widened=True)])
                yield trace
        assert self._failure
        raise SourceError(
            f"PyTorch cannot export {self._name}: {_first_line(self._failure)}. A module's control "
            "flow must not depend on its tensors' values, and it must keep no state and draw no "
            "random numbers. Pass the part of it that does neither to tunebench.tune."
        ) from self._failure

    def write(self, path: Path) -> str:
        """With the weights in a file beside it. Says, for the user, which sizes may vary."""
        trace = self.first_trace
        while True:
            try:
                self._write(trace, path)
                break
            except _Unfaithful as error:
                self._failure = error
                trace = next(self._traces)
        dynamic = f"Its dynamic dimensions are: {', '.join(trace.usual_sizes) or 'none'}."
        if self._failure:
            return f"{dynamic} An export with more failed: {_first_line(self._failure)}."
        return dynamic

    def _write(self, trace: Trace, path: Path) -> None:
        self._convert(trace, path)
        sizes, conditions = trace.usual_sizes, trace.conditions
        identity = self.first_trace.identity
        known = ExportRecord(record.FORMAT_VERSION, identity, sizes, conditions, trace.any_batch)
        file = OnnxFile(path)
        file.origin = self._name
        network = ExportedNetwork(file, known)
        if fault := self._fault(network, self._inputs):
            raise _Unfaithful(fault)
        others = trace.other_sizes()
        if others != sizes and (fault := self._fault(network, trace.inputs_at(others))):
            raise _Unfaithful(fault)
        for name, size in sizes.items():
            ones = sizes | {name: 1}
            if size == 1 or broken_condition(conditions, ones):
                continue
            if self._fault(network, trace.inputs_at(ones)):
                any_batch = known.any_batch and name != record.BATCH
                conditions = *conditions, not_one(name)
                known = replace(known, conditions=conditions, any_batch=any_batch)
        model = onnx.load(path, load_external_data=False)
        model.metadata_props.add(key=record.KEY, value=msgspec.json.encode(known).decode())
        onnx.save(model, path)

    def _convert(self, trace: Trace, path: Path) -> None:
        taken = self._call.inputs
        outputs = [
            f"{RESULT}.{name}" if name in taken or name[:1].isdigit() else name or RESULT
            for name in tensors_of(leaves(self.example_result))
        ]
        try:
            with quietly():
                exported = torch.onnx.export(
                    trace.program,
                    input_names=list(taken),
                    output_names=outputs,
                    opset_version=OPSET,
                    dynamo=True,
                    verbose=False,
                )
        except Exception as error:
            raise _Unfaithful(_first_line(error)) from error
        graph = exported.model.graph
        for x, dimensions in zip(graph.inputs, trace.dimensions, strict=True):
            x.shape = type(x.shape)(dimensions)
        for node in graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with this machine's paths.
        exported.save(path, external_data=True)

    def _fault(self, network: ExportedNetwork, inputs: Sequence[Tensor]) -> str | None:
        shapes = " and ".join(str(list(x.shape)) for x in inputs)
        try:
            theirs: Mapping[str, object] = leaves(self._call.result_for(inputs))
        except Exception:  # The module does not take these sizes, so it has no answer to match.
            return None
        usual = leaves(self.example_result)
        if [(n, x) for n, x in theirs.items() if not isinstance(x, Tensor)] != [
            (n, x) for n, x in usual.items() if not isinstance(x, Tensor)
        ] or theirs.keys() != usual.keys():
            return f"at {shapes} its result has another form"
        try:
            ours = network.outputs_for([as_numpy(x) for x in inputs])
        except (SizeMismatchError, CannotRun) as error:
            return str(error)
        fault = difference(tensors_of(theirs), ours, limit_for(self._call))
        return fault and f"the export is not the module: at {shapes}, {fault}"
