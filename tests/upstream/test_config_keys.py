"""Changes each key that upstream knows, in turn. We must give its output, or refuse.

The keys are found in the installed libraries, so a new one fails here until it is accounted for.
"""

import inspect
import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import fields
from functools import partial

import numpy as np
import pytest

import tunebench
from tunebench.errors import SourceError

torch, timm, transformers, peft, safetensors_torch = (
    pytest.importorskip(name, reason="needs the upstream extra")
    for name in ("torch", "timm", "transformers", "peft", "safetensors.torch")
)
pytestmark = pytest.mark.filterwarnings("ignore")  # Most of these configs are odd.


@pytest.fixture(autouse=True)
def _our_own_architectures_alone(monkeypatch):
    monkeypatch.setattr("tunebench.frontends._why_exported", lambda *_: None)


IDS = np.array([[5, 6, 7, 1, 9, 10, 3, 2, 4, 8], [11, 12, 5, 5, 2, 13, 14, 15, 7, 6]])
PIXELS = np.random.default_rng(0).standard_normal((2, 3, 64, 64), np.float32)
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
SMALL |= {"num_hidden_layers": 2}
TEXT = SMALL | {"vocab_size": 32, "max_position_embeddings": 64}
DECODER = TEXT | {"num_key_value_heads": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 100.0}
VIT = SMALL | {"image_size": 64, "patch_size": 32}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]}
MODELS = {
    "BertForSequenceClassification": TEXT,
    "RobertaForTokenClassification": TEXT,
    "XLMRobertaModel": TEXT,
    "ViTForImageClassification": VIT,
    "ResNetForImageClassification": RESNET,
    "LlamaForCausalLM": DECODER | {"rope_parameters": LLAMA3},
    "MistralForCausalLM": DECODER | {"sliding_window": None},
    "Qwen2Model": DECODER | {"sliding_window": 3, "max_window_layers": 0},
}
OTHER_HEADS = {
    **dict.fromkeys(("BertForTokenClassification", "BertForQuestionAnswering"), TEXT),
    **dict.fromkeys(("RobertaForSequenceClassification", "RobertaForQuestionAnswering"), TEXT),
    "XLMRobertaForSequenceClassification": TEXT | {"num_labels": 1},
    "ViTModel": VIT,
    "ResNetModel": RESNET,
    **dict.fromkeys(("LlamaModel", "Qwen2ForCausalLM"), DECODER),
}
# Values that a key's type does not suggest.
VALUES = {
    "hidden_act": ["relu", "silu", "gelu_new", "gelu_python"],
    "layer_type": ["basic"],
    "layer_types": [["sliding_attention", "full_attention"]],
    "id2label": [{}],
    "num_labels": [0],
    "rope_scaling": [{"type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 2.0}],
    "rope_type": ["default", "linear", "dynamic"],
    "low_freq_factor": [2.0, 8.0],
    "partial_rotary_factor": [0.5],
    "per_layer_config": [{"0": {"rms_norm_eps": 0.5, "layer_norm_eps": 0.5}}],
    "attn_implementation": ["eager"],
    "global_pool": ["max", "avgmax", "catavgmax", "fast", "fast_max", ""],
    "num_classes": [0, 3],
    "output_stride": [16],
    "stem_type": ["deep"],
    "act_layer": ["relu", "silu"],
    "aa_layer": ["avg", "blur"],
    "norm_layer": ["batchnorm2d", "groupnorm1"],
    "block_args": [{"attn_layer": "se"}],
    "init_lora_weights": [True, "gaussian", "pissa", "olora"],
    "target_modules": [["query"], ".*value"],
    "exclude_modules": [["value"]],
    "rank_pattern": [{"value": 2}],
    "alpha_pattern": [{"value": 1}, {r"1\.attention\.self\.query": 20}],
    "layers_to_transform": [[1], 0],
    "layer_replication": [[[0, 2], [1, 2]]],
}


def other_values(key, value):
    if key in VALUES:
        return VALUES[key]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2, value + 1]
    if isinstance(value, float):
        return [value / 2 + 0.25]
    if isinstance(value, list | tuple) and value and isinstance(value[0], int):
        return [[max(1, each // 2) for each in value]]
    return [] if isinstance(value, str | dict) else [True, False, 3]


def changes(config, keys):
    """Each is a key with its new value, and the whole config."""
    for key in sorted({*keys, *config}):
        for value in other_values(key, config.get(key)):
            yield f"{key}: {value}", config | {key: value}
        if key in config:
            yield f"no {key}", {name: x for name, x in config.items() if name != key}
        if key == "rope_parameters" and config.get(key):
            for change, nested in changes(config[key], ["partial_rotary_factor"]):
                yield f"{key}.{change}", config | {key: nested}


def seeded(model):
    """Its own start leaves norms and biases idle."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            scales = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
            tensor.uniform_(*(0.5, 1.5) if scales else (-0.4, 0.4))
    return model.eval()


def built(name):
    kind = getattr(transformers, name)
    return seeded(kind(kind.config_class(**deepcopy((MODELS | OTHER_HEADS)[name]))))


def input_of(model):
    return IDS if model.main_input_name == "input_ids" else PIXELS


def output_of(model):
    result = model(torch.tensor(input_of(model)), return_dict=True)
    if "start_logits" in result:
        return np.stack([result.start_logits, result.end_logits])
    return result["logits" if "logits" in result else "last_hidden_state"].numpy()


def our_output(folder, x, **settings):
    output = tunebench.load(folder, backend="cpu", **settings)(x)
    return np.stack(list(output.values())) if isinstance(output, dict) else output


def agree(ours, theirs):
    distance = np.linalg.norm(ours - theirs) if ours.shape == theirs.shape else np.inf
    return distance <= 1e-4 * np.linalg.norm(theirs)


def assert_right_or_refused(file, variants, ours, theirs):
    """A config that upstream cannot run has no right answer."""
    plain = theirs()
    assert agree(ours(), plain)
    wrong, compared = [], 0
    for change, config in variants:
        file.write_text(json.dumps(config))
        try:
            output = ours()
        except (SourceError, tunebench.errors.InputError):
            continue
        with suppress(Exception):
            wrong += [change] * (not agree(output, theirs()))
            compared += 1
    assert wrong == []
    assert compared > 10


def keys_that_are_read(kind, run, monkeypatch):
    """Those that upstream looks for in a config, whether or not its class declares them."""
    asked, look_up = set(), kind.__getattribute__

    def spy(config, key):
        asked.add(key)
        return look_up(config, key)

    with monkeypatch.context() as patch:
        patch.setattr(kind, "__getattribute__", spy)
        run()
    declared = {field.name for field in fields(kind)}
    return declared | {key for key in asked if not (key.startswith("_") or hasattr(kind, key))}


@pytest.mark.parametrize("name", MODELS)
def test_each_key_of_a_transformers_config(tmp_path, monkeypatch, name):
    model, file = built(name), tmp_path / "config.json"
    model.save_pretrained(tmp_path)

    def theirs():
        return output_of(type(model).from_pretrained(tmp_path))

    keys = keys_that_are_read(model.config_class, theirs, monkeypatch)
    keys |= {"num_labels", "per_layer_config", "attn_implementation", "rope_scaling", "rope_theta"}
    keys |= {"use_sliding_window", "qkv_bias", "attention_bias"}  # Other families' keys.
    config = json.loads(file.read_text())
    config.pop("layer_types", None)  # Which would override the keys that it derives from.
    ours = partial(our_output, tmp_path, input_of(model))
    assert_right_or_refused(file, changes(config, keys), ours, theirs)


@pytest.mark.parametrize("name", MODELS | OTHER_HEADS)
def test_each_head_as_it_is_saved_and_as_a_state_dict(tmp_path, name):
    model = built(name)
    model.save_pretrained(tmp_path)
    assert agree(our_output(tmp_path, input_of(model)), output_of(model))
    safetensors_torch.save_model(model, tmp_path / "model.safetensors")
    assert agree(our_output(tmp_path, input_of(model)), output_of(model))
    features = our_output(tmp_path, input_of(model), task="features")
    assert agree(features, output_of(model.base_model))


@pytest.mark.parametrize("section", ["model_args", "pretrained_cfg"])
def test_each_key_of_a_timm_config(tmp_path, section):
    model = seeded(timm.create_model("resnet18", channels=(8, 8, 16, 16), num_classes=5))
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    file = tmp_path / "config.json"
    config = json.loads(file.read_text())
    del config["global_pool"]
    usual = {
        "model_args": {
            key: parameter.default
            for key, parameter in inspect.signature(timm.models.ResNet).parameters.items()
            if isinstance(parameter.default, int | float | str | None)
        }
        | {"layers": [2, 2, 2, 2], "act_layer": None, "norm_layer": None},
        "pretrained_cfg": timm.models.PretrainedCfg().to_dict(),
    }[section]
    variants = (
        (f"{key}: {value}", config | {section: config[section] | {key: value}})
        for key in usual
        for value in other_values(key, (usual | config[section])[key])
    )

    def theirs():
        loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
        return loaded(torch.tensor(PIXELS)).numpy()

    assert_right_or_refused(file, variants, partial(our_output, tmp_path, PIXELS), theirs)


def save_with_adapter(folder, name, config=None, **settings):
    """Gives the adapted model."""
    model = built(name)
    model.config.update(config or {})
    model.tie_weights()
    model.save_pretrained(folder)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.uniform_(-0.4, 0.4)
    adapted.save_pretrained(folder)
    return adapted.eval()


def test_each_key_of_an_adapters_config(tmp_path):
    save_with_adapter(tmp_path, "XLMRobertaModel", target_modules=["query", "value"])
    file = tmp_path / "adapter_config.json"
    assert_right_or_refused(
        file,
        changes(json.loads(file.read_text()), [field.name for field in fields(peft.LoraConfig)]),
        partial(our_output, tmp_path, IDS),
        lambda: output_of(transformers.AutoModel.from_pretrained(tmp_path)),
    )


TIED = {"config": {"tie_word_embeddings": True}}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BertForSequenceClassification", {"task_type": "SEQ_CLS", "bias": "all"}),
        ("XLMRobertaModel", {"target_modules": ["word_embeddings", "dense"], "use_rslora": True}),
        ("XLMRobertaModel", {"rank_pattern": {"value": 2}, "layers_to_transform": [1]}),
        ("ViTForImageClassification", {"target_modules": ["q_proj", "fc2", "projection"]}),
        ("ResNetForImageClassification", {"target_modules": ["convolution"]}),
        ("LlamaForCausalLM", {"target_modules": "all-linear", "fan_in_fan_out": True}),
        ("LlamaForCausalLM", {"target_modules": ["embed_tokens", "k_proj"], **TIED}),
        ("LlamaForCausalLM", {"target_modules": ["lm_head"], **TIED}),
        ("LlamaForCausalLM", {"modules_to_save": ["lm_head", "norm"], **TIED}),
        ("LlamaForCausalLM", {"modules_to_save": ["embed_tokens"], **TIED}),
    ],
)
def test_adapters_that_peft_saved(tmp_path, name, settings):
    adapted = save_with_adapter(tmp_path, name, **settings)
    assert agree(our_output(tmp_path, input_of(adapted)), output_of(adapted))


GENERATION_VALUES = {
    **{
        key: [[7], [16, 29]] for key in ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")
    },
    **{
        key: [1.5] for key in ("repetition_penalty", "encoder_repetition_penalty", "guidance_scale")
    },
    "bad_words_ids": [[[7]]],
    "sequence_bias": [[[[7], 9.0]]],
    "exponential_decay_length_penalty": [[1, 2.0]],
}


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_each_key_of_a_generation_config(tmp_path, name):
    model, file = built("MistralForCausalLM"), tmp_path / name
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    free = model.generate(torch.tensor(IDS), max_new_tokens=8, eos_token_id=None)
    config = json.loads(file.read_text()) if file.exists() else {}
    config |= {"eos_token_id": [int(free[1, -3]), int(free[0, -6])], "pad_token_id": 0}
    file.write_text(json.dumps(config))
    variants = (
        (f"{key}: {value}", config | {key: value})
        for key in transformers.GenerationConfig().to_dict()
        for value in GENERATION_VALUES.get(key, [3]) + [None] * (key in config)
    )

    def theirs():
        ids, loaded = torch.tensor(IDS), type(model).from_pretrained(tmp_path)
        greedy = {"do_sample": False, "max_new_tokens": 8, "return_dict_in_generate": False}
        return loaded.generate(ids, attention_mask=torch.ones_like(ids), **greedy).numpy()

    def ours():
        return tunebench.load(tmp_path, backend="cpu").generate(IDS, 8)

    assert_right_or_refused(file, variants, ours, theirs)
