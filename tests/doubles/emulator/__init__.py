"""Runs the real kernels of tiers sm75 and sm80 on the CPU, to check their indexing with no GPU."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tunebench.devices.compiler import source_files
from tunebench.devices.cpu import Cpu
from tunebench.devices.launches import Parameters
from tunebench.devices.tiers import SHARED_BYTES, Target
from tunebench.errors import CaptureError
from tunebench.files import cache_folder, digest

STAND_IN = Path(__file__).with_name("ptx.cuh")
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


@cache
def _build(kernel, target, entry):
    texts = {path.name: path.read_text() for path in source_files(kernel.source)}
    texts["ptx.cuh"] = STAND_IN.read_text()
    texts[kernel.source.name] += ENTRY.format(entry=entry)
    key = digest(text.encode() for text in (*texts.values(), *kernel.macros(target)))
    library = cache_folder() / "emulated" / f"{key}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            for name, text in texts.items():
                Path(folder, name).write_text(text)
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing"]
            flags += ["-fno-gnu-unique", "-fsanitize=alignment", "-fno-sanitize-recover"]
            command = ["g++", *flags, *kernel.macros(target), "-xc++", kernel.source.name]
            subprocess.run([*command, "-o", "built.so"], cwd=folder, check=True)
            Path(folder, "built.so").replace(library)
    function = ctypes.CDLL(str(library)).emulate
    function.restype = ctypes.c_bool
    return function


class EmulatedGpu(Cpu):
    kind = "cuda"

    def __init__(self, tier=80, multiprocessors=8):
        self.target = Target(tier, tier, multiprocessors, SHARED_BYTES[tier])

    def allocate(self, nbytes):
        buffer = super().allocate(nbytes)
        self.fill(buffer, 0xFF)  # Whatever is read before it is written shows as NaN.
        return buffer

    def launcher(self, kernel, geometry, *arguments, entry=None):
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
