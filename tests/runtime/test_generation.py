"""Sampling, prompts of unlike lengths and streams, on the CPU, the emulator and a GPU."""

from contextlib import nullcontext
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from support.doubles.emulator import EmulatedGpu
from support.gguf_twin import write_seeded
from support.tiny_decoder import token_ids, write_decoder

import tunebench
from tunebench.backends.cuda.sampling import token_chooser
from tunebench.devices.base import Queue
from tunebench.devices.cpu import Cpu
from tunebench.frontends import open_network
from tunebench.ir.problem import Layout
from tunebench.ir.sampling import NO_TOKEN, SAMPLING, next_token
from tunebench.runtime.generation import GenerationRunner
from tunebench.runtime.generator import Generator
from tunebench.runtime.language import LanguageModel
from tunebench.runtime.model import CallOptions
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan

SAMPLED = {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "seed": 7, "repetition_penalty": 1.2}
MASK = np.arange(6) >= np.array([[0], [5], [2]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def model(folder):
    return tunebench.load(folder, backend="cpu")


def test_a_padded_prompt_goes_on_as_it_would_alone(model):
    ids = token_ids(3, 6)
    for mask in MASK, MASK[:, ::-1]:
        tokens = model.generate(
            np.where(mask, ids, -1), 9, attention_mask=mask, repetition_penalty=2
        )
        for row, kept, got in zip(ids, mask, tokens, strict=True):
            alone = model.generate([row[kept]], 9, repetition_penalty=2)
            assert got[6:].tolist() == alone[0, -9:].tolist()


def test_on_a_gpu_prompts_of_many_lengths_share_a_few_programs(folder, model, monkeypatch):
    rounding, bound = tunebench.load(folder, backend="cpu"), []
    runner = next(x for x in vars(rounding).values() if isinstance(x, GenerationRunner))
    runner._device = SimpleNamespace(kind="cuda", in_use=nullcontext, main_queue=Cpu().main_queue)
    prompts = [token_ids(2, length) for length in (70, 1, 16, 9, 17, 80, 3, 30, 590)]
    wanted, assemble = [model.generate(ids, 4, **SAMPLED) for ids in prompts], Generator._assemble

    def watched(self, planned, ids):
        bound.append(planned[0].inputs[0].shape[0])
        return assemble(self, planned, ids)

    monkeypatch.setattr(Generator, "_assemble", watched)
    for ids, tokens in zip(prompts, wanted, strict=True):
        np.testing.assert_array_equal(rounding.generate(ids, 4, **SAMPLED), tokens)
    assert bound == [256, 80, 16, 32, 593, 593]  # Each cache's step comes before its prompts.


def test_a_seed_decides_the_draws_however_the_batch_is_split(model):
    ids = token_ids(1, 4).repeat(20, 0)
    tokens = model.generate(ids, 8, **SAMPLED)

    assert model.last_call.batches > 1
    assert len(np.unique(tokens, axis=0)) == 20
    np.testing.assert_array_equal(model.generate(ids[:3], 8, **SAMPLED), tokens[:3])
    for other in 8, None:
        assert (model.generate(ids, 8, **SAMPLED | {"seed": other}) != tokens).any()


@pytest.mark.parametrize("only", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"seed": 3}])
def test_settings_that_leave_one_token_are_greedy(model, only):
    ids = token_ids(2, 4)
    np.testing.assert_array_equal(model.generate(ids, 8, **only), model.generate(ids, 8))


def test_streams_give_what_generate_does_whatever_comes_between(model):
    ids, given = token_ids(3, 6), {"attention_mask": MASK, **SAMPLED}
    given["eos_token_id"] = model.generate(ids, 12, **given)[[0, 1, 2], [8, 10, 13]]
    wanted = model.generate(ids, 12, **given)[:, 6:]
    next(model.stream(ids, 5))  # Dropped part way.
    got = []
    for first, second in zip(*(model.stream(ids, 12, **given) for _ in range(2)), strict=True):
        model.generate(token_ids(3, 5), 3), model(ids)
        got.append(first)
        np.testing.assert_array_equal(first, second)

    assert wanted.shape[1] < 12
    np.testing.assert_array_equal(np.transpose(got), wanted, strict=True)


