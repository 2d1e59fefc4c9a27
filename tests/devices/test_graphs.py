"""Which addresses a graph's kernels get at each launch, as a stand-in for the driver sees them."""

import random
from types import SimpleNamespace

import pytest

driver = pytest.importorskip("cuda.bindings.driver")

from support.doubles.idle_driver import SUCCESS, IdleDriver  # noqa: E402

from tunebench.devices import graphs  # noqa: E402
from tunebench.devices.base import Buffer  # noqa: E402
from tunebench.devices.launches import Geometry  # noqa: E402


@pytest.fixture
def graph(monkeypatch):
    """One kernel reads port 0, and another reads its second half and writes port 1."""
    IdleDriver().install(monkeypatch)
    ports = {0: Buffer(1 << 20, 64, None), 1: Buffer(2 << 20, 64, None)}
    given = [(ports[0],), (ports[0].after(32), (7, ports[1]))]
    nodes = [graphs.KernelNode(0, 1, Geometry((1,), 32), each) for each in given]
    seen = SimpleNamespace(held={}, updates=0, launched=None, interrupts=False)

    def update(instance, handle, _):
        if seen.interrupts and seen.updates % 2:
            raise KeyboardInterrupt
        (node,) = (each for each in nodes if each.handle == handle)
        cells = (cell for _, cell in node.arguments.buffers())
        seen.held[instance, handle], seen.updates = [x.value for x in cells], seen.updates + 1
        return (SUCCESS,)

    def launch(instance, _):
        seen.launched = [x for node in nodes for x in seen.held[instance, node.handle]]
        return (SUCCESS,)

    def run(x, y):
        replay.move((x, y))
        replay()
        assert seen.launched == [x, x + 32, y]

    monkeypatch.setattr(driver, "cuGraphExecKernelNodeSetParams", update)
    monkeypatch.setattr(driver, "cuGraphLaunch", launch)
    replay = graphs.Replay(0, 0, 0, 2, lambda: None)
    replay.allow_moves(ports, nodes)
    seen.run = run
    return seen


def test_every_launch_has_its_own_addresses_and_instances_are_few(graph):
    draw = random.Random(0).randint
    for _ in range(300):
        graph.run(256 * draw(1, 3), 4096 * draw(1, 4))
    assert len({instance for instance, _ in graph.held}) == graphs.MOST_INSTANCES


def test_a_loop_over_a_few_addresses_soon_changes_nothing(graph):
    counts = []
    for _ in range(4):
        for y in 4096, 8192, 12288:
            graph.run(256, y)
        counts.append(graph.updates)
    assert counts[1] == counts[3]


def test_addresses_that_never_recur_cost_one_update_each(graph):
    for n in range(1, 21):
        graph.run(256, 4096 * n)
    assert (len(graph.held), graph.updates) == (2, 21)


def test_an_interrupted_update_leaves_no_stale_address(graph):
    graph.run(256, 4096)
    graph.interrupts = True
    with pytest.raises(KeyboardInterrupt):
        graph.run(512, 8192)
    graph.interrupts = False
    graph.run(256, 4096)
    graph.run(512, 8192)
