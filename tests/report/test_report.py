import csv
import json
import re
import shutil
import sys
import zipfile
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import polars as pl
import pytest
from markdown_it import MarkdownIt
from support import ROOT
from support.boundaries import UNSCALED_MATHS
from support.doubles.records import JOB, shard, timed
from support.reported import (
    confirmation,
    published,
    write_everything,
    write_gpu,
    write_text_everywhere,
    write_under_a_floor,
)
from support.tiny import run, write_config

from tunebench.cli.report import write_reports
from tunebench.config.settings import Budget
from tunebench.devices.identity import Host
from tunebench.errors import ConfigError, FormatVersionError, ShardError
from tunebench.report.answers import answer_table, answers
from tunebench.report.candidates import candidates
from tunebench.report.drawing import Axis
from tunebench.report.load_line import UserPaths
from tunebench.report.outline import Outline
from tunebench.report.plots import COLOURS, STYLES, plots_of
from tunebench.report.results import HostResults
from tunebench.report.terminal import print_details, print_ending
from tunebench.store.current import CurrentView
from tunebench.store.folder import Store
from tunebench.store.records import write_budget, write_host
from tunebench.store.rows import Row


@pytest.fixture
def store(tmp_path):
    return write_everything(tmp_path / "results")


def outline_of(store):
    return Outline(HostResults.read(store, JOB.host))


def rows_of(outline, title, *columns):
    (section,) = (s for each in outline.chapters.values() for s in each if s.title == title)
    return section.table.keeping(*columns).rows


def facts_of(store):
    (answer,) = outline_of(store).answers
    return answer, {fact.label: fact.value for fact in answer.facts}


def test_the_answer_gives_the_gains_and_the_cost_of_a_call(store):
    answer, facts = facts_of(store)
    assert answer.verdict == "Deploy the tuned plan at batch 8 in tf32"
    assert facts == {
        "calls from NumPy": "1,600",
        "device time": "4,000",
        "over torch": "1.50x",
        "over the default": "2.00x",
        "error": "1.0e-03",
        "energy per item": "250",
    }
    details = [fact.detail for fact in answer.facts[:3]]
    assert details == ["5.00 ms a batch", "2.00 ms a batch", "in device time"]
    assert "The runner-up is the mixed tf32 and fp32 plan at batch 8" in answer.remarks[1]


def test_the_stored_budget_decides_unless_another_is_given(store):
    write_budget(store, JOB.host, JOB.model, Budget(max_error=1e-4))
    answer, facts = facts_of(store)
    assert "mixed" in answer.verdict
    assert "within error 0.0001. The limit on error binds" in answer.remarks[0]
    assert (facts["over the fp32 plan"], facts["over a peer"]) == ("1.60x", "")

    results = HostResults.read(store, JOB.host)
    table = answer_table(answers(results, UserPaths(), ["tiny"], Budget("latency")))
    assert table.keeping("deploy").rows == [("the tuned plan at batch 1 in fp32",)]


def test_where_nothing_fits_the_report_says_what_comes_closest(store):
    write_budget(store, JOB.host, JOB.model, Budget(max_latency_ms=0.01))
    for name in ("report.md", "report.html"):
        assert "Nothing fits. The closest is" in (published(store) / name).read_text()


def test_a_stale_recommendation_is_flagged_where_it_is_given(store):
    skip = Row("model", "plan", status="skipped", reason="the GPU was busy")
    store.add(shard([skip], replace(JOB, backend="plan", batch=8, math="tf32"), outcome="skipped"))
    assert facts_of(store)[0].warnings == ["This measurement is stale: skipped: the GPU was busy"]


def test_a_gpus_gain_is_in_whole_calls_where_both_sides_have_them(tmp_path):
    answer, facts = facts_of(write_gpu(tmp_path, call_ms=1.25, peer_call_ms=1.5))
    assert list(facts.items())[:4] == [
        ("calls from NumPy", "1,600"),
        ("calls on GPU arrays", "6,400"),
        ("device time", "8,000"),
        ("over torch", "1.20x"),
    ]
    assert answer.gain.basis == "calls on GPU arrays"


def test_results_without_call_times_say_so_and_name_the_gains_basis(tmp_path):
    answer, facts = facts_of(write_gpu(tmp_path))
    assert (facts["calls on GPU arrays"], facts["over torch"]) == ("", "3.00x")
    assert answer_table([answer]).keeping("GPU arrays ms", "gain").rows == [("3.00x*",)]


def with_a_plan(store, batch, ms, from_numpy_ms):
    made = confirmation(replace(JOB, batch=batch, math="fp16"), ms)
    store.add(replace(made, rows=[replace(row, end_to_end_ms=from_numpy_ms) for row in made.rows]))
    return facts_of(store)[0]


