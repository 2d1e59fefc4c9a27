"""The dimensions that a file's inputs leave open, and the sizes that they take."""

import ast
import difflib
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tunebench.errors import ConfigError
from tunebench.frontends.network import Workload
from tunebench.frontends.onnx.formulas import names_in, value_of
from tunebench.frontends.onnx.reading import OnnxFile
from tunebench.ir.ops import Shape

USUAL_SIZES = {"sequence_length": 128, "image_size": 224}
NUMBERED = re.compile(r"unk__\d+")
"""tf2onnx gives every dynamic axis a name of its own, even where they are all the batch."""
LONGEST_FORMULA = 200


def _formula(name: str) -> ast.expr | None:
    """Of a name such as `past + 1` or `2*s0`."""
    with suppress(SyntaxError, ValueError):
        if len(name) <= LONGEST_FORMULA and not name.isidentifier():
            found = ast.parse(name.strip(), mode="eval").body
            return found if isinstance(found, ast.BinOp | ast.Call) else None
    return None


class OpenDimensions:
    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self.usual: Mapping[str, int] = {}
        """The sizes that an export was made at."""
        self._roles: dict[str, str | None] = {}
        """Each dynamic dimension, and the setting that also sizes it."""
        for x in file.inputs:
            for axis, name in enumerate(x.dimensions):
                role = None
                if (len(x.dimensions), axis, x.integral) == (2, 1, True):
                    role = "sequence_length"
                elif len(x.dimensions) == 4 and axis > 1 and x.dimensions[1] in (1, 3):
                    role = "image_size"
                if isinstance(name, str):
                    self._roles[name] = self._roles.get(name) or role
        self._formulas = {name: found for name in self._roles if (found := _formula(name))}
        symbols = [name for each in self._formulas.values() for name in names_in(each)]
        self._names = list(dict.fromkeys([*self._roles, *symbols]))

        self._firsts = firsts = [next(iter(x.dimensions), None) for x in file.inputs]
        others = {name for x in file.inputs for name in x.dimensions[1:]}
        named = [name for name in firsts if isinstance(name, str) and name not in others]
        is_shared = named == firsts and not self._formulas.keys() & set(named) - {firsts[0]}
        self.batch = dict.fromkeys(named if is_shared else (), 1)
        """The names of the inputs' first axes at one row, if they may all be one batch."""

    def check(self, asked: Workload) -> None:
        origin = self._file.origin
        if shapeless := [x.name for x in self._file.inputs if not x.has_rank]:
            raise ConfigError(
                f"{origin} does not say how many axes {' and '.join(shapeless)} has, so it has no "
                "size to be tuned at. Declare each input's shape in the file, or `load` it with "
                "no plan and no dimensions, which runs it on ONNX Runtime."
            )
        for option in (*USUAL_SIZES, "tokens"):
            if getattr(asked, option) and option not in self._roles.values():
                raise ConfigError(f"{origin} has no {option} to choose. Remove that setting.")
        if asked.dimensions and not self._roles:
            raise ConfigError(f"{origin} has no dynamic dimensions. Remove that setting.")
        for name in (name for name, _ in asked.dimensions if name not in self._names):
            close = difflib.get_close_matches(name, self._names, n=1)
            choices = f"Choose from {', '.join(self._names)}."
            hint = f"Did you mean {close[0]!r}?" if close else choices
            raise ConfigError(f"{origin} has no dimension {name!r} to choose. {hint}")

    def sizes(self, asked: Workload, assumed: Mapping[str, int]) -> dict[str, int]:
        """Of every dimension: as asked or assumed, or by its formula, or the usual one."""
        side = asked.image_size[0] if asked.image_size else None
        chosen = {"sequence_length": asked.sequence_length, "image_size": side}
        given = {**assumed, **dict(asked.dimensions)}
        sizes = dict(self.usual) | {
            name: chosen[role] or self.usual.get(name, USUAL_SIZES[role])
            for name, role in self._roles.items()
            if role
        }
        first, *others = self._firsts
        rows = given.get(first, 1) if isinstance(first, str) else first or 1
        sizes |= {n: rows for n in others if isinstance(n, str) and NUMBERED.fullmatch(n)}
        sizes = ({first: 1} if isinstance(first, str) else {}) | sizes | given
        for name in self._formulas.keys() - given.keys():
            with suppress(KeyError, ArithmeticError, TypeError, ValueError):
                sizes[name] = math.floor(value_of(self._formulas[name], sizes))
                if sizes[name] < 0:
                    raise ConfigError(
                        f"{self._file.origin} has a dimension {name}, which would be "
                        f"{sizes[name]}. Choose other sizes."
                    )
        self._require_all(sizes)
        return sizes

    def _require_all(self, sizes: Mapping[str, int]) -> None:
        unset = [name for name in self._roles if name not in sizes]
        # A formula may follow from the plain names, once those are given.
        if unset := [name for name in unset if name not in self._formulas] or unset:
            flags = " ".join(f"--dimension {shlex.quote(f'{name}=SIZE')}" for name in unset)
            raise ConfigError(
                f"{self._file.origin} leaves {', '.join(unset)} open. Pass {flags}, or set "
                "`dimensions`."
            )

    def of_shapes(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """The sizes that a call's inputs have."""
        if all(shape[:1] == (0,) for shape in shapes):  # A call on no items.
            shapes = [(1, *shape[1:]) for shape in shapes]
        sizes: dict[str, int] = {}
        for x, shape in zip(self._file.inputs, shapes, strict=True):
            for name, size in zip(x.dimensions, shape, strict=False):
                if isinstance(name, str):
                    sizes.setdefault(name, size)
        return sizes
