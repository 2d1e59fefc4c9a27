"""Writes each of a pack's weights once, in the narrowest type that changes no result."""

from collections.abc import Collection, Iterable
from typing import cast

import numpy as np

from tunebench.ir import ops
from tunebench.ir.graph import Boundary
from tunebench.ir.precision import PRECISIONS, Array, ElementType, Math, numpy_type
from tunebench.ir.quantised import QuantisedArray
from tunebench.ir.weights import AnyArray, element_of
from tunebench.packs.file import PackWriter, Span
from tunebench.packs.index import StoredArray, StoredBlocks
from tunebench.plan.file import Step

FLOAT32_TECHNIQUE = "direct_"
"""The one convolution kernel that reads float32 filters in every math."""


class WeightWriter:
    def __init__(self, writer: PackWriter, maths: Collection[Math], steps: Iterable[Step]) -> None:
        elements = {PRECISIONS[math].activations for math in maths}
        self._narrow: ElementType = elements.pop() if len(elements) == 1 else "float32"
        self._whole = {x for s in steps if FLOAT32_TECHNIQUE in s.candidate for x in s.boundaries}
        self._writer = writer
        self._written: dict[tuple[str | None, ...], StoredArray | StoredBlocks] = {}

    def store(self, values: AnyArray, owner: Boundary | None, name: str) -> object:
        """As on a device, a weight is the same at every size unless it has a variant."""
        key = (owner.name, name, owner.variants.get(name)) if owner else (None, name)
        if key not in self._written:
            if isinstance(values, QuantisedArray):
                self._written[key] = self._blocks(values)
            elif owner and self._is_rounded(owner, name):
                self._written[key] = self._array(values, self._narrow)
            else:
                self._written[key] = self._array(values, cast(ElementType, element_of(name)))
        return self._written[key]

    def _add(self, values: Array) -> Span:
        return self._writer.add(np.ravel(values).view(np.uint8).data)

    def _array(self, values: AnyArray, element: ElementType) -> StoredArray:
        converted = np.asarray(values).astype(numpy_type(element), copy=False)
        return StoredArray(element, values.shape, self._add(converted))

    def _blocks(self, values: QuantisedArray) -> StoredBlocks:
        bands = ((*band, self._add(values.blocks(n))) for n, band in enumerate(values.bands))
        scale = None if values.scale is None else self._array(values.scale, "float32")
        return StoredBlocks(values.shape[-1], tuple(bands), scale)

    def _is_rounded(self, boundary: Boundary, name: str) -> bool:
        """Whether kernels read it in the type of the activations. Others stay float32."""
        if name in boundary.variants or boundary.name in self._whole:
            return False
        match boundary.op, name:
            case ops.TokenEmbedding(), "words":
                return boundary.output.element is None
            case ops.Conv() as conv, "weight":
                return boundary.inputs[0].element is None and not conv.options
            case ops.Linear(), "weight":
                return boundary.inputs[0].element is None
        return False
