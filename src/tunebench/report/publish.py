"""Writes everything that derives from the shards: plans, timings and reports."""

import io
from collections.abc import Collection

from tunebench.files import write_atomically, write_json
from tunebench.ledger.store import Store
from tunebench.report import markdown, pages
from tunebench.report.outline import Outline
from tunebench.report.tables import HostResults


def _publish_host(store: Store, outline: Outline) -> None:
    results, table = outline.results, io.BytesIO()
    host = results.ledger.host
    for plan in results.plans:
        write_json(store.plan_path(host, plan.model.id), plan)
    results.timings.drop("steps").write_parquet(table)
    write_atomically(store.root / host / "timings.parquet", table.getvalue())
    write_atomically(
        store.root / host / "report.md", markdown.host_report(results, outline).encode()
    )
    write_atomically(store.root / host / "report.html", pages.host_page(outline).encode())


def publish(store: Store, hosts: Collection[str]) -> list[HostResults]:
    """Rewrite the files of `hosts`, and the index of all."""
    everyone = [Outline(HostResults.read(store, name)) for name in store.hosts()]
    chosen = [outline for outline in everyone if outline.results.ledger.host in hosts]
    for outline in chosen:
        _publish_host(store, outline)
    write_atomically(store.root / "index.html", pages.index_page(everyone).encode())
    write_atomically(store.root / "RESULTS.md", markdown.index(everyone).encode())
    return [outline.results for outline in chosen]
