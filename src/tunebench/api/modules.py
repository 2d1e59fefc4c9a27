"""Exports a PyTorch module, tunes the export, and checks the loaded plan against the module."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunebench.api.one_model import as_arguments, config_for, sized_for, tune_and_load
from tunebench.api.stand_in import StandIn
from tunebench.config.reader import Config, settings_from
from tunebench.engines.pytorch import Compiled, Eager
from tunebench.errors import ExecutionError, SourceError
from tunebench.files import cache_folder, digest
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.frontends.pytorch.calls import ModuleCall, leaves, tensors_of
from tunebench.frontends.pytorch.comparison import as_numpy, difference, limit_for, math_of
from tunebench.frontends.pytorch.export import Exporter
from tunebench.frontends.pytorch.export_folder import exported_file
from tunebench.frontends.pytorch.network import ExportedNetwork
from tunebench.frontends.pytorch.pickles import write_call
from tunebench.ir.ops import Shape
from tunebench.ir.precision import EIGHT_BIT, MATHS, Math, parse_math
from tunebench.names import id_from
from tunebench.output import say
from tunebench.plan.file import MIXED
from tunebench.runtime.loading import load
from tunebench.store.folder import EXPORTS


def tune_module(
    module: nn.Module, example_inputs: Any, profile: str | None, settings: Config
) -> StandIn:
    module = _unwrapped(module)
    name = type(module).__name__
    asked = settings_from(config_for(name, settings))  # Its errors need not wait for the export.
    call = ModuleCall(module, *as_arguments(example_inputs))
    exporter = Exporter(call, name)
    # Many modules are a Sequential, and one that was trained further is still the same model.
    usual_id = id_from(f"{name}-{exporter.first_trace.structure[:6]}")
    model_id = asked.models[0].id if "id" in settings else usual_id
    shapes = [tuple(x.shape) for x in call.inputs.values()]
    file = _export(exporter, shapes, Path(asked.results, EXPORTS, model_id), "id" in settings)
    settings = sized_for(ExportedNetwork.of(file), shapes, settings | {"id": model_id})
    if gpu := next((x.device for x in call.inputs.values() if x.is_cuda), None):
        torch.cuda.synchronize(gpu)
        if (math := math_of(call)) != "tf32":  # A module in half precision is tuned in that.
            settings = {"math": math} | settings
        if gpu.index and not profile:
            settings = {"device": gpu.index} | settings
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        if {Eager.name, Compiled.name} & set(asked.backends):
            settings["module"] = Path(folder, "module.pickle")
            write_call(call, settings["module"])
        model = tune_and_load(config_for(str(file.path), settings), profile)
    dimensions = [x.dimensions for x in file.inputs]
    stand_in = checked = StandIn(model, file.path, call, exporter.example_result, dimensions)
    named = () if asked.math == "auto" else asked.math
    loosest = max(("fp16", *named), key=MATHS.index)  # Of those that a mix may hold.
    checked_as = parse_math(loosest if model.math == MIXED else model.math)
    if checked_as in EIGHT_BIT:
        # The example may be beyond the calibrated ranges. The tune has held the plan to the export
        # on the samples, so it is enough that the export is the module.
        export, checked_as = load(file.path, backend="cpu"), "fp32"
        checked = StandIn(export, file.path, call, exporter.example_result, dimensions)
    _check(checked, call, exporter.example_result, name, checked_as)
    return stand_in


def _unwrapped(module: nn.Module) -> nn.Module:
    """From inside `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if isinstance(module, torch.jit.ScriptModule):
        raise SourceError(
            "torch.export cannot trace TorchScript. Pass the module that it was made from, or a "
            "file from torch.onnx.export(module, example_inputs, file, dynamo=False)."
        )
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def _export(exporter: Exporter, shapes: list[Shape], folder: Path, replaces: bool) -> OnnxFile:
    """Unless it `replaces` the last, each has a folder of its own, so that its path stays true."""

    def write(path: Path) -> None:
        say(f"Exporting {exporter.name}")
        say(exporter.write(path))

    def stored(identity: str) -> OnnxFile:
        return exported_file(folder if replaces else folder / identity[:8], identity, write)

    file = stored(identity := exporter.first_trace.identity)
    if ExportedNetwork.of(file).takes(shapes):
        return file
    # An example of another size made it, and the module could be exported only for some sizes.
    return stored(digest([f"{identity} {shapes}".encode()]))


def _check(stand_in: StandIn, call: ModuleCall, example_result: Any, name: str, math: Math) -> None:
    inputs = list(call.inputs.values())
    args, kwargs = call.arguments([x.cpu() if stand_in.device == "cpu" else x for x in inputs])
    ours, theirs = (tensors_of(leaves(y)) for y in (stand_in(*args, **kwargs), example_result))
    for key, y in ours.items():
        theirs[key] = _zero_at_padding(theirs[key].cpu(), y.cpu(), inputs)
    if fault := difference(theirs, list(map(as_numpy, ours.values())), limit_for(call, math)):
        raise ExecutionError(
            f"On its example, the plan in {stand_in.math} is not {name}: {fault}. "
            + ("Report this." if math == "fp32" else 'Tune it with math="fp32".')
        )


def _zero_at_padding(theirs: Tensor, ours: Tensor, inputs: list[Tensor]) -> Tensor:
    """A packed call gives zeros where a mask has them."""
    for mask in (x.cpu() for x in inputs if x.ndim == 2 and not x.is_floating_point()):
        if (
            theirs.shape == ours.shape
            and ours.shape[:2] == mask.shape
            and not ours[mask == 0].any()
        ):
            theirs = theirs.index_put((mask == 0,), theirs.new_zeros(()))
    return theirs
