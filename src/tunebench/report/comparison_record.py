"""A comparison for programs. docs/compare.md describes its keys."""

from typing import Any

from tunebench.store.comparison import Comparison, HostComparison, RowVerdict
from tunebench.store.gate import Gate
from tunebench.store.rows import Job, Row

FORMAT_VERSION = 1
Record = dict[str, Any]


def _job(job: Job) -> Record:
    return {
        "model": job.model,
        "job_backend": job.backend,
        "batch": job.batch,
        "math": job.precision,
    }


def _side(row: Row | None) -> Record | None:
    columns = "status", "reason", "median_ms", "rel_error", "sample_error"
    return {column: getattr(row, column) for column in columns} if row else None


def _row(each: RowVerdict) -> Record:
    pair, row = each.pair, each.pair.row
    return (
        _job(pair.job)
        | {"boundary": row.boundary, "backend": row.backend, "candidate": row.candidate}
        | {"verdict": each.verdict, "ratio": each.ratio, "margin": each.margin}
        | {"a": _side(pair.before), "b": _side(pair.after)}
    )


def _host(host: HostComparison) -> Record:
    pairing = host.pairing
    return {
        "a": pairing.before_host,
        "b": pairing.after_host,
        "models": list(map(_row, host.models)),
        "calls": [
            _job(x.job)
            | {"column": x.column, "verdict": x.verdict, "ratio": x.ratio, "margin": x.margin}
            | {"a": x.before, "b": x.after}
            for x in host.calls
        ],
        "jobs": [
            (_job(x.job) if x.job else {})
            | {"rows": x.rows, "verdict": x.verdict, "ratio": x.ratio, "margin": x.margin}
            for x in host.groups
        ],
        "kernels": list(map(_row, host.kernels)),
        "not_compared": [
            _job(gap.job) | {"verdict": gap.verdict, "reason": gap.reason} for gap in pairing.gaps
        ],
        "changed_fields": {
            name: [{"a": old, "b": new} for old, new in dict.fromkeys(values)]
            for name, values in pairing.changed_fields.items()
        },
    }


def comparison_record(comparison: Comparison, gate: Gate) -> Record:
    regressions = gate.regressions(comparison)
    return {
        "format_version": FORMAT_VERSION,
        "passed": not regressions,
        "regressions": regressions,
        "hosts": list(map(_host, comparison.hosts)),
        "hosts_only_in_a": comparison.hosts_only_before,
        "hosts_only_in_b": comparison.hosts_only_after,
    }
