"""What the bench checks and times: one candidate, one of our plans, or a peer's whole model."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

from tunebench.devices.base import Buffer, Device, Launch, in_order
from tunebench.engines.base import Runner
from tunebench.measure.case import NAN_BYTE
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


class BoundPlan(BoundCandidate):
    def __init__(self, program: Program, backend: str, steps: slice = EVERY_STEP) -> None:
        self._program, self._run_of = program, partial(program.state.over, steps)
        self.backend, device = backend, program.state.device
        memory_bytes = program.memory_bytes if device.kind == "cuda" else None
        super().__init__(device, self._run_of(program.one_pass), memory_bytes)

    def timer(self, evict: Launch | None) -> Timer:
        return timer_for(self.device, self._program.one_pass, evict, self._run_of)

    def into_output(self, run: Launch) -> Launch:
        """What an earlier run left in a cache must not pass for this one's."""
        caches = self._program.state.caches
        return in_order([*(partial(self.device.fill, cache, NAN_BYTE) for cache in caches), run])

    def observe(self, timer: Timer) -> tuple[str, str]:
        return self.backend, self.device.kind


class StepwisePlan(BoundPlan):
    """A decoder, driven as llama-bench drives llama.cpp, and timed by the wall clock.

    At each step the host sends the tokens, starts the pass, and waits until it has the logits.
    """

    def __init__(self, program: Program, backend: str, tokens: Buffer, logits: Buffer) -> None:
        super().__init__(program, backend)
        device = self.device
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
