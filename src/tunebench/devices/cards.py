"""Finds the visible GPUs.

This asks the driver's library directly and needs no CUDA package, so that a machine without a GPU
can be told from one whose installation is broken. Finding opens no context.
"""

import ctypes
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tunebench.devices.tiers import SHARED_BYTES, Target, choose_tier
from tunebench.errors import (
    CallError,
    DeviceTooOldError,
    DriverMissingError,
    NoSuchDeviceError,
    NoUsableGpuError,
)

STUB_LIBRARY, NO_DEVICE = 34, 100
MULTIPROCESSORS, L2_BYTES, MAJOR, MINOR, SHARED_BYTES_OPT_IN = 16, 38, 75, 76, 97


@dataclass(frozen=True)
class Card:
    """A device as CUDA numbers it, so after CUDA_VISIBLE_DEVICES."""

    ordinal: int
    uuid: str
    name: str
    capability: int
    multiprocessors: int
    memory_bytes: int
    l2_bytes: int
    shared_bytes: int
    cuda_version: str

    @property
    def cuda(self) -> tuple[int, ...]:
        """The newest CUDA that the driver runs."""
        return tuple(map(int, self.cuda_version.split(".")))

    def target(self, tier: str = "auto") -> Target:
        chosen = choose_tier(tier, self.name, self.capability)
        shared = min(self.shared_bytes, SHARED_BYTES[chosen])
        return Target(chosen, self.capability, self.multiprocessors, shared)


class _Driver:
    def __init__(self) -> None:
        try:
            self.library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise DriverMissingError(
                "No NVIDIA driver was found (libcuda.so.1). Install one, or use the cpu backend."
            ) from error

    def call(self, name: str, *arguments: object) -> None:
        if not hasattr(self.library, name):
            raise DriverMissingError(
                f"The NVIDIA driver is too old to have {name}. Install driver 525 or later."
            )
        code = getattr(self.library, name)(*arguments)
        if code == STUB_LIBRARY:
            raise DriverMissingError("libcuda.so.1 is a stub. Install a real NVIDIA driver.")
        if code == NO_DEVICE:
            raise _no_device()
        if code:
            text = ctypes.c_char_p(b"an unknown error")
            self.library.cuGetErrorName(code, ctypes.byref(text))
            advice = "The driver is installed but not working; see whether `nvidia-smi` runs."
            raise CallError(name, f"{(text.value or b'').decode()} ({code})", advice)

    def number(self, name: str, *arguments: object) -> int:
        value = ctypes.c_int()
        self.call(name, ctypes.byref(value), *arguments)
        return value.value

    def card(self, ordinal: int) -> Card:
        device = self.number("cuDeviceGet", ordinal)
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        memory = ctypes.c_size_t()
        self.call("cuDeviceGetName", name, len(name), device)
        self.call("cuDeviceGetUuid_v2", identity, device)
        self.call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
        major, minor, multiprocessors, l2_bytes, shared_bytes = (
            self.number("cuDeviceGetAttribute", attribute, device)
            for attribute in (MAJOR, MINOR, MULTIPROCESSORS, L2_BYTES, SHARED_BYTES_OPT_IN)
        )
        version = self.number("cuDriverGetVersion")
        return Card(
            ordinal=ordinal,
            uuid=str(uuid.UUID(bytes=identity.raw)),
            name=name.value.decode(),
            capability=10 * major + minor,
            multiprocessors=multiprocessors,
            memory_bytes=memory.value,
            l2_bytes=l2_bytes,
            shared_bytes=shared_bytes,
            cuda_version=f"{version // 1000}.{version % 1000 // 10}",
        )


def open_context(card: Card) -> Callable[[], None]:
    """Does the slow part of opening a card, and gives the function that lets go of it."""
    driver = _Driver()
    device = driver.number("cuDeviceGet", card.ordinal)
    driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), device)
    return partial(driver.call, "cuDevicePrimaryCtxRelease_v2", device)


def cards_in_use() -> list[Card]:
    """Those on which this process has a context."""
    try:
        cards, driver = visible_cards(), _Driver()
    except NoUsableGpuError:
        return []

    def is_active(card: Card) -> bool:
        flags, active = ctypes.c_uint(), ctypes.c_int()
        device = driver.number("cuDeviceGet", card.ordinal)
        driver.call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active))
        return bool(active.value)

    return list(filter(is_active, cards))


def _no_device() -> NoUsableGpuError:
    return NoUsableGpuError(
        "The NVIDIA driver sees no device. Check CUDA_VISIBLE_DEVICES, or use the cpu backend."
    )


def visible_cards() -> list[Card]:
    driver = _Driver()
    driver.call("cuInit", 0)
    cards = [driver.card(ordinal) for ordinal in range(driver.number("cuDeviceGetCount"))]
    if not cards:
        raise _no_device()
    return cards


def usable_cards(device: int | None = None) -> list[Card]:
    """The chosen card, or else every card that is new enough."""
    try:
        cards = visible_cards()
    except NoUsableGpuError as error:
        if device is None:
            raise
        raise NoSuchDeviceError(f"There is no device {device}: 0 found. {error}") from error
    if device is not None:
        if not 0 <= device < len(cards):
            listed = ", ".join(f"{card.ordinal} ({card.name})" for card in cards)
            raise NoSuchDeviceError(
                f"There is no device {device}: {len(cards)} found. Choose from {listed}."
            )
        cards = [cards[device]]
    usable, refusals = [], []
    for card in cards:
        try:
            card.target()
            usable.append(card)
        except DeviceTooOldError as error:
            refusals.append(error)
    if not usable:
        raise refusals[0]
    return usable
