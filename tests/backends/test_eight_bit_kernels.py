"""Kernels that read or write 8 bits, and the check that holds them to the reference."""

from dataclasses import replace

import numpy as np
import pytest
from support.boundaries import assert_all_right, faults
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.eight_bit import TYPES, products, writers
from support.persistent import hopper, persistent

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cpu import CpuBackend
from tunebench.backends.cuda import CudaBackend, finishing, own_candidates
from tunebench.devices.compiler import compile_kernel, has_nvrtc
from tunebench.devices.cpu import Cpu, view
from tunebench.devices.tiers import SHARED_BYTES, Target, missing_math
from tunebench.ir import scales
from tunebench.ir.precision import BYTE_RANGES
from tunebench.measure.inspection import compare_kernel


def target(tier, capability):
    return Target(tier, capability, 132, SHARED_BYTES[tier])


def first(candidates):
    return [next(iter(candidates))]


@pytest.mark.slow
@pytest.mark.parametrize("math", TYPES)
def test_the_cpu_simulates_every_kind_of_boundary(math):
    for under_test in (products(math) | writers(math)).values():
        assert_all_right(faults(CpuBackend(Cpu()), under_test, 2, math, first))


def test_rounding_is_that_of_the_types_and_saturates():
    values = np.concatenate([np.linspace(-448, 448, 4097), np.linspace(-0.1, 0.1, 999)])
    ours = scales.rounded(values, "float8_e4m3fn")
    assert (
        abs(ours.astype(float) - values) / scales.half_spacing(values, "float8_e4m3fn")
    ).max() == 1
    assert scales.rounded(np.array([0.5, 1.5, -2.5]), "qint8").tolist() == [0, 2, -2]
    for element, ends in BYTE_RANGES.items():
        beyond = np.array([-np.inf, -1e4, 1e4, np.inf])
        assert scales.rounded(beyond, element).tolist() == np.repeat(ends, 2).tolist()


@pytest.mark.parametrize("math", TYPES)
@pytest.mark.parametrize("name", ["to halves", "gelu to codes", "norm with a twin"])
def test_an_error_under_the_noise_of_rounding_is_found(math, name):
    """Rounding moves a value by about 1% in int8, and by 3% in fp8."""
    under_test = (products(math) | writers(math))[name]

    def a_little_off(candidates):
        def bind(site):
            wrong = "output_scale" if "output_scale" in site.weights else "weight_scale"
            weights = {**site.weights, wrong: site.weights[wrong] * 1.008}
            return right.bind(replace(site, weights=weights))

        right = next(candidates)
        return [Candidate("off", bind)]

    assert "over the limit" in faults(CpuBackend(Cpu()), under_test, 2, math, a_little_off)["off"]


def test_a_card_that_lacks_a_math_says_what_it_needs():
    assert missing_math(target(80, 86))["fp8"] == "its tensor cores need sm89, and this is sm86"
    assert missing_math(target(75, 89))["fp8"] == "its tensor cores need sm89, and this is sm75"
    assert "int8" not in missing_math(target(75, 75))
    assert not missing_math(target(80, 89))
    assert not list(own_candidates(products("fp8")["to halves"].problem(2, "fp8"), target(80, 86)))


@pytest.mark.parametrize("math", TYPES)
def test_hopper_has_its_own_kernels_for_each_epilogue(math):
    for name, under_test in products(math).items():
        offered = own_candidates(under_test.problem(64, math), hopper())
        sources = {each.kernels[0].source.stem for each in offered}
        assert ("conv_persistent" in sources) == (
            name not in ("to floats", "codes added to halves")
        )
        assert "conv_tiled" in sources


def test_the_persistent_kernel_leaves_a_relu_to_the_saturation_of_unsigned_codes():
    def activations(math):
        offered = persistent(products(math)["convolution to codes"].problem(3, math), 4)
        return {dict(each.kernels[0].defines)["ACTIVATION"] for each in offered}

    assert (activations("int8"), activations("fp8")) == ({"none"}, {"relu"})


@needs_the_emulator
@pytest.mark.slow
@pytest.mark.parametrize(
    ("math", "tier", "name"),
    [
        ("int8", 75, "gelu to codes"),
        ("int8", 80, "codes all round"),
        ("int8", 80, "halves to codes"),
        ("fp8", 80, "codes added to halves"),
        ("fp8", 80, "norm of a map"),
        ("int8", 80, "attention"),
    ],
)
def test_kernels_match_the_reference_on_the_emulator(math, tier, name):
    backend = CudaBackend(EmulatedGpu(tier, capability=89))
    assert_all_right(faults(backend, (products(math) | writers(math))[name], 2, math, first))


@needs_the_emulator
@pytest.mark.slow
def test_the_epilogue_after_a_librarys_sums():
    gpu, under_test = EmulatedGpu(), products("int8")["unsigned residual"]

    def bind(site: Site):
        x, sums = view(site.x, site.problem.x), view(site.output, site.problem.output)
        weight = site.weights["weight"].astype(np.int32)
        return lambda: np.matmul(x, weight.T, out=sums.view(np.int32))

    problem = under_test.problem(2, "int8")
    offered = finishing.after_sums(problem, gpu.target, lambda _: [Candidate("numpy", bind)])
    assert_all_right(faults(CudaBackend(gpu), under_test, 2, "int8", lambda _: offered))


@pytest.mark.slow
@pytest.mark.skipif(not has_nvrtc(), reason="needs NVRTC")
@pytest.mark.parametrize(
    ("math", "card", "names"),
    [
        ("int8", hopper(), ["unsigned residual", "attention"]),
        ("fp8", hopper(), ["unsigned residual"]),
        ("fp8", target(80, 89), ["strided", "map"]),
        ("int8", target(75, 75), ["strided", "pool"]),
    ],
    ids=["int8 sm90", "fp8 sm90", "fp8 sm89", "int8 sm75"],
)
def test_the_8_bit_instructions_assemble(math, card, names):
    problems = [(products(math) | writers(math))[name].problem(2, math) for name in names]
    kernels = {x.source: x for p in problems for c in own_candidates(p, card) for x in c.kernels}
    others = (
        finishing.finishing_kernel(problems[0], card),
        compare_kernel(problems[0].output.element),
    )
    assert all(compile_kernel(each, card) for each in (*kernels.values(), *others))
