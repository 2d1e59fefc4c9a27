"""The steps before any measurement: probe, fetch and compile."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import product, zip_longest

import msgspec
from threadpoolctl import threadpool_limits

from tunebench.backends import backend_class
from tunebench.devices.compiler import Kernel, compile_kernel, nvrtc_version
from tunebench.devices.lease import is_leased
from tunebench.devices.sensors import Sensors
from tunebench.devices.tiers import Target
from tunebench.engines import is_peer
from tunebench.errors import CompileError, SourceMissingError
from tunebench.files import write_atomically, write_json
from tunebench.frontends.sources import HUB
from tunebench.ir.graph import Graph
from tunebench.ir.precision import PRECISIONS
from tunebench.measure.inspection import CHECKSUM, compare_kernel
from tunebench.measure.oracle import DISTINCT_ITEMS, Oracle
from tunebench.measure.timers import PAUSE
from tunebench.output import say
from tunebench.pipeline.failure import prune_runs
from tunebench.pipeline.jobs.progress import progress_bar
from tunebench.pipeline.jobs.quiet import guard_of
from tunebench.pipeline.run import Receipt, Run, RunFolder, skip_absent
from tunebench.pipeline.scheduling.configured import open_graph
from tunebench.pipeline.scheduling.due import ceilings_are_due, why_due
from tunebench.pipeline.scheduling.model_jobs import model_jobs, read_model_jobs
from tunebench.pipeline.scheduling.recording import absence_shards, record_requests
from tunebench.pipeline.steps.ceilings import ceiling_kernels
from tunebench.runtime.samples import read_samples
from tunebench.store.records import write_host
from tunebench.store.rows import LLAMA_CPP, MIXED_BACKEND, PLAN_BACKEND, Job

Work = dict[Graph, list[Job]]


def _wait_for_a_quiet_host(run: Run, hosts: tuple[str, ...]) -> None:
    cards = [card for host in hosts for card in run.local_host(host).cards or [None]]
    guard, sensors = guard_of(run), [Sensors(card) for card in cards]

    def look() -> str | None:
        # Another run's job is no disturbance: ours will wait for its lease.
        found = [
            None if is_leased(card) else guard.disturbance(s)
            for card, s in zip(cards, sensors, strict=True)
        ]
        return found[0] if found and all(found) else None

    guard.wait(look, say)


def probe_step(folder: RunFolder, encoded: str, *due_hosts: str) -> None:
    run = msgspec.json.decode(encoded, type=Run)
    prune_runs(folder.root.parents[1])
    if not run.on_a_cluster:
        _wait_for_a_quiet_host(run, due_hosts)
    for local in run.local_hosts:
        write_host(run.store, local.host)
    write_atomically(folder.root / "run.json", encoded.encode())


def fetch_step(folder: RunFolder, model_id: str) -> None:
    run, output = folder.run, folder.output("fetch", model_id)
    model = run.settings.model(model_id)
    first = next(each for each in run.settings.models if each.id == model.id)
    if model.source.startswith(HUB) and model == first:  # A decoder has one for each workload.
        say(f"Fetching {model.source}")
    try:
        found = model_jobs(model, run, download=True)
    except SourceMissingError as error:
        skip_absent(model, run, error)
        for shard in absence_shards(run, model.id) if model == first else ():
            run.store.add(shard)
        write_json(output, None)
        return
    record_requests(run, found)
    write_json(output, found)


def _kernels(run: Run, target: Target, work: Work) -> list[Kernel]:
    """The likeliest first, in case the time budget ends before the list does."""
    problems = [
        (job, first.problem(job.batch, job.math))
        for graph, jobs in work.items()
        for job in jobs
        for first, *_ in graph.groups
        if job.backend != MIXED_BACKEND and not is_peer(job.backend)
    ]
    elements = {PRECISIONS[job.math].activations for job, _ in problems}
    lists = [[CHECKSUM, PAUSE, compare_kernel("float32"), *map(compare_kernel, elements)]]
    kinds = cache(partial(backend_class, plugins=run.settings.plugins))
    for job, problem in problems:
        # The cuda backend's first guess fills whatever another backend has no candidate for.
        confirms = job.backend == PLAN_BACKEND
        backend, width = ("cuda", 1) if confirms else (job.backend, run.settings.candidates)
        lists.append(list(kinds(backend).kernels(problem, target, width)))
    return list(dict.fromkeys(k for rank in zip_longest(*lists) for k in rank if k))


def _references(run: Run, work: Work) -> list[Callable[[], object]]:
    """The whole models first, since they take the longest."""
    wholes: list[tuple[Oracle, int]] = []
    parts = wholes.copy()
    for graph, jobs in work.items():
        items = range(min(DISTINCT_ITEMS, max(job.batch for job in jobs)))
        wholes += product([Oracle.of_model(graph)], items)
        if file := run.settings.model(jobs[0].model).samples:
            on_samples = Oracle.of_model(graph, read_samples(file, graph))
            wholes += product([on_samples], on_samples.items(batch=1))
        if not all(is_peer(job.backend) for job in jobs):
            parts += product([Oracle.of_boundary(first) for first, *_ in graph.groups], items)
    return [partial(oracle.answer, item) for oracle, item in wholes + parts]


def _compile(kernel: Kernel, target: Target, deadline: float) -> None:
    """A job compiles what is left, and records a failure as that candidate's fault."""
    if time.monotonic() < deadline:
        with suppress(CompileError):
            compile_kernel(kernel, target)


def _due_work(folder: RunFolder, host: str) -> Work:
    work = {}
    for path in sorted((folder.root / "fetch").glob("*.json")):
        if found := read_model_jobs(folder, path.stem):
            requests = [r for r in found.requests if r.job.host == host and not r.impossible]
            requests = [r for r in requests if r.job.backend != LLAMA_CPP]  # It needs no graph.
            if jobs := [request.job for request in requests if why_due(request, folder.run)]:
                work[open_graph(found.resolved)[2]] = jobs
    return work


def compile_step(folder: RunFolder, host: str) -> None:
    run, work = folder.run, _due_work(folder, host)
    target, tasks = run.local_host(host).target, _references(run, work)
    doing = f"Computing {len(tasks)} float64 reference{'s' * (len(tasks) != 1)}"
    if target and work:
        kernels, deadline = _kernels(run, target, work), time.monotonic() + run.compile_seconds
        if ceilings_are_due(run, host):
            kernels = list(dict.fromkeys([*kernels, *ceiling_kernels(run.local_host(host))]))
        doing += f" and compiling {len(kernels)} kernels for {target.architecture}"
        builds = [partial(_compile, kernel, target, deadline) for kernel in kernels]
        nvrtc_version()  # Loads it once, before the threads do.
        tasks = [task for pair in zip_longest(tasks, builds) for task in pair if task]
    if tasks:
        say(f"{doing}, unless cached")
    with (
        threadpool_limits(1),
        ThreadPoolExecutor(run.settings.threads) as pool,
        progress_bar("Preparing", len(tasks)) as advance,
    ):
        for _ in pool.map(lambda task: task() is None, tasks):
            advance()
    write_json(folder.output("compile", host), Receipt("ok"))
