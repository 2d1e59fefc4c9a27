"""The PyTorch peers on the CPU. tests/gpu has their graphs."""

import numpy as np
import pytest
from support.boundaries import BOUNDARIES
from support.heads import HEADS
from support.tiny import cli, timings, tune, write_config

from tunebench.devices.cpu import Cpu
from tunebench.engines.base import Commission
from tunebench.frontends import open_network
from tunebench.ir import ops
from tunebench.ir.graph import Graph, Port
from tunebench.ir.precision import PRECISIONS
from tunebench.measure.case import Case
from tunebench.measure.oracle import Oracle

# Only ONNX models, which PyTorch declines, have the general operations in full.
GENERAL = ops.Map, ops.Reduce, ops.Softmax, ops.Resample, ops.MatMul
BUILT_IN = [
    name
    for name, make in BOUNDARIES.items()
    if not isinstance(make().op, GENERAL)
    and name not in ("recurrence", "conv depthwise", "conv grouped and dilated", "attention packed")
]


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_operation_matches_the_reference(name, monkeypatch):
    from tunebench.engines.pytorch.decoder import TorchDecoder
    from tunebench.engines.pytorch.model import TorchModel

    only = BOUNDARIES[name]()
    inputs = tuple(Port(x, x.shape) for x in only.inputs)
    graph = Graph(inputs, (only,), Port(only.output, only.output.shape))
    if graph.state:  # A decoder's layer, with no whole decoder around it.
        monkeypatch.setattr(TorchModel, "kinds", TorchDecoder.kinds)
    case = Case(Oracle.of_model(graph), Cpu(), 3, "fp32", PRECISIONS["fp32"].boundary_error)
    runner = TorchModel(Commission(graph, 3, "fp32", Cpu(), case.inputs, case.output), 1).eager()

    assert case.fault(case.deviation_of(lambda: runner.collect(runner.launch))) is None
    assert case.intact()
    assert np.isnan(case.deviation_of(lambda: runner.collect(lambda: None)).relative)


@pytest.mark.parametrize("name", HEADS)
def test_each_head_matches_the_reference(tmp_path, name):
    from tunebench.engines.pytorch.decoder import TorchDecoder
    from tunebench.engines.pytorch.model import TorchModel

    folder, x = HEADS[name](tmp_path)
    network = open_network(str(folder))
    graph = network.graph(network.workload_of([x.shape]))
    case = Case(Oracle.of_model(graph), Cpu(), 3, "fp32", PRECISIONS["fp32"].model_error)
    commission = Commission(graph, 3, "fp32", Cpu(), case.inputs, case.output)
    runner = (TorchDecoder if graph.state else TorchModel)(commission, 1).eager()

    assert case.fault(case.deviation_of(lambda: runner.collect(runner.launch))) is None


def test_both_peers_are_measured_beside_the_plan(tmp_path):
    done = tune(tmp_path, backends=["cpu", "torch", "torch-compile"])
    rows = timings(tmp_path).filter(boundary="model", status="ok")

    assert set(rows.select("backend", "backend_active", "device_active", "candidate").rows()) == {
        ("torch", "torch", "cpu", "eager"),
        ("torch-compile", "torch-compile", "cpu", "inductor"),
        ("plan", "plan", "cpu", "default"),
        ("plan", "plan", "cpu", "tuned"),
    }
    assert "Against the peers" in done.stdout
    assert "Up to date" in tune(tmp_path, backends=["cpu", "torch", "torch-compile"]).stdout


def test_a_model_that_ran_uncompiled_is_not_filed_as_compiled(tmp_path):
    config = write_config(tmp_path, backends=["torch-compile"])
    done = cli("tune", "--config", config, TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "ran the model uncompiled" in done.stderr
