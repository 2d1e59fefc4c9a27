"""Models saved in the ways that people's tools save them."""

import json

import numpy as np
from safetensors.numpy import save_file

from tunebench.frontends import open_network

INDEX = "model.safetensors.index.json"
BERT_CONFIG = {
    "model_type": "bert",
    "vocab_size": 11,
    "max_position_embeddings": 6,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


def bert_tensors():
    shapes = {
        f"embeddings.{kind}_embeddings.weight": (rows, 8)
        for kind, rows in (("word", 11), ("position", 6), ("token_type", 2))
    }
    layer = "encoder.layer.0"
    for module, shape in {
        "embeddings.LayerNorm": (8,),
        **{f"{layer}.attention.self.{part}": (8, 8) for part in ("query", "key", "value")},
        f"{layer}.attention.output.dense": (8, 8),
        f"{layer}.attention.output.LayerNorm": (8,),
        f"{layer}.intermediate.dense": (16, 8),
        f"{layer}.output.dense": (8, 16),
        f"{layer}.output.LayerNorm": (8,),
    }.items():
        shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def seeded_tensors(name):
    """Those that a built-in model is made of."""
    network, tensors = open_network(f"builtin://{name}"), {}
    take = network.checkpoint.take
    network.checkpoint.take = lambda key, *shape: tensors.setdefault(key, take(key, *shape))
    network.graph()
    return {key: np.asarray(values) for key, values in tensors.items()}


def linear(name, rows, columns=8):
    rng = np.random.default_rng(rows)
    weight, bias = (rng.normal(0, 0.3, shape) for shape in ((rows, columns), rows))
    return {f"{name}.weight": np.float32(weight), f"{name}.bias": np.float32(bias)}


def prefixed(prefix, tensors):
    return {prefix + name: values for name, values in tensors.items()}


def save_folder(folder, tensors, config=None, metadata=None):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_shards(folder, tensors, count=2):
    """Gives the shards' paths."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    homes = {name: paths[n % count].name for n, name in enumerate(tensors)}
    for path in paths:
        save_file({name: x for name, x in tensors.items() if homes[name] == path.name}, path)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": homes}))
    return paths


def onnx_with_external_data(location):
    """The bytes of a model that adds four floats, which are in the file at `location`."""
    from onnx import TensorProto, helper

    bias = TensorProto(name="b", data_type=TensorProto.FLOAT, dims=[4])
    bias.data_location = TensorProto.EXTERNAL
    bias.external_data.add(key="location", value=location)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 4]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "b"], ["y"])], "add", [x], [y], [bias])
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
