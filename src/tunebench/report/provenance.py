"""Tables of where a host's figures come from."""

from tunebench.report.tables import HostResults, Table, figure
from tunebench.store.shard import Shard

OF_ONE_MODEL = "model", "weights", "gguf", "samples", "measurements"
"""Fields of a fingerprint that say nothing of the environment, like the hashes of kernels."""


def _finished(results: HostResults) -> list[Shard]:
    return [history.good for history in results.view.histories.values() if history.good]


def period(results: HostResults) -> str:
    days = sorted({shard.header.measured_at[:10] for shard in _finished(results)})
    return " to ".join(dict.fromkeys(days[:1] + days[-1:]))


def environment(results: HostResults) -> Table:
    values = {"CPU": {results.host.cpu}}
    if gpu := results.host.gpu:
        values["GPU"] = {f"{gpu.name}, {gpu.multiprocessors} multiprocessors, {gpu.memory_gib} GiB"}
    for shard in _finished(results):
        for name, value in shard.fingerprint.items():
            if value and name not in (*OF_ONE_MODEL, "device") and not name.endswith("_kernels"):
                values.setdefault(name, set()).add(value)
    return Table(("field", "value"), [(name, ", ".join(sorted(v))) for name, v in values.items()])


def sources(results: HostResults) -> Table:
    rows = [
        (
            plan.model.id,
            plan.model.source,
            plan.model.architecture,
            plan.model.workload or "",
            "seeded" if plan.model.seeded else "from the source",
            ", ".join(sorted({w for e in plan.entries if (w := e.fingerprint.get("weights"))}))
            or results.view.latest(plan.model.full_name).fingerprint.get("weights")
            or "",
        )
        for plan in results.answerable
    ]
    files = (shard for shard in _finished(results) if "gguf" in shard.fingerprint)
    rows += [
        (h.model, h.source, h.architecture, h.workload or "", f"GGUF in {h.math}", identity)
        for h, identity in ((shard.header, shard.fingerprint["gguf"] or "") for shard in files)
    ]
    columns = "model", "source", "architecture", "workload", "weights", "hash"
    return Table(columns, rows).without_blank_columns()


def runs(results: HostResults) -> Table:
    by_run: dict[str, list[Shard]] = {}
    for shard in _finished(results):
        by_run.setdefault(shard.header.run_id, []).append(shard)
    rows = [
        (
            run_id,
            max(shard.header.measured_at for shard in shards),
            str(len(shards)),
            ", ".join(sorted({shard.header.job_backend for shard in shards})),
        )
        for run_id, shards in sorted(by_run.items())
    ]
    return Table(("run", "last measured", "current shards", "backends"), rows)


def ceilings(results: HostResults) -> Table:
    rows = []
    if found := results.ceilings:
        day = found.measured_at[:10]
        rows = [("memory", figure(found.gib_per_s), "GiB/s", day)]
        rows += [(math, figure(rate), "TFLOP/s", day) for math, rate in found.tflop_per_s.items()]
    return Table(("ceiling", "rate", "unit", "measured"), rows)
