"""Well-known repositories, with their real weights, at other sizes than they were exported at.

Together they download 5 GB and take many minutes: `pytest tests/upstream -m slow`.
"""

import numpy as np
import pytest

import tunebench

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("only_our_own")]
TEXTS = ["A short one.", "The quick brown fox jumps over the lazy dog, and then it goes to sleep."]


def text(repository, **more):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, **{"padding": True, "return_tensors": "pt"} | more))


def noise(name, *shape):
    return lambda _: {name: torch.randn(2, *shape)}


def with_decoder(inputs):
    return lambda name: inputs(name) | {"decoder_input_ids": torch.randint(1000, (2, 5))}


def images(*sides):
    return noise("pixel_values", 3, *sides)


def padded_images(repository):
    inputs = images(200, 264)(repository)
    mask = inputs["pixel_values"][:, 0].long().fill_(1)
    mask[0, 150:], mask[1, :, 200:] = 0, 0
    return inputs | {"pixel_mask": mask}


def texts_and_images(repository):
    return {"input_ids": torch.randint(1000, (3, 64))} | images(224, 224)(repository)


SPEECH = noise("input_features", 80, 3000)
HIDDEN = "last_hidden_state"
FAMILIES = [
    ("distilbert/distilbert-base-uncased", "AutoModel", text, HIDDEN),
    ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", None, text, "logits"),
    ("distilbert/distilbert-base-cased-distilled-squad", None, text, "start_logits end_logits"),
    ("sentence-transformers/all-mpnet-base-v2", "AutoModel", text, HIDDEN),
    ("facebook/dinov2-small", None, images(224, 224), HIDDEN),
    ("facebook/detr-resnet-50", None, padded_images, "logits pred_boxes"),
    ("facebook/wav2vec2-base-960h", None, noise("input_values", 20_000), "logits"),
    ("openai-community/gpt2", None, text, "logits"),
    ("openai/whisper-tiny", None, with_decoder(SPEECH), "logits"),
    ("openai/whisper-tiny", "encoder", SPEECH, HIDDEN),
    ("google-t5/t5-small", None, with_decoder(text), "logits"),
    ("google-t5/t5-small", "encoder", text, HIDDEN),
]


def relative_error(got, right):
    return np.linalg.norm(got - right) / np.linalg.norm(right)


@pytest.mark.parametrize(("repository", "part", "inputs_for", "outputs"), FAMILIES)
def test_it_matches_transformers(repository, part, inputs_for, outputs, backend):
    named = transformers.AutoConfig.from_pretrained(repository).architectures[0]
    upstream = getattr(transformers, part if part == "AutoModel" else named)
    upstream = upstream.from_pretrained(repository).float()
    inputs = inputs_for(repository)
    right = (upstream.get_encoder() if part == "encoder" else upstream)(**inputs)

    task = "features" if part == "encoder" else "auto"
    model = tunebench.load(f"hf://{repository}", backend=backend, task=task)
    got = model(**{name: x.numpy() for name, x in inputs.items()})

    got = got if isinstance(got, dict) else {outputs: got}
    assert list(got) == outputs.split()
    for name, y in got.items():
        mask = inputs.get("attention_mask")
        real = mask.numpy() == 1 if mask is not None and mask.shape == y.shape[:2] else ...
        assert y.shape == right[name].shape
        assert relative_error(y[real], right[name].numpy()[real]) < 1e-4
