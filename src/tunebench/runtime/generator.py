"""Generation on the device: a prompt's program and a step's, over the same caches."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from importlib import import_module

import numpy as np

from tunebench.backends.base import Storage
from tunebench.devices.base import Buffer, Launch, in_order
from tunebench.ir.graph import Graph, Tensor
from tunebench.ir.precision import Array, Math
from tunebench.ir.sampling import SAMPLING
from tunebench.plan.file import Step
from tunebench.runtime.generation_request import Prompts
from tunebench.runtime.program import OpenBackends, Program, ProgramBuilder

Planned = tuple[Graph, Mapping[str, Step]]
KEPT_PROMPTS = 32
STEPS_TOGETHER = 4
"""A GPU takes so many as one graph, and the host looks for end tokens after each such stride."""


def with_caches_of(prompt: Graph, step: Graph) -> Graph:
    """A prompt's graph whose caches have room for the steps that follow."""
    roomy: dict[str, Tensor] = {x.name: x for x in step.state}
    boundaries = (
        replace(each, inputs=tuple(roomy.get(x.name, x) for x in each.inputs))
        for each in prompt.boundaries
    )
    return replace(prompt, boundaries=tuple(boundaries))


class Generator:
    """Holds the memory and the recorded step of one batch size and one capacity."""

    def __init__(
        self,
        backends: OpenBackends,
        storage: Storage,
        math: Math,
        batch: int,
        step: Planned,
        nbytes: int,
    ) -> None:
        self._backends, self._storage, self._math = backends, storage, math
        self._device, self.batch, self.graph = backends.device, batch, step[0]
        self.block = self._device.allocate(nbytes)
        self._result = self.graph.output.tensor.layout(batch, math)
        self._logits = self._device.allocate(self._result.nbytes)
        self._tokens = self._device.upload(np.zeros((batch, self.graph.steps), np.int64))
        self._chosen = self._device.allocate(self._tokens.nbytes)
        self._sampling = self._device.allocate(batch * SAMPLING.itemsize)
        program = self._assemble(step, self._tokens)
        assert program.state.position
        self._positions = program.state.position
        if self._device.kind == "cuda":
            program.state.over(slice(1), program.one_pass)()  # Libraries finish loading now.
        buffers = self._logits, self._sampling, self._tokens, self._positions, self._chosen
        sizes = batch, self._result.shape[-1], self.graph.steps
        backend = import_module(f"tunebench.backends.{self._device.kind}.sampling")
        self._choose: Launch = backend.token_chooser(self._device, *sizes, *buffers)
        self._one_step = in_order([program.one_pass, self._choose])
        self._step = self._device.record(self._one_step)
        self._prompts: dict[int, Launch] = {}
        self._queue = self._device.main_queue()
        self._arrived = self._queue.new_mark(timed=False)
        self._received = self._device.allocate_host(self._chosen.nbytes).view(np.int64)
        self._queued = self._taken = 0
        """Counts of new tokens."""

    def _assemble(self, planned: Planned, ids: Buffer) -> Program:
        tools, (graph, steps) = (self._backends, self._storage), planned
        ports = [ids], self._logits
        return ProgramBuilder(graph, self.batch, self._math, *tools, *ports, self.block).assemble(
            steps
        )

    def _run_prompt(self, prompt: Planned, ids: Array) -> None:
        packed, length = self._tokens.part(0, ids.nbytes), ids.shape[1]
        is_new = length not in self._prompts
        launch = self._assemble(prompt, packed).launch if is_new else self._prompts.pop(length)
        self._device.write(packed, ids)
        launch()
        if is_new:  # Libraries have now finished loading, which a capture would forbid.
            launch = self._device.record(launch)
        self._prompts = dict([*self._prompts.items(), (length, launch)][-KEPT_PROMPTS:])

    def start(self, prompt: Planned, prompts: Prompts, sampling: Array) -> None:
        """Fills the caches, and chooses the first new token. The graph may take more tokens."""
        device, lengths, (length,) = self._device, prompts.lengths, prompt[0].inputs[0].shape
        tokens = np.zeros((self.batch, self.graph.steps), np.int64)
        tokens[:, : prompts.longest] = prompts.ids
        if prompts.longest > 1:
            self._run_prompt(prompt, np.ascontiguousarray(tokens[:, :length]))
        device.write(self._tokens, tokens)
        device.write(self._positions, lengths - 1)
        sampling["prompt_length"] = lengths
        device.write(self._sampling, sampling)
        # The prompt gave the logits of the last place. A shorter one's come from a step at its end.
        (self._choose if 1 < lengths.min() == length else self._step)()
        self._queued, self._taken = 1, 0

    @cached_property
    def _stride(self) -> Launch:
        return self._device.record(in_order([self._one_step] * STEPS_TOGETHER))

    def _queue_steps(self, tokens: int) -> None:
        while self._queued + STEPS_TOGETHER <= tokens:
            self._stride()
            self._queued += STEPS_TOGETHER
        while self._queued < tokens:
            self._step()
            self._queued += 1

    def take(self, count: int, left: int) -> Array:
        """The next `count` of the `left` tokens. While the host looks at them, a GPU goes on."""
        count = min(count, left)
        values = self._received[: count * self.batch]
        part = self._chosen.part(self._taken * self.batch * values.itemsize, values.nbytes)
        self._taken += count
        self._queue_steps(self._taken)
        self._queue.download(values, part)
        self._queue.set(self._arrived)
        if self._device.kind == "cuda":
            self._queue_steps(self._taken + min(count, left - count))
        self._arrived.synchronize()
        return values.reshape(count, self.batch).T.copy()
