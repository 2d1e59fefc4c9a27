"""The LSTM: for each layer, one matrix product over all frames, then the persistent recurrence."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import elementwise, products
from tunebench.backends.cuda.launching import KERNELS, gpu_of, kernel_for, one_launch
from tunebench.devices.base import Launch, in_order
from tunebench.devices.compiler import C_TYPES, Kernel
from tunebench.devices.launches import Argument, Geometry, check_indexable, round_up
from tunebench.devices.tiers import Target, missing_math
from tunebench.ir import ops
from tunebench.ir.precision import Array, Math
from tunebench.ir.problem import Layout, Problem

Projections = Callable[[Problem], Iterable[Candidate]]
BARRIER_BYTES = 16


@dataclass(frozen=True)
class Recurrence:
    hidden: int
    lanes: int
    in_registers: int
    """Groups of four weights."""
    cluster: int = 1

    @property
    def label(self) -> str:
        return f"l{self.lanes}_s{self.in_shared}" + f"_cluster{self.cluster}" * (self.cluster > 1)

    @property
    def threads(self) -> int:
        return self.hidden * self.lanes // self.cluster

    @property
    def in_shared(self) -> int:
        return max(0, self.hidden // self.lanes - self.in_registers)

    @property
    def shared_bytes(self) -> int:
        return 8 * self.hidden + BARRIER_BYTES + 16 * self.in_shared * self.threads

    def fits(self, target: Target) -> bool:
        tiles = self.hidden % (4 * self.lanes) == 0 and self.threads % 32 == 0
        return tiles and self.threads <= 1024 and self.shared_bytes <= target.shared_bytes

    def kernel(self, output: Layout) -> Kernel:
        sizes = {"HIDDEN": self.hidden, "LANES": self.lanes, "IN_SHARED": self.in_shared}
        out = C_TYPES[output.element]
        return Kernel.of(KERNELS / "lstm.cu", OUT=out, CLUSTER=self.cluster, **sizes)

    def pack(self, recurrent: Array) -> Array:
        """[2, 4 * hidden, hidden] in the order that the kernel describes."""
        split = recurrent.reshape(2, 4, self.hidden, -1, self.lanes, 4)  # way, gate, unit, j, lane
        by_slot = [split[:, np.arange(4) ^ lane, :, :, lane] for lane in range(self.lanes)]
        return np.stack(by_slot).transpose(2, 4, 1, 3, 0, 5)  # way, j, slot, unit, lane


def _recurrences(hidden: int, batch: int, target: Target) -> list[Recurrence]:
    """A cluster shortens each frame, but pays only while there are multiprocessors to spare."""
    clusters = [n for n in (4, 2) if target.tier == 90 and 2 * batch * n <= target.multiprocessors]
    shapes = [Recurrence(hidden, 4, 54, cluster) for cluster in clusters]
    alone = ((2, 54),) if clusters else ((2, 54), (4, 24), (2, 50))
    shapes += [Recurrence(hidden, *sizes) for sizes in alone]
    return list({each.label: each for each in shapes if each.fits(target)}.values())


def with_projections(
    op: ops.Lstm, problem: Problem, target: Target, projections: Projections, ranks: int
) -> Iterator[Candidate]:
    """Each recurrence with each of the first `ranks` choices for the matrix products.

    States and gates stay float32 in every math mode: rounding them would build up over the frames.
    """
    batch, _, frames, _ = problem.x.shape
    states = problem.output.of("float32")
    drive = Layout((batch, 1, frames, 8 * op.hidden), "float32")
    widen = Problem.derive(ops.Activate("none"), (problem.x,), "float32", problem.math)
    widening = elementwise.activate(ops.Activate("none"), widen, target)[0]

    def bind(recurrence: Recurrence, steps: list[tuple[Problem, Candidate]], site: Site) -> Launch:
        check_indexable("The LSTM's gates", drive.shape)
        gpu, launches, x = gpu_of(site.device), [], site.x
        gates, between = site.scratch(drive.nbytes), site.scratch(states.nbytes)
        if problem.x.element != "float32":
            x = site.scratch(widen.output.nbytes)
            launches.append(widening.bind(site.part("widen", widen, [site.x], x)))
        blocks = recurrence.cluster
        geometry = Geometry((batch, 2, blocks), recurrence.threads, recurrence.shared_bytes, blocks)
        for layer in range(op.layers):
            product, candidate = steps[min(layer, 1)]
            weights = {name: site.weights[f"{layer}.{name}"] for name in ("weight", "bias")}
            launches.append(candidate.bind(site.part(str(layer), product, [x], gates, weights)))
            pack = partial(recurrence.pack, site.weights[f"{layer}.recurrent"])
            recurrent = site.constant((layer, recurrence.lanes), pack)
            is_last = layer == op.layers - 1
            x, layout = (site.output, problem.output) if is_last else (between, states)
            kernel = recurrence.kernel(layout)
            launches.append(gpu.launcher(kernel, geometry, gates, recurrent, x, frames))
        return in_order(launches)

    recurrences = _recurrences(op.hidden, batch, target)
    has_tf32 = problem.precision.tensor_cores and "tf32" not in missing_math(target)
    maths: list[Math] = ["tf32", "fp32"] if has_tf32 else ["fp32"]
    for rank in range(ranks):
        for math in maths:
            linear = ops.Linear(8 * op.hidden)
            layers = [Problem.derive(linear, (x,), "float32", math) for x in (widen.output, states)]
            steps = [(p, c) for p in layers for c in islice(projections(p), rank, rank + 1)]
            if len(steps) < len(layers):
                continue
            names = "+".join(dict.fromkeys(candidate.name for _, candidate in steps))
            shared = [*widening.kernels, *(k for _, candidate in steps for k in candidate.kernels)]
            for each in recurrences:
                name = f"persistent_{each.label}+{math}_{names}"
                kernels = each.kernel(states), each.kernel(problem.output), *shared
                yield Candidate(name, partial(bind, each, steps), kernels)


def _bare(problem: Problem, target: Target) -> Iterator[Candidate]:
    batch, rows, hidden = problem.output.shape
    shared_bytes = 6 * hidden * 4

    def arguments(site: Site) -> tuple[Argument, ...]:
        weights = site.constant("gates last", lambda: site.weights["recurrent"].T)
        return site.x, site.output, weights, rows - 1, hidden

    if shared_bytes <= target.shared_bytes:
        for threads in dict.fromkeys(min(round_up(4 * hidden, 32), n) for n in (1024, 512)):
            geometry = partial(Geometry, (batch,), threads, shared_bytes)
            kernel = kernel_for("recurrence", problem)
            yield one_launch(f"gate_per_thread_t{threads}", kernel, geometry, arguments)


def candidates(op: ops.Lstm, problem: Problem, target: Target) -> Iterator[Candidate]:
    if op.bare:
        return _bare(problem, target)
    linears = partial(products.candidates, ops.Linear(8 * op.hidden), target=target)
    return with_projections(op, problem, target, linears, ranks=2)


def named(op: ops.Lstm, problem: Problem, target: Target, name: str) -> Iterator[Candidate]:
    """With the products that the name lists, wherever the cost model now ranks those."""
    wanted = name.partition("+")[2].partition("_")[2].split("+")

    def linears(layer: Problem) -> Iterator[Candidate]:
        own = wanted[0] if layer.x.shape == problem.x.shape else wanted[-1]
        offered = products.candidates(ops.Linear(8 * op.hidden), layer, target)
        return (each for each in offered if each.name == own)

    return (x for x in with_projections(op, problem, target, linears, ranks=1) if x.name == name)