def test_a_tie_is_explained_and_the_hosts_noise_is_no_gain(store):
    answer = with_a_plan(store, batch=8, ms=1.98, from_numpy_ms=2.5)
    assert answer.verdict.endswith("in tf32")
    assert "ties with the tuned plan at batch 8 in fp16, which is 1.0% better" in answer.remarks[0]
    assert answer.warnings == []


def test_a_batch_size_that_is_faster_from_numpy_is_named(store):
    assert with_a_plan(store, batch=4, ms=1.2, from_numpy_ms=1.25).warnings == [
        "In calls from NumPy, the tuned plan at batch 4 in fp16 is 2.00 times as fast."
    ]


def test_the_terminal_ends_with_one_short_table_and_keeps_the_layers_for_all(store, capsys):
    write_reports(store.root, False, [])
    lines = capsys.readouterr().out.splitlines()
    (row,) = (" ".join(line.split()) for line in lines if line.startswith("tiny "))
    assert row == "tiny the tuned plan at batch 8 in tf32 5.00 1.0e-03 1.50x* torch"
    assert "The aim is throughput in device time. No limit was set." in lines
    assert "Rejected candidates: 1 row." in lines
    assert any(x.startswith("Stale or missing: 1 job") and "was killed" in x for x in lines)
    assert lines[-4].startswith("model = tunebench.load(")
    assert len(lines) <= 20

    write_reports(store.root, True, [])
    printed = capsys.readouterr().out
    assert all(x in printed for x in ("shaky", "sloppy", "Against the peers", lines[-4]))


@pytest.mark.parametrize("width", [20, 50, 60, 70, 80, 119, 120, 400])
def test_no_width_splits_a_figure_or_the_load_line(tmp_path, capsys, monkeypatch, width):
    results = HostResults.read(write_gpu(tmp_path, call_ms=1.25, peer_call_ms=1.5), JOB.host)
    monkeypatch.setattr("tunebench.report.terminal.PIPED_WIDTH", width)
    print_ending(results, UserPaths())
    printed, (answer,) = capsys.readouterr().out, answers(results, UserPaths())
    assert {"tiny", "tuned", "fp16", "5.00", "1.25", "1.0e-03", "1.20x"} <= set(printed.split())
    assert answer.line.code in printed.splitlines()


def test_the_terminal_has_caveats_only_of_the_models_that_were_tuned(store, capsys):
    results = HostResults.read(store, JOB.host)
    for models, shown in (([JOB.model], True), (["another"], False)):
        for show in (print_details, partial(print_ending, paths=None)):
            show(results, models=models)
            printed = capsys.readouterr().out
            assert ("Rejected candidates" in printed) == ("Stale or missing" in printed) == shown


def test_every_committed_pick_that_is_not_the_fastest_says_why():
    results, explained = HostResults.read(Store(ROOT / "results"), "h200-140gib_intel-xeon"), 0
    for model in results.view.structures:
        table = candidates(results, model).table
        rows = [dict(zip(table.columns, row, strict=True)) for row in table.rows]
        for _, group in groupby(rows, itemgetter("boundary", "batch", "math")):
            rivals = list(group)
            fastest = min(float(row["median ms"]) for row in rivals)
            for row in rivals:
                is_behind = bool(row["pick"]) and float(row["median ms"]) > fastest
                assert (
                    bool(re.match(r"[\d.]+% slower than \S+: \w", row.get("why", ""))) == is_behind
                )
                explained += is_behind
    assert explained


def test_rejections_are_in_plain_words(store):
    rows = [
        Row("fc", "cpu", "a", "unsupported", "cuDNN declines: Deselecting execution plan"),
        Row("fc", "cpu", "b", "compile_error", "line 3"),
    ]
    store.add(shard([timed(), *rows], replace(JOB, batch=2)))
    text = (published(store) / "report.md").read_text()
    assert "Deselecting" not in text
    assert "rounds more than the math allows" in text
    assert "did not compile: line 3" in text


def test_every_caveat_has_its_reason(store):
    outline = outline_of(store)
    assert rows_of(outline, "Stale or missing", "why") == [("failed: the worker was killed",)]
    assert rows_of(outline, "Rejected candidates", "note") == [("wrong: its error is 0.3",)]
    assert rows_of(outline, "Unsupported candidates", "why") == [("it needs a workspace of 9 GiB",)]
    assert set(rows_of(outline, "Ties", "boundaries", "why")) == {("fc", "ties with plain")}
    assert rows_of(outline, "Unstable or throttled, and not selected", "unstable", "a warning") == [
        ("1", "timings vary by 14%")
    ]


