"""Finishes a convolution or linear with our small kernels, where its own cannot fuse the rest."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import arrays, elementwise
from tunebench.devices.base import Launch, in_order
from tunebench.devices.launches import check_indexable
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem

Step = tuple[Problem, Candidate]


def split(
    op: ops.Conv | ops.Linear, problem: Problem, target: Target, fusable: Iterable[ops.Activation]
) -> tuple[Problem, list[Step]]:
    """The product with only a fusable activation and no pool, and the steps that must follow it."""
    kept = op.activation if op.activation in fusable else "none"
    bare = replace(op, activation=kept)
    bare = replace(bare, pool=1) if isinstance(bare, ops.Conv) else bare
    core = Problem.derive(bare, problem.inputs, problem.output.element, problem.math)

    def following(step: ops.Op, family: Callable[..., list[Candidate]]) -> Step:
        after = Problem.derive(step, (core.output,), problem.output.element, problem.math)
        return after, family(step, after, target)[0]

    tail = []
    if kept != op.activation:
        tail.append(following(ops.Activate(op.activation), elementwise.activate))
    if isinstance(op, ops.Conv) and op.pool > 1:
        tail.append(following(ops.MaxPool((1, op.pool), (1, op.pool)), arrays.max_pool))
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
        name, needed = first.name + suffix, first.kernels + kernels
        yield Candidate(name, partial(bind, first), needed, first.effort) if tail else first
