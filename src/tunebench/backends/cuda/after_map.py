"""A layer norm or a reduction whose kernel computes the map before it."""

from collections.abc import Iterable
from dataclasses import replace

from tunebench.backends.base import Candidate
from tunebench.backends.cuda import arrays, norms
from tunebench.backends.cuda.mapping import Source
from tunebench.devices.launches import check_indexable
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem


def candidates(op: ops.AfterMap, problem: Problem, target: Target) -> Iterable[Candidate]:
    count, *item = op.form
    mapped = replace(problem.x, shape=(problem.batch * count, *item))
    check_indexable("A tensor", mapped.shape)
    alone = Problem.derive(op.then, (mapped,), problem.output.element, problem.math)
    alone = replace(alone, output=replace(alone.output, twin=problem.output.twin))
    source = Source(problem, op.first)
    if isinstance(op.then, ops.LayerNorm):
        return norms.layer_norm(op.then, alone, target, source)
    assert isinstance(op.then, ops.Reduce)
    return arrays.reduce(op.then, alone, target, source)
