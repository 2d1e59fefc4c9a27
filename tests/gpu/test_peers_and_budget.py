import json

import pytest
from support.tiny import full_report, timings, tune

import tunebench
from tunebench.ir.precision import PRECISIONS

pytestmark = pytest.mark.gpu


def test_every_variant_of_pytorch_is_checked_and_timed_beside_the_plan(tmp_path):
    pytest.importorskip("torch")
    backends = ["cuda", "torch", "torch-compile"]
    tune(tmp_path, "--max-autotune", backends=backends, math=["fp16"], batches=[2], threads=4)
    rows = timings(tmp_path).filter(boundary="model")

    assert dict(rows.filter(job_backend="torch").select("candidate", "method").rows()) == {
        "eager": "wall",
        "eager_graph": "graph",
        "eager_fused_graph": "graph",
    }
    assert set(rows.filter(job_backend="torch-compile")["candidate"]) == {
        "inductor_graph",
        "inductor_fused_graph",
        "max_autotune_graph",
    }
    assert set(rows["status"]) == {"ok"}, rows["reason"].to_list()
    assert set(rows["device_active"]) == {"cuda"}
    assert 0 < rows["rel_error"].min() <= rows["rel_error"].max() < PRECISIONS["fp16"].model_error
    assert rows["model_memory_bytes"].min() > 0
    assert "Against the peers" in full_report(tmp_path)

    called = rows.drop_nulls("call_ms")
    assert sorted(called["job_backend"]) == ["plan", "torch", "torch-compile"], list(
        rows["warning"]
    )
    for row in called.iter_rows(named=True):
        assert min(row["call_ms"], row["end_to_end_ms"]) > 0


def test_a_tight_time_budget_still_gives_a_confirmed_plan(tmp_path):
    tune(tmp_path, "--time-budget", "0.001", backends="auto", math=["fp16"], batches=[2], threads=4)
    rows = timings(tmp_path).filter(status="ok")

    assert rows.filter(backend="cuda").group_by("boundary").len()["len"].max() == 1
    assert rows.filter(boundary="model", selected=True).height == 1
    assert json.loads(rows["fingerprint"][0])["time_budget"] == "0.001 s"


def test_every_variant_of_a_module_on_the_gpu_is_timed_while_its_program_waits(tmp_path):
    torch = pytest.importorskip("torch")
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU()
    module = torch.nn.Sequential(*layers).half().cuda().eval()
    x = torch.randn(2, 3, 32, 32).half().cuda()
    backends = ["cuda", "library", "torch", "torch-compile"]
    fast = tunebench.tune(module, x, backends=backends, results=tmp_path / "results")

    assert (fast.math, fast.device) == ("fp16", "cuda")
    torch.testing.assert_close(fast(x), module(x).detach(), atol=1e-2, rtol=1e-2)
    rows = timings(tmp_path).filter(boundary="model", status="ok")
    variants = {"eager", "eager_graph", "inductor_graph", "inductor_contiguous_graph"}
    assert variants <= set(rows["candidate"])
