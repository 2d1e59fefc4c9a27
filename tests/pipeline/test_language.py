"""A decoder's workloads through the workflow, and the table that they end in."""

import shutil
import warnings

import huggingface_hub
import numpy as np
import polars as pl
import pytest
from support.doubles.machine import FakeCard, FakeMachine
from support.doubles.records import JOB, shard, timed, whole
from support.gguf_twin import write_gguf
from support.tiny import cli, plan_run, timings, tiny_config, tune
from support.tiny_decoder import decoder_tensors, token_ids, write_decoder

import tunebench
from tunebench.config.flags import config_from_flags
from tunebench.devices.identity import Host
from tunebench.errors import ConfigError
from tunebench.frontends.network import Workload
from tunebench.measure.race import StoppingRule, race
from tunebench.pipeline.scheduling.gaps import foreseen_gaps
from tunebench.pipeline.scheduling.model_jobs import model_jobs
from tunebench.plan.file import Plan
from tunebench.report.answers import answer_table, answers
from tunebench.report.language import differences, rates
from tunebench.report.publish import publish
from tunebench.store.folder import Store
from tunebench.store.records import write_host
from tunebench.store.rows import Job


def names(config):
    return sorted({job.model for job in plan_run(config, None).due})


def test_the_flags_mean_what_they_do_to_llama_bench(tmp_path):
    config = tiny_config(tmp_path)
    config["models"].append({"id": "llm", "source": str(write_decoder(tmp_path / "llm"))})
    assert names(config) == ["llm@pp512", "llm@tg128", "tiny"]

    flags = {"prompt_tokens": ("4,128", "8"), "generated_tokens": ("0",)}
    asked = config_from_flags(None, [], flags) | config
    assert names(asked) == ["llm@pp128", "llm@pp4", "llm@pp8", "tiny"]
    deep = config_from_flags(None, [], {"prompt_tokens": ("4",), "depth": ("0,64",)}) | config
    assert names(deep) == ["llm@pp4", "llm@pp4-d64", "llm@tg128", "llm@tg128-d64", "tiny"]
    with pytest.raises(ConfigError, match="positions for 600 tokens, and 601 were asked"):
        names(deep | {"depth": 473})
    with pytest.raises(ConfigError, match="llm has no workload"):
        names(asked | {"prompt_tokens": 0})
    config["models"][1]["prompt_tokens"] = 2
    assert names(asked) == ["llm@pp2", "tiny"]
    config["models"][0]["generated_tokens"] = 2
    with pytest.raises(ConfigError, match="resnet model, which has no tokens"):
        names(asked)


def test_flags_that_no_model_takes_are_pointed_out(tmp_path, capsys):
    config = tiny_config(tmp_path)
    for given, said in (({}, False), ({"prompt_tokens": 512, "repetitions": 3}, True)):
        assert names(config | given) == ["tiny"]
        assert ("Ignoring prompt_tokens (-p), repetitions (-r)" in capsys.readouterr().out) == said
    config["models"].append(str(write_decoder(tmp_path / "llm")))
    names(config | given)
    assert "Ignoring" not in capsys.readouterr().out


def test_a_model_that_does_not_fit_the_card_is_told_so_unread(tmp_path, monkeypatch, reads):
    FakeMachine([FakeCard(memory_gib=1)]).install(monkeypatch)
    source = str(write_decoder(tmp_path / "llm", max_position_embeddings=1 << 23))
    config = tiny_config(tmp_path, models=[source], backends=["cuda"], prompt_tokens=0, batches=1)
    with pytest.raises(ConfigError, match=r"does not fit the card. In fp16 .* 2\.0 GiB.* 1\.0 GiB"):
        plan_run(config | {"generated_tokens": 1 << 23, "math": "fp16"}, None)
    assert max(reads) < 4096

    config |= {"generated_tokens": 3 << 20}
    for asked, gaps in (({}, []), ({"math": "fp32,fp16"}, ["llm@tg3145728 in fp32"])):
        planned = plan_run(config | {"math": "auto"} | asked, None)
        assert {job.math for job in planned.due} == {"fp16"}
        found = model_jobs(planned.run.models[0], planned.run)
        assert [gap.what.partition(" on ")[0] for gap in foreseen_gaps(planned.run, found)] == gaps


