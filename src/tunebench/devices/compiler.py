"""Compiles kernels with NVRTC into a cache that many processes can share. It needs no GPU."""

import re
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from tunebench.devices.packages import require_library, require_module
from tunebench.devices.tiers import Target
from tunebench.errors import CompileError
from tunebench.files import cached, digest

INCLUDE = Path(__file__).with_name("include")
C_TYPES = {
    "float32": "float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float64": "double",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}


@dataclass(frozen=True)
class Kernel:
    """A source file with its macros set. Its entry point is usually named after the file."""

    source: Path
    defines: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, source: Path, **defines: int | str) -> "Kernel":
        return cls(source, tuple((k, int(v) if v in (0, 1) else v) for k, v in defines.items()))

    def macros(self, target: Target) -> list[str]:
        return [f"-D{name}={value}" for name, value in (("TIER", target.tier), *self.defines)]

    def __str__(self) -> str:
        return " ".join([self.source.name, *(f"{name}={value}" for name, value in self.defines)])


@cache
def source_files(source: Path) -> tuple[Path, ...]:
    """A kernel's file and every header that it includes."""
    found = [source]
    for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
        beside = source.with_name(name)
        found += source_files(beside if beside.exists() else INCLUDE / name)
    return tuple(dict.fromkeys(found))


@cache
def _source_digest(source: Path) -> str:
    return digest(path.read_bytes() for path in source_files(source))


@cache
def _nvrtc() -> Any:
    require_library("nvrtc", "NVRTC")
    return require_module("cuda.bindings.nvrtc", "NVRTC")


@cache
def nvrtc_version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


@cache
def nvrtc_capabilities() -> list[int]:
    """The compute capabilities that it compiles for."""
    return list(_nvrtc().nvrtcGetSupportedArchs()[1])


def compile_kernel(kernel: Kernel, target: Target) -> bytes:
    """The kernel's machine code, from the cache where it is there and whole."""
    options = [f"-arch={target.architecture}", "-std=c++17", *kernel.macros(target)]
    key = digest(
        part.encode() for part in (_source_digest(kernel.source), nvrtc_version(), *options)
    )
    return cached(f"kernels/{kernel.source.stem}-{key}", partial(_compile, kernel, options, target))


def _compile(kernel: Kernel, options: list[str], target: Target) -> bytes:
    nvrtc = _nvrtc()
    source, *headers = source_files(kernel.source)
    _, program = nvrtc.nvrtcCreateProgram(
        source.read_bytes(),
        source.name.encode(),
        len(headers),
        [header.read_bytes() for header in headers],
        [header.name.encode() for header in headers],
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            errors = log.decode(errors="replace").strip("\0\n")
            raise CompileError(
                f"{kernel} does not compile for tier sm{target.tier} ({target.architecture}) with "
                f"NVRTC {nvrtc_version()}: {status.name}\n{errors[:1500]}"
            )
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
