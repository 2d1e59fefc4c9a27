"""Depthwise, grouped, dilated and folded convolutions against the float64 reference."""

import random
from itertools import islice

import pytest
from support.boundaries import UNSCALED_MATHS, assert_all_right, faults
from support.convolutions import CHOSEN, depthwise_shape, grouped_shape, odd_shape, stem_shape

from tunebench.backends import backend_class
from tunebench.devices.cards import usable_cards
from tunebench.devices.opening import open_device
from tunebench.devices.tiers import missing_math

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("math", UNSCALED_MATHS)]


@pytest.fixture
def backend(math):
    device = open_device(usable_cards()[0])
    if reason := missing_math(device.target).get(math):
        pytest.skip(reason)
    return backend_class("cuda")(device)


def first_eight(candidates):
    return islice(candidates, 8)


@pytest.mark.parametrize("name", CHOSEN)
def test_chosen_shapes(backend, name, math):
    assert_all_right(faults(backend, CHOSEN[name](), 3, math, first_eight))


@pytest.mark.parametrize("make", [depthwise_shape, grouped_shape, odd_shape, stem_shape])
def test_random_shapes(backend, make, math):
    draw = random.Random(f"{make.__name__} {math}").randint
    for _ in range(4):
        under_test = make(draw, math)
        found = faults(backend, under_test, draw(1, 40), math, first_eight)
        assert_all_right({(under_test.signature(), name): fault for name, fault in found.items()})
