"""Decoders against transformers, and PyTorch's runs of their workloads."""

import json
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
from support.tiny_decoder import CONFIG, token_ids

import tunebench
from tunebench.devices.cpu import Cpu
from tunebench.engines.base import Commission
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir.precision import PRECISIONS
from tunebench.ir.sampling import SAMPLING, next_token
from tunebench.measure.case import Case
from tunebench.measure.oracle import Oracle

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "factor": 6.0,
    "original_max_position_embeddings": 100,
    "beta_fast": 8,
    "beta_slow": 2,
    "mscale": 1.5,
    "mscale_all_dim": 0.5,
    "truncate": False,
}
GEMMA3 = {
    "model_type": "gemma3_text",
    "head_dim": 32,
    "sliding_window": 11,
    "sliding_window_pattern": 2,
    "rope_theta": 1e5,
    "rope_local_base_freq": 50.0,
}
NO_TOKENS = {"pad_token_id": None, "eos_token_id": None}


def long_rope(first_context):
    factors = {"short_factor": [1, 1.1, 1.2, 1.4], "long_factor": [1.5, 2, 4, 9]}
    return NO_TOKENS | {
        "model_type": "phi3",
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": first_context,
        "rope_scaling": {"type": "longrope", **factors},
    }


VARIETIES = {
    "plain": {},
    "tied, with wide heads": {"tie_word_embeddings": True, "head_dim": 32},
    "biased, with no groups": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama3 rope": {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500000.0},
    "linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "mistral": {"model_type": "mistral", "sliding_window": None, "num_key_value_heads": 1},
    "qwen2": {"model_type": "qwen2"},
    "mistral with a window": {"model_type": "mistral", "sliding_window": 9},
    "qwen2 with a window in one layer": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 80,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 48, "attention_bias": True},
    "qwen3 with yarn past its stated context": {
        "model_type": "qwen3",
        "head_dim": 32,
        "max_position_embeddings": 64,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0},
    },
    "yarn in full": {"rope_scaling": YARN_ROPE},
    "dynamic rope": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "phi3": {"model_type": "phi3", "sliding_window": 20, "partial_rotary_factor": 0.75} | NO_TOKENS,
    "phi3 that names its own code, as on the Hub": {
        "model_type": "phi3",
        "auto_map": {
            "AutoConfig": "configuration_phi3.Phi3Config",
            "AutoModelForCausalLM": "microsoft/Phi-3-mini--modeling_phi3.Phi3ForCausalLM",
        },
        **NO_TOKENS,
    },
    "phi3 that outgrows its first context": long_rope(85),
    "phi3 past its first context": long_rope(40),
    "gemma": {"model_type": "gemma", "head_dim": 256},
    "gemma2": {
        "model_type": "gemma2",
        "head_dim": 16,
        "sliding_window": 7,
        "query_pre_attn_scalar": 3,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 1.5,
    },
    "gemma3": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
NOT_CAUSAL = {
    "llama": {"is_causal": False},
    "mistral": {"model_type": "mistral", "sliding_window": 3, "is_causal": False},
    "gemma2": VARIETIES["gemma2"] | {"is_causal": False},
    "gemma3": GEMMA3 | {"use_bidirectional_attention": True},
}


def saved(folder, variety, kind="AutoModelForCausalLM"):
    import transformers

    config = transformers.AutoConfig.for_model(**deepcopy(variety))
    upstream = getattr(transformers, kind).from_config(config, attn_implementation="eager").eval()
    for name, weight in upstream.named_parameters():  # Its own start leaves most of them idle.
        weight.normal_("norm" in name and "gemma" not in config.model_type, 0.15)
    upstream.generation_config = transformers.GenerationConfig()
    upstream.save_pretrained(folder)
    return upstream


def assert_close(got, wanted):
    assert np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < PRECISIONS["fp32"].model_error


def assert_matches(model, upstream, ids, count):
    import torch

    assert_close(model(ids), upstream(torch.tensor(ids)).logits.numpy())
    everything = {"attention_mask": torch.ones(ids.shape), "max_new_tokens": count}
    # Where LongRoPE drops its cache, transformers 5.17 goes on from the last token alone.
    everything["use_cache"] = upstream.config.model_type != "phi3"
    tokens = upstream.generate(torch.tensor(ids), do_sample=False, **everything)
    np.testing.assert_array_equal(model.generate(ids, count), tokens.numpy(), strict=True)


@pytest.mark.parametrize("variety", VARIETIES)
def test_seeded_decoders_match_transformers(tmp_path, backend, variety):
    upstream = saved(tmp_path, CONFIG | VARIETIES[variety])
    model = tunebench.load(tmp_path, backend=backend)
    assert_matches(model, upstream, token_ids(2, 70), 32)

    # As transformers 4 saved it, with the rotary embedding's parameters in several places.
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | VARIETIES[variety]))
    ids = token_ids(1, 30)
    np.testing.assert_array_equal(tunebench.load(tmp_path, backend=backend)(ids), model(ids))


