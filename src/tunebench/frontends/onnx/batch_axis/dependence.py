"""How a tensor of a model depends on the batch. Shapes and values are those at one row."""

from dataclasses import dataclass

from tunebench.ir.precision import Array


class MayMix(Exception):
    """It cannot be shown that a node treats each row alone, and alike in every batch."""


def require(condition: object) -> None:
    if not condition:
        raise MayMix


@dataclass(frozen=True, eq=False)
class Dependence:
    axis: int | None = None
    """The axis that grows with the batch. Each row has a part of it, which no other row affects."""
    run: int | None = None
    """The rows take turns along that axis, with this many elements each: 12 in [batch * 12], and
    1 in [12 * batch]. None if all elements along it are equal, so that any number fits."""
    step: Array | None = None
    """What a constant gains, in whole numbers. With an axis, that is from one row to the next, as
    in `arange(batch)`. Without one, it is from one batch size to the next, as in a shape."""

    @property
    def is_fixed(self) -> bool:
        return self.axis is None and self.step is None


FIXED = Dependence()
