"""The steps before any measurement: probe, fetch and compile."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
from threadpoolctl import threadpool_limits

from tunebench.backends import backend_class
from tunebench.devices.compiler import Kernel, compile_all
from tunebench.errors import SourceMissingError
from tunebench.files import write_atomically, write_json
from tunebench.graph.graph import Graph
from tunebench.graph.precision import ACTIVATION_TYPE
from tunebench.host.lease import is_leased
from tunebench.host.sensors import Sensors
from tunebench.ledger.records import write_host, write_requests
from tunebench.ledger.rows import PLAN_BACKEND, Job
from tunebench.measure.answers import DISTINCT_ITEMS, Question
from tunebench.measure.inspection import CHECKSUM, compare_kernel
from tunebench.models.configured import open_graph
from tunebench.models.sources import HUB
from tunebench.pipeline.failure import prune_runs
from tunebench.pipeline.progress import progress_bar
from tunebench.pipeline.quiet import guard_of
from tunebench.pipeline.run import Run, RunFolder, Station, say
from tunebench.pipeline.survey import read_survey, skip_absent, survey, why_due


def _wait_for_a_quiet_host(run: Run, hosts: tuple[str, ...]) -> None:
    cards = [card for host in hosts for card in run.station(host).cards or [None]]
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
    prune_runs(folder.root.parent)
    _wait_for_a_quiet_host(run, due_hosts)
    for station in run.stations:
        write_host(run.store, station.host)
    write_atomically(folder.root / "run.json", encoded.encode())


def fetch_step(folder: RunFolder, model_id: str) -> None:
    run, output = folder.run, folder.output("fetch", model_id)
    model = run.settings.model(model_id)
    if model.source.startswith(HUB):
        say(f"Fetching {model.source}")
    try:
        found = survey(model, run, download=True)
    except SourceMissingError as error:
        skip_absent(model, run, error)
        write_json(output, None)
        return
    for host in {request.job.host for request in found.requests}:
        write_requests(run.store, host, model_id, [r for r in found.requests if r.job.host == host])
    write_json(output, found)


def _kernels(run: Run, station: Station, work: dict[Graph, list[Job]]) -> list[Kernel]:
    assert station.target
    kernels = [CHECKSUM, compare_kernel("float32")]
    for graph, jobs in work.items():
        for job in jobs:
            kernels.append(compare_kernel(ACTIVATION_TYPE[job.math]))
            # The cuda backend's first guess fills whatever another backend has no candidate for.
            backend, width = (
                ("cuda", 1)
                if job.backend == PLAN_BACKEND
                else (job.backend, run.settings.candidates)
            )
            for first, *_ in graph.groups:
                kernels += backend_class(backend).kernels(
                    first.problem(job.batch, job.math), station.target, width
                )
    return list(dict.fromkeys(kernels))


def _solve(work: dict[Graph, list[Job]], threads: int) -> None:
    tasks = []
    for graph, jobs in work.items():
        questions = [
            Question.of_model(graph),
            *(Question.of_boundary(first) for first, *_ in graph.groups),
        ]
        items = range(min(DISTINCT_ITEMS, max(job.batch for job in jobs)))
        tasks += [partial(question.answer, item) for question in questions for item in items]
    say(f"Computing {len(tasks)} float64 references, or finding them cached")
    with (
        threadpool_limits(1),
        ThreadPoolExecutor(threads) as pool,
        progress_bar("References", len(tasks)) as advance,
    ):
        for _ in pool.map(lambda task: task().size, tasks):
            advance()


def compile_step(folder: RunFolder, host: str) -> None:
    run, work = folder.run, {}
    for path in sorted((folder.root / "fetch").glob("*.json")):
        found = read_survey(folder, path.stem)
        requests = (
            [r for r in found.requests if r.job.host == host and not r.impossible] if found else []
        )
        if found and (jobs := [request.job for request in requests if why_due(request, run)]):
            work[open_graph(found.local)[2]] = jobs

    station, errors = run.station(host), []
    if station.target and work:
        kernels = _kernels(run, station, work)
        say(
            f"Compiling {len(kernels)} kernels for {station.target.architecture}, or finding "
            "them cached"
        )
        with progress_bar("Kernels", len(kernels)) as advance:
            # One that fails is tried again by its job, which records it as that candidate's fault.
            for error in compile_all(kernels, station.target, run.settings.threads):
                errors += [str(error)] if error else []
                advance()
    _solve(work, run.settings.threads)
    write_json(folder.output("compile", host), {"errors": errors})
