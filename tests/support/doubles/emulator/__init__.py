"""Runs the real kernels of tiers sm75 and sm80 on the CPU, to check their indexing with no GPU."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tunebench.devices.base import Buffer
from tunebench.devices.compiler import source_files
from tunebench.devices.cpu import Cpu
from tunebench.devices.launches import Parameters
from tunebench.devices.tiers import SHARED_BYTES, Target
from tunebench.errors import CaptureError
from tunebench.files import cache_folder, digest, write_atomically

STAND_IN = Path(__file__).with_name("ptx.cuh")
FLAGS = (
    *("-std=c++20", "-O1", "-fPIC", "-w", "-fno-strict-aliasing", "-fno-gnu-unique"),
    *("-fsanitize=alignment", "-fno-sanitize-recover"),
    "-U_FORTIFY_SOURCE",  # Which takes a jump to another fiber's stack for a fault.
)
ENTRY = """
extern "C" bool emulate(const unsigned* sizes, void** pointers) {{
  return emulator::launch({entry}, sizes, pointers);
}}
"""


def compiler_works():
    """It takes _Float16, which g++ has from version 12."""
    probe = ["g++", "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    return (
        bool(shutil.which("g++"))
        and not subprocess.run(
            probe, input=b"_Float16 x;", capture_output=True, check=False
        ).returncode
    )


needs_the_emulator = pytest.mark.skipif(not compiler_works(), reason="needs g++ 12 or later")


def _compile(output, texts, *arguments):
    """In one step, since processes share the cache."""
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as folder:
            for name, text in texts.items():
                Path(folder, name).write_text(text)
            subprocess.run(["g++", *FLAGS, *arguments, "-o", "built"], cwd=folder, check=True)
            Path(folder, "built").replace(output)


@cache
def _stand_in():
    """Precompiled, since its standard headers take longer to read than a kernel to compile."""
    text = STAND_IN.read_text()
    header = cache_folder() / "emulated" / f"{digest(s.encode() for s in (text, *FLAGS))}.h"
    write_atomically(header, text.encode())
    _compile(header.with_suffix(".h.gch"), {}, "-xc++-header", header)
    return header


@cache
def _build(kernel, target, entry):
    texts = {path.name: path.read_text() for path in source_files(kernel.source)} | {"ptx.cuh": ""}
    texts[kernel.source.name] += ENTRY.format(entry=entry)
    options = ["-shared", "-include", str(_stand_in()), *kernel.macros(target)]
    key = digest(text.encode() for text in (*texts.values(), *options))
    library = cache_folder() / "emulated" / f"{key}.so"
    _compile(library, texts, *options, "-xc++", kernel.source.name)
    function = ctypes.CDLL(str(library)).emulate
    function.restype = ctypes.c_bool
    return function


class EmulatedGpu(Cpu):
    kind = "cuda"

    def __init__(self, tier=80, multiprocessors=8, capability=None):
        self.target = Target(tier, capability or tier, multiprocessors, SHARED_BYTES[tier])

    def allocate(self, nbytes):
        buffer = super().allocate(nbytes)
        self.fill(buffer, 0xFF)  # Whatever is read before it is written shows as NaN.
        return buffer

    def mapped(self, values):
        return Buffer(values.ctypes.data, values.nbytes, values)

    def launcher(self, kernel, geometry, *arguments, entry=None, queue=None):
        assert geometry.shared_bytes <= self.target.shared_bytes
        function = _build(kernel, self.target, entry or kernel.source.stem)
        sizes = (ctypes.c_uint * 5)(*geometry.blocks, geometry.threads, geometry.shared_bytes)
        parameters = Parameters(arguments)

        def launch():
            self.kernels_launched += 1
            assert function(sizes, parameters.pointers), f"{kernel} overran its shared memory"

        return launch

    def record(self, launch, repeats=None):
        if repeats is not None:
            raise CaptureError("The emulator has no graphs to time.")
        return launch
