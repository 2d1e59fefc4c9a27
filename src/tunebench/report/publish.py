"""Writes everything that derives from the shards: plans, timings and reports."""

import io
from collections.abc import Collection

from tunebench.files import write_atomically, write_json
from tunebench.ledger.store import Store
from tunebench.report import markdown
from tunebench.report.tables import HostResults


def publish(store: Store, hosts: Collection[str]) -> list[HostResults]:
    """Rewrite the files of `hosts`, and the index of all."""
    everyone = [HostResults.read(store, name) for name in store.hosts()]
    chosen = [results for results in everyone if results.host.name in hosts]
    for results in chosen:
        folder, table = store.root / results.host.name, io.BytesIO()
        for plan in results.plans:
            write_json(store.plan_path(results.host.name, plan.model.id), plan)
        results.timings.drop("steps").write_parquet(table)
        write_atomically(folder / "timings.parquet", table.getvalue())
        write_atomically(folder / "report.md", markdown.host_report(results).encode())
    write_atomically(store.root / "RESULTS.md", markdown.index(everyone).encode())
    return chosen
