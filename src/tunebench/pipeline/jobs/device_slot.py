"""Runs a worker with a quiet device to itself."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial

from tunebench.devices.cards import Card
from tunebench.devices.guards import CardChooser, check_fit, memory_limits
from tunebench.devices.lease import lease
from tunebench.devices.sensors import Sensors
from tunebench.measure.supervisor import HeldDevice, Work, supervise
from tunebench.output import say
from tunebench.pipeline.jobs.progress import show_progress
from tunebench.pipeline.run import Run
from tunebench.pipeline.scheduling.footprints import Footprint
from tunebench.pipeline.scheduling.local_hosts import cards_here
from tunebench.store.rows import Row


@dataclass
class DeviceSlot:
    run: Run
    host: str
    title: str
    deliveries: int
    footprint: Footprint
    held_s: float = 0

    @cached_property
    def _cards(self) -> tuple[Card, ...]:
        local = self.run.local_host(self.host)
        return cards_here(local, self.run) if self.run.on_a_cluster else local.cards

    def take(self, work: Work, timeout_s: float) -> list[Row]:
        if self.run.settings.fit_host:
            check_fit(self.footprint.ram_bytes, memory_limits())
        with ExitStack() as stack:
            held = cache(lambda: stack.enter_context(self._holding()))
            if not self._cards:
                held()  # Even getting ready would disturb another job on the CPU.
            return supervise(work, held, timeout_s)

    @contextmanager
    def _holding(self) -> Iterator[HeldDevice]:
        waiting = partial(say, f"{self.title} is waiting for another job to leave the device.")
        guard = self.run.guard
        with lease(self._cards, waiting, CardChooser(guard, self._cards, say).accept) as card:
            sensors, began = Sensors(card), time.monotonic()
            if card and self.run.settings.fit_host:
                limits = {"the GPU": card.memory_bytes, "free GPU memory": sensors.free_bytes()}
                check_fit(self.footprint.gpu_bytes, limits)
            # A look at the cores takes as long as opening a card, so the two go side by side.
            await_quiet = cache(partial(guard.wait, guard.on_the_cores, say))
            with show_progress(self.title, self.deliveries) as advance:
                yield HeldDevice(card, await_quiet, advance)
            self.held_s = time.monotonic() - began
