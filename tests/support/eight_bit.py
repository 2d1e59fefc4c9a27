"""Boundaries that read or write 8 bits, and models that are wide enough for them."""

import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from support.boundaries import attention, boundary, product
from support.encoders import padded_text
from support.onnx_models import save
from support.saved import BERT_CONFIG, bert_tensors, save_folder
from support.tiny import IMAGE, RESNET_CONFIG, images
from tunebench.backends import backends_on
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir import ops
from tunebench.ir.ops import Access, Call, Load, Map
from tunebench.ir.random_inputs import TYPICAL_CODE
from tunebench.ir.scales import Scale
from tunebench.lowering.eight_bit import with_scales
from tunebench.lowering.trial_scales import fitted
from tunebench.measure.calibration import scales_for
from tunebench.plan.file import Step
from tunebench.runtime.model import Model
from tunebench.runtime.picks import Tuned
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.scaled_graph import scaled_graph
from tunebench.runtime.sizes import LoadedPlan
from tunebench.tuning.scaled_steps import scaled_steps

TYPES = {"int8": ("qint8", "quint8"), "fp8": ("float8_e4m3fn", "float8_e4m3fn")}
"""Signed, and after a ReLU."""


def scale_of(element, channels):
    notches = np.random.default_rng(channels).integers(0, 16, channels, np.uint8)
    return Scale(element, 1 / TYPICAL_CODE, notches.tobytes())


def scaled(plain, x=None, residual=None, output=None, twin=False):
    """Each of the three is an 8-bit type, or None for a tensor that stays as it is."""
    types = {place: each for place, each in enumerate((x, residual)) if each}
    read = {place: scale_of(each, plain.inputs[place].shape[-1]) for place, each in types.items()}
    if not output:
        return with_scales(plain, read, plain.output)
    channels, key = plain.output.shape[-1], "twin" if twin else "element"
    written = scale_of(output, channels)
    return fitted(
        with_scales(plain, read, replace(plain.output, **{key: output}), written, channels)
    )


