"""Whole calls of peers, and replays under sustained load."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.doubles.emulator import EmulatedGpu
from support.onnx_models import save
from support.tiny import timings, tune, write_tiny

from tunebench.devices.cpu import Cpu
from tunebench.engines.base import Call, Calls, Commission, Runner
from tunebench.errors import ExecutionError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.measure.case import Case
from tunebench.measure.oracle import Oracle
from tunebench.measure.timers import ReplayTimer
from tunebench.pipeline.jobs.end_to_end import MOST_CALLS, call_count, with_peer_calls
from tunebench.store.rows import Row

ROW = Row("model", "peer", flops=1, bytes=1)


def commissioned(folder, device):
    network = open_network(str(write_tiny(folder / "tiny.safetensors")))
    graph = network.graph(Workload(image_size=(8, 8)))
    oracle = Oracle.of_model(graph)
    case = Case(oracle, device, 1, "fp32", 1e-4)
    answer = oracle.examples(1, "fp32").answers.astype(np.float32)
    return Commission(graph, 1, "fp32", device, case.inputs, case.output), case, answer


@pytest.mark.parametrize("kind", [Cpu, EmulatedGpu])
def test_a_runner_with_no_calls_of_its_own_gets_both_figures(tmp_path, kind):
    (commission, case, answer), launches = commissioned(tmp_path, device := kind()), []

    def collect(run):
        run()
        device.write(commission.output, answer)

    runner = Runner(lambda: launches.append(1), collect, False, "peer", device.kind, None)
    row = with_peer_calls(ROW, runner.calls_on(commission), case)
    assert min(row.call_ms, row.end_to_end_ms) > 0
    assert (row.call_ms == row.end_to_end_ms) == (kind is Cpu)
    assert len(launches) == 2 + MOST_CALLS * (1 if kind is Cpu else 2)
    assert case.intact()


def test_a_call_with_a_wrong_result_is_not_timed(tmp_path):
    commission, case, answer = commissioned(tmp_path, Cpu())
    call = Call(lambda: 2 * answer, lambda y: case.device.write(commission.output, y))
    with pytest.raises(ExecutionError, match="in a whole call, its relative error"):
        with_peer_calls(ROW, Calls(call, call), case)


def test_long_work_and_unknown_work_are_called_seldom():
    assert call_count(Row("model", "plan", flops=10**14, bytes=1), "cuda") == 3
    assert call_count(Row("model", "plan", flops=0, bytes=0), "cpu") == 3


@pytest.mark.parametrize(("ms", "lead_in"), [(0.25, 8), (8, 1)])
def test_sustained_samples_follow_real_replays(ms, lead_in):
    replays = []

    def time_each(before, launches):
        replays.clear()
        before()
        return [ms] * len(launches)

    timer = ReplayTimer(SimpleNamespace(time_each=time_each), lambda: replays.append(1), None)
    assert timer.sustain()
    timer.draw()
    assert (timer.draw(), len(replays)) == ([ms] * 3, lead_in)


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["N", "2"])
def test_the_items_of_a_file_that_mixes_its_rows_stay_apart_in_whole_calls(tmp_path, rows):
    text = f"(float[{rows}, 8] x) => (float[{rows}, 8] y) {{ m = ReduceMax(x) y = Div(x, m) }}"
    models = [{"id": "mixing", "source": str(save(tmp_path / "m.onnx", text))}]
    tune(tmp_path, models=models, backends=["cpu"], batches=[3])
    assert timings(tmp_path)["end_to_end_ms"].max() > 0
