"""The onnxruntime backend, on files that the tests write."""

import sys
from collections import Counter
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file
from support.doubles.machine import FakeMachine
from support.onnx_models import save, save_detector
from support.plugged import EXAMPLES
from support.tiny import (
    cli,
    full_report,
    pasted,
    plan_run,
    timings,
    tiny_config,
    tune,
    write_config,
)

import tunebench
from tunebench.cli.doctor import findings
from tunebench.devices.cpu import Cpu
from tunebench.engines.pytorch import Eager
from tunebench.errors import ConfigError, LibraryMissingError
from tunebench.ir.precision import PRECISIONS
from tunebench.measure.supervisor import Progress, SupervisorLink
from tunebench.pipeline.jobs.context import in_job_context
from tunebench.pipeline.jobs.preparation import JobSpec
from tunebench.pipeline.steps.measure import measure_peer

pytest.importorskip("onnxruntime")
from tunebench.engines.ort.model import OrtModel, Placement

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def write(path, nodes, inputs, outputs, **weights):
    def ports(described):
        return [helper.make_tensor_value_info(name, *rest) for name, rest in described.items()]

    stored = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    graph = helper.make_graph(nodes, "test", ports(inputs), ports(outputs), stored)
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return {"id": path.stem, "source": str(path)}


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def two_in_two_out(folder, batch="n"):
    """One input is int32, which our ports are not."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    inputs = {"ids": (TensorProto.INT32, [batch, 3]), "x": (TensorProto.FLOAT, [batch, 8])}
    outputs = {"rows": (TensorProto.FLOAT, [batch, 3, 4]), "y": (TensorProto.FLOAT, [batch, 5])}
    return write(folder / "plain.onnx", nodes, inputs, outputs, table=random(9, 4), w=random(8, 5))


def unsupported(folder):
    body = onnx.parser.parse_graph("g (float[2, 3, 3] a) => (float[2, 3, 3] b) { b = Neg(a) }")
    scan = helper.make_node("Scan", ["x"], ["h"], body=body, num_scan_inputs=1)
    nodes = [helper.make_node("Det", ["x"], ["d"]), scan]
    outputs = {"d": (TensorProto.FLOAT, ["n", 2]), "h": (TensorProto.FLOAT, ["n", 2, 3, 3])}
    return write(folder / "odd.onnx", nodes, {"x": (TensorProto.FLOAT, ["n", 2, 3, 3])}, outputs)


def schedule(folder, model, **settings):
    return plan_run(tiny_config(folder, models=[model], **settings), None)


def rows_of(folder, model, batch, **settings):
    planned = schedule(folder, model, backends=["onnxruntime"], batches=[batch], **settings)
    (job,), link = planned.due, SupervisorLink(Progress(), send=lambda _: None)
    in_job_context(measure_peer, JobSpec(planned.run, job, planned.run.model(job.model)), link)
    return link.progress.rows


@pytest.mark.parametrize(("declared", "batch"), [("n", 1), ("n", 5), (1, 4), (2, 3)])
def test_it_matches_the_reference_at_any_batch(tmp_path, declared, batch):
    (row,) = rows_of(tmp_path, two_in_two_out(tmp_path, declared), batch)
    assert (row.status, row.reason, row.candidate, row.provider) == ("ok", None, CPU, CPU)
    assert (row.backend_active, row.device_active) == ("onnxruntime", "cpu")
    assert row.rel_error < PRECISIONS["fp32"].model_error


def test_a_files_own_types_decide_the_math_of_its_rows(tmp_path):
    def model(name, kind, *nodes):
        ports = ({each: (kind, ["n", 8])} for each in "xy")
        return write(tmp_path / name, nodes, *ports, w=random(8, 8).astype(np.float16))

    half = model("half.onnx", TensorProto.FLOAT16, helper.make_node("MatMul", ["x", "w"], ["y"]))
    (row,) = rows_of(tmp_path, half, 2, math=["fp32", "fp16"])
    assert PRECISIONS["fp32"].model_error < row.rel_error < PRECISIONS["fp16"].model_error
    with pytest.raises(ConfigError, match="not in fp32, since the file computes in fp16"):
        schedule(tmp_path, half, backends=["onnxruntime"])

    cast = helper.make_node("Cast", ["w"], ["wide"], to=TensorProto.FLOAT)
    stored = model(
        "stored.onnx", TensorProto.FLOAT, cast, helper.make_node("MatMul", ["x", "wide"], ["y"])
    )
    planned = schedule(tmp_path, stored, backends=["onnxruntime"], math=["fp32", "fp16"])
    assert [job.math for job in planned.due] == ["fp32"]


def test_a_quantised_file_is_judged_by_a_limit_that_suits_it(tmp_path):
    """ONNX Runtime's fused product rounds the bias to a whole number of steps."""
    text = """(float[n, 64] x) => (float[n, 64] y) {
        a = QuantizeLinear(x, step, zero) b = DequantizeLinear(a, step, zero)
        v = DequantizeLinear(w, step, zero) c = Gemm(b, v, bias)
        d = QuantizeLinear(c, step, zero) y = DequantizeLinear(d, step, zero) }"""
    w, scales = np.int8(4 * random(64, 64)), {"step": np.float32(0.05), "zero": np.int8(0)}
    path = save(tmp_path / "int8.onnx", text, w=w, bias=(64,), **scales)
    rows = rows_of(tmp_path, {"source": str(path)}, 8)
    (fused,) = (row for row in rows if row.candidate == CPU)
    assert fused.status == "ok"
    assert fused.rel_error > PRECISIONS["fp32"].model_error


