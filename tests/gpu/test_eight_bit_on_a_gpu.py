"""int8 and fp8: every candidate at every tier, and a whole tune."""

import random

import numpy as np
import pytest
from support.boundaries import assert_all_right, faults, product
from support.eight_bit import TYPES, Calibrated, distance, products, resnet_entry, scaled, writers
from support.encoders import padded_text
from support.persistent import persistent
from support.tiny import images, timings, tune
from test_kernels import backend_at

import tunebench
from tunebench.devices.cpu import Cpu
from tunebench.ir import ops

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("math", TYPES)]


@pytest.mark.parametrize("tier", ["auto", "sm80", "sm75"])
def test_own_kernels_in_8_bits(tier, math):
    backend = backend_at("cuda", tier, math)
    for under_test in (products(math) | writers(math)).values():
        assert_all_right(faults(backend, under_test, 3, math))


def test_the_library_in_8_bits(math):
    backend, cases = backend_at("library", "auto", math), products(math, rows=64)
    found = {
        (name, candidate): fault
        for name, under_test in cases.items()
        for candidate, fault in faults(backend, under_test, 2, math, lambda x: list(x)[:3]).items()
    }
    assert {name for name, _ in found} >= {"to halves", "gelu to codes"}
    assert_all_right(found)


def test_blocks_that_walk_over_many_tiles(math):
    backend = backend_at("cuda", "sm90", math)
    for under_test in products(math, rows=random.Random(math).randint(200, 300)).values():
        if offered := persistent(under_test.problem(3, math), multiprocessors=4):
            assert_all_right(faults(backend, under_test, 3, math, lambda _, own=offered: own))


def test_long_sums_keep_their_digits(math):
    """Without promotion, fp8's accumulator loses the small terms of a sum that only grows."""
    plain = product(ops.Linear(128), (256, 16384))
    plain.weights["weight"] = np.abs(plain.weights["weight"])
    under_test = scaled(plain, TYPES[math][1])
    assert_all_right(faults(backend_at("cuda", "auto", math), under_test, 2, math))


def test_an_encoder_gives_what_the_cpu_simulates(math, tmp_path):
    bert, text = Calibrated.bert(tmp_path), padded_text(5, 13)
    exact, simulated = (bert.model(Cpu(), each)(**text) for each in ("fp32", math))
    found = bert.model(backend_at("cuda", "auto", math).device, math)(**text)
    assert distance(found, simulated) < distance(simulated, exact)


def test_a_tune_under_a_budget(math, tmp_path):
    backend_at("cuda", "auto", math)
    model = resnet_entry(tmp_path)
    settings = {"backends": ["cuda", "library"], "math": ["fp16", math], "batches": [8]}
    tune(tmp_path, "--max-error", "0.002", models=[model], threads=4, **settings)
    assert "wrong" not in set(timings(tmp_path)["status"])

    def load(**options):
        return tunebench.load(model["source"], tmp_path / "results", id="tiny", **options)

    exact = tunebench.load(model["source"], backend="cpu")(images(5))
    assert distance(load()(images(5)), exact) < 0.004
    assert distance(load(math=math)(images(5)), exact) < 0.06
    assert np.isfinite(load(math=math)(1000 * images(5))).all()
