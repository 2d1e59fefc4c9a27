"""GGUF files, a suite.json, and the jobs that llama-bench is given."""

import json
import shutil
from functools import partial

import gguf
import psutil
import pytest
from support.doubles.llama_bench import CPU, write_llama_bench
from support.doubles.machine import FakeCard, FakeMachine
from support.gguf_twin import write_gguf
from support.tiny import plan_run, plan_target
from support.tiny_decoder import decoder_tensors, write_decoder

from tunebench.cli.doctor import findings
from tunebench.config.reader import from_snakemake, settings_from
from tunebench.engines.llama_cpp import find_llama_bench
from tunebench.errors import (
    ConfigError,
    LibraryMissingError,
    SourceError,
    SourceMissingError,
    WeightsFileError,
)
from tunebench.frontends.gguf_file import read_gguf
from tunebench.measure.supervisor import HeldDevice, Progress, SupervisorLink, supervise
from tunebench.pipeline.cluster.submissions import needs_a_gpu
from tunebench.pipeline.jobs.preparation import JobSpec
from tunebench.pipeline.launch.start import Start
from tunebench.pipeline.steps.measure import measure_self_timed

real = pytest.mark.skipif(not shutil.which("llama-bench"), reason="needs llama-bench on the PATH")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = write_decoder(tmp_path_factory.mktemp("repo, with a comma") / "models")
    for kind in ("F32", "F16", "BF16", "Q8_0", "Q4_0"):
        write_gguf(folder, folder / f"{kind}.gguf", kind)
    write_gguf(folder, folder / "experts.gguf", "Q4_0", {"{}.expert_count": 8})
    return folder


@pytest.fixture
def schedule(tmp_path, monkeypatch):
    FakeMachine([]).install(monkeypatch)

    def plan(*entries, **settings):
        usual = {"prompt_tokens": 8, "generated_tokens": 0, "max_load": 0, "threads": 2}
        config = usual | {"models": list(entries), "results": str(tmp_path / "results")} | settings
        if "llama_bench" not in config:
            config["llama_bench"] = write_llama_bench(tmp_path)
        return plan_run(config, None)

    return plan


def its_jobs(planned):
    return [job for job in planned.due if job.backend == "llama-cpp"]


def placed(planned):
    jobs = its_jobs(planned)
    return sorted((planned.run.local_host(job.host).device, job.precision) for job in jobs)


def spec_of(planned):
    (job,) = its_jobs(planned)
    return JobSpec(planned.run, job, planned.run.model(job.model))


def rows_of(planned):
    spec = spec_of(planned)
    card = next(iter(planned.run.local_host(spec.job.host).cards), None)
    link = SupervisorLink(Progress(), lambda _: None, lambda: card)
    measure_self_timed(spec, link)
    return link.progress.rows


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("F32", "fp32"), ("F16", "fp16"), ("BF16", "bf16"), ("Q8_0", "q8_0"), ("Q4_0", "q4_0")],
)
def test_a_header_is_read_as_the_gguf_package_reads_it(models, kind, precision):
    ours, theirs = read_gguf(models / f"{kind}.gguf"), gguf.GGUFReader(models / f"{kind}.gguf")
    assert (ours.precision, ours.architecture) == (precision, "llama")
    assert {name: (each.shape, each.kind) for name, each in ours.tensors.items()} == {
        each.name: (tuple(each.shape), each.tensor_type) for each in theirs.tensors
    }


def test_a_split_file_is_the_same_model_and_a_lost_part_is_named(models, tmp_path):
    write_gguf(models, tmp_path / "m.gguf", "Q8_0", split_max_tensors=11)
    first, second = sorted(tmp_path.glob("*.gguf"))
    assert read_gguf(first).structure == read_gguf(models / "Q8_0.gguf").structure
    second.unlink()
    with pytest.raises(SourceMissingError, match=second.name):
        read_gguf(first)


@pytest.mark.parametrize("kept", [6, 30, 900, -40])
def test_a_file_that_is_cut_short_is_refused(models, tmp_path, kept):
    (tmp_path / "m.gguf").write_bytes((models / "Q8_0.gguf").read_bytes()[:kept])
    with pytest.raises(WeightsFileError, match="cut short"):
        read_gguf(tmp_path / "m.gguf")


def test_a_file_that_we_cannot_run_gets_only_its_own_rows_whatever_the_lists_say(
    models, schedule, capsys
):
    planned = schedule(str(models / "experts.gguf"), batches=[4], math=["fp16"], generated_tokens=2)
    assert list(map(str, planned.due)) == [
        "experts@pp8 llama-cpp batch 1 q4_0",
        "experts@tg2 llama-cpp batch 1 q4_0",
    ]
    said = capsys.readouterr().out
    assert "experts gets no plan: the file uses llama.expert_count: 8, which is not" in said
    assert "Ignoring batches, math: a peer runs a GGUF file at batch 1" in said


