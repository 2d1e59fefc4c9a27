"""`tunebench pack`: gathers a model, its plans and its kernels into one file."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import msgspec

from tunebench.backends import is_plugged
from tunebench.cores import usable_cores
from tunebench.deploy.kernels import kernels_for
from tunebench.deploy.sizes import graphs_to_hold
from tunebench.deploy.weights import WeightWriter
from tunebench.devices.compiler import compile_kernel, has_nvrtc, kernel_key, nvrtc_version
from tunebench.errors import LibraryMissingError, PlanError
from tunebench.files import replacing
from tunebench.frontends import fetch, open_network
from tunebench.frontends.network import Network, Task, Workload
from tunebench.frontends.sources import short_name
from tunebench.ir.encoding import encode
from tunebench.ir.precision import Math
from tunebench.names import id_from
from tunebench.packs.file import PackWriter, check_output
from tunebench.packs.index import Index, StoredGraph, kernel_code
from tunebench.plan.file import MIXED, Entry, Plan, Step
from tunebench.runtime.finding import PlanFinder

if TYPE_CHECKING:
    from tunebench.frontends.onnx import OnnxNetwork


@dataclass(frozen=True)
class PackRequest:
    source: str
    results: Path
    """A results folder, one host's folder or a plan file."""
    hosts: Sequence[str] = ()
    """With none, every host that has a plan."""
    id: str | None = None
    math: str | None = None
    driver_only: bool = False
    strict: bool = False
    task: Task = "auto"
    architecture: str | None = None
    sizes: Sequence[Workload] = ()
    """Those to hold beside the tuned ones."""

    def entries(self, plan: Plan) -> Iterator[Entry]:
        """Those that the pack can run."""
        for each in plan.workloads:
            yield from (entry for entry in each.entries if entry.math in self.maths(plan))
            yield from each.mixed if self.math in (None, MIXED) else ()

    def steps(self, plan: Plan) -> Iterator[Step]:
        for entry in self.entries(plan):
            yield from (*entry.steps, *(entry.driver_only_steps or ()))

    def maths(self, plan: Plan) -> list[Math]:
        """Those of the plan that the pack runs in. Mixed steps hold their tensors as fp32 does."""
        if self.math == MIXED:
            return ["fp32"] if any(each.mixed for each in plan.workloads) else []
        return [math for math in plan.maths if self.math in (None, math)]


def write_pack(request: PackRequest, output: Path) -> tuple[Index, list[Plan]]:
    """Warns of a plan that is out of date, as `load` would."""
    check_output(output)
    source = fetch(request.source)
    network = open_network(source, task=request.task, architecture=request.architecture)
    names = source.public_name, id_from(short_name(source.name)), request.id
    finder = PlanFinder(network, *names, cards=(), cpu_allowed=True)
    plans = _runnable(request, finder.for_each_host(request.results, request.hosts))
    _require_nvrtc_for(plans)
    network = finder.network_for(*plans)
    tuned = [Workload.from_label(each.model.workload) for plan in plans for each in plan.workloads]
    held = graphs_to_hold(network, [*tuned, *map(network.complete, request.sizes)])
    maths = {math for plan in plans for math in request.maths(plan)}
    held[0].graph.check_weights(maths)
    usual = network.complete(Workload()) if held[0].graph.state else held[0].workload
    generation = network.generation_config() if usual.tokens else None
    choices = request.math, request.driver_only, request.strict
    kernels = {
        kernel_key(*needed): needed
        for plan in plans
        for needed in kernels_for(network, plan, held, *choices)
    }
    nvrtc = nvrtc_version() if kernels else None  # Loads it once, before the threads do.
    with replacing(output) as file, ThreadPoolExecutor(usable_cores()) as pool:
        writer, compiled = (
            PackWriter(file),
            pool.map(lambda x: compile_kernel(*x), kernels.values()),
        )
        weights = WeightWriter(writer, maths, [x for plan in plans for x in request.steps(plan)])
        graphs = tuple(
            StoredGraph(
                each.workload.label,
                msgspec.Raw(msgspec.json.encode(encode(each.graph, weights.store))),
                *(each.resizes, each.longest, each.takes_shorter),
            )
            for each in held
        )
        index = Index(
            kernel_code=kernel_code(),
            source=source.public_name,
            architecture=network.architecture.name,
            task=request.task,
            weights=network.checkpoint.identity,
            usual_workload=usual.label,
            graphs=graphs,
            plans=tuple(map(msgspec.to_builtins, plans)),
            math=request.math,
            driver_only=request.driver_only,
            axes=_axes(network) if held[0].graph.imported else (),
            generation=generation,
            nvrtc=nvrtc,
            kernels=dict(zip(kernels, map(writer.add, compiled), strict=True)),
        )
        writer.finish(msgspec.json.encode(index))
    return index, plans


def _require_nvrtc_for(plans: Sequence[Plan]) -> None:
    if (hosts := [plan.host.name for plan in plans if plan.host.gpu]) and not has_nvrtc():
        others = [f"--host {plan.host.name}" for plan in plans if not plan.host.gpu]
        raise LibraryMissingError(
            f"The kernels for {' and '.join(hosts)} are compiled by NVRTC, which is missing. It "
            'needs no GPU: in the checkout, run `pip install ".[driver12]"`.'
            + (f" To pack for the CPU alone, pass {others[0]}." if others else "")
        )


def _runnable(request: PackRequest, plans: Sequence[Plan]) -> list[Plan]:
    """Those that have the math. A host that was asked for by name must."""
    lacking = [plan for plan in plans if not request.maths(plan)]
    if lacking and (request.hosts or len(lacking) == len(plans)):
        raise PlanError(
            f"{request.results} has no plan for {request.source} in {request.math} on "
            f"{lacking[0].host.name}, only in {', '.join(lacking[0].maths)}. Choose another --math."
        )
    for plan in plans:
        if plugged := next((x.backend for x in request.steps(plan) if is_plugged(x.backend)), None):
            raise PlanError(
                f"The plan for {plan.host.name} picked the kernel plugin "
                f"{plugged.partition('.')[2]}, whose Python code a pack cannot hold. Tune without "
                "it, or deploy the source, the plan and the plugin."
            )
    return [plan for plan in plans if plan not in lacking]


def _axes(network: Network) -> tuple[tuple[str | None, ...], ...]:
    inputs = cast("OnnxNetwork", network).file.inputs
    return tuple(tuple(n if isinstance(n, str) else None for n in x.dimensions) for x in inputs)
