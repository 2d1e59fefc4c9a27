"""The kernels for a linear of one row, on the emulator and on a GPU."""

import random

import pytest
from support.boundaries import assert_all_right, faults, projection
from support.doubles.emulator import EmulatedGpu, needs_the_emulator

from tunebench.backends.cuda import CudaBackend, own_candidates
from tunebench.backends.cuda.projection import Projection
from tunebench.devices.cards import usable_cards
from tunebench.devices.opening import open_device
from tunebench.devices.tiers import SHARED_BYTES, Target
from tunebench.ir import ops
from tunebench.ir.problem import Layout, Problem
from tunebench.plan.file import Step
from tunebench.runtime.program import OpenBackends

HOPPER = Target(90, 90, 132, SHARED_BYTES[90])


def rings(candidates):
    return [each for each in candidates if "ring" in each.name]


def fused(candidates):
    return [each for each in candidates if each.name.startswith("held_weights")]


def random_projection(draw, most_columns, most_depth):
    gated, biased = bool(draw(0, 1)), bool(draw(0, 1))
    eps = 1e-5 if draw(0, 1) or biased else None
    op = ops.Linear(draw(1, most_columns), eps=eps, gated=gated, biased=biased)
    depth = 8 * draw(1, most_depth // 8)
    return projection(op, (1, depth), residual=not gated and draw(0, 1), last=not draw(0, 3))


def names(op, depth, rows=1, math="bf16", target=HOPPER):
    problem = projection(op, (1, depth)).problem(rows, math)
    return [each.name for each in own_candidates(problem, target)]


@needs_the_emulator
@pytest.mark.parametrize(
    ("op", "depth", "residual", "name"),
    [
        (
            ops.Linear(70, eps=1e-5, gated=True),
            1288,
            False,
            "held_weights_l32_ring_w16_k200_shared_input",
        ),
        (ops.Linear(37, biased=False), 4360, True, "held_weights_l32_ring_w8_k32"),
        (ops.Linear(900, eps=1e-5), 1160, False, "held_weights_l16_t256_long_pass"),
    ],
)
def test_ragged_passes_and_idle_warps_on_the_emulator(op, depth, residual, name):
    backend, under_test = CudaBackend(EmulatedGpu(90, 1)), projection(op, (1, depth), residual)
    found = faults(
        backend, under_test, 1, "fp16", lambda every: [x for x in every if x.name == name]
    )
    assert found == {name: None}


@needs_the_emulator
@pytest.mark.slow
@pytest.mark.parametrize("math", ["fp16", "bf16"])
def test_random_rings_on_the_emulator(math):
    rng, tried = random.Random(math), 0
    for _ in range(5):
        backend = CudaBackend(EmulatedGpu(90, rng.randint(1, 3)))
        under_test = random_projection(rng.randint, 200, 5000)
        found = faults(backend, under_test, 1, math, lambda x: rings(x)[rng.randint(0, 6) :][:1])
        assert not any(found.values()), found
        tried += len(found)
    assert tried >= 3


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_every_block_on_a_gpu(seed):
    draw, gpu = random.Random(seed).randint, open_device(usable_cards()[0])
    math = "bf16" if seed % 2 and gpu.target.tier >= 80 else "fp16"
    under_test = random_projection(draw, *((9000, 3000), (3000, 15000))[seed // 2 % 2])
    assert_all_right(faults(CudaBackend(gpu), under_test, 1, math, fused))


@pytest.mark.parametrize(
    ("op", "depth", "default"),
    [
        (ops.Linear(3072, eps=1e-5), 2048, "held_weights_l16_t256_long_pass"),
        (ops.Linear(2048, biased=False), 2048, "held_weights_l32_t256_long_pass"),
        (
            ops.Linear(8192, eps=1e-5, gated=True),
            2048,
            "held_weights_l32_ring_w16_k200_shared_input",
        ),
        (ops.Linear(2048, biased=False), 8192, "held_weights_l32_ring_w16_k140"),
        (ops.Linear(9000, eps=1e-5), 2048, "held_weights_l32_t128"),
        (ops.Linear(1536, eps=1e-5, gated=True), 576, "held_weights_l32_t128"),
    ],
)
def test_only_the_layers_of_a_wide_decoder_start_from_rings(op, depth, default):
    assert names(op, depth)[0] == default


def test_a_ring_takes_one_row_of_halves_on_hopper():
    op, ampere = ops.Linear(4096, eps=1e-5, gated=True), Target(80, 80, 108, SHARED_BYTES[80])
    for others in {"rows": 2}, {"math": "fp32"}, {"target": ampere}:
        assert not [name for name in names(op, 1024, **others) if "ring" in name]


def test_a_ring_that_was_picked_for_one_row_gives_way_to_a_fused_kernel_at_two():
    op = ops.Linear(4096, eps=1e-5, gated=True)
    step = Step((), "cuda", names(op, 1024)[0], "bf16")
    backends = OpenBackends(EmulatedGpu(90), ["cuda", "library"], library_first=True)
    backend, candidate = next(backends.options(projection(op, (1, 1024)).problem(2, "bf16"), step))
    assert (backend, candidate.name) == ("cuda", "held_weights_l32_t128")


@pytest.mark.parametrize("depth", [2048, 28672, 131072])
def test_a_ring_fits_the_shared_memory(monkeypatch, depth):
    asked = []
    monkeypatch.setattr(
        "tunebench.backends.cuda.projection.one_launch",
        lambda name, kernel, geometry, arguments: asked.append(geometry().shared_bytes) or name,
    )
    op = ops.Linear(4096, gated=True)
    problem = Problem.derive(op, [Layout((1, 1, depth), "float16")], "float16", "fp16")
    Projection(op, problem, HOPPER).candidates()
    assert 0 < max(asked) <= HOPPER.shared_bytes