def test_a_caller_may_change_what_a_stream_gave_it(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    scaling = {"type": "longrope", "original_max_position_embeddings": 8, **factors}
    model = tunebench.load(write_decoder(tmp_path, rope_scaling=scaling), backend="cpu")
    ids, got = token_ids(1, 4), []
    for tokens in model.stream(ids, 12):  # Past 8 tokens, the earlier ones fill the cache again.
        got += tokens.tolist()
        tokens.fill(0)
    assert got == model.generate(ids, 12)[0, 4:].tolist()


def test_a_repeated_request_plans_and_binds_nothing_again(model, monkeypatch):
    ids = token_ids(2, 5)
    wanted = model.generate(ids, 4)
    for module in "generation", "batching", "program":
        monkeypatch.delattr(f"tunebench.runtime.{module}.place_tensors")
    np.testing.assert_array_equal(model.generate(ids, 4), wanted)


def test_a_long_generation_does_not_shrink_the_batches_that_follow(folder):
    model = tunebench.load(folder, backend="cpu", batch_bytes=700_000)
    wanted = list(model.stream(token_ids(4, 3), 2))
    next(model.stream(token_ids(1, 3), 500))
    np.testing.assert_array_equal(list(model.stream(token_ids(4, 3), 2)), wanted)


def test_calls_wait_for_the_steps_that_an_interrupt_leaves_queued(model, monkeypatch):
    def interrupt(*_):
        monkeypatch.setattr(Queue, "set", lambda _, mark: marks.append(mark))
        raise KeyboardInterrupt

    marks = []
    monkeypatch.setattr("tunebench.runtime.generator.Generator.take", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.generate(token_ids(1, 3), 2)
    assert marks == [model._sizes.executables.done]


def test_a_gpu_holds_each_matrix_once_for_steps_and_prompts_of_every_length(tmp_path):
    gpu, network = EmulatedGpu(), open_network(str(write_seeded(tmp_path, intermediate_size=128)))
    gpu.launcher = lambda *_, **__: lambda: None
    model = LanguageModel([LoadedPlan(network, OpenBackends(gpu, ["cuda"]), "fp16")], CallOptions())
    held = []
    for length in 1, 20, 300:
        model(token_ids(1, length))
        constants = model._sizes.executables.storage.constants
        held.append(sum(x.nbytes for (name, *_), x in constants.items() if "_proj" in name))
    assert held[-1] < 1.1 * held[0]


@pytest.mark.parametrize(
    "vocabulary", [300, *(pytest.param(n, marks=pytest.mark.slow) for n in (7, 9000, 70_000))]
)
def test_the_kernel_chooses_as_the_formula_does(gpu, vocabulary):
    rng, capacity = np.random.default_rng(0), 9
    every = [*product([0, 1, 5], [0, 0.5, 1], [0, 0.7, 30], [1, 1.5])]
    sampling = np.array([(rng.integers(1 << 63), 3, *each) for each in every], SAMPLING)
    logits = rng.standard_normal((len(every), vocabulary), np.float32) * 3
    logits[::2] = logits[::2].round()  # Ties.
    logits[[1, 2, 3], 5] = np.nan, np.inf, -np.inf
    tokens = rng.integers(vocabulary, size=(len(every), capacity))
    tokens[:, 0], tokens[:, 1] = logits.argmax(1), logits.argmax(1)
    positions = rng.integers(2, capacity, len(every))
    chosen = np.full((capacity, len(every)), -9)
    with gpu.in_use():
        buffers = [gpu.upload(each) for each in (logits, sampling, tokens, positions, chosen)]
        token_chooser(gpu, len(every), vocabulary, capacity, *buffers)()
        pairs = zip(buffers[2:], (tokens, positions, chosen), strict=True)
        got = [gpu.read(buffer, Layout(like.shape, "int64")) for buffer, like in pairs]

    for item, place in enumerate(positions + 1):
        token = next_token(logits[item], tokens[item, :place], sampling[item])
        tokens[item, place : place + 1] = chosen[place - 3, item] = token
        assert (token == NO_TOKEN) == (item in (1, 2, 3))
    for found, wanted in zip(got, (tokens, positions + 1, chosen), strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, {"attention_mask": MASK, **SAMPLED}])
def test_our_kernels_generate_what_the_cpu_does(gpu, folder, model, given):
    backends, ids = OpenBackends(gpu, ["cuda"]), token_ids(3, 6)
    ours = LanguageModel([LoadedPlan(open_network(str(folder)), backends, "fp32")], CallOptions())
    given = given | {"eos_token_id": model.generate(ids, 12, **given)[[0, 1, 2], [7, 12, 15]]}
    np.testing.assert_array_equal(ours.generate(ids, 12, **given), model.generate(ids, 12, **given))


@pytest.mark.parametrize(("count", "after_each_look"), [(1, [1]), (5, [5, 5]), (10, [8, 10, 10])])
def test_a_gpu_is_a_stride_ahead_of_the_host_and_never_past_the_request(
    folder, monkeypatch, count, after_each_look
):
    gpu, launched, chosen, take = EmulatedGpu(), [], [], Generator.take
    gpu.launcher = lambda kernel, *_, **__: lambda: launched.append(kernel.source.stem)
    gpu.fill = lambda buffer, _: Cpu.fill(gpu, buffer, 0)  # So that every token is 0.

    def watched(*given):
        tokens = take(*given)
        chosen.append(launched.count("choose_token"))
        return tokens

    monkeypatch.setattr(Generator, "take", watched)
    plan = LoadedPlan(open_network(str(folder)), OpenBackends(gpu, ["cuda"]), "fp32")
    LanguageModel([plan], CallOptions()).generate(token_ids(1, 3), count, eos_token_id=1)
    assert chosen == after_each_look
