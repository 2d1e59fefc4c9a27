"""A call of a module, with the tensors of its arguments and of its result laid out by name."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from tunebench.errors import InputError, SourceError
from tunebench.ir.precision import Math

PLAIN = type(None), bool, int, float, str, torch.dtype, torch.device
RESULT = "output"
HALVES: dict[torch.dtype, Math] = {torch.bfloat16: "bf16", torch.float16: "fp16"}
"""The coarser first."""


def mapped(value: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """A copy of nested containers, with `change` applied to each leaf and its dotted name."""

    def inner(key: object, item: Any) -> Any:
        return mapped(item, change, f"{name}.{key}" if name else str(key))

    kind = type(value)
    if is_dataclass(kind):  # As transformers' model outputs are.
        names = (each.name for each in fields(kind) if each.init)
        return kind(**{each: inner(each, getattr(value, each)) for each in names})
    if isinstance(value, Mapping):
        items = {key: inner(key, item) for key, item in value.items()}
        return kind(value.default_factory, items) if isinstance(value, defaultdict) else kind(items)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*map(inner, value._fields, value))
    if isinstance(value, tuple | list):
        return kind([inner(place, item) for place, item in enumerate(value)])
    return change(name, value)


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    mapped(value, found.setdefault, name)
    return found


def tensors_of(named: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: each for name, each in named.items() if isinstance(each, Tensor)}


class Parameters:
    """Those of a `forward`. An argument has one name, whether or not it is passed by position."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        listed = inspect.signature(forward).parameters.values()
        by_position = (x for x in listed if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD))
        self._positional = [each.name for each in by_position]
        self._defaults = {x.name: x.default for x in listed if isinstance(x.default, PLAIN)}

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._positional, args, strict=False))
        named |= {f"input_{place}": args[place] for place in range(len(named), len(args))}
        if twice := named.keys() & kwargs.keys():
            raise InputError(f"{twice.pop()} is given both by position and by name.")
        return named | dict(kwargs)

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Less the arguments that are at their defaults."""
        found: dict[str, Any] = {}
        for name, value in self.named(args, kwargs).items():
            if isinstance(value, Tensor):
                found[name] = value
            elif not (isinstance(value, PLAIN) and self._defaults.get(name, self) == value):
                found |= leaves(value, name)
        return found


class ModuleCall(nn.Module):
    """The module and its example's other arguments, as a function from tensors to tensors."""

    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.module, self.names = module, Parameters(module.forward)
        self._count, self._keywords = len(args), list(kwargs)
        named = self.names.named(args, kwargs)
        self._arguments = {name: mapped(x, _checked_argument, name) for name, x in named.items()}
        self.inputs = tensors_of(leaves(self._arguments))
        """The example's, in the order that `forward` takes them."""
        given = self.names.leaves(args, kwargs)
        self.constants = {name: x for name, x in given.items() if name not in self.inputs}
        if not self.inputs:
            raise InputError("example_inputs holds no tensor. Pass what the module is called with.")

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        given = dict(zip(self.inputs, tensors, strict=True))
        values = list(mapped(self._arguments, given.get).values())
        return values[: self._count], dict(zip(self._keywords, values[self._count :], strict=True))

    def result(self, tensors: Sequence[Tensor]) -> Any:
        """As the module gives it, less any cache of keys and values."""
        args, kwargs = self.arguments(tensors)
        return mapped(self.module(*args, **kwargs), _checked_result)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors_of(leaves(self.result(tensors))).values())

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """A copy with other tensors, those that are plain attributes and the example's too."""
        held = (x for each in self.modules() for x in vars(each).values() if torch.is_tensor(x))
        copies = {
            id(x): convert(x.detach()) for x in (*held, *self.buffers(), *self.inputs.values())
        }
        copies |= {id(x): nn.Parameter(convert(x.detach()), False) for x in self.parameters()}
        return copy.deepcopy(self, copies)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """In `eval()`, with no gradients and no autocast. Afterwards each layer is as it was."""
        modes = {each: each.training for each in self.modules()}
        fast_path = torch.backends.mha.get_fastpath_enabled()
        try:
            with suppress(NotImplementedError):  # One that `torch.export` made has a single mode.
                self.eval()
            # That of `nn.TransformerEncoder` cannot be traced, and zeroes the padded positions.
            torch.backends.mha.set_fastpath_enabled(False)
            with (
                torch.no_grad(),
                torch.autocast("cpu", enabled=False),
                torch.autocast("cuda", enabled=False),
            ):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
            for each, training in modes.items():
                each.training = training

    def result_for(self, tensors: Sequence[Tensor]) -> Any:
        """On copies, since a module may write to its inputs."""
        with self.inference():
            return self.result([each.clone() for each in tensors])


def _checked_argument(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.is_meta or value.is_nested or value.layout != torch.strided:
            raise InputError(f"In example_inputs, {name} must be a dense tensor that has values.")
        return value.detach().clone(memory_format=torch.contiguous_format)
    if not isinstance(value, PLAIN):
        raise InputError(
            f"In example_inputs, {name} is a {type(value).__name__}. Pass PyTorch tensors, numbers "
            "and text, alone or in tuples, lists, dicts and dataclasses."
        )
    return value


def _checked_result(name: str, value: Any) -> Any:
    if type(value).__name__.endswith("Cache"):
        return None  # As transformers gives with `use_cache=False`.
    what = f"The module's {RESULT} {name}".rstrip()
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise SourceError(f"{what} is a number that depends on its inputs. Return it as a tensor.")
    if isinstance(value, Tensor) and value.is_complex():
        raise SourceError(f"{what} is complex. Return torch.view_as_real of it.")
    if not isinstance(value, (Tensor, *PLAIN)):
        raise SourceError(
            f"{what} is a {type(value).__name__}, and not a tensor. Wrap it in a module that "
            "returns tensors, alone or in tuples, lists, dicts and dataclasses."
        )
    return value
