"""Small seeded checkpoints of families that have no architecture of ours."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.doubles.host_as_device import DeviceArray, take_device_arrays
from support.tiny import run, timings, tune

import tunebench
from tunebench import errors

torch, timm, transformers, peft = map(
    pytest.importorskip, ("torch", "timm", "transformers", "peft")
)
IDS = np.array([[5, 6, 7, 8, 9, 2, 0], [11, 12, 5, 2, 0, 0, 0], [4, 4, 4, 4, 4, 4, 2]])
TEXT = {"input_ids": IDS, "attention_mask": (IDS > 0).astype(np.int64)}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = SMALL | {"vocab_size": 32, "intermediate_size": 24}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 32}


@pytest.fixture
def exports(monkeypatch):
    """Exports in this process, which has imported PyTorch already. Gives a list of them."""
    from tunebench.frontends.pytorch.__main__ import main

    def export(checkpoint, _why, output):
        made.append(checkpoint.origin)
        main(checkpoint.origin, str(output), checkpoint.with_head, dict(checkpoint.config))

    made = []
    monkeypatch.setattr("tunebench.frontends.pytorch.exported_checkpoints._export", export)
    return made


def saved(folder, name, **settings):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings)).eval()
    model.save_pretrained(folder)
    return model


def upstream(model, inputs):
    return model(**{name: torch.as_tensor(x) for name, x in inputs.items()})


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_close(got, right):
    assert got.shape == right.shape
    assert np.linalg.norm(got - right.numpy()) < 1e-4 * np.linalg.norm(right)


@pytest.mark.parametrize(
    ("name", "settings", "inputs"),
    [
        ("DistilBertForSequenceClassification", WORDS | {"hidden_dim": 24}, TEXT),
        ("AlbertForSequenceClassification", WORDS, TEXT | {"token_type_ids": IDS % 2}),
        ("BertForSequenceClassification", WORDS | {"hidden_act": "relu"}, TEXT),
        ("ElectraForMultipleChoice", WORDS, {name: x[None] for name, x in TEXT.items()}),
        ("DebertaV2ForTokenClassification", WORDS, TEXT | {"token_type_ids": IDS % 2}),
        (
            "ASTForAudioClassification",
            SMALL | {"max_length": 30, "num_mel_bins": 20},
            {"input_values": noise(2, 30, 20)},
        ),
        ("GPT2LMHeadModel", WORDS, {"input_ids": IDS}),
        ("T5ForConditionalGeneration", T5, TEXT | {"decoder_input_ids": IDS[:, :1]}),
        (
            "Dinov2ForImageClassification",
            SMALL | {"image_size": 32, "patch_size": 8},
            {"pixel_values": noise(2, 3, 24, 40)},
        ),
    ],
)
def test_logits_match_at_other_sizes(tmp_path, exports, backend, name, settings, inputs):
    model = saved(tmp_path, name, **settings)
    got = tunebench.load(tmp_path, backend=backend)(**inputs)
    assert_close(got, upstream(model, inputs).logits)


def test_the_features_of_an_encoder_and_decoder_are_the_encoders(tmp_path, exports):
    model, inputs = saved(tmp_path, "T5ForConditionalGeneration", **T5), {"input_ids": IDS}
    got = tunebench.load(tmp_path, backend="cpu", task="features")(IDS)
    assert_close(got, upstream(model.get_encoder(), inputs)[0])


def on_device_arrays(folder, task, inputs):
    """Its output, and whether this length went without an import."""
    model = tunebench.load(folder, backend="cpu", task=task)
    take_device_arrays(model, model._device)
    found = model(**{name: x.view(DeviceArray) for name, x in inputs.items()})
    (call,) = model._calls.values()
    return np.asarray(found), len(call.graph.inputs) > len(inputs)


def test_a_classifier_on_device_arrays_is_not_imported_at_their_length(tmp_path, exports):
    model = saved(tmp_path, "DistilBertForSequenceClassification", **WORDS, hidden_dim=24)
    found, is_shortened = on_device_arrays(tmp_path, "auto", TEXT)
    assert is_shortened
    assert_close(found, upstream(model, TEXT).logits)


@pytest.mark.parametrize("name", ["MPNetModel", "Qwen2Model", "DistilBertModel"])
def test_a_sentence_transformers_folder_of_another_family_gives_its_vector(tmp_path, exports, name):
    model = saved(tmp_path, name, **WORDS, num_key_value_heads=1)
    pooling = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
    first = {"path": "", "type": "sentence_transformers.models.Transformer"}
    (tmp_path / "modules.json").write_text(json.dumps([first, pooling]))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')

    mask = torch.as_tensor(TEXT["attention_mask"])[..., None]
    right = (upstream(model, TEXT)[0] * mask).sum(1) / mask.sum(1)
    assert_close(tunebench.load(tmp_path, backend="cpu", task="embedding")(**TEXT), right)
    found, is_shortened = on_device_arrays(tmp_path, "embedding", TEXT)
    assert is_shortened == (name == "DistilBertModel")
    assert_close(found, right)


def test_a_timm_model_with_its_arguments_or_with_only_its_name(tmp_path, exports):
    arguments = {"channels": [8, 8, 8, 8], "output_stride": 16, "in_chans": 1}
    dilated = timm.create_model("resnet10t", num_classes=3, **arguments).eval()
    timm.models.save_for_hf(dilated, tmp_path / "a", model_args=arguments, safe_serialization=True)
    bare = timm.create_model("test_efficientnet", num_classes=3).eval()
    save_file({n: x.numpy() for n, x in bare.state_dict().items()}, tmp_path / "b.safetensors")

    x = noise(2, 1, 70, 90)
    assert_close(tunebench.load(tmp_path / "a", backend="cpu")(x), dilated(torch.as_tensor(x)))
    model = tunebench.load(
        tmp_path / "b.safetensors", backend="cpu", architecture="test_efficientnet"
    )
    assert_close(model(x.repeat(3, 1)), bare(torch.as_tensor(x.repeat(3, 1))))


def test_an_adapter_is_merged_and_has_its_own_export(tmp_path, exports):
    model = saved(tmp_path, "MPNetForSequenceClassification", **WORDS)
    before = tunebench.load(tmp_path, backend="cpu")(**TEXT)
    lora = peft.LoraConfig(target_modules=["v"], init_lora_weights=False, task_type="SEQ_CLS")
    adapted = peft.get_peft_model(model, lora).eval()
    adapted.save_pretrained(tmp_path)

    after = tunebench.load(tmp_path, backend="cpu")(**TEXT)
    assert_close(after, upstream(adapted, TEXT).logits)
    assert not np.allclose(after, before)


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({"encoder.layer.0.output.dense.weight": None}, {}, "output.dense.weight is missing"),
        ({"encoder.layer.0.output.lora_A.weight": noise(2, 2)}, {}, "lora_A.weight, which"),
        ({"classifier.weight": noise(2, 16)}, {"architectures": None}, "holds a task head"),
        ({}, {"hidden_size": 32}, r"has shape \[\d+\], expected \[32\]"),
        ({}, {"architectures": ["pipeline"]}, "a pipeline model, which transformers"),
        ({}, {"model_type": "unheard_of"}, "a unheard_of model, which transformers"),
        ({}, {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
    ],
)
def test_what_upstream_would_guess_at_is_refused(tmp_path, exports, tensors, config, cause):
    saved(tmp_path, "MPNetModel", **WORDS)
    weights, file = tmp_path / "model.safetensors", tmp_path / "config.json"
    save_file({n: x for n, x in (load_file(weights) | tensors).items() if x is not None}, weights)
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with pytest.raises(errors.SourceError, match=cause):
        tunebench.load(tmp_path, backend="cpu")


LOAD = """
import sys, tunebench
print(tunebench.load(".", "../results", strict=True)([[5, 6, 7]]).shape, "torch" in sys.modules)
"""


def test_it_is_tuned_beside_upstream_and_then_loads_without_pytorch(tmp_path, backend):
    saved(folder := tmp_path / "mpnet", "MPNetModel", **WORDS)
    (folder / "torch.py").write_text("raise SystemExit('The repository has run its code.')")
    exported = run(sys.executable, "-P", "-m", "tunebench", "inspect", ".", cwd=folder)
    assert "Exporting" in exported.stderr
    assert exported.returncode == 0, exported.stderr

    model = {"source": str(folder), "sequence_length": 8}
    settings = {"backends": [backend, "torch"], "batches": [2], "math": ["fp32"]}
    tune(tmp_path, models=[model], **settings)
    rows = timings(tmp_path).filter(boundary="model", status="ok")
    assert set(rows["backend"]) == {"plan", "torch"}
    loaded = run(sys.executable, "-P", "-c", LOAD, cwd=folder)
    assert loaded.stdout.strip() == "(1, 3, 16) False", loaded.stderr
