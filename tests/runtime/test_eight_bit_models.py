"""Calibrated models: what is stored in 8 bits, how near they stay, and what they take."""

from dataclasses import replace

import numpy as np
import pytest
from support.boundaries import assert_all_right, faults
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.eight_bit import TYPES, Calibrated, distance, write_qdq
from support.encoders import padded_text
from support.onnx_models import error_against_onnx_runtime, save
from support.tiny import images

from tunebench.backends.base import Candidate
from tunebench.backends.cpu import CpuBackend
from tunebench.devices.cpu import Cpu
from tunebench.errors import NonFiniteError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir.near_ties import quantises
from tunebench.ir.reference import exact_model
from tunebench.ir.scales import unscaled_weights
from tunebench.lowering.file_scales import file_scales
from tunebench.lowering.trial_scales import as_measured
from tunebench.measure.calibration import scales_for, split_samples
from tunebench.measure.inspection import relative_error
from tunebench.measure.oracle import Oracle
from tunebench.measure.simulated import rounding_allowance, simulated_model
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.scaled_graph import scaled_graph

LAYER = "encoder.layer.0"
MOST_ERROR = {"int8": 0.02, "fp8": 0.06}


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return Calibrated.resnet(tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return Calibrated.bert(tmp_path_factory.mktemp("bert"))


def stored(model, math, **others):
    """The type of each tensor that is in 8 bits, and the boundaries that multiply in them."""
    steps = model.steps(OpenBackends(Cpu(), ["cpu"]), math, **others)
    outputs = (each.output for each in scaled_graph(model.graph, steps, math).boundaries)
    types = {x.name: x.element or f"fp16 and {x.twin}" for x in outputs if steps[x.name].scale}
    return types, {name for name, step in steps.items() if step.math in TYPES}


def test_a_resnet_is_in_8_bits_from_its_pool_to_its_last_convolution(resnet):
    types, multiplying = stored(resnet, "int8")
    convolutions = {each.name for each in resnet.graph.boundaries if "layer" in each.name}
    assert multiplying == convolutions
    unsigned = dict.fromkeys({"maxpool", *convolutions} - {"layer2.1.conv2"}, "quint8")
    assert types == unsigned | {"layer2.0.downsample": "qint8"}


def test_a_norm_keeps_the_residual_stream_in_fp16_beside_its_codes(bert):
    types, multiplying = stored(bert, "int8")
    assert types == {
        "embeddings.LayerNorm": "fp16 and qint8",
        f"{LAYER}.attention.self": "qint8",
        f"{LAYER}.attention.output.LayerNorm": "fp16 and qint8",
        f"{LAYER}.intermediate.dense": "qint8",
    }
    assert len(multiplying) == 4


def test_a_product_that_stays_in_fp16_gets_its_input_unrounded(resnet):
    types, multiplying = stored(resnet, "int8", **{"layer2.0.conv1": "fp16"})
    assert "layer1.0.conv2" not in types
    assert "layer2.0.conv1" in types  # It still rounds for the next.
    assert not multiplying & {"layer2.0.conv1", "layer2.0.downsample"}
    types, multiplying = stored(resnet, "int8", **{"layer2.1.conv1": "fp32"})
    assert not multiplying & {"layer2.1.conv1", "layer2.1.conv2"}


def test_what_is_measured_has_the_types_of_what_runs(resnet, bert):
    for model, math in ((resnet, "int8"), (bert, "fp8")):
        steps = model.steps(OpenBackends(Cpu(), ["cpu"]), math)
        running = scaled_graph(model.graph, steps, math)
        assert running.structure == as_measured(model.graph, math).structure
        assert running.structure != as_measured(model.graph, "fp16").structure


@pytest.mark.parametrize("math", TYPES)
def test_new_inputs_stay_near_float64_at_any_size(resnet, math):
    model = resnet.model(Cpu(), math)
    assert model.math == math
    for batch, side in ((2, 32), (3, 40)):
        graph, x = resnet.network.graph(Workload(image_size=(side, side))), images(batch, side)
        assert 1e-3 < distance(model(x), exact_model(graph, [x])) < MOST_ERROR[math]


@pytest.mark.parametrize("math", TYPES)
def test_text_runs_packed_and_with_token_types(bert, math):
    model, exact, text = bert.model(Cpu(), math), bert.model(Cpu(), "fp32"), padded_text(5, 13)
    typed = text | {"token_type_ids": text["attention_mask"]}
    for given in (text, typed):
        assert 1e-3 < distance(model(**given), exact(**given)) < MOST_ERROR[math]


def test_a_size_that_is_split_otherwise_borrows_no_scale_of_another_tensor(tmp_path):
    """At a length of 1 nothing is transposed, and the first product takes that map's name."""
    text = """(float[N, 16, T] x) => (float[N, 16, T] y) {
        a = Conv(x, w0) b = Relu(a) c = Conv(b, w1) d = Relu(c) e = Conv(d, w2)
        f = Relu(e) g = Conv(f, w3) y = Abs(g) }"""
    path = save(tmp_path / "any.onnx", text, **{f"w{n}": (16, 16, 1) for n in range(4)})
    x = np.random.default_rng(0).standard_normal((64, 16, 8), np.float32)
    model = Calibrated(open_network(str(path)), Workload(dimensions=(("T", 8),)), [x[:, None]])
    rounded, exact = model.model(Cpu(), "int8"), model.model(Cpu(), "fp32")
    for given in (x[:8, :, :1], x[:8, :, :5]):
        assert 3e-3 < distance(rounded(given), exact(given)) < MOST_ERROR["fp8"]


def test_a_mix_of_every_math_runs(resnet):
    others = {"conv1": "fp32", "layer1.0.conv2": "fp16", "layer2.1.conv2": "fp8"}
    model, x = resnet.model(Cpu(), "int8", **others), images(2)
    assert model.math == "mixed"
    assert 1e-3 < distance(model(x), exact_model(resnet.graph, [x])) < MOST_ERROR["fp8"]


@pytest.mark.parametrize("math", TYPES)
def test_an_input_beyond_the_calibrated_range_saturates(resnet, math):
    model = resnet.model(Cpu(), math)
    far, further = (model(factor * images(2)) for factor in (300, 3000))
    assert np.isfinite(further).all()
    assert np.abs(further).max() < 2 * np.abs(far).max()


def test_channels_of_unlike_size_get_scales_of_their_own(bert):
    scale = scales_for(bert.graph, bert.samples, ["int8"])["int8"]["embeddings.LayerNorm"]
    steps = scale.by_channel(32)
    assert steps[:2].min() > 8 * np.median(steps)


def test_the_samples_that_judge_have_no_say_in_the_scales(resnet):
    (x,), (seen, unseen) = resnet.samples, split_samples(24)

    def scales_with_larger(items):
        changed = x.copy()
        changed[items] *= 4
        return scales_for(resnet.graph, [changed], TYPES)

    assert scales_with_larger(unseen) == scales_with_larger([]) != scales_with_larger(seen[:1])


def test_samples_on_which_the_model_is_not_finite_are_refused(resnet):
    with np.errstate(all="ignore"), pytest.raises(NonFiniteError, match="no scale fits it"):
        scales_for(resnet.graph, [np.inf * images(2)], ["int8"])


@pytest.mark.slow
@needs_the_emulator
def test_the_kernels_compute_what_the_simulation_does(bert):
    given = [x[:2] for x in bert.samples]
    given[1] = np.ones_like(given[1])
    scales = scales_for(bert.graph, bert.samples, ["int8"])["int8"]
    simulated = simulated_model(bert.graph, "int8", scales, given)
    noise = distance(simulated, exact_model(bert.graph, given))
    for device in (Cpu(), EmulatedGpu()):
        assert distance(bert.model(device, "int8")(*given), simulated) < noise / 2


def test_a_masked_score_neither_lifts_the_limit_nor_hides_an_error(tmp_path):
    text = """(float[N, 16] x) => (float[N, 4] y) {
        a = MatMul(x, first) b = Relu(a) c = MatMul(b, second) d = Relu(c)
        scores = MatMul(d, head) y = Add(scores, mask) }"""
    weights = {"first": (16, 16), "second": (16, 16), "head": (16, 4)}
    path = save(tmp_path / "masked.onnx", text, mask=np.float32([0, 0, 0, -np.inf]), **weights)
    graph, samples = open_network(str(path)).graph(), [images(3)[:, 0, :, :16].reshape(-1, 16)]
    scales = scales_for(graph, samples, ["int8"])["int8"]
    exact = Oracle.of_model(graph, [samples[0][:3]])
    assert 1e-3 < rounding_allowance(graph, "int8", scales, exact) < 0.1
    for mask in (-np.inf, -1e30):
        assert relative_error(np.array([3, 5, mask]), np.array([3, 4, mask])) == pytest.approx(0.2)


def test_a_map_that_quantises_is_checked_beyond_the_rounding_of_other_scales(tmp_path):
    """In fp8, the values of a QDQ file fall between the codes."""
    graph = as_measured(open_network(str(write_qdq(tmp_path))).graph(), "fp8")
    (rounding,) = [x for x in graph.boundaries if quantises(x) and "output_scale" in x.weights]

    def right_and_a_little_off(candidates):
        def bind(site):
            weights = {**site.weights, "output_scale": site.weights["output_scale"] * 1.03}
            return right.bind(replace(site, weights=weights))

        right = replace(next(candidates), name="right")
        return [right, Candidate("off", bind)]

    found = faults(CpuBackend(Cpu()), rounding, 2, "fp8", right_and_a_little_off)
    assert found["right"] is None
    assert "over the limit" in found["off"]


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 2), ({"per_channel": True, "extra_options": {"ActivationSymmetric": True}}, 3)],
    ids=["zero points", "symmetric"],
)
def test_a_qdq_file_runs_in_int8_with_its_own_scales(tmp_path, options, count):
    """A padded window cannot take a zero point, since its padding is the code 0."""
    network = open_network(str(path := write_qdq(tmp_path, **options)))
    graph, model = network.graph(), Calibrated(network, Workload(), [])
    assert scales_for(graph, [], TYPES) == {"int8": file_scales(graph)}
    pairs = list(zip(as_measured(graph, "int8").boundaries, graph.boundaries, strict=True))
    in_int8 = [(ours, plain) for ours, plain in pairs if ours.computes_in("int8") == "int8"]
    assert len(in_int8) == count
    for ours, plain in in_int8:  # Its weights keep their codes.
        weight = plain.weights["weight"] * file_scales(graph)[ours.inputs[0].name].largest
        assert distance(unscaled_weights(ours.weights, np.float64)["weight"], weight) < 5e-4
    for ours, _ in pairs:
        assert_all_right(faults(CpuBackend(Cpu()), ours, 2, "int8", lambda each: [next(each)]))
    assert error_against_onnx_runtime(model.model(Cpu(), "int8"), path, {"x": images(3, 8)}) < 0.02
