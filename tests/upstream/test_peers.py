"""The PyTorch peers on the CPU. tests/gpu has their graphs."""

import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from support.boundaries import BOUNDARIES
from support.heads import HEADS
from support.saved import save_folder
from support.tiny import cli, full_report, timings, tune, write_config

from tunebench.config.settings import Budget, Settings
from tunebench.devices.cpu import Cpu
from tunebench.engines.base import Commission, Subject
from tunebench.engines.pytorch import WITH_LAYERS, Eager
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir import ops
from tunebench.ir.graph import Graph, Port
from tunebench.ir.precision import PRECISIONS
from tunebench.measure.case import Case
from tunebench.measure.oracle import Oracle


def has_a_layer(boundary):
    """Whether a ResNet, a speaker model or a decoder that PyTorch takes could hold it."""
    op = boundary.op
    if isinstance(op, ops.Attention):
        return bool(op.length) and not (op.depth and len(boundary.inputs) == 2)
    if isinstance(op, ops.TokenEmbedding):
        return not op.positioned
    is_plain = getattr(op, "activation", "none") in PLAIN_ACTIVATIONS
    is_grouped = isinstance(op, ops.Conv) and op.options
    return isinstance(op, (*WITH_LAYERS, ops.LastToken)) and is_plain and not is_grouped


PLAIN_ACTIVATIONS = "none", "relu", "leaky_relu", "abs", "log_softmax"
BUILT_IN = [
    name for name, make in BOUNDARIES.items() if has_a_layer(make()) and name != "recurrence"
]


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_operation_matches_the_reference(name, monkeypatch):
    from tunebench.engines.pytorch.decoder import TorchDecoder
    from tunebench.engines.pytorch.layered import LayeredModel

    only = BOUNDARIES[name]()
    inputs = tuple(Port(x, x.shape) for x in only.inputs)
    graph = Graph(inputs, (only,), Port(only.output, only.output.shape))
    if graph.state:  # A decoder's layer, with no whole decoder around it.
        monkeypatch.setattr(LayeredModel, "kinds", TorchDecoder.kinds)
    case = Case(Oracle.of_model(graph), Cpu(), 3, "fp32", PRECISIONS["fp32"].boundary_error)
    runner = LayeredModel(Commission(graph, 3, "fp32", Cpu(), case.inputs, case.output), 1).eager()

    assert case.fault(case.deviation_of(lambda: runner.collect(runner.launch))) is None
    assert case.intact()
    assert np.isnan(case.deviation_of(lambda: runner.collect(lambda: None)).relative)


def test_a_graphed_variant_keeps_the_weights_that_its_graph_reads(monkeypatch):
    import torch

    from tunebench.engines.pytorch.module import ModuleModel

    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: None))
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    graph = open_network("builtin://resnet18").graph(Workload(image_size=(8, 8)))
    inputs, output = (
        Cpu().allocate(port.tensor.layout(1, "fp32").nbytes)
        for port in (*graph.inputs, graph.output)
    )
    weights = []

    class Scaling(torch.nn.Linear):
        def forward(self, **given):
            weights.append(weakref.ref(self.weight))
            return self.weight * 2

    commission = Commission(graph, 1, "fp32", Cpu(), (inputs,), output)
    runner = ModuleModel(commission, 1, Scaling(1, 1)).eager(graphed=True)
    gc.collect()
    assert runner.replays_a_graph
    assert weights[-1]() is not None


def assert_pytorch_matches(network, workload, batch=3):
    graph = network.graph(workload)
    assert Eager.declines(Subject(graph, workload, None, network.upstream), batch) is None
    case = Case(Oracle.of_model(graph), Cpu(), batch, "fp32", PRECISIONS["fp32"].model_error)
    given = case.inputs, case.output, None, network.upstream
    peer = Eager(Settings(1, Budget(), ()))
    runner = peer.variants(Commission(graph, batch, "fp32", Cpu(), *given))["eager"]()

    assert case.fault(case.deviation_of(lambda: runner.collect(runner.launch))) is None
    assert case.intact()
    assert np.isnan(case.deviation_of(lambda: runner.collect(lambda: None)).relative)


@pytest.mark.parametrize("name", [name for name in HEADS if not name.endswith(("pool", "map"))])
def test_each_head_matches_the_reference(tmp_path, name):
    folder, x = HEADS[name](tmp_path)
    network = open_network(str(folder))
    assert_pytorch_matches(network, network.workload_of([x.shape]))


@pytest.mark.parametrize(
    ("pool", "classes"), [("max", 0), ("avgmax", 5), ("catavgmax", 5), ("avg", 0), ("", 0)]
)
def test_timms_own_resnet_runs_with_each_pool(tmp_path, pool, classes):
    import timm

    model = timm.create_model("resnet18", global_pool=pool, num_classes=classes)
    tensors = {name: x.numpy() for name, x in model.state_dict().items()}
    config = {"architecture": "resnet18", "global_pool": pool, "num_classes": classes}
    network = open_network(str(save_folder(tmp_path, tensors, config)))
    assert network.upstream
    assert_pytorch_matches(network, Workload(image_size=(32, 32)))


@pytest.mark.parametrize(
    ("name", "workload"),
    [
        ("resnet18", Workload(image_size=(32, 32))),
        ("minilm", Workload(8)),
        ("vit-base", Workload()),
    ],
)
def test_a_built_in_model_runs_as_upstreams_module(name, workload):
    network = open_network(f"builtin://{name}")
    assert network.upstream
    assert_pytorch_matches(network, workload, batch=1)


def test_both_peers_are_measured_beside_the_plan(tmp_path):
    tune(tmp_path, backends=["cpu", "torch", "torch-compile"])
    rows = timings(tmp_path).filter(boundary="model", status="ok")

    assert set(rows.select("backend", "backend_active", "device_active", "candidate").rows()) == {
        ("torch", "torch", "cpu", "eager"),
        ("torch-compile", "torch-compile", "cpu", "inductor"),
        ("plan", "plan", "cpu", "default"),
        ("plan", "plan", "cpu", "tuned"),
    }
    assert "Against the peers" in full_report(tmp_path)
    assert "Up to date" in tune(tmp_path, backends=["cpu", "torch", "torch-compile"]).stdout


def test_a_model_that_ran_uncompiled_is_not_filed_as_compiled(tmp_path):
    config = write_config(tmp_path, backends=["torch-compile"])
    done = cli("tune", "--config", config, TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "ran the model uncompiled" in done.stderr
