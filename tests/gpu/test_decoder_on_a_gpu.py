"""A seeded decoder against transformers, and its boundaries beyond those of test_kernels.py."""

import random
import shutil
from itertools import islice

import numpy as np
import pytest
from support.boundaries import (
    BOUNDARIES,
    UNSCALED_MATHS,
    assert_all_right,
    causal_attention,
    faults,
    projection,
    quantised,
)
from support.gguf_twin import write_gguf
from support.tiny import timings, tune
from support.tiny_decoder import CONFIG, token_ids, write_decoder
from test_kernels import backend_at

import tunebench
from tunebench.devices.interop import is_device_array, to_host
from tunebench.engines.llama_cpp import find_llama_bench
from tunebench.ir import ops
from tunebench.ir.ggml_blocks import BLOCK_TYPES
from tunebench.ir.precision import PRECISIONS

pytestmark = pytest.mark.gpu
SMOLLM2_LAYER = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": False,
}
WITH_RINGS = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14}


@pytest.fixture(scope="module", params=[SMOLLM2_LAYER, WITH_RINGS], ids=["narrow", "wide"])
def upstream(request, tmp_path_factory):
    """Its folder, and its logits as a function of token ids."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIG | request.param, initializer_range=0.05)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(folder := tmp_path_factory.mktemp("decoder"))
    return folder, lambda ids: model(torch.tensor(ids)).logits.numpy()


@pytest.mark.parametrize("math", UNSCALED_MATHS)
@pytest.mark.parametrize("backend", ["cuda", "library"])
def test_logits_and_greedy_tokens_match_transformers(upstream, backend, math):
    backend_at(backend, "auto", math)
    (folder, logits_of), limit = upstream, PRECISIONS[math].model_error
    model = tunebench.load(folder, backend=backend, math=math)
    for batch, length in ((1, 7), (3, 250)):
        tokens = model.generate(token_ids(batch, length), 32, eos_token_id=[])
        wanted = logits_of(tokens)
        assert np.linalg.norm(model(tokens) - wanted) / np.linalg.norm(wanted) < limit

        # A less precise math may take another token, but only one that all but ties with the best.
        choices = wanted[:, length - 1 : -1]
        taken = np.take_along_axis(choices, tokens[:, length:, None], 2)[..., 0]
        assert (choices.max(2) - taken).max() <= (0 if math == "fp32" else 3 * limit * wanted.std())


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_padded_device_arrays_give_what_numpys_do(tmp_path, library):
    module, where = pytest.importorskip(library), {"device": "cuda"} if library == "torch" else {}
    model = tunebench.load(write_decoder(tmp_path), backend="cuda")
    ids, mask = token_ids(3, 6), np.int64(np.arange(6) >= np.array([[0], [5], [2]]))
    theirs = [module.asarray(each, **where) for each in (ids, mask)]
    for call in (
        model,
        lambda ids, mask: model.generate(ids, 9, attention_mask=mask, top_k=5, seed=1),
        lambda ids, mask: list(model.stream(ids, 9, attention_mask=mask))[-1],
    ):
        found = call(*theirs)
        assert type(found) is type(theirs[0])
        assert is_device_array(found)
        np.testing.assert_allclose(to_host(found), call(ids, mask), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "math"),
    [
        *(
            (f"projection {kind}", math)
            for kind in ("gated", "deep with residual", "in whole slabs", "last")
            for math in UNSCALED_MATHS
        ),
        *(
            (name, math)
            for name in BOUNDARIES
            if "quantised proj" in name
            for math in UNSCALED_MATHS
        ),
        ("causal attention", "fp16"),
        ("causal attention", "bf16"),
    ],
)
def test_library(name, math):
    assert_all_right(faults(backend_at("library", "auto", math), BOUNDARIES[name](), 3, math))


@pytest.mark.parametrize("math", UNSCALED_MATHS)
def test_random_shapes(math):
    draw, backend = random.Random(math).randint, backend_at("cuda", "auto", math)
    for _ in range(2):
        groups, head, gated = draw(1, 3), 16 * draw(1, 8), draw(0, 1)
        heads, op = (
            groups * draw(1, 4),
            ops.Linear(draw(1, 300), eps=1e-5, gated=bool(gated), biased=bool(draw(0, 1))),
        )
        for under_test in (
            causal_attention(draw(1, 700), heads, groups, head),
            causal_attention(draw(1, 5000), heads, groups, head, step=True),
            projection(op, (draw(1, 3), draw(1, 700) * 2 ** draw(0, 3)), residual=not gated),
        ):
            found = faults(backend, under_test, draw(1, 3), math, lambda every: islice(every, 2))
            assert_all_right(
                {(under_test.signature(), name): fault for name, fault in found.items()}
            )


@pytest.mark.parametrize("rows", [1, 3, 200])
@pytest.mark.parametrize("kind", BLOCK_TYPES)
@pytest.mark.parametrize("backend", ["cuda", "library"])
def test_a_large_quantised_product(backend, kind, rows):
    made = projection(ops.Linear(2500, eps=1e-5, gated=True, biased=False), (rows, 2304))
    under_test = quantised(made, "weight", (kind, 5000), scaled=True)
    opened = backend_at(backend, "auto", "fp16")
    assert_all_right(faults(opened, under_test, 1, "fp16", lambda every: islice(every, 12)))


@pytest.mark.parametrize("math", UNSCALED_MATHS)
@pytest.mark.parametrize("backend", ["cuda", "library"])
def test_a_quantised_file_gives_what_it_gives_on_the_cpu(upstream, tmp_path, backend, math):
    """Each product of a prompt unpacks into the memory that the one before it read."""
    backend_at(backend, "auto", math)
    path = write_gguf(upstream[0], tmp_path / "m.gguf", "Q4_0")
    model, limit = tunebench.load(path, backend=backend, math=math), PRECISIONS[math].model_error
    for batch, length in ((1, 7), (3, 250)):
        tokens = model.generate(token_ids(batch, length), 32)
        wanted = tunebench.load(path, backend="cpu")(tokens)
        assert np.linalg.norm(model(tokens) - wanted) / np.linalg.norm(wanted) < limit
        choices = wanted[:, length - 1 : -1]
        taken = np.take_along_axis(choices, tokens[:, length:, None], 2)[..., 0]
        assert (choices.max(2) - taken).max() <= 3 * limit * wanted.std()


def test_a_cuda_build_of_llama_bench_is_timed_beside_the_plan(tmp_path):
    if not (shutil.which("llama-bench") and find_llama_bench(None).sees_cuda):
        pytest.skip("needs a CUDA build of llama-bench on the PATH")
    source = write_decoder(tmp_path / "llm")
    model = {"source": str(source), "gguf": str(write_gguf(source, tmp_path / "m.gguf", "F16"))}
    settings = {"backends": ["cuda", "llama-cpp"], "batches": [1], "math": ["fp16"]}
    tune(tmp_path, "-p", "16", "-n", "8", models=[model], candidates=2, threads=4, **settings)

    theirs = timings(tmp_path).filter(backend="llama-cpp")
    assert theirs.select("status", "device_active").rows() == [("ok", "cuda")] * 4
    assert sorted(theirs.drop_nulls("gap")["workload"]) == ["pp16", "tg8"]
    ours = timings(tmp_path).filter(boundary="model", selected=True)
    assert (ours["wall_ms"] > ours["median_ms"]).to_list() == [True] * 2
