"""A whole model's quality on given items, in as many batches as they take."""

from collections.abc import Sequence

import numpy as np

from tunebench.devices.base import Device, Launch
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Array, Math
from tunebench.measure.by_result import deviation_by_result
from tunebench.measure.case import NAN_BYTE
from tunebench.measure.inspection import relative_error
from tunebench.measure.oracle import Oracle
from tunebench.measure.quality import Quality, agreement_and_cosine, expected_agreement, real_tokens


class AccuracyCheck:
    def __init__(
        self, graph: Graph, oracle: Oracle, device: Device, batch: int, math: Math
    ) -> None:
        self._device, self._examples = device, oracle.examples(batch, math)
        self._graph, self._results, self._samples = graph, oracle.results, oracle.samples
        self._real_tokens = real_tokens(graph, oracle.samples)
        self._result = oracle.output.layout(batch, math)
        self.inputs = [device.allocate(x.layout(batch, math).nbytes) for x in oracle.inputs]
        self.output = device.allocate(self._result.nbytes)
        for buffer in self.inputs:
            device.fill(buffer, 0)

    def quality_of(self, launch: Launch, items: Sequence[int] = ()) -> Quality:
        """On these items, or with none on all. `launch` uses our buffers."""
        items = list(items or range(len(self._examples.answers)))
        outputs, answers = self._outputs(launch, items), self._examples.answers[items]
        if (doubts := self._examples.doubts) is not None:
            error = deviation_by_result(self._results, outputs, answers, doubts[items]).overall
        else:
            error = relative_error(outputs, answers)
        if not self._samples:
            return Quality(len(items), error)
        real = None if self._real_tokens is None else self._real_tokens[items]
        given = self._graph, real, outputs, answers
        return Quality(len(items), error, *agreement_and_cosine(*given), expected_agreement(*given))

    def _outputs(self, launch: Launch, items: Sequence[int]) -> Array:
        device, batch, examples = self._device, self._result.shape[0], self._examples
        outputs = np.empty_like(examples.answers[: len(items)])
        for start in range(0, len(items), batch):
            some = items[start : start + batch]
            for place, item in enumerate(some):
                for buffer, x in zip(self.inputs, examples.inputs[item], strict=True):
                    device.write(buffer.part(place * x.nbytes, x.nbytes), x)
            device.fill(self.output, NAN_BYTE)
            launch()
            outputs[start : start + batch] = device.read(self.output, self._result)[: len(some)]
        return outputs
