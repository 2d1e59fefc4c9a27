"""The limit on a whole model's error is no looser than its quantising calls for."""

import numpy as np
from support.onnx_models import save

from tunebench.frontends import open_network
from tunebench.measure.limits import model_limit

ROUNDED = "q{n} = QuantizeLinear(h{n}, scale, zero) r{n} = DequantizeLinear(q{n}, scale, zero)"


def graph_of(tmp_path, layers, rounding, step=0.03):
    layer = rounding + " p{n} = MatMul(r{n}, w) h{m} = Add(p{n}, r{n}) "
    body = "".join(layer.format(n=n, m=n + 1) for n in range(layers))
    text = f"(float[N, 16, 32] h0) => (float[N, 16, 32] h{layers})"
    text += f"{{ w = DequantizeLinear(bytes, small) {body} }}"
    numbers = {"scale": np.float32(step), "small": np.float32(1e-3), "zero": np.int8(0)}
    weights = np.random.default_rng(0).integers(-127, 128, (32, 32), np.int8)
    path = save(tmp_path / f"{layers}.onnx", text, bytes=weights, **numbers)
    return open_network(str(path)).graph()


def test_quantised_weights_alone_loosen_it_only_for_a_peer(tmp_path):
    graph = graph_of(tmp_path, 2, "r{n} = Relu(h{n})")
    assert [model_limit(graph, math) for math in ("fp32", "fp16")] == [1e-4, 2e-2]
    assert model_limit(graph, "fp32", for_peer=True) == 0.2


def test_it_grows_with_how_far_one_rounding_spreads(tmp_path):
    shallow, deep = graph_of(tmp_path, 1, ROUNDED), graph_of(tmp_path, 12, ROUNDED, step=0.3)
    assert model_limit(shallow, "fp32") == 0.03
    assert 0.06 < model_limit(deep, "fp32") <= 0.2