def test_llama_cpp_still_times_more_tokens_than_the_file_has_positions_for(
    models, schedule, capsys
):
    planned = schedule(str(models / "Q8_0.gguf"), prompt_tokens=[8, 700])
    assert [job.model for job in its_jobs(planned)] == ["Q8_0@pp8", "Q8_0@pp700"]
    assert [job.model for job in planned.due if job.backend == "plan"] == ["Q8_0@pp8"]
    assert "the file has positions for 600 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "asked", "expected"),
    [
        ("Q4_0", {}, [(1, "fp16")]),
        ("BF16", {}, [(1, "bf16")]),
        ("F32", {}, [(1, "tf32")]),
        ("Q4_0", {"batches": [4], "math": ["fp32"]}, [(4, "fp32")]),
        ("Q4_0", {"devices": ["cpu"]}, []),
    ],
)
def test_a_gguf_source_is_tuned_as_llama_cpp_runs_it_unless_told_otherwise(
    models, schedule, monkeypatch, kind, asked, expected
):
    FakeMachine().install(monkeypatch)
    planned = schedule({"source": str(models / f"{kind}.gguf"), **asked})
    assert [(job.batch, job.math) for job in planned.due if job.backend == "plan"] == expected
    assert len(its_jobs(planned)) == 1


def test_a_file_too_large_to_unpack_on_the_cpu_is_left_to_llama_cpp_unless_cpu_is_named(
    models, schedule, monkeypatch, capsys
):
    little = psutil.virtual_memory()._replace(total=500_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    assert [job.backend for job in schedule(str(models / "Q4_0.gguf")).due] == ["llama-cpp"]
    assert "the cpu backend unpacks its weights" in capsys.readouterr().out
    named = schedule(str(models / "Q4_0.gguf"), backends=["cpu"])
    assert {job.backend for job in named.due} == {"cpu", "plan"}


def test_twins_must_be_the_model_and_differ_in_precision(models, schedule, tmp_path):
    twins = [str(models / "F32.gguf"), str(models / "Q8_0.gguf")]
    both = schedule({"source": str(models), "gguf": twins})
    assert placed(both) == [("cpu", "fp32"), ("cpu", "q8_0")]

    shallow = {name: x for name, x in decoder_tensors().items() if "layers.1" not in name}
    other = write_decoder(tmp_path / "other", shallow, num_hidden_layers=1)
    with pytest.raises(SourceError, match="num_hidden_layers is 2, not 1"):
        schedule({"source": str(other), "gguf": twins})
    again = shutil.copy(twins[0], tmp_path)
    with pytest.raises(ConfigError, match="two GGUF files in fp32"):
        schedule({"source": str(models), "gguf": [twins[0], again]})


def test_without_the_program_a_twin_is_left_out_and_a_file_that_needs_it_is_an_error(
    models, schedule, monkeypatch, capsys
):
    monkeypatch.setenv("PATH", str(models))
    twinned = schedule({"source": str(models), "gguf": str(models / "F32.gguf")}, llama_bench=None)
    assert {job.backend for job in twinned.due} == {"cpu", "plan"}
    assert "llama-bench is not on the PATH" in capsys.readouterr().out
    alone = schedule(str(models / "F32.gguf"), llama_bench=None)
    assert {job.backend for job in alone.due} == {"cpu", "plan"}
    with pytest.raises(LibraryMissingError, match="--llama-bench"):
        schedule(str(models / "experts.gguf"), llama_bench=None)
    states = [
        next(each.state for each in findings(program) if "llama-cpp" in each.subject)
        for program in (None, "/no/such/program")
    ]
    assert states == ["absent", "broken"]


@pytest.mark.parametrize(
    ("sees_cuda", "devices", "expected"),
    [
        (False, None, [("cpu", "fp32")]),
        (False, ["cuda", "cpu"], [("cpu", "fp32")]),
        (True, None, [("cuda", "tf32")]),
        (True, ["cpu"], [("cpu", "fp32")]),
        (True, ["metal", "cuda", "cpu"], [("cpu", "fp32"), ("cuda", "tf32")]),
    ],
)
def test_on_a_gpu_host_a_job_goes_where_the_build_can_run(
    models, schedule, tmp_path, monkeypatch, capsys, sees_cuda, devices, expected
):
    FakeMachine().install(monkeypatch)
    entry = {"source": str(models / "F32.gguf"), "devices": devices}
    assert placed(schedule(entry, llama_bench=write_llama_bench(tmp_path, sees_cuda))) == expected
    said = capsys.readouterr().out
    assert ("may be a CPU build" in said) == (not sees_cuda and bool(devices))
    assert ("metal is skipped" in said) == ("metal" in (devices or ()))


def test_it_is_given_its_own_card_and_threads(models, schedule, tmp_path, monkeypatch):
    FakeMachine([FakeCard(), FakeCard("NVIDIA L4", 89), FakeCard()]).install(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    monkeypatch.setenv("MKL_NUM_THREADS", "1")
    program = write_llama_bench(tmp_path, sees_cuda=True)
    rows = rows_of(schedule(str(models / "F16.gguf"), llama_bench=program, device=0, repetitions=3))

    assert {(row.status, row.device_active, row.median_ms) for row in rows} == {("ok", "cuda", 2)}
    assert (rows[0].samples_ms, rows[0].build) == ([2, 2, 2], "b9000 abc1234 (CUDA)")
    seen = json.loads((tmp_path / "call.json").read_text())
    assert seen["environment"]["CUDA_VISIBLE_DEVICES"] == "2"
    assert seen["environment"]["MKL_NUM_THREADS"] == seen["flags"]["-t"] == "2"


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        ({"result": CPU}, "was asked for cuda, and ran on cpu"),
        ({"result": {"gpu_info": ""}}, "was asked for cuda, and ran on cpu"),
        ({"result": {"n_gpu_layers": 0}}, "ran on cpu and cuda"),
        ({"result": {"backends": "Vulkan", "devices": "auto"}}, "ran on vulkan"),
        ({"result": {"n_prompt": 512}}, "no timing of pp8"),
        ({"result": {"samples_ns": []}}, "no timing of pp8"),
        ({"prints": "| model | t/s |"}, "Cannot read what llama-bench printed"),
    ],
)
def test_what_did_not_run_as_asked_is_never_a_timing(
    models, schedule, tmp_path, monkeypatch, behaviour, reason
):
    FakeMachine().install(monkeypatch)
    program = write_llama_bench(tmp_path, sees_cuda=True, **behaviour)
    rows = rows_of(schedule(str(models / "F16.gguf"), llama_bench=program))
    assert [(row.status == "ok", row.median_ms) for row in rows] == [(False, None)] * 2
    assert reason in rows[0].reason


