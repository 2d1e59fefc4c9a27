"""Whole calls of a loaded model on NumPy arrays: their latency, and where it goes."""

import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from tunebench.errors import ExecutionError
from tunebench.ir.graph import Graph
from tunebench.ir.precision import PRECISIONS, Array
from tunebench.measure.oracle import Examples, item_order
from tunebench.measure.statistics import Summary
from tunebench.runtime.model import Model
from tunebench.runtime.telemetry import PHASES, Telemetry
from tunebench.store.rows import Job, Row

FEWEST_CALLS, MOST_CALLS, CAP_S = 3, 40, 0.1


def _real(output: Array, graph: Graph, inputs: Sequence[Array]) -> Array:
    """Which elements are not at padded positions, which a call may leave at zero."""
    for port, mask in zip(graph.inputs, inputs, strict=True):
        if port.tensor.content == "padding_mask" and output.shape[:2] == mask.shape:
            return np.broadcast_to(mask.T != 0, output.shape[::-1]).T
    return np.ones(output.shape, bool)


def end_to_end(row: Row, model: Model, graph: Graph, examples: Examples, job: Job) -> Row:
    order = item_order(job.batch)
    arrays = [
        np.stack([examples.inputs[item][place] for item in order]).reshape(-1, *port.shape)
        for place, port in enumerate(graph.inputs)
    ]
    result = model(*arrays)
    outputs = list(result.values()) if isinstance(result, dict) else [result]
    found = np.concatenate([each.reshape(job.batch, -1) for each in outputs], axis=1)
    real = np.concatenate([_real(y, graph, arrays).reshape(job.batch, -1) for y in outputs], axis=1)
    wanted = examples.answers[order].reshape(found.shape)[real]
    error = np.linalg.norm(found[real] - wanted) / np.linalg.norm(wanted)
    if not error <= PRECISIONS[job.math].model_error:
        raise ExecutionError(
            f"The plan passed, but a call of the loaded model had an error of {error:.2g}. "
            "This is a bug in tunebench."
        )

    calls: list[Telemetry] = []
    end = time.monotonic() + CAP_S
    while len(calls) < FEWEST_CALLS or (len(calls) < MOST_CALLS and time.monotonic() < end):
        model(*arrays, out=None if outputs[1:] else result)
        calls += filter(None, [model.last_call])
    wall = Summary.of([call.wall_ms for call in calls])
    phases = {phase: median(getattr(call, phase) for call in calls) for phase in PHASES}
    return replace(row, end_to_end_ms=wall.median_ms, end_to_end_p95_ms=wall.p95_ms, **phases)
