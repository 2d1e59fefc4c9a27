"""A loaded decoder: logits or hidden states from a call, and greedy tokens from `generate`."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np

from tunebench.devices.interop import NUMPY, library_for
from tunebench.errors import ConfigError, InputError
from tunebench.frontends.checkpoints.generation_config import GenerationConfig
from tunebench.frontends.network import Workload
from tunebench.ir.graph import Graph
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array
from tunebench.plan.file import by_boundary
from tunebench.runtime.arguments import as_array, checked_items
from tunebench.runtime.generation import Generator, with_caches_of
from tunebench.runtime.memory import block_bytes, place_tensors
from tunebench.runtime.model import CallOptions, Model
from tunebench.runtime.picks import nearest_steps
from tunebench.runtime.sizes import LARGEST_UNTUNED_BATCH, LoadedPlan, Sizes
from tunebench.runtime.transfers import Phases

SMALLEST_CACHE = 256
"""Capacities are powers of two from here, so that one recorded step serves many calls."""


def _pad_after_the_end(tokens: Array, ends: Array, padding: int) -> None:
    ended = np.logical_or.accumulate(np.isin(tokens, ends), axis=1)
    tokens[:, 1:][ended[:, :-1]] = padding


class LanguageModel(Model):
    """What `tunebench.load` returns for a decoder."""

    def __init__(self, plans: Sequence[LoadedPlan], options: CallOptions) -> None:
        prompts = [each for each in plans if not each.workload.generated_tokens]
        generations = [each for each in plans if each.workload.generated_tokens]
        untuned = replace(plans[0], workload=Workload(), tuned={})
        super().__init__(prompts or [untuned], options)
        self._prompt_picks = {each.workload: each.tuned for each in prompts}
        self._step_picks = {each.workload: each.tuned for each in generations}
        self._generator: Generator | None = None
        if generations:  # Upload their weights, and report the kernels that are gone, now.
            with self._device.in_use():
                storage = self._sizes.executables.storage
                Sizes(generations[:1], storage, self._sizes.budget).prepare(may_fail=False)
                self._device.synchronize()

    @property
    def tuned_batches(self) -> tuple[int, ...]:
        steps = (size for sizes in self._step_picks.values() for size in sizes)
        return tuple(sorted({*super().tuned_batches, *steps}))

    def __call__(self, *inputs: Any, attention_mask: Any = None, **named: Any) -> Any:
        """Every token's logits, or with no head its hidden state. Padding must be on the right."""
        if len(inputs) == 2 and attention_mask is None:
            *inputs, attention_mask = inputs  # type: ignore[assignment]
        if attention_mask is not None:
            mask = self._mask(attention_mask)
            if (mask[:, 1:] > mask[:, :-1]).any():
                raise InputError(
                    "attention_mask hides a token before a kept one. Pad on the right."
                )
        return super().__call__(*inputs, **named)

    def _mask(self, given: Any) -> Any:
        mask = as_array("attention_mask", given, NUMPY)
        if mask.ndim != 2:
            raise InputError(
                f"attention_mask has shape {list(mask.shape)}, expected [batch, tokens]."
            )
        if (others := mask[(mask != 0) & (mask != 1)]).size:
            raise InputError(
                f"attention_mask holds {others[0]}. It takes 1 for a token and 0 for padding."
            )
        return mask != 0

    def _sized(self, workload: Workload) -> Graph:
        try:
            return self._sizes.graph_at(workload)
        except ConfigError as error:
            raise InputError(str(error)) from error

    @staticmethod
    def _length(shape: Shape) -> int:
        if len(shape) != 2 or not shape[1]:
            raise InputError(
                f"input_ids has shape {list(shape)}, expected [batch, tokens] with a token or more."
            )
        return shape[1]

    def _fitting(self, shapes: Sequence[Shape]) -> tuple[Graph, Workload]:
        workload = Workload(sequence_length=self._length(shapes[0]))
        return self._sized(workload), workload

    @cached_property
    def _generation_config(self) -> GenerationConfig:
        network = self._loaded.network
        if not network.complete(Workload()).tokens:
            raise InputError(
                f"{network.checkpoint.origin} was saved or loaded without a language-model head, "
                "so it cannot generate. Call it for its hidden states."
            )
        return network.generation_config()

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int,
        *,
        eos_token_id: int | Sequence[int] | None = None,
        repetition_penalty: float | None = None,
        attention_mask: Any = None,
    ) -> Any:
        """Each prompt [batch, tokens], followed by its likeliest next token, again and again.

        It stops early once every sequence has produced an `eos_token_id`. One that did so sooner
        is filled up with the model's padding token. That token and the defaults of `eos_token_id`
        and `repetition_penalty` are in generation_config.json. Prompts cannot be padded, so those
        of a call have one length.
        """
        if not isinstance(max_new_tokens, Integral) or max_new_tokens < 1:
            raise InputError(f"max_new_tokens is a whole number from 1, not {max_new_tokens!r}.")
        config = self._generation_config
        penalty = config.repetition_penalty if repetition_penalty is None else repetition_penalty
        if not (isinstance(penalty, Real) and 0 < penalty < inf):
            raise InputError(f"repetition_penalty is a number over 0, not {penalty!r}.")
        ends = np.ravel(config.end_tokens if eos_token_id is None else eos_token_id)
        if ends.size and ends.dtype.kind not in "iu":
            raise InputError(f"eos_token_id is a token or a list of them, not {eos_token_id!r}.")
        with self._lock, self._device.in_use():
            start, phases = time.perf_counter(), Phases()
            if attention_mask is not None and not self._mask(attention_mask).all():
                raise InputError("generate takes no padding. Pass prompts of one length a call.")
            ids = as_array("input_ids", input_ids, NUMPY)
            self._sizes.executables.done.synchronize()  # Calls use the same scratch memory.
            parts = self._continuations(ids, int(max_new_tokens), ends.tolist(), penalty, phases)
            longest = max((part.shape[1] for part in parts), default=max_new_tokens)
            evened = [np.pad(p, ((0, 0), (0, longest - p.shape[1])), "edge") for p in parts]
            new = np.concatenate([np.empty((0, longest), np.int64), *evened])
            if config.pad_token is not None:
                _pad_after_the_end(new, ends, config.pad_token)
            elif eos_token_id is None and ends.size:
                _pad_after_the_end(new, ends, ends[0])
            result = np.concatenate([ids.astype(np.int64), new], axis=1)
            library = library_for([input_ids], self._ordinal)
            tokens = library.for_caller(library.view(result))
        self._record(
            start,
            phases,
            label=None,
            mode="cpu" if self.device == "cpu" else "gpu",
            items=len(ids),
            batches=len(parts),
            bytes_in=ids.nbytes,
            bytes_out=result.nbytes,
        )
        return tokens

    def _continuations(
        self, ids: Array, count: int, ends: list[int], penalty: float, phases: Phases
    ) -> list[Array]:
        """The new tokens, batch by batch."""
        length = self._length(ids.shape)
        step = self._step_graph(length + count)
        prompt = with_caches_of(self._sized(Workload(prompt_tokens=length)), step)
        checked_items(prompt.inputs, [ids], {})
        most = min(self._sizes.budget.require_one(prompt), LARGEST_UNTUNED_BATCH[self.device])
        parts = []
        for start in range(0, len(ids), most):
            batch = np.ascontiguousarray(ids[start : start + most], np.int64)
            generator = self._generator_for(len(batch), prompt, step, length + count)
            steps = by_boundary(nearest_steps(self._prompt_picks, length, len(batch)))
            phases.lap("plan_ms")
            parts.append(generator.run((prompt, steps), batch, count, ends, penalty))
            phases.lap("cpu_ms" if self.device == "cpu" else "gpu_ms")
            del generator  # The next batch may need its memory.
        return parts

    def _generator_for(self, batch: int, prompt: Graph, step: Graph, tokens: int) -> Generator:
        """The last one, if it has room."""
        math, last = self._loaded.math, self._generator
        nbytes = max(block_bytes(place_tensors(graph, batch, math)) for graph in (prompt, step))
        if last and (last.batch, last.graph) == (batch, step) and last.block.nbytes >= nbytes:
            return last
        last = self._generator = None  # Its memory is freed first.
        planned = step, by_boundary(nearest_steps(self._step_picks, tokens, batch))
        tools = self._loaded.backends, self._sizes.executables.storage
        self._generator = Generator(*tools, math, batch, planned, nbytes)
        return self._generator

    def _step_graph(self, tokens: int) -> Graph:
        if self._generator and tokens <= self._generator.graph.steps:
            return self._generator.graph
        capacity = max(SMALLEST_CACHE, 1 << (tokens - 1).bit_length())
        try:
            return self._loaded.network.graph(Workload(generated_tokens=capacity))
        except ConfigError:  # The model has fewer positions, which may still be enough.
            return self._sized(Workload(generated_tokens=tokens))