def test_the_mix_names_the_boundaries_that_stay_precise(store):
    rows = rows_of(outline_of(store), "Mixed precision", "plan", "boundaries", "kept in fp32")
    assert rows[-1] == ("mixed", "1 in fp32, 1 in tf32", "pool")


def test_a_mix_with_fp16_is_recommended_under_a_floor_with_what_it_rests_on(tmp_path):
    store = write_under_a_floor(tmp_path)
    outline = outline_of(store)
    (answer,), (plan,) = outline.answers, outline.results.plans
    assert answer.verdict == "Deploy the mixed fp16 and fp32 plan at batch 1"
    assert "cosine is 0.995 (on 4 samples that its search did not see)" in answer.remarks[0]
    assert (plan.format_version, plan.recommended.sizes) == (2, {1: "mixed"})
    assert plan.mixed[0].why == "1 of 2 boundaries can take fp16 within a cosine of 0.99"
    assert "math" not in answer.line.code
    assert rows_of(outline, "Speed against quality", "math", "least cosine", "samples") == [
        ("fp32", "1", "8"),
        ("mixed", "0.995", "4"),
        ("fp16", "0.9", "8"),
    ]


def test_a_recommended_mix_is_the_case_that_is_plotted_first(store):
    write_budget(store, JOB.host, JOB.model, Budget(max_error=1e-4))
    outline = outline_of(store)
    plots = plots_of(outline.results, outline.answers[0])
    assert plots.first_case == "batch 8, mixed"
    assert list(plots.cases[plots.first_case][0].legend) == ["fp32", "tf32"]


def test_every_precision_has_a_colour_of_its_own():
    style = (ROOT / "src/tunebench/report/templates/page.css").read_text()
    assert len({STYLES[math] for math in (*UNSCALED_MATHS, "mixed")}) == min(
        len(UNSCALED_MATHS) + 1, COLOURS
    )
    assert all(f".colour{index}" in style for index in range(COLOURS))


def test_history_says_what_changed_and_leaves_out_other_shapes(store):
    other = confirmation(replace(JOB, batch=8, math="tf32"), 9.0, run_id="20190101-000000-000000")
    store.add(replace(other, header=replace(other.header, fingerprint='{"model": "4567"}')))
    assert rows_of(
        outline_of(store), "History", "ms", "gain on the run before", "what changed"
    ) == [
        ("2.500", "", ""),
        ("2.000", "1.25x", "driver changed from 1 to 2"),
    ]


def test_a_roof_bends_where_the_two_ceilings_meet(store):
    outline = outline_of(store)
    chart = plots_of(outline.results, outline.answers[0]).overall[1]
    (roof,) = (shape for shape in chart.shapes if shape.style == f"line roof {STYLES['fp32']}")
    chart.dot((4e12 / (100 * 2**30), 4.0), "")
    assert roof.path.split("L")[1] == f"{chart.dots[-1].x} {chart.dots[-1].y}"


@pytest.mark.parametrize("values", [[3.0], [0.07, 0.071], [1e-5, 4e4], [2.1, 4.9]])
def test_an_axis_holds_its_values_and_has_a_tick(values):
    for axis in (Axis.log("", values), Axis.linear("", values)):
        assert axis.ticks
        assert all(0 <= axis.share(value) <= 1 for value in (*values, *axis.ticks))


def test_what_was_not_measured_is_said_and_not_drawn(tmp_path):
    store, made = Store(tmp_path), confirmation(JOB, 1.0)
    write_host(store, Host(JOB.host, "Some CPU"))
    blank = dict.fromkeys(f"{x}_ms" for x in ("end_to_end", "plan", "pack", "upload", "gpu"))
    store.add(replace(made, rows=[replace(r, **blank, readback_ms=None) for r in made.rows]))
    folder = published(store)
    for name in ("report.md", "report.html"):
        text = (folder / name).read_text()
        for gap in ("no phases to show", "has no roofs", "no earlier run", "No peer was measured"):
            assert gap in text
    assert "line roof" not in text
    assert "by phase" not in text


def test_a_host_with_no_shard_still_has_its_pages(tmp_path):
    write_host(Store(tmp_path), Host(JOB.host, "Some CPU"))
    assert "No plan is confirmed yet." in (published(Store(tmp_path)) / "report.html").read_text()


def test_files_go_to_the_hosts_folder_whatever_its_record_says(store):
    record = store.root / JOB.host / "host.json"
    record.write_text(record.read_text().replace(JOB.host, "../elsewhere"))
    assert (published(store) / "report.html").exists()
    assert not (store.root.parent / "elsewhere").exists()


