"""Judges a model's output a result at a time, where it holds integers or follows from a ranking."""

from collections.abc import Sequence

import numpy as np

from tunebench.ir.near_ties import EXACT, UNSETTLED
from tunebench.ir.precision import Array
from tunebench.ir.results import Result, by_element, numbers_in, parts_of
from tunebench.measure.inspection import MASKING, TINY, Deviation


def deviation_by_result(
    results: Sequence[Result], found: Array, wanted: Array, doubts: Array
) -> Deviation:
    """Each array is [items, size]. The float32 results count as one, and the worst one decides."""
    if np.isnan(found).any():
        return Deviation(np.nan, np.nan)
    groups: dict[str | None, list[Array]] = {}
    differing = 0
    parts = (parts_of(results, each) for each in (found, wanted, doubts))
    for result, *pair, by_piece in zip(results, *parts, strict=True):
        (ours, right), doubt = (numbers_in(result, x) for x in pair), by_element(result, by_piece)
        if "float" not in result.element:
            differing += int(np.sum((ours != right) & (doubt == EXACT)))
        error = np.subtract(ours, right, np.zeros(ours.shape), where=ours != right, dtype=float)
        group = groups.setdefault(None if result.element == "float32" else result.name, [])
        group.append(np.abs([error, right.astype(float), doubt != UNSETTLED]).reshape(3, -1))
    floats = {None, *(each.name for each in results if "float" in each.element)}
    figures = [_figures(np.hstack(group), name in floats) for name, group in groups.items()]
    relative, worst, with_ties = np.max(figures, 0).tolist()
    return Deviation(relative, worst, differing, with_ties)


def _figures(elements: Array, is_float: bool) -> Array:
    error, size, settled = elements

    def rms(x: Array) -> float:
        return float(np.linalg.norm(x) / np.sqrt(max(1, x.size)))

    typical = max(rms(size[size < MASKING]), TINY) if is_float else max(rms(size), 1)
    kept = settled != 0
    worst = (error / (size + typical))[kept].max(initial=0)
    return np.array([rms(error[kept]) / typical, worst, rms(error) / typical])
