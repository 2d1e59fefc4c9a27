"""Compiles kernels with NVRTC into a cache that many processes can share. It needs no GPU."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from tunebench.devices.packages import require_library, require_module
from tunebench.devices.tiers import Target
from tunebench.errors import CompileError, LibraryMissingError
from tunebench.files import cached, digest
from tunebench.ir.precision import Array

INCLUDE = Path(__file__).with_name("include")
C_TYPES = {
    "float32": "float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "qint8": "Int8",
    "quint8": "Uint8",
    "float8_e4m3fn": "Fp8",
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


@cache
def has_nvrtc() -> bool:
    try:
        return bool(_nvrtc())
    except LibraryMissingError:
        return False


def _options(kernel: Kernel, target: Target) -> list[str]:
    return [f"-arch={target.architecture}", "-std=c++17", *kernel.macros(target)]


def kernel_key(kernel: Kernel, target: Target, *more: str) -> str:
    """It changes with the kernel's source, so that no code meets the arguments of another."""
    parts = _source_digest(kernel.source), *more, *_options(kernel, target)
    return f"{kernel.source.stem}-{digest(map(str.encode, parts))}"


def compile_kernel(kernel: Kernel, target: Target) -> bytes:
    """The kernel's machine code, from the cache where it is there and whole."""
    key = kernel_key(kernel, target, nvrtc_version())
    return cached(f"kernels/{key}", partial(_compile, kernel, _options(kernel, target), target))


@dataclass(frozen=True)
class Precompiled:
    """The machine code that came with a model."""

    origin: str
    nvrtc: str
    """The version that compiled it."""
    code: Mapping[str, Callable[[], Array]]
    """By `kernel_key`, what reads each."""

    def serves(self, kernels: Iterable[Kernel], target: Target) -> bool:
        """Whether these are all here, or else can be compiled."""
        return all(kernel_key(each, target) in self.code for each in kernels) or has_nvrtc()

    def find(self, kernel: Kernel, target: Target) -> bytes | None:
        """None if it is to be compiled."""
        if not self.serves([kernel], target):
            raise LibraryMissingError(
                f"{self.origin} does not hold {kernel.source.name} as this size and this tunebench "
                "need it, and NVRTC is not here to compile it. Pack the model again with this "
                "tunebench and this size, or install the driver12 or driver13 extra."
            )
        read = self.code.get(kernel_key(kernel, target))
        return read().tobytes() if read else None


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
