import numpy as np
import pytest

import tunebench
from tunebench.frontends.architectures.sentence_embedding import ACTIVATIONS, POOLS

REASON = "needs the upstream extra"
torch, transformers, library, modules = (
    pytest.importorskip(name, reason=REASON)
    for name in (
        "torch",
        "transformers",
        "sentence_transformers",
        "sentence_transformers.sentence_transformer.modules",
    )
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat.", "query: how many people live in Berlin, and since when?", "It rains today"]


def assert_same(theirs, source, backend):
    ours = tunebench.load(source, backend=backend, task="embedding")
    for texts in (TEXTS, TEXTS[:1]):
        inputs = theirs.tokenizer(texts, padding=True, return_tensors="np")
        np.testing.assert_allclose(ours(**inputs), theirs.encode(texts), atol=2e-5, strict=True)


@pytest.mark.parametrize("name", [MINILM, "intfloat/e5-small-v2"])
def test_published_models(name, backend):
    assert_same(library.SentenceTransformer(name, device="cpu"), f"hf://{name}", backend)


@pytest.fixture
def transformer(tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.BertConfig(num_hidden_layers=1, initializer_range=0.2, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(tmp_path / "bert")
    return modules.Transformer(str(tmp_path / "bert"))


def assert_saved_is_same(folder, backend, *parts, **options):
    theirs = library.SentenceTransformer(modules=list(parts), device="cpu", **options)
    theirs.save(str(folder / "saved"), create_model_card=False)
    assert_same(theirs, folder / "saved", backend)


@pytest.mark.parametrize("side", ["right", "left"])
def test_every_pooling_mode(transformer, side, backend, tmp_path):
    assert set(POOLS) == set(modules.Pooling.POOLING_MODES)
    transformer.tokenizer.padding_side = side
    assert_saved_is_same(tmp_path, backend, transformer, modules.Pooling(32, list(POOLS)[::-1]))


def test_every_activation(transformer, backend, tmp_path):
    layers = [
        modules.Dense(32, 32, bool(n % 2), getattr(torch.nn, name)(), use_residual=True)
        for n, name in enumerate(ACTIVATIONS)
    ]
    assert_saved_is_same(tmp_path, backend, transformer, modules.Pooling(32), *layers)


def test_every_other_module(transformer, backend, tmp_path):
    norm = modules.LayerNorm(20)
    for each in norm.parameters():
        each.uniform_(0.5, 1.5)
    parts = (
        modules.Dense(32, 24, module_input_name="token_embeddings"),
        modules.Normalize("token_embeddings"),
        modules.Pooling(24, "lasttoken", include_prompt=False),
        modules.Dropout(),
        modules.Dense(24, 20, use_residual=True),
        norm,
        modules.Normalize(),
    )
    assert_saved_is_same(tmp_path, backend, transformer, *parts, truncate_dim=9)
