"""Finishes a convolution or linear with our small kernels, where its own cannot fuse the rest."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import elementwise, pooling
from tunebench.devices.base import Launch, in_order
from tunebench.devices.launches import check_indexable
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem


def split(
    op: ops.Conv | ops.Linear, problem: Problem, target: Target, fusable: Iterable[ops.Activation]
) -> tuple[Problem, list[tuple[Problem, Candidate]]]:
    """The product with only a fusable activation and no pool, and the steps that must follow it."""
    kept = op.activation if op.activation in fusable else "none"
    bare = (
        replace(op, activation=kept, pool=1)
        if isinstance(op, ops.Conv)
        else replace(op, activation=kept)
    )
    core = Problem.derive(bare, problem.inputs, problem.output.element, problem.math)

    def following(step: ops.Op) -> Problem:
        return Problem.derive(step, (core.output,), problem.output.element, problem.math)

    tail = []
    if kept != op.activation:
        activate = ops.Activate(op.activation)
        tail.append(
            (following(activate), elementwise.activate(activate, following(activate), target)[0])
        )
    if isinstance(op, ops.Conv) and op.pool > 1:
        pool = ops.MaxPool((1, op.pool), (1, op.pool))
        tail.append((following(pool), pooling.max_pool(pool, following(pool), target)[0]))
    return core, tail


def completed(
    op: ops.Conv | ops.Linear,
    problem: Problem,
    target: Target,
    fusable: Iterable[ops.Activation],
    cores: Callable[[Problem], Iterable[Candidate]],
) -> Iterator[Candidate]:
    """Each candidate that `cores` has for the bare product, with what must follow it."""
    core, tail = split(op, problem, target, fusable)

    def bind(first: Candidate, site: Site) -> Launch:
        check_indexable("The unpooled output", core.output.shape)
        raw = site.output if core.output == problem.output else site.scratch(core.output.nbytes)
        launches = [first.bind(site.part("product", core, site.inputs, raw))]
        for step, candidate in tail:
            into = site.output if step.output == problem.output else raw
            launches.append(candidate.bind(site.part("tail", step, [raw], into)))
        return in_order(launches)

    suffix = "".join(f"+{type(step.op).__name__.lower()}" for step, _ in tail)
    kernels = tuple(kernel for _, candidate in tail for kernel in candidate.kernels)
    for first in cores(core):
        yield (
            Candidate(
                first.name + suffix, partial(bind, first), first.kernels + kernels, first.effort
            )
            if tail
            else first
        )
