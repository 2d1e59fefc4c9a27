"""Calls of any size: batches under a budget, transfers, the fall to the CPU, and telemetry."""

import logging
import queue
import shlex
import tracemalloc
import weakref
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support.doubles.host_as_device import DeviceArray, take_device_arrays
from support.doubles.lazy_gpu import LazyGpu
from support.tiny import IMAGE, images, write_tiny

import tunebench
from tunebench import errors
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.runtime.batching import ByteBudget
from tunebench.runtime.model import CallOptions, Model
from tunebench.runtime.picks import Tuned
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan

SIZE = Workload(image_size=(IMAGE, IMAGE))


@dataclass(eq=False)
class Held:
    buffer: object


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return str(write_tiny(tmp_path_factory.mktemp("tiny") / "tiny.safetensors"))


def on(gpu, weights, **options):
    """As if tuned at batches 1 and 4."""
    tuned = {1: Tuned((), 1.0), 4: Tuned((), 2.5)}
    loaded = LoadedPlan(open_network(weights), OpenBackends(gpu, ["cpu"]), "fp32", SIZE, tuned)
    return Model([loaded], CallOptions(**options))


def is_right(found, weights, x):
    return np.allclose(found, tunebench.load(weights, backend="cpu")(x), atol=1e-5)


def item_bytes(weights):
    return ByteBudget(0, "fp32").item_bytes(open_network(weights).graph(SIZE))


def test_queued_calls_on_device_arrays_each_get_their_own_result(weights):
    model = on(gpu := LazyGpu(), weights)
    stream = take_device_arrays(model, gpu)
    given = [images(count) + count for count in (1, 4, 3, 9, 0, 4)]  # 9 and 0 are not one launch.
    results = [model(x.view(DeviceArray), label="queued") for x in given]
    assert np.isnan(results[-1]).all()  # Nothing has waited.
    stream.set(end := stream.new_mark())
    end.synchronize()
    assert all(is_right(y, weights, x) for x, y in zip(given, results, strict=True))
    record = model.last_call
    assert (record.label, record.items, record.batches, record.gpu_ms) == ("queued", 4, 1, None)


@pytest.mark.parametrize("seed", range(10))
def test_results_do_not_depend_on_the_order_in_which_queues_run(weights, seed):
    model = on(LazyGpu(seed), weights)
    for count in (1, 22, 3, 0, 9):
        assert is_right(model(images(count)), weights, images(count))
    assert (model.last_call.mode, model.last_call.batches) == ("gpu", 3)


def test_the_next_upload_is_queued_before_the_host_waits_for_a_run(weights):
    gpu = LazyGpu()
    on(gpu, weights)(images(8))
    assert gpu.log == ["upload", "upload", "run", "run"]


@pytest.mark.parametrize(("items", "tuned", "batches"), [(4, (1, 4), 2), (3.9, (1,), 8)])
def test_only_the_tuned_sizes_within_the_budget_are_used(weights, items, tuned, batches):
    model = on(LazyGpu(), weights, batch_bytes=int(items * item_bytes(weights)))
    assert is_right(model(images(8)), weights, images(8))
    assert (model.tuned_batches, model.last_call.batches) == (tuned, batches)


def test_the_budget_is_a_share_of_the_free_memory(weights, monkeypatch):
    monkeypatch.setattr(LazyGpu, "free_bytes", lambda _: 5 * item_bytes(weights))
    assert on(LazyGpu(), weights, fill_ratio=0.9).tuned_batches == (1, 4)
    assert on(LazyGpu(), weights).tuned_batches == (1,)


def test_one_item_over_the_budget_is_named_and_smaller_ones_still_run(weights):
    model = tunebench.load(weights, backend="cpu", batch_bytes=3 * item_bytes(weights))
    with pytest.raises(errors.DoesNotFitError, match=r"\[3, 128, 128\] needs [\d,]+ bytes, and a"):
        model(images(1, 128))
    model(images(7))
    assert model.last_call.batches == 3


