"""Workloads that start with tokens in the cache."""

from dataclasses import replace

import numpy as np
import pytest
from support.tiny_decoder import token_ids, write_decoder

from tunebench.backends.base import Storage
from tunebench.devices.cpu import Cpu
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir import ops
from tunebench.ir.reference import exact_boundary, exact_model
from tunebench.measure.bound import BoundPlan, earlier_tokens
from tunebench.measure.case import Case
from tunebench.measure.oracle import Oracle
from tunebench.runtime.program import OpenBackends, ProgramBuilder

WORKLOADS = [Workload.from_label(label) for label in ("pp5-d11", "tg5-d11", "tg1-d15")]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return open_network(str(write_decoder(tmp_path_factory.mktemp("llm"))))


@pytest.mark.parametrize("workload", WORKLOADS)
def test_on_the_caches_of_a_prompt_the_reference_goes_on_with_that_prompt(network, workload):
    ids, caches = token_ids(1, 16), {}

    def keeping(boundary, inputs):
        if isinstance(boundary.op, ops.Attention):
            boundary.op.formula(boundary.weights, *inputs)
            caches[boundary.name] = inputs[1][..., : workload.depth, :]
        return exact_boundary(boundary, inputs)

    def resuming(boundary, inputs):
        if boundary.name in caches:
            inputs[1][..., : workload.depth, :] = caches[boundary.name]
        return exact_boundary(boundary, inputs)

    wanted = exact_model(network.graph(Workload(prompt_tokens=16)), [ids], keeping)
    given = ids if workload.generated_tokens else ids[:, workload.depth :]
    np.testing.assert_allclose(exact_model(network.graph(workload), [given], resuming), wanted)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_plan_passes_only_if_it_reads_the_earlier_tokens(network, workload):
    graph, cpu = network.graph(workload), Cpu()
    case = Case(Oracle.of_model(graph), cpu, 2, "fp32", 1e-4)
    tools = OpenBackends(cpu, ["cpu"]), Storage(cpu)
    program = ProgramBuilder(graph, 2, "fp32", *tools, case.inputs, case.output).assemble({})
    earlier = earlier_tokens(graph, "fp32", cpu)
    bound = BoundPlan(program, "plan", earlier=earlier)

    assert case.fault(case.deviation_of(bound.into_output(bound.launch))) is None
    cpu.fill(earlier[0], 0)
    assert "relative error" in case.fault(case.deviation_of(bound.into_output(bound.launch)))


def test_a_step_at_a_depth_counts_the_keys_before_it(network):
    def attention(workload):
        boundaries = network.graph(workload).boundaries
        found = next(each for each in boundaries if isinstance(each.op, ops.Attention))
        return found.problem(1, "fp32").flops, found.traffic(1, "fp32")

    shallow = Workload(generated_tokens=8)
    more = np.subtract(attention(replace(shallow, depth=120)), attention(shallow))
    assert list(more) == [120 * 4 * 64, 120 * 2 * 32 * 4]