def test_a_gpu_tunes_a_prompt_at_a_depth(tmp_path, monkeypatch):
    FakeMachine().install(monkeypatch)
    source = str(write_decoder(tmp_path / "llm"))
    config = tiny_config(tmp_path, models=[source], backends=["cuda"], prompt_tokens=4, depth=9)
    assert names(config) == ["llm@pp4-d9", "llm@tg128-d9"]


@pytest.mark.parametrize("label", ["tg0", "pp0", "tg4-d0", "tg4-d", "height=tall"])
def test_a_damaged_label_names_no_workload(label):
    assert Workload.from_label(label) == Workload()


def test_inspect_shows_a_step_of_generation(tmp_path):
    lines = cli("inspect", write_decoder(tmp_path), "-n", 8).stdout.splitlines()
    assert lines[1].endswith("(llama), tg8, batch 1, fp32")
    assert lines[5].split()[:4] == [
        "model.layers.0.self_attn.qkv_proj",
        "Linear",
        "1x1x64",
        "1x1x128",
    ]


def test_a_decoder_that_is_not_downloaded_yet_is_known_by_its_config(tmp_path, monkeypatch):
    config = write_decoder(tmp_path / "llm", model_type="qwen2") / "config.json"
    listing = "0123", ["config.json", "model.safetensors"]
    monkeypatch.setattr("tunebench.frontends.sources.hub._ask", lambda *_: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: config)
    asked = tiny_config(tmp_path, models=["hf://someone/llm"])
    assert names(asked) == ["llm@pp512", "llm@tg128"]


@pytest.mark.parametrize("count", [1, 4, 7])
def test_repetitions_are_exact_however_many_samples_a_draw_gives(count):
    lanes = race([lambda: [1.0] * 3, lambda: [9.0]], StoppingRule.exactly(count))
    assert [len(lane.samples) for lane in lanes] == [count] * 2


def test_the_table_gives_a_gap_only_between_like_rows(tmp_path):
    store = Store(tmp_path)
    write_host(store, Host(JOB.host, "Some CPU"))

    def add(backend, precision, ms, workload="tg100", batch=1, samples=2, **unlike):
        job = Job.of(JOB.host, f"llm@{workload}", backend, batch, precision)
        spread = {"ci_low_ms": 0.8 * ms, "ci_high_ms": 1.25 * ms, "samples_ms": [ms] * samples}
        if backend == "plan":
            rows = [timed(), *(whole(x, ms, "plain", **spread) for x in ("default", "tuned"))]
        else:
            active = {"device_active": "cpu", **spread}
            variants = {"slow": 9 * ms, "quick": ms}
            rows = [timed("model", backend, *each, **active) for each in variants.items()]
        fingerprint = {"model": "0123", "threads": "2"} | unlike
        store.add(shard(rows, job, fingerprint, model="llm", workload=workload, math=precision))

    add("plan", "fp32", 100, weights="a")
    add("plan", "fp32", 200, batch=4, weights="a")
    add("plan", "fp32", 10, "pp20", weights="a")
    add("llama-cpp", "fp32", 50)
    add("llama-cpp", "fp16", 25)
    add("llama-cpp", "q4_k_m", 20)
    add("llama-cpp", "fp32", 10, "pp20", threads="8")
    add("torch", "fp32", 110, weights="a")
    add("torch", "fp32", 800, batch=4, weights="b")
    add("torch", "fp32", 30, "pp20", samples=1, weights="a")
    (results,) = publish(store, store.hosts())

    shown = "test", "batch", "math", "engine", "tokens/s", "gap", "gap range", "note"
    assert rates(results).table.keeping(*shown).rows == [
        ("pp20", "1", "fp32", "tunebench", "2000", "", "", ""),
        ("pp20", "1", "fp32", "llama-cpp", "2000", "", "", "the plan had other threads"),
        ("pp20", "1", "fp32", "torch", "666.7", "3.00x", "unknown", ""),
        ("tg100", "1", "fp32", "tunebench", "1000", "", "", ""),
        ("tg100", "1", "fp32", "llama-cpp", "2000", "0.500x", "0.320 to 0.781", ""),
        ("tg100", "1", "fp32", "torch", "909.1", "1.10x", "0.704 to 1.72", "within the noise"),
        ("tg100", "1", "fp16", "llama-cpp", "4000", "", "", "no plan in fp16"),
        ("tg100", "1", "q4_k_m", "llama-cpp", "5000", "", "", "no plan in q4_k_m"),
        ("tg100", "4", "fp32", "tunebench", "2000", "", "", ""),
        ("tg100", "4", "fp32", "torch", "500.0", "", "", "the plan had other weights"),
    ]
    host = tmp_path / JOB.host
    for page in (host / "report.md", host / "report.html", *tmp_path.glob("*.*")):
        assert "0.320 to 0.781" in page.read_text()
    rows = pl.read_parquet(host / "timings.parquet").filter(backend="llama-cpp", candidate="quick")
    assert rows.filter(workload="tg100").select("model", "math", "tokens_per_s", "gap").rows() == [
        ("llm", "fp16", 4000, None),
        ("llm", "fp32", 2000, 0.5),
        ("llm", "q4_k_m", 5000, None),
    ]
    table = answer_table(answers(results, None, ["llm@tg100"]))
    assert table.keeping("device tokens/s").rows == [("2000",)]
    assert "llama-cpp" not in {o.backend for each in results.options.values() for o in each}


