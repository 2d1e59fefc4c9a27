"""Every candidate of both GPU backends against the float64 reference."""

from functools import cache
from itertools import islice

import numpy as np
import pytest
from boundaries import BOUNDARIES, assert_all_right, faults, product

from tunebench.backends import backend_class
from tunebench.devices.cards import usable_cards
from tunebench.devices.opening import open_device
from tunebench.devices.tiers import TIERS, missing_math, runs_on
from tunebench.graph import ops
from tunebench.graph.precision import MATHS

pytestmark = pytest.mark.gpu


@cache
def backend_at(name, tier, math):
    card = usable_cards()[0]
    if tier != "auto" and not runs_on(TIERS[tier], card.capability):
        pytest.skip(f"{card.name} cannot run {tier}")
    if reason := missing_math(card.target(tier).tier).get(math):
        pytest.skip(reason)
    return backend_class(name)(open_device(card, tier))


@pytest.mark.parametrize("math", MATHS)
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


@pytest.mark.parametrize("math", MATHS)
@pytest.mark.parametrize(
    "name",
    [
        "conv 3x3 with residual",
        "conv stem",
        "conv with pool",
        "linear gelu",
        "linear with residual",
        "linear last",
        "layer norm",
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
    rng, math = np.random.default_rng(seed), MATHS[seed % 4]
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
