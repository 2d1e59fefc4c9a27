"""The kernels' own source, run on the CPU. tests/gpu runs every candidate on a real card."""

import pytest
from boundaries import BOUNDARIES, assert_all_right, faults
from doubles.emulator import EmulatedGpu, compiler_works

from tunebench.backends.cuda import CudaBackend

pytestmark = pytest.mark.skipif(not compiler_works(), reason="needs g++ 12 or later")


def one_of_each_technique(candidates):
    """Each variant costs a second to build."""
    chosen = {}
    for candidate in candidates:
        chosen.setdefault((candidate.kernels[0].source, "split_k" in candidate.name), candidate)
    return chosen.values()


@pytest.mark.parametrize("math", ["fp32", "fp16"])
@pytest.mark.parametrize("name", BOUNDARIES)
def test_kernels_match_the_reference(name, math):
    backend = CudaBackend(EmulatedGpu())
    assert_all_right(faults(backend, BOUNDARIES[name](), 2, math, one_of_each_technique))


@pytest.mark.parametrize("math", ["tf32", "bf16"])
@pytest.mark.parametrize("name", ["conv 3x3 with residual", "attention masked"])
def test_the_other_tensor_core_types_match_the_reference(name, math):
    backend = CudaBackend(EmulatedGpu())
    assert_all_right(faults(backend, BOUNDARIES[name](), 2, math, one_of_each_technique))


def test_both_layouts_of_the_lstm_fit_and_match_on_sm75():
    def by_lanes(candidates):
        return {candidate.name.partition("_s")[0]: candidate for candidate in candidates}.values()

    found = faults(CudaBackend(EmulatedGpu(tier=75)), BOUNDARIES["lstm"](), 1, "fp32", by_lanes)
    assert_all_right(found)
    assert any(name.startswith("persistent_l2") for name in found)
