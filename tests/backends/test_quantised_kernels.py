"""The kernels that read GGML's blocks, on the emulator. The reference unpacks with `gguf`."""

from itertools import islice

import numpy as np
import pytest
from support.boundaries import BOUNDARIES, assert_all_right, faults, projection, quantised
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.gguf_twin import write_gguf, write_seeded
from support.tiny_decoder import token_ids

import tunebench
from tunebench.backends.base import Site, Storage
from tunebench.backends.cuda import CudaBackend, own_candidates
from tunebench.devices.tiers import SHARED_BYTES, Target
from tunebench.frontends import open_network
from tunebench.ir import ops
from tunebench.ir.ggml_blocks import BLOCK_TYPES
from tunebench.ir.graph import Boundary, Tensor
from tunebench.ir.precision import numpy_type
from tunebench.ir.problem import Layout, Problem
from tunebench.runtime.language import LanguageModel
from tunebench.runtime.model import CallOptions
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan

pytestmark = needs_the_emulator


def first(candidates):
    return islice(candidates, 1)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_table_unpacks_as_the_gguf_package_does_and_an_unknown_id_gives_nan(kind):
    gpu, op = EmulatedGpu(), ops.TokenEmbedding(9, 512, positioned=False)
    ids = Tensor("ids", (11,), "int64", "tokens", 9)
    table = quantised(Boundary.alone("x", op, ids, words=np.zeros((9, 512))), "words", (kind, 9))
    problem = table.problem(1, "fp32")
    inputs, output = (gpu.upload(np.arange(-1, 10)),), gpu.allocate(problem.output.nbytes)
    site = Site("x", problem, inputs, output, table.weights, Storage(gpu))
    next(own_candidates(problem, gpu.target)).bind(site)()

    (found,) = gpu.read(output, problem.output)
    np.testing.assert_array_equal(found[1:-1], table.weights["words"])
    assert np.isnan(found[[0, -1]]).all()
    held = sum(each.nbytes for each in site.storage.constants.values())
    assert held == 9 * 512 // BLOCK_TYPES[kind].size * BLOCK_TYPES[kind].nbytes


@pytest.mark.parametrize("math", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_step_reads_each_type(kind, math):
    made = projection(ops.Linear(5, eps=1e-5), (1, 1280), residual=True)
    under_test = quantised(made, "weight", (kind, 5), scaled=True)
    assert_all_right(faults(CudaBackend(EmulatedGpu()), under_test, 1, math, first))


def test_integers_keep_inputs_of_any_size_and_a_nan():
    gpu, made = EmulatedGpu(), projection(ops.Linear(20, biased=False), (1, 256), last=True)
    under_test = quantised(made, "weight", ("Q4_K", 20))
    x = np.random.default_rng(0).standard_normal((6, 1, 256)) * [[[1e-20]], [[1e20]], *[[[1]]] * 4]
    x[2, 0, 7], x[3, 0, :48], x[4, 0, 9], x[5, 0, 200] = 3000, 0, np.nan, np.inf
    problem, x = under_test.problem(6, "bf16"), x.astype(numpy_type("bfloat16"))
    output = gpu.allocate(problem.output.nbytes)
    site = Site("x", problem, (gpu.upload(x),), output, under_test.weights, Storage(gpu))
    next(own_candidates(problem, gpu.target)).bind(site)()

    found = gpu.read(output, problem.output)[:, 0]
    wanted = x[:4, 0].astype(float) @ under_test.weights["weight"].T
    errors = np.linalg.norm(found[:4] - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert errors.max() < 1e-4
    assert np.isnan(found[4:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("math", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["gated", "last"])
def test_every_shape_of_block_is_right(name, math):
    def fused(candidates):
        return (each for each in candidates if each.name.startswith("blocks_"))

    backend = CudaBackend(EmulatedGpu(multiprocessors=1))
    assert_all_right(faults(backend, BOUNDARIES[f"quantised projection {name}"](), 3, math, fused))


@pytest.mark.slow
@pytest.mark.parametrize("math", ["tf32", "bf16"])
def test_a_gate_of_two_types_is_unpacked_first(math):
    made = projection(ops.Linear(12, gated=True, gate="gelu_tanh"), (1, 256))
    under_test = quantised(made, "weight", ("Q4_1", 12), ("Q6_K", 12))
    found = faults(CudaBackend(EmulatedGpu()), under_test, 2, math, first)
    assert_all_right(found)
    assert all(name.startswith("unpack+") for name in found)


@pytest.mark.parametrize(
    ("tier", "rows", "depth", "technique"),
    [
        (90, 1, 14336, "blocks_"),
        (90, 512, 4096, "unpack+cooperative"),
        (75, 8, 14336, "blocks_"),
        (75, 1, 53248, "unpack+"),  # The row does not fit its shared memory.
        (80, 512, 96, "unpack+column_per_warp"),  # The tiles would need its rows padded.
    ],
)
def test_the_default_suits_the_size(tier, rows, depth, technique):
    op = ops.Linear(4096, biased=False, quantised=(("Q4_0", 4096),))
    problem = Problem.derive(op, (Layout((1, rows, depth), "float16"),), "float16", "fp16")
    default = next(own_candidates(problem, Target(tier, tier, 132, SHARED_BYTES[tier])))
    assert default.name.startswith(technique)


@pytest.mark.slow
def test_a_prompt_and_its_steps_generate_as_on_the_cpu(tmp_path):
    path = write_gguf(write_seeded(tmp_path, num_hidden_layers=1), tmp_path / "m.gguf", "Q4_0")
    plan = LoadedPlan(open_network(str(path)), OpenBackends(EmulatedGpu(), ["cuda"]), "fp32")
    ours, on_cpu = LanguageModel([plan], CallOptions()), tunebench.load(path, backend="cpu")
    ids = token_ids(1, 9)
    np.testing.assert_array_equal(ours.generate(ids, 4), on_cpu.generate(ids, 4))
