"""The checked arguments of `generate` and `stream`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from tunebench.errors import ExecutionError, InputError
from tunebench.frontends.checkpoints.generation_config import GenerationConfig
from tunebench.ir.precision import Array
from tunebench.ir.sampling import NO_TOKEN, SAMPLING

LARGEST_SETTING = 1e30
"""It is held as float32."""


def _require(name: str, value: Any, kind: type, span: str, is_in: Callable[[Any], bool]) -> None:
    if not (isinstance(value, kind) and is_in(value)):
        number = "a whole number" if kind is Integral else "a number"
        raise InputError(f"{name} is {number} {span}, not {value!r}.")


def _end_tokens(eos_token_id: Any) -> Array:
    with suppress(ValueError):  # Lists of unlike depths.
        if not (ends := np.ravel(eos_token_id)).size or ends.dtype.kind in "iu":
            return ends
    raise InputError(f"eos_token_id is a token or a list of them, not {eos_token_id!r}.")


class Prompts(NamedTuple):
    ids: Array
    """[batch, longest], padded on the right."""
    lengths: Array

    @classmethod
    def of(cls, ids: Array, kept: Array) -> "Prompts":
        """Each row's `kept` tokens, wherever they stand in it."""
        lengths = kept.sum(1, np.int64)
        packed = np.zeros((len(ids), lengths.max(initial=1)), np.int64)
        packed[np.arange(packed.shape[1]) < lengths[:, None]] = ids[kept]
        return cls(packed, lengths)

    @property
    def longest(self) -> int:
        return int(self.ids.shape[1])

    def rows(self, rows: slice) -> "Prompts":
        return Prompts(self.ids[rows], self.lengths[rows])

    def followed_by(self, tokens: Array) -> "Prompts":
        kept = np.arange(self.longest) < self.lengths[:, None]
        return self.of(np.hstack([self.ids, tokens]), np.hstack([kept, np.ones_like(tokens, bool)]))


@dataclass(frozen=True)
class GenerationRequest:
    count: int
    ends: Array
    padding: int | None
    """What follows an end token. None repeats that token."""
    sampling: Array
    """A `SAMPLING` for each sequence. Its draws so do not depend on how the batch is split."""

    @classmethod
    def of(
        cls,
        config: GenerationConfig,
        batch: int,
        max_new_tokens: Any,
        eos_token_id: Any,
        repetition_penalty: Any,
        temperature: Any,
        top_k: Any,
        top_p: Any,
        seed: Any,
    ) -> "GenerationRequest":
        penalty = config.repetition_penalty if repetition_penalty is None else repetition_penalty
        if temperature is None:
            temperature = 0 if top_k is None and top_p is None else 1
        top_k, top_p = 0 if top_k is None else top_k, 1 if top_p is None else top_p
        _require("max_new_tokens", max_new_tokens, Integral, "from 1", lambda n: n > 0)
        _require("repetition_penalty", penalty, Real, "over 0", lambda x: 0 < x < inf)
        _require("temperature", temperature, Real, "from 0", lambda x: 0 <= x < inf)
        _require("top_k", top_k, Integral, "from 0", lambda n: n >= 0)
        _require("top_p", top_p, Real, "from 0 to 1", lambda x: 0 <= x <= 1)
        if seed is not None:
            _require("seed", seed, Integral, "from 0", lambda n: n >= 0)
        ends = _end_tokens(config.end_tokens if eos_token_id is None else eos_token_id)
        padding = config.pad_token
        if padding is None and eos_token_id is None and ends.size:
            padding = int(ends[0])
        penalty = max(penalty, 1 / LARGEST_SETTING)
        floats = (min(x, LARGEST_SETTING) for x in (top_p, temperature, penalty))
        sampling = np.repeat(np.array((0, 0, min(top_k, 1 << 30), *floats), SAMPLING), batch)
        if temperature:
            seeds = np.random.SeedSequence(None if seed is None else int(seed))
            sampling["seed"] = seeds.generate_state(batch, np.uint64)
        return cls(int(max_new_tokens), ends, padding, sampling)


class Endings:
    """Follows which sequences of a batch have ended, as their new tokens arrive."""

    def __init__(self, request: GenerationRequest, batch: int, math: str) -> None:
        self._request, self._math = request, math
        self._unusual = {NO_TOKEN, *request.ends.tolist()}
        self._ended, self._filling = np.zeros(batch, bool), np.zeros(batch, np.int64)

    @property
    def all_ended(self) -> bool:
        return bool(self._ended.all())

    def padded(self, tokens: Array) -> Array:
        """Tokens [batch, count] as callers get them: up to the last end, and padded after each."""
        if self._unusual.isdisjoint(tokens.ravel().tolist()) and not self._ended.any():
            return tokens  # The rest takes longer than a step of a small model.
        is_end, padding = np.isin(tokens, self._request.ends), self._request.padding
        over = np.logical_or.accumulate(np.column_stack([self._ended, is_end]), axis=1)
        own_ends = tokens[np.arange(len(tokens)), is_end.argmax(1)]
        self._filling = np.where(
            self._ended, self._filling, own_ends if padding is None else padding
        )
        self._ended, before = over[:, -1], over[:, :-1]
        if (tokens[~before] == NO_TOKEN).any():
            raise ExecutionError(
                f"The model's logits are not finite in {self._math}. Use bf16, tf32 or fp32."
            )
        padded: Array = np.where(before, self._filling[:, None], tokens)[:, ~before.all(0)]
        return padded
