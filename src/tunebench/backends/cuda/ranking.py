"""The largest values of each column, and scatters. A merge sort serves both."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.arrays import lanes_for, sharing
from tunebench.backends.cuda.launching import KERNELS, covering, gpu_of, kernel_for, one_launch
from tunebench.devices.base import Buffer, Launch, in_order
from tunebench.devices.compiler import C_TYPES, Kernel
from tunebench.devices.launches import Argument, ceil_div, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.precision import WIDE_TYPES
from tunebench.ir.problem import Layout, Problem

FIRST_WAYS, WAYS, THREADS = 32, (8, 4), 256
"""How many runs the first pass merges, and the later ones."""


@dataclass(frozen=True)
class _Pass:
    """Each column has `length` entries in runs of `run`, and then `merged` in runs of `kept`."""

    kernel: Kernel
    length: int
    run: int
    merged: int
    kept: int


@dataclass(frozen=True)
class _MergeSort:
    op: ops.TopK
    x: Layout
    ways: int
    to_rows: bool
    """Whether it ends in the output. If not, it ends in entries [columns, k]."""

    @property
    def passes(self) -> Iterator[_Pass]:
        op, key = self.op, self.x.element if self.x.element in WIDE_TYPES else "float32"
        fixed = {"IN": C_TYPES[self.x.element], "KEY": C_TYPES[key]}
        length, run, ways, groups, first = self.x.shape[1], 1, FIRST_WAYS, 0, True
        while groups != 1:
            groups, kept = ceil_div(length, ways * run), min(ways * run, op.k)
            merged = (groups - 1) * kept + min(kept, length - (groups - 1) * ways * run)
            ends = {"FIRST": first, "TO_ROWS": self.to_rows and groups == 1}
            order = {"LARGEST": op.largest, "LAST": op.last, "WAYS": ways}
            kernel = Kernel.of(KERNELS / "merge_runs.cu", **fixed, **ends, **order)
            yield _Pass(kernel, length, run, merged, kept)
            length, run, ways, first = merged, kept, self.ways, False

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(dict.fromkeys(each.kernel for each in self.passes))

    def bind(self, site: Site, source: Buffer) -> tuple[list[Launch], Buffer]:
        """Its launches, and where they leave the result."""
        (batch, _, width), passes, launches = self.x.shape, list(self.passes), []
        entry_bytes = 2 * max(4, self.x.element_bytes)
        written = passes[: len(passes) - self.to_rows]
        turns = [site.scratch(batch * width * each.merged * entry_bytes) for each in written[:2]]
        for number, each in enumerate(passes):
            target = turns[number % 2] if number < len(written) else site.output
            count = batch * width * each.length
            sizes: tuple[Argument, ...] = (
                *map(divisor, (each.length, width, each.run)),
                each.kept,
                each.merged,
            )
            launches.append(
                gpu_of(site.device).launcher(
                    each.kernel, covering(count, THREADS), source, target, count, *sizes
                )
            )
            source = target
        return launches, source


def top_k(op: ops.TopK, problem: Problem, target: Target) -> Iterator[Candidate]:
    batch, length, width = problem.x.shape
    if op.k == 1 and problem.x.element not in WIDE_TYPES:
        for lanes in lanes_for(batch * width, length, width, target):
            yield one_launch(
                f"shuffle_l{lanes}",
                kernel_for("arg_best", problem, LANES=lanes, LARGEST=op.largest, LAST=op.last),
                partial(sharing, batch * width, lanes),
                lambda site: (site.x, site.output, batch * width, length, divisor(width)),
            )
        return

    def bind(sort: _MergeSort, site: Site) -> Launch:
        return in_order(sort.bind(site, site.x)[0])

    for ways in WAYS:
        sort = _MergeSort(op, problem.x, ways, to_rows=True)
        yield Candidate(f"merge_sort_w{ways}", partial(bind, sort), sort.kernels)


def scatter(op: ops.Scatter, problem: Problem, target: Target) -> Iterator[Candidate]:
    x, updates, rows = problem.inputs
    (_, length, width), (_, total, lists) = x.shape, rows.shape
    types = {"UPDATE": C_TYPES[updates.element], "NUMBER": C_TYPES[op.element or "float32"]}
    kernel = kernel_for("scatter", problem, JOIN=op.function or "replace", **types)
    sizes = x.size, divisor(length), divisor(width), total, lists

    def bind(sort: _MergeSort, site: Site) -> Launch:
        launches, ordered = sort.bind(site, site.inputs[2])
        arguments: tuple[Argument, ...] = *site.inputs[:2], ordered, site.output, *sizes
        last = gpu_of(site.device).launcher(kernel, covering(x.size, THREADS), *arguments)
        return in_order([*launches, last])

    assert rows.element == "float32"
    for ways in WAYS:
        sort = _MergeSort(ops.TopK(total, largest=False), rows, ways, to_rows=False)
        yield Candidate(f"sorted_w{ways}", partial(bind, sort), (kernel, *sort.kernels))