def products(math, rows=37):
    """Each kind of epilogue, at sizes that fill no tile."""
    signed, unsigned = TYPES[math]
    linear, gelu = ops.Linear(208), ops.Linear(272, "gelu")
    padded = ops.Conv(80, (3, 3), (1, 1), (1, 1), "relu")
    strided = ops.Conv(144, (1, 1), (2, 2))
    x, image = (rows, 528), (rows // 4, 11, 48)
    return {
        "to halves": scaled(product(linear, x), signed),
        "to halves with a residual": scaled(product(linear, x, residual=True), signed),
        "to floats": scaled(product(linear, x, last=True), signed),
        "gelu to codes": scaled(product(gelu, x), signed, output=signed),
        "convolution to codes": scaled(product(padded, image), unsigned, output=unsigned),
        "codes all round": scaled(product(padded, image, True), unsigned, signed, unsigned),
        "unsigned residual": scaled(product(gelu, x, True), signed, unsigned, signed),
        "strided": scaled(product(strided, image), unsigned, output=signed),
        "codes added to halves": scaled(product(padded, image, True), signed, unsigned),
        "halves to codes": scaled(product(padded, image, True), None, unsigned, unsigned),
    }


def writers(math):
    """The other kernels that round what they store."""
    signed, unsigned = TYPES[math]
    norm = boundary(ops.LayerNorm(1e-5), (19, 208), scale=(208,), shift=(208,))
    doubled = Map((7, 48), (Load(0, Access((48, 1))), Call("add", (0, 0))))
    of_a_map = ops.AfterMap(doubled, ops.LayerNorm(1e-5), (7, 48))
    pool = boundary(ops.MaxPool((3, 3), (2, 2), (1, 1)), (9, 7, 48))
    return {
        "norm": scaled(norm, output=signed),
        "norm with a twin": scaled(norm, output=signed, twin=True),
        "norm of a map": scaled(
            boundary(of_a_map, (7, 48), scale=(48,), shift=(48,)), output=signed, twin=True
        ),
        "map": scaled(boundary(doubled, (7, 48)), output=signed, twin=True),
        "pool": scaled(pool, output=unsigned),
        "attention": scaled(attention(77, 3, 64, masked=True), output=signed),
        "narrow attention": scaled(attention(197, 2, 32, masked=False), output=signed),
    }


def write_resnet(folder, seed=0):
    """Two blocks, of which the second has a shortcut. Its samples are beside it."""
    rng, tensors = np.random.default_rng(seed), {}
    for conv, norm, shape in [
        ("conv1", "bn1", (16, 3, 7, 7)),
        ("layer1.0.conv1", "layer1.0.bn1", (16, 16, 3, 3)),
        ("layer1.0.conv2", "layer1.0.bn2", (16, 16, 3, 3)),
        ("layer2.0.conv1", "layer2.0.bn1", (32, 16, 3, 3)),
        ("layer2.0.conv2", "layer2.0.bn2", (32, 32, 3, 3)),
        ("layer2.0.downsample.0", "layer2.0.downsample.1", (32, 16, 1, 1)),
        ("layer2.1.conv1", "layer2.1.bn1", (32, 32, 3, 3)),
        ("layer2.1.conv2", "layer2.1.bn2", (32, 32, 3, 3)),
    ]:
        tensors[f"{conv}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        for part, low in (
            ("weight", 0.5),
            ("bias", -0.5),
            ("running_mean", -0.5),
            ("running_var", 0.5),
        ):
            tensors[f"{norm}.{part}"] = rng.uniform(low, low + 1, shape[0])
    tensors |= {"fc.weight": rng.normal(0, 0.3, (10, 32)), "fc.bias": rng.normal(size=10)}
    folder.mkdir(exist_ok=True)
    save_file(
        {name: x.astype(np.float32) for name, x in tensors.items()},
        path := folder / "wide.safetensors",
    )
    (folder / "config.json").write_text(json.dumps(RESNET_CONFIG))
    np.save(folder / "samples.npy", images(24))
    return path


def resnet_entry(folder):
    """For a config's `models`."""
    source, samples = str(write_resnet(folder)), str(folder / "samples.npy")
    return {"id": "tiny", "source": source, "image_size": IMAGE, "samples": samples}


def write_bert(folder):
    """Of width 32, for up to 24 tokens. Two channels of its first norm are far out of scale."""
    rng, wider = np.random.default_rng(0), {8: 32, 16: 64, 6: 24}
    shapes = {name: [wider.get(n, n) for n in x.shape] for name, x in bert_tensors().items()}
    tensors = {
        name: rng.standard_normal(shape, np.float32) / 8 + ("LayerNorm.weight" in name)
        for name, shape in shapes.items()
    }
    tensors["embeddings.LayerNorm.weight"][:2] *= 30
    for part in ("query", "key", "value"):
        tensors[f"encoder.layer.0.attention.self.{part}.weight"][:, :2] /= 30
    sizes = {"hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 24}
    return save_folder(folder, tensors, BERT_CONFIG | sizes)


def write_qdq(folder, **options):
    """As ONNX Runtime's quantiser writes a small residual network."""
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Reader(CalibrationDataReader):
        batches = iter([{"x": images(8, 8)}])

        def get_next(self):
            return next(self.batches, None)

    text = """(float[N, 3, 8, 8] x) => (float[N, 16, 8, 8] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, stem) first = Relu(a)
        b = Conv<pads = [1, 1, 1, 1]>(first, window, bias) c = Add(b, first)
        d = Conv(c, pointwise) e = Conv<pads = [1, 1, 1, 1]>(d, last) y = Tanh(e) }"""
    rng = np.random.default_rng(0)
    shapes = {"stem": (32, 3, 3, 3), "window": (32, 32, 3, 3), "pointwise": (32, 32, 1, 1)}
    weights = {
        name: rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
        for name, shape in (shapes | {"last": (16, 32, 3, 3), "bias": (32,)}).items()
    }
    plain = save(folder / "plain.onnx", text, 17, **weights)
    quantize_static(plain, path := folder / "qdq.onnx", Reader(), **options)
    return path


class Calibrated(NamedTuple):
    network: object
    workload: Workload
    samples: list

    @classmethod
    def resnet(cls, folder):
        size = Workload(image_size=(IMAGE, IMAGE))
        return cls(open_network(str(write_resnet(folder))), size, [images(24)])

    @classmethod
    def bert(cls, folder):
        text = list(padded_text(48, 20).values())
        return cls(open_network(str(write_bert(folder))), Workload(20), text)

    @property
    def graph(self):
        return self.network.graph(self.workload)

    def steps(self, backends, math, batch=2, **others):
        """Each boundary's default, in `math` unless `others` name another for it."""
        graph = self.graph
        steps = {
            x.name: Step((x.name,), "", "", others.get(x.name, math)) for x in graph.boundaries
        }
        steps = scaled_steps(
            graph, steps, scales_for(graph, self.samples, {math, *others.values()})
        )
        for each in scaled_graph(graph, steps, math).boundaries:
            problem = each.problem(batch, steps[each.name].math)
            backend, candidate = next(backends.options(problem, None))
            steps[each.name] = replace(steps[each.name], backend=backend, candidate=candidate.name)
        return steps

    def model(self, device, math, **others):
        """On our own kernels. With `others` it is mixed, and loaded as such."""
        backends = OpenBackends(device, backends_on(device.kind, driver_only=True))
        tuned = {2: Tuned(list(self.steps(backends, math, **others).values()), 1.0)}
        math = "fp32" if others else math
        return Model([LoadedPlan(self.network, backends, math, self.workload, tuned, strict=True)])


def distance(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
