"""Finds the kernels that `load` would compile under a plan, without its GPU."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product

from tunebench.backends import backend_class
from tunebench.backends.cuda.sampling import choosing_kernel
from tunebench.backends.cuda.spreading import SPREADERS
from tunebench.deploy.sizes import TRIAL_IMAGES, HeldGraph, at_length
from tunebench.devices.cards import Card
from tunebench.devices.compiler import Kernel, nvrtc_version
from tunebench.devices.cpu import Cpu
from tunebench.devices.identity import GpuInfo
from tunebench.devices.tiers import SHARED_BYTES, Target
from tunebench.errors import IndexOverflowError, PlanWarning
from tunebench.frontends.network import Network, Workload
from tunebench.ir.graph import Graph
from tunebench.ir.problem import Problem
from tunebench.lowering.packing import packed
from tunebench.lowering.shorter_rows import with_rows_of
from tunebench.lowering.token_types import with_token_types
from tunebench.packs.resizing import resized
from tunebench.plan.file import MIXED, Plan, Step, by_boundary
from tunebench.plan.fingerprint import Fingerprint
from tunebench.runtime.binding import HALVES, reading_halves
from tunebench.runtime.conversions import conversions
from tunebench.runtime.load_options import LoadOptions
from tunebench.runtime.packed_layout import FEWEST_TOKENS
from tunebench.runtime.picks import Picks, borrowed_steps
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.scaled_graph import scaled_graph
from tunebench.runtime.sizes import LARGEST_UNTUNED_BATCH, LoadedPlan

SMALL_SHARED_BYTES = {86: 99 << 10, 89: 99 << 10}
"""By compute capability, of the cards that have less than their tier's own. Plans do not say."""
LONGEST_TRIED = 4096

Run = tuple[Graph, int, Sequence[Step]]
"""A graph, a batch size, and the steps that it runs or borrows."""


class _AbsentGpu(Cpu):
    """Enough of a GPU to be offered candidates."""

    kind = "cuda"  # type: ignore[assignment]

    def __init__(self, target: Target) -> None:
        self.target = target


class _OptionsWithoutDevice(LoadOptions):
    def open_backends(self, card: Card | None, tier: str, allowed: list[str]) -> OpenBackends:
        return OpenBackends(_AbsentGpu(card.target(tier)) if card else Cpu(), allowed)

    def machine_fields(self, card: Card | None, tier: str, used: Collection[str]) -> Fingerprint:
        return {"nvrtc": nvrtc_version()} if card else {}


def _card_like(gpu: GpuInfo) -> Card:
    shared = SMALL_SHARED_BYTES.get(gpu.capability, max(SHARED_BYTES.values()))
    return Card(0, "", gpu.name, gpu.capability, gpu.multiprocessors, 0, 0, shared, "")


