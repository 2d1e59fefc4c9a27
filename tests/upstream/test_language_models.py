"""Decoders against transformers, and PyTorch's runs of their workloads."""

from functools import partial

import numpy as np
import pytest
from support.tiny_decoder import CONFIG, token_ids, write_decoder

import tunebench
from tunebench.devices.cpu import Cpu
from tunebench.engines.base import Commission
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir.precision import PRECISIONS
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
VARIETIES = {
    "plain": {},
    "tied, with wide heads": {"tie_word_embeddings": True, "head_dim": 32},
    "biased, with no groups": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama3 rope": {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500000.0},
    "linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "mistral": {"model_type": "mistral", "sliding_window": None, "num_key_value_heads": 1},
    "qwen2": {"model_type": "qwen2"},
}


def assert_matches(model, upstream, ids, count):
    import torch

    wanted = upstream(torch.tensor(ids)).logits.numpy()
    assert (
        np.linalg.norm(model(ids) - wanted) / np.linalg.norm(wanted)
        < PRECISIONS["fp32"].model_error
    )
    everything = {"attention_mask": torch.ones(ids.shape), "max_new_tokens": count}
    tokens = upstream.generate(torch.tensor(ids), do_sample=False, **everything)
    np.testing.assert_array_equal(model.generate(ids, count), tokens.numpy(), strict=True)


@pytest.mark.parametrize("variety", VARIETIES)
def test_seeded_decoders_match_transformers(tmp_path, backend, variety):
    import transformers

    config = transformers.AutoConfig.for_model(**CONFIG | VARIETIES[variety])
    upstream = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in upstream.named_parameters():  # Its own start leaves most of them idle.
        weight.normal_("norm" in name, 0.15)
    upstream.save_pretrained(tmp_path)
    assert_matches(tunebench.load(tmp_path, backend=backend), upstream, token_ids(2, 70), 32)


def test_smollm2_matches_transformers_in_logits_and_in_32_greedy_tokens(backend):
    import torch
    import transformers

    upstream = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    ids = np.array([tokenizer("Why is the sky blue? The short answer is that")["input_ids"]])
    assert_matches(tunebench.load(f"hf://{SMOLLM2}", backend=backend), upstream, ids, 32)


@pytest.mark.parametrize("workload", [Workload(prompt_tokens=9), Workload(generated_tokens=5)])
def test_pytorch_runs_a_workload_from_an_empty_cache(tmp_path, workload):
    from tunebench.engines.pytorch.decoder import TorchDecoder

    graph = open_network(str(write_decoder(tmp_path))).graph(workload)
    case = Case(Oracle.of_model(graph), Cpu(), 2, "fp32", PRECISIONS["fp32"].model_error)
    engine = TorchDecoder(Commission(graph, 2, "fp32", Cpu(), case.inputs, case.output), 1)

    for backend, runner in {
        "torch": engine.eager(),
        "torch-compile": engine.compiled("default"),
    }.items():
        assert case.fault(case.deviation_of(partial(runner.collect, runner.launch))) is None
        assert runner.backend_active == backend
    assert case.intact()
