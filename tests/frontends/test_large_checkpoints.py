"""What only large weights meet, on a tiny decoder: blocks of rows, and stamps for hashes."""

import numpy as np
import pytest
from support.tiny_decoder import decoder_tensors, token_ids, write_decoder

from tunebench.errors import Fp16RangeError, NonFiniteError
from tunebench.frontends import open_network
from tunebench.frontends.checkpoints.open_file import OpenFile
from tunebench.frontends.network import Workload
from tunebench.ir import ops
from tunebench.ir.precision import converted, numpy_type
from tunebench.ir.reference import exact, exact_model
from tunebench.measure.oracle import Oracle


def graph_of(folder):
    return open_network(str(folder)).graph(Workload(prompt_tokens=5))


@pytest.fixture
def stamped(monkeypatch, tmp_path):
    monkeypatch.setenv("TUNEBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tunebench.frontends.checkpoints.checkpoint.STAMPED_BYTES", 0)
    monkeypatch.setattr("tunebench.frontends.checkpoints.open_file.SETTLED_S", 0)


def test_blocks_give_the_same_weights_and_reference(tmp_path, monkeypatch, reads):
    graph, ids = graph_of(write_decoder(tmp_path)), [token_ids(2, 5)]
    weights, logits = [dict(x.weights) for x in graph.boundaries], exact_model(graph, ids)
    monkeypatch.setattr("tunebench.ir.weights.BLOCK_ELEMENTS", 7 * 64)

    np.testing.assert_equal([dict(x.weights) for x in graph.boundaries], weights)
    reads.clear()
    np.testing.assert_allclose(exact_model(graph, ids), logits, rtol=0, atol=1e-12)
    graph.check_weights(["fp16"])
    assert max(reads) < 4 * 96 * 64


@pytest.mark.parametrize(
    "op",
    [
        ops.Linear(45, "log_softmax"),
        ops.Linear(45, "relu", eps=1e-3, gated=True, gate="gelu_tanh"),
        ops.Linear(45, gated=True, biased=False),
    ],
)
def test_a_product_by_blocks_is_its_formula(tmp_path, monkeypatch, op):
    monkeypatch.setattr("tunebench.ir.weights.BLOCK_ELEMENTS", 7 * 64)
    table = open_network(str(write_decoder(tmp_path))).checkpoint.take("lm_head.weight", 96, 64)
    rng = np.random.default_rng(0)
    x, residual, bias = (rng.normal(size=shape) for shape in ((2, 3, 64), (2, 3, 45), op.columns))
    weight = table[np.arange(op.columns)]
    wanted = op.formula({"weight": np.asarray(weight, float), "bias": bias}, x, residual)
    assert weight.has_blocks
    found = exact(op, {"weight": weight, "bias": bias}, [x, residual])
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("value", "error", "named"),
    [(np.nan, NonFiniteError, r"up_proj.weight .*\[90, 3\]"), (1e9, Fp16RangeError, r"\[186, 3\]")],
)
def test_a_bad_value_in_a_late_block_is_named_every_time(
    tmp_path, monkeypatch, stamped, value, error, named
):
    tensors = decoder_tensors()
    tensors["model.layers.1.mlp.up_proj.weight"][90, 3] = value
    folder = write_decoder(tmp_path / "llm", tensors)
    monkeypatch.setattr("tunebench.ir.weights.BLOCK_ELEMENTS", 7 * 64)
    if np.isfinite(value):
        graph_of(folder).check_weights(["bf16"])
    for _ in range(2):
        with pytest.raises(error, match=named):
            graph_of(folder).check_weights(["fp16"])


def test_weights_are_read_again_only_once_the_file_or_config_changes(tmp_path, stamped, reads):
    def examined():
        network = open_network(str(tmp_path / "llm"))
        graph = network.graph(Workload(prompt_tokens=5))
        reads.clear()
        graph.check_weights(["fp16"])
        return network.checkpoint.identity, Oracle.of_model(graph).answer(0).tobytes()

    config = write_decoder(tmp_path / "llm") / "config.json"
    first = examined()
    assert reads
    assert (examined(), reads) == (first, [])

    config.write_text(config.read_text().replace("10000.0", "50.0"))
    turned = examined()
    assert (turned[0] == first[0], turned[1] == first[1]) == (True, False)
    write_decoder(tmp_path / "llm", decoder_tensors(seed=1))
    assert not set(examined()) & set(first)


@pytest.mark.parametrize("element", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(1, 50), (11, 7, 3)])
def test_a_conversion_on_several_threads_rounds_as_numpy_does(monkeypatch, element, shape):
    monkeypatch.setattr("tunebench.ir.precision.BLOCK_ELEMENTS", 4)
    values = np.random.default_rng(0).standard_normal(shape[::-1], np.float32).T
    found = converted(values, element)
    assert found.flags.c_contiguous
    assert found.tobytes() == values.astype(numpy_type(element)).tobytes()


def test_a_file_that_was_just_written_has_no_stamp(tmp_path):
    (path := tmp_path / "new").write_bytes(b"1")
    assert OpenFile(path).stamp is None