@pytest.mark.parametrize("program", [write_llama_bench, pytest.param(lambda _: None, marks=real)])
def test_it_is_timed_at_the_depth_that_was_asked_for(models, schedule, tmp_path, program):
    asked = {"llama_bench": program(tmp_path), "depth": 16, "threads": 1}
    rows = rows_of(schedule(str(models / "Q8_0.gguf"), **asked))
    assert [(row.status, row.same_file) for row in rows] == [("ok", True)] * 2

    asked["llama_bench"] = write_llama_bench(tmp_path, result={"n_depth": 0})
    assert "no timing of pp8-d16" in rows_of(schedule(str(models / "Q8_0.gguf"), **asked))[0].reason


def test_a_hung_variant_dies_with_its_worker_and_the_other_is_timed(models, schedule, tmp_path):
    program = write_llama_bench(tmp_path, hangs=True)
    spec = spec_of(schedule(str(models / "F16.gguf"), llama_bench=program))
    rows = supervise(partial(measure_self_timed, spec), HeldDevice, timeout_s=1.5)
    assert [row.status for row in rows] == ["timeout", "ok"]
    commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
    assert not any(program in command for command in commands)


@real
def test_the_real_program_times_a_quantised_file_and_says_why_it_cannot_load_one(
    models, schedule, tmp_path
):
    entry = {"source": str(models / "Q8_0.gguf"), "devices": ["cpu", "metal"]}
    *timed, skipped = rows_of(schedule(entry, llama_bench=None, threads=1))
    assert [(r.status, r.device_active, len(r.samples_ms)) for r in timed] == [("ok", "cpu", 6)] * 2
    assert skipped.reason.startswith("metal is skipped")

    lacking = {name: x for name, x in decoder_tensors().items() if name != "model.norm.weight"}
    broken = write_gguf(write_decoder(tmp_path / "broken", lacking), tmp_path / "broken.gguf")
    row, _ = rows_of(schedule(str(broken), llama_bench=None))
    assert row.status == "crashed"
    assert "output_norm.weight" in row.reason