def kernels_for(
    network: Network,
    plan: Plan,
    held: Sequence[HeldGraph],
    math: str | None,
    driver_only: bool,
    strict: bool,
) -> Iterator[tuple[Kernel, Target]]:
    """All those of the tuned sizes, and those of a sample of the others, under every choice that
    is left to `load`. It warns only of the plan that runs unasked."""
    card = _card_like(plan.host.gpu) if plan.host.gpu else None
    options = _OptionsWithoutDevice(math, driver_only, False, (), Workload())
    ways = [replace(options, strict=strict).tuned(network, plan, card)]
    maths = [math] if math else [None, *plan.maths, *[MIXED] * any(x.mixed for x in plan.workloads)]
    with warnings.catch_warnings(action="ignore", category=PlanWarning):
        for each, policy in islice(product(maths, dict.fromkeys((driver_only, True))), 1, None):
            ways.append(replace(options, math=each, driver_only=policy).tuned(network, plan, card))
    # Not sooner, since loading is also what refuses the scales of other weights.
    if not isinstance(gpu := ways[0][0].backends.device, _AbsentGpu):
        return

    for step_graph in (each.graph for each in held if each.workload.generated_tokens):
        yield choosing_kernel(step_graph.output.shape[-1], gpu.target), gpu.target
    if any(packed(each.graph) for each in held):
        yield from ((kernel, gpu.target) for kernel in SPREADERS.values())
    asked: dict[tuple[Problem, str, str], Step | None] = {}
    own = OpenBackends(gpu, ["cuda"], refits_products=False)
    for loaded in ways:
        for graph, batch, steps in _runs(loaded, held):
            planned = by_boundary(steps)
            refitted = own.borrowed(graph, batch, planned)
            for boundary in scaled_graph(graph, planned, loaded[0].math).boundaries:
                step = planned.get(boundary.name)
                problem = boundary.problem(batch, step.math if step else loaded[0].math)
                for way in step, refitted.get(boundary.name):
                    asked[problem, *(way.name if way else ("", ""))] = way
                for copy in conversions(boundary, planned, batch, loaded[0].math).values():
                    asked[copy, "", ""] = None
    for (problem, backend, _), step in asked.items():
        with suppress(IndexOverflowError):
            if backend == "library":  # Some of its candidates end in a small kernel of ours.
                kernels = list(backend_class(backend).kernels(problem, gpu.target, width=0))
            else:
                kernels = [x for _, c in islice(own.options(problem, step), 1) for x in c.kernels]
            yield from ((kernel, gpu.target) for kernel in kernels)


def _sample(most: int, least: int = 1) -> list[int]:
    """Small sizes have kernels of their own, and larger ones mostly share them."""
    sizes = 3, 5, most, *(1 << power for power in range(most.bit_length()))
    return sorted({size for size in sizes if least <= size <= most})


def _runs(loaded: Sequence[LoadedPlan], held: Sequence[HeldGraph]) -> Iterator[Run]:
    graphs = {each.workload: each.graph for each in held if not each.resizes}
    graphs |= {each.workload: each.network.graph(each.workload) for each in loaded}
    shortened = {each.workload for each in held if each.takes_shorter and each.graph.imported}
    tuned: Picks = {each.workload: each.tuned for each in loaded}
    largest = max([LARGEST_UNTUNED_BATCH["cuda"], *(n for each in tuned.values() for n in each)])

    def run(graph: Graph, workload: Workload, batch: int) -> Run:
        if pick := tuned.get(workload, {}).get(batch):
            return graph, batch, pick.steps
        steps = bool(workload.generated_tokens)  # A decoder's steps and prompts borrow apart.
        picks = {w: each for w, each in tuned.items() if bool(w.generated_tokens) == steps}
        return graph, batch, borrowed_steps(picks, graphs, graph, workload.extent, batch)

    for workload, graph in graphs.items():
        batches = tuned.get(workload) or [largest]
        yield from (run(graph, workload, n) for n in sorted({*batches, *_sample(max(batches))}))
        typed = [graph] if graph.token_types is None else [graph, with_token_types(graph)]
        halved = [reading_halves(graph, [half] * len(graph.inputs)) for half in HALVES]
        yield from (run(each, workload, min(batches)) for each in (*typed, *halved))
        for encoder in filter(None, map(packed, typed)):
            for tokens in _sample(largest * encoder.length, FEWEST_TOKENS):
                for rows in {1, min(tokens, largest)}:
                    joined = encoder.graph(tokens, rows * bool(encoder.pooling))
                    yield joined, 1, borrowed_steps(tuned, graphs, joined, tokens, 1)
            for length in _sample(encoder.length - 1) if workload in shortened else ():
                shorter = with_rows_of(encoder, length)
                yield from (run(shorter, Workload(length), batch) for batch in (1, largest))
    for each in (each for each in held if each.resizes):
        others = [Workload(image_size=size) for size in TRIAL_IMAGES]
        if each.longest:
            others = [
                at_length(each.workload, n) for n in _sample(min(each.longest, LONGEST_TRIED))
            ]
        for workload in others:
            graph = resized(each.graph, workload)
            batches = _sample(largest) if workload.generated_tokens else [1, largest]
            yield from (run(graph, workload, batch) for batch in batches)
