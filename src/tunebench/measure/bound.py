"""What the bench checks and times: one candidate, one of our plans, or a peer's whole model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import nan
from typing import TYPE_CHECKING, cast

from tunebench.devices.base import Buffer, Device, Launch, in_order
from tunebench.engines.base import Runner
from tunebench.ir.graph import Graph, Tensor
from tunebench.ir.precision import Math, numpy_type
from tunebench.ir.random_inputs import cache_before_a_run
from tunebench.measure.case import NAN_BYTE, Case
from tunebench.measure.timers import GraphTimer, ReplayTimer, Timer, WallTimer, timer_for
from tunebench.runtime.program import Program
from tunebench.runtime.stepping import EVERY_STEP

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu


@dataclass
class BoundCandidate:
    """A candidate for one boundary, bound to its buffers."""

    device: Device
    launch: Launch
    memory_bytes: int | None = None

    def timer(self, evict: Launch | None) -> Timer:
        return timer_for(self.device, self.launch, evict)

    def into_output(self, run: Launch) -> Launch:
        """`run`, with whatever it takes to leave its result in the output buffer."""
        return run

    def observe(self, timer: Timer) -> tuple[str, str]:
        """The backend and the device that ran, going by the kernels that reached the device."""
        if self.device.kind == "cpu":
            return "cpu", "cpu"
        if isinstance(timer, GraphTimer):
            return "library" if timer.once.foreign_nodes else "cuda", "cuda"
        before = self.device.kernels_launched
        self.launch()
        return "cuda" if self.device.kernels_launched > before else "library", "cuda"


def earlier_tokens(graph: Graph, math: Math, device: Device) -> list[Buffer]:
    """One item of each cache as the reference starts from it, with NaN past the graph's depth."""

    @cache
    def uploaded(x: Tensor) -> Buffer:
        element = numpy_type(x.layout(1, math).element)
        return device.upload(cache_before_a_run(x, nan).astype(element))

    return [uploaded(replace(x, name="")) for x in graph.state if x.content == "cache" and x.depth]


class BoundPlan(BoundCandidate):
    def __init__(
        self,
        program: Program,
        backend: str,
        steps: slice = EVERY_STEP,
        earlier: Sequence[Buffer] = (),
    ) -> None:
        """At a depth, `earlier` has what one item of each cache holds before a run."""
        self._earlier = earlier
        self._program, self._run_of = program, partial(program.state.over, steps)
        self.backend, device = backend, program.state.device
        memory_bytes = program.memory_bytes if device.kind == "cuda" else None
        super().__init__(device, self._run_of(program.one_pass), memory_bytes)

    def timer(self, evict: Launch | None) -> Timer:
        return timer_for(self.device, self._program.one_pass, evict, self._run_of)

    def into_output(self, run: Launch) -> Launch:
        """What an earlier run left in a cache must not pass for this one's."""
        caches, device = self._program.state.caches, self.device
        if not self._earlier:
            return in_order([*(partial(device.fill, each, NAN_BYTE) for each in caches), run])
        copies = (
            partial(device.copy, each.part(start, item.nbytes), item)
            for each, item in zip(caches, self._earlier, strict=True)
            for start in range(0, each.nbytes, item.nbytes)
        )
        return in_order([*copies, run])

    def observe(self, timer: Timer) -> tuple[str, str]:
        return self.backend, self.device.kind


class StepwisePlan(BoundPlan):
    """A decoder, driven as llama-bench drives llama.cpp, and timed by the wall clock.

    At each step the host sends the tokens, starts the pass, and waits until it has the logits.
    """

    def __init__(
        self, program: Program, backend: str, case: Case, earlier: Sequence[Buffer] = ()
    ) -> None:
        super().__init__(program, backend, EVERY_STEP, earlier)
        device, (tokens,), logits = self.device, case.inputs, case.output
        sent, received = (device.allocate_host(each.nbytes) for each in (tokens, logits))
        device.read_into(sent, tokens)
        recorded = device.record(program.one_pass)

        def step() -> None:
            device.write(tokens, sent)
            recorded()
            device.read_into(received, logits)

        self.launch = self._run_of(step)

    def timer(self, evict: Launch | None) -> Timer:
        return WallTimer(self.device, self.launch, evict)


class BoundPeer(BoundCandidate):
    def __init__(self, device: Device, runner: Runner) -> None:
        super().__init__(device, runner.launch, runner.memory_bytes)
        self._runner = runner

    def timer(self, evict: Launch | None) -> Timer:
        if self._runner.replays_a_graph:
            return ReplayTimer(cast("Gpu", self.device), self.launch, evict)
        return WallTimer(self.device, self.launch, evict)

    def into_output(self, run: Launch) -> Launch:
        return partial(self._runner.collect, run)

    def observe(self, timer: Timer) -> tuple[str, str]:
        return self._runner.backend_active, self._runner.device_active
