"""The kernels' own source, run on the CPU. tests/gpu runs every candidate on a real card."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest
from boundaries import BOUNDARIES, assert_all_right, faults, one_of_each_technique
from doubles.emulator import EmulatedGpu, compiler_works
from doubles.records import shard
from tiny import tiny_config

from tunebench.backends.cuda import CudaBackend
from tunebench.graph.precision import ERROR_LIMITS
from tunebench.host.sensors import Sensors
from tunebench.ledger.rows import Job
from tunebench.measure.supervisor import Link, Progress
from tunebench.models.configured import open_graph
from tunebench.pipeline.confirming import confirm
from tunebench.pipeline.measuring import measure
from tunebench.pipeline.preparation import Preparation, Task
from tunebench.pipeline.start import plan_run
from tunebench.pipeline.workshop import Workshop
from tunebench.runtime.program import Toolbox
from tunebench.tuning.confirmation import Finalist, Shortlist, entry_of

pytestmark = pytest.mark.skipif(not compiler_works(), reason="needs g++ 12 or later")


@pytest.mark.parametrize("math", ["fp32", "fp16"])
@pytest.mark.parametrize("name", BOUNDARIES)
def test_kernels_match_the_reference(name, math):
    backend = CudaBackend(EmulatedGpu())
    assert_all_right(faults(backend, BOUNDARIES[name](), 2, math, one_of_each_technique))


@pytest.mark.parametrize("math", ["tf32", "bf16"])
@pytest.mark.parametrize("name", ["conv 3x3 with residual", "attention masked"])
def test_the_other_tensor_core_types_match_the_reference(name, math):
    backend = CudaBackend(EmulatedGpu())
    assert_all_right(faults(backend, BOUNDARIES[name](), 2, math, one_of_each_technique))


def test_both_layouts_of_the_lstm_fit_and_match_on_sm75():
    def by_lanes(candidates):
        return {candidate.name.partition("_s")[0]: candidate for candidate in candidates}.values()

    found = faults(CudaBackend(EmulatedGpu(tier=75)), BOUNDARIES["lstm"](), 1, "fp32", by_lanes)
    assert_all_right(found)
    assert any(name.startswith("persistent_l2") for name in found)


def test_a_whole_model_is_measured_and_confirmed_on_our_kernels(tmp_path):
    run = plan_run(tiny_config(tmp_path, candidates=2), None).run
    model = replace(run.settings.model("tiny"), image_size=8)

    def rows_of(backend, work):
        gpu, link = EmulatedGpu(), Link(Progress(), send=lambda _: None)
        task = Task(run, Job("host", "tiny", backend, 1, "fp16"), model)
        ready = Preparation(task, open_graph(model)[2])
        work(Workshop(ready, link, gpu, Toolbox(gpu, ["cuda"]), Sensors(None)))
        return link.progress.rows

    finalists = defaultdict(list)
    for row in rows_of("cuda", measure):
        assert (row.status, row.backend_active) == ("ok", "cuda")
        finalists[row.boundary].append(Finalist("cuda", row.candidate, row.rank))
    entry = entry_of(shard(rows_of("plan", partial(confirm, Shortlist(finalists, {}, {})))))

    assert [step.boundaries[0] for step in entry.driver_only_steps] == list(finalists)
    assert 0 < entry.rel_error < ERROR_LIMITS["fp16"].model
