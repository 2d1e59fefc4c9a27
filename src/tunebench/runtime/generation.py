"""Runs a request for new tokens: sizes the caches, finds a generator and drives it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np

from tunebench.errors import ConfigError, InputError
from tunebench.frontends.network import Workload
from tunebench.ir import ops
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Array, Math
from tunebench.plan.file import by_boundary
from tunebench.runtime.generation_request import Endings, GenerationRequest, Prompts
from tunebench.runtime.generator import STEPS_TOGETHER, Generator, with_caches_of
from tunebench.runtime.memory import block_bytes, place_tensors
from tunebench.runtime.packed_layout import rounded_tokens
from tunebench.runtime.picks import Picks, nearest_steps, outgrows
from tunebench.runtime.recent import FEWEST_KEPT
from tunebench.runtime.sizes import LARGEST_UNTUNED_BATCH, LoadedPlan, Sizes

SMALLEST_CACHE = 256
"""Capacities are powers of two from here, so that one recorded step serves many calls."""
PROMPTS_AN_OCTAVE = 4
"""The lengths to each doubling that a prompt is rounded up to."""


def _block_bytes(math: Math, batch: int, graph: Graph) -> int:
    return block_bytes(place_tensors(graph, batch, math))


class GenerationRunner:
    """Serves one loaded model's requests. It keeps the last `Generator` for the next request."""

    def __init__(self, loaded: LoadedPlan, sizes: Sizes, prompts: Picks, steps: Picks) -> None:
        self._loaded, self._sizes, self._device = loaded, sizes, loaded.backends.device
        self._prompt_picks, self._step_picks = prompts, steps
        self._lock = sizes.executables.lock
        self._idle: Generator | None = None
        attentions = (x.op for x in sizes.graph.boundaries if isinstance(x.op, ops.Attention))
        self._short_context = next(attentions).short_context or 0
        """LongRoPE turns every token otherwise in a sequence of more tokens than this."""
        # Each takes as long as many steps of a small model on a GPU.
        self._with_caches_of = lru_cache(FEWEST_KEPT)(with_caches_of)
        self._block_bytes = lru_cache(FEWEST_KEPT)(partial(_block_bytes, loaded.math))

    def graph_at(self, workload: Workload) -> Graph:
        try:
            with self._lock:
                return self._sizes.graph_at(workload)
        except ConfigError as error:
            raise InputError(str(error)) from error

    def largest_batch(self, prompts: Prompts, request: GenerationRequest) -> int:
        """It also refuses more tokens than the model has positions for."""
        step = self._step_graph(prompts.longest + request.count)
        prompt = self._prompt_graph(prompts.longest, step)
        return min(self._sizes.budget.require_one(prompt), LARGEST_UNTUNED_BATCH[self._device.kind])

    def run(
        self, prompts: Prompts, request: GenerationRequest, rows: slice, one_by_one: bool = False
    ) -> Iterator[Array]:
        """The new tokens of one batch, some at a time. Other calls may come between them."""
        prompts, sampling, left = prompts.rows(rows), request.sampling[rows], request.count
        endings = Endings(request, len(sampling), self._loaded.math)
        at_once = STEPS_TOGETHER if request.ends.size else left
        at_once = 1 if one_by_one or self._device.kind == "cpu" else at_once
        while left:
            # A sequence that outgrows the short context fills its caches again.
            count = min(left, max(0, self._short_context + 1 - prompts.longest) or left)
            made = []
            for tokens in self._from_one_cache(prompts, sampling, count, at_once):
                made.append(tokens.copy())  # The caller may change what it gets.
                yield endings.padded(tokens)
                if endings.all_ended:
                    return
            if left := left - count:
                prompts = prompts.followed_by(np.hstack(made).clip(0))

    def _from_one_cache(
        self, prompts: Prompts, sampling: Array, count: int, at_once: int
    ) -> Iterator[Array]:
        length, batch = prompts.longest, len(sampling)
        with self._turn():
            self._sizes.executables.done.synchronize()  # Binding may free what earlier calls use.
            generator = self._take_generator(batch, length, length + count - 1)
            picks = by_boundary(nearest_steps(self._prompt_picks, length, batch))
            generator.start((self._prompt_graph(length, generator.graph), picks), prompts, sampling)
            tokens = generator.take(at_once, count)
        try:
            yield tokens
            for made in range(at_once, count, at_once):
                with self._turn():
                    tokens = generator.take(at_once, count - made)
                yield tokens
        finally:
            with self._lock.bare:  # This frees the last one, which a capture would forbid.
                self._idle = generator

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Calls on other streams use the same scratch memory, also after an interrupt here."""
        done, queue = self._sizes.executables.done, self._device.main_queue()
        with self._lock, self._device.in_use():
            queue.wait_for(done)
            try:
                yield
            finally:
                queue.set(done)

    def _take_generator(self, batch: int, length: int, tokens: int) -> Generator:
        """For prompts of this `length` that grow to `tokens`. It is the idle one, if that fits."""
        idle, self._idle = self._idle, None
        if idle and idle.batch == batch and tokens <= idle.graph.steps <= self._most_room(tokens):
            needed = self._block_bytes(batch, self._prompt_graph(length, idle.graph))
            if needed <= idle.block.nbytes:
                return idle
        del idle  # Its memory is freed first.
        step = self._step_graph(tokens)
        nbytes = max(self._block_bytes(batch, x) for x in (self._prompt_graph(length, step), step))
        backends, storage = self._loaded.backends, self._sizes.executables.storage
        steps = by_boundary(nearest_steps(self._step_picks, tokens, batch))
        if outgrows(self._step_picks, tokens, batch):
            steps = backends.borrowed(step, batch, steps)
        return Generator(backends, storage, self._loaded.math, batch, (step, steps), nbytes)

    def _most_room(self, tokens: int) -> float:
        """A cache's size chooses its rotation, so it passes the short context only if these do."""
        return self._short_context if tokens <= self._short_context else np.inf

    def _prompt_graph(self, length: int, step: Graph) -> Graph:
        """A length takes longer to bind than to run on a GPU, so there it is rounded up."""
        if self._device.kind == "cuda" and Workload(prompt_tokens=length) not in self._prompt_picks:
            length = min(rounded_tokens(length, PROMPTS_AN_OCTAVE), step.steps)
        return self._with_caches_of(self.graph_at(Workload(prompt_tokens=length)), step)

    def _step_graph(self, tokens: int) -> Graph:
        """One whose caches hold these tokens."""
        capacity = max(SMALLEST_CACHE, 1 << (tokens - 1).bit_length())
        capacity = int(min(capacity, self._most_room(tokens)))
        try:
            return self.graph_at(Workload(generated_tokens=capacity))
        except InputError:  # The model has fewer positions, which may still be enough.
            return self.graph_at(Workload(generated_tokens=tokens))
