"""A kernel launch's dimensions, and its arguments as C values."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, TypeAlias

from tunebench.devices.base import Buffer
from tunebench.errors import IndexOverflowError, InvalidGeometryError, UnimplementedError

Argument: TypeAlias = "Buffer | int | float | bytes | tuple[Argument, ...] | None"
"""A pointer, an int, a float, raw bytes, a struct of these, or a null pointer."""

INDEX_LIMIT = 2**31
OUTER_GRID_LIMIT = 65535


class Descriptor(bytes):
    """An argument that has a buffer's address encoded in it."""

    buffer: Buffer


@dataclass(frozen=True)
class Geometry:
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    """Blocks along z that share their memory. Tier sm90 only."""
    overlap: bool = True
    """Whether it may start while its predecessor ends. It must then call `await_predecessor`."""
    roomy: bool = False
    """Whether it can spare the L1 cache, so that its successor's blocks fit beside its own."""
    roomy_at_any_size: bool = False
    """Whether that holds for a large grid too, which otherwise keeps the cache for its loads."""

    def __post_init__(self) -> None:
        if min(self.grid) < 1 or not 1 <= self.threads <= 1024 or self.blocks[2] % self.cluster:
            raise InvalidGeometryError(f"{self} cannot be launched. This is a bug in tunebench.")
        if max(self.blocks[1:]) > OUTER_GRID_LIMIT:
            raise UnimplementedError(f"a grid of {self.grid} blocks exceeds the device's limit")

    @property
    def blocks(self) -> tuple[int, ...]:
        return (*self.grid, 1, 1)[:3]


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def divisor(value: int) -> tuple[int, int, int]:
    """The `Divisor` of numbers.cuh: division by a multiply and a shift."""
    shift = (value - 1).bit_length()
    multiplier = ((1 << shift) - value << 32) // value + 1
    return value, ctypes.c_int(multiplier).value, shift


def check_indexable(what: str, shape: tuple[int, ...]) -> None:
    if prod(shape) >= INDEX_LIMIT:
        raise IndexOverflowError(
            f"{what} of shape {list(shape)} has {prod(shape)} elements, and kernels index with "
            "32 bits. Use a smaller batch."
        )


@cache
def _struct_of(*members: type) -> type:
    fields = [(f"m{i}", member) for i, member in enumerate(members)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


def to_c(argument: Argument) -> Any:
    match argument:
        case None:
            return ctypes.c_void_p()
        case Buffer():
            return ctypes.c_void_p(argument.address)
        case int():
            if not -INDEX_LIMIT <= argument < INDEX_LIMIT:
                raise IndexOverflowError(
                    f"The index {argument} exceeds 32 bits. Use a smaller batch."
                )
            return ctypes.c_int(argument)
        case float():
            return ctypes.c_float(argument)
        case bytes():
            return (ctypes.c_ubyte * len(argument)).from_buffer_copy(argument)
        case tuple():
            members = [to_c(member) for member in argument]
            return _struct_of(*map(type, members))(*members)


def buffers_in(argument: Argument) -> Iterator[Buffer]:
    if isinstance(argument, tuple):
        for member in argument:
            yield from buffers_in(member)
    elif isinstance(argument, Buffer | Descriptor):
        yield argument if isinstance(argument, Buffer) else argument.buffer


def _cells(argument: Argument, kind: Any, address: int) -> Iterator[tuple[Buffer, Any]]:
    if isinstance(argument, tuple):
        for member, (name, inner) in zip(argument, kind._fields_, strict=True):
            yield from _cells(member, inner, address + getattr(kind, name).offset)
    elif isinstance(argument, Buffer):
        yield argument, ctypes.c_void_p.from_address(address)
    elif isinstance(argument, Descriptor):
        yield argument.buffer, None


class Parameters:
    """The array of pointers that a launch takes. It keeps its arguments alive."""

    def __init__(self, arguments: tuple[Argument, ...]) -> None:
        self.arguments, self.values = arguments, [to_c(argument) for argument in arguments]
        self.pointers = (ctypes.c_void_p * len(self.values))(*map(ctypes.addressof, self.values))
        self.address = ctypes.addressof(self.pointers)

    def buffers(self) -> Iterator[tuple[Buffer, Any]]:
        """Each with the C pointer that holds its address, or None where a descriptor does."""
        for argument, value in zip(self.arguments, self.values, strict=True):
            yield from _cells(argument, type(value), ctypes.addressof(value))
