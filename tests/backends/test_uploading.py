"""Weights that are uploaded in blocks, or converted on the GPU, arrive bit for bit."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.gguf_twin import write_gguf, write_seeded
from support.tiny_decoder import decoder_tensors, write_decoder

from tunebench.backends.base import Site, Storage
from tunebench.backends.cuda.uploading import uploaded
from tunebench.errors import Fp16RangeError, NonFiniteError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir.half_rows import half_rows
from tunebench.ir.precision import PRECISIONS, numpy_type
from tunebench.ir.problem import Layout
from tunebench.ir.weights import stacked


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr("tunebench.backends.cuda.uploading.FEWEST_ELEMENTS", 1)
    for module in "weights", "half_rows":
        monkeypatch.setattr(f"tunebench.ir.{module}.BLOCK_ELEMENTS", 7 * 64)


def stored_as(tensors, element):
    return {name: values.astype(numpy_type(element)) for name, values in tensors.items()}


def graph_of(source):
    return open_network(str(source)).graph(Workload(prompt_tokens=5))


@pytest.mark.parametrize(
    ("family", "stored", "math"),
    [
        ("llama", "bfloat16", "bf16"),
        ("gemma", "bfloat16", "fp16"),
        ("phi3", "float16", "bf16"),
        ("gguf", "float16", "fp16"),
        ("llama", "bfloat16", "fp32"),
        ("llama", "float32", "bf16"),
    ],
)
def test_every_matrix_of_a_decoder(tmp_path, gpu, family, stored, math):
    if family == "gguf":
        source = write_gguf(write_decoder(tmp_path / "llm"), tmp_path / "m.gguf", "F16")
    else:
        source = write_seeded(tmp_path, model_type=family)
        file = source / "model.safetensors"
        save_file(stored_as(load_file(file), stored), file)
    element, boundaries = PRECISIONS[math].weights, graph_of(source).boundaries
    matrices = [(x, name) for x in boundaries for name in ("weight", "words") if name in x.weights]
    assert len(matrices) > 5
    for each, name in matrices:
        problem = each.problem(1, math)
        *inputs, output = (gpu.allocate(x.nbytes) for x in (*problem.inputs, problem.output))
        site = Site(each.name, problem, tuple(inputs), output, each.weights, Storage(gpu))
        whole = each.weights[name]
        wanted = np.pad(whole, [(0, -len(whole) % 256), (0, 0)]).astype(numpy_type(element))
        found = gpu.read(uploaded(site, name, element, 256), Layout(wanted.shape, element))
        assert bool(half_rows(each.weights.data[name])) == (stored != "float32")
        assert found.tobytes() == wanted.tobytes()


def test_any_other_change_leaves_a_matrix_to_the_host(tmp_path):
    folder = write_decoder(tmp_path, stored_as(decoder_tensors(), "float16"))
    weight = open_network(str(folder)).checkpoint.take("lm_head.weight", 96, 64)
    columns, rows = np.ones(64, np.float32), np.ones((96, 1), np.float32)
    assert half_rows(weight[::2] * columns)
    for changed in (
        *(weight * rows, weight * columns * columns, weight + columns, weight[:, :8], weight[3]),
        *(weight.transpose(1, 0), weight.reshape(64, 96), weight[np.eye(2, dtype=int)]),
        *(stacked([weight, columns[None]]), stacked([weight, weight])[5:]),
    ):
        assert half_rows(changed) == []


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("value", "gain", "error"),
    [(np.nan, 1, NonFiniteError), (-np.inf, 1, NonFiniteError), (-4e4, 2, Fp16RangeError)],
)
def test_a_bad_value_is_found_in_the_bits(tmp_path, stored, value, gain, error):
    tensors = decoder_tensors()
    tensors["model.layers.1.mlp.up_proj.weight"][90, 3] = value
    tensors["model.layers.1.post_attention_layernorm.weight"][3] = gain
    with pytest.raises(error, match=r", 3\]"):
        graph_of(write_decoder(tmp_path, stored_as(tensors, stored))).check_weights(["fp16"])


def test_a_large_gain_of_another_column_is_no_fault(tmp_path):
    tensors = decoder_tensors()
    tensors["model.layers.1.mlp.up_proj.weight"][90, 3] = 4e4
    tensors["model.layers.1.post_attention_layernorm.weight"][3:5] = 1, 100
    graph = graph_of(write_decoder(tmp_path, stored_as(tensors, "float16")))
    graph.check_weights(["fp16"])
    assert max(each.weights.reach for each in graph.boundaries) == 4e4
