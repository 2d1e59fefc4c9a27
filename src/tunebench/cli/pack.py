"""`tunebench pack`: writes the file, and says what it holds and what it needs."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebench.config.reader import checked
from tunebench.deploy import PackRequest, write_pack
from tunebench.errors import PlanWarning
from tunebench.frontends.network import Workload, dimensions_from, every_size
from tunebench.output import say
from tunebench.packs.index import Index
from tunebench.pipeline.jobs.progress import show_progress
from tunebench.plan.file import Plan


def with_model_flags(request: PackRequest, flags: Mapping[str, Any]) -> PackRequest:
    """Those that are a model's keys in a config."""
    (asked,) = checked({"models": [{"source": request.source, **flags}]})["models"]
    dimensions = list(map(dimensions_from, asked.get("dimensions", ())))
    sizes = every_size(asked.get("sequence_length", ()), asked.get("image_size", ()), dimensions)
    return replace(
        request,
        task=asked.get("task", "auto"),
        architecture=asked.get("architecture"),
        sizes=[each for each in sizes if each != Workload()],
    )


def pack_and_print(request: PackRequest, output: Path) -> None:
    recording = warnings.catch_warnings(record=True, action="always", category=PlanWarning)
    with recording as caught, show_progress("Packing", 1):
        index, plans = write_pack(request, output)
    for message in dict.fromkeys(str(each.message) for each in caught):
        say(f"Warning: {message}")
    say(f"Packed {index.source} into {output} ({output.stat().st_size / 1e6:,.1f} MB).")
    for line in _contents(request, index, plans):
        say(f"  {line}")
    say(f"model = tunebench.load({json.dumps(str(output), ensure_ascii=False)})")


def _contents(request: PackRequest, index: Index, plans: Sequence[Plan]) -> Iterator[str]:
    entries = [entry for plan in plans for entry in request.entries(plan)]
    for plan in plans:
        batches = ", ".join(map(str, sorted({entry.batch for entry in request.entries(plan)})))
        maths = request.math or ", ".join(request.maths(plan))
        yield f"{plan.host.title}: {maths}, tuned for batches {batches}."
    yield f"Sizes: {'; '.join(dict.fromkeys(_sizes(index)))}."
    if index.kernels:
        yield f"{len(index.kernels)} kernels, compiled by NVRTC {index.nvrtc}."
    policies = {entry.fingerprint.get("policy") for entry in entries}
    if index.kernels and not request.driver_only and policies != {"driver-only"}:
        yield "It may use cuDNN and cuBLAS. To do without them, pack with --driver-only."
    if peers := sorted({entry.peer.backend for entry in entries if entry.peer}):
        yield f"The plan found {', '.join(peers)} faster, and the pack runs our own steps."


def _sizes(index: Index) -> Iterator[str]:
    for each in index.graphs:
        if each.resizes:
            yield f"up to {each.longest} tokens" if each.longest else "any image size"
        elif not any(other.resizes for other in index.graphs):
            only = "and shorter text" if each.takes_shorter else "only"
            yield f"{each.workload} {only}" if each.workload else "the model's own"