@pytest.mark.parametrize(
    "text", ["<b>[a](b)|`c` *d* _e_ ~~f~~ &amp; $g$ \\", "# a\n\n- b", "1. a", "- a", "> a"]
)
def test_text_stays_text_in_markdown(tmp_path, text):
    def parsed(name):
        store = write_text_everywhere(tmp_path / str(len(name)), name)
        tokens = (
            MarkdownIt()
            .enable(["table", "strikethrough"])
            .parse((published(store) / "report.md").read_text())
        )
        return [child for token in tokens for child in token.children or [token]]

    odd, plain = parsed(text), parsed("x")
    assert [token.type for token in odd] == [token.type for token in plain]
    assert " ".join(text.split()) in [token.content for token in odd]


def test_text_sends_no_escape_codes_to_the_terminal(tmp_path, capsys):
    write_reports(write_text_everywhere(tmp_path, "\x1b[2J[bold]").root, True, [])
    printed = capsys.readouterr().out
    assert "[2J[bold]" in printed
    assert "\x1b" not in printed


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", ' =a,"b"\nc'])
def test_exports_keep_every_digit_and_hold_no_formula(tmp_path, text):
    store = write_text_everywhere(tmp_path / "results", text)
    store.add(shard([timed(ms=1 / 3)], replace(JOB, model="third")))
    write_reports(store.root, False, [tmp_path / "rows.csv", tmp_path / "rows.json"])

    with (tmp_path / "rows.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    records = json.loads((tmp_path / "rows.json").read_text())
    assert {row["model"] for row in rows} == {f"'{text}", "third"}
    assert not any(cell == text for row in rows for cell in row.values())
    assert {record["model"] for record in records} == {text, "third"}
    assert float(rows[-1]["median_ms"]) == records[-1]["median_ms"] == 1 / 3


def test_an_export_of_an_unknown_kind_is_refused_before_any_work(store):
    with pytest.raises(ConfigError, match=r"End its name in \.csv or \.json"):
        write_reports(store.root, False, [Path("rows.xlsx")])
    assert not (store.root / "index.html").exists()


def test_the_committed_results_give_a_small_page_and_the_same_each_time(tmp_path):
    shutil.copytree(ROOT / "results", tmp_path / "results")
    store, seen = Store(tmp_path / "results"), []
    for _ in range(2):
        folder = published(store)
        seen.append([path.read_bytes() for path in sorted(folder.glob("report.*"))])
    assert seen[0] == seen[1]
    assert (folder / "report.html").stat().st_size < 900_000


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"backend_active": "library"}, ShardError, "but ran as library"),
        ({"format_version": 4}, FormatVersionError, "format version 4"),
        ({"status": "splendid"}, ShardError, "not a readable shard"),
        (None, ShardError, "not a readable shard"),
    ],
)
def test_one_bad_row_among_many_shards_is_refused_by_name(store, change, error, message):
    path = store.add(shard([timed(), timed(candidate="last")], replace(JOB, batch=2)))
    if change:
        last = pl.col("candidate") == "last"
        columns = (pl.when(last).then(pl.lit(v)).otherwise(k).alias(k) for k, v in change.items())
        pl.read_parquet(path).with_columns(columns).write_parquet(path)
    else:
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(error, match=f"b2-fp32/{path.name}.*{message}"):
        CurrentView(store, JOB.host).rows()


def test_a_shard_in_another_jobs_folder_is_refused(store):
    path = store.add(shard([timed()], replace(JOB, batch=2)))
    path.parent.rename(path.parent.with_name("b3-fp32"))
    with pytest.raises(ShardError, match="lies under some-cpu/tiny/cpu/b3-fp32"):
        CurrentView(store, JOB.host).rows()


def test_a_shard_with_fewer_or_narrower_columns_is_read(tmp_path):
    path = Store(tmp_path).add(shard([timed(ms=2.0)]))
    pl.read_parquet(path).drop("gpu_ms").cast({"batch": pl.Int8}).write_parquet(path)
    rows = CurrentView(Store(tmp_path), JOB.host).rows()
    assert rows.select("batch", "median_ms", "gpu_ms").rows() == [(1, 2.0, None)]


def test_of_several_setbacks_only_the_latest_is_current(tmp_path):
    store = Store(tmp_path)
    store.add(shard([timed()]))
    for reason in ("first", "second"):
        store.add(shard([Row("model", "cpu", status="failed", reason=reason)], outcome="failed"))
    (rows,) = CurrentView(store, JOB.host).current_rows_by_model()
    assert rows.select("reason", "stale").rows() == [(None, True), ("second", False)]


def test_snakemakes_report_holds_the_hosts_page(store, tmp_path):
    page = (published(store) / "report.html").read_bytes()
    done = run(
        *(sys.executable, "-m", "snakemake", "--report", tmp_path / "all.zip"),
        *("--directory", tmp_path, "--configfile", write_config(tmp_path)),
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        assert page in map(archive.read, archive.namelist())
