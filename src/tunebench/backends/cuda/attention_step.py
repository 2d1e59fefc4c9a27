"""One step of a decoder's attention, and the weights and macros that its prompt shares."""

from collections.abc import Iterator
from functools import partial
from math import e, log2, prod

import numpy as np

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import kernel_for, lanes_holding, one_launch, vector_width
from tunebench.devices.base import Buffer
from tunebench.devices.launches import Argument, Geometry, ceil_div, divisor, round_up
from tunebench.devices.tiers import Target
from tunebench.ir.ops import Attention
from tunebench.ir.problem import Problem

# A step's threads, and keys for each seat.
STEP_BLOCKS = (256, 4), (512, 2), (128, 4), (256, 2), (128, 8), (256, 8), (512, 4)
# On tensor cores: its threads, its tiles of 16 keys, and the blocks of a multiprocessor.
MMA_STEP_BLOCKS = (256, 3, 1), (512, 1, 1), (256, 1, 1), (256, 2, 1), (256, 1, 2), (128, 1, 2)
MMA_QUERIES, MMA_HELD_ELEMENTS, MOST_SPLITS = 8, 256 * 256, 32
MMA_STEP = "shared_cache_mma_"
LONG_CACHE = 1 << 14
"""Keys times heads, from which the tensor cores are the best guess."""


def turns(op: Attention, site: Site) -> Buffer:
    capacity = site.problem.inputs[1].shape[3]
    return site.constant(
        ("turns", capacity),
        lambda: op.rotations(site.weights, capacity, np.arange(capacity)).astype(np.float32),
    )


def gains(op: Attention, site: Site) -> Buffer | None:
    return None if op.eps is None else site.weight("gains")


def softmax_scale(op: Attention, head: int) -> float:
    """For a softmax that uses exp2."""
    return log2(e) * op.score_scale(head)


def score_defines(op: Attention) -> dict[str, int | str]:
    return {"WINDOW": op.window or 0, "CAP": f"{float(op.cap or 0)}f"}


class AttentionStep:
    """One step of a decoder's attention, as both of its kernels see it."""

    def __init__(self, op: Attention, problem: Problem, target: Target) -> None:
        self._op, self._problem, self._target = op, problem, target
        *_, self._capacity, head = problem.inputs[1].shape
        self._head, self._keys = head, min(self._capacity, op.window or self._capacity)
        # A head's lanes lie in one warp, so a wide one takes more than 16 bytes a lane.
        self._vector = 8 if head > 128 and head % 8 == 0 else vector_width(problem, head)
        self._lanes = lanes_holding(head // self._vector, 1)
        self._partial_bytes = round_up(4 * (head + 2), 16)

    @property
    def is_long(self) -> bool:
        return self._problem.batch * self._op.heads * self._keys > LONG_CACHE

    def _arguments(self, splits: int, site: Site) -> tuple[Argument, ...]:
        op, words = self._op, splits * self._problem.output.size
        mail = site.zeros(8 * words) if splits > 1 else None
        tensors = *site.inputs, turns(op, site), gains(op, site), site.output, mail
        sizes = op.key_heads, self._capacity, divisor(op.heads // op.key_heads)
        return ((*tensors, *sizes, softmax_scale(op, self._head), float(op.eps or 0)),)

    def _candidate(
        self, name: str, kernel: str, span: int, resident: int, shared: int, **macros: int
    ) -> Candidate:
        """A block takes `span` keys at a time."""
        op, blocks = self._op, (self._op.heads // macros["QUERIES"], self._problem.batch)
        room = resident * self._target.multiprocessors // prod(blocks)
        splits = max(1, min(ceil_div(self._keys, span), room, MOST_SPLITS))
        shape = {"HEAD": self._head, "VECTOR": self._vector, "LANES": self._lanes}
        options = {"NORM": op.eps is not None, **score_defines(op)}
        return one_launch(
            name,
            kernel_for(kernel, self._problem, **shape, **options, **macros),
            partial(Geometry, (*blocks, splits), macros["THREADS"], shared, roomy=True),
            partial(self._arguments, splits),
        )

    def by_seats(self) -> Iterator[Candidate]:
        for threads, rounds in STEP_BLOCKS if self._lanes <= 32 else ():
            sizes = threads // self._lanes * rounds, 1, threads // 32 * self._partial_bytes
            macros = {"QUERIES": 1, "THREADS": threads, "ROUNDS": rounds}
            yield self._candidate(
                f"held_cache_t{threads}_r{rounds}", "attention_step", *sizes, **macros
            )

    def on_tensor_cores(self) -> Iterator[Candidate]:
        head, sharing = self._head, self._op.heads // self._op.key_heads
        if self._problem.x.element_bytes != 2 or head % 32 or self._lanes > 32:
            return
        queries = max(n for n in range(1, MMA_QUERIES + 1) if sharing % n == 0)
        for threads, tiles, resident in MMA_STEP_BLOCKS:
            shared = queries * ((threads // 32 + 1) * self._partial_bytes + 2 * head)
            fits = max(256, threads) * tiles * head <= MMA_HELD_ELEMENTS  # Else it spills.
            if fits and queries * self._lanes <= threads and shared <= self._target.shared_bytes:
                name = f"{MMA_STEP}t{threads}_a{tiles}_b{resident}"
                macros = {"QUERIES": queries, "THREADS": threads, "TILES": tiles}
                sizes = threads // 2 * tiles, resident, shared
                yield self._candidate(name, "attention_step_mma", *sizes, **macros)

    def candidates(self) -> Iterator[Candidate]:
        seats, cores = list(self.by_seats()), list(self.on_tensor_cores())
        return iter([*cores, *seats] if self.is_long else [*seats[:3], *cores[:3], *seats[3:]])


def refitted(op: Attention, problem: Problem, target: Target, name: str) -> str:
    """What was picked for a short cache is several times too slow for a long one."""
    if not (op.length and problem.inputs[2:]) or name.startswith(MMA_STEP):
        return name
    step = AttentionStep(op, problem, target)
    return next((each.name for each in step.on_tensor_cores()), name) if step.is_long else name
