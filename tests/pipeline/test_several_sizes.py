"""A tune of several sizes, from the config to the loaded model."""

import re
import shutil

import numpy as np
import pytest
from support.tiny import cli, images, plan_run, timings, tiny_config, tune, write_tiny

import tunebench
from tunebench.config.reader import checked, settings_from
from tunebench.errors import ConfigError, PlanError, PlanWarning
from tunebench.plan.file import Plan, by_boundary
from tunebench.store.folder import Store
from tunebench.store.merging import merge
from tunebench.store.pairing import pair_up
from tunebench.store.snapshot import Snapshot


def at(folder, sizes, **keys):
    source = folder / "tiny.safetensors"
    model = {"id": "tiny", "source": str(source if source.exists() else write_tiny(source))}
    return {"models": [model | {"image_size": sizes} | keys], "batches": [1], "candidates": 1}


def plans(folder):
    (path,) = (folder / "results").glob("*/tuned/*.json")
    return {each.model.workload: each for each in Plan.read(path).workloads}


def scheduled(folder, sizes, **keys):
    return plan_run(tiny_config(folder, **at(folder, sizes, **keys)), None)


@pytest.mark.parametrize(
    "written",
    [{"h": [8, 9], "w": 4}, {"w": "4", "h": "8, 9"}, [{"h": 8, "w": 4}, {"h": 9, "w": 4}]],
)
def test_dimensions_are_combined_or_listed(written):
    config = checked({"models": {"source": "a.onnx", "dimensions": written}})
    (model,) = settings_from(config).models
    assert model.dimensions == ((("h", 8), ("w", 4)), (("h", 9), ("w", 4)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sequence_length": [32, 32]}, "32 is listed twice"),
        ({"sequence_length": []}, "the list is empty"),
        ({"sequence_length": [32, 9999]}, "has positions for 512 tokens"),
        ({"image_size": [32, 64]}, "has no image_size to choose"),
        ({"dimensions": [{}, {}]}, "lists the size seq128 twice"),
    ],
)
def test_a_bad_size_is_refused_before_any_work(tmp_path, keys, message):
    config = tiny_config(tmp_path, models=[{"source": "builtin://minilm"} | keys])
    with pytest.raises(ConfigError, match=re.escape(message)):
        plan_run(config, None)


def test_samples_judge_the_size_that_they_have(tmp_path):
    np.save(file := tmp_path / "samples.npy", images(2, 16))
    models = scheduled(tmp_path, [16, 24], samples=str(file)).run.models
    assert {each.full_name: each.settings.samples for each in models} == {
        "tiny@16x16": str(file),
        "tiny@24x24": None,
    }
    with pytest.raises(tunebench.TunebenchError, match="do not fit"):
        scheduled(tmp_path, [24, 32], samples=str(file))


def test_inspect_shows_each_size():
    shown = cli("inspect", "builtin://resnet18", "--image-size", "32,64").stdout
    assert re.findall(r"(\w+), batch 1", shown) == ["32x32", "64x64"]


@pytest.mark.slow
def test_sizes_come_and_go_and_none_is_measured_twice(tmp_path):
    tune(tmp_path, "--objective", "latency", **at(tmp_path, 16))
    assert plans(tmp_path)["16x16"].model.full_name == "tiny"
    assert not list(tmp_path.glob("results/*/sizes"))
    shutil.copytree(tmp_path / "results", tmp_path / "alone")

    assert {job.model for job in scheduled(tmp_path, [16, 24]).due} == {"tiny@24x24"}
    done = tune(tmp_path, **at(tmp_path, [16, 24]))
    assert "tiny@16x16" in done.stdout and "tiny@24x24" in done.stdout
    assert set(timings(tmp_path).select("model", "workload").rows()) == {
        ("tiny", "16x16"),
        ("tiny", "24x24"),
    }
    assert all(each.recommended for each in plans(tmp_path).values())
    model = tunebench.load(tmp_path / "tiny.safetensors", tmp_path / "results", strict=True)
    plain, sizes = tunebench.load(tmp_path / "tiny.safetensors", backend="cpu"), model._sizes
    for workload, graph in sizes.graphs.items():
        x = images(1, workload.image_size[0])
        np.testing.assert_allclose(model(x), plain(x), atol=1e-4)
        ran = sizes.executables.find(graph, 1).program.steps
        picks = by_boundary(plans(tmp_path)[workload.label].entries[0].steps)
        assert {k: (v.backend, v.candidate) for k, v in ran.items()} == {
            k: v.name for k, v in picks.items()
        }
    assert len(sizes.graphs) == 2

    assert not scheduled(tmp_path, 24).due
    tune(tmp_path, **at(tmp_path, 24))
    assert list(plans(tmp_path)) == ["24x24"]
    assert not scheduled(tmp_path, 24).publish
    assert not scheduled(tmp_path, [24, 16]).due

    ours, alone = Store(tmp_path / "results"), Store(tmp_path / "alone")
    (host,) = ours.hosts()
    merge([(ours, host)], alone)
    assert list(Snapshot(alone).names_by_size(host)) == [("tiny", "24x24")]


@pytest.mark.slow
def test_a_size_is_compared_under_either_name_and_a_lacking_math_is_named(tmp_path):
    for name, sizes in (("one", 16), ("two", [16, 24])):
        (tmp_path / name).mkdir()
        tune(tmp_path / name, **at(tmp_path / name, sizes))
    before, after = (Snapshot(Store(tmp_path / name / "results")) for name in ("one", "two"))
    pairing = pair_up(before, after, *before.hosts(), *after.hosts())
    assert {pair.job.model for pair in pairing.pairs} == {"tiny@16x16"}
    assert {(gap.job.model, gap.reason) for gap in pairing.gaps} == {("tiny@24x24", "only in B")}

    (path,) = tmp_path.glob("two/results/*/tuned/tiny.json")
    lead, _, rest = path.read_text().partition('"other_workloads"')
    path.write_text(lead.replace('"fp32"', '"fp16"') + '"other_workloads"' + rest)
    with pytest.warns(PlanWarning, match="tiny@16x16 .* no steps for fp32, only for fp16"):
        assert tunebench.load(tmp_path / "two/tiny.safetensors", path).math == "fp32"
    with pytest.raises(PlanError, match="no steps for fp32"):
        tunebench.load(tmp_path / "two/tiny.safetensors", path, strict=True)
