"""A decoder's rates by the wall clock, beside PyTorch's, from an empty cache and at a depth."""

import polars as pl
import pytest
from support.tiny import timings, tune
from support.tiny_decoder import write_decoder

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("flags", "workloads"),
    [(("-p", "16"), ["pp16", "tg8"]), (("-p", "0", "-d", "300"), ["tg8-d300"])],
)
def test_a_plan_and_pytorch_get_a_gap_by_the_wall_clock(tmp_path, flags, workloads):
    pytest.importorskip("torch")
    settings = {"backends": ["cuda", "torch"], "batches": [2], "math": ["fp16"], "candidates": 2}
    tune(tmp_path, *flags, "-n", "8", models=[str(write_decoder(tmp_path / "llm"))], **settings)

    whole = timings(tmp_path).filter(boundary="model")
    assert set(whole["status"]) == {"ok"}
    assert sorted(whole.drop_nulls("gap")["workload"]) == workloads
    assert whole.filter(pl.col("wall_ms") > pl.col("median_ms")).height == 2 * len(workloads)


def test_a_prompt_is_tuned_at_a_depth(tmp_path):
    settings = {"backends": ["cuda"], "batches": [2], "math": ["fp16"], "candidates": 2}
    flags = "-p", "16", "-n", "0", "-d", "300"
    tune(tmp_path, *flags, models=[str(write_decoder(tmp_path / "llm"))], **settings)

    whole = timings(tmp_path).filter(boundary="model")
    assert set(whole.select("workload", "status").rows()) == {("pp16-d300", "ok")}
