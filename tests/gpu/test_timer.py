import time
from functools import partial

import pytest
from support.doubles.saboteur import FAULTS

import tunebench
from tunebench.devices import interop
from tunebench.devices.cards import usable_cards
from tunebench.devices.launches import Geometry
from tunebench.devices.opening import open_device
from tunebench.devices.sensors import Sensors
from tunebench.measure.race import StoppingRule, race, warm_up
from tunebench.measure.statistics import Summary
from tunebench.measure.timers import timer_for

pytestmark = pytest.mark.gpu


def test_neither_an_idle_spell_nor_the_order_changes_the_figures():
    card = usable_cards()[0]
    gpu, medians = open_device(card), []
    spins = [
        gpu.launcher(FAULTS, Geometry((1,), 32, overlap=False), n, entry="spin") for n in (100, 104)
    ]
    draws = [timer_for(gpu, spin).draw for spin in spins]
    time.sleep(3)
    for order in (1, -1):
        warm_up(draws[::order][0], Sensors(card).clock_share, cap_s=0.5)
        lanes = race(draws[::order], StoppingRule(0.003, cap_s=0.05))[::order]
        medians.append([Summary.of(lane.samples).median_ms for lane in lanes])

    assert medians[0] == pytest.approx(medians[1], rel=0.01)
    assert all(fast < slow for fast, slow in medians)


def test_time_takes_a_cupy_callable_hot_or_cold():
    cupy = interop.cupy()
    x, y = cupy.random.random((2, 1 << 21), cupy.float32)
    work = {"bytes": 2 * x.nbytes, "flops": x.size}
    hot, cold = (tunebench.time(partial(cupy.sqrt, x, y), cache=c, **work) for c in ("hot", "cold"))

    assert (hot.method, hot.cache, cold.method, cold.cache) == ("graph", "hot", "graph", "cold")
    assert hot.ci_low_ms <= hot.median_ms <= hot.ci_high_ms < cold.median_ms
    assert hot.gib_per_s == pytest.approx(2 * x.nbytes / 2**30 / (hot.median_ms / 1e3))
    assert cupy.allclose(y * y, x)


def test_time_takes_a_pytorch_callable():
    torch = pytest.importorskip("torch")
    x = torch.randn(512, 512, device="cuda")
    assert tunebench.time(lambda: torch.relu(x @ x)).method == "graph"


@pytest.mark.parametrize("escape", ["synchronises", "default stream", "other stream"])
def test_work_that_escapes_the_capture_is_not_read_as_free(escape):
    cupy = interop.cupy()
    x, other = cupy.ones(1 << 26, cupy.float32), cupy.cuda.Stream(non_blocking=True)
    captured = tunebench.time(partial(cupy.sqrt, x, x))

    def escaping():
        with {"default stream": cupy.cuda.Stream.null, "other stream": other}.get(
            escape, cupy.cuda.get_current_stream()
        ):
            cupy.sqrt(x, x)
            if escape == "synchronises":
                cupy.cuda.get_current_stream().synchronize()

    timing = tunebench.time(escaping)
    assert timing.method == "wall"
    assert timing.median_ms > 0.9 * captured.median_ms
