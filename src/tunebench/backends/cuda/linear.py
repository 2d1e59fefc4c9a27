"""A linear: one kernel for a few rows, or else a norm's kernel, any product and a gate's."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import norms, products, projection, quantised
from tunebench.backends.cuda.launching import covering, gpu_of, kernel_for, vector_width
from tunebench.backends.cuda.tiling import SLAB_BYTES, gate_of
from tunebench.devices.base import Launch, in_order
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Argument, check_indexable, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem

FEW_ROWS, MOST_ROWS = 8, 32
"""Up to the first, the fused kernel is a decoder's best guess. Up to the second, it is tried."""
SMALL_KERNEL_THREADS = 256


def _reads_rows(problem: Problem) -> bool:
    """Whether every product can read `weight_rows`, which steps and prompts then share."""
    is_rounded = problem.precision.tensor_cores and problem.x.element == "float32"
    return not (is_rounded or problem.x.shape[-1] * problem.x.element_bytes % SLAB_BYTES)


def _fused(op: ops.Linear, problem: Problem, target: Target) -> Iterable[Candidate]:
    if op.quantised:
        return quantised.fused(op, problem, target, **projection.option_macros(op, problem))
    return projection.Projection(op, problem, target).candidates()


def small_kernels(op: ops.Linear, problem: Problem) -> dict[str, Kernel]:
    """Those that a linear needs around it, by name."""
    kernels = {}
    if op.eps is not None:
        kernels["norm"] = norms.rms_norm_kernel(replace(problem, output=problem.x))
    if op.gated:
        vector = vector_width(problem, op.channels)
        kernels["gate"] = kernel_for("gate", problem, VECTOR=vector, GATE=gate_of(op))
    return kernels


def around(
    op: ops.Linear, problem: Problem, linears: Callable[[Problem], Iterable[Candidate]]
) -> Iterator[Candidate]:
    """Each candidate that `linears` has for the bare product, with the norm and the gate."""
    if op.gated and (problem.inputs[1:] or op.activation != "none"):
        return
    element = problem.x.element if op.gated else problem.output.element
    bare = ops.Linear(op.columns, op.activation)
    core = Problem.derive(bare, problem.inputs, element, problem.math)
    yield from _completed(op, problem, core, linears(core), small_kernels(op, problem))


def _gating(op: ops.Linear, problem: Problem, target: Target) -> Iterator[Candidate]:
    """The products that apply the gate themselves, with the norm."""
    core = replace(problem, op=ops.Linear(op.channels, gated=True, gate=op.gate))
    norm = small_kernels(replace(op, gated=False), problem)
    return _completed(op, problem, core, products.gated(core, target), norm)


def _completed(
    op: ops.Linear,
    problem: Problem,
    core: Problem,
    linears: Iterable[Candidate],
    kernels: dict[str, Kernel],
) -> Iterator[Candidate]:
    """Each of `linears`, which solve `core`, between these of the `small_kernels`."""
    rows = problem.x.size // problem.x.shape[-1]

    def bind(linear: Candidate, site: Site) -> Launch:
        def small(name: str, threads: int, *arguments: Argument) -> Launch:
            geometry = replace(covering(threads, SMALL_KERNEL_THREADS), roomy=True)
            return gpu_of(site.device).launcher(kernels[name], geometry, *arguments)

        check_indexable("The ungated output", core.output.shape)
        x, raw, before, after = site.x, site.output, [], []
        if op.eps is not None:
            x = site.scratch(x.nbytes)
            before.append(small("norm", 32 * rows, site.x, x, rows, float(op.eps), None, None))
        if "gate" in kernels:
            raw = site.scratch(core.output.nbytes)
            pieces = op.channels // vector_width(problem, op.channels)
            count = rows * pieces
            after.append(small("gate", count, raw, site.output, count, divisor(pieces)))
        if not site.plain_weight and _reads_rows(problem):
            site = replace(site, plain_weight=projection.weight_rows(site))
        weights = ChainMap(cast(Any, site.weights), {"bias": np.zeros(op.columns, np.float32)})
        product = linear.bind(site.part("product", core, (x, *site.inputs[1:]), raw, weights))
        return in_order([*before, product, *after])

    for each in linears:
        name = "norm+" * ("norm" in kernels) + each.name + "+gate" * ("gate" in kernels)
        yield Candidate(name, partial(bind, each), (*each.kernels, *kernels.values()), each.effort)


def _tiled(target: Target, problem: Problem) -> Iterable[Candidate]:
    op = problem.op
    assert isinstance(op, ops.Linear)
    if op.quantised:
        return quantised.after_unpacking(op, problem, partial(_tiled, target))
    if not op.options:
        return products.candidates(op, problem, target)
    apart = list(around(op, problem, partial(_tiled, target)))
    if not (op.gated and apart):
        return apart
    gating = list(_gating(op, problem, target))
    if gating and gating[0].kernels[0].source == apart[0].kernels[0].source:
        return [*gating[:8], *apart, *gating[8:]]
    # Where the bare product is best cut into smaller tiles, those are worth the gate's kernel.
    return [*apart[:2], *gating[:3], *apart[2:], *gating[3:]]


def candidates(op: ops.Linear, problem: Problem, target: Target) -> Iterator[Candidate]:
    rows, tiled = problem.x.size // problem.x.shape[-1], list(_tiled(target, problem))
    fusable = tiled and rows <= MOST_ROWS and op.activation == "none" and not problem.is_scaled
    fused = list(_fused(op, problem, target)) if fusable else []
    front = (fused, []) if rows <= FEW_ROWS and op.options else (tiled[:4], fused[:2])
    yield from dict.fromkeys([*front[0], *front[1], *tiled, *fused])
