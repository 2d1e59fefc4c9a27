"""Errors on a user's own samples."""

import numpy as np
import pytest
from support.onnx_models import save

from tunebench.backends.base import Storage
from tunebench.devices.cpu import Cpu
from tunebench.frontends import open_network
from tunebench.measure.accuracy import AccuracyCheck
from tunebench.measure.oracle import Oracle
from tunebench.runtime.program import OpenBackends, ProgramBuilder
from tunebench.runtime.samples import read_samples


@pytest.mark.parametrize("kind", [np.float64, np.int64])
def test_rounding_the_samples_counts_as_an_error(tmp_path, kind):
    text = "(float[N,4] x) => (float[N,4] y) { y = Sub(x, start) }"
    graph = open_network(str(save(tmp_path / "m.onnx", text, start=np.float32(2**30)))).graph()
    np.save(tmp_path / "seconds.npy", np.array([[1, 2, 3, 4]], kind) + 2**30)
    oracle = Oracle.of_model(graph, read_samples(str(tmp_path / "seconds.npy"), graph))
    cpu = Cpu()
    accuracy = AccuracyCheck(graph, oracle, cpu, 1, "fp32")
    tools = OpenBackends(cpu, ["cpu"]), Storage(cpu)
    program = ProgramBuilder(graph, 1, "fp32", *tools, accuracy.inputs, accuracy.output).assemble(
        {}
    )
    assert accuracy.quality_of(program.launch).error == 1  # In float32 all four are 2**30.
