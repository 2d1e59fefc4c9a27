"""The rotary embedding that a decoder's config.json describes."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil, floor, log, pi, sqrt
from typing import Any

import numpy as np

from tunebench.frontends.architectures.decoder.families import FULL, SLIDING, Family
from tunebench.frontends.checkpoints.accounting import other_keys
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.ir.precision import Array

USUAL_THETA = 10000.0
CONTEXT, FIRST_CONTEXT = "max_position_embeddings", "original_max_position_embeddings"
PARTIAL = "partial_rotary_factor"
COMMON_KEYS = (
    *("type", "rope_type", "rope_theta", PARTIAL),
    *("factor", "low_freq_factor", "high_freq_factor", FIRST_CONTEXT),
)
KINDS: dict[str, tuple[str, ...]] = {
    "default": (),
    "dynamic": (),  # It changes nothing within the model's context, past which calls are refused.
    "linear": (),
    "llama3": (),
    "yarn": (
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
        "finetuned",
    ),
    "longrope": ("attention_factor", "short_factor", "long_factor"),
}
"""With the keys that each has of its own."""
ATTN_FACTOR_ADVICE = (
    " (transformers ignores that key and vLLM multiplies by it, so remove it, or state the whole "
    "amplitude as attention_factor)"
)


def _section(checkpoint: Checkpoint, holder: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(section := holder.get(key) or {}, Mapping):
        raise checkpoint.inconsistent(f"has {key}: {section!r}")
    return section


@dataclass(frozen=True)
class Rotary:
    checkpoint: Checkpoint
    family: Family
    parameters: Mapping[str, Any]
    head_size: int

    @classmethod
    def of(cls, checkpoint: Checkpoint, family: Family, kind: str, head_size: int) -> "Rotary":
        """transformers 5 keeps the parameters in one place, and earlier versions in several."""
        config = checkpoint.config
        old, new = (
            _section(checkpoint, config, key) for key in ("rope_scaling", "rope_parameters")
        )
        nested, theta = old or new, config.get("rope_theta")
        overriding = {FIRST_CONTEXT: config[FIRST_CONTEXT]} if FIRST_CONTEXT in config else {}
        if "rope_local_base_freq" in family.reads:  # Each kind of layer has its own.
            unnamed = {key: value for key, value in new.items() if key not in (FULL, SLIDING)}
            nested = {**_section(checkpoint, new, kind), **(old if kind == FULL else {})}
            nested |= {f"{key} for every layer": value for key, value in unnamed.items()}
            theta, overriding = theta if kind == FULL else config["rope_local_base_freq"], {}
        beside = {
            "rope_type": nested.get("type", "default"),
            "rope_theta": USUAL_THETA if theta is None else theta,
            PARTIAL: 1 if config.get(PARTIAL) is None else config[PARTIAL],
            FIRST_CONTEXT: config[CONTEXT],
        }
        parameters = {**beside, **nested, **overriding}
        if config["model_type"] == "phi3" and parameters["rope_type"] in ("su", "yarn"):
            parameters["rope_type"] = "longrope"  # Its first configs had these names for it.
        return cls(checkpoint, family, parameters, head_size)

    @property
    def kind(self) -> str:
        return str(self.parameters["rope_type"])

    def lacking(self) -> Iterator[str]:
        if self.kind not in KINDS:
            yield f"rope_scaling of type {self.kind!r}"
        else:
            for each in other_keys(self.parameters, COMMON_KEYS + KINDS[self.kind]):
                advice = ATTN_FACTOR_ADVICE if each.startswith("attn_factor:") else ""
                yield f"rope_parameters with {each}{advice}"
        if self.parameters[PARTIAL] != 1 and PARTIAL not in self.family.reads:
            yield f"{PARTIAL}: {self.parameters[PARTIAL]!r}"
        if self.checkpoint.config.get("rope_interleaved"):
            yield "rope_interleaved: True"

    def _positive(self, key: str, value: object) -> float:
        if not isinstance(value, int | float) or not 0 < value < sys.float_info.max:
            raise self.checkpoint.inconsistent(
                f"needs a positive {key} for its rotary embedding, and has {value!r:.60}"
            )
        return float(value)

    def _number(self, key: str, default: float | None = None) -> float:
        value = self.parameters.get(key)
        return self._positive(key, default if value is None else value)

    @property
    def turning(self) -> int:
        """How many elements of a head turn. They come first."""
        count = int(self.head_size * self._number(PARTIAL))
        if count % 2 or not 0 < count <= self.head_size:
            raise self.checkpoint.inconsistent(
                f"turns {count} of a head's {self.head_size} elements"
            )
        return count

    @property
    def short_context(self) -> int | None:
        """LongRoPE turns a longer sequence otherwise, from its first token on."""
        return int(self._number(FIRST_CONTEXT)) if self.kind == "longrope" else None

    @property
    def _stretch(self) -> float:
        whole = self._positive(CONTEXT, self.checkpoint.config[CONTEXT])
        return self._number("factor", whole / self._number(FIRST_CONTEXT))

    @property
    def stretched_context(self) -> int:
        """YaRN is often turned on without raising the stated context."""
        return int(self._stretch * self._number(FIRST_CONTEXT)) if self.kind == "yarn" else 0

    def weights(self) -> dict[str, Array]:
        """Those of `ops.Attention`. A pair that does not turn has a frequency of 0."""
        plain = self._number("rope_theta") ** -(np.arange(0, self.turning, 2) / self.turning)
        found = {"frequencies": plain * self._slowing(plain)}
        if self.short_context:
            found["long_frequencies"] = plain / self._factors("long_factor")
        if (amplitude := self._amplitude()) != 1:
            found["amplitudes"] = np.full(len(plain), amplitude)
        still = 0, (self.head_size - self.turning) // 2
        return {n: np.pad(x, still, constant_values=n == "amplitudes") for n, x in found.items()}

    def _factors(self, key: str) -> Array:
        factors = self.parameters.get(key)
        if not isinstance(factors, list) or len(factors) != self.turning // 2:
            raise self.checkpoint.inconsistent(f"needs {self.turning // 2} numbers as {key}")
        return np.array([self._positive(key, each) for each in factors])

    def _slowing(self, plain: Array) -> Any:
        """Llama 3 and YaRN slow only the pairs that turned few times within the first context."""
        match self.kind:
            case "linear":
                return 1 / self._number("factor")
            case "llama3":
                turns = plain * self._number(FIRST_CONTEXT) / (2 * pi)
                low, high = self._number("low_freq_factor"), self._number("high_freq_factor")
                return np.interp(turns, (low, max(low, high)), (1 / self._number("factor"), 1))
            case "yarn":
                low, high = (
                    self._pair_that_turns("beta_fast", 32),
                    self._pair_that_turns("beta_slow", 1),
                )
                if self.parameters.get("truncate", True):
                    low, high = floor(low), ceil(high)
                low, high = max(low, 0), min(high, self.turning - 1)
                slowed = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
                return 1 - slowed + slowed / self._stretch
            case "longrope":
                return 1 / self._factors("short_factor")
        return 1

    def _pair_that_turns(self, key: str, usual: float) -> float:
        """Where in a head a pair turns as often as `key` says within the first context."""
        turns = self._positive(key, self.parameters.get(key) or usual)
        slowness = log(self._number(FIRST_CONTEXT) / (2 * pi * turns))
        return self.turning / 2 * slowness / self._log("rope_theta")

    def _log(self, key: str) -> float:
        return self._positive(f"logarithm of {key}", log(self._number(key)))

    def _amplitude(self) -> float:
        if self.kind not in ("yarn", "longrope"):
            return 1
        growth = max(log(self._stretch), 0)
        if self.kind == "longrope":
            usual = sqrt(1 + growth / self._log(FIRST_CONTEXT))
        elif self.parameters.get("mscale") and self.parameters.get("mscale_all_dim"):
            over, under = (self._number(key) for key in ("mscale", "mscale_all_dim"))
            usual = (1 + 0.1 * over * growth) / (1 + 0.1 * under * growth)
        else:
            usual = 1 + 0.1 * growth
        return self._number("attention_factor", usual)
