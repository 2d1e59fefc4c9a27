"""Tables of where a host's figures come from."""

import polars as pl

from tunebench.report.results import HostResults
from tunebench.report.tables import Section, Table, figure
from tunebench.store.rows import PLAN_BACKEND
from tunebench.store.shard import Shard

NO_CEILINGS = "This host's ceilings were not measured, so the roofline has no roofs."
OF_ONE_MODEL = "model", "weights", "gguf", "samples", "measurements"
"""Fields of a fingerprint that say nothing of the environment, like the hashes of kernels."""


def _finished(results: HostResults) -> list[Shard]:
    return [history.good for history in results.view.histories.values() if history.good]


def period(results: HostResults) -> str:
    days = sorted({shard.header.measured_at[:10] for shard in _finished(results)})
    return " to ".join(dict.fromkeys(days[:1] + days[-1:]))


def environment(results: HostResults) -> Section:
    values = {"CPU": {results.host.cpu}}
    if gpu := results.host.gpu:
        values["GPU"] = {f"{gpu.name}, {gpu.multiprocessors} multiprocessors, {gpu.memory_gib} GiB"}
    for shard in _finished(results):
        for name, value in shard.fingerprint.items():
            if value and name not in (*OF_ONE_MODEL, "device") and not name.endswith("_kernels"):
                values.setdefault(name, set()).add(value)
    table = Table.of({"field": name, "value": ", ".join(sorted(v))} for name, v in values.items())
    return Section("Environment", "What the timings were taken with.", table)


def sources(results: HostResults) -> Section:
    rows = []
    for plan in results.answerable:
        model, hashes = plan.model, {entry.fingerprint.get("weights") for entry in plan.entries}
        identity = ", ".join(sorted(filter(None, hashes)))
        latest = identity or results.view.latest(model.full_name).fingerprint.get("weights")
        weights = "seeded" if model.seeded else "from the source"
        rows.append((model.id, model.source, model.architecture, model.workload, weights, latest))
    for shard in (shard for shard in _finished(results) if "gguf" in shard.fingerprint):
        h, file = shard.header, shard.fingerprint["gguf"]
        rows.append((h.model, h.source, h.architecture, h.workload, f"GGUF in {h.math}", file))
    columns = "model", "source", "architecture", "workload", "weights", "hash"
    table = Table.of(dict(zip(columns, row, strict=True)) for row in rows)
    return Section("Models", "What was run.", table)


def runs(results: HostResults) -> Section:
    by_run: dict[str, list[Shard]] = {}
    for shard in _finished(results):
        by_run.setdefault(shard.header.run_id, []).append(shard)
    table = Table.of(
        {
            "run": run_id,
            "last measured": max(shard.header.measured_at for shard in shards),
            "current shards": len(shards),
            "backends": ", ".join(sorted({shard.header.job_backend for shard in shards})),
        }
        for run_id, shards in sorted(by_run.items())
    )
    return Section("Runs", "Where the current rows come from.", table)


def ceilings(results: HostResults) -> Section:
    rows = []
    if found := results.ceilings:
        day = found.measured_at[:10]
        rows = [("memory", figure(found.gib_per_s), "GiB/s", day)]
        rows += [(math, figure(rate), "TFLOP/s", day) for math, rate in found.tflop_per_s.items()]
    caption = "The best rates measured on this host, on a large copy and a large matrix product."
    table = Table(("ceiling", "rate", "unit", "measured"), rows)
    return Section("Ceilings", caption, table, NO_CEILINGS)


def set_up_costs(results: HostResults) -> Section:
    costs = {
        "load and handles, ms": pl.col("backend_setup_ms").median(),
        "a candidate, median ms": pl.col("setup_ms").median(),
        "slowest, ms": pl.col("setup_ms").max(),
    }
    timed = results.view.rows().lazy().filter(pl.col("job_backend") != PLAN_BACKEND, status="ok")
    by_backend = timed.group_by("backend").agg(**costs).sort("backend").collect()
    rows = [(name, *(figure(ms, 3) for ms in times)) for name, *times in by_backend.rows()]
    caption = "Paid once in a process, and left out of every timing."
    return Section("Set-up costs", caption, Table(("backend", *costs), rows))


SECTIONS = environment, sources, runs, ceilings, set_up_costs
