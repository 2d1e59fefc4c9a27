"""Whether the driver, the installed NVRTC and a card go together."""

from tunebench.devices.cards import Card
from tunebench.devices.compiler import Precompiled, nvrtc_capabilities, nvrtc_version
from tunebench.errors import LibraryMissingError

LEAST_DRIVER = {12: 525, 13: 580}
"""By CUDA's major version. Machine code from any release of it runs from that driver on."""


def check_toolchain(card: Card) -> None:
    oldest, installed = min(LEAST_DRIVER), int(nvrtc_version().partition(".")[0])
    if card.cuda[0] < (needed := max(oldest, installed)):
        driver = f"driver {LEAST_DRIVER[needed]} or later" if needed in LEAST_DRIVER else "another"
        other = f", or install the cuda{card.cuda[0]} extra" * (card.cuda[0] >= oldest)
        raise LibraryMissingError(
            f"The NVIDIA driver runs CUDA {card.cuda_version}, and CUDA {needed} needs {driver}. "
            f"Upgrade the driver{other}."
        )
    if card.capability not in nvrtc_capabilities():
        newest = max(LEAST_DRIVER)
        advice = (
            f"Install the cuda{newest} extra instead (TUNEBENCH_CUDA={newest} for `./run`), which "
            f"needs driver {LEAST_DRIVER[newest]} or later."
            if installed < newest
            else "Run `pip install --upgrade nvidia-cuda-nvrtc`."
        )
        raise LibraryMissingError(
            f"{card.name} is sm{card.capability}, which NVRTC {nvrtc_version()} cannot compile "
            f"for. {advice}"
        )


def check_precompiled(card: Card, precompiled: Precompiled) -> None:
    if card.cuda[0] < (needed := int(precompiled.nvrtc.partition(".")[0])):
        raise LibraryMissingError(
            f"The kernels in {precompiled.origin} need CUDA {needed}, and the NVIDIA driver runs "
            f"CUDA {card.cuda_version}. Upgrade the driver, or pack the model again where the "
            f"driver{min(LEAST_DRIVER)} extra is installed."
        )