def test_the_rows_of_a_gguf_source_meet_its_fastest_plan_and_those_of_its_twins_meet_none(tmp_path):
    store = Store(tmp_path)
    write_host(store, Host(JOB.host, "Some CPU"))
    for backend, math, ms, columns in [
        ("plan", "fp32", 80, {}),
        ("plan", "fp16", 50, {}),
        ("llama-cpp", "q4_k_m", 100, {"same_file": True}),
        ("llama-cpp", "fp16", 200, {"same_file": False}),
    ]:
        rows = [timed("model", backend, "quick", ms, device_active="cpu", **columns)]
        if backend == "plan":
            rows = [whole(name, ms, "plain", device_active="cpu") for name in ("default", "tuned")]
        job = Job.of(JOB.host, "llm@tg100", backend, 1, math)
        store.add(shard(rows, job, model="llm", math=math, workload="tg100"))
    (results,) = publish(store, store.hosts())
    assert rates(results).table.keeping("math", "gap", "what differs").rows[2:] == [
        ("fp16", "", ""),
        ("q4_k_m", "2.00x", "our plan is the one in fp16; its output is unchecked"),
    ]


def test_on_a_gpu_a_gap_is_between_wall_clocks_and_says_what_differs(tmp_path):
    store = Store(tmp_path)
    write_host(store, Host(JOB.host, "Some CPU"))

    def add(backend, math, ms, seeded=False, **columns):
        columns["device_active"] = "cuda"
        rows = [timed("model", backend, "quick", ms, **columns)]
        if backend == "plan":
            rows = [whole(name, ms, "plain", **columns) for name in ("default", "tuned")]
        job, header = Job(JOB.host, "llm@tg100", backend, 1, math), {"workload": "tg100"}
        store.add(shard(rows, job, model="llm", device="cuda", seeded=seeded, **header))

    add("plan", "tf32", 10)
    add("llama-cpp", "tf32", 100)
    add("plan", "fp16", 10, wall_ms=50, wall_low_ms=40, wall_high_ms=80)
    add("llama-cpp", "fp16", 100, same_file=True)
    add("torch", "fp16", 20)
    add("torch-compile", "fp16", 20, wall_ms=75)
    add("plan", "bf16", 10, seeded=True, wall_ms=200)
    add("llama-cpp", "bf16", 100, same_file=False)
    (results,) = publish(store, store.hosts())

    table = rates(results).table
    assert table.keeping("math", "engine", "tokens/s", "device tokens/s", "gap", "note").rows == [
        ("tf32", "tunebench", "", "10000", "", ""),
        ("tf32", "llama-cpp", "1000", "", "", "the plan was not timed by the wall clock"),
        ("fp16", "tunebench", "2000", "10000", "", ""),
        ("fp16", "llama-cpp", "1000", "", "2.00x", ""),
        ("fp16", "torch", "", "5000", "", "it was not timed by the wall clock"),
        ("fp16", "torch-compile", "1333", "5000", "1.50x", ""),
        ("bf16", "tunebench", "500.0", "10000", "", ""),
        ("bf16", "llama-cpp", "1000", "", "0.500x", ""),
    ]
    assert [said for (said,) in table.keeping("what differs").rows if said] == [
        "its output is unchecked",
        "a twin file; our weights are seeded; its cache is float16 and ours bfloat16; "
        "its output is unchecked",
    ]
    assert differences(table).startswith(
        " Beside llama-cpp in fp16: its output is unchecked. Beside"
    )
    rows = pl.read_parquet(tmp_path / JOB.host / "timings.parquet")
    ours = rows.filter(math="fp16", candidate="tuned")
    assert ours.select("tokens_per_s", "wall_tokens_per_s").rows() == [(10000, 2000)]


