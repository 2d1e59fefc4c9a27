"""Published and exported ONNX models against ONNX Runtime, and against their safetensors twins."""

from collections import Counter

import numpy as np
import pytest

pytest.importorskip("timm", reason="needs the upstream extra")

import timm
import torch
import transformers
from support.exports import EXPORTERS, NETWORKS, LastHidden, export, exported
from support.onnx_models import error_against_onnx_runtime, random_inputs

import tunebench
from tunebench.devices.interop import Torch
from tunebench.frontends import open_network
from tunebench.frontends.sources import locate
from tunebench.ir import ops
from tunebench.ir.results import Result, decoded, encoded

pytestmark = pytest.mark.usefixtures("only_our_own")

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"
HEAVY = ops.Conv, ops.Linear, ops.Attention, ops.LayerNorm, ops.MaxPool


def work_of(source):
    """The number of boundaries, and what each of the heavy ones does."""
    boundaries = open_network(str(source)).graph().boundaries
    problems = [each.problem(1, "fp16") for each in boundaries if isinstance(each.op, HEAVY)]
    return len(boundaries), Counter(
        (type(p.op), getattr(p.op, "activation", None), len(p.inputs), p.flops) for p in problems
    )


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", NETWORKS)
def test_an_export_matches_onnx_runtime(name, exporter, tmp_path):
    path = exported(name, exporter, tmp_path)
    model = tunebench.load(path, backend="cpu")
    assert error_against_onnx_runtime(model, path, random_inputs(path, 3)) < 1e-4


def test_the_published_minilm_matches_onnx_runtime_and_has_its_twins_boundaries():
    source = "hf://Xenova/all-MiniLM-L6-v2"
    model, path = tunebench.load(source, backend="cpu"), locate(source, download=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    for padding in ("max_length", "longest"):
        pairs = ["A short one.", "Why is the sky blue?"], ["Yes.", "Air scatters blue light most."]
        inputs = dict(tokenizer(*pairs, padding=padding, max_length=128, return_tensors="np"))
        assert np.any(inputs["token_type_ids"]) and not np.all(inputs["attention_mask"])
        assert error_against_onnx_runtime(model, path, inputs, packed=True) < 1e-4
    assert work_of(source) == work_of(f"hf://{MINILM}")


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_exports_have_the_boundaries_of_their_twins(exporter, tmp_path):
    resnet = timm.create_model(RESNET.removeprefix("timm/"), pretrained=True)
    path = export(resnet, {"x": torch.randn(2, 3, 224, 224)}, tmp_path / "resnet.onnx", exporter)
    assert work_of(path) == work_of(f"hf://{RESNET}")

    ids, mask = torch.ones(2, 128).long(), (torch.arange(128) < torch.tensor([[9], [128]])).long()
    minilm = LastHidden(transformers.AutoModel.from_pretrained(MINILM))
    inputs = {"input_ids": ids, "attention_mask": mask}
    path = export(minilm, inputs, tmp_path / "minilm.onnx", exporter)
    assert work_of(path) == work_of(f"hf://{MINILM}")
    model = tunebench.load(path, backend="cpu")
    assert error_against_onnx_runtime(model, path, random_inputs(path, 2), packed=True) < 1e-4


def test_pytorch_decodes_the_integers_of_a_single_item():
    """A slice of one row keeps a stride that a view as a wider type refuses."""
    results = Result("score", (1,)), Result("ids", (2,), element="int64", in_pieces=True)
    ids = np.int64([[1 << 40, -3]])
    output = torch.from_numpy(encoded(results, [np.float32([[0.5]]), ids], 1))
    library = Torch(0)
    found = decoded(results, output, library.dense, library.reinterpreted)[1]
    np.testing.assert_array_equal(found.numpy(), ids, strict=True)
