"""A results folder with one of everything that a report shows, from made-up records."""

from dataclasses import replace
from functools import partial

import msgspec

from support.doubles.records import JOB, shard, timed, whole
from tunebench.config.settings import Budget
from tunebench.devices.identity import GpuInfo, Host
from tunebench.plan.file import Step
from tunebench.report.publish import publish
from tunebench.store.folder import Store
from tunebench.store.records import Ceilings, write_budget, write_ceilings, write_host
from tunebench.store.rows import Row

WORK = {"model": "0123", "weights": "a"}
CALL = {
    "end_to_end_ms": 5.0,
    "end_to_end_p95_ms": 5.5,
    "joules_per_item": 0.25,
    "plan_ms": 0.1,
    "pack_ms": 1.0,
    "upload_ms": 0.5,
    "gpu_ms": 2.0,
    "readback_ms": 0.4,
}


def steps(*each):
    return msgspec.json.encode(each).decode()


def confirmation(job, ms, boundary="fc", driver="2", why="ties with plain", **columns):
    """The default takes twice `ms`."""
    picks = Step((boundary,), "cpu", "fast", job.math, 0.75 * ms, tie=True, why=why)
    small = Step(("pool",), "cpu", "mean", job.math, 0.25 * ms)
    figures = {"p95_ms": 1.1 * ms, "rel_error": 1e-6 if job.math == "fp32" else 1e-3}
    samples = [0.98 * ms, ms, 1.1 * ms]
    tuned = replace(whole("tuned", ms, "fast", **figures, **CALL), samples_ms=samples)
    rows = [
        timed(boundary, candidate="fast", ms=0.75 * ms, flops=8000, bytes=100, tflop_per_s=2.0),
        whole("default", 2 * ms, "plain"),
        replace(tuned, steps=steps(picks, small)),
    ]
    return shard(rows, replace(job, backend="plan"), WORK | {"driver": driver}, **columns)


def _mix(job, pure):
    maths = {"fc": "tf32", "pool": "fp32"}
    mixed = steps(*(Step((name,), "cpu", name, math, 1.25) for name, math in maths.items()))
    rows = [
        timed("model", "mixed", name, ms, device_active="cpu", rel_error=error, p95_ms=ms)
        for name, ms, error in (("fp32", 4.0, 1e-6), ("tf32", 2.0, 1e-3), ("mixed", 2.5, 5e-5))
    ]
    rows[-1] = replace(rows[-1], steps=mixed)
    sources = ", ".join(f"{each.header.math} {each.header.run_id}" for each in pure)
    fingerprint = WORK | {"max_error": "0.0001", "measurements": sources}
    return shard(rows, replace(job, backend="mixed", math="tf32"), fingerprint)


def write_everything(folder):
    """Batch 8 in tf32 has the most throughput: 2 ms, against 3 ms for PyTorch and 2.5 ms before."""
    store, large = Store(folder), replace(JOB, batch=8)
    quick = replace(large, math="tf32")
    write_host(store, Host(JOB.host, "Some CPU"))
    write_ceilings(store, JOB.host, Ceilings(100.0, {"fp32": 4.0, "tf32": 8.0}, "2026-01-02", {}))
    losers = [
        timed(candidate="shaky", ms=12.0, warning="timings vary by 14%"),
        Row("fc", "cpu", "sloppy", "wrong", "its error is 0.3"),
        Row("fc", "cpu", "huge", "unsupported", "it needs a workspace of 9 GiB"),
    ]
    store.add(shard(losers, JOB, WORK))
    store.add(confirmation(JOB, 1.0))
    store.add(confirmation(quick, 2.5, driver="1", run_id="20200101-000000-000000"))
    pure = confirmation(large, 4.0), confirmation(quick, 2.0)
    peer = timed("model", "torch", "eager", 3.0, device_active="cpu", p95_ms=3.1, rel_error=1e-3)
    peer_job = replace(quick, backend="torch")
    for each in (*pure, _mix(large, pure), shard([peer], peer_job, WORK | {"driver": "2"})):
        store.add(each)
    failure = Row("model", "cpu", status="failed", reason="the worker was killed")
    store.add(shard([failure], replace(JOB, batch=64), WORK, outcome="failed"))
    return store


def write_under_a_floor(folder):
    """fp16 misses the least cosine, and a mix of it with fp32 meets it."""
    store, work, runs = Store(folder), WORK | {"samples": "mine"}, []
    write_host(store, Host(JOB.host, "Some CPU"))
    write_budget(store, JOB.host, JOB.model, Budget(min_cosine=0.99))
    for math, ms, cosine in (("fp32", 4.0, 1.0), ("fp16", 1.0, 0.9)):
        tuned = whole("tuned", ms, "fast", least_cosine=cosine, sample_count=8)
        made = shard(
            [whole("default", 9.0, "plain"), tuned], replace(JOB, backend="plan", math=math), work
        )
        store.add(made)
        runs.append(f"{math} {made.header.run_id}")
    picks = steps(Step(("fc",), "cpu", "a", "fp16"), Step(("pool",), "cpu", "b", "fp32"))
    row = partial(timed, "model", "mixed", device_active="cpu")
    rows = [row("fp32", 4.0), row("mixed", 2.0, least_cosine=0.995, sample_count=4, steps=picks)]
    work |= {"min_cosine": "0.99", "measurements": ", ".join(runs)}
    store.add(shard(rows, replace(JOB, backend="mixed", math="tf32"), work))
    return store


def write_gpu(folder, host=JOB.host, ms=1.0, call_ms=None, peer_call_ms=None, **columns):
    """A plan at batch 8 in fp16, and PyTorch at 3 ms. The `columns` are the plan's."""
    store, job = Store(folder), replace(JOB, host=host, batch=8, math="fp16")
    write_host(store, Host(host, "Some CPU", GpuInfo("Some GPU", 90, 100, 80)))
    made = confirmation(job, ms, device="cuda", seeded=columns.pop("seeded", False))
    on_gpu = {"device_active": "cuda", "call_ms": call_ms}
    store.add(replace(made, rows=[replace(row, **on_gpu, **columns) for row in made.rows[1:]]))
    peer = timed("model", "torch", "eager", 3.0, p95_ms=3.1, rel_error=1e-3, call_ms=peer_call_ms)
    store.add(shard([peer], replace(job, backend="torch"), made.fingerprint, device="cuda"))
    return store


def write_text_everywhere(folder, text):
    """`text` as the model, the boundary, the source, the reasons, the driver and the label."""
    store, job = Store(folder), replace(JOB, model=text.replace("/", ""))
    write_host(store, Host(JOB.host, "Some CPU", label=text))
    store.add(shard([Row(text, "cpu", text, "wrong", text)], job, WORK))
    for driver in ("1", text):
        store.add(confirmation(job, 1.0, text, driver, text, source=text, workload=text))
    store.add(
        shard(
            [Row("model", "plan", status="skipped", reason=text)],
            replace(job, backend="plan"),
            WORK,
            outcome="skipped",
        )
    )
    return store


def published(store):
    """The folder of the host, with its reports written."""
    publish(store, store.hosts())
    return store.root / store.hosts()[0]
