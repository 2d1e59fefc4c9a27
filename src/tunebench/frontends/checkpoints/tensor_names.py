"""Undoes what training code does to the names of a model's tensors."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import takewhile

# transformers puts a model that has a head under the name of its family.
_WRAPPERS = re.compile(
    r"(?:(?:module|model|net|network|state_dict|base_model"
    r"|bert|roberta|vit|resnet|language_model)\.)*"
)
# torch.compile, FSDP and the like also wrap single layers.
_ANYWHERE = re.compile(r"(?<![^.])_(?:orig_mod|(?:forward|(?:fsdp|checkpoint)_wrapped)_module)\.")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
# transformers 5 has these names in memory, and so in a state dict, but not in `save_pretrained`.
_VIT_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_VIT_MODULES = {
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
    "layernorm_before": "layernorm_before",
    "layernorm_after": "layernorm_after",
}


def _split_wrappers(name: str) -> tuple[str, str]:
    """The wrappers at the start of a name, and the rest."""
    name = _ANYWHERE.sub("", name)
    wrappers = _WRAPPERS.match(name)
    assert wrappers
    module, dot, last = name[wrappers.end() :].rpartition(".")
    if (layer := _VIT_LAYER.fullmatch(module)) and layer[2] in _VIT_MODULES:
        module = f"encoder.layer.{layer[1]}.{_VIT_MODULES[layer[2]]}"
    return wrappers[0], module + dot + _OLD_NAMES.get(last, last)


def unwrapped(name: str) -> str:
    """Without what DataParallel, torch.compile and the like add, and otherwise as stored."""
    return _ANYWHERE.sub("", name).removeprefix("module.")


def plain_name(name: str) -> str:
    """`module._orig_mod.norm.gamma` is `norm.weight`."""
    return _split_wrappers(name)[1]


def _split(stored: Collection[str]) -> dict[str, tuple[str, str]]:
    # A prefix that every tensor has is a wrapper too, whatever it is called.
    levels = zip(*(name.split(".")[:-2] for name in stored), strict=False)
    shared = list(takewhile(lambda level: len(set(level)) == 1 < len(level), levels))
    return {name: _split_wrappers(name.split(".", len(shared))[-1]) for name in stored}


def plain_names(stored: Collection[str]) -> dict[str, str]:
    """The plain name of each tensor of one checkpoint."""
    return {name: plain for name, (_, plain) in _split(stored).items()}


def by_plain_name(stored: Collection[str]) -> dict[str, list[str]]:
    """The stored names that each plain name stands for. Several are a tie that nothing breaks."""
    split = _split(stored)
    sizes = Counter(wrappers for wrappers, _ in split.values())
    rivals: dict[str, dict[str, int]] = defaultdict(dict)
    for name, (wrappers, plain) in split.items():
        rivals[plain][name] = sizes[wrappers]
    # A wrapper's own `fc` gives way to the `fc` among the rest of the model.
    return {
        plain: sorted(name for name, size in names.items() if size == max(names.values()))
        for plain, names in rivals.items()
    }
