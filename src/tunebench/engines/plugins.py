"""A user's whole-model backend, held to the protocol of peers."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec

from tunebench.devices.base import DeviceKind
from tunebench.engines.base import Peer, Subject
from tunebench.errors import PluginError
from tunebench.ir.precision import Math
from tunebench.plugin_loader import blaming, load_plugins

ANSWERS: dict[str, Any] = {
    "conditions": dict[str, str],
    "devices": Annotated[tuple[DeviceKind, ...], msgspec.Meta(min_length=1)],
    "missing_math": dict[Math, str],
    "declines": str | None,
    "declines_math": str | None,
    "sources": Any,
}
"""The type that each class method must give."""


def _checked(peer: type[Peer], hook: str, answer: Any = Any) -> Callable[..., Any]:
    def call(*arguments: object) -> Any:
        with blaming(peer.name, f"in {hook}"):
            return msgspec.convert(getattr(peer, hook)(*arguments), answer)

    return call


def _vetted(peer: type[Peer]) -> type[Peer]:
    """The same peer, but whatever goes wrong outside a variant names it."""
    for member in ("reads", "packages", "variant_names"):
        try:
            msgspec.convert(getattr(peer, member, ()), tuple[str, ...])
        except msgspec.ValidationError as error:
            raise PluginError(
                f"Plugin {peer.name} needs a tuple of strings for `{member}`. A lone one takes a "
                "comma after it."
            ) from error
    methods = {hook: _checked(peer, hook) for hook in ("__init__", "variants")}
    answers = {hook: _checked(peer, hook, kind) for hook, kind in ANSWERS.items()}

    def declines(subject: Subject, batch: int) -> Any:
        if subject.workload.depth:
            return "a plugin is not given the tokens that are in the cache at a depth"
        return answers["declines"](subject, batch)

    asked = {hook: staticmethod(x) for hook, x in (answers | {"declines": declines}).items()}
    return type(peer.__name__, (peer,), {**methods, **asked})


def plugged_peers(specs: Sequence[str]) -> dict[str, type[Peer]]:
    plugins = load_plugins(specs).items()
    return {name: _vetted(each) for name, each in plugins if issubclass(each, Peer)}