@real
def test_the_real_cpu_build_is_filed_under_the_cpu_on_a_gpu_host(models, schedule, monkeypatch):
    if find_llama_bench(None).sees_cuda:
        pytest.skip("needs a CPU build of llama-bench")
    FakeMachine().install(monkeypatch)
    entry = {"source": str(models), "gguf": str(models / "F16.gguf")}
    planned = schedule(entry, llama_bench=None, backends=["cuda", "llama-cpp"], threads=1)
    assert placed(planned) == [("cpu", "fp16")]
    assert {row.device_active for row in rows_of(planned)} == {"cpu"}


ENTRY = {"id": "q8", "name": "Tiny Q8_0", "gguf": "models/Q8_0.gguf", "backends": ["metal", "cpu"]}


def test_a_suite_is_a_config_for_the_command_and_for_snakemake(models, tmp_path, monkeypatch):
    suite = {"host_default": "a laptop", "reps": 3, "n_prompt": 64, "n_gen": 16, "max_load": 0}
    suite["models"] = [ENTRY | {"estimated_ram_gb": 1.5, "notes": "anything"}]
    path = models.parent / "benchmarks/suite.json"
    path.parent.mkdir()
    path.write_text(json.dumps(suite))
    monkeypatch.chdir(tmp_path)

    settings = settings_from(suite, path.parent)
    assert settings == settings_from(from_snakemake(suite, [path], ()))
    (model,) = settings.models
    assert (model.source, model.devices) == (str(models / "Q8_0.gguf"), ("metal", "cpu"))
    assert (model.name, model.estimated_ram_gb, settings.max_load) == ("Tiny Q8_0", 1.5, 0)
    counts = settings.prompt_tokens, settings.generated_tokens, settings.repetitions
    assert counts == ((64,), (16,), 3)


@pytest.mark.parametrize("field", ENTRY)
@pytest.mark.parametrize("others", [[], [ENTRY | {"id": "whole"}]])
def test_an_entry_that_lacks_a_field_is_named_with_it(tmp_path, field, others):
    entry = {key: value for key, value in ENTRY.items() if key != field}
    name = "Tiny Q8_0" if field == "id" else "q8"
    with pytest.raises(ConfigError, match=rf"\[{len(others)}\] \({name}\) lacks '{field}'"):
        settings_from({"models": [*others, entry]}, tmp_path)


def test_a_suite_is_known_by_its_own_keys_too(tmp_path):
    with pytest.raises(ConfigError, match="lacks 'name' and 'gguf' and 'backends'"):
        settings_from({"reps": 3, "models": [{"id": "q8"}]}, tmp_path)


def test_llama_cpp_alone_says_that_it_takes_no_batch_or_math(models, tmp_path, capsys):
    config = {"models": [str(models / "Q8_0.gguf")], "batches": 4, "math": "auto"}
    config["backends"] = ["llama-cpp"]
    plan_run(config | {"llama_bench": write_llama_bench(tmp_path), "results": "out"}, tmp_path)
    assert "Ignoring batches: a peer runs a GGUF file at batch 1" in capsys.readouterr().out


def test_a_cluster_asks_for_a_gpu_only_if_the_suite_lists_one(models, tmp_path, monkeypatch):
    FakeMachine().install(monkeypatch)
    usual = {"targets": [{"name": "a"}], "results": str(tmp_path / "results"), "n_gen": 0}
    usual["llama_bench"] = write_llama_bench(tmp_path, sees_cuda=True)
    for device in ("cpu", "cuda"):
        entry = ENTRY | {"backends": [device], "estimated_ram_gb": 40}
        begun = Start("1", settings_from(usual | {"models": [entry]}, models))
        on_node = plan_target(tmp_path / device, begun, "a")
        assert needs_a_gpu(begun.run_of("a")) == (device == "cuda")
        assert placed(on_node) == [(device, "q8_0")]
        assert [each.ram_bytes for each in on_node.footprints.values()] == [40 << 30]


def test_a_suites_backends_are_devices(tmp_path):
    with pytest.raises(ConfigError, match="'library' in `backends`"):
        settings_from({"models": [ENTRY | {"backends": ["library"]}]}, tmp_path)


def test_an_absent_gguf_file_is_skipped_only_where_that_is_allowed(models, schedule, capsys):
    absent = str(models / "absent.gguf")
    entries = {"source": str(models), "gguf": [absent, str(models / "F32.gguf")]}, absent
    assert placed(schedule(*entries, skip_missing=True)) == [("cpu", "fp32")]
    said = capsys.readouterr().out
    assert (said.count("Skipping a GGUF twin of models"), said.count("Skipping absent")) == (1, 1)
    for entry in entries:
        with pytest.raises(SourceMissingError, match=r"absent\.gguf does not exist"):
            schedule(entry)