def test_memory_stays_flat_at_ten_times_the_items(weights):
    model, peaks = on(LazyGpu(), weights), []
    for count in (20, 200) * 3:
        x, out = np.asfortranarray(images(count), np.float64), np.empty((count, 10), np.float32)
        tracemalloc.start()
        model(x, out=out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The least of each, since any call may be the one in which Python grows a table of its own.
    assert min(peaks[1::2]) - min(peaks[::2]) < images(20).nbytes / 2


def test_a_lost_device_is_an_error_unless_the_cpu_was_allowed(weights):
    with pytest.raises(errors.CallError, match="LAUNCH_FAILED"):
        on(LazyGpu(runs_left=2), weights)(images(20))

    model = on(LazyGpu(runs_left=2), weights, cpu_fallback=True)
    for mode in ("mixed", "cpu"):
        assert is_right(model(images(20)), weights, images(20))
        assert (model.last_call.mode, model.last_call.cpu_ms > 0) == (mode, True)
        assert "LAUNCH_FAILED" in model.last_call.fallback


def test_a_batch_with_no_room_falls_back_until_there_is_room(weights):
    with pytest.raises(errors.OutOfMemoryError):
        on(LazyGpu(largest_block=item_bytes(weights)), weights)

    gpu = LazyGpu(largest_block=item_bytes(weights))
    model = on(gpu, weights, cpu_fallback=True)
    for mode in ("mixed", "gpu"):
        assert is_right(model(images(5)), weights, images(5))
        assert model.last_call.mode == mode
        gpu.largest_block = None
    assert (model.last_call.fallback, model.last_call.cpu_ms) == (None, 0)


def test_sizes_that_were_not_tuned_are_together_kept_within_the_budget(weights, monkeypatch):
    alive, allocate = weakref.WeakSet(), LazyGpu.allocate

    def counted(gpu, nbytes):
        buffer = allocate(gpu, nbytes)
        alive.add(held := Held(buffer))
        peak.append(sum(each.buffer.nbytes for each in alive))
        return replace(buffer, owner=held)

    peak, budget = [], 20 * item_bytes(weights)
    monkeypatch.setattr(LazyGpu, "allocate", counted)
    loaded = LoadedPlan(open_network(weights), OpenBackends(LazyGpu(), ["cpu"]), "fp32", SIZE)
    model = Model([loaded], CallOptions(batch_bytes=budget))
    for count in range(20, 12, -1):
        model(images(count))
    assert budget / 3 < max(peak) <= budget


def test_a_record_has_the_calls_counts_and_phases(weights):
    model = on(LazyGpu(), weights)
    model(images(5).astype(np.float64), label="five")
    record = model.last_call
    assert (record.label, record.calls, record.items, record.batches) == ("five", 1, 5, 2)
    assert (record.bytes_in, record.bytes_out) == (images(5).nbytes, 200)
    for phase in ("plan", "pack", "upload", "gpu", "readback", "decode"):
        assert 0 < getattr(record, f"{phase}_ms") < 2 * record.wall_ms


def test_records_merge_and_print_as_one_line_whatever_the_label(weights):
    on_gpu, on_cpu = on(LazyGpu(), weights), tunebench.load(weights, backend="cpu")
    on_gpu(images(5), label="two\nlines mode=cpu")
    on_cpu(images(2))
    both = on_gpu.last_call + on_cpu.last_call

    assert (both.label, both.mode, both.calls, both.items) == ("*", "mixed", 2, 7)
    assert (both.gpu_ms, both.cpu_ms) == (on_gpu.last_call.gpu_ms, on_cpu.last_call.cpu_ms)
    assert str(on_cpu.last_call).startswith("label=tiny.safetensors mode=cpu calls=1 items=2 ")
    (line,) = str(on_gpu.last_call).splitlines()
    assert dict(word.split("=", 1) for word in shlex.split(line))["mode"] == "gpu"


def test_each_kind_of_sink_gets_the_records(weights, caplog):
    full, heard, collector = queue.Queue(maxsize=1), [], tunebench.Collector(limit=2)
    for sink in (full, heard.append, collector, logging.getLogger("served")):
        model = tunebench.load(weights, backend="cpu", telemetry=sink, label="a")
        with caplog.at_level(logging.INFO):
            for count in (1, 2, 3):
                model(images(count))

    assert (full.get_nowait().items, [record.items for record in heard]) == (1, [1, 2, 3])
    assert [record.items for record in collector] == [2, 3]
    assert (collector.total.items, collector.by_label()["a"].items) == (6, 5)
    assert caplog.messages[-1] == str(model.last_call)


def test_a_sink_that_fails_does_not_cost_the_result(weights):
    model = tunebench.load(weights, backend="cpu", telemetry=lambda _: 1 / 0)
    with pytest.warns(RuntimeWarning, match="sink raised ZeroDivisionError"):
        assert model(images(1)).shape == (1, 10)


@pytest.mark.parametrize(
    "bad",
    [
        {"fill_ratio": 0},
        {"fill_ratio": None},
        {"device": "cpu"},
        {"batch_bytes": -1},
        {"batch_bytes": "1GB"},
        {"telemetry": "log.txt"},
    ],
)
def test_bad_options_are_named(weights, bad):
    with pytest.raises(errors.ConfigError, match=next(iter(bad))):
        tunebench.load(weights, backend="cpu", **bad)
