"""Depthwise, grouped, dilated and folded convolutions, on the CPU emulator."""

import random

import pytest
from support.boundaries import assert_all_right, faults, one_of_each_technique
from support.convolutions import (
    CHOSEN,
    convolution,
    depthwise_shape,
    grouped_shape,
    odd_shape,
    stem_shape,
)
from support.doubles.emulator import EmulatedGpu, needs_the_emulator

from tunebench.backends.base import Storage
from tunebench.backends.cuda import CudaBackend, named, own_candidates, products
from tunebench.devices.tiers import SHARED_BYTES, Target

EVERY_TIME = ("depthwise with residual", "groups of four")


@needs_the_emulator
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in EVERY_TIME else pytest.mark.slow) for x in CHOSEN]
)
def test_chosen_shapes_match_the_reference(name):
    backend = CudaBackend(EmulatedGpu())
    assert_all_right(faults(backend, CHOSEN[name](), 2, "fp16", one_of_each_technique))


@needs_the_emulator
@pytest.mark.slow
@pytest.mark.parametrize(("math", "tier"), [("fp16", 75), ("bf16", 80), ("tf32", 80), ("fp32", 80)])
@pytest.mark.parametrize("make", [depthwise_shape, grouped_shape, stem_shape])
def test_random_shapes_match_the_reference(make, math, tier):
    rng = random.Random(f"{make.__name__} {math} {tier}")

    def any_of_each_source(candidates):
        shuffled = rng.sample(candidates := list(candidates), len(candidates))
        return {each.kernels[0].source: each for each in shuffled}.values()

    for _ in range(3):
        under_test, backend = make(rng.randint, math), CudaBackend(EmulatedGpu(tier))
        found = faults(backend, under_test, 2 * rng.randint(1, 2), math, any_of_each_source)
        assert_all_right({(under_test.signature(), name): fault for name, fault in found.items()})


@needs_the_emulator
def test_depthwise_filters_are_packed_anew_for_a_size_with_other_cells(monkeypatch):
    backend = CudaBackend(EmulatedGpu())
    shared = Storage(backend.device)
    monkeypatch.setattr("support.boundaries.Storage", lambda _: shared)

    def first_on_mma(candidates):
        return [each for each in candidates if each.name.startswith("depthwise_mma")][:1]

    for side in (6, 2):  # The second has one column of output.
        under_test = convolution((side, side, 16), 3, stride=2, groups=16)
        assert_all_right(faults(backend, under_test, 2, "fp16", first_on_mma))


def names_for(under_test, batch=32, math="fp16", tier=90):
    target = Target(tier, tier, 132, SHARED_BYTES[tier])
    return [each.name for each in own_candidates(under_test.problem(batch, math), target)]


@pytest.mark.parametrize("tier", [75, 90])
def test_large_work_goes_to_the_tensor_cores_by_default(tier):
    depthwise = convolution((56, 56, 96), 7, groups=96)
    grouped = convolution((14, 14, 512), 3, groups=32)
    dilated = convolution((33, 33, 2048), 3, dilation=12, channels=256)
    assert names_for(depthwise, tier=tier)[0].startswith("depthwise_mma")
    assert names_for(grouped, tier=tier)[0].startswith("patches")
    assert names_for(dilated, tier=tier)[0].startswith("mma")


@needs_the_emulator
@pytest.mark.slow
@pytest.mark.parametrize("math", ["fp16", "tf32"])
def test_folded_odd_channels_match_the_reference(math):
    draw, folded = random.Random(math).randint, 0

    def first_folded(candidates):
        return [each for each in candidates if each.name.startswith("folded_mma")][:1]

    for _ in range(8):
        found = faults(CudaBackend(EmulatedGpu()), odd_shape(draw, math), 2, math, first_folded)
        folded += len(found)
        assert not any(found.values())
    assert folded >= 4


def test_a_borrowed_pick_gives_way_only_where_its_tiles_fill_the_card_badly():
    target, under_test = Target(90, 90, 132, SHARED_BYTES[90]), convolution((14, 14, 256), 3)

    def at(batch, name):
        return products.refitted(under_test.problem(batch, "fp16"), target, name)

    assert at(31, "cooperative_128x128") == "cooperative_128x128"
    assert at(16, "cooperative_128x128") == "pingpong_128x64"  # 50 tiles become 100.
    assert at(16, "wgmma_64x32_s8") == "wgmma_64x32_s8"


def test_a_wide_pixel_never_spans_two_items():
    whole, straddling = (names_for(convolution((n, 7, 26), 1)) for n in (8, 7))
    assert [x for x in whole if "folded" in x] and not [x for x in straddling if "folded" in x]


@pytest.mark.parametrize("name", CHOSEN)
def test_each_listed_convolution_is_found_by_its_name_alone(name):
    target, problem = Target(90, 90, 132, SHARED_BYTES[90]), CHOSEN[name]().problem(32, "fp16")
    listed = [
        x for x in own_candidates(problem, target) if x.kernels[0].source.stem != "conv_grouped"
    ]
    for each in listed[::3]:
        assert [x.kernels for x in named(problem, target, each.name)] == [each.kernels]


@pytest.mark.parametrize("name", CHOSEN)
def test_names_are_distinct_and_fp32_stays_off_the_tensor_cores(name):
    names = names_for(CHOSEN[name]())
    assert len(set(names)) == len(names)
    exact = names_for(CHOSEN[name](), math="fp32")
    assert exact and not [x for x in exact if "mma" in x or "patches" in x]


@pytest.mark.parametrize(("groups", "kind"), [(32, "depthwise"), (4, "grouped")])
def test_the_candidates_that_the_first_release_picked_are_still_offered(groups, kind):
    names = names_for(convolution((14, 14, 32), 3, groups=groups))
    assert {f"{kind}_p{pixels}" for pixels in (1, 2, 4)} <= set(names)
