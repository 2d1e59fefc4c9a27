"""Kernel tiers: the sets of instructions that our kernels may use."""

from dataclasses import dataclass

from tunebench.errors import DeviceTooOldError, TierError
from tunebench.ir.precision import EIGHT_BIT, PRECISIONS, Math

TIERS = {"sm75": 75, "sm80": 80, "sm90": 90, "sm120": 120}
# The most shared memory that a block gets on each tier's own cards.
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 90: 227 << 10, 120: 99 << 10}


@dataclass(frozen=True)
class Target:
    """What kernels are chosen and compiled for."""

    tier: int
    capability: int
    multiprocessors: int
    shared_bytes: int

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.tier == 90 else f"sm_{self.capability}"


def runs_on(tier: int, capability: int) -> bool:
    # sm90's wgmma instructions exist on Hopper alone.
    return capability == 90 if tier == 90 else capability >= tier


def parse_tier(name: str) -> int:
    if name not in TIERS:
        raise TierError(f"Unknown tier {name!r}. Choose from auto, {', '.join(TIERS)}.")
    return TIERS[name]


def choose_tier(asked: str, device: str, capability: int) -> int:
    possible = [tier for tier in TIERS.values() if runs_on(tier, capability)]
    if not possible:
        raise DeviceTooOldError(
            f"{device} is sm{capability}, and the oldest tier is sm75. Use the cpu backend."
        )
    if asked == "auto":
        return possible[-1]
    if parse_tier(asked) not in possible:
        names = ", ".join(f"sm{tier}" for tier in possible)
        raise TierError(
            f"Tier {asked} cannot run on {device} (sm{capability}). Choose from {names}."
        )
    return parse_tier(asked)


def missing_math(target: Target | None) -> dict[Math, str]:
    """The precisions that a target lacks, each with the reason. None means the CPU."""
    if target is None:
        lacking = (x for x, each in PRECISIONS.items() if each.tensor_cores and x not in EIGHT_BIT)
        return dict.fromkeys(lacking, "the cpu backend computes in fp32 only")
    found = {}
    for math, each in PRECISIONS.items():
        has = target.tier if target.tier < each.least_tier else target.capability
        if has < (needs := max(each.least_tier, each.least_capability)):
            found[math] = f"its tensor cores need sm{needs}, and this is sm{has}"
    return found
