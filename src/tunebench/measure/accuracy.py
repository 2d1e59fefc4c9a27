"""A whole model's error on given items, in as many batches as they take."""

import numpy as np

from tunebench.devices.base import Device, Launch
from tunebench.ir.precision import Math
from tunebench.measure.by_result import deviation_by_result
from tunebench.measure.case import NAN_BYTE
from tunebench.measure.inspection import TINY
from tunebench.measure.oracle import Oracle


class AccuracyCheck:
    def __init__(self, oracle: Oracle, device: Device, batch: int, math: Math) -> None:
        self._device, self._examples = device, oracle.examples(batch, math)
        self._results = oracle.results
        self._result = oracle.output.layout(batch, math)
        self.inputs = [device.allocate(x.layout(batch, math).nbytes) for x in oracle.inputs]
        self.output = device.allocate(self._result.nbytes)
        for buffer in self.inputs:
            device.fill(buffer, 0)

    def error_of(self, launch: Launch) -> float:
        """The relative L2 distance from float64 over all items. `launch` uses our buffers."""
        device, batch, answers = self._device, self._result.shape[0], self._examples.answers
        outputs = np.empty_like(answers)
        for start in range(0, len(answers), batch):
            items = self._examples.inputs[start : start + batch]
            for place, given in enumerate(items):
                for buffer, x in zip(self.inputs, given, strict=True):
                    device.write(buffer.part(place * x.nbytes, x.nbytes), x)
            device.fill(self.output, NAN_BYTE)
            launch()
            outputs[start : start + batch] = device.read(self.output, self._result)[: len(items)]
        if (doubts := self._examples.doubts) is not None:
            return deviation_by_result(self._results, outputs, answers, doubts).overall
        squares = np.square(outputs - answers, dtype=np.float64).sum()
        return float(np.sqrt(squares / max(np.square(answers, dtype=np.float64).sum(), TINY)))
