"""Every tensor, key and adapter is used, known to be harmless, or refused by name."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.saved import BERT_CONFIG, bert_tensors, linear, prefixed, save_folder, seeded_tensors
from support.tiny import RESNET_CONFIG, tiny_tensors
from support.tiny_decoder import CONFIG, decoder_tensors

import tunebench
from tunebench.errors import SourceError, UnknownArchitectureError
from tunebench.frontends import open_network

pytestmark = pytest.mark.usefixtures("without_torch")
IDS = np.array([[1, 5, 10, 3]])
QUERY = "encoder.layer.0.attention.self.query"


MODELS = {
    "bert": lambda: (bert_tensors(), BERT_CONFIG),
    "resnet": lambda: (tiny_tensors(), RESNET_CONFIG),
    "llama": lambda: (decoder_tensors(), CONFIG),
    "segmentation": lambda: (seeded_tensors("segmentation"), {}),
    "embedding": lambda: (seeded_tensors("embedding"), {}),
}


def graph_with(folder, model, tensor=None, **settings):
    tensors, config = MODELS[model]()
    extra = {tensor: np.ones((2, 2), np.float32)} if tensor else {}
    return open_network(str(save_folder(folder, tensors | extra, config | settings))).graph()


@pytest.mark.parametrize(
    ("model", "tensor"),
    [
        ("bert", f"{QUERY}.lora_A"),
        ("bert", "encoder.layer.1.output.dense.weight"),
        ("bert", "embeddings.task_type_embeddings.weight"),
        ("bert", "prefix_encoder.embedding.weight"),
        ("resnet", "maxpool.1.filt"),
        ("resnet", "fc.lora_B.weight"),
        ("llama", "model.layers.0.self_attn.q_norm.weight"),
        ("llama", "model.layers.0.self_attn.q_proj.bias"),
        ("llama", "lm_head.bias"),
        ("segmentation", "lstm.weight_ih_l4"),
        ("segmentation", "linear.2.weight"),
        ("embedding", "pool.linear1.weight"),
        ("embedding", "layer1.0.se.fc1.weight"),
    ],
)
def test_a_tensor_that_nothing_reads_is_refused(tmp_path, model, tensor):
    with pytest.raises(SourceError, match=f"holds tensor {re.escape(tensor)}, which") as refusal:
        graph_with(tmp_path, model, tensor)
    assert refusal.type is SourceError


@pytest.mark.parametrize(
    ("model", "tensor"),
    [
        ("bert", "embeddings.position_ids"),
        ("bert", "pooler.dense.weight"),
        ("resnet", "aux_head.1.weight"),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("llama", "v_head.summary.weight"),
        ("segmentation", "onnx::Div_740"),
        ("embedding", "projection.weight"),
    ],
)
def test_harmless_tensors_and_stray_keys_change_nothing(tmp_path, model, tensor):
    strays = {"trained_by": "me", "qkv_bias": False, "downsample_in_first_stage": True}
    with_strays = graph_with(tmp_path / "strays", model, tensor, **strays)
    assert with_strays.structure == graph_with(tmp_path / "clean", model).structure


@pytest.mark.parametrize(
    ("model", "settings", "named"),
    [
        ("bert", {"is_causal": True}, "is_causal: True"),
        ("bert", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("bert", {"per_layer_config": {"0": {"layer_norm_eps": 1}}}, "per_layer_config"),
        ("bert", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ("llama", {"num_key_value_heads": 3}, "4 heads on 3 key-value heads"),
        ("resnet", {"model_args": {"output_stride": 8}}, "model_args with output_stride: 8"),
        ("resnet", {"model_args": {"act_layer": "silu"}}, "act_layer: 'silu'"),
        ("resnet", {"model_args": {"new_in_timm": 1}}, "new_in_timm"),
        ("resnet", {"model_args": {"layers": [2]}}, "layer1.1.conv1.weight is missing"),
        ("resnet", {"model_args": {"layers": "deep"}}, "depths"),
        ("resnet", {"pretrained_cfg": {"global_pool": "attn"}}, "global_pool: 'attn'"),
        ("resnet", {"pretrained_cfg": {"label_offset": 1}}, "label_offset"),
        ("resnet", {"num_classes": 3}, r"expected \[3, 8\]"),
    ],
)
def test_a_key_that_changes_the_network_is_refused(tmp_path, model, settings, named):
    with pytest.raises(SourceError, match=named):
        graph_with(tmp_path, model, **settings)


@pytest.mark.parametrize(
    ("model", "settings", "upstream_runs_it"),
    [
        ("bert", {"hidden_act": "gelu_new"}, True),
        ("bert", {"architectures": ["BertForMultipleChoice"]}, True),
        ("resnet", {"architecture": "resnet50d"}, True),
        ("llama", {"rope_scaling": {"rope_type": "proportional"}}, True),
        ("bert", {"num_attention_heads": 3}, False),
        ("bert", {"hidden_size": "8"}, False),
        ("bert", {"num_hidden_layers": 2}, False),
        ("resnet", {"architecture": None}, False),
        ("llama", {"rope_scaling": "yarn"}, False),
        ("llama", {"num_key_value_heads": 3}, False),
    ],
)
def test_what_is_not_implemented_is_told_from_a_fault(tmp_path, model, settings, upstream_runs_it):
    with pytest.raises(SourceError) as refusal:
        graph_with(tmp_path, model, **settings)
    assert (refusal.type is UnknownArchitectureError) == upstream_runs_it


def test_a_size_that_is_left_to_upstreams_default_is_not_implemented(tmp_path):
    config = {key: value for key, value in BERT_CONFIG.items() if key != "num_attention_heads"}
    with pytest.raises(UnknownArchitectureError, match="default for num_attention_heads"):
        open_network(str(save_folder(tmp_path, bert_tensors(), config))).graph()


RNG = np.random.default_rng(0)
DOWN, UP = (RNG.standard_normal(shape, np.float32) for shape in ((4, 8), (8, 4)))
PAIR = {f"{QUERY}.lora_A.weight": DOWN, f"{QUERY}.lora_B.weight": UP}


def save_adapter(folder, tensors=PAIR, **settings):
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 2, "target_modules": ["query"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(prefixed("base_model.model.", tensors), folder / "adapter_model.safetensors")
    return folder


@pytest.fixture
def base(tmp_path):
    return save_folder(tmp_path / "base", prefixed("bert.", bert_tensors()), BERT_CONFIG)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 0.5),
        ({"use_rslora": True}, 1),
        ({"r": 16, "rank_pattern": {"0.attention.self.query": 4}, "alpha_pattern": {"q.*": 8}}, 2),
    ],
)
def test_an_adapter_is_merged(tmp_path, base, settings, scale):
    merged = bert_tensors()
    merged[f"{QUERY}.weight"] += scale * UP @ DOWN
    wanted = tunebench.load(save_folder(tmp_path, merged, BERT_CONFIG), backend="cpu")(IDS)
    assert not np.allclose(tunebench.load(base, backend="cpu")(IDS), wanted, atol=1e-3)
    adapted = tunebench.load(save_adapter(base, **settings), backend="cpu")
    np.testing.assert_allclose(adapted(IDS), wanted, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"task_type": "TOKEN_CLS"},
        {"auto_mapping": {"base_model_class": "BertForTokenClassification"}},
    ],
)
def test_an_adapter_brings_the_head_that_it_was_trained_with(base, settings):
    save_adapter(base, PAIR | linear("classifier", 3), **settings)
    assert tunebench.load(base, backend="cpu")(IDS).shape == (1, 4, 3)


def test_an_adapter_s_head_of_unknown_kind_is_never_dropped(tmp_path):
    save_folder(tmp_path, bert_tensors(), BERT_CONFIG | {"architectures": ["BertModel"]})
    save_adapter(tmp_path, PAIR | linear("classifier", 3))
    with pytest.raises(SourceError, match="holds a task head"):
        tunebench.load(tmp_path, backend="cpu")
    assert tunebench.load(tmp_path, backend="cpu", task="features")(IDS).shape == (1, 4, 8)


def test_the_identity_of_the_weights_covers_the_adapter(base):
    identities = {open_network(str(base)).checkpoint.identity}
    for tensors, alpha in ((PAIR, 2), (PAIR, 3), ({k: -x for k, x in PAIR.items()}, 3)):
        save_adapter(base, tensors, lora_alpha=alpha)
        identities.add(open_network(str(base)).checkpoint.identity)
    assert len(identities) == 4


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (PAIR, {"use_dora": True}, "use_dora: True.*merge_and_unload"),
        (PAIR, {"peft_type": "IA3"}, "peft_type: 'IA3'"),
        (PAIR, {"init_lora_weights": "pissa"}, "'pissa'"),
        (PAIR, {"new_in_peft": {"a": 1}}, "new_in_peft"),
        (PAIR, {"target_modules": ["value"]}, "not among the targets"),
        (PAIR, {"r": 2}, r"expected \[2, 8\]"),
        (PAIR, {"r": 0}, "does not fit"),
        (PAIR, {"lora_alpha": "8"}, "does not fit"),
        (dict(list(PAIR.items())[:1]), {}, "lora_B"),
        ({k.replace(".0.", ".5."): x for k, x in PAIR.items()}, {}, "layer.5.*no place for"),
        (PAIR | {f"{QUERY}.lora_magnitude_vector": UP}, {}, "magnitude_vector, which"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(base, tensors, settings, message):
    with pytest.raises(SourceError, match=message):
        tunebench.load(save_adapter(base, tensors, **settings), backend="cpu")


@pytest.mark.parametrize(
    ("old", "new", "source", "message"),
    [
        ("adapter_model.safetensors", "adapter_model.bin", "", "a PyTorch pickle"),
        ("adapter_model.safetensors", "gone", "", "adapter_model.safetensors does not exist"),
        ("model.safetensors", "gone", "", "an adapter alone"),
        ("model.safetensors", "merged.safetensors", "merged.safetensors", "may or may not"),
    ],
)
def test_an_adapter_without_its_other_files_is_refused(base, old, new, source, message):
    (save_adapter(base) / old).rename(base / new)
    with pytest.raises(SourceError, match=message):
        open_network(str(base / source))


def test_a_vit_under_the_names_of_transformers_5(tmp_path):
    sizes = {"image_size": 8, "patch_size": 4, "model_type": "vit"}
    old, new = {}, {}
    for saved, in_memory, rows, columns in [
        *(
            (f"attention.attention.{n}", f"attention.{n[0]}_proj", 8, 8)
            for n in ("query", "key", "value")
        ),
        ("attention.output.dense", "attention.o_proj", 8, 8),
        ("intermediate.dense", "mlp.fc1", 16, 8),
        ("output.dense", "mlp.fc2", 8, 16),
        *((name, name, 8, None) for name in ("layernorm_before", "layernorm_after")),
    ]:
        for part, shape in (("weight", (rows, columns) if columns else rows), ("bias", rows)):
            values = RNG.standard_normal(shape, np.float32)
            old[f"encoder.layer.0.{saved}.{part}"] = new[f"layers.0.{in_memory}.{part}"] = values
    rest = {
        name: RNG.standard_normal(shape, np.float32)
        for name, shape in {
            "embeddings.cls_token": (1, 1, 8),
            "embeddings.position_embeddings": (1, 5, 8),
            "embeddings.patch_embeddings.projection.weight": (8, 3, 4, 4),
            "embeddings.patch_embeddings.projection.bias": 8,
            "layernorm.weight": 8,
            "layernorm.bias": 8,
        }.items()
    }
    pixels = RNG.standard_normal((1, 3, 8, 8), np.float32)
    folders = (save_folder(tmp_path, rest | each, BERT_CONFIG | sizes) for each in (old, new))
    np.testing.assert_array_equal(*(tunebench.load(f, backend="cpu")(pixels) for f in folders))
