"""The plans and shards that a release wrote open, whole, in this one."""

import json
import shutil
import tarfile
import warnings
from dataclasses import make_dataclass, replace
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest
from support import ROOT
from support.tiny import cli

import tunebench
from tunebench.backends.cuda import named, own_candidates
from tunebench.deploy import PackRequest, write_pack
from tunebench.devices.cards import usable_cards
from tunebench.devices.identity import GpuInfo
from tunebench.devices.tiers import SHARED_BYTES, Target
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir import ops
from tunebench.ir.keys import key_of
from tunebench.ir.precision import PRECISIONS
from tunebench.ir.random_inputs import sample_item
from tunebench.plan.file import Plan, Step, by_boundary
from tunebench.runtime.finding import PlanFinder

TINY = ["resnet", "bert", "roberta", "classifier", "vit", "llama", "qwen2", "exported"]
SEEDED_TWINS = {"SmolLM2-135M-Instruct": "smollm2", "mixed": "resnet18"}
"""The default models have the shapes of the built-in ones, which need no download."""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ROOT / "tests/fixtures/0.1.0.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def unfused(tmp_path):
    """A model whose attention the release did not fuse, and its plan."""
    with tarfile.open(ROOT / "tests/fixtures/0.1.0-attention.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "models/biased.onnx", tmp_path / "results/intel-xeon/tuned/biased.json"


def source_of(folder, name):
    """With the options under which it is the model that was tuned: the release left heads off."""
    if name not in TINY:
        return {"source": f"builtin://{SEEDED_TWINS.get(name, name)}"}
    source = next(folder.glob(f"models/{name}.onnx"), folder / "models" / name)
    return {"source": str(source), "task": "features" if name == "classifier" else "auto"}


def plans_of(folder, name):
    paths = sorted(folder.glob(f"*/*/tuned/{name}.json"))
    return [each for path in paths for each in Plan.read(path).workloads]


def run_under(plan_path, plan, options, batch, math):
    """The loaded model, once it has given what the untuned one gives."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        backend = None if plan.host.gpu else "cpu"
        model = tunebench.load(**options, plan=plan_path, math=math, backend=backend)
    for warning in caught:  # Kernels and libraries may have changed, but not the model.
        assert "model changed" not in str(warning.message)
    graph = open_network(**options).graph(Workload.from_label(plan.model.workload))
    rng = np.random.default_rng(0)
    inputs = [
        np.stack([sample_item(port.tensor, rng) for _ in range(batch)]).reshape(-1, *port.shape)
        for port in graph.inputs
    ]
    found, wanted = (
        np.hstack([y.ravel() for y in (x.values() if isinstance(x, dict) else [x])])
        for x in (model(*inputs), tunebench.load(**options, backend="cpu")(*inputs))
    )
    assert np.linalg.norm(found - wanted) <= PRECISIONS[math].model_error * np.linalg.norm(wanted)
    return model


def picks(steps):
    return {name: f"{s.backend}:{s.candidate}" for name, s in by_boundary(steps).items()}


@pytest.mark.parametrize(
    "name", [*TINY, "resnet18", "minilm", "segmentation", "embedding", "smollm2", *SEEDED_TWINS]
)
def test_every_plan_still_names_its_model_and_our_kernels_that_it_picked(released, name):
    network, plans = open_network(**source_of(released, name)), plans_of(released, name)
    finder = PlanFinder(network, name, name, None, cards=(), cpu_allowed=True)
    assert plans

    @cache
    def is_offered(name, problem, gpu):
        target = Target(90, gpu.capability, gpu.multiprocessors, SHARED_BYTES[90])
        offered = *own_candidates(problem, target), *named(problem, target, name)
        return name in {candidate.name for candidate in offered}

    for plan in plans:
        graph = finder.network_for(plan).graph(Workload.from_label(plan.model.workload))
        assert graph.structure == plan.model.structure
        for entry in (*plan.entries, *plan.mixed):
            for steps in map(by_boundary, filter(None, [entry.steps, entry.driver_only_steps])):
                assert list(steps) == [each.name for each in graph.boundaries]
                for each in (b for b in graph.boundaries if steps[b.name].backend == "cuda"):
                    problem = each.problem(entry.batch, steps[each.name].math)
                    assert is_offered(steps[each.name].candidate, problem, plan.host.gpu)


@pytest.mark.parametrize("name", TINY)
def test_a_plan_for_the_cpu_runs_its_picks(released, name):
    path = released / f"results/amd-epyc/tuned/{name}.json"
    plan = next(each for each in Plan.read(path).workloads if "tg" not in str(each.model.workload))
    model = run_under(path, plan, source_of(released, name), 2, "fp32")
    assert model.candidates(2) == picks(plan.entries[0].steps)


def test_a_plan_from_before_heads_were_read_opens_with_the_head(released):
    with pytest.warns(tunebench.PlanWarning, match="model changed"):
        model = tunebench.load(released / "models/classifier", released / "results", backend="cpu")
    assert (model.tuned_batches, model(np.ones((2, 16), int)).shape) == ((2,), (2, 2))


@pytest.mark.filterwarnings("ignore::tunebench.PlanWarning")
def test_a_plan_keeps_the_boundaries_that_later_rules_would_fuse(unfused, tmp_path):
    source, path = unfused
    wanted = picks(Plan.read(path).entries[0].steps)
    untuned = tunebench.load(source, backend="cpu", dimensions={"length": 6})
    assert len(untuned.candidates(2)) < len(wanted)

    with warnings.catch_warnings(record=True, action="always") as caught:
        model = tunebench.load(source, path, backend="cpu")
    assert not any("model changed" in str(warning.message) for warning in caught)
    assert model.candidates(2) == wanted
    for length in (6, 9):
        x = np.random.default_rng(0).standard_normal((2, length, 16), np.float32)
        np.testing.assert_allclose(model(x), untuned(x), atol=1e-5)

    write_pack(PackRequest(str(source), path), pack := tmp_path / "biased.tunebench")
    assert tunebench.load(pack, backend="cpu").candidates(2) == wanted


@pytest.mark.filterwarnings("ignore::tunebench.PlanWarning")
def test_each_host_gets_its_own_boundaries_and_one_pack_cannot_hold_both(unfused, tmp_path):
    source, path = unfused
    old = Plan.read(path)
    graph = open_network(str(source)).graph(Workload.from_label(old.model.workload))
    steps = tuple(Step((each.name,), "cpu", "plain", "fp32") for each in graph.boundaries)
    new = replace(
        old,
        host=replace(old.host, name="another"),
        model=replace(old.model, structure=graph.structure),
        entries=(replace(old.entries[0], steps=steps),),
    )
    (retuned := tmp_path / "results/another.json").write_bytes(msgspec.json.encode(new))
    assert tunebench.load(source, retuned, backend="cpu").candidates(2) == picks(steps)
    with pytest.raises(tunebench.errors.PlanError, match="different boundaries"):
        write_pack(PackRequest(str(source), tmp_path / "results"), tmp_path / "both.tunebench")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*TINY, "resnet18", "minilm"])
def test_a_plan_for_this_gpu_runs_its_tuned_kernels(released, name):
    paths = released.glob(f"*/*/tuned/{name}.json")
    ours = [path for path in paths if Plan.read(path).host.gpu == GpuInfo.of(usable_cards()[0])]
    if not ours:
        pytest.skip("the release left no plan for this kind of GPU")
    workloads = Plan.read(ours[0]).workloads
    plan = next(each for each in workloads if "tg" not in str(each.model.workload))
    for entry in (entry for entry in plan.entries if entry.batch <= 2):
        options = source_of(released, name)
        running = run_under(ours[0], plan, options, entry.batch, entry.math).candidates(entry.batch)
        # A library's own plans come and go with its version.
        own = {at: pick for at, pick in picks(entry.steps).items() if pick.startswith("cuda:")}
        assert own.items() <= running.items()


def test_the_shards_give_the_same_rows_and_plans_again(released, tmp_path):
    before = released / "results"
    after = shutil.copytree(before, tmp_path / "results", ignore=shutil.ignore_patterns("tuned"))
    done = cli("report", "--results", after)
    assert done.returncode == 0, done.stderr
    for path in before.glob("*/timings.parquet"):
        stored = pl.read_parquet(path)
        assert pl.read_parquet(after / path.relative_to(before), columns=stored.columns).equals(
            stored
        )
    for path in before.glob("*/tuned/*.json"):
        assert holds(json.loads((after / path.relative_to(before)).read_text()), path)
        assert holds(msgspec.json.decode(msgspec.json.encode(Plan.read(path))), path)
    assert cli("compare", before, after).returncode == 0


def holds(found, stored):
    """Whether all that was stored is there. Later releases may add fields."""
    if isinstance(stored, Path):
        return holds(found, json.loads(stored.read_text()))
    if isinstance(stored, dict):
        return all(holds(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


def test_a_new_field_changes_a_key_only_where_it_is_set():
    added = [("causal", bool, False)]
    later = make_dataclass("Attention", added, bases=(ops.Attention,), frozen=True)
    assert key_of(later(4)) == key_of(ops.Attention(4)) == "Attention(heads=4)"
    assert key_of(later(4, causal=True)) == "Attention(heads=4, causal=True)"
