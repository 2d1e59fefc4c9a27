"""Opens a device. The CUDA bindings are imported only for a GPU."""

from tunebench.devices.base import Device
from tunebench.devices.cards import Card
from tunebench.devices.compiler import Precompiled
from tunebench.devices.cpu import Cpu


def open_device(
    card: Card | None,
    tier: str = "auto",
    guest: bool = False,
    precompiled: Precompiled | None = None,
) -> Device:
    if card is None:
        return Cpu()
    from tunebench.devices.gpu import Gpu

    return Gpu(card, tier, guest, precompiled)
