"""The kernels' own source, run on the CPU. tests/gpu runs every candidate on a real card."""

import json
import random
from collections import defaultdict
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.boundaries import (
    BOUNDARIES,
    assert_all_right,
    attention,
    faults,
    matmul_shape,
    one_of_each_technique,
    strided_attention_shape,
)
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.doubles.records import shard
from support.tiny import RESNET_CONFIG, images, plan_run, tiny_config, tiny_tensors
from support.tiny_decoder import write_decoder

from tunebench.backends.base import Site, Storage
from tunebench.backends.cuda import CudaBackend, own_candidates
from tunebench.devices.sensors import Sensors
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir.precision import PRECISIONS
from tunebench.ir.reference import exact_model
from tunebench.measure.calibration import split_samples
from tunebench.measure.supervisor import Progress, SupervisorLink
from tunebench.pipeline.jobs.context import JobContext
from tunebench.pipeline.jobs.preparation import JobSpec, Preparation
from tunebench.pipeline.run import RunModel
from tunebench.pipeline.steps.confirm import confirm
from tunebench.pipeline.steps.measure import measure_kernels
from tunebench.pipeline.steps.mix import mix
from tunebench.plan.file import Step
from tunebench.runtime.model import Model
from tunebench.runtime.picks import Tuned
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan
from tunebench.store.rows import Job
from tunebench.tuning.confirmation import Finalist, Shortlist, entry_of, kept_row

pytestmark = needs_the_emulator


# Compiling takes a second or two a case, so only the commonest run every time.
COMMONEST = (
    *("conv 3x3 with residual", "conv depthwise", "linear gelu", "layer norm", "attention masked"),
    *("causal attention step", "projection gated", "quantised projection last"),
    "map of every function",
)


@pytest.mark.parametrize("math", [pytest.param("fp32", marks=pytest.mark.slow), "fp16"])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in COMMONEST else pytest.mark.slow) for x in BOUNDARIES]
)
def test_kernels_match_the_reference(name, math):
    backend = CudaBackend(EmulatedGpu())
    assert_all_right(faults(backend, BOUNDARIES[name](), 2, math, one_of_each_technique))


@pytest.mark.parametrize("math", ["tf32", "bf16"])
@pytest.mark.parametrize(
    "name", ["conv 3x3 with residual", "attention masked", "strided attention", "matmul"]
)
def test_the_other_tensor_core_types_match_the_reference(name, math):
    backend = CudaBackend(EmulatedGpu())
    assert_all_right(faults(backend, BOUNDARIES[name](), 2, math, one_of_each_technique))


@pytest.mark.slow
@pytest.mark.parametrize(("math", "tier"), [("fp16", 75), ("fp16", 80), ("tf32", 80), ("fp32", 80)])
@pytest.mark.parametrize("make", [strided_attention_shape, matmul_shape])
def test_random_shapes_of_attention_and_products(make, math, tier):
    rng = random.Random(f"{make.__name__} {math} {tier}")

    def first_and_another(candidates):
        first, *others = candidates
        return [first, *rng.sample(others, min(1, len(others)))]

    for _ in range(3):
        under_test, backend = make(rng.randint, math), CudaBackend(EmulatedGpu(tier))
        found = faults(backend, under_test, rng.randint(1, 2), math, first_and_another)
        assert_all_right({(under_test.signature(), name): fault for name, fault in found.items()})


def test_both_layouts_of_the_lstm_fit_and_match_on_sm75():
    def by_lanes(candidates):
        return {candidate.name.partition("_s")[0]: candidate for candidate in candidates}.values()

    found = faults(CudaBackend(EmulatedGpu(tier=75)), BOUNDARIES["lstm"](), 1, "fp32", by_lanes)
    assert_all_right(found)
    assert any(name.startswith("persistent_l2") for name in found)


def emulated_job(run, backend, math, work, model=None):
    """The rows of one job, by default on the tiny model."""
    model = model or RunModel.of(replace(run.model("tiny").settings, image_size=(8,)))
    gpu, link = EmulatedGpu(), SupervisorLink(Progress(), send=lambda _: None)
    ready = Preparation(JobSpec(run, Job("host", "tiny", backend, 1, math), model), *model.open())
    work(JobContext(ready, link, gpu, OpenBackends(gpu, ["cuda"]), Sensors(None)))
    return link.progress.rows


