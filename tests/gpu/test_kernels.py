"""Every candidate of both GPU backends against the float64 reference."""

import random
from functools import cache
from itertools import islice

import numpy as np
import pytest
from support.boundaries import (
    BOUNDARIES,
    UNSCALED_MATHS,
    assert_all_right,
    attention,
    boundary,
    faults,
    lstm,
    matmul_shape,
    one_of_each_technique,
    product,
    strided_attention_shape,
)

from tunebench.backends import backend_class
from tunebench.devices.cards import usable_cards
from tunebench.devices.opening import open_device
from tunebench.devices.tiers import TIERS, missing_math, runs_on
from tunebench.ir import ops

pytestmark = pytest.mark.gpu


@cache
def backend_at(name, tier, math):
    card = usable_cards()[0]
    if tier != "auto" and not runs_on(TIERS[tier], card.capability):
        pytest.skip(f"{card.name} cannot run {tier}")
    if reason := missing_math(card.target(tier)).get(math):
        pytest.skip(reason)
    return backend_class(name)(open_device(card, tier))


@pytest.mark.parametrize("math", UNSCALED_MATHS)
@pytest.mark.parametrize("tier", ["auto", "sm80", "sm75"])
def test_own_kernels(tier, math):
    backend = backend_at("cuda", tier, math)
    found = {
        (name, k): v
        for name, make in BOUNDARIES.items()
        for k, v in faults(backend, make(), 3, math).items()
    }
    assert {name for name, _ in found} == set(BOUNDARIES)
    assert_all_right(found)


@pytest.mark.parametrize("math", UNSCALED_MATHS)
@pytest.mark.parametrize(
    "name",
    [
        "conv 3x3 with residual",
        "conv stem",
        "conv into float32",
        "conv depthwise",
        "conv grouped and dilated",
        "conv with pool",
        "linear gelu",
        "linear with residual",
        "linear last",
        "lstm",
    ],
)
def test_library(name, math):
    backend = backend_at("library", "auto", math)
    assert_all_right(faults(backend, BOUNDARIES[name](), 3, math))


def test_library_attention():
    assert_all_right(
        faults(backend_at("library", "auto", "fp16"), BOUNDARIES["attention"](), 3, "fp16")
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(seed):
    rng, math = np.random.default_rng(seed), UNSCALED_MATHS[seed % 4]
    for _ in range(4):
        window, stride = (tuple(map(int, rng.integers(1, top, 2))) for top in (5, 4))
        padding = tuple(int(rng.integers(0, size // 2 + 1)) for size in window)
        channels, columns = map(int, rng.choice([8, 24, 32, 64, 72, 130], 2))
        op = ops.Conv(columns, window, stride, padding, "relu")
        shape = *map(int, rng.integers(5, 40, 2)), channels
        under_test, batch = (
            product(op, shape, residual=bool(rng.integers(2))),
            int(rng.integers(1, 6)),
        )
        found = faults(
            backend_at("cuda", "auto", math), under_test, batch, math, lambda all: islice(all, 12)
        )
        assert_all_right({(op, shape, name): fault for name, fault in found.items()})


def halo_shape(draw, math):
    """A convolution whose cells have a size that conv_halo takes."""
    window, stride = (draw(2, 7), draw(2, 7)), (draw(1, 3), draw(1, 2))
    channels = 2 ** draw(4, 6) // stride[1] // (4 if math == "tf32" else 2)
    padding = draw(0, window[0] // 2), draw(0, window[1] // 2)
    op = ops.Conv(32 * draw(1, 2), window, stride, padding, "relu")
    return product(op, (draw(7, 40), stride[1] * draw(7, 30), channels), residual=draw(0, 1))


def strip_shape(draw, math):
    op = ops.Conv(4 * draw(1, 20), (1, draw(24, 90)), (1, draw(1, 5)), (0, 0), "abs", draw(1, 4))
    return product(op, (draw(1, 3), draw(200, 4000), draw(1, 3)))


def linear_shape(draw, math):
    op, depth = ops.Linear(draw(1, 300), "gelu"), draw(1, 80) * 2 ** draw(0, 3)
    return product(op, (draw(1, 150), depth), residual=draw(0, 1))


def layer_norm_shape(draw, math):
    width = draw(4, 1100)
    return boundary(ops.LayerNorm(1e-5), (draw(1, 50), width), scale=(width,), shift=(width,))


def attention_shape(draw, math):
    return attention(draw(1, 300), heads=draw(1, 4), head=16 * draw(1, 8), masked=draw(0, 1))


def lstm_shape(draw, math):
    return lstm(draw(1, 30), width=4 * draw(1, 20), hidden=32 * draw(1, 4), layers=draw(1, 2))


@pytest.mark.parametrize(
    ("make", "math"),
    [
        (halo_shape, "tf32"),
        (halo_shape, "fp16"),
        (strip_shape, "fp32"),
        (linear_shape, "tf32"),
        (linear_shape, "fp16"),
        (layer_norm_shape, "fp16"),
        (attention_shape, "fp32"),
        (attention_shape, "fp16"),
        (strided_attention_shape, "fp32"),
        (strided_attention_shape, "tf32"),
        (strided_attention_shape, "fp16"),
        (matmul_shape, "tf32"),
        (matmul_shape, "fp16"),
        (lstm_shape, "fp32"),
    ],
)
def test_random_shapes_of_each_family(make, math):
    draw = random.Random(f"{make.__name__} {math}").randint
    for _ in range(6):
        under_test, backend = make(draw, math), backend_at("cuda", "auto", math)
        found = faults(backend, under_test, draw(1, 5), math, one_of_each_technique)
        assert_all_right({(under_test.signature(), name): fault for name, fault in found.items()})
