"""Matches the arrays of a call to the model's inputs, and checks them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tunebench.devices.interop import NUMPY, ArrayLibrary, is_device_array, type_name
from tunebench.errors import InputError
from tunebench.ir.graph import Port, Tensor
from tunebench.ir.ops import Shape
from tunebench.ir.precision import Array

Check = Callable[[Array], None]
"""Looks at an argument's values, on the host."""
DEFAULTS = {"attention_mask": 1, "token_type_ids": 0, "pixel_mask": 1}
MAIN_INPUTS = "input_ids", "input_values", "pixel_values"
"""As transformers names them. Beside one, the `DEFAULTS` may be left out."""
INTEGERS, FLOATS = ("bool", "int", "uint"), ("float", "bfloat")


@dataclass(frozen=True)
class Match:
    """Where the inputs are among a call's arrays, which its `defaults` follow."""

    places: tuple[int, ...]
    defaults: tuple[Array, ...]
    shapes: tuple[Shape, ...]
    """Of the inputs."""
    unused_types: int | None
    """The place of token types that these inputs do not include."""

    def with_positions(self, given: int) -> "Match":
        """With one more input, which numbers each row's tokens. The call has `given` arrays."""
        shape = self.shapes[0]
        places = *self.places, given + len(self.defaults)
        defaults = *self.defaults, np.broadcast_to(np.arange(shape[1]), shape)
        return replace(self, places=places, defaults=defaults, shapes=(*self.shapes, shape))


def names_of(ports: Sequence[Port], positional: int, named: Sequence[str]) -> list[str]:
    """The name of each argument."""
    names = [port.tensor.name for port in ports]
    allowed = set(names[positional:])
    allowed |= {"pixel_values"} if "pixels" in allowed else set()  # Its name in transformers.
    if "input_ids" in names and "token_type_ids" not in names:
        allowed.add("token_type_ids")
    if positional > len(names) or not allowed.issuperset(named):
        got = [f"{positional} by position", *sorted(named)]
        raise InputError(f"The model takes ({', '.join(names)}), and got {', '.join(got)}.")
    renamed = {} if "pixel_values" in names else {"pixel_values": "pixels"}
    return [*names[:positional], *(renamed.get(name, name) for name in named)]


