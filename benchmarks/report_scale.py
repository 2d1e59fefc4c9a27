"""How aggregating and publishing grow with the number of shards.

    python benchmarks/report_scale.py [RESULTS]

It copies the real shards of RESULTS' fullest host under new model ids into a temporary folder. So
every shard is a job of its own with rows to show, which is the costliest case. Needs no GPU, and
runs on two cores. Exits with 1 on a miss.
"""

import os
import subprocess
import sys
import tempfile
import time
from itertools import count, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tunebench.config.reader import settings_from
from tunebench.files import write_json
from tunebench.pipeline.run import Run
from tunebench.store.folder import Store
from tunebench.store.records import read_host, write_host

SIZES = 1250, 2500, 5000
MOST_S, MOST_GB = 30, 2
MOST_GROWTH = 1.25
"""Of the time that a shard takes, from the smallest size to the largest."""
PUBLISH = """
import pathlib, sys
from tunebench.store.folder import Store
from tunebench.report.publish import publish
store = Store(pathlib.Path(sys.argv[1]))
publish(store, store.hosts())
"""


def relabelled(folder):
    """Without end: each shard's place and table, under one model id after another."""
    tables = {p.relative_to(folder): pq.read_table(p) for p in sorted(folder.rglob("*.parquet"))}
    for copy in count():
        for path, table in tables.items():
            model = f"{path.parts[0]}-{copy}"
            place, ids = table.schema.get_field_index("model"), pa.repeat(model, len(table))
            yield Path(model, *path.parts[1:]), table.set_column(place, "model", ids)


def cost(*arguments):
    """Of a fresh Python: its seconds, those that it had a core for, and its peak GB."""
    start = time.monotonic()
    with subprocess.Popen([sys.executable, *map(str, arguments)]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("A step failed.")
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main(source, scratch):
    host = max(source.hosts(), key=lambda name: len(source.jobs(name)))
    store = Store(scratch / "results")
    write_host(store, read_host(source, host))
    run = Run("scale", settings_from({"results": str(store.root)}), (), os.getpid())
    write_json(scratch / "run.json", run)
    shards, written, costs = relabelled(source.root / host / "shards"), 0, []

    print("shards  aggregate s  publish s  CPU s  ms a shard  peak GB  page MB")
    for size in SIZES:
        for path, table in islice(shards, size - written):
            target = store.root / host / "shards" / path
            target.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(table, target, compression="zstd", write_statistics=False)
        written = size
        first_s, first_cpu_s, first_gb = cost(
            "-m", "tunebench.pipeline", scratch, "aggregate", host
        )
        second_s, second_cpu_s, second_gb = cost("-c", PUBLISH, store.root)
        seconds, gb = first_s + second_s, max(first_gb, second_gb)
        page_mb = (store.root / host / "report.html").stat().st_size / 1e6
        print(
            f"{size:6} {first_s:12.1f} {second_s:10.1f} {first_cpu_s + second_cpu_s:6.1f} "
            f"{1e3 * seconds / size:11.2f} {gb:8.2f} {page_mb:8.1f}",
            flush=True,
        )
        costs.append(seconds / size)
    return seconds < MOST_S and gb < MOST_GB and costs[-1] < MOST_GROWTH * costs[0]


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    results = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "results"
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(Store(results), Path(folder)))
