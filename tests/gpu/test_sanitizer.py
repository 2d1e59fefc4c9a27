"""compute-sanitizer over every kernel family. It watches this same file, run as a program."""

import os
import shutil
import sys

import pytest
from support import ROOT
from support.boundaries import BOUNDARIES, assert_all_right, faults, one_of_each_technique
from support.doubles.saboteur import FAULTS
from support.eight_bit import TYPES, products, writers
from support.tiny import run

from tunebench.backends.cuda import CudaBackend
from tunebench.devices.cards import usable_cards
from tunebench.devices.launches import Geometry
from tunebench.devices.opening import open_device
from tunebench.devices.tiers import missing_math

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
TOOLS = {"memcheck": "Invalid __global__ write", "racecheck": "Race reported"}
FOUND = 9


def boundaries_in(math):
    if math in TYPES:
        return products(math) | writers(math)
    return {name: make() for name, make in BOUNDARIES.items()}


def sanitized(tool, *arguments):
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    options = "--tool", tool, "--error-exitcode", FOUND, "--report-api-errors", "no"
    return run("compute-sanitizer", *options, sys.executable, __file__, *arguments, PYTHONPATH=path)


@pytest.mark.parametrize(
    ("tier", "math"), [*(("auto", x) for x in ("fp32", "tf32", "fp16", *TYPES)), ("sm75", "fp16")]
)
@pytest.mark.parametrize("tool", TOOLS)
def test_every_family_is_clean(tool, tier, math):
    if reason := missing_math(usable_cards()[0].target(tier)).get(math):
        pytest.skip(reason)
    done = sanitized(tool, tier, math)
    assert done.returncode == 0, done.stdout[:6000] + done.stderr[-2000:]
    assert done.stdout.count("checked") == len(boundaries_in(math))


@pytest.mark.parametrize("tool", TOOLS)
def test_a_planted_fault_is_found(tool):
    done = sanitized(tool, "auto")
    assert done.returncode != 0
    assert TOOLS[tool] in done.stdout


def launch_kernels(tier, math=None):
    gpu = open_device(usable_cards()[0], tier)
    if math is None:
        for nbytes in (256, 252):
            gpu.launcher(
                FAULTS, Geometry((1,), 64, overlap=False), gpu.allocate(nbytes), entry="race"
            )()
            gpu.synchronize()
        return
    for name, under_test in boundaries_in(math).items():
        assert_all_right(faults(CudaBackend(gpu), under_test, 2, math, one_of_each_technique))
        print("checked", name, flush=True)


if __name__ == "__main__":
    launch_kernels(*sys.argv[1:])
