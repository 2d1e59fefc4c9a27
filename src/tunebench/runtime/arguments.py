"""Checks the arrays of a call against the model's inputs, on the host or on the device."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tunebench.devices import interop
from tunebench.errors import InputError
from tunebench.ir.graph import Graph, Port
from tunebench.ir.precision import EXACT_INTEGERS


def gather(
    ports: Sequence[Port], positional: Sequence[Any], named: Mapping[str, Any]
) -> tuple[list[Any], Any]:
    """The inputs in order, and the module of their kind of array: NumPy or CuPy."""
    names, named = [port.tensor.name for port in ports], dict(named)
    one_type_only = "input_ids" in names and "token_type_ids" not in names
    types = named.pop("token_type_ids", None) if one_type_only else None
    if "pixels" in names and "pixel_values" in named:  # Its name in transformers.
        named["pixels"] = named.pop("pixel_values")
    if len(positional) > len(names) or not named.keys() <= set(names[len(positional) :]):
        got = [f"{len(positional)} by position", *sorted(named)]
        raise InputError(f"The model takes ({', '.join(names)}), and got {', '.join(got)}.")
    given = {
        name: x
        for name, x in (dict(zip(names, positional, strict=False)) | named).items()
        if x is not None
    }

    xp = interop.cupy() if any(map(interop.is_device_array, given.values())) else np
    arrays = {name: _as_array(name, value, xp) for name, value in given.items()}
    if types is not None and _as_array("token_type_ids", types, xp).any():
        raise InputError("Only token type 0 is implemented. Encode one sentence at a time.")
    if "input_ids" in arrays:
        for name, usual in (("attention_mask", 1), ("token_type_ids", 0)):
            if name in names and name not in arrays:
                one = xp.full(1, usual, np.int64)
                arrays[name] = xp.broadcast_to(one, arrays["input_ids"].shape or 1)
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"The model takes ({', '.join(names)}), and {missing[0]} is missing.")
    return [arrays[name] for name in names], xp


def _as_array(name: str, value: Any, xp: Any) -> Any:
    try:
        array = (
            interop.as_cupy(value)
            if interop.is_device_array(value)
            else xp.asarray(np.asarray(value))
        )
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array ({error}).") from error
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise InputError(f"{name} has type {array.dtype}, expected real numbers.")
    return array


def as_items(ports: Sequence[Port], arrays: Sequence[Any], xp: Any) -> list[Any]:
    """Each input with the items along its first axis.

    Device arrays become contiguous and of the model's type. Host arrays do so batch by batch.
    """
    arrays = [x if x.ndim or port.shape else x[None] for port, x in zip(ports, arrays, strict=True)]
    count, items = arrays[0].shape[0] // ports[0].rows if arrays[0].ndim else 0, []
    for port, array in zip(ports, arrays, strict=True):
        tensor = port.tensor
        if array.shape != (count * port.rows, *port.shape):
            open_rows = "batch" if port.rows == 1 else f"a multiple of {port.rows}"
            rows = open_rows if port is ports[0] else count * port.rows
            expected = ", ".join(map(str, (rows, *port.shape)))
            if tensor.name == "pixels" and array.shape[1:2] != port.shape[:1]:
                expected = f"batch, {port.shape[0]}, height, width"
            raise InputError(f"{tensor.name} has shape {list(array.shape)}, expected [{expected}].")
        if tensor.content == "tokens":
            _check_tokens(array, port, on_host=xp is np)
        if tensor.content in ("integers", "amounts"):
            _check_integers(array, port, on_host=xp is np)
        # Looking at a device array stalls its stream, so there the kernels give NaN for a bad mask
        # of integers. Floats would be rounded before the kernels saw them.
        if tensor.content == "padding_mask" and (xp is np or array.dtype.kind not in "biu"):
            _check_mask(array, tensor.name)
        ready = array if xp is np else xp.ascontiguousarray(array, tensor.element)
        items.append(ready.reshape(count, port.rows, *port.shape))
    return items


def name_outputs(graph: Graph, result: Any, xp: Any) -> Any:
    """The one output of a model, or a dict of its several."""
    if not graph.results[1:]:
        return result
    ends = accumulate(each.size for each in graph.results)
    return {
        each.name: xp.ascontiguousarray(result[:, end - each.size : end]).reshape(-1, *each.shape)
        for each, end in zip(graph.results, ends, strict=True)
    }


def _check_integers(values: Any, port: Port, on_host: bool) -> None:
    name, bound = port.tensor.name, port.tensor.vocabulary or EXACT_INTEGERS
    if values.dtype.kind not in "biu":
        raise InputError(f"{name} has type {values.dtype}, expected integers.")
    # On the device a bad index gives NaN. Any other integer would be rounded, so it is looked at.
    is_index = port.tensor.content == "integers" and port.tensor.vocabulary
    looked_at = values.size and (on_host or not is_index)
    if looked_at and not -bound <= int(values.min()) <= int(values.max()) < bound:
        raise InputError(
            f"{name} holds values from {values.min()} to {values.max()}, and the model takes "
            f"{-bound} to {bound - 1}."
        )


def _check_mask(mask: Any, name: str) -> None:
    """An additive mask keeps what is 0, and token types are mostly 0, so neither may pass."""
    if (others := mask[(mask != 0) & (mask != 1)]).size:
        raise InputError(
            f"{name} holds {others[0]}, and as a mask it takes 1 for a token and 0 for padding. "
            "Pass the tokenizer's attention_mask, not an additive one."
        )
    if (hidden := (mask == 0).all(-1).ravel().nonzero()[0]).size:
        raise InputError(
            f"Row {hidden[0]} of {name} is all 0, which leaves no token to attend to. Pass the "
            "tokenizer's attention_mask, not token types or an additive mask."
        )


def _check_tokens(ids: Any, port: Port, on_host: bool) -> None:
    tensor = port.tensor
    if ids.dtype.kind not in "iu":
        raise InputError(f"{tensor.name} has type {ids.dtype}, expected integers.")
    # Looking at a device array would stall its stream. There an unknown id gives NaN instead.
    if on_host and ids.size and not 0 <= ids.min() <= ids.max() < tensor.vocabulary:
        unknown = ids.min() if ids.min() < 0 else ids.max()
        raise InputError(
            f"{tensor.name} holds {unknown}, outside the vocabulary of {tensor.vocabulary}. "
            "Use the model's own tokenizer."
        )
