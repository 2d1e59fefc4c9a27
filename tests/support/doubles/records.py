"""Made-up rows and shards."""

import json

import msgspec

from tunebench.plan.file import Step
from tunebench.store.folder import new_run_id
from tunebench.store.rows import Header, Job, Row
from tunebench.store.shard import Shard

JOB = Job("some-cpu", "tiny", "cpu", 1, "fp32")


def timed(boundary="fc", backend="cpu", candidate="plain", ms=1.0, **columns):
    active = {
        "backend_active": backend,
        "device_active": "cpu" if backend in ("cpu", "plan") else "cuda",
    }
    figures = {
        "median_ms": ms,
        "ci_low_ms": 0.999 * ms,
        "ci_high_ms": 1.001 * ms,
        "samples_ms": [ms],
    }
    return Row(boundary, backend, candidate, **(active | figures | columns))


def whole(candidate, ms, step, **columns):
    steps = msgspec.json.encode([Step(("fc",), "cpu", step, "fp32")]).decode()
    if ms is None:
        return Row("model", "plan", candidate, steps=steps, **columns)
    return timed("model", "plan", candidate, ms, steps=steps, **columns)


def shard(rows, job=JOB, fingerprint=None, **columns):
    usual = {
        "run_id": new_run_id(),
        "device": "cpu",
        "outcome": "ok",
        "measured_at": "2026-01-02T03:04:05+00:00",
        "fingerprint": json.dumps(fingerprint or {"model": "0123"}),
        "source": "tiny.safetensors",
        "seeded": False,
        "architecture": "resnet",
        "workload": None,
        "cache": "hot",
        "threads": 1,
    }
    place = {
        "host": job.host,
        "model": job.model,
        "job_backend": job.backend,
        "batch": job.batch,
        "math": job.math,
    }
    return Shard(Header(**(usual | place | columns)), rows)
