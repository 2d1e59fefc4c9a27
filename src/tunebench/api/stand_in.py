"""A loaded model that is called, and answers, as the PyTorch module that it was exported from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunebench.errors import InputError
from tunebench.frontends.pytorch.calls import PLAIN, ModuleCall, leaves, mapped, tensors_of
from tunebench.runtime.model import Model

KEPT_ATTRIBUTES = "config", "dtype"
"""Code that is written for a transformers model reads them."""


@Model.register
class StandIn(nn.Module):
    """What `tunebench.tune` returns for a module. It can take that module's place in another."""

    def __init__(
        self,
        model: Model,
        source: Path,
        call: ModuleCall,
        example_result: Any,
        dimensions: Sequence[Sequence[int | str]],
    ) -> None:
        """It keeps none of the module's weights, so that they can be freed."""
        super().__init__()
        self.model, self.source = model, source
        self._names, self._constants = call.names, call.constants
        self._inputs = list(call.inputs)
        self._examples = [
            (x.dtype, sizes) for x, sizes in zip(call.inputs.values(), dimensions, strict=True)
        ]
        self._accepted: Sequence[object] = ()
        """The shapes and types of the last call."""
        self._form = mapped(example_result, lambda _, y: y.to("meta") if torch.is_tensor(y) else y)
        self._outputs = tensors_of(leaves(self._form))
        for name in (name for name in KEPT_ATTRIBUTES if hasattr(call.module, name)):
            setattr(self, name, getattr(call.module, name))
        self.eval()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)

    def extra_repr(self) -> str:
        return repr(self.model)

    @torch.compiler.disable  # A larger model may be compiled.
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self._names.leaves(args, kwargs)
        inputs = [given.pop(name, None) for name in self._inputs]
        plain = all(isinstance(each, PLAIN) for each in given.values())  # Arrays have no `==`.
        if not (plain and given == self._constants and all(map(torch.is_tensor, inputs))):
            raise self._unlike_the_example(self._names.leaves(args, kwargs))
        if (signature := [(x.shape, x.dtype) for x in inputs]) != self._accepted:
            for name, x, example in zip(self._inputs, inputs, self._examples, strict=True):
                _check_input(name, x, *example)
            self._accepted = signature
        result = self.model(*[x.detach() if x.requires_grad else x for x in inputs])
        outputs = result.values() if isinstance(result, dict) else [result]
        found = {
            name: (y if like.ndim else y.reshape(())).to(like.dtype)
            for (name, like), y in zip(self._outputs.items(), outputs, strict=True)
        }
        return found[""] if "" in found else mapped(self._form, found.get)

    def _unlike_the_example(self, given: Mapping[str, Any]) -> InputError:
        def described(arguments: Mapping[str, Any]) -> str:
            return ", ".join(
                name if isinstance(x, Tensor) else f"{name}={_shown(x)}"
                for name, x in arguments.items()
            )

        example = dict.fromkeys(self._inputs, Tensor()) | self._constants
        return InputError(
            f"The module was tuned for the call ({described(example)}), and got "
            f"({described(given)}). PyTorch tensors may change, and any other argument needs "
            "its own tune."
        )


def _shown(value: Any) -> str:
    return f"{value!r:.40}" if isinstance(value, PLAIN) else f"<{type(value).__name__}>"


def _check_input(name: str, x: Tensor, dtype: torch.dtype, sizes: Sequence[int | str]) -> None:
    """The file would take a multiple of a fixed batch, and any type, where the module may not."""
    pairs = zip(sizes, x.shape, strict=True)
    if x.ndim != len(sizes) or any(isinstance(size, int) and size != n for size, n in pairs):
        raise InputError(
            f"{name} has shape {list(x.shape)}, and the module could be exported only for "
            f"[{', '.join(map(str, sizes))}]. Tune it with an example of this shape."
        )
    if len({(each.is_floating_point, each == torch.bool) for each in (x.dtype, dtype)}) > 1:
        raise InputError(
            f"{name} has type {x.dtype}, and the example had {dtype}. Convert it, or tune the "
            "module with an example of this type."
        )
