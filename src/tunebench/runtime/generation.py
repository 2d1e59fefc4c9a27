"""Runs a request for new tokens: sizes the caches, finds a generator and drives it."""

from collections.abc import Iterator

import numpy as np

from tunebench.errors import ConfigError, InputError
from tunebench.frontends.network import Workload
from tunebench.ir import ops
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Array
from tunebench.plan.file import by_boundary
from tunebench.runtime.generation_request import Endings, GenerationRequest, Prompts
from tunebench.runtime.generator import Generator, with_caches_of
from tunebench.runtime.memory import block_bytes, place_tensors
from tunebench.runtime.picks import Picks, nearest_steps
from tunebench.runtime.sizes import LARGEST_UNTUNED_BATCH, LoadedPlan, Sizes

SMALLEST_CACHE = 256
"""Capacities are powers of two from here, so that one recorded step serves many calls."""
STEPS_AHEAD = 8
"""How many a GPU takes before the host looks for end tokens."""


class Generations:
    """Those of one loaded model. It keeps the last generator for the next."""

    def __init__(self, loaded: LoadedPlan, sizes: Sizes, prompts: Picks, steps: Picks) -> None:
        self._loaded, self._sizes, self._device = loaded, sizes, loaded.backends.device
        self._prompt_picks, self._step_picks = prompts, steps
        self._lock = sizes.executables.lock
        self._idle: Generator | None = None
        attentions = (x.op for x in sizes.graph.boundaries if isinstance(x.op, ops.Attention))
        self._short_context = next(attentions).short_context or 0

    def graph_at(self, workload: Workload) -> Graph:
        try:
            with self._lock:
                return self._sizes.graph_at(workload)
        except ConfigError as error:
            raise InputError(str(error)) from error

    def largest_batch(self, prompts: Prompts, request: GenerationRequest) -> int:
        """It also refuses more tokens than the model has positions for."""
        with self._lock:
            step = self._step_graph(prompts.longest + request.count)
            prompt = with_caches_of(self.graph_at(Workload(prompt_tokens=prompts.longest)), step)
        return min(self._sizes.budget.require_one(prompt), LARGEST_UNTUNED_BATCH[self._device.kind])

    def run(
        self, prompts: Prompts, request: GenerationRequest, rows: slice, one_by_one: bool = False
    ) -> Iterator[Array]:
        """The new tokens of one batch, some at a time. Other calls may come between them."""
        prompts, sampling, left = prompts.rows(rows), request.sampling[rows], request.count
        endings = Endings(request, len(sampling), self._loaded.math)
        at_once = STEPS_AHEAD if request.ends.size else left
        at_once = 1 if one_by_one or self._device.kind == "cpu" else at_once
        while left:
            # Past a short context, every token turns otherwise, so the caches are filled again.
            count = min(left, max(0, self._short_context + 1 - prompts.longest) or left)
            made = []
            for tokens in self._from_one_cache(prompts, sampling, count, at_once):
                made.append(tokens)
                yield endings.padded(tokens)
                if endings.all_ended:
                    return
            prompts, left = prompts.followed_by(np.hstack(made).clip(0)), left - count

    def _from_one_cache(
        self, prompts: Prompts, sampling: Array, count: int, at_once: int
    ) -> Iterator[Array]:
        length, batch = prompts.longest, len(sampling)
        with self._lock, self._device.in_use():
            self._sizes.executables.done.synchronize()  # Calls use the same scratch memory.
            step = self._step_graph(length + count - 1)
            prompt = with_caches_of(self.graph_at(Workload(prompt_tokens=length)), step)
            generator = self._take_generator(batch, prompt, step, length + count)
            steps = by_boundary(nearest_steps(self._prompt_picks, length, batch))
            generator.start((prompt, steps), prompts, sampling)
            tokens = generator.take(min(at_once, count))
        try:
            yield tokens
            for made in range(at_once, count, at_once):
                with self._lock, self._device.in_use():
                    self._sizes.executables.done.synchronize()
                    tokens = generator.take(min(at_once, count - made))
                yield tokens
        finally:
            self._idle = generator

    def _take_generator(self, batch: int, prompt: Graph, step: Graph, tokens: int) -> Generator:
        """The idle one, if it has room."""
        math, idle, self._idle = self._loaded.math, self._idle, None
        nbytes = max(block_bytes(place_tensors(graph, batch, math)) for graph in (prompt, step))
        if idle and (idle.batch, idle.graph) == (batch, step) and idle.block.nbytes >= nbytes:
            return idle
        del idle  # Its memory is freed first.
        planned = step, by_boundary(nearest_steps(self._step_picks, tokens, batch))
        tools = self._loaded.backends, self._sizes.executables.storage
        return Generator(*tools, math, batch, planned, nbytes)

    def _step_graph(self, tokens: int) -> Graph:
        """One whose caches hold these tokens. They outgrow a short context only if those do."""
        most = self._short_context if tokens <= self._short_context else np.inf
        if (idle := self._idle) and tokens <= idle.graph.steps <= most:
            return idle.graph
        capacity = int(min(max(SMALLEST_CACHE, 1 << (tokens - 1).bit_length()), most))
        try:
            return self._loaded.network.graph(Workload(generated_tokens=capacity))
        except ConfigError:  # The model has fewer positions, which may still be enough.
            return self.graph_at(Workload(generated_tokens=tokens))
