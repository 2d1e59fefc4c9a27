"""Plans that are made up without a tune, and packs of them."""

from dataclasses import replace

from support.doubles.machine import FakeCard
from tunebench.backends.cpu import CpuBackend
from tunebench.backends.cuda import own_candidates
from tunebench.deploy import PackRequest, write_pack
from tunebench.devices.cpu import Cpu
from tunebench.devices.identity import GpuInfo, Host, identify
from tunebench.devices.tiers import SHARED_BYTES, Target
from tunebench.files import write_json
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.plan.file import FORMAT_VERSION, Entry, ModelInfo, Plan, Step

A100 = FakeCard("NVIDIA A100", 80)


def _step(boundary, batch, math, card):
    """The second candidate where there is one, so that a pick is not the default."""
    problem = boundary.problem(batch, math)
    if card:
        tier = card.capability
        offered = list(own_candidates(problem, Target(tier, tier, 132, SHARED_BYTES[tier])))
    else:
        offered = list(CpuBackend(Cpu()).candidates(problem))
    return Step((boundary.name,), "cuda" if card else "cpu", offered[:2][-1].name, math)


def write_plan(source, results, sizes=(None,), card=None, maths=("fp32",), batches=(2,), **options):
    """`sizes` are the labels of workloads, and `card` is a `FakeCard`. Gives the plan's path."""
    network, host, plans = open_network(str(source), **options), identify(None), []
    if card:
        gpu = GpuInfo(card.name, card.capability, 132, card.memory_gib)
        host = Host(card.name.split()[1].lower(), host.cpu, gpu)
    for workload in (network.complete(Workload.from_label(each)) for each in sizes):
        graph = network.graph(workload)
        fingerprint = {"weights": network.checkpoint.identity, "policy": "driver-only"}
        entries = tuple(
            Entry(batch, math, "tuned", "", 1.0, None, None, "1", fingerprint, steps)
            for batch in batches
            for math in maths
            for steps in [tuple(_step(each, batch, math, card) for each in graph.boundaries)]
        )
        about = network.architecture.name, workload.label, graph.structure
        plans.append(
            Plan(FORMAT_VERSION, ModelInfo("m", source.name, False, *about), host, entries)
        )
    path = results / host.name / "tuned/m.json"
    write_json(path, replace(plans[0], other_workloads=tuple(plans[1:])))
    return path


def pack(source, results, name="model", **options):
    """Beside the results."""
    output = results.with_name(f"{name}.tunebench")
    write_pack(PackRequest(str(source), results, **options), output)
    return output


def add_a_mix(path):
    """To a plan of several maths: they take turns, so that every tensor is converted."""

    def with_a_mix(plan):
        turns = zip(*(entry.steps for entry in plan.entries), strict=True)
        steps = tuple(each[place % len(each)] for place, each in enumerate(turns))
        return replace(plan, mixed=(replace(plan.entries[-1], choice="mixed", steps=steps),))

    first, *others = map(with_a_mix, Plan.read(path).workloads)
    write_json(path, replace(first, other_workloads=tuple(others)))
