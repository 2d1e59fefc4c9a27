"""Runs calls on the caller's own device arrays and stream."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

from tunebench.devices.base import Queue
from tunebench.devices.interop import DeviceLibrary
from tunebench.runtime.binding import BoundCall
from tunebench.runtime.sizes import Sizes

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu


def _follow(later: Queue, earlier: Queue) -> None:
    earlier.set(mark := earlier.new_mark(timed=False))
    later.wait_for(mark)


class DeviceCalls:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._queue_of = lru_cache(lambda stream: cast("Gpu", sizes.device).queue_of(stream))

    def launch(self, call: BoundCall, library: DeviceLibrary, arrays: Sequence[Any]) -> Any:
        """Gives the result of a call that `is_one_launch`, on the library's own arrays."""
        result = library.empty(call.result_shape)
        addresses = tuple(map(library.address, call.ports_among((*arrays, *call.defaults, result))))
        found = self._sizes.executable(call.graph, call.workload, call.count)
        found.run(self._queue_of(library.stream()), addresses)
        return result

    def run(
        self,
        call: BoundCall,
        library: DeviceLibrary,
        inputs: list[Any],
        result: Any,
        streams: Iterable[int],
        result_was_given: bool,
    ) -> None:
        """On the library's stream, and in order with the other `streams`. Nothing waits for it."""
        for place, element in call.casts:
            inputs[place] = library.dense(inputs[place], element)
        queue, others = self._queue_of(library.stream()), list(map(self._queue_of, streams))
        for other in others:
            _follow(queue, other)

        addresses, target = list(map(library.address, inputs)), result
        if result_was_given:
            first = library.address(library.on_its_gpu(result))
            *lengths, reach = (call.count * each for each in call.item_bytes)
            pairs = zip(addresses, lengths, strict=True)  # An input may be read until the end.
            if call.graph.needs_decoding or any(-reach < first - x < n for x, n in pairs):
                target = library.empty(call.result_shape)
        addresses.append(library.address(target))
        for items in call.batches:
            found = self._sizes.executable(call.graph, call.workload, items.stop - items.start)
            placed = zip(addresses, call.item_bytes, strict=True)
            found.run(queue, tuple(x + items.start * n for x, n in placed))
        if target is not result:
            result[...] = call.arrays_in(target, library)[0]

        for other in others:
            _follow(other, queue)
