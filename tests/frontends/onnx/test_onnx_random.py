"""Random graphs against ONNX Runtime.

RANDOM_MODELS=5000 tries more. About one in a thousand then rounds a tie the other way, as in
trunc(tanh(9)), which is no fault.
"""

import os

import numpy as np
import onnx
import pytest
from support.boundaries import assert_all_right, faults
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.random_models import Draft

import tunebench
from tunebench.backends.cpu import CpuBackend
from tunebench.backends.cuda import CudaBackend, own_candidates
from tunebench.devices.cpu import Cpu
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload, dimensions_from

COUNT = int(os.environ.get("RANDOM_MODELS", "100"))


def imported(draft, folder):
    """Its path, its graph and its dimensions. Where items mix, the batch is one of those."""
    onnx.save(draft.model(), path := folder / "random.onnx")
    network = open_network(str(path))
    if not draft.dynamic or network.graph().batched:
        return path, network.graph(), {}
    sizes = {"batch": draft.batch}
    return path, network.graph(Workload(dimensions=dimensions_from(sizes))), sizes


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_model_is_right_and_can_be_tuned(seed, tmp_path):
    path, graph, sizes = imported(draft := Draft(seed), tmp_path)
    model = tunebench.load(path, backend="cpu", dimensions=sizes)
    found = model(*(draft.values[x] for x in draft.inputs))
    for name in draft.outputs:
        ours, theirs = found[name] if draft.outputs[1:] else found, draft.values[name]
        slack = 2e-4 * max(1, np.abs(theirs).max())
        np.testing.assert_allclose(ours, np.atleast_1d(theirs), atol=slack, strict=True)

    for boundary in graph.boundaries:
        assert_all_right(faults(CpuBackend(Cpu()), boundary, 3, "fp32"))
        for math in ("fp32", "fp16"):
            assert any(own_candidates(boundary.problem(3, math), EmulatedGpu().target))


@pytest.mark.slow
@needs_the_emulator
@pytest.mark.parametrize("seed", range(COUNT // 25))
def test_the_kernels_of_a_random_model_match_the_reference(seed, tmp_path):
    backend, math = CudaBackend(EmulatedGpu()), ("fp32", "fp16")[seed % 2]
    for boundary in imported(Draft(seed), tmp_path)[1].boundaries:
        assert_all_right(faults(backend, boundary, 3, math, lambda each: [next(each)]))
