"""Writes a module as an ONNX file, once our reading of that file has matched the module itself."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import onnx
import torch
from torch import Tensor

from tunebench.errors import InputError, SizeMismatchError, SourceError, TunebenchError
from tunebench.frontends.onnx.evaluators import CannotRun
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.frontends.pytorch import record
from tunebench.frontends.pytorch.calls import HALVES, RESULT, ModuleCall, leaves, tensors_of
from tunebench.frontends.pytorch.comparison import as_numpy, difference, limit_for, math_of
from tunebench.frontends.pytorch.network import ExportedNetwork
from tunebench.frontends.pytorch.record import ExportRecord, broken_condition, not_one
from tunebench.frontends.pytorch.tracing import Axes, Trace, axes_to_try
from tunebench.frontends.pytorch.workarounds import expand_key_masks, recurrence_as_loops

OPSET = 23
"""The first that has attention, RMS norm and rotary embeddings as single nodes."""
CHECKED_ROWS = 3
"""The reference is slow, and more rows of a batch would show nothing new."""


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
    return (
        line
        if isinstance(error, _Unfaithful | TunebenchError)
        else f"{type(error).__name__}: {line}"
    )


def _in_float32_on_cpu(call: ModuleCall) -> ModuleCall:
    """A copy, unless the module is that already, or has its device or type written into it.

    A GPU rounds to tf32, and one index out of range at another size would end the caller's context.
    """

    def plain(x: Tensor) -> Tensor:
        return x.to("cpu", torch.float32 if x.dtype in HALVES else x.dtype, copy=True)

    if math_of(call) != "fp32":
        with suppress(Exception):  # The module is anyone's code.
            copy = call.converted(plain)
            copy.result_for(list(copy.inputs.values()))
            return copy
    return call


def _example_result(call: ModuleCall, name: str) -> Any:
    try:
        result = call.result_for(list(call.inputs.values()))
    except TunebenchError:
        raise
    except Exception as error:  # The module is anyone's code.
        advice = " A list or a dict that is one argument goes in a tuple: (example,)."
        raise InputError(
            f"{name} fails on its example inputs: {_first_line(error)}."
            + advice * isinstance(error, TypeError)
        ) from error
    if not tensors_of(leaves(result)):
        raise SourceError(f"{name} returns no tensor, so there is nothing to tune.")
    return result


def _besides_tensors(result: Any) -> list[tuple[str, Any]]:
    return [(name, None if torch.is_tensor(x) else [x]) for name, x in leaves(result).items()]


class Exporter:
    """Where an attempt fails, the next keeps fewer sizes dynamic."""

    def __init__(self, call: ModuleCall, name: str) -> None:
        self.example_result = _example_result(call, name)
        self._call, self.name = _in_float32_on_cpu(call), name
        self._inputs = list(self._call.inputs.values())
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
            if trace.misfit:
                raise _Unfaithful(trace.misfit)
        except Exception as error:  # The exporter's errors share no base class.
            self._failure = self._failure if widened else error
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
        by_values = "DataDependent" in (cause := _first_line(self._failure))
        raise SourceError(
            f"PyTorch cannot export {self.name}: {cause}. "
            + "A module's control flow must not depend on its tensors' values. " * by_values
            + "Change that step, or pass the part of the module before it to tunebench.tune."
        ) from self._failure

    def write(self, path: Path) -> str:
        """With the weights in a file beside it. Says, for the user, which sizes may vary."""
        trace = self.first_trace
        self._require_no_state()
        while True:
            try:
                trace = self._converted(trace, path)
                self._write_record(self._checked_record(trace, path), path)
                break
            except _Unfaithful as error:
                self._failure = error
                trace = next(self._traces)
        said = f"Its dynamic dimensions are: {', '.join(trace.usual_sizes) or 'none'}."
        if self._failure:
            said += f" An export with more failed: {_first_line(self._failure)}."
        if trace.program.graph_signature.user_inputs_to_mutate:
            said += " It writes to an input, which the tuned model will leave as it is."
        return said

    def _stateful(self, sign: str) -> SourceError:
        return SourceError(
            f"{self.name} {sign}, and a tuned model keeps no state and draws no random numbers. "
            "Pass those in as arguments, and return the new state."
        )

    def _require_no_state(self) -> None:
        def outputs(inputs: Sequence[Tensor]) -> dict[str, Tensor]:
            return tensors_of(leaves(self._call.result_for(inputs)))

        first = outputs(self._inputs)
        with suppress(Exception):  # It need not take these values.
            outputs([x / 2 if x.is_floating_point() else x for x in self._inputs])
        again = list(map(as_numpy, outputs(self._inputs).values()))
        if difference(first, again, limit_for(self._call)):
            raise self._stateful("gives another result each time that it is called")

    def _converted(self, trace: Trace, path: Path) -> Trace:
        """Writes the ONNX graph. PyTorch's rewriting for that adds conditions to the trace."""
        taken = self._call.inputs
        outputs = [
            f"{RESULT}.{name}" if name in taken or name[:1].isdigit() else name or RESULT
            for name in tensors_of(leaves(self.example_result))
        ]
        try:
            with quietly(), self._call.inference(), recurrence_as_loops():
                exported = torch.onnx.export(
                    trace.program,
                    input_names=list(taken),
                    output_names=outputs,
                    opset_version=OPSET,
                    dynamo=True,
                    verbose=False,
                )
            trace = replace(trace, program=exported.exported_program)
            if trace.misfit:
                raise _Unfaithful(trace.misfit)
        except Exception as error:
            raise _Unfaithful(_first_line(error)) from error
        for buffer in trace.program.graph_signature.buffers_to_mutate.values():
            raise self._stateful(f"writes to its buffer {buffer.removeprefix('module.')}")
        graph = exported.model.graph
        for x, dimensions in zip(graph.inputs, trace.dimensions, strict=True):
            x.shape = type(x.shape)(dimensions)
        expand_key_masks(graph)
        for node in graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with this machine's paths.
        exported.save(path, external_data=True)
        return trace

    def _checked_record(self, trace: Trace, path: Path) -> ExportRecord:
        """Compares the file with the module: on the example, at other sizes, and at sizes of 1."""
        sizes, conditions = trace.usual_sizes, trace.conditions
        known = ExportRecord(record.FORMAT_VERSION, sizes, conditions, trace.any_batch)
        file = OnnxFile(path)
        file.origin = self.name
        network = ExportedNetwork(file, known)
        firsts = tuple(network.dimensions.batch)  # Each input may have its own name for the batch.
        batch = firsts if len({sizes[name] for name in firsts}) == 1 else ()
        sizes = sizes | {name: min(sizes[name], CHECKED_ROWS) for name in batch}

        def compare(*choices: dict[str, int]) -> None:
            """At the first of them that the module takes. At the others it has no answer."""
            for inputs in map(trace.inputs_at, choices):
                try:
                    theirs = self._call.result_for(inputs)
                except Exception:
                    continue
                self._compare(network, inputs, theirs)
                return

        compare(sizes, trace.usual_sizes)
        others = (trace.other_sizes(sizes, larger) for larger in (False, True))
        compare(*(each for each in others if each != sizes))
        for names in [batch, *((name,) for name in sizes if name not in batch)]:
            ones = sizes | dict.fromkeys(names, 1)
            try:
                if ones != sizes and not broken_condition(known.conditions, ones):
                    compare(ones)
            except _Unfaithful:
                any_batch = known.any_batch and names[0] not in firsts
                conditions = *known.conditions, *map(not_one, names)
                known = replace(known, conditions=conditions, any_batch=any_batch)
        return known

    def _compare(self, network: ExportedNetwork, inputs: Sequence[Tensor], theirs: Any) -> None:
        shapes = " and ".join(str(list(x.shape)) for x in inputs)
        if _besides_tensors(theirs) != _besides_tensors(self.example_result):
            raise _Unfaithful(f"at {shapes} its result has another form")
        try:
            ours = network.outputs_for([as_numpy(x) for x in inputs])
        except (SizeMismatchError, CannotRun) as error:
            raise _Unfaithful(str(error)) from None
        if fault := difference(tensors_of(leaves(theirs)), ours, limit_for(self._call)):
            raise _Unfaithful(f"the export is not the module: at {shapes}, {fault}")

    @staticmethod
    def _write_record(known: ExportRecord, path: Path) -> None:
        model = onnx.load(path, load_external_data=False)
        model.metadata_props.add(key=record.KEY, value=msgspec.json.encode(known).decode())
        onnx.save(model, path)
