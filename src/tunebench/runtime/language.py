"""A loaded decoder: logits or hidden states from a call, and tokens from `generate`."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tunebench.devices.interop import NUMPY, ArrayLibrary, library_for
from tunebench.errors import InputError
from tunebench.frontends.checkpoints.generation_config import GenerationConfig
from tunebench.frontends.network import Workload
from tunebench.ir.graph import Graph
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array
from tunebench.runtime.arguments import as_array, checked_items
from tunebench.runtime.generation import GenerationRunner
from tunebench.runtime.generation_request import GenerationRequest, Prompts
from tunebench.runtime.model import CallOptions, Model
from tunebench.runtime.sizes import LoadedPlan, Sizes
from tunebench.runtime.transfers import Phases


class LanguageModel(Model):
    """What `tunebench.load` returns for a decoder."""

    def __init__(self, plans: Sequence[LoadedPlan], options: CallOptions) -> None:
        prompts = [each for each in plans if not each.workload.generated_tokens]
        generations = [each for each in plans if each.workload.generated_tokens]
        untuned = replace(plans[0], workload=Workload(), tuned={})
        super().__init__(prompts or [untuned], options)
        self._step_picks = {each.workload: each.tuned for each in generations}
        prompt_picks = {each.workload: each.tuned for each in prompts}
        self._runner = GenerationRunner(self._loaded, self._sizes, prompt_picks, self._step_picks)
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
        """Every token's logits, or with no head its hidden state. Padding may be on either side."""
        if len(inputs) == 2 and attention_mask is None:
            *inputs, attention_mask = inputs  # type: ignore[assignment]
        given = inputs[0] if len(inputs) == 1 else named.get("input_ids")
        if attention_mask is None or given is None:
            return super().__call__(*inputs, **named)
        with self._device.in_use():
            ids = as_array("input_ids", given, NUMPY)
            kept = self._mask(attention_mask, ids.shape)
            if ((kept[:, 1:] > kept[:, :-1]).sum(1) + kept[:, :1].sum(1) > 1).any():
                raise InputError(
                    "attention_mask hides a token between kept ones. Pad only the ends."
                )
            if not (kept.size and (starts := kept.argmax(1)).any()):
                return super().__call__(*inputs, **named)  # No token sees what follows it.
            library = library_for([given], self._ordinal)
            return self._padded_on_the_left(ids, starts, library, named)

    def _padded_on_the_left(
        self, ids: Array, starts: Array, library: ArrayLibrary, named: dict[str, Any]
    ) -> Any:
        """Only the distances between tokens count, so the padding can go to the right and back."""
        places = np.arange(ids.shape[1])
        moved = np.take_along_axis(ids, (places + starts[:, None]) % len(places), 1)
        result = super().__call__(**named | {"input_ids": library.for_caller(library.view(moved))})
        rows = library.view(result)
        for row in np.flatnonzero(starts).tolist():
            rows[row] = rows[row][library.view(np.roll(places, starts[row]))]
        return result

    def _mask(self, given: Any, shape: Shape) -> Any:
        mask = as_array("attention_mask", given, NUMPY)
        if mask.ndim != 2 or mask.shape != tuple(shape):
            raise InputError(
                f"attention_mask has shape {list(mask.shape)} and input_ids {list(shape)}, "
                "expected [batch, tokens] for both."
            )
        if (others := mask[(mask != 0) & (mask != 1)]).size:
            raise InputError(
                f"attention_mask holds {others[0]}. It takes 1 for a token and 0 for padding."
            )
        return mask != 0

    @staticmethod
    def _length(shape: Shape) -> int:
        if len(shape) != 2 or not shape[1]:
            raise InputError(
                f"input_ids has shape {list(shape)}, expected [batch, tokens] with a token or more."
            )
        return shape[1]

    def _fitting(self, shapes: Sequence[Shape]) -> tuple[Graph, Workload]:
        workload = Workload(sequence_length=self._length(shapes[0]))
        return self._runner.graph_at(workload), workload

    @cached_property
    def _generation_config(self) -> GenerationConfig:
        network = self._loaded.network
        if not network.complete(Workload()).tokens:
            raise InputError(
                f"{network.checkpoint.origin} was saved or loaded without a language-model head, "
                "so it cannot generate. Call it for its hidden states."
            )
        return network.generation_config()

    def _prompts(self, input_ids: Any, attention_mask: Any) -> tuple[Array, Prompts]:
        """The ids as they were given, and without their padding."""
        with self._device.in_use():
            ids = as_array("input_ids", input_ids, NUMPY)
            self._length(ids.shape)
            kept = np.ones(ids.shape, bool)
            kept = kept if attention_mask is None else self._mask(attention_mask, ids.shape)
        if not kept.any(1).all():
            raise InputError(f"attention_mask keeps no token of prompt {kept.any(1).argmin()}.")
        ports = self._runner.graph_at(Workload(prompt_tokens=1)).inputs
        checked_items(ports, [ids[kept][:, None]], {})
        return ids.astype(np.int64), Prompts.of(ids, kept)

    def _for_caller(self, tokens: Array, like: Any) -> Any:
        with self._device.in_use():
            library = library_for([like], self._ordinal)
            return library.for_caller(library.view(tokens))

    def _record_generation(self, start: float, prompts: Prompts, batches: int, new: int) -> None:
        """The host only queues steps and waits for them, so the time counts as the device's."""
        mode, items = "cpu" if self.device == "cpu" else "gpu", len(prompts.ids)
        sizes = {"bytes_in": prompts.ids.nbytes, "bytes_out": prompts.ids.nbytes + 8 * items * new}
        busy = {f"{mode}_ms": 1e3 * (time.perf_counter() - start)}
        self._record(Phases(start), None, mode=mode, items=items, batches=batches, **sizes, **busy)

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int,
        *,
        attention_mask: Any = None,
        eos_token_id: int | Sequence[int] | None = None,
        repetition_penalty: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Any:
        """Each prompt [batch, tokens], followed by its new tokens.

        It is greedy unless `temperature`, `top_k` or `top_p` is given, and stops early once every
        sequence has produced an `eos_token_id`. One that did so sooner is filled up with the
        model's padding token. That token and the defaults of `eos_token_id` and
        `repetition_penalty` are in generation_config.json.
        """
        start, config = time.perf_counter(), self._generation_config
        ids, prompts = self._prompts(input_ids, attention_mask)
        sampling = repetition_penalty, temperature, top_k, top_p, seed
        request = GenerationRequest.of(config, len(ids), max_new_tokens, eos_token_id, *sampling)
        with self._lock:  # Threads take turns, and so share one generator's memory.
            most = self._runner.largest_batch(prompts, request)
            batches = [slice(first, first + most) for first in range(0, len(ids), most)]
            parts = [np.hstack([*self._runner.run(prompts, request, x)]) for x in batches]
        longest = max((part.shape[1] for part in parts), default=request.count)
        new = np.empty((len(ids), longest), np.int64)
        for rows, part in zip(batches, parts, strict=True):
            new[rows] = part[:, -1:] if request.padding is None else request.padding
            new[rows, : part.shape[1]] = part
        self._record_generation(start, prompts, len(parts), longest)
        return self._for_caller(np.hstack([ids, new]), input_ids)

    def stream(
        self,
        input_ids: Any,
        max_new_tokens: int,
        *,
        attention_mask: Any = None,
        eos_token_id: int | Sequence[int] | None = None,
        repetition_penalty: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[Any]:
        """`generate`'s new tokens, an array [batch] at a time, each as soon as it is chosen."""
        start, config = time.perf_counter(), self._generation_config
        ids, prompts = self._prompts(input_ids, attention_mask)
        sampling = repetition_penalty, temperature, top_k, top_p, seed
        request = GenerationRequest.of(config, len(ids), max_new_tokens, eos_token_id, *sampling)
        if not 0 < len(ids) <= (most := self._runner.largest_batch(prompts, request)):
            raise InputError(
                f"stream takes 1 to {most} prompts at once here, not {len(ids)}. "
                "generate takes any number."
            )

        def tokens() -> Iterator[Any]:
            count = 0
            for new in self._runner.run(prompts, request, slice(None), one_by_one=True):
                count += 1
                yield self._for_caller(new[:, 0], input_ids)
            self._record_generation(start, prompts, 1, count)

        return tokens()
