"""Weights are read when they are needed, and are always those of the file that was opened."""

import itertools
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save
from support.heads import HEADS
from support.saved import BERT_CONFIG, bert_tensors, save_folder
from support.tiny_decoder import decoder_tensors, token_ids, write_decoder

import tunebench
from tunebench.cli.inspect import boundary_table
from tunebench.errors import WeightsFileError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir.reference import exact_boundary
from tunebench.ir.weights import LazyArray, are_equal, as_lazy, stacked
from tunebench.measure.oracle import Oracle


@pytest.mark.parametrize("model", ["reranker", "avgmax pool", "headless decoder"])
def test_a_graph_is_built_and_listed_without_reading_a_tensor(tmp_path, reads, model):
    network = open_network(str(HEADS[model](tmp_path)[0]))
    reads.clear()
    graph = network.graph()
    boundary_table(graph, 1, "fp16")
    assert not reads
    weights = [w for each in graph.boundaries for w in each.weights.values()]
    assert reads
    assert all(
        type(w) is np.ndarray and w.dtype == np.float32 and w.flags.c_contiguous for w in weights
    )


def test_the_reference_reads_only_the_rows_of_a_table_that_it_looks_up(tmp_path, reads):
    tensors = {name: x.astype(ml_dtypes.bfloat16) for name, x in decoder_tensors().items()}
    lookup = open_network(str(write_decoder(tmp_path, tensors))).graph(Workload(4)).boundaries[0]
    ids = np.array([[95, 3, 95, 0]])
    reads.clear()
    wanted = tensors["model.embed_tokens.weight"][ids].astype(np.float32)
    assert np.array_equal(exact_boundary(lookup, [ids]), wanted)
    assert reads == [64 * 2] * 3


def test_the_reference_of_a_model_holds_far_less_than_its_weights():
    network = open_network("builtin://smollm2")
    network.checkpoint.config = {
        **network.checkpoint.config,
        "vocab_size": 64,
        "hidden_size": 72,
        "intermediate_size": 512,
    }
    graph = network.graph(Workload(prompt_tokens=2))
    tracemalloc.start()
    try:
        assert np.isfinite(Oracle.of_model(graph).answer(0)).all()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < sum(each.weights.size for each in graph.boundaries)  # A byte a parameter.


def test_weights_are_equal_just_where_their_values_are():
    w = np.random.default_rng(0).standard_normal((4, 4), np.float32)
    recipes = [
        lambda: as_lazy(w),
        lambda: as_lazy(w.T),
        lambda: as_lazy(w).transpose(1, 0),
        lambda: as_lazy(w) * 2,
        lambda: as_lazy(w) + as_lazy(w),
        lambda: as_lazy(w) * 3,
        lambda: as_lazy(w) * w[0],
        lambda: as_lazy(w) * w[1],
        lambda: as_lazy(w)[:2],
        lambda: as_lazy(w)[2:],
        lambda: as_lazy(w)[np.array([0, 1])],
        lambda: as_lazy(w)[np.array([1, 0])],
        lambda: stacked([as_lazy(w)[2:], as_lazy(w)[:2]]),
        lambda: LazyArray(w.shape, lambda: w),
        lambda: LazyArray(w.shape, lambda: -w),
    ]
    for one, other in itertools.product(recipes, repeat=2):
        assert are_equal(one(), other()) == np.array_equal(one(), other())


def overwrite(path):
    path.write_bytes(save(decoder_tensors(seed=1)))


def replace_by_rename(path):
    overwrite(new := path.with_name("new"))
    new.replace(path)


def saved_long_ago(folder):
    os.utime(path := write_decoder(folder) / "model.safetensors", (0, 0))
    return path


@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 100)])
def test_a_file_that_is_written_to_is_refused_unless_all_of_it_was_read(tmp_path, change):
    path = saved_long_ago(tmp_path)
    used, unused = (tunebench.load(tmp_path, backend="cpu") for _ in range(2))
    before = used(token_ids(2, 5))
    change(path)
    np.testing.assert_allclose(used(token_ids(2, 5)[:1, :3]), before[:1, :3], atol=1e-5)
    with pytest.raises(WeightsFileError, match=r"model\.safetensors was written to"):
        unused(token_ids(2, 5))


@pytest.mark.parametrize("change", [replace_by_rename, os.remove])
def test_a_file_that_is_replaced_or_deleted_goes_on_giving_its_weights(tmp_path, change):
    path = saved_long_ago(tmp_path)
    used, unused = (tunebench.load(tmp_path, backend="cpu") for _ in range(2))
    identity, network = open_network(str(path)).checkpoint.identity, open_network(str(path))
    before = used(token_ids(2, 5))
    change(path)
    assert np.array_equal(unused(token_ids(2, 5)), before)
    assert network.checkpoint.identity == identity


def test_the_cpu_backend_reads_each_weight_once_for_all_sizes(tmp_path, reads):
    head = {
        "qa_outputs.weight": np.ones((2, 8), np.float32),
        "qa_outputs.bias": np.ones(2, np.float32),
    }
    config = BERT_CONFIG | {"architectures": ["BertForQuestionAnswering"]}
    model = tunebench.load(save_folder(tmp_path, bert_tensors() | head, config), backend="cpu")
    model(np.ones((1, 4), int))
    reads.clear()
    assert model(np.ones((3, 5), int))["end_logits"].shape == (3, 5)
    assert not reads
