"""Sources of candidates. A backend is imported only when it is chosen."""

import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tunebench.devices.tiers import Target
from tunebench.errors import ConfigError, PluginError
from tunebench.ir import ops
from tunebench.ir.problem import Problem
from tunebench.plugin_loader import plugin_backend

if TYPE_CHECKING:
    from tunebench.backends.base import Backend
    from tunebench.devices.base import DeviceKind

# In the order that breaks ties: our own kernels first, since they need the least.
BACKENDS: "dict[str, DeviceKind]" = {"cuda": "cuda", "library": "cuda", "cpu": "cpu"}
"""The device of each. Its class, such as `CpuBackend`, is in the package of its name."""

# A default plan takes the first of these that has a candidate, but see `prefers_own_kernels`.
DEFAULT_ORDER = ("library", "cuda", "cpu")
LARGE_FLOPS = 1 << 31


def prefers_own_kernels(problem: Problem, target: Target | None) -> bool:
    """Whether our first guess is likely to beat the library's.

    On Hopper in half precision it nearly always does, but for convolutions that are dilated or
    too uneven for our tensor-core kernels. In float32, the library leads on large products.
    """
    op, channels = problem.op, problem.x.shape[-1]
    if problem.is_scaled:  # Most of the library's need a second kernel to apply the scales.
        return True
    on_hopper = target is not None and target.tier == 90
    leads = on_hopper and problem.x.element_bytes == 2
    if isinstance(op, ops.Conv) and op.options:
        is_even = op.groups > 1 and channels % 8 == op.channels % 8 == 0
        return op.groups == channels or (leads and is_even)
    is_usual = isinstance(op, ops.Conv | ops.Lstm) or problem.flops < LARGE_FLOPS
    return leads or (on_hopper and is_usual)


def family_of(backend: str) -> str:
    return "cuda" if is_plugged(backend) else backend


def is_plugged(backend: str) -> bool:
    return backend.startswith(plugin_backend(""))


def backends_on(device: "DeviceKind", driver_only: bool = False) -> list[str]:
    names = [name for name, kind in BACKENDS.items() if kind == device]
    return [name for name in names if name != "library" or not driver_only]


def backend_class(name: str, plugins: Sequence[str] = ()) -> "type[Backend]":
    if is_plugged(name):
        from tunebench.backends.plugins import plugged_backends  # It imports every kernel family.

        if backend := plugged_backends(plugins).get(name):
            return backend
        raise PluginError(f"No plugin gives the backend {name}. Was one edited during the run?")
    if name not in BACKENDS:
        raise ConfigError(f"Unknown backend {name!r}. Choose from {', '.join(BACKENDS)}.")
    found: type[Backend] = pkgutil.resolve_name(f"{__name__}.{name}:{name.title()}Backend")
    return found