def test_a_whole_model_is_measured_and_confirmed_on_our_kernels(tmp_path):
    run, finalists = plan_run(tiny_config(tmp_path, candidates=2), None).run, defaultdict(list)
    for row in emulated_job(run, "cuda", "fp16", measure_kernels):
        assert (row.status, row.backend_active) == ("ok", "cuda")
        finalists[row.boundary].append(Finalist("cuda", row.candidate, row.rank))
    rows = emulated_job(run, "plan", "fp16", partial(confirm, Shortlist(finalists, {}, {})))
    entry, kept = entry_of(shard(rows)), kept_row(rows)

    assert [step.boundaries[0] for step in entry.driver_only_steps] == list(finalists)
    assert 0 < entry.rel_error < PRECISIONS["fp16"].model_error
    assert kept.end_to_end_ms > kept.gpu_ms > kept.cpu_ms == 0


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["pp4", "pp4-d70", "tg3", "tg3-d70"])
def test_a_decoder_is_also_checked_and_timed_with_the_host_at_each_step(tmp_path, workload):
    asked = {"prompt_tokens": 4, "generated_tokens": 3, "depth": [0, 70], "repetitions": 2}
    config = tiny_config(tmp_path, models=[str(write_decoder(tmp_path / "llm"))], **asked)
    run, work = plan_run(config, None).run, partial(confirm, Shortlist({}, {}, {}))
    kept = kept_row(emulated_job(run, "plan", "fp16", work, run.model(f"llm@{workload}")))
    assert 0 < kept.wall_low_ms <= kept.wall_ms <= kept.wall_high_ms


def mixed_rows(folder, samples, times, **budget):
    """Of the tiny model, whose boundaries take these `times` in each math."""
    np.save(folder / "samples.npy", samples)
    config = tiny_config(folder, **budget)
    config["models"][0] |= {"image_size": 8, "samples": str(folder / "samples.npy")}
    run = plan_run(config, None).run

    def first_guesses(math):
        def step(each):
            guess, *_ = own_candidates(each.problem(1, math), EmulatedGpu().target)
            return Step((each.name,), "cuda", guess.name, math, times[math])

        boundaries = run.model("tiny").open()[1].graph.boundaries
        return SimpleNamespace(math=math, steps=list(map(step, boundaries)))

    work = partial(mix, list(map(first_guesses, times)))
    return {row.candidate: row for row in emulated_job(run, "mixed", "tf32", work)}


def test_a_mixed_plan_meets_a_limit_that_tf32_fails_on_the_users_samples(tmp_path):
    def rows_under(limit):
        return mixed_rows(tmp_path, images(2, 8), {"fp32": 2, "tf32": 1}, max_error=limit)

    loose = rows_under(1.0)
    assert list(loose) == ["fp32", "tf32"]
    limit = loose["tf32"].sample_error / 2
    mixed = rows_under(limit)["mixed"]
    assert (mixed.status, mixed.backend_active) == ("ok", "mixed")
    assert loose["fp32"].sample_error < mixed.sample_error <= limit
    assert {step["math"] for step in json.loads(mixed.steps)} == {"fp32", "tf32"}
    assert (loose["tf32"].top1_agreement, mixed.top1_agreement) == (1, None)


@pytest.mark.slow
def test_a_mix_with_bf16_keeps_a_floor_on_samples_that_its_search_did_not_see(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RESNET_CONFIG | {"num_classes": 0}))
    trunk = {name: x for name, x in tiny_tensors().items() if not name.startswith("fc")}
    save_file(trunk, tmp_path / "tiny.safetensors")
    rows_under = partial(mixed_rows, tmp_path, images(5, 8), {"fp32": 9, "bf16": 1})
    floor = 1 - 0.9 * (1 - rows_under(min_cosine=0.5)["bf16"].least_cosine)
    mixed = rows_under(min_cosine=floor)["mixed"]
    assert (mixed.status, mixed.sample_count, mixed.top1_agreement) == ("ok", 3, None)
    assert {step.math for step in mixed.plan_steps} == {"fp32", "bf16"}

    network = open_network(str(tmp_path / "tiny.safetensors"))
    backends, tuned = OpenBackends(EmulatedGpu(), ["cuda"]), {1: Tuned(mixed.plan_steps, 1)}
    model = Model([LoadedPlan(network, backends, "fp32", Workload(None, (8, 8)), tuned)])
    x = images(5, 8)[split_samples(5)[1]]
    ours, exact = model(x), exact_model(network.graph(Workload(None, (8, 8))), [x]).reshape(3, -1)
    cosines = [
        a @ b / np.linalg.norm(a) / np.linalg.norm(b)
        for a, b in zip(np.float64(ours), exact, strict=True)
    ]
    assert floor <= min(cosines) == pytest.approx(mixed.least_cosine, abs=1e-9)


@pytest.mark.parametrize("math", ["fp32", "fp16"])
def test_what_cannot_be_a_mask_gives_nan_in_its_own_item_alone(math):
    gpu, boundary = EmulatedGpu(), attention(70, heads=1, head=16, masked=True)
    problem, mask = boundary.problem(4, math), np.ones((4, 70), np.int64)
    mask[0, :69], mask[1], mask[2, 69] = 0, 0, -10000
    x = np.ones(problem.x.shape, problem.x.element)
    inputs, output = (gpu.upload(x), gpu.upload(mask)), gpu.allocate(problem.output.nbytes)
    for candidate in one_of_each_technique(own_candidates(problem, gpu.target)):
        candidate.bind(Site("x", problem, inputs, output, {}, Storage(gpu)))()
        found = gpu.read(output, problem.output)
        assert np.isnan(found[1:3]).all() and np.allclose(found[::3], 1, atol=1e-3)
