"""Only what tunebench wrote is replaced, and what it wrote is made again when damaged."""

import json
import random
import shutil
from dataclasses import replace

import msgspec
import pytest
from support import ROOT
from support.doubles.records import JOB, shard, timed
from support.reported import published, write_everything
from support.tiny import plan_run, tiny_config

from tunebench.cli.merge import merge_and_publish
from tunebench.cli.report import write_reports
from tunebench.config.settings import Budget
from tunebench.devices.identity import GpuInfo, Host, identify
from tunebench.errors import ConfigError, ShardError
from tunebench.report.ownership import check_pages, check_plan_file
from tunebench.store.checksums import is_published
from tunebench.store.folder import Store
from tunebench.store.records import read_host, write_budget

COMMITTED = Store(ROOT / "results")
PAGES = ["index.html", "RESULTS.md", "{host}/report.html", "{host}/report.md"]
DAMAGE = {
    "empty": lambda content: b"",
    "cut early": lambda content: content[:20],
    "cut in half": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "garbage": lambda content: random.Random(0).randbytes(len(content)),
}
USERS_TEXTS = [
    b"# Results\n\nMy own notes.\n",
    b"<!doctype html>\n<title>Why we use tunebench</title>",
    "Résumé".encode("latin-1"),
    "Résumé".encode("utf-16"),
    "Заметки".encode("utf-16-le"),
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def store(tmp_path):
    store = write_everything(tmp_path / "results")
    write_budget(store, JOB.host, JOB.model, Budget(max_error=1e-4))
    published(store)
    return store


@pytest.mark.parametrize("page", PAGES)
def test_a_page_of_the_users_stops_tune_report_and_merge_before_they_write(store, tmp_path, page):
    config = tiny_config(tmp_path, results=str(tmp_path / "other"))
    here = tmp_path / "other" / page.format(host=identify(None).name)
    there = store.root / page.format(host=JOB.host)
    merged = tmp_path / "merged" / page.format(host=JOB.host)
    for text in USERS_TEXTS:
        for path, command in {
            here: lambda: plan_run(config, None),
            merged: lambda: merge_and_publish([store.root], tmp_path / "merged"),
            there: lambda: write_reports(store.root, False, []),
        }.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text)
            before = contents(tmp_path)
            with pytest.raises(ConfigError, match=f"{path} exists and is not a report"):
                command()
            assert contents(tmp_path) == before


@pytest.mark.parametrize("page", PAGES)
def test_a_page_that_the_user_added_to_is_kept(store, page):
    path = store.root / page.format(host=JOB.host)
    ours = path.read_bytes()
    for edited in (ours + b"My notes.\n", ours.replace(b"tiny", b"tiny (ours)")):
        path.write_bytes(edited)
        with pytest.raises(ConfigError, match="not a report as tunebench wrote it"):
            write_reports(store.root, False, [])
        assert path.read_bytes() == edited
    path.write_bytes(ours.replace(b"\n", b"\r\n"))
    write_reports(store.root, False, [])
    assert path.read_bytes() == ours


def test_the_committed_pages_and_plans_are_ours_with_any_line_ends(tmp_path):
    hosts = [read_host(COMMITTED, name) for name in COMMITTED.hosts()]
    check_pages(COMMITTED, hosts)
    for name in ("RESULTS.md", "index.html"):
        content = (COMMITTED.root / name).read_bytes().replace(b"\n", b"\r\n")
        (tmp_path / name).write_bytes(content)
    check_pages(Store(tmp_path), [])

    plan = next(COMMITTED.root.glob("*/tuned/*.json")).read_text()
    for text in (plan, plan[:500], "", json.dumps(json.loads(plan), sort_keys=True)):
        (tmp_path / "plan.json").write_text(text)
        check_plan_file(tmp_path / "plan.json")
    (tmp_path / "plan.json").write_text('{"format_version": 1, "model": "mine", "host": "a"}')
    with pytest.raises(ConfigError, match="not a tunebench plan"):
        check_plan_file(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("output", "file"),
    [
        ("tiny.safetensors", "tiny.safetensors"),
        ("notes.json", "notes.json"),
        ("plans", "plans/tiny.json"),
        ("notes.json/", "notes.json"),
        ("notes.json/plan.json", "notes.json"),
    ],
)
def test_an_output_that_is_no_plan_is_refused_before_any_work(tmp_path, output, file):
    (tmp_path / "plans").mkdir()
    for name in ("notes.json", "plans/tiny.json"):
        (tmp_path / name).write_text('{"model": "mine"}')
    with pytest.raises(ConfigError, match=f"{tmp_path / file} (exists and is not|is a file)"):
        plan_run(tiny_config(tmp_path, output=f"{tmp_path}/{output}"), None)


@pytest.mark.parametrize("name", ["rows.csv", "rows.json"])
def test_an_export_replaces_only_an_earlier_export(store, tmp_path, name):
    path = tmp_path / name
    for _ in range(2):
        write_reports(store.root, False, [path])
    path.write_text('{"labels": 1}')
    with pytest.raises(ConfigError, match="not an earlier export"):
        write_reports(store.root, False, [path])
    assert path.read_text() == '{"labels": 1}'


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_files_are_noticed_and_made_again(store, damage):
    intact = contents(store.root)
    derived = [*PAGES, "{host}/timings.parquet", "{host}/tuned/tiny.json"]
    for names in (derived, ["{host}/host.json", "{host}/budgets/tiny.json"]):
        paths = [store.root / name.format(host=JOB.host) for name in names]
        for path in paths:
            assert is_published(store, JOB.host)
            path.write_bytes(damage(intact[path]))
            assert not is_published(store, JOB.host)
            path.write_bytes(intact[path])
        for path in paths:
            path.write_bytes(damage(intact[path]))
        published(store)
        assert contents(store.root) == intact


def test_a_host_with_no_plan_is_described_by_its_shards(tmp_path):
    store, host = Store(tmp_path), Host(JOB.host, "Some CPU", GpuInfo("Some GPU", 90, 132, 80))
    store.add(shard([timed()]))
    with pytest.raises(ShardError, match=r"host\.json is missing or damaged.*Tune again"):
        read_host(store, JOB.host)
    store.add(shard([timed()], host_json=msgspec.json.encode(host).decode()))
    assert msgspec.json.decode((published(store) / "host.json").read_bytes(), type=Host) == host


def test_a_budget_that_is_lost_with_its_plan_is_never_dropped_in_silence(store):
    for name in ("budgets", "tuned"):
        (store.root / JOB.host / name / "tiny.json").write_text("")
    with pytest.raises(ShardError, match=r"budgets/tiny\.json is damaged.*delete that file"):
        published(store)


def test_a_new_shard_is_noticed_whatever_the_files_times(store):
    path = store.add(shard([timed()], replace(JOB, batch=2)))
    shutil.copystat(store.root / JOB.host / "host.json", path)
    assert not is_published(store, JOB.host)


def test_other_files_are_left_alone_and_block_nothing(store, tmp_path):
    (store.root / JOB.host / "requested").mkdir()
    (store.root / "function").mkdir()
    (store.root / "function/host.json").write_text('{"version": "2.0"}')
    for path in list(store.root.rglob("*")):
        for name in (f"._{path.name}", "._x.json", ".DS_Store"):
            path.with_name(name).write_bytes(b"\0\5\x16\7Mac OS X")
    (store.root / JOB.host / "requested/._tiny.json").write_bytes(b"\0\5\x16\7")
    before = contents(store.root)
    assert is_published(store, JOB.host)
    write_reports(store.root, False, [])
    assert contents(store.root) == before
