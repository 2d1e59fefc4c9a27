"""A tuned model, called as a user calls it."""

from functools import partial

import numpy as np
import polars as pl

from harness import card, timing
from harness.models import MODELS, source_of
from harness.peers import reference_path
from harness.run import load
from tunebench.frontends import open_network
from tunebench.plan.file import Plan


def with_call_ms(row):
    return row | {"call_ms": max(row["cupy_ms"], row["torch_ms"])}


def load_together(workers):
    """Each of these holds a `TunedModel`."""
    for worker in workers:
        worker.begin("load")
    for worker in workers:
        worker.wait()


class TunedModel:
    """A model under its plan in one math, called on each kind of array."""

    def __init__(self, folder, name, plan_id, math):
        self._folder, self._name, self._id, self._math = folder, name, plan_id, math
        self._calls, self._errors = {}, {}

    def load(self):
        folder, name = self._folder, self._name
        model = load(folder, name, self._id, self._math)
        (path,) = folder.glob(f"results/*/tuned/{self._id}.json")
        self._plan = Plan.read(path)
        for batch in model.tuned_batches:
            if (reference := reference_path(folder, name, batch)).exists():
                arrays, wanted = MODELS[name].inputs(batch), np.load(reference)
                kinds = card.cupy_arrays(arrays), card.tensors(arrays), arrays
                cupy, torch, numpy = self._calls[batch] = [partial(model, *each) for each in kinds]
                results = cupy().get(), torch().cpu().numpy(), numpy()
                self._errors[batch] = np.max([timing.relative_error(y, wanted) for y in results])

    def kernel_gains(self):
        """The library's best time over ours, with the kind of each distinct boundary."""
        (path,) = self._folder.glob("results/*/timings.parquet")
        rows = pl.read_parquet(path).filter(model=self._id, status="ok")
        best = (
            rows.filter(backend=name)
            .group_by("boundary", "batch")
            .agg(pl.min("median_ms").alias(name))
            for name in ("cuda", "library")
        )
        both = next(best).join(next(best), ["boundary", "batch"])
        graph = open_network(str(source_of(self._folder, self._name))).graph()
        kinds = {first.name: type(first.op).__name__ for first, *_ in graph.groups}
        return [(kinds.get(name), theirs / ours) for name, _, ours, theirs in both.iter_rows()]

    def time(self, batch):
        if batch not in self._calls:
            return None
        (entry,) = (x for x in self._plan.entries if (x.batch, x.math) == (batch, self._math))
        cupy, torch, numpy = self._calls[batch]
        return {
            "card": self._plan.host.gpu.name,
            "model": self._name,
            "batch": batch,
            "math": entry.math,
            "stated_ms": entry.median_ms,
            "device_ms": timing.sustained_ms(torch),
            "default_ms": entry.default_ms,
            "driver_only_ms": entry.driver_only_ms,
            "cupy_ms": timing.call_ms(cupy),
            "torch_ms": timing.call_ms(torch),
            "numpy_ms": timing.call_ms(numpy),
            "rel_error": float(self._errors[batch]),
        }
