"""One step of a decoder's attention over a long cache, on the emulator and on a GPU."""

import random

import numpy as np
import pytest
from support.boundaries import GEMMA_LIKE, assert_all_right, causal_attention, faults
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.gguf_twin import write_seeded

from tunebench.backends.base import Site, Storage
from tunebench.backends.cuda import CudaBackend
from tunebench.backends.cuda.attention_step import MMA_STEP
from tunebench.devices.cards import usable_cards
from tunebench.devices.opening import open_device
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir import ops
from tunebench.ir.problem import Layout
from tunebench.plan.file import Step
from tunebench.runtime.language import LanguageModel
from tunebench.runtime.model import CallOptions
from tunebench.runtime.picks import Tuned
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan


def on_tensor_cores(candidates):
    return [each for each in candidates if each.name.startswith(MMA_STEP)]


def random_step(draw, longest):
    groups, options = draw(1, 3), GEMMA_LIKE | {"window": draw(1, longest)} if draw(0, 1) else {}
    shape = groups * draw(1, 12), groups, 32 * draw(1, 8)
    return causal_attention(draw(1, longest), *shape, step=True, **options)


@needs_the_emulator
@pytest.mark.slow
@pytest.mark.parametrize(("tier", "math"), [(75, "fp16"), (80, "fp16"), (80, "bf16")])
def test_random_shapes_on_the_emulator(tier, math):
    rng, backend = random.Random(f"{tier} {math}"), CudaBackend(EmulatedGpu(tier, 24))

    def any_one(candidates):
        return [rng.choice(on_tensor_cores(candidates))]

    for _ in range(3):
        under_test = random_step(rng.randint, 1200)
        assert_all_right(faults(backend, under_test, rng.randint(1, 2), math, any_one))


@pytest.mark.gpu
@pytest.mark.parametrize("math", ["fp16", "bf16"])
def test_every_block_on_a_gpu(math):
    draw, gpu = random.Random(math).randint, open_device(usable_cards()[0])
    if math == "bf16" and gpu.target.tier < 80:
        pytest.skip("needs bf16")
    for longest in 40, 900, 9000, 20000:
        under_test = random_step(draw, longest)
        assert_all_right(faults(CudaBackend(gpu), under_test, draw(1, 3), math, on_tensor_cores))


@pytest.mark.parametrize("name", ["held_cache_t128_r4", f"{MMA_STEP}t256_a1_b1"])
def test_splits_of_no_weight_or_of_nan_join_and_leave_nothing_behind(gpu, name):
    under_test, storage = causal_attention(600, 1, 1, 32, step=True), Storage(gpu)
    problem, value = under_test.problem(1, "fp16"), np.arange(32)
    # The new token matches itself so well that the weights of all others underflow.
    qkv = np.concatenate([np.full(64, 20), value]).astype(np.float16)
    cache = np.random.default_rng(0).standard_normal(problem.inputs[1].shape).astype(np.float16)
    inputs, y = tuple(map(gpu.upload, (qkv, cache, np.array([599])))), gpu.allocate(64)
    (candidate,) = (x for x in CudaBackend(gpu).candidates(problem) if x.name == name)
    launch = candidate.bind(Site("x", problem, inputs, y, under_test.weights, storage))
    (mail,) = (buffer for key, buffer in storage.constants.items() if key[0] == "zeros")

    for first_key, wanted in (np.nan, np.full(32, np.nan)), (1, value):
        cache[0, 0, 0, 0] = first_key
        gpu.write(inputs[1], cache)
        launch()
        np.testing.assert_array_equal(gpu.read(y, problem.output).ravel(), wanted)
        assert not gpu.read(mail, Layout((mail.nbytes // 8,), "int64")).any()


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("tuned_at", "count", "kernel"),
    [(8, 8, "attention_step"), (8000, 8000, "attention_step"), (8, 8000, "attention_step_mma")],
)
def test_only_a_far_longer_generation_leaves_its_pick(tmp_path, tuned_at, count, kernel, is_packed):
    gpu, launched = EmulatedGpu(), []
    gpu.launcher = lambda kernel, *_, **__: lambda: launched.append(kernel.source.stem)
    network = open_network(str(write_seeded(tmp_path, head_dim=32, max_position_embeddings=9000)))
    workload = Workload(generated_tokens=tuned_at)
    names = [x.name for x in network.graph(workload).boundaries if isinstance(x.op, ops.Attention)]
    tuned = {1: Tuned([Step(tuple(names), "cuda", "held_cache_t128_r4", "fp16")], 1.0)}
    backends = OpenBackends(gpu, ["cuda"], refits_products=not is_packed)
    model = LanguageModel([LoadedPlan(network, backends, "fp16", workload, tuned)], CallOptions())
    model._runner._take_generator(1, 1, count)
    assert {each for each in launched if "attention" in each} == {kernel}
