"""`tunebench.tune` on a source. tests/upstream has it on modules."""

import numpy as np
import pytest
from support.tiny import images, pasted, timings, write_tiny

import tunebench
from tunebench.errors import ConfigError


@pytest.mark.slow
def test_a_source_is_tuned_at_its_examples_size_and_only_once(tmp_path, capsys):
    source, x = write_tiny(tmp_path / "tiny.safetensors"), images(2, 24)
    settings = {
        "backends": "cpu",
        "max_load": 0,
        "ceilings": False,
        "results": tmp_path / "results",
    }
    model = tunebench.tune(source, x, **settings)
    printed = capsys.readouterr().out
    assert "jobs to measure" in printed and "What to deploy" in printed
    np.testing.assert_array_equal(pasted(printed)[0](x), model(x))
    assert model.tuned_batches == (2,)
    assert set(timings(tmp_path)["workload"]) == {"24x24"}
    np.testing.assert_allclose(model(x), tunebench.load(source, backend="cpu")(x), atol=1e-4)

    tunebench.tune(source, {"pixel_values": x}, **settings)
    assert "Up to date" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "settings", "cause"),
    [
        (print, {}, "or a torch.nn.Module, not a builtin_function"),
        ("builtin://resnet18", {"precision": "fp16"}, "Did you mean 'math'"),
        ("builtin://resnet18", {"math": "fp17"}, "'fp17' is not one of"),
        ("builtin://resnet18", {"dry_run": True}, "takes no dry_run"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(source, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        tunebench.tune(source, **settings)
