"""Estimates what a job needs, for `--fit-host` and for a cluster's scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf

from tunebench.config.settings import ModelSettings
from tunebench.devices.cards import Card
from tunebench.frontends.gguf_file import GgufFile
from tunebench.ir.graph import Graph
from tunebench.ir.precision import MATHS, Math
from tunebench.runtime.memory import block_bytes, place_tensors
from tunebench.store.rows import Job, is_peer

CPU_JOB_RAM, GPU_JOB_RAM = 256 << 20, 1536 << 20
GPU_OVERHEAD = 1536 << 20
"""A context, and the libraries' workspaces."""
COPIES = 3
"""Weights come in several forms at once, and checks and NumPy's temporaries need room too."""
PEER_RAM, PEER_S, JOB_S = 3 << 30, 600.0, 60.0
TOO_LARGE = "it does not fit the card"
FILE_ROOM = 1.25
"""Times a GGUF file's size: beside the weights lie the cache and the activations."""
GPU_FLOPS_A_SECOND, CPU_FLOPS_A_SECOND = 2e10, 2e8
"""Of one pass of the model. A job makes about a hundred, and the device may be a slow one."""


@dataclass(frozen=True)
class Footprint:
    """A rough estimate of what a job needs."""

    ram_bytes: int
    gpu_bytes: int
    seconds: float = 60


@lru_cache(maxsize=len(MATHS))
def _least_bytes(graph: Graph, math: Math) -> int:
    """On the device: one form of the weights, and the tensors and caches of one item."""
    weights = sum(each.weight_bytes(math) for each in graph.boundaries)
    return weights + block_bytes(place_tensors(graph, 1, math))


def why_too_large(graph: Graph, math: Math, cards: Sequence[Card]) -> str | None:
    """Only where no plan at any batch size could fit."""
    held = max((card.memory_bytes for card in cards), default=inf)
    if not graph.boundaries or (needed := _least_bytes(graph, math)) <= held:
        return None
    return (
        f"{TOO_LARGE}. In {math} its weights and one item take "
        f"{needed / 2**30:.1f} GiB, and the {cards[0].name} has {held / 2**30:.1f} GiB"
    )


@lru_cache(maxsize=len(MATHS))
def _size(graph: Graph, math: Math) -> tuple[int, int, int]:
    """The bytes of the weights, and for one item those of a job's tensors, and the FLOPs."""
    weights = sum(each.weight_bytes(math) for each in graph.boundaries)
    ports = sum(port.tensor.layout(1, math).nbytes for port in (*graph.inputs, graph.output))
    flops = sum(each.problem(1, math).flops for each in graph.boundaries)
    return weights, COPIES * block_bytes(place_tensors(graph, 1, math)) + ports, flops


def footprint_of(graph: Graph, job: Job, on_gpu: bool) -> Footprint:
    weights, item_bytes, item_flops = _size(graph, job.math)
    widened = 4 * sum(each.weights.size for each in graph.boundaries)
    device = COPIES * (weights if on_gpu else widened) + job.batch * item_bytes
    flops = job.batch * item_flops
    ram, seconds = (PEER_RAM, PEER_S) if is_peer(job.backend) else (0, JOB_S)
    if on_gpu:
        # Our own jobs read a checkpoint's weights a boundary at a time.
        largest = 4 * max((each.weights.size for each in graph.boundaries), default=0)
        held = widened if graph.imported or is_peer(job.backend) else min(widened, largest)
        ram, seconds = ram + GPU_JOB_RAM + COPIES * held, seconds + flops / GPU_FLOPS_A_SECOND
        return Footprint(ram, GPU_OVERHEAD + device, seconds)
    return Footprint(ram + CPU_JOB_RAM + device, 0, seconds + flops / CPU_FLOPS_A_SECOND)


def footprint_of_file(file: GgufFile, model: ModelSettings, on_gpu: bool) -> Footprint:
    told, weights = int((model.estimated_ram_gb or 0) * 2**30), int(FILE_ROOM * file.nbytes)
    ram = told or weights + (GPU_JOB_RAM if on_gpu else CPU_JOB_RAM)
    return Footprint(ram, on_gpu * (GPU_OVERHEAD + weights), PEER_S)
