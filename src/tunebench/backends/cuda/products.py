"""Convolution and linear: gathers each technique's proposals and orders them by estimated cost."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache

from tunebench.backends.base import Candidate
from tunebench.backends.cuda import conv_grouped, techniques, unfused
from tunebench.backends.cuda.techniques import conv_persistent, conv_tiled, conv_wgmma
from tunebench.backends.cuda.tiling import Product, Proposal, Wanted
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


def _proposals(product: Product) -> Iterator[Proposal]:
    for technique in SCALING if product.problem.is_scaled else techniques.MODULES:
        yield from technique.propose(product)


@lru_cache(maxsize=1024)
def _fused(problem: Problem, target: Target) -> list[Candidate]:
    return _ordered(list(_proposals(Product(problem, target))))


def _is_plain(op: ops.Op) -> bool:
    return isinstance(op, ops.Conv | ops.Linear) and op.activation in FUSABLE and not op.options


def named(
    op: ops.Conv | ops.Linear, problem: Problem, target: Target, name: str
) -> Iterator[Candidate]:
    """Among those of one launch, so that a new size binds its picks in a few milliseconds."""
    proposals: Iterable[Proposal] = ()
    if isinstance(op, ops.Conv) and op.options:
        proposals = conv_grouped.proposals(op, problem, target, Wanted(name))
    elif _is_plain(op):
        proposals = _proposals(Product(problem, target, Wanted(name)))
    return (each.candidate for each in proposals if each.candidate.name == name)


@lru_cache(maxsize=1024)
def refitted(problem: Problem, target: Target, name: str) -> str:
    if not _is_plain(problem.op):
        return name
    return conv_persistent.refitted(Product(problem, target, Wanted(name)))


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
