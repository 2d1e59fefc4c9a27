"""Writes everything that derives from the shards: plans, timings and reports."""

import io
from collections.abc import Collection
from dataclasses import replace
from itertools import chain

import pyarrow.parquet as pq

from tunebench.files import write_atomically, write_json
from tunebench.report import markdown, pages
from tunebench.report.exports import exported_rows
from tunebench.report.outline import Outline
from tunebench.report.ownership import check_pages, signed
from tunebench.report.results import HostResults
from tunebench.store import checksums
from tunebench.store.folder import Store
from tunebench.store.records import mend_records, read_host
from tunebench.tuning.plans import plan_files

PARQUET_OPTIONS = {"compression": "zstd", "compression_level": 3, "use_dictionary": False}


def _timings_file(results: HostResults) -> bytes:
    tables, sink = ((rows.to_arrow() for rows in exported_rows(results)), io.BytesIO())
    first = next(tables)
    with pq.ParquetWriter(sink, first.schema, **PARQUET_OPTIONS) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
    return sink.getvalue()


def _publish_host(store: Store, outline: Outline) -> None:
    results, host = outline.results, outline.results.view.host
    for plan in plan_files(results.plans):
        write_json(store.plan_path(host, plan.model.id), plan)
    write_atomically(store.root / host / "timings.parquet", _timings_file(results))
    write_atomically(store.root / host / "report.md", signed(markdown.host_report(outline)))
    write_atomically(store.root / host / "report.html", signed(pages.host_page(outline)))


def publish(store: Store, hosts: Collection[str]) -> list[HostResults]:
    """Rewrite the files of `hosts`, and the index of all."""
    check_pages(store, [replace(read_host(store, name), name=name) for name in hosts])
    for name in hosts:
        mend_records(store, name)
    sources = {name: checksums.of_sources(store, name) for name in hosts}
    everyone = [Outline(HostResults.read(store, name)) for name in store.hosts()]
    chosen = [outline for outline in everyone if outline.results.view.host in hosts]
    for outline in chosen:
        _publish_host(store, outline)
    write_atomically(store.root / "index.html", signed(pages.index_page(everyone)))
    write_atomically(store.root / "RESULTS.md", signed(markdown.index(everyone)))
    checksums.mark_published(store, sources)
    return [outline.results for outline in chosen]
