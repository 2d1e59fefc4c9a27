"""Gives the steps of a plan the scales that they store their results with."""

from collections.abc import Mapping
from dataclasses import replace

from tunebench.ir.graph import Graph
from tunebench.ir.precision import Math
from tunebench.lowering.eight_bit import Readers, Scales, in_eight_bits
from tunebench.tuning.mixing import Steps


def scaled_steps(graph: Graph, steps: Steps, available: Mapping[Math, Scales]) -> Steps:
    """A step that is left with no 8-bit operands then says so: its math is fp16."""
    if not available:
        return steps
    readers, offered = Readers(graph), {}
    for name in readers.roundable:
        deciding = [each.name for each in readers.products_of(name)] or [name]
        scales = (available.get(steps[each].math, {}).get(name) for each in deciding)
        if scale := next(filter(None, scales), None):
            offered[name] = scale
    maths = {name: step.math for name, step in steps.items()}
    return {
        each.name: replace(
            steps[each.name],
            math=each.computes_in(maths[each.name]),
            scale=offered[each.name] if "output_scale" in each.weights else None,
        )
        for each in in_eight_bits(graph, maths, offered).boundaries
    }
