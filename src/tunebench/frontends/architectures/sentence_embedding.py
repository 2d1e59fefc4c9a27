"""Turns any encoder's last hidden state into a sentence's vector, as sentence-transformers does."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from tunebench.errors import SourceError, UnknownArchitectureError
from tunebench.frontends.architectures.layers import gelu, linear, named, relu
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.checkpoints.sentence_modules import SentenceModules
from tunebench.ir import ops
from tunebench.ir.indexing import concatenated
from tunebench.ir.values import PlainGraph, Value, apply, operation, sliced

TOKENS, SENTENCE = "token_embeddings", "sentence_embedding"
POOLS: dict[str, tuple[ops.PoolMode, str]] = {
    "cls": ("first", "pooling_mode_cls_token"),
    "max": ("maximum", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("sum_over_root", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
"""Our name for each mode, and the switch that older configs have for it, in their order."""
ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "Identity": lambda x: x,
    "ReLU": relu,
    "GELU": gelu,
    "Tanh": lambda x: apply("tanh", x),
    "Sigmoid": lambda x: apply("sigmoid", x),
    "Softplus": lambda x: apply("softplus", x),
    "SiLU": lambda x: x * apply("sigmoid", x),
    "Mish": lambda x: x * apply("tanh", apply("softplus", x)),
    "LeakyReLU": lambda x: apply("maximum", x, x * ops.LEAKY_SLOPE),
    "ELU": lambda x: relu(x) + apply("exp", apply("minimum", x, 0.0)) - 1.0,
}
"""torch.nn's classes, with their default arguments."""
LAYER_NORM_EPS, SHORTEST_LENGTH = 1e-5, 1e-12


def with_sentence_vector(encoder: PlainGraph, modules: SentenceModules) -> PlainGraph:
    inputs = {port.tensor.name: x for x, port in encoder.inputs.items()}
    vector = sentence_vector(encoder.output, inputs, modules)
    return replace(encoder, output=vector, seen_as=None, results=(), gives_features=True)


def sentence_vector(hidden: Value, inputs: Mapping[str, Value], modules: SentenceModules) -> Value:
    """[B, channels], from an encoder's last hidden state [B, T, D] and its inputs by name."""
    if not (mask := inputs.get("attention_mask")):
        raise UnknownArchitectureError(
            f"{modules.origin} pools a model that takes no attention_mask, which is not "
            "implemented. The task features gives the last hidden state."
        )
    features = {TOKENS: hidden}

    def feature(name: str) -> Value:
        if name not in features:
            raise SourceError(f"{modules.origin} has no module that gives the {name}. Check it.")
        return features[name]

    for kind, module in modules.modules:
        name = Path(module.origin).name
        if kind == "Pooling":
            features[SENTENCE] = _pooled(name, module, features[TOKENS], mask)
        else:
            source = str(module.config.get("module_input_name", SENTENCE))
            target = str(module.config.get("module_output_name") or source)
            features[target] = LAYERS[kind](name, module, feature(source))
        module.refuse_unread("")
    if feature(SENTENCE).rank != 2:
        raise SourceError(f"{modules.origin} has no module that pools the tokens. Check it.")
    return sliced(features[SENTENCE], {-1: slice(modules.kept_channels)})


def _pooled(name: str, module: Checkpoint, tokens: Value, mask: Value) -> Value:
    switched = [mode for mode, (_, switch) in POOLS.items() if module.config.get(switch)]
    modes = module.listed("pooling_mode") or switched or ["mean"]
    module.require({}, *(f"pooling_mode: {mode!r}" for mode in modes if mode not in POOLS))
    if not module.config.get("include_prompt", True) and modes != ["lasttoken"]:
        raise module.unimplemented(
            "include_prompt: false (token ids do not show where a prompt ends; if your texts have "
            "none, set it to true)"
        )
    pools = [operation(f"{name}.{m}", ops.PoolTokens(POOLS[m][0]), tokens, mask) for m in modes]
    return named(name, concatenated(pools, 1))


def _dense(name: str, module: Checkpoint, x: Value) -> Value:
    depth, width = module.setting("in_features", int), module.setting("out_features", int)
    if depth != x.shape[-1]:
        raise module.inconsistent(f"has in_features: {depth}, and its input has {x.shape[-1]}")
    function = module.setting("activation_function", str, "torch.nn.Tanh")
    activation = ACTIVATIONS.get(function.rpartition(".")[2])
    if not (activation and function.startswith("torch.nn.")):
        raise module.unimplemented(f"activation_function: {function!r}")
    zeros = np.zeros(width, np.float32)
    bias = module.take("linear.bias", width) if module.setting("bias", bool, True) else zeros
    y = activation(linear(name, x, module.take("linear.weight", width, depth), bias))
    if not module.setting("use_residual", bool, False):
        return y
    if width != depth:
        x = linear(f"{name}.residual", x, module.take("residual.weight", width, depth), zeros)
    return y + x


def _layer_norm(name: str, module: Checkpoint, x: Value) -> Value:
    scale, shift = (module.take(f"norm.{part}", x.shape[-1]) for part in ("weight", "bias"))
    return operation(name, ops.LayerNorm(LAYER_NORM_EPS), x, scale=scale, shift=shift)


def _unit_length(name: str, _: Checkpoint, x: Value) -> Value:
    """As an RMS norm, since squares in elementwise work would overflow fp16."""
    width = x.shape[-1]
    norm = ops.RmsNorm(SHORTEST_LENGTH**2 / width)
    return operation(name, norm, x, scale=np.full(width, width**-0.5))


LAYERS: dict[str, Callable[[str, Checkpoint, Value], Value]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _unit_length,
    "Dropout": lambda _name, _module, x: x,
}
