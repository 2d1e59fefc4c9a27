"""NVRTC compiles for every tier with no GPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from support import typed_models
from support.boundaries import BOUNDARIES, UNSCALED_MATHS, projection, quantised
from support.eight_bit import products

import tunebench
from tunebench.backends.cuda import own_candidates
from tunebench.backends.cuda.finishing import finishing_kernel
from tunebench.backends.cuda.sampling import choosing_kernel
from tunebench.backends.cuda.spreading import SPREADERS
from tunebench.backends.cuda.uploading import converting_kernel
from tunebench.devices.compiler import Kernel, compile_kernel, nvrtc_version
from tunebench.devices.tiers import SHARED_BYTES, TIERS, Target
from tunebench.errors import CompileError, LibraryMissingError
from tunebench.files import cache_folder
from tunebench.frontends import open_network
from tunebench.ir import ops
from tunebench.ir.ggml_blocks import BLOCK_TYPES
from tunebench.ir.precision import WIDE_TYPES
from tunebench.measure.inspection import CHECKSUM, compare_kernel
from tunebench.measure.timers import PAUSE

HOPPER_ONLY = {
    "attention_wgmma.cu",
    "conv_halo.cu",
    "conv_persistent.cu",
    "conv_wgmma.cu",
    "projection_ring.cu",
}


@pytest.fixture(autouse=True)
def _nvrtc():
    try:
        nvrtc_version()
    except LibraryMissingError as error:
        pytest.skip(str(error))


def target_of(tier):
    return Target(tier, tier, 132, SHARED_BYTES[tier])


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS.values())
def test_every_kernel_compiles_in_every_math(tier):
    target = target_of(tier)
    kernels = {  # Each map has source of its own.
        (kernel.source, math, name.startswith("map") and name): kernel
        for name, make in BOUNDARIES.items()
        for math in UNSCALED_MATHS
        for candidate in own_candidates(
            make().problem(1 if "projection" in name else 2, math), target
        )
        for kernel in candidate.kernels
    }
    chosen = [
        *kernels.values(),
        choosing_kernel(50_000, target),
        *SPREADERS.values(),
        finishing_kernel(products("int8")["to halves"].problem(2, "int8"), target),
        converting_kernel("bfloat16", "float16"),
        CHECKSUM,
        PAUSE,
        *map(compare_kernel, ["float16", *WIDE_TYPES]),
    ]

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(partial(compile_kernel, target=target), dict.fromkeys(chosen)))
    everything = {path.name for path in Path(tunebench.__file__).parent.rglob("*.cu")}
    assert {k.source.name for k in chosen} == everything - (set() if tier == 90 else HOPPER_ONLY)


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS.values())
def test_every_type_of_block_compiles(tier):
    target = target_of(tier)
    for kind in BLOCK_TYPES:
        under_test = quantised(projection(ops.Linear(8, eps=0.1), (1, 256)), "weight", (kind, 8))
        fused, *_, unpacked = own_candidates(under_test.problem(1, "fp16"), target)
        assert compile_kernel(fused.kernels[0], target)
        assert compile_kernel(unpacked.kernels[-1], target)


@pytest.mark.slow
@pytest.mark.parametrize("name", typed_models.MODELS)
def test_the_kernels_of_integers_and_doubles_compile(name, tmp_path):
    graph, target = open_network(str(typed_models.saved(name, tmp_path)[0])).graph(), target_of(75)
    for boundary in graph.boundaries:
        first, *_ = own_candidates(boundary.problem(2, "fp16"), target)
        assert all(compile_kernel(kernel, target) for kernel in first.kernels)


def test_a_kernel_that_does_not_compile_is_named_with_its_tier_and_line(tmp_path):
    source = tmp_path / "broken.cu"
    source.write_text('extern "C" __global__ void broken() {\n  undeclared();\n}\n')
    with pytest.raises(CompileError, match=r"(?s)broken.cu N=3 .* tier sm80.*broken.cu\(2\)"):
        compile_kernel(Kernel.of(source, N=3), target_of(80))


def test_a_damaged_cache_entry_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBENCH_CACHE", str(tmp_path))
    whole = compile_kernel(CHECKSUM, target_of(80))
    (entry,) = (cache_folder() / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compile_kernel(CHECKSUM, target_of(80)) == whole
    assert whole.startswith(b"\x7fELF")
