"""Boundaries that read or write 8 bits, and a ResNet that is wide enough for them."""

import json
from dataclasses import replace

import numpy as np
from safetensors.numpy import save_file

from support.boundaries import attention, boundary, product
from support.tiny import IMAGE, RESNET_CONFIG, images
from tunebench.ir import ops
from tunebench.ir.ops import Access, Call, Load, Map
from tunebench.ir.random_inputs import TYPICAL_CODE
from tunebench.ir.scales import Scale
from tunebench.lowering.eight_bit import with_scales
from tunebench.lowering.trial_scales import fitted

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
