"""The most that a host can do: the bandwidth of a copy, and the rate of a matrix product."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, partial

import numpy as np
from threadpoolctl import threadpool_limits

from tunebench.backends import backends_on
from tunebench.backends.base import Site, Storage
from tunebench.backends.cuda import CudaBackend
from tunebench.devices.base import DeviceKind
from tunebench.devices.compiler import Kernel
from tunebench.devices.opening import open_device
from tunebench.devices.sensors import Sensors
from tunebench.engines.base import Plans
from tunebench.errors import TunebenchError
from tunebench.frontends.checkpoints.checkpoint import SeededCheckpoint
from tunebench.ir import ops
from tunebench.ir.graph import Boundary, Tensor
from tunebench.ir.precision import EIGHT_BIT, MATHS, PRECISIONS, Math
from tunebench.measure.bench import Bench, UnboundCandidate
from tunebench.measure.case import Case
from tunebench.measure.oracle import DISTINCT_ITEMS, Oracle
from tunebench.measure.supervisor import SupervisorLink
from tunebench.output import say
from tunebench.pipeline.jobs.context import SEARCH
from tunebench.pipeline.jobs.device_slot import DeviceSlot
from tunebench.pipeline.run import LocalHost, Run, RunFolder
from tunebench.pipeline.scheduling.footprints import Footprint
from tunebench.runtime.program import OpenBackends
from tunebench.store.records import Ceilings, write_ceilings
from tunebench.store.rows import Row

COPY, COPY_ITEM, PRODUCT_ROWS = "copy", 1 << 20, 32
# The copy's items, far past any cache; then the product's items, and its depth and width.
SIZES: dict[DeviceKind, tuple[int, int, int]] = {"cuda": (128, 256, 4096), "cpu": (64, 32, 1024)}
CANDIDATES = 3
FOOTPRINT = Footprint(ram_bytes=1 << 30, gpu_bytes=2 << 30)


@cache
def _copy_and_product(side: int) -> tuple[Boundary, Boundary]:
    take, x = SeededCheckpoint("ceilings", {}).take, Tensor("x", (PRODUCT_ROWS, side))
    weight, bias = np.asarray(take("product.weight", side, side)), take("product.bias", side)
    return (
        Boundary.alone(COPY, ops.Activate("none"), Tensor("x", (COPY_ITEM,))),
        Boundary.alone("product", ops.Linear(side), x, weight=weight, bias=bias),
    )


def _trials(local: LocalHost) -> Iterator[tuple[str, Boundary, int, Math]]:
    copies, products, side = SIZES[local.device]
    copy, product = _copy_and_product(side)
    yield COPY, copy, copies, "fp32"
    lacking = *Plans.missing_math(local.target), *EIGHT_BIT  # Those run only when they are named.
    yield from ((math, product, products, math) for math in MATHS if math not in lacking)


def ceiling_kernels(local: LocalHost) -> Iterator[Kernel]:
    """To compile with the others, so that the card does not wait for them."""
    if target := local.target:
        for _, boundary, batch, math in _trials(local):
            yield from CudaBackend.kernels(boundary.problem(batch, math), target, CANDIDATES)


def ceiling_references(local: LocalHost) -> Iterator[Callable[[], object]]:
    """To compute with the others too."""
    for oracle in map(Oracle.of_boundary, _copy_and_product(SIZES[local.device][-1])):
        yield from (partial(oracle.answer, item) for item in range(DISTINCT_ITEMS))


def _measure(run: Run, host: str, link: SupervisorLink) -> None:
    settings, trials = run.settings, list(_trials(run.local_host(host)))
    threadpool_limits(settings.threads)
    oracles = {boundary: Oracle.of_boundary(boundary) for _, boundary, _, _ in trials}
    for _, boundary, batch, math in trials:
        oracles[boundary].examples(batch, math)
    with link.awaiting_device() as card:
        device = open_device(card, settings.tier)
    ours = backends_on(device.kind, "library" not in run.local_host(host).environments)
    backends, bench = OpenBackends(device, ours), Bench(device, link, Sensors(card))
    for name, boundary, batch, math in trials:
        if link.has_delivered(name):
            continue
        problem, storage = boundary.problem(batch, math), Storage(device)
        case = Case(oracles[boundary], device, batch, math, PRECISIONS[math].boundary_error)
        site = partial(Site, name, problem, case.inputs, case.output, boundary.weights, storage)
        work = Row(name, "", flops=problem.flops, bytes=boundary.traffic(batch, math))
        candidates = [
            UnboundCandidate(
                replace(work, backend=backend, candidate=each.name), partial(each.bind, site())
            )
            for backend in ours
            for each in backends.candidates(backend, problem)[:CANDIDATES]
        ]
        rows = bench.measure(case, candidates, SEARCH[device.kind])
        run.guard.require_no_intruder(bench.sensors)
        link.deliver(rows)


def main(folder: RunFolder, host: str) -> None:
    """A failure costs only the roofline, so it does not count against the run."""
    run, local = folder.run, folder.run.local_host(host)
    try:
        slot = DeviceSlot(run, host, "The host's ceilings", len(MATHS) + 1, FOOTPRINT)
        rows = slot.take(partial(_measure, run, host), run.settings.timeout)
    except TunebenchError as error:
        say(f"The host's ceilings were not measured: {error}")
        rows = []
    timed = sorted((row for row in rows if row.status == "ok"), key=lambda r: -(r.median_ms or 0))
    best = {row.boundary: row for row in timed}
    if COPY in best and (bandwidth := best[COPY].gib_per_s):
        rates = {math: best[math].tflop_per_s or 0 for math in MATHS if math in best}
        today = datetime.now(UTC).isoformat(timespec="seconds")
        write_ceilings(
            run.store,
            host,
            Ceilings(bandwidth, rates, today, local.ceiling_conditions(run.settings)),
        )
