"""Which products the persistent kernel takes, and that what it is launched with holds together."""

import random
import re
from math import erfc, sqrt

import numpy as np
import pytest
from support.boundaries import product
from support.persistent import conv_shape, gated_shape, hopper, linear_shape, persistent

from tunebench.backends.cuda import own_candidates
from tunebench.backends.cuda.techniques.conv_persistent import Sharing, schedules
from tunebench.backends.cuda.tiling import Product
from tunebench.devices.compiler import INCLUDE
from tunebench.ir import ops
from tunebench.ir.problem import Layout, Problem


def linear(op, rows, depth):
    return Problem.derive(op, (Layout((1, rows, depth), "float16"),), "float16", "fp16")


def default(problem):
    return next(own_candidates(problem, hopper()))


@pytest.mark.parametrize(("rows", "kernel"), [(128, "conv_wgmma"), (4096, "conv_persistent")])
def test_it_is_the_default_only_for_many_tiles(rows, kernel):
    assert default(linear(ops.Linear(768), rows, 3072)).kernels[0].source.stem == kernel


@pytest.mark.parametrize("rows", [4096, 6304])
def test_the_default_tile_fills_its_last_wave(rows):
    problem = linear(ops.Linear(768), rows, 3072)
    (chosen,) = (
        x for x in schedules(Product(problem, hopper())) if x.name == default(problem).name
    )
    assert rows * 768 > 0.9 * chosen.waves * 132 * chosen.tile_m * chosen.tile_n


@pytest.mark.parametrize(("rows", "channels", "kernels"), [(48, 256, 3), (2048, 2048, 2)])
def test_a_gate_over_many_tiles_needs_no_kernel_of_its_own(rows, channels, kernels):
    op = ops.Linear(channels, eps=1e-5, gated=True)
    assert len(default(linear(op, rows, 4096)).kernels) == kernels


def test_most_of_a_search_goes_to_the_tiles_that_apply_the_gate():
    problem = linear(ops.Linear(8192, eps=1e-5, gated=True), 512, 2048)
    tried = [each.name for each in own_candidates(problem, hopper())][:12]
    assert "norm+cooperative_128x256_shared_pixels" in tried
    assert 0 < sum(name.endswith("+gate") for name in tried) < 6


@pytest.mark.parametrize(
    "make",
    [
        lambda: product(ops.Linear(60), (900, 64)),
        lambda: product(ops.Linear(64), (900, 60)),
        lambda: product(ops.Linear(64), (900, 64), last=True),
        lambda: product(ops.Conv(64, (1, 3), pool=2), (30, 32, 64)),
    ],
    ids=["unaligned output", "unaligned input", "wider output", "pool"],
)
def test_what_it_cannot_do_is_declined(make):
    assert persistent(make().problem(8, "fp16"), multiprocessors=4) == []


@pytest.mark.parametrize("math", ["fp16", "tf32"])
@pytest.mark.parametrize("make", [linear_shape, conv_shape, gated_shape])
def test_every_schedule_covers_its_product_and_fits_the_card(make, math):
    draw = random.Random(0).randint
    for _ in range(20):
        target = hopper(draw(1, 20))
        whole = Product(make(draw).problem(draw(1, 9), math), target)
        found = list(schedules(whole))
        assert len({each.name for each in found}) == len(found) > 0
        for each in found:
            geometry = each.geometry()
            assert geometry.shared_bytes <= target.shared_bytes
            assert np.prod(geometry.grid) <= target.multiprocessors
            down, across = (1 + (each.sharing == x) for x in (Sharing.FILTERS, Sharing.PIXELS))
            assert each.rows * down * each.tile_m >= whole.rows
            assert each.columns * across * each.tile_n >= whole.op.channels
            # A stage is handed back only once the next is in use.
            assert each.stages >= min(2, each.waves * each.window.slabs)
            if each.filters_stay:
                assert each.stages % each.window.slabs == each.clusters % each.columns == 0


def test_the_short_gelu_is_as_close_as_it_says():
    source = (INCLUDE / "numbers.cuh").read_text().split("float short_gelu")[1].split("return")[0]
    x = np.concatenate([np.linspace(-12, 12, 20001), [-1e30, -1e3, 1e3, 1e30]])
    values = {"x": x, "fabsf": np.abs}
    for name, formula in re.findall(r"const float (\w+) = (.+);", source):
        values[name] = eval(re.sub(r"(?<=\d)f", "", formula), values)
    short = np.maximum(x, 0) - values["a"] * np.exp2(values["log_tail"])
    assert np.abs(short - [v * erfc(-v / sqrt(2)) / 2 for v in x]).max() < 1e-6
