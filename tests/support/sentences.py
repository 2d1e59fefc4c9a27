"""Small folders as sentence-transformers saves them."""

import json

from safetensors.numpy import save_file

from support.heads import encoder
from support.saved import linear

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
NORMALIZE = "Normalize", None, None


def pooling(*modes, **config):
    return "Pooling", {"embedding_dimension": 8, "pooling_mode": modes} | config, None


def dense(width, depth=8, activation="Tanh", **config):
    tensors = linear("linear", width, depth)
    if not config.get("bias", True):
        del tensors["linear.bias"]
    function = f"torch.nn.modules.activation.{activation}"
    usual = {"in_features": depth, "out_features": width, "activation_function": function}
    return "Dense", usual | config, tensors


def sentence_folder(folder, *modules, first=""):
    """Each module is its class, its config and its tensors. `first` is the encoder's folder."""
    encoder(folder / first, "BertModel", {})
    listed = [{"path": first, "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, tensors) in enumerate(modules, 1):
        own = folder / f"{number}_{kind}"
        name = kind if "." in kind else f"sentence_transformers.models.{kind}"
        listed.append({"path": own.name, "type": name})
        if config:
            own.mkdir(exist_ok=True)
            (own / "config.json").write_text(json.dumps(config))
        if tensors:
            save_file(tensors, own / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def every_module(folder):
    return sentence_folder(folder, pooling(*MODES), dense(12, 48), NORMALIZE)
