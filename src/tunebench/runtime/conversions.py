"""The copies that join the steps of a mixed plan, where their activations differ in type."""

from collections.abc import Mapping
from math import gcd

from tunebench.ir.graph import STATE, Boundary
from tunebench.ir.ops import Access, Load, Map
from tunebench.ir.precision import Math
from tunebench.ir.problem import Layout, Problem
from tunebench.plan.file import Step

ROW = 8
"""A tensor is copied as rows of up to this many elements, so a few kernels serve every size."""


def conversions(
    boundary: Boundary, planned: Mapping[str, Step], batch: int, math: Math
) -> dict[int, Problem]:
    """By place, the inputs that were written in another type than the boundary reads.

    `math` is that of the model's inputs, and of the boundaries that have no step.
    """

    def math_of(name: str) -> Math:
        return planned[name].math if name in planned else math

    found = {}
    for place, x in enumerate(boundary.inputs):
        written, read = (x.layout(batch, math_of(name)) for name in (x.name, boundary.name))
        # A cache has one reader, which also writes it.
        if written.element != read.element and x.content not in STATE:
            width = gcd(read.size, ROW)
            flat = Layout((read.size // width, width), written.element)
            copy = Map((width,), (Load(0, Access((1,))),))
            found[place] = Problem(copy, (flat,), flat.of(read.element), "fp32")
    return found
