"""Every variant of attention_wgmma.cu, on random shapes with several tasks for each block."""

import random

import pytest
from support.boundaries import (
    assert_all_right,
    attention,
    boundary,
    causal_attention,
    faults,
    strided_attention,
    windowed_attention,
)

from tunebench.backends.cuda import CudaBackend
from tunebench.devices.cards import usable_cards
from tunebench.devices.opening import open_device
from tunebench.ir import ops
from tunebench.ir.graph import Tensor

pytestmark = pytest.mark.gpu


def padded(draw, head):
    return attention(draw(65, 600), heads=2, head=head, masked=draw(0, 1), groups=draw(1, 2))


def sliding(draw, head):
    return attention(draw(65, 600), heads=2, head=head, masked=True, window=draw(1, 200))


def packed(draw, head):
    spans = Tensor("spans", (length := draw(65, 600), 2), "int64", "spans")
    return boundary(ops.Attention(2, packed=True), (length, 6 * head), spans)


def causal(draw, head):
    return causal_attention(draw(65, 600), 2, draw(1, 2), head, depth=draw(0, 1) * draw(1, 300))


def biased(draw, head):
    return windowed_attention(2, 2, draw(65, 300), head, by_window=draw(0, 1), masked=draw(0, 1))


def two_sequences(draw, head):
    return strided_attention(1, draw(1, 300), draw(65, 600), head, 8 * draw(1, 16), draw(0, 1))


def on_wgmma(candidates):
    return [each for each in candidates if "wgmma" in each.name]


@pytest.mark.parametrize("math", ["fp16", "bf16"])
@pytest.mark.parametrize("make", [padded, sliding, packed, causal, biased, two_sequences])
def test_random_shapes(make, math):
    card, draw = usable_cards()[0], random.Random(f"{make.__name__} {math}").randint
    if card.capability != 90:
        pytest.skip(f"{card.name} has no wgmma")
    backend = CudaBackend(open_device(card, "sm90"))
    for batch in (1, 7, 150):
        under_test = make(draw, 16 * draw(1, 8))
        found = faults(backend, under_test, batch, math, on_wgmma)
        assert_all_right({(under_test.signature(), name): fault for name, fault in found.items()})
