"""The accuracy check, and the cpu backend under it."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.boundaries import BOUNDARIES, assert_all_right, faults, product
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.onnx_models import save

from tunebench.backends.cpu import CpuBackend
from tunebench.devices.cpu import Cpu, view
from tunebench.frontends import open_network
from tunebench.ir import ops
from tunebench.ir.precision import PRECISIONS
from tunebench.measure.case import Case
from tunebench.measure.oracle import Oracle, item_order

DEVICES = [
    Cpu,
    pytest.param(EmulatedGpu, marks=needs_the_emulator),
]
WIDE = product(ops.Linear(500), (60, 8))


@pytest.mark.parametrize("name", BOUNDARIES)
def test_the_cpu_backend_has_several_candidates_and_all_are_right(name):
    found = faults(CpuBackend(Cpu()), BOUNDARIES[name](), 4, "fp32")
    assert_all_right(found)
    assert len(found) >= 2


def spoil_one(y):
    y[3, 59, 499] += 0.5


def swap_neighbours(y):
    y[[3, 4]] = y[[4, 3]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda y: None, None),
        (lambda y: np.multiply(y, 1.01, out=y), "its relative error is 0.01"),
        (lambda y: y[4, 7].fill(np.nan), "its output holds NaN"),
        (spoil_one, "one element is off"),
        (swap_neighbours, "its relative error"),
    ],
)
def test_each_kind_of_wrong_output_is_caught(device, harm, fault):
    oracle = Oracle.of_boundary(WIDE)
    case = Case(oracle, device(), 5, "fp32", limit=2e-3)
    right = np.stack([oracle.answer(item) for item in item_order(5)])
    harm(right)
    launch = partial(np.copyto, view(case.output, WIDE.output.layout(5, "fp32")), right)
    found = case.fault(case.deviation_of(launch))
    assert found.startswith(fault) if fault else found is None
    assert case.intact()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("place", ["input", "before", "after"])
def test_a_write_outside_the_output_is_caught(device, place):
    case = Case(Oracle.of_boundary(product(ops.Linear(3), (5,))), device(), 1, "fp32", limit=2e-5)
    address = {
        "input": case.inputs[0].address + 16,
        "before": case.output.address - 4,
        "after": case.output.address + 12,
    }
    case.device.fill(replace(case.output, address=address[place], nbytes=4), 0)
    assert not case.intact()


def test_a_reference_is_cached_by_its_weights():
    other = product(ops.Linear(500), (60, 8))
    other.weights["bias"][0] += 1
    first = Oracle.of_boundary(WIDE).answer(0)
    assert np.array_equal(replace(Oracle.of_boundary(WIDE), solve=None).answer(0), first)
    assert Oracle.of_boundary(other).answer(0)[:, 0] == pytest.approx(first[:, 0] + 1, abs=1e-6)


def test_a_single_logit_passes_in_fp16_whatever_its_weights():
    """Alone it may nearly cancel, and the rounding of its inputs would then seem a large error."""
    for seed in range(1, 65):
        linear = product(ops.Linear(1), (64,))
        linear.weights["weight"][:] = np.random.default_rng(100 + seed).standard_normal(64) / 8
        oracle = Oracle.of_boundary(linear)
        examples = oracle.examples(1, "fp16")
        rounded = oracle.solve([x[None] for x in examples.inputs[0]])
        assert abs(rounded / examples.answers - 1).item() < PRECISIONS["fp16"].boundary_error, seed


def test_a_model_of_positive_inputs_is_checked_on_such(tmp_path):
    def case_of(first):
        text = f"(float[N, 9] x) => (float[N, 4] y) {{a = {first}(x) b = Log(a) y = MatMul(b, w)}}"
        graph = open_network(str(save(tmp_path / f"{first}.onnx", text, w=(9, 4)))).graph()
        return Case(Oracle.of_model(graph), Cpu(), 2, "fp32", 1e-4)

    for first, words in (("Identity", "not all written"), ("Neg", "give it `samples`")):
        case = case_of(first)
        assert words in case.fault(case.deviation_of(lambda: None))
