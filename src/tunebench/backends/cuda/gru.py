"""The GRU's recurrence."""

from collections.abc import Iterator
from functools import partial

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import kernel_for, one_launch
from tunebench.devices.launches import Argument, Geometry, round_up
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem


def candidates(op: ops.Gru, problem: Problem, target: Target) -> Iterator[Candidate]:
    batch, frames, hidden = problem.output.shape
    kernel = kernel_for("gru", problem, RESET_AFTER=int(op.reset_after), ACTIVATION=op.function)
    shared_bytes = 4 * round_up(hidden, 4) * 4

    def arguments(site: Site) -> tuple[Argument, ...]:
        weights = site.constant("gates last", lambda: site.weights["recurrent"].T)
        return site.x, site.output, weights, site.weight("bias"), frames, hidden

    if shared_bytes <= target.shared_bytes:
        for threads in dict.fromkeys(min(round_up(3 * hidden, 32), n) for n in (1024, 512)):
            geometry = partial(Geometry, (batch,), threads, shared_bytes)
            yield one_launch(f"gate_per_thread_t{threads}", kernel, geometry, arguments)
