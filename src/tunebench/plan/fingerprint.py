"""Everything that a timing depends on, field by field, so that a change can be named."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tunebench.backends import backend_class
from tunebench.code_hash import code_hash
from tunebench.devices.cards import Card
from tunebench.devices.identity import cpu_name
from tunebench.devices.sensors import Sensors
from tunebench.devices.tiers import Target
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Math
from tunebench.lowering.trial_scales import as_measured

Fingerprint = dict[str, str | None]

TF32_OVERRIDES = ("NVIDIA_TF32_OVERRIDE", "CUPY_TF32")


def driver_label(card: Card) -> str:
    return f"{Sensors(card).driver_version() or 'unknown'} (CUDA {card.cuda_version})"


def device_fields(card: Card | None, tier: str) -> Fingerprint:
    if card is None:
        return {"device": cpu_name()}
    limit = Sensors(card).power_limit_w()
    return {
        "device": card.name,
        "driver": driver_label(card),
        "power_limit": None if limit is None else f"{limit:g} W",
        "tier": f"sm{card.target(tier).tier}",
    }


def kernel_field(
    backend: str,
    graph: Graph,
    batch: int,
    math: Math,
    target: Target | None,
    plugins: Sequence[str] = (),
) -> Fingerprint:
    """A hash of just the sources that `backend` uses for this model."""
    sources, kind = set[Path](), backend_class(backend, plugins)
    for first, *_ in as_measured(graph, math).groups:
        sources.update(kind.sources(first.problem(batch, math), target))
    return source_field(backend, sources)


def source_field(backend: str, sources: Iterable[Path]) -> Fingerprint:
    return {f"{backend}_kernels": code_hash(sources)}


def changes(
    old: Mapping[str, str | None],
    new: Mapping[str, str | None],
    fields: Iterable[str] | None = None,
) -> list[str]:
    """Each difference in words."""
    names = dict.fromkeys((*new, *old)) if fields is None else fields
    return [
        f"{name} changed from {old.get(name) or 'none'} to {new.get(name) or 'none'}"
        for name in names
        if old.get(name) != new.get(name)
    ]


def drop_tf32_overrides() -> None:
    """These make the libraries compute in another math than they were asked for."""
    for name in TF32_OVERRIDES:
        os.environ.pop(name, None)
