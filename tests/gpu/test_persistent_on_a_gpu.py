"""The persistent product on random shapes, with each block walking over many tiles."""

import random

import pytest
from support.boundaries import assert_all_right, faults
from support.persistent import conv_shape, gated_shape, linear_shape, persistent

from tunebench.backends.cuda import CudaBackend
from tunebench.backends.cuda.techniques import conv_persistent
from tunebench.devices.cards import usable_cards
from tunebench.devices.opening import open_device

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def backend():
    if (card := usable_cards()[0]).capability != 90:
        pytest.skip(f"{card.name} is no Hopper")
    return CudaBackend(open_device(card))


@pytest.mark.parametrize("math", ["fp16", "bf16", "tf32"])
@pytest.mark.parametrize("make", [linear_shape, conv_shape, gated_shape])
def test_random_shapes(backend, make, math):
    draw = random.Random(f"{make.__name__} {math}").randint
    for multiprocessors in (2, 6, 14):
        under_test, batch = make(draw), draw(1, 7)
        candidates = persistent(under_test.problem(batch, math), multiprocessors)
        assert_all_right(faults(backend, under_test, batch, math, lambda _, own=candidates: own))


def test_tiles_in_bands(backend, monkeypatch):
    monkeypatch.setattr(conv_persistent, "CACHED_FILTER_BYTES", 0)
    monkeypatch.setattr(conv_persistent, "BAND_HEIGHT", 3)
    under_test = linear_shape(random.Random(0).randint)
    candidates = persistent(under_test.problem(11, "fp16"), multiprocessors=6)
    assert_all_right(faults(backend, under_test, 11, "fp16", lambda _: candidates))
