"""Compiles the kernels and computes the reference outputs, without holding a GPU."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import product, zip_longest

from threadpoolctl import threadpool_limits

from tunebench.backends import backend_class
from tunebench.devices.compiler import Kernel, compile_kernel, nvrtc_version
from tunebench.devices.tiers import Target
from tunebench.engines import is_self_timed
from tunebench.errors import CompileError
from tunebench.ir.graph import Graph
from tunebench.ir.precision import EIGHT_BIT, Array, Math
from tunebench.lowering.trial_scales import as_measured
from tunebench.measure.calibration import scales_for
from tunebench.measure.inspection import CHECKSUM, compare_kernel
from tunebench.measure.oracle import DISTINCT_ITEMS, Oracle
from tunebench.measure.simulated import held_out, simulation
from tunebench.measure.timers import PAUSE
from tunebench.output import say
from tunebench.pipeline.jobs.progress import show_progress
from tunebench.pipeline.run import Run, RunFolder
from tunebench.pipeline.scheduling.due import ceilings_are_due, why_due
from tunebench.pipeline.scheduling.model_jobs import fetched_models
from tunebench.pipeline.steps.ceilings import ceiling_kernels, ceiling_references
from tunebench.runtime.samples import graph_for, read_samples
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND, Job, is_peer

Work = dict[Graph, list[Job]]


def _kernels(run: Run, target: Target, work: Work) -> list[Kernel]:
    """The likeliest first, in case the time budget ends before the list does."""
    problems = [
        (job, first.problem(job.batch, job.math))
        for graph, jobs in work.items()
        for job in jobs
        for first, *_ in as_measured(graph, job.math).groups
        if job.backend != MIXED_BACKEND and not is_peer(job.backend)
    ]
    elements = {part.element for _, problem in problems for _, part in problem.output.parts}
    lists = [[CHECKSUM, PAUSE, compare_kernel("float32"), *map(compare_kernel, elements)]]
    kinds = cache(partial(backend_class, plugins=run.settings.plugins))
    for job, problem in problems:
        # The cuda backend's first guess fills whatever another backend has no candidate for.
        confirms = job.backend == PLAN_BACKEND
        backend, width = ("cuda", 1) if confirms else (job.backend, run.settings.candidates)
        lists.append(list(kinds(backend).kernels(problem, target, width)))
    return list(dict.fromkeys(k for rank in zip_longest(*lists) for k in rank if k))


def _samples(run: Run, graph: Graph, job: Job) -> list[Array]:
    file = run.model(job.model).settings.samples
    return read_samples(file, graph, run.budget_for(job.host, job.model)) if file else []


def _references(run: Run, work: Work) -> list[Callable[[], object]]:
    """The whole models first, since they take the longest."""
    wholes: list[tuple[Oracle, int]] = []
    parts, calibrations = wholes.copy(), list[Callable[[], object]]()
    for graph, jobs in work.items():
        items = range(min(DISTINCT_ITEMS, max(job.batch for job in jobs)))
        maths = {job.math for job in jobs if not is_peer(job.backend)}
        wholes += product([Oracle.of_model(graph)], items)
        if samples := _samples(run, graph, jobs[0]):
            on_samples = Oracle.of_model(graph_for(samples, graph), samples)
            wholes += product([on_samples], on_samples.items(batch=1))
            if scaled := maths & {*EIGHT_BIT}:
                calibrations.append(partial(scales_for, graph_for(samples, graph), samples, scaled))
        for each in dict.fromkeys(as_measured(graph, math) for math in sorted(maths)):
            parts += product([Oracle.of_boundary(first) for first, *_ in each.groups], items)
    return calibrations + [partial(oracle.answer, item) for oracle, item in wholes + parts]


def _simulations(run: Run, work: Work) -> list[Callable[[], object]]:
    """What whole 8-bit plans are checked against. They need the calibrations."""
    oracles: dict[tuple[Graph, Math, int], tuple[Oracle, Oracle]] = {}
    for graph, jobs in work.items():
        scaled = [job for job in jobs if job.backend == PLAN_BACKEND and job.math in EIGHT_BIT]
        if not (scaled and (samples := _samples(run, graph, jobs[0]))):
            continue
        scales = scales_for(graph_for(samples, graph), samples, {job.math for job in scaled})
        for job in (job for job in scaled if job.math in scales):
            exact = held_out(graph, samples, job.batch)
            simulated = simulation(graph, job.math, scales[job.math], exact)
            oracles[graph, job.math, len(exact.items(job.batch))] = exact, simulated
    return [
        partial(oracle.answer, item)
        for (*_, count), pair in oracles.items()
        for oracle, item in product(pair, range(count))
    ]


def _compile(kernel: Kernel, target: Target, deadline: float) -> None:
    """A job compiles what is left, and records a failure as that candidate's fault."""
    if time.monotonic() < deadline:
        with suppress(CompileError):
            compile_kernel(kernel, target)


def _due_work(folder: RunFolder, host: str) -> Work:
    work = {}
    for found in filter(None, fetched_models(folder)):
        requests = (r for r in found.requests if r.job.host == host and not r.impossible)
        due = (request.job for request in requests if why_due(request, folder.run))
        if jobs := [job for job in due if not is_self_timed(job.backend)]:  # Those need no graph.
            work[found.resolved.open()[1].graph] = jobs
    return work


def main(folder: RunFolder, host: str) -> None:
    run, work, local = folder.run, _due_work(folder, host), folder.run.local_host(host)
    tasks = _references(run, work)
    doing = f"Computing {len(tasks)} float64 reference{'s' * (len(tasks) != 1)}"
    if (target := local.target) and work:
        kernels, deadline = _kernels(run, target, work), time.monotonic() + run.compile_seconds
        if ceilings_are_due(run, host):
            kernels = list(dict.fromkeys([*kernels, *ceiling_kernels(local)]))
            tasks += ceiling_references(local)
        doing += f" and compiling {len(kernels)} kernels for {target.architecture}"
        builds = [partial(_compile, kernel, target, deadline) for kernel in kernels]
        nvrtc_version()  # Loads it once, before the threads do.
        tasks = [task for pair in zip_longest(tasks, builds) for task in pair if task]
    if tasks:
        say(f"{doing}, unless cached")
    with (
        threadpool_limits(1),
        ThreadPoolExecutor(run.settings.threads) as pool,
        show_progress("Preparing", len(tasks)) as advance,
    ):
        for _ in pool.map(lambda task: task() is None, tasks):
            advance()
        list(pool.map(lambda task: task() is None, _simulations(run, work)))
