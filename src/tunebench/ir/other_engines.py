"""What a graph leaves to another engine: the end of an imported model, or all of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunebench.errors import UnknownArchitectureError
from tunebench.ir.precision import Array


@dataclass(frozen=True)
class Tail:
    """The end of an imported model, where sizes depend on the data. It runs on the host."""

    cause: str
    """The operator that it starts at."""
    reads: tuple[str, ...]
    """Among the graph's results."""
    writes: tuple[str, ...]
    outputs: tuple[str, ...]
    """All of the model's, in order: what it writes, and some of the graph's results."""
    run: Callable[[Mapping[str, Array]], dict[str, Any]]


@dataclass(frozen=True)
class UnsupportedModel:
    """Stands in for the boundaries of a model that we cannot compute."""

    reasons: tuple[str, ...]
    """Everything in it that is not implemented."""
    identity: str
    solve: Callable[[Sequence[Array]], Array]
    """Its output for a batch, by another engine."""
    unchecked: str | None = None
    """Why it has no output to be checked against, if that is so. Its graph then has no results."""

    @staticmethod
    def refusal(origin: str, reasons: Sequence[str], advice: str) -> UnknownArchitectureError:
        return UnknownArchitectureError(
            f"{origin} uses what tunebench does not implement: {'; '.join(reasons)}. {advice}"
        )

    @classmethod
    def unopened(cls, origin: str, reasons: Sequence[str], error: Exception) -> Exception:
        said = f"ONNX Runtime cannot open it{' either' * bool(reasons)} ({str(error).strip()})."
        if reasons:
            return cls.refusal(origin, reasons, f"{said} Export the model again without those.")
        return UnknownArchitectureError(f"{origin}: {said} Export the model again without that.")
