"""Top-1 agreement and the least cosine, and which outputs have them."""

import numpy as np
import pytest
from support.heads import HEADS
from support.onnx_models import save, save_detector

from tunebench.config.settings import Budget
from tunebench.errors import ConfigError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.measure.quality import (
    agreement_and_cosine,
    check_floors,
    expected_agreement,
    real_tokens,
)

AGREEMENT, COSINE = Budget(min_agreement=0.9), Budget(min_cosine=0.9)


def onnx_graph(folder, outputs, nodes, shape="N, 3"):
    text = f"(float[{shape}] x) => ({outputs}) {{ {nodes} }}"
    return open_network(str(save(folder / "m.onnx", text))).graph()


def figures(graph, ours, exact, real=None):
    return agreement_and_cosine(graph, real, np.float32(ours), np.float32(exact))


@pytest.mark.parametrize(
    ("ours", "exact", "wanted"),
    [
        ([[3, 4, 0], [1, 0, 0]], [[4, 3, 0], [2, 0, 0]], (0.5, 0.96)),
        ([[3, 4, 0]], [[1, 1, 0]], (1, 7 / 50**0.5)),  # Either class of a tie is right.
        ([[1, 1, 0]], [[3, 4, 0]], (0, 7 / 50**0.5)),  # A caller's argmax takes the first.
        ([[np.nan, 0, 0], [np.inf, 0, 0]], [[1, 0, 0]] * 2, (0, -1)),
        ([[0, 0, 0]], [[0, 0, 0]], (1, 1)),
        ([[0, 0, 0]], [[0, 1, 0]], (0, -1)),
    ],
)
def test_both_figures(tmp_path, ours, exact, wanted):
    graph = onnx_graph(tmp_path, "float[N, 3] y", "y = Neg(x)")
    assert figures(graph, ours, exact) == pytest.approx(wanted)


def test_of_several_outputs_the_worst_that_has_the_figure_counts(tmp_path):
    outputs = "float[N, 3] logits, float[N, 3] embedding, int64[N] best"
    nodes = "logits = Neg(x) embedding = Relu(x) best = ArgMax<axis=1, keepdims=0>(x)"
    graph, exact = onnx_graph(tmp_path, outputs, nodes), [[9, 1, 0, 4, 3, 0, 2]] * 2
    ours = [[2, 1, 0, 3, 4, 0, 2], [2, 1, 0, 3, 4, 0, 1]]
    assert figures(graph, ours, exact) == pytest.approx((0.5, 0.96))
    assert list(check_floors(COSINE, "m", graph, 2)) == [
        "min_cosine does not cover these outputs of m: logits [3], best []."
    ]


@pytest.mark.parametrize(
    ("name", "task"), [("tagger", "auto"), ("answers", "auto"), ("tagger", "features")]
)
def test_padded_positions_do_not_count(tmp_path, name, task):
    graph = open_network(str(HEADS[name](tmp_path)[0]), task=task).graph(Workload(5))
    mask = np.array([[1, 1, 1, 1, 0]])
    exact = np.random.default_rng(1).uniform(1, 2, (1, *graph.output.shape))
    ours = exact.copy()
    if name == "answers":
        ours[0, [4, 9]] = 9
    else:
        ours[0, 4] *= -1
    wanted = (None, 1) if task == "features" else (1, None)
    assert figures(graph, ours, exact, real_tokens(graph, [mask, mask])) == pytest.approx(wanted)
    assert figures(graph, ours, exact) != pytest.approx(wanted)


@pytest.mark.parametrize(
    ("name", "budget", "samples", "message"),
    [
        ("classifier", AGREEMENT, 0, "it has no samples. Pass --samples"),
        ("classifier", AGREEMENT, 1, "one sample cannot be split"),
        ("classifier", COSINE, 9, "no output of it is an embedding.*Use min_agreement or max_e"),
        ("reranker", AGREEMENT, 9, r"no output of it has classes \(output \[1\]\). Use max_error"),
        ("pooled vector", AGREEMENT, 9, "has classes.*Use min_cosine"),
        ("headless decoder", AGREEMENT, 9, "has classes.*Use min_cosine"),
        ("feature map", COSINE, 9, "is an embedding.*Use max_error"),
    ],
)
def test_a_floor_that_cannot_be_judged_is_refused(tmp_path, name, budget, samples, message):
    graph = open_network(str(HEADS[name](tmp_path)[0])).graph()
    with pytest.raises(ConfigError, match=message):
        list(check_floors(budget, "m", graph, samples))


def test_what_comes_before_a_tail_is_not_taken_for_the_output(tmp_path):
    graph = open_network(str(save_detector(tmp_path))).graph()
    with pytest.raises(ConfigError, match="another engine runs"):
        list(check_floors(AGREEMENT, "m", graph, 9))
    assert figures(graph, *[np.ones((1, *graph.output.shape))] * 2) == (None, None)


@pytest.mark.parametrize(
    ("ours", "wanted"),
    [
        ([[1, 0, 0], [9, 0, 0], [5, 5, 0]], 1),
        # The error of 2 spared the vector that it befell, and would overturn a lead of 1.
        ([[1, 0, 0], [7, 0, 0], [5, 5, 0]], 1 - 1 / 3 / 2 / 3),
        ([[1, 0, 0], [np.nan, 0, 0], [5, 5, 0]], 1 - 2 / 3 / 2 / 3),
    ],
)
def test_the_expected_agreement_lets_each_error_befall_each_vector(tmp_path, ours, wanted):
    graph = onnx_graph(tmp_path, "float[N, 3] y", "y = Neg(x)")
    exact = np.float32([[1, 0, 0], [9, 0, 0], [5, 5, 0]])
    assert expected_agreement(graph, None, np.float32(ours), exact) == pytest.approx(wanted)
