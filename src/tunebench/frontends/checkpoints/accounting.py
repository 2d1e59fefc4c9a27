"""Finds what a model's files hold and our graph leaves out, so that it is refused by name.

A wrong reading passes the accuracy check, whose reference is built from the same graph.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

Implemented = Mapping[str, tuple[object, ...]]
"""For each key that changes the output upstream, the values that we compute. Null is unset."""

IN_EVERY_CONFIG: Implemented = {
    "quantization_config": ({},),
    "per_layer_config": ({},),
    "configuration_files": ([],),  # Other configs, of which transformers takes one by its version.
}

_BUFFERS = re.compile(r"(.*\.)?(position_ids|token_type_ids|num_batches_tracked|inv_freq)")
_BESIDE_THE_MODEL = re.compile(
    r"(\w+_)?(head|classifier|aux|ema|loss|criterion|optimizer|scheduler)(_?\d+|_\w+)?"
    r"|cls|pooler|fc|score|qa_outputs"
)
"""Other heads, and the state of training."""
_NOW_IN_TRANSFORMERS = re.compile(r"(.*--)?modeling_phi3\.Phi3\w+")
"""Classes that Phi-3's repositories still name as their own."""


def other_values(config: Mapping[str, Any], implemented: Implemented) -> Iterator[str]:
    """For a file whose stray keys upstream ignores."""
    for key, values in implemented.items():
        if config.get(key) not in (None, *values):
            yield f"{key}: {config[key]!r:.60}"


def other_keys(config: Mapping[str, Any], known: Collection[str]) -> Iterator[str]:
    """For a file or a section whose every key upstream acts on, once it is turned on."""
    return (f"{key}: {value!r:.60}" for key, value in config.items() if value and key not in known)


def custom_code(config: Mapping[str, Any]) -> Iterator[str]:
    """A repository's own model class may compute anything from the same tensors."""
    classes = config.get("auto_map")
    if isinstance(classes, Mapping):
        named = (str(name) for key, name in classes.items() if key.startswith("AutoModel"))
        own = sorted(name for name in named if not _NOW_IN_TRANSFORMERS.fullmatch(name))
        yield from (f"code of its own (auto_map: {name})" for name in own[:1])


def _top_module(name: str) -> str:
    return name.partition(".")[0]


def is_harmless(name: str, read: Collection[str], scalar: bool, with_head: bool) -> bool:
    """Whether the output is the same without this tensor, given the names of those in use."""
    if _BUFFERS.fullmatch(name):
        return True
    module = _top_module(name)
    if name not in read and module in map(_top_module, read):
        return False
    return scalar or not with_head or bool(_BESIDE_THE_MODEL.fullmatch(module))