def test_an_output_may_be_an_input_or_a_weight_or_be_listed_twice(tmp_path):
    text = """(float[2, 3] x, int64[2] k) => (float[2, 3] y, int64[2] k, float[2] w, float[2, 3] y)
        { y = Neg(x) }"""
    (row,) = rows_of(tmp_path, {"source": str(save(tmp_path / "m.onnx", text, w=(2,)))}, 3)
    assert (row.status, row.rel_error, row.end_to_end_ms > 0) == ("ok", 0, True)


def test_a_detector_is_checked_on_what_its_tail_reads(tmp_path):
    (row,) = rows_of(tmp_path, {"source": str(save_detector(tmp_path))}, 3)
    assert (row.status, row.reason) == ("ok", None)
    assert 0 < row.rel_error < PRECISIONS["fp32"].model_error


@pytest.mark.parametrize(
    ("nodes", "why"),
    [
        ("a = RandomNormalLike(x) r = Relu(a) y = NonZero(r)", "it has random operators"),
        ("d = Det(x) r = Relu(d) y = NonZero(r)", "the size of an output depends on the data"),
        ("d = Det(x) r = Log(d) y = Cast<to = 8>(r)", "an output is not an array of numbers"),
    ],
)
def test_a_model_with_no_right_output_is_timed_and_marked(tmp_path, nodes, why):
    kind = "string" if "Cast" in nodes else "int64"
    path = save(tmp_path / "m.onnx", f"(float[n, 40, 2, 2] x) => ({kind}[?, ?] y) {{ {nodes} }}")
    for row in rows_of(tmp_path, {"source": str(path)}, 2):
        assert (row.status, row.reason, row.rel_error) == ("ok", f"unchecked, since {why}", None)
        assert row.median_ms > 0


def test_a_model_that_needs_particular_inputs_is_timed_on_its_samples(tmp_path):
    text = """(float[18] x, int64[3] s) => (float[?] y) {
        r = Reshape(x, s) a = Bernoulli(r) y = Det(a) }"""
    model = {"source": str(save(tmp_path / "m.onnx", text))}
    for row in rows_of(tmp_path, model, 2):
        assert (row.status, "give the model `samples`" in row.reason) == ("crashed", True)
    save_file({"x": random(18), "s": np.int64([2, 3, 3])}, samples := tmp_path / "s.safetensors")
    rows = rows_of(tmp_path, model | {"samples": str(samples)}, 2)
    assert [row.status for row in rows] == ["ok", "ok"]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_session_that_falls_back_to_the_cpu_is_rejected(tmp_path, monkeypatch):
    """This build is asked for the CUDA provider, as a build that cannot load it would be."""
    start = OrtModel.__init__

    def on_a_gpu(self, *arguments):
        monkeypatch.setattr(Cpu, "kind", "cpu")
        start(self, *arguments)
        monkeypatch.setattr(Cpu, "kind", "cuda")
        self._device = "cuda"

    if CUDA in sys.modules["onnxruntime"].get_available_providers():
        pytest.skip("needs a build without CUDA")
    monkeypatch.setattr(OrtModel, "__init__", on_a_gpu)
    rows = rows_of(tmp_path, two_in_two_out(tmp_path), 1)
    assert [row.candidate for row in rows] == [CUDA, f"{CUDA}_graph"]
    for row in rows:
        assert (row.status, row.median_ms, row.provider) == ("crashed", None, CPU)
        assert f"it ran as {CPU} on cpu, and not as onnxruntime on cuda" in row.reason


def test_the_device_is_where_most_of_the_floats_were_computed():
    def events(provider, kind, count):
        return [{"args": {"provider": provider, "output_type_shape": [{kind: [1]}]}}] * count

    shapes = Placement.of([{"name": "start"}, *events(CUDA, "float", 2), *events(CPU, "int64", 9)])
    assert (shapes.device, str(shapes)) == ("cuda", CUDA)
    mixed = Placement(Counter({CUDA: 2, CPU: 3}))
    assert (mixed.device, str(mixed)) == ("cpu", f"{CPU} (3 nodes) + {CUDA} (2 nodes)")


def test_a_build_for_the_cpu_is_never_filed_under_the_gpu(tmp_path, monkeypatch):
    FakeMachine().install(monkeypatch)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [CPU])

    def due(model):
        jobs = schedule(tmp_path, model, backends="auto").due
        return {("h100" in job.host, job.backend) for job in jobs}

    ours = {(True, "cuda"), (True, "library"), (True, "plan")}
    assert due(two_in_two_out(tmp_path)) == ours | {(False, "onnxruntime")}
    assert due(unsupported(tmp_path)) == {(False, "onnxruntime")}
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [CUDA, CPU])
    assert due(unsupported(tmp_path)) == {(True, "onnxruntime")}