def as_array(name: str, value: Any, library: ArrayLibrary) -> Any:
    try:
        return library.view(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array ({error}).") from error


def match(ports: Sequence[Port], names: Sequence[str], arrays: Sequence[Any]) -> Match:
    for name, array in zip(names, arrays, strict=True):
        if not _kind_of(array).startswith(INTEGERS + FLOATS):
            raise InputError(f"{name} has type {array.dtype}, expected real numbers.")
    wanted, place_of = [port.tensor.name for port in ports], {n: i for i, n in enumerate(names)}
    unused_types = None if "token_type_ids" in wanted else place_of.get("token_type_ids")
    shapes, defaults = [tuple(array.shape) for array in arrays], []
    for name in (name for name in wanted if name not in place_of):
        main = next((place_of[each] for each in MAIN_INPUTS if each in place_of), None)
        if name not in DEFAULTS or main is None:
            raise InputError(f"The model takes ({', '.join(wanted)}), and {name} is missing.")
        place_of[name] = len(shapes)
        image = shapes[place_of.get("pixel_values", main)]
        shapes.append((*image[:1], *image[2:]) if name == "pixel_mask" else shapes[main] or (1,))
        defaults.append(np.broadcast_to(np.int64(DEFAULTS[name]), shapes[-1]))
    places = tuple(place_of[name] for name in wanted)
    return Match(places, tuple(defaults), tuple(shapes[place] for place in places), unused_types)


def input_shapes(
    inputs: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Shape, ...]:
    """Before there is a graph, which may need them."""
    ports = [Port(Tensor(name, ()), ()) for name in inputs]
    names = names_of(ports, len(positional), list(named))
    given = [*positional, *named.values()]
    return match(ports, names, [x if hasattr(x, "shape") else np.asarray(x) for x in given]).shapes


def count_items(ports: Sequence[Port], shapes: Sequence[Shape]) -> int:
    """The inputs must agree on it, and have their ports' shapes."""
    shapes = [x if x or port.shape else (1,) for port, x in zip(ports, shapes, strict=True)]
    lead, given = next(each for each in zip(ports, shapes, strict=True) if each[0].rows)
    count = given[0] // lead.rows if given else 0
    for port, shape in zip(ports, shapes, strict=True):
        if shape != (count * port.rows, *port.shape):
            open_rows = "batch" if port.rows == 1 else f"a multiple of {port.rows}"
            rows = open_rows if port is lead else count * port.rows
            expected = ", ".join(map(str, (rows, *port.shape)))
            if port.tensor.name == "pixels" and shape[1:2] != port.shape[:1]:
                expected = f"batch, {port.shape[0]}, height, width"
            raise InputError(f"{port.tensor.name} has shape {list(shape)}, expected [{expected}].")
    return count


def value_checks(
    ports: Sequence[Port], found: Match, arrays: Sequence[Any], on_host: bool
) -> list[tuple[int, Check]]:
    """What each call must look at, by place. The types are checked now."""
    checks: list[tuple[int, Check]] = []
    if found.unused_types is not None:
        checks.append((found.unused_types, _check_one_type))
    for port, place in zip(ports, found.places, strict=True):
        if place < len(arrays) and (check := _check_for(port, arrays[place], on_host)):
            checks.append((place, partial(check, port)))
    return checks


def checked_out(out: Any, shape: Shape, element: str, library: ArrayLibrary) -> Any:
    """The caller's `out`, as the library's array."""
    if hasattr(out, "dtype") and (library.is_ready(out) or is_device_array(out) != library.on_host):
        result = out if library.is_ready(out) else library.view(out)
        writable = not library.on_host or result.flags.writeable
        fits = (tuple(result.shape), type_name(result)) == (shape, element)
        if writable and fits and library.is_dense(result):
            return result
    raise InputError(
        f"out must be a contiguous {element} array of shape {list(shape)}, where the inputs are."
    )


def checked_items(
    ports: Sequence[Port], positional: Sequence[Any], named: Mapping[str, Any]
) -> list[Array]:
    """Each input on the host, with the items along its first axis."""
    names = names_of(ports, len(positional), list(named))
    given = zip(names, (*positional, *named.values()), strict=True)
    arrays = [as_array(name, value, NUMPY) for name, value in given]
    found = match(ports, names, arrays)
    count = count_items(ports, found.shapes)
    for place, check in value_checks(ports, found, arrays, on_host=True):
        check(arrays[place])
    arrays += found.defaults
    placed = zip(ports, found.places, strict=True)
    return [arrays[place].reshape(count, port.rows, *port.shape) for port, place in placed]


def _kind_of(array: Any) -> str:
    """The type's name, in either byte order."""
    return str(getattr(array.dtype, "name", type_name(array)))


def _check_for(port: Port, array: Any, on_host: bool) -> Callable[[Port, Array], None] | None:
    """Looking at a device array stalls its stream, so the kernels give NaN for what they can see.

    That is a bad index or mask. A mask of floats would be rounded first, and they cannot see
    that an integer is too large for the file's type.
    """
    tensor, kind = port.tensor, _kind_of(array)
    if tensor.content == "padding_mask":
        return _check_mask if on_host or kind.startswith(FLOATS) else None
    if tensor.content not in ("tokens", "integers", "amounts", "divisors"):
        return None
    if kind.startswith(FLOATS) or (kind == "bool" and tensor.content == "tokens"):
        raise InputError(f"{tensor.name} has type {array.dtype}, expected integers.")
    is_index = tensor.content not in ("amounts", "divisors") and tensor.vocabulary
    if is_index and not on_host:
        return None
    if not is_index and (kind == "bool" or _takes(port, np.iinfo(kind).min, np.iinfo(kind).max)):
        return None
    return _check_tokens if tensor.content == "tokens" else _check_integers


def _check_one_type(types: Array) -> None:
    if np.count_nonzero(types):
        raise InputError(
            "token_type_ids must be all 0 for a model that has no token types. Leave them out."
        )


def _range_of(port: Port) -> range:
    bound = port.tensor.vocabulary or 1 << (64 if port.unsigned else 63)
    return range(0 if port.unsigned else -bound, bound)


def _takes(port: Port, *integers: int) -> bool:
    return all(each in _range_of(port) for each in integers)


def _extremes(values: Array) -> tuple[int, ...]:
    """On a sentence's few tokens, this is quicker than `min` and `max`."""
    return (values.item(values.argmin()), values.item(values.argmax())) if values.size else ()


def _check_integers(port: Port, values: Array) -> None:
    if not _takes(port, *_extremes(values)):
        raise InputError(
            f"{port.tensor.name} holds values from {values.min()} to {values.max()}, and the "
            f"model takes {_range_of(port).start} to {_range_of(port).stop - 1}."
        )


def _check_mask(port: Port, mask: Array) -> None:
    """An additive mask keeps what is 0, and token types are mostly 0, so neither may pass."""
    tensor, kept = port.tensor, mask == 1
    if (ones := np.count_nonzero(kept)) == mask.size > 0:
        return
    if ones != np.count_nonzero(mask):
        raise InputError(
            f"{tensor.name} holds {mask[~kept & (mask != 0)][0]}, and as a mask it takes 1 for a "
            "token and 0 for padding. Pass the tokenizer's attention_mask, not an additive one."
        )
    if not (attended := kept.any(-1)).all():
        raise InputError(
            f"Row {attended.argmin()} of {tensor.name} is all 0, which leaves no token to attend "
            "to. Pass the tokenizer's attention_mask, not token types or an additive mask."
        )


def _check_tokens(port: Port, ids: Array) -> None:
    tensor = port.tensor
    for each in _extremes(ids):
        if not 0 <= each < tensor.vocabulary:
            table = "model's table" if tensor.name == "token_type_ids" else "vocabulary"
            raise InputError(
                f"{tensor.name} holds {each}, outside the {table} of {tensor.vocabulary}. "
                "Use the model's own tokenizer."
            )
