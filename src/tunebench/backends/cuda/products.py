"""Convolution and linear: gathers each technique's proposals and orders them by estimated cost."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from tunebench.backends.base import Candidate
from tunebench.backends.cuda import conv_grouped, techniques, unfused
from tunebench.backends.cuda.techniques import conv_persistent, conv_tiled, conv_wgmma
from tunebench.backends.cuda.tiling import Product, Proposal
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem

FUSABLE: tuple[ops.Activation, ...] = ("none", *ops.ELEMENTWISE_ACTIVATIONS)
SCALING = conv_persistent, conv_tiled, conv_wgmma
"""The techniques that read and write 8 bits."""
PLAUSIBLE = 4
"""A technique gets an early try if its best estimate is within this factor of the lowest."""


def _ordered(proposals: list[Proposal]) -> list[Candidate]:
    """Estimates are rough, so the front of the list is kept varied."""
    proposals = sorted(proposals, key=lambda proposal: proposal.cycles)
    seen: Counter[object] = Counter()

    def wave(proposal: Proposal) -> int:
        kernel = proposal.candidate.kernels[0]
        seen.update([kernel, kernel.source])
        if seen[kernel.source] == 1 and proposal.cycles <= PLAUSIBLE * proposals[0].cycles:
            return 0
        return 1 if seen[kernel] <= 2 else 2

    return [proposal.candidate for proposal in sorted(proposals, key=wave)]


@lru_cache(maxsize=1024)
def _fused(problem: Problem, target: Target) -> list[Candidate]:
    product = Product(problem, target)
    modules = SCALING if problem.is_scaled else techniques.MODULES
    return _ordered([proposal for each in modules for proposal in each.propose(product)])


def gated(problem: Problem, target: Target) -> list[Candidate]:
    """For a linear whose only option is its gate."""
    return _ordered(list(conv_persistent.propose(Product(problem, target))))


def candidates(op: ops.Conv | ops.Linear, problem: Problem, target: Target) -> Iterable[Candidate]:
    if isinstance(op, ops.Conv) and op.options:
        return conv_grouped.candidates(op, problem, target)
    fused = _fused(problem, target) if op.activation in FUSABLE else []
    return fused or unfused.completed(
        op, problem, target, FUSABLE, lambda core: _fused(core, target)
    )
