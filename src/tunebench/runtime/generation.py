"""Greedy generation: a prompt's program and a step's, over the same caches."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from tunebench.backends.base import Storage
from tunebench.devices.base import Buffer, Launch
from tunebench.errors import ExecutionError
from tunebench.ir.graph import Graph, Tensor
from tunebench.ir.precision import Array, Math
from tunebench.plan.file import Step
from tunebench.runtime.program import OpenBackends, Program, ProgramBuilder

Planned = tuple[Graph, Mapping[str, Step]]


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
        self._tokens = np.zeros((batch, self.graph.steps), np.int64)
        self._ids = self._device.upload(self._tokens)
        program = self._assemble(step, self._ids)
        self._state = program.state
        if self._device.kind == "cuda":
            self._state.over(slice(1), program.one_pass)()  # Libraries finish loading now.
        self._step = self._device.record(program.one_pass)
        self._prompt: tuple[int, Launch] | None = None

    def _assemble(self, planned: Planned, ids: Buffer) -> Program:
        tools, (graph, steps) = (self._backends, self._storage), planned
        ports = [ids], self._logits
        return ProgramBuilder(graph, self.batch, self._math, *tools, *ports, self.block).assemble(
            steps
        )

    def _likeliest(self, length: int, penalty: float) -> Array:
        """The token that follows the first `length`, each of which is made less likely."""
        logits = self._device.read(self._logits, self._result)[:, 0]
        if penalty != 1:
            logits, seen = logits.copy(), (np.arange(self.batch)[:, None], self._tokens[:, :length])
            logits[seen] = np.where(
                logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty
            )
        tokens = np.asarray(logits.argmax(1))  # NaN wins, so the winners show any.
        if not np.isfinite(logits[np.arange(self.batch), tokens]).all():
            raise ExecutionError(
                f"The model's logits are not finite in {self._math}. Use bf16, tf32 or fp32."
            )
        return tokens

    def run(
        self, prompt: Planned, ids: Array, count: int, ends: Collection[int], penalty: float
    ) -> Array:
        """Up to `count` new tokens. A sequence that has ended repeats its last."""
        length, tokens = ids.shape[1], self._tokens
        packed = self._ids.part(0, ids.nbytes)
        if self._prompt is None or self._prompt[0] != length:
            self._prompt = length, self._assemble(prompt, packed).launch
        self._device.write(packed, ids)
        self._prompt[1]()
        tokens[:, :length] = ids
        tokens[:, length] = self._likeliest(length, penalty)
        for position in range(length, length + count - 1):
            ended = np.isin(tokens[:, position], list(ends)) if ends else np.False_
            if ended.all():
                return tokens[:, length : position + 1].copy()
            self._device.write(self._ids, tokens)
            self._state.over(slice(position, position + 1), self._step)()
            likeliest = self._likeliest(position + 1, penalty)
            tokens[:, position + 1] = np.where(ended, tokens[:, position], likeliest)
        return tokens[:, length : length + count].copy()
