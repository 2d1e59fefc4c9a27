"""Undoes what training code does to the names of a model's tensors."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import takewhile

_WRAPPERS = re.compile(r"(?:(?:module|model|net|network|state_dict|base_model)\.)*")
# torch.compile, FSDP and the like also wrap single layers.
_ANYWHERE = re.compile(r"(?<![^.])_(?:orig_mod|(?:forward|(?:fsdp|checkpoint)_wrapped)_module)\.")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


def _unwrapped(name: str) -> tuple[str, str]:
    """The wrappers at the start of a name, and the rest."""
    name = _ANYWHERE.sub("", name)
    wrappers = _WRAPPERS.match(name)
    assert wrappers
    module, dot, last = name[wrappers.end() :].rpartition(".")
    return wrappers[0], module + dot + _OLD_NAMES.get(last, last)


def plain_name(name: str) -> str:
    """`module._orig_mod.norm.gamma` is `norm.weight`."""
    return _unwrapped(name)[1]


def by_plain_name(stored: Collection[str]) -> dict[str, list[str]]:
    """The stored names that each plain name stands for. Several are a tie that nothing breaks."""
    # A prefix that every tensor has is a wrapper too, whatever it is called.
    levels = zip(*(name.split(".")[:-2] for name in stored), strict=False)
    shared = list(takewhile(lambda level: len(set(level)) == 1 < len(level), levels))
    split = {name: _unwrapped(name.split(".", len(shared))[-1]) for name in stored}
    sizes = Counter(wrappers for wrappers, _ in split.values())
    rivals: dict[str, dict[str, int]] = defaultdict(dict)
    for name, (wrappers, plain) in split.items():
        rivals[plain][name] = sizes[wrappers]
    # A wrapper's own `fc` gives way to the `fc` among the rest of the model.
    return {
        plain: sorted(name for name, size in names.items() if size == max(names.values()))
        for plain, names in rivals.items()
    }
