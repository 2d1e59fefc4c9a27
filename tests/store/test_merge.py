import json
import shutil
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT
from support.doubles.records import JOB, shard, timed, whole
from support.tiny import cli

from tunebench.devices.identity import identify
from tunebench.errors import FormatVersionError, ShardError
from tunebench.store.checksums import is_published
from tunebench.store.folder import Store, new_run_id
from tunebench.store.merging import checked_shards, merge
from tunebench.store.records import Ceilings, read_ceilings, write_ceilings, write_host

COMMITTED = Store(ROOT / "results")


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
    assert all(is_published(Store(tmp_path / "all"), host) for host in (plain, labelled))
    assert len(list(tmp_path.glob("all/*/tuned/tiny.json"))) == 2

    side_by_side = "| tiny | 1 | fp32 | 1.000 | 1.00x | 1.000 | 1.00x |"
    assert side_by_side in (tmp_path / "all/RESULTS.md").read_text()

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


def test_after_a_merge_from_a_clock_that_is_ahead_the_next_run_still_counts(tmp_path):
    (ours, name), (theirs, _) = machine(tmp_path / "ours"), machine(tmp_path / "theirs")
    job, fields = replace(JOB, host=name), {"model": "0123"}
    theirs.add(shard([timed(ms=5.0)], job, fields, run_id="20991231-235959-999999"))
    write_ceilings(theirs, name, Ceilings(5.0, {}, "2099-12-31", {}))
    (theirs.root / name / "requested").mkdir()
    (theirs.root / name / "requested/tiny.json").write_text("[{")
    merge([(theirs, name)], ours)

    run_id = ours.run_id_after_all(new_run_id(), [name])
    ours.add(shard([timed(ms=7.0)], job, fields, run_id=run_id))
    write_ceilings(ours, name, Ceilings(7.0, {}, "2026-01-02", {}))
    merge([(theirs, name)], ours)
    assert (ours.history(job).good.rows[0].median_ms, read_ceilings(ours, name).gib_per_s) == (7, 7)


def test_the_committed_results_pass_the_same_checks_and_are_of_two_hosts():
    counts = [len(list(checked_shards(COMMITTED, host))) for host in COMMITTED.hosts()]
    assert len(counts) >= 2
    assert min(counts) > 0


def test_another_model_s_plan_is_replaced_only_by_results_that_knew_of_it(tmp_path):
    def tuned(folder, run_id, weights):
        store, host = machine(tmp_path / folder)
        job = replace(JOB, host=host, backend="plan")
        fields = {"model": "0123", "weights": weights}
        store.add(
            shard([whole("tuned", 1.0, "plain")], job, fields, run_id=run_id, **named(weights))
        )
        return store, host

    def named(place):
        return {"source": "best.onnx", "path_hashes": [place]}

    first, second, target = tuned("a", "x1", "a"), tuned("b", "x2", "b"), Store(tmp_path / "all")
    with pytest.raises(ShardError, match="is another model"):
        merge([first, second], target)
    merge([first], target)
    before = contents(target.root)
    with pytest.raises(ShardError, match="is another model"):
        merge([second], target)
    assert contents(target.root) == before
    assert merge([tuned("a", "x3", "b")], target)[first[1]] > 0
