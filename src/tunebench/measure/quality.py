"""Top-1 agreement and the least cosine: a model's quality, in the terms of its outputs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tunebench.config.settings import Budget
from tunebench.errors import ConfigError
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Array
from tunebench.ir.results import Result, numbers_in, parts_of

Floor = Literal["min_agreement", "min_cosine"]
SCORE_NAMES = re.compile("logit|prob|score|label|class", re.IGNORECASE)
FEATURE_NAMES = re.compile("embed|hidden|pooler|feature", re.IGNORECASE)
SPAN_SCORES = "start_logits", "end_logits"
"""Their classes are the tokens."""
FEWEST_SAMPLES = 2


@dataclass(frozen=True)
class Quality:
    """How near a plan's outputs are to the reference's, on some items."""

    items: int
    error: float
    agreement: float | None = None
    cosine: float | None = None
    """Each is None where no output has such a figure, and else that of the worst output."""
    expected_agreement: float | None = None
    """On other items like these. It is None too where the model chooses its labels itself."""


def _results(graph: Graph) -> Sequence[Result]:
    return graph.results or [Result("output", graph.output.shape, graph.output.rows)]


def _is_label(result: Result) -> bool:
    return "float" not in result.element


def _width(result: Result) -> int:
    """Of each vector, or 0 for a feature map, where nothing tells which axis holds it."""
    if _is_label(result):
        return 1
    *outer, last = result.shape[:-2] if result.shape[1:] == (1, 1) else result.shape or (1,)
    return last if sum(n > 1 for n in outer) < 2 else 0


def _judges(floor: Floor, result: Result, graph: Graph) -> bool:
    """An imported model says what an output holds only by its name, if at all."""
    if _is_label(result):
        return floor == "min_agreement"
    scores, features = not graph.gives_features, graph.gives_features
    if graph.imported:
        scores, features = (bool(x.search(result.name)) for x in (SCORE_NAMES, FEATURE_NAMES))
    fits = scores if floor == "min_agreement" else features
    return _width(result) > 1 and (fits or scores == features)


def real_tokens(graph: Graph, inputs: Sequence[Array]) -> Array | None:
    """[items, tokens], where the model takes a padding mask."""
    for port, x in zip(graph.inputs, inputs, strict=False):
        if port.tensor.content == "padding_mask" or port.tensor.name == "attention_mask":
            real: Array = x.reshape(len(x), -1) == 1
            return real if real.any(1).all() else None
    return None


def _vectors(
    floor: Floor, graph: Graph, real: Array | None, outputs: Array, answers: Array
) -> Iterator[list[Array]]:
    """Of each output that the floor judges, ours and the reference's as [vectors, width]."""
    results = _results(graph)
    parts = (parts_of(results, y.reshape(len(y), -1)) for y in (outputs, answers))
    for result, *both in zip(results, *parts, strict=True):
        if graph.tail or not (result.size and _judges(floor, result, graph)):
            continue
        pair = [numbers_in(result, y).reshape(len(y), -1, _width(result)) for y in both]
        if real is not None and pair[0].shape[:2] == real.shape:
            pair = [y[real] for y in pair]
        elif real is not None and result.name in SPAN_SCORES and pair[0].size == real.size:
            pair = [np.where(real[:, None], y, -np.inf) for y in pair]
        yield [y.reshape(-1, _width(result)) for y in pair]


def _agreement(ours: Array, exact: Array) -> float:
    if ours.shape[1] == 1:  # The model has chosen its labels itself.
        return float(np.mean(ours == exact))
    # Where the reference ties, each of its best classes is right.
    chosen = np.take_along_axis(exact, ours.argmax(1)[:, None], 1)[:, 0]
    return float(np.mean((chosen == exact.max(1)) & (ours.max(1) < np.inf)))


def _expected_agreement(ours: Array, exact: Array) -> float:
    """As if any vector's error could befall any other, in either direction.

    A few vectors decide the agreement itself, so a search by that alone picks what spares them.
    """
    best_two = np.argpartition(exact, -2, 1)[:, -2:]
    with np.errstate(invalid="ignore"):
        found, leads = (np.diff(np.take_along_axis(y, best_two, 1))[:, 0] for y in (ours, exact))
        errors = np.sort(np.abs(found - leads)[np.isfinite(leads)])
    larger = len(errors) - errors.searchsorted(leads[leads > 0], "right")
    return float(1 - larger.sum() / max(1, len(errors)) / 2 / len(leads))


def _least_cosine(ours: Array, exact: Array) -> float:
    """A vector with no direction counts as the worst, unless both are all 0."""
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(exact, axis=1)
        cosines = np.nan_to_num((ours * exact).sum(1) / lengths, nan=-1).clip(-1, 1)
    return float(np.where(ours.any(1) | exact.any(1), cosines, 1).min())


def agreement_and_cosine(
    graph: Graph, real: Array | None, outputs: Array, answers: Array
) -> tuple[float | None, float | None]:
    """Every array has the items on its first axis. Only the `real` tokens count."""
    given = graph, real, outputs, answers
    return (
        min((_agreement(*pair) for pair in _vectors("min_agreement", *given)), default=None),
        min((_least_cosine(*pair) for pair in _vectors("min_cosine", *given)), default=None),
    )


def expected_agreement(
    graph: Graph, real: Array | None, outputs: Array, answers: Array
) -> float | None:
    pairs = _vectors("min_agreement", graph, real, outputs, answers)
    return min((_expected_agreement(*pair) for pair in pairs if pair[0].shape[1] > 1), default=None)


def check_floors(budget: Budget, name: str, graph: Graph, samples: int) -> Iterator[str]:
    """Refuses a floor that cannot be judged, and tells of the outputs that one leaves out."""
    floors: dict[Floor, tuple[float | None, str]] = {
        "min_agreement": (budget.min_agreement, "has classes"),
        "min_cosine": (budget.min_cosine, "is an embedding"),
    }
    for floor, wanted in ((floor, wanted) for floor, (least, wanted) in floors.items() if least):
        results, problem = _results(graph), f"{floor} cannot be judged for {name}"
        left_out = [each for each in results if not _judges(floor, each, graph)]
        listed = ", ".join(f"{each.name} {list(each.shape)}" for each in left_out)
        if graph.unsupported or graph.tail:
            raise ConfigError(
                f"{problem}, since another engine runs all or the end of it. Use max_error instead."
            )
        if len(left_out) == len(results):
            other = [x for x in floors if any(_judges(x, each, graph) for each in results)]
            raise ConfigError(
                f"{problem}: no output of it {wanted} ({listed}). Use "
                f"{' or '.join([*other, 'max_error'])} instead, or tune this model apart."
            )
        if samples < FEWEST_SAMPLES:
            found = "its one sample cannot be split" if samples else "it has no samples"
            raise ConfigError(
                f"{problem}: {found}. Pass --samples with real inputs, of which a search sees half "
                "and the others judge it, or set a budget without that limit."
            )
        if left_out:
            yield f"{floor} does not cover these outputs of {name}: {listed}."
