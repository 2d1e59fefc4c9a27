"""Random shapes for the kernels that normalise, pool and move, on the emulator and on a GPU."""

import random

import numpy as np
import pytest
from support.boundaries import (
    SHAPES_OF_PASSES,
    assert_all_right,
    concatenation,
    faults,
    group_norm,
    squeeze_excite,
)
from support.doubles.emulator import EmulatedGpu, needs_the_emulator

from tunebench.backends.base import Site, Storage
from tunebench.backends.cuda import CudaBackend, own_candidates
from tunebench.backends.cuda.mapping import MOST_PARTS
from tunebench.devices.cards import usable_cards
from tunebench.devices.opening import open_device
from tunebench.devices.tiers import SHARED_BYTES, Target
from tunebench.ir.reference import exact_boundary


def check_random_shapes(device, make, math, choose):
    draw = random.Random(f"{make.__name__} {math}").randint
    for _ in range(4):
        under_test = make(draw, math)
        found = faults(CudaBackend(device), under_test, draw(1, 3), math, choose)
        assert_all_right({(under_test.signature(), name): fault for name, fault in found.items()})


@pytest.mark.slow
@needs_the_emulator
@pytest.mark.parametrize(("math", "tier"), [("fp16", 75), ("fp32", 80)])
@pytest.mark.parametrize("make", SHAPES_OF_PASSES)
def test_random_shapes_on_the_emulator(make, math, tier):
    check_random_shapes(EmulatedGpu(tier), make, math, lambda every: list(every)[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("math", ["fp16", "fp32"])
@pytest.mark.parametrize("make", SHAPES_OF_PASSES)
def test_random_shapes_on_a_gpu(make, math):
    check_random_shapes(open_device(usable_cards()[0]), make, math, list)


@pytest.mark.parametrize("tier", [75, 90])
@pytest.mark.parametrize("batch", [1, 300])
def test_the_widest_that_the_rules_make_have_a_candidate(tier, batch):
    target = Target(tier, tier, 132, SHARED_BYTES[tier])
    widest = group_norm(4, 8 * 1023, 8), group_norm(4, 1024, 1), group_norm(4, 20000, 10000)
    for each in (*widest, squeeze_excite(4, 511, 1024), squeeze_excite(1, 20000, 3)):
        assert any(own_candidates(each.problem(batch, "fp16"), target))


def test_one_large_image_has_a_tile_for_every_multiprocessor():
    target, image = Target(90, 90, 132, SHARED_BYTES[90]), group_norm(512**2, 128, 32)
    default, *_ = own_candidates(image.problem(1, "fp16"), target)
    assert default.name == "two_launches_512x1_t256"


@pytest.mark.slow
@needs_the_emulator
def test_more_tiles_than_usual_are_added_up():
    gpu = EmulatedGpu(multiprocessors=132)
    for each in (group_norm(66000, 32, 4), squeeze_excite(66000, 32, 5)):
        found = faults(CudaBackend(gpu), each, 1, "fp32", lambda every: [next(every)])
        assert_all_right(found)
        assert all(name.startswith("two_launches_64x1") for name in found)


@needs_the_emulator
def test_a_concatenation_of_more_parts_than_one_expression_takes():
    under_test = concatenation(2, *[8] * (MOST_PARTS + 6))
    found = faults(CudaBackend(EmulatedGpu()), under_test, 2, "fp16", lambda every: [next(every)])
    assert_all_right(found)


@needs_the_emulator
def test_a_large_offset_does_not_cancel_the_variance_of_a_group():
    gpu, under_test = EmulatedGpu(), group_norm(200, 16, 2)
    problem = under_test.problem(1, "fp32")
    x = np.random.default_rng(0).normal(1000, 1, problem.x.shape).astype(np.float32)
    y = gpu.allocate(problem.output.nbytes)
    first, *_ = own_candidates(problem, gpu.target)
    first.bind(Site("x", problem, (gpu.upload(x),), y, under_test.weights, Storage(gpu)))()
    wanted = exact_boundary(under_test, [x])
    np.testing.assert_allclose(gpu.read(y, problem.output), wanted, atol=1e-3)