def test_without_it_the_operators_and_the_way_out_are_named(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"Nothing can run.*Det.*Scan.*onnxruntime"):
        schedule(tmp_path, unsupported(tmp_path), backends=["cpu"])
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    model = two_in_two_out(tmp_path)
    assert {job.backend for job in schedule(tmp_path, model, backends="auto").due} == {
        "cpu",
        "plan",
    }
    with pytest.raises(LibraryMissingError, match="pip install onnxruntime"):
        schedule(tmp_path, model, backends=["onnxruntime"])


def test_pytorch_declines_an_onnx_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Eager, "conditions", lambda _: {"torch": "2.11"})
    planned = schedule(tmp_path, two_in_two_out(tmp_path), backends=["torch", "onnxruntime"])
    assert [job.backend for job in planned.due] == ["onnxruntime"]
    assert "torch skips plain: torch has no module for this file" in capsys.readouterr().out


def test_doctor_runs_a_model_on_it(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (found,) = (each for each in findings() if each.subject == "backend onnxruntime")
    assert (found.state, CPU in found.detail) == ("ok", True)


@pytest.mark.slow
def test_a_model_that_we_cannot_run_gets_rows_from_it_and_from_the_example(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    example = str(EXAMPLES / "backend_plugin/onnx_reference.py")
    settings = {"models": [unsupported(tmp_path)], "backends": "auto", "batches": [2]}
    config = write_config(tmp_path, **settings)
    done = cli("tune", "--config", config, "--plugin", example, cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert set(timings(tmp_path)["backend", "candidate", "status", "provider"].rows()) == {
        ("onnxruntime", CPU, "ok", CPU),
        ("onnxruntime", f"{CPU}_unfused", "ok", CPU),
        ("onnx-reference", "default", "ok", None),
    }
    (report,) = tmp_path.glob("results/*/report.md")
    for text in (done.stdout, report.read_text()):
        assert all(word in text for word in ("Det", "Scan", "at batch 2 in fp32"))
    model = tunebench.load(tmp_path / "odd.onnx", tmp_path / "results", strict=True)
    assert (model.tuned_batches, "ONNX Runtime" in repr(model)) == ((2,), True)
    assert [repr(each) for each in pasted(done.stdout)] == [repr(model)]
    again = plan_run(tiny_config(tmp_path, plugins=example, **settings), None)
    assert again.due == {}
    peers_only = settings | {"backends": ["onnxruntime"]}
    assert not plan_run(tiny_config(tmp_path, **peers_only), None).publish


@pytest.mark.slow
def test_it_stands_beside_the_plan_and_skips_other_files(tmp_path):
    models = [two_in_two_out(tmp_path), *tiny_config(tmp_path)["models"]]
    settings = {"models": models, "backends": ["cpu", "onnxruntime"]}
    assert len(pasted(tune(tmp_path, **settings).stdout)) == 2
    shown = full_report(tmp_path)
    assert "Against the peers" in shown and "peer call ms" in shown
    timed = timings(tmp_path).filter(backend="onnxruntime", status="ok")
    assert timed["call_ms"].to_list() == timed["end_to_end_ms"].to_list()
    assert timed["call_ms"].min() > 0
    assert set(
        timings(tmp_path).filter(backend="onnxruntime")["model", "status", "reason"].rows()
    ) == {
        ("plain", "ok", None),
        ("tiny", "skipped", "onnxruntime runs only .onnx files"),
    }
    assert "Up to date" in cli("tune", "--config", write_config(tmp_path, **settings)).stdout


@pytest.mark.slow
def test_a_detector_and_an_empty_cache_are_tuned_and_loaded(tmp_path):
    text = """(float[N, seen, 4] past, float[N, 2, 4] x) => (float[N, T, 4] y, float[N, seen, 4] z)
        { y = Concat<axis = 1>(past, x) z = Neg(past) }"""
    cached = {"source": str(save(tmp_path / "cached.onnx", text)), "dimensions": {"seen": 0}}
    models = [{"source": str(save_detector(tmp_path))}, cached]
    shown = tune(tmp_path, models=models, backends=["cpu", "onnxruntime"], batches=[2]).stdout
    (report,) = tmp_path.glob("results/*/report.md")
    for text in (shown, report.read_text()):
        assert "from NonMaxSuppression on, runs on the CPU and is outside the plan" in text
    assert sorted(model.tuned_batches for model in pasted(shown)) == [(2,), (2,)]
    whole = timings(tmp_path).filter(boundary="model")
    assert set(whole["status"]) == {"ok"}
    assert whole["end_to_end_ms"].count() == 4
    for driver_only in (False, True):
        load = partial(tunebench.load, plan=tmp_path / "results", driver_only=driver_only)
        assert load(models[0]["source"])(random(2, 300, 8))["chosen"].shape == (30, 3)
        found = load(cached["source"])(random(2, 0, 4), random(2, 2, 4))
        assert [y.shape for y in found.values()] == [(2, 2, 4), (2, 0, 4)]
