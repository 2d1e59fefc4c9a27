"""A pack of an exported module, against the module."""

import numpy as np
import pytest
from support.packs import pack, write_plan

import tunebench
from tunebench.errors import InputError, SizeMismatchError
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload

torch = pytest.importorskip("torch")


class Halves(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)

    def forward(self, frames):
        scores = self.linear(frames) if frames.shape[1] % 2 else -self.linear(frames)
        return {"mean": scores.mean(1), "best": scores.argmax(1)}


def test_it_runs_at_the_sizes_that_were_packed_and_keeps_the_exports_conditions(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "tunebench.api.modules.tune_and_load",
        lambda config, _: tunebench.load(config["models"][0]["source"], backend="cpu"),
    )
    module, results = Halves(), tmp_path / "results"
    source = tunebench.tune(module, torch.randn(3, 5, 4), results=results).source
    ((axis, _),) = open_network(str(source)).complete(Workload()).dimensions
    write_plan(source, results)
    with pytest.raises(SizeMismatchError, match="was exported for sizes where"):
        pack(source, results, sizes=[Workload(dimensions=((axis, 6),))])

    model = tunebench.load(pack(source, results, sizes=[Workload(dimensions=((axis, 7),))]))
    for x in (torch.randn(1, 5, 4), torch.randn(9, 7, 4)):
        for ours, theirs in zip(model(x.numpy()).values(), module(x).values(), strict=True):
            np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-6, strict=True)
    with pytest.raises(InputError, match="holds the model only at"):
        model(np.ones((1, 6, 4), np.float32))
