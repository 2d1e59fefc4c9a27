import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from doubles.records import JOB, shard, timed, whole
from tiny import cli

from tunebench.errors import FormatVersionError, ShardError
from tunebench.host.identity import identify
from tunebench.ledger.merging import checked_shards, merge
from tunebench.ledger.records import write_host
from tunebench.ledger.store import Store

COMMITTED = Store(Path(__file__).parents[1] / "results")


def machine(folder, label=None):
    """A store with one measurement and its confirmation."""
    store, host = Store(folder), identify(None, label)
    write_host(store, host)
    job, fields = replace(JOB, host=host.name), {"model": "0123", "device": host.cpu}
    store.add(shard([timed()], job, fields))
    rows = [whole("default", 2.0, "plain", p95_ms=2.0), whole("tuned", 1.0, "plain", p95_ms=1.0)]
    store.add(shard(rows, replace(job, backend="plan"), fields))
    return store, host.name


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*.*")}


def test_like_machines_join_and_labelled_ones_stay_apart_and_a_second_merge_changes_nothing(
    tmp_path,
):
    (_, plain), _, (_, labelled) = (
        machine(tmp_path / n, x) for n, x in zip("abc", (None, None, "x"), strict=True)
    )
    command = "merge", "a", "b", f"c/{labelled}", "a", "--results", "all"
    done = cli(*command, cwd=tmp_path)
    assert done.stdout.startswith(f"{plain}: 4 new shards\n{labelled}: 2 new shards\n"), done.stderr
    assert all(Store(tmp_path / "all").is_published(host, ["tiny"]) for host in (plain, labelled))

    assert "| tiny |  | 1 | fp32 | 1.000 | 1.000 |" in (tmp_path / "all/RESULTS.md").read_text()

    before = contents(tmp_path / "all")
    assert (
        cli(*command, cwd=tmp_path).stdout == f"{plain}: 0 new shards\n{labelled}: 0 new shards\n"
    )
    assert contents(tmp_path / "all") == before


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("backend_active", "cuda", "labelled cpu on cpu, but ran as cuda"),
        ("host", "elsewhere", "lies under .* but holds elsewhere/"),
        ("fingerprint", json.dumps({"device": "NVIDIA H200"}), "ran as cpu on NVIDIA H200"),
        ("run_id", "20200101", "holds run 20200101"),
        ("format_version", 99, "format version 99"),
    ],
)
def test_one_false_shard_is_refused_by_name_and_nothing_is_added(tmp_path, column, value, message):
    sound, false = machine(tmp_path / "sound", "x"), machine(tmp_path / "false")
    (path,) = tmp_path.glob("false/*/shards/tiny/cpu/*/*")
    table = pq.read_table(path)
    pq.write_table(
        table.set_column(table.column_names.index(column), column, pa.array([value])), path
    )

    with pytest.raises((ShardError, FormatVersionError), match=f"{path.name}.*{message}"):
        merge([sound, false], Store(tmp_path / "all"))
    assert not (tmp_path / "all").exists()


def test_a_shard_is_never_replaced_and_a_renamed_host_is_refused(tmp_path):
    ours, name = machine(tmp_path / "ours")
    theirs = Store(shutil.copytree(ours.root, tmp_path / "theirs"))
    (path,) = theirs.root.glob("*/shards/tiny/cpu/*/*")
    pq.write_table(pq.read_table(path), path, compression="none")
    with pytest.raises(ShardError, match="has its name and other contents"):
        merge([(theirs, name)], ours)

    (theirs.root / name).rename(theirs.root / "node17")
    with pytest.raises(ShardError, match=f"node17 is refused: its host.json describes {name}"):
        merge([(theirs, "node17")], ours)


def test_the_committed_results_pass_the_same_checks_and_are_of_two_hosts():
    counts = [len(list(checked_shards(COMMITTED, host))) for host in COMMITTED.hosts()]
    assert len(counts) >= 2
    assert min(counts) > 0