@pytest.mark.slow
def test_both_workloads_are_tuned_into_one_plan_file_that_loads(tmp_path):
    source = write_decoder(tmp_path / "llm")
    flags = "-p", "8", "-n", "4", "-r", "7", "--output", "plan.json"
    done = tune(tmp_path, *flags, models=[str(source)], candidates=1)
    assert "Tokens a second" in done.stdout

    (stored,) = tmp_path.glob("results/*/tuned/*")
    assert (stored.name, stored.read_bytes()) == ("llm.json", (tmp_path / "plan.json").read_bytes())
    plans = Plan.read(stored).workloads
    assert sorted((p.model.id, p.model.workload) for p in plans) == [("llm", "pp8"), ("llm", "tg4")]
    kept = timings(tmp_path).filter(boundary="model", selected=True).sort("workload")
    assert (kept["tokens_per_s"] * kept["median_ms"]).to_list() == pytest.approx([8e3, 4e3])
    shards = pl.read_parquet(list(tmp_path.glob("results/*/shards/*/plan/*/*")))
    counts = shards.filter(boundary="model").select("model", pl.col("samples_ms").list.len())
    assert set(counts.rows()) == {("llm", 7)}

    with warnings.catch_warnings(action="error"):
        tuned = tunebench.load(source, plan=stored, id="llm", strict=True)
    untuned, ids = tunebench.load(source, backend="cpu"), token_ids(1, 8)
    np.testing.assert_allclose(tuned(ids), untuned(ids), atol=1e-4)


@pytest.mark.slow
def test_workloads_at_a_depth_are_tuned_reported_and_loaded(tmp_path):
    source = write_decoder(tmp_path / "llm")
    done = tune(tmp_path, "-p", "8", "-n", "4", "-d", "40", models=[str(source)], candidates=1)
    assert "tg4-d40" in done.stdout

    kept = timings(tmp_path).filter(boundary="model", selected=True).sort("workload")
    assert kept.select("model", "workload").rows() == [("llm", "pp8-d40"), ("llm", "tg4-d40")]
    assert (kept["tokens_per_s"] * kept["median_ms"]).to_list() == pytest.approx([8e3, 4e3])
    with warnings.catch_warnings(action="error"):
        tuned = tunebench.load(source, tmp_path / "results", strict=True)
    untuned, ids = tunebench.load(source, backend="cpu"), token_ids(1, 8)
    np.testing.assert_allclose(tuned(ids), untuned(ids), atol=1e-4)
    np.testing.assert_array_equal(tuned.generate(ids, 5), untuned.generate(ids, 5))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-bench"), reason="needs llama-bench on the PATH")
def test_a_twin_beside_the_real_llama_bench_through_compare_merge_and_recommend(tmp_path):
    source = write_decoder(tmp_path / "llm")
    twins = [str(write_gguf(source, tmp_path / f"{k}.gguf", k)) for k in ("F32", "Q8_0")]
    usual = {"models": [{"source": str(source), "gguf": twins}], "backends": ["cpu", "llama-cpp"]}
    usual |= {"prompt_tokens": 16, "generated_tokens": 8}
    tune(tmp_path, **usual)

    theirs = timings(tmp_path).filter(backend="llama-cpp", status="ok", device_active="cpu")
    assert len(theirs) == 8
    assert theirs["build"].str.contains(r"^b\d+ ").all()
    gaps = theirs.drop_nulls("gap").select("workload", "math")
    assert sorted(gaps.rows()) == [("pp16", "fp32"), ("tg8", "fp32")]
    assert "Up to date" in tune(tmp_path, **usual).stdout

    assert cli("merge", "results", "--results", "merged", cwd=tmp_path).returncode == 0
    (report,), (merged,) = (tmp_path.glob(f"{name}/*/report.md") for name in ("results", "merged"))
    assert report.read_text() == merged.read_text()

    write_gguf(write_decoder(tmp_path / "other", decoder_tensors(seed=1)), twins[1], "Q8_0")
    assert "2 jobs to measure: gguf changed" in tune(tmp_path, **usual).stdout
    compared = cli("compare", "merged", "results", "--all", cwd=tmp_path)
    assert "llm@tg8 b1 q8_0" in compared.stdout
    advice = cli("recommend", "--id", "llm", cwd=tmp_path).stdout
    assert "llm@pp16" in advice
    assert "llm@tg8" in advice
