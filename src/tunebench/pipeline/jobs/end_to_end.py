"""Whole calls of a plan or a peer, on device arrays and on NumPy's, by the wall clock."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from statistics import median
from typing import Any

import numpy as np

from tunebench.devices import interop
from tunebench.devices.base import DeviceKind
from tunebench.engines.base import Call, Calls
from tunebench.errors import ExecutionError, LibraryMissingError, TunebenchError
from tunebench.ir.graph import Graph
from tunebench.ir.near_ties import UNSETTLED
from tunebench.ir.precision import Array
from tunebench.ir.results import encoded
from tunebench.measure.bench import UnboundCandidate
from tunebench.measure.bound import BoundCandidate
from tunebench.measure.by_result import deviation_by_result
from tunebench.measure.case import Case
from tunebench.measure.inspection import relative_error
from tunebench.measure.oracle import Examples, item_order
from tunebench.measure.statistics import Summary
from tunebench.pipeline.jobs.context import JobContext
from tunebench.runtime.model import Model
from tunebench.runtime.telemetry import PHASES, Telemetry
from tunebench.store.rows import Row

FEWEST_CALLS, MOST_CALLS, AIM_S = 3, 15, 0.01
NOMINAL_RATES = {"cuda": (2e14, 2e12), "cpu": (5e10, 1e10)}
"""FLOPs and bytes a second."""


def call_count(row: Row, device: DeviceKind) -> int:
    """It follows from the work alone, so that a plan and its peers are called equally often."""
    flops_per_s, bytes_per_s = NOMINAL_RATES[device]
    seconds = max((row.flops or 0) / flops_per_s, (row.bytes or 0) / bytes_per_s)
    return max(FEWEST_CALLS, min(MOST_CALLS, int(AIM_S / seconds))) if seconds else FEWEST_CALLS


def _timed(call: Callable[[], object], count: int) -> Summary:
    samples = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        samples.append(1e3 * (time.perf_counter() - start))
    return Summary.of(samples)


def _with_times(row: Row, on_device: Summary | None, from_numpy: Summary) -> Row:
    row = replace(row, end_to_end_ms=from_numpy.median_ms, end_to_end_p95_ms=from_numpy.p95_ms)
    return replace(row, call_ms=on_device.median_ms if on_device else None)


def with_peer_calls(row: Row, calls: Calls, case: Case) -> Row:
    def timed(call: Call) -> Summary:
        def into_output() -> None:
            call.store(call.run())

        if fault := case.fault(case.deviation_of(into_output)):
            raise ExecutionError(f"in a whole call, {fault}")
        return _timed(call.run, call_count(row, case.device.kind))

    from_numpy = timed(calls.from_numpy)
    same = calls.on_device is calls.from_numpy
    return _with_times(row, from_numpy if same else timed(calls.on_device), from_numpy)


def with_wall_clock(
    row: Row, bind: Callable[[], BoundCandidate], case: Case, context: JobContext
) -> Row:
    """Checks and times a decoder's run with the host's work at each step, which a gap compares."""
    if not context.spec.model.tokens or context.device.kind == "cpu":  # Its time is that already.
        return row
    unbound = UnboundCandidate(Row(row.boundary, row.backend, f"{row.candidate} stepwise"), bind)
    (timed,) = context.bench.measure(case, [unbound], context.whole_rule)
    if timed.status != "ok":
        return replace(row, warning=f"it was not timed step by step: {timed.reason}")
    row = replace(row, wall_ms=timed.median_ms)
    if len(timed.samples_ms or ()) == 1:
        return row
    return replace(row, wall_low_ms=timed.ci_low_ms, wall_high_ms=timed.ci_high_ms)


def _real(output: Array, graph: Graph, inputs: Sequence[Array]) -> Array:
    """Which elements are not at padded positions, which a call may leave at zero."""
    for port, mask in zip(graph.inputs, inputs, strict=True):
        if port.tensor.content == "padding_mask" and output.shape[:2] == mask.shape:
            return np.broadcast_to(mask.T != 0, output.shape[::-1]).T
    return np.ones(output.shape, bool)


def _check(
    results: Sequence[Any], inputs: Sequence[Array], examples: Examples, context: JobContext
) -> None:
    job, graph = context.spec.job, context.graph
    if graph.tail:  # The answers are those of the body, which a call does not give.
        return
    by_call = (each.values() if isinstance(each, dict) else [each] for each in results)
    outputs = [np.concatenate(list(map(interop.to_host, y))) for y in zip(*by_call, strict=True)]
    found, order = encoded(graph.results, outputs, job.batch), item_order(job.batch)
    wanted = examples.answers[order].reshape(job.batch, -1)
    real = np.hstack([_real(y, graph, inputs).reshape(job.batch, -1) for y in outputs])
    if examples.doubts is None:
        error = relative_error(found[real], wanted[real])
    else:
        doubts = examples.doubts[order]
        if real.shape == doubts.shape:  # A model with results in pieces is never packed.
            doubts[~real] = UNSETTLED
        deviation = deviation_by_result(graph.results, found, wanted, doubts)
        error = inf if deviation.differing else deviation.relative
    if not error <= context.model_limit:
        raise ExecutionError(
            f"The plan passed, but a call of the loaded model had an error of {error:.2g}. "
            "This is a bug in tunebench."
        )


def _arguments(arrays: Sequence[Array], context: JobContext) -> list[Sequence[Array]]:
    """Those of each call that a batch takes. Where a file's first axis is a dimension like any
    other, more rows would be another size, and not more items."""
    ready, batch = context.ready, context.spec.job.batch
    if context.graph.batched or batch == 1:
        return [arrays]
    with suppress(TunebenchError):
        if ready.network.workload_of([x.shape for x in arrays]) == ready.subject.workload:
            return [arrays]
    return list(zip(*(np.split(x, batch) for x in arrays), strict=True))


def _call_on_cupy(
    model: Model, calls: Sequence[Sequence[Array]], context: JobContext
) -> Callable[[], list[Any]] | None:
    """None without a CuPy that works, and under driver-only, since CuPy may map cuBLAS."""
    card = getattr(context.device, "card", None)
    if card is None or context.spec.run.settings.driver_only:
        return None
    try:
        cupy = interop.cupy()
        cupy.cuda.Device(card.ordinal).use()
        given = [list(map(cupy.asarray, arrays)) for arrays in calls]
        wait = cupy.cuda.get_current_stream().synchronize
    except (LibraryMissingError, RuntimeError, MemoryError):
        return None
    context.device.synchronize()

    def call() -> list[Any]:
        results = [model(*arrays) for arrays in given]
        wait()
        return results

    return call


def with_plan_calls(row: Row, model: Model, examples: Examples, context: JobContext) -> Row:
    order, count = item_order(context.spec.job.batch), call_count(row, context.device.kind)
    arrays = [
        np.stack([examples.inputs[item][place] for item in order]).reshape(
            len(order) * port.rows, *port.shape
        )
        for place, port in enumerate(context.graph.inputs)
    ]
    calls, records = _arguments(arrays, context), list[Telemetry | None]()

    def call() -> None:
        for given in calls:
            model(*given)
            records.append(model.last_call)

    _check([model(*given) for given in calls], arrays, examples, context)
    from_numpy = _timed(call, count)
    on_device = from_numpy if context.device.kind == "cpu" else None
    if on_cupy := _call_on_cupy(model, calls, context):
        _check(on_cupy(), arrays, examples, context)
        on_device = _timed(on_cupy, count)
    phases = {x: len(calls) * median(getattr(each, x) for each in records) for x in PHASES}
    return replace(_with_times(row, on_device, from_numpy), **phases)