def test_gemma3_with_a_vision_tower_runs_on_text(tmp_path, backend):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    parts = {"text_config": CONFIG | GEMMA3, "vision_config": vision, "mm_tokens_per_image": 4}
    upstream = saved(tmp_path, {"model_type": "gemma3", **parts})
    assert_matches(tunebench.load(tmp_path, backend=backend), upstream, token_ids(2, 20), 4)

    (tmp_path / "generation_config.json").unlink()
    parts["text_config"] |= {"eos_token_id": list(range(CONFIG["vocab_size"]))}
    config = json.loads((tmp_path / "config.json").read_text()) | NO_TOKENS | parts
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert tunebench.load(tmp_path, backend=backend).generate([[5, 6]], 4).shape == (1, 3)


@pytest.mark.usefixtures("only_our_own")
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma"])
def test_a_config_that_does_not_count_its_key_heads(tmp_path, family):
    config = CONFIG | NO_TOKENS | {"model_type": family, "num_attention_heads": 64}
    config |= {"hidden_size": 128, "head_dim": 2}
    del config["num_key_value_heads"]
    upstream = saved(tmp_path, config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(tunebench.load(tmp_path, backend="cpu"), upstream, token_ids(2, 5), 2)


@pytest.mark.usefixtures("only_our_own")
@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForCausalLM"])
@pytest.mark.parametrize("variety", NOT_CAUSAL)
def test_without_its_causal_mask_a_decoder_takes_any_mask(tmp_path, backend, variety, kind):
    import torch

    upstream, ids = saved(tmp_path, CONFIG | NOT_CAUSAL[variety], kind), token_ids(3, 30)
    mask = np.ones_like(ids)
    mask[0, 8:], mask[1, :15], mask[2, 5:7] = 0, 0, 0
    wanted = upstream(torch.tensor(ids), attention_mask=torch.tensor(mask))[0].numpy()
    model = tunebench.load(tmp_path, backend=backend)
    assert_close(model(ids, mask)[mask == 1], wanted[mask == 1])
    assert_close(model(ids[:, :9]), upstream(torch.tensor(ids[:, :9]))[0].numpy())
    assert "bidirectional_llama" in repr(model)


def test_smollm2_matches_transformers_in_logits_and_in_32_greedy_tokens(backend):
    import torch
    import transformers

    upstream = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    ids = np.array([tokenizer("Why is the sky blue? The short answer is that")["input_ids"]])
    assert_matches(tunebench.load(f"hf://{SMOLLM2}", backend=backend), upstream, ids, 32)


@pytest.mark.parametrize("label", ["pp14", "tg13", "tg5-d20"])
@pytest.mark.parametrize("variety", ["plain", "gemma2", "gemma3"])
def test_pytorch_runs_a_workload_from_its_start(tmp_path, label, variety):
    import torch

    from tunebench.engines.pytorch.decoder import TorchDecoder

    torch.compiler.reset()  # As in a job's own process. It compiles one function only so often.
    saved(tmp_path, CONFIG | VARIETIES[variety])
    graph = open_network(str(tmp_path)).graph(Workload.from_label(label))
    case = Case(Oracle.of_model(graph), Cpu(), 2, "fp32", PRECISIONS["fp32"].model_error)
    engine = TorchDecoder(Commission(graph, 2, "fp32", Cpu(), case.inputs, case.output), 1)

    for backend, runner in {
        "torch": engine.eager(),
        "torch-compile": engine.compiled("default"),
    }.items():
        assert case.fault(case.deviation_of(partial(runner.collect, runner.launch))) is None
        assert runner.backend_active == backend
    assert case.intact()


@pytest.mark.parametrize("variety", ["plain", "gemma2"])
def test_prompts_padded_on_the_left_match_transformers(tmp_path, backend, variety):
    import torch

    upstream, ids = saved(tmp_path, CONFIG | VARIETIES[variety]), torch.tensor(token_ids(3, 20))
    mask = (torch.arange(20) >= torch.tensor([[0], [19], [6]])).long()
    model, given = tunebench.load(tmp_path, backend=backend), {"attention_mask": mask}
    assert_close(model(ids, **given)[mask == 1], upstream(ids, **given).logits[mask == 1])
    given |= {"max_new_tokens": 12, "repetition_penalty": 1.0}
    assert torch.equal(model.generate(ids, **given), upstream.generate(ids, **given))


@pytest.mark.parametrize(("top_k", "top_p"), [(96, 1.0), (5, 1.0), (96, 0.6), (12, 0.7)])
def test_tokens_are_drawn_as_often_as_transformers_would(top_k, top_p):
    import torch
    import transformers

    logits, seen = torch.randn(1, 96) * 2, torch.arange(0, 96, 3)[None]
    scores = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(1.5),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
        ]
    )(seen, logits)
    wanted, draws = scores.softmax(1)[0].numpy(), 5000
    settings = (np.array((seed, 1, top_k, top_p, 1.5, 1.3), SAMPLING) for seed in range(draws))
    tokens = [next_token(logits[0].numpy(), seen[0].numpy(), each) for each in settings]
    counts = np.bincount(tokens, minlength=96)
    assert not counts[wanted == 0].any()
    assert (abs(counts - draws * wanted) < 2 + 4 * np.sqrt(draws * wanted)).all()
