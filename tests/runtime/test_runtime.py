import pickle
import sys
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.boundaries import attention, product
from support.doubles.emulator import EmulatedGpu
from support.doubles.machine import FakeMachine
from support.tiny import images, plan_run, tiny_config, write_tiny

import tunebench
from tunebench import errors
from tunebench.backends.base import Site, Storage
from tunebench.backends.library import cublas, cudnn
from tunebench.devices import compiler
from tunebench.devices.cpu import Cpu
from tunebench.devices.launches import Geometry, divisor
from tunebench.frontends import open_network
from tunebench.ir import ops, reference
from tunebench.ir.graph import Graph, Port
from tunebench.runtime.batching import overlapping_size, split_evenly
from tunebench.runtime.memory import block_bytes, place_tensors
from tunebench.runtime.program import OpenBackends, ProgramBuilder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tunebench.load(
        write_tiny(tmp_path_factory.mktemp("tiny") / "model.safetensors"), backend="cpu"
    )


@pytest.fixture(scope="module")
def minilm():
    return tunebench.load("builtin://minilm", backend="cpu")


@pytest.mark.parametrize("name", ["resnet50", "minilm", "embedding"])
def test_tensors_that_live_together_never_share_memory(name):
    placements = place_tensors(open_network(f"builtin://{name}").graph(), 3, "fp16")
    for a, b in combinations(placements.values(), 2):
        assert (
            a.last_read < b.born or b.last_read < a.born or a.end <= b.offset or b.end <= a.offset
        )
    assert block_bytes(placements) < sum(each.nbytes for each in placements.values()) / 4


@given(st.integers(0, 500), st.integers(1, 40))
def test_a_split_covers_the_items_with_no_empty_batch(items, most):
    batches = [range(items)[each] for each in split_evenly(items, most)]
    assert [item for each in batches for item in each] == list(range(items))
    assert all(0 < len(each) <= most for each in batches)


def test_a_batch_is_split_only_where_that_hides_its_transfers():
    times = {1: 0.3, 8: 1.0, 32: 3.4}
    assert overlapping_size(32, times, (1000, 1000)) == 32
    assert overlapping_size(32, times, (1 << 20, 2 << 20)) == 16
    assert overlapping_size(32, {32: 3.4}, (1 << 19, 1000)) == 32


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplying_is_exact(value, n):
    _, multiplier, shift = divisor(value)
    assert ((n * (multiplier % 2**32) >> 32) + n) >> shift == n // value


@pytest.mark.parametrize("batch", [0, 1, 11])
def test_any_batch_gives_what_its_items_give_alone(tiny, batch):
    x = images(batch)
    assert tiny(x).shape == (batch, 10)
    assert all(
        np.allclose(row, tiny(item[None])[0], atol=1e-5)
        for row, item in zip(tiny(x), x, strict=True)
    )


def test_results_are_the_callers_own_and_inputs_may_be_of_any_layout(tiny):
    x = images(2)
    first = tiny(x)
    kept, out = first.copy(), np.empty((2, 10), np.float32)
    tiny(-x)
    assert tiny(pixel_values=np.asfortranarray(x, np.float64), out=out) is out
    assert np.array_equal(first, kept)
    assert np.array_equal(out, kept)


def test_a_text_encoder_takes_any_length_and_padding_changes_nothing(minilm):
    ids = np.array([[101, 7, 8, 102]], np.int32)
    padded = minilm(
        input_ids=np.pad(ids, ((0, 0), (0, 5))),
        attention_mask=[[1] * 4 + [0] * 5],
        token_type_ids=np.zeros((1, 9)),
    )
    assert padded.shape == (1, 9, 384)
    assert np.allclose(padded[:, :4], minilm(ids), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda image, text: image(np.zeros((1, 32, 32, 3))),
            r"pixels has shape \[1, 32, 32, 3\], expected \[batch, 3,",
        ),
        (lambda image, text: image(np.zeros((3, 32, 32))), r"has shape \[3, 32, 32\]"),
        (lambda image, text: image(), "pixels is missing"),
        (lambda image, text: image(images(1), images(1)), r"takes \(pixels\), and got 2"),
        (lambda image, text: image("cat.jpg"), "expected real numbers"),
        (lambda image, text: image(images(1), out=np.zeros((1, 10))), "out must be"),
        (lambda image, text: text([[1, 30522]]), "holds 30522, outside the vocabulary"),
        (lambda image, text: text([[1.0, 2.0]]), "expected integers"),
        (lambda image, text: text([[1, 2], [3]]), "cannot be read as an array"),
        (
            lambda image, text: text([[1, 2]], [[1]]),
            r"attention_mask has shape \[1, 1\], expected \[1, 2\]",
        ),
        (lambda image, text: text([[1, 2]], [[0.0, -1e4]]), "holds -10000.0.* not an additive"),
        (lambda image, text: text([[1, 2]], [[0.0, -np.inf]]), "holds -inf"),
        (lambda image, text: text([[1, 2]], [[1, 2]]), "attention_mask holds 2"),
        (lambda image, text: text([[1, 2]] * 2, [[1, 0], [0, 0]]), "Row 1 .* not token types"),
        (lambda image, text: text([[1] * 513]), "positions for 512 tokens"),
        (lambda image, text: text([[1, 2]], token_type_ids=[[0, 2]]), "token_type_ids holds 2"),
        (lambda image, text: text([[1, 2]], None, [[0, -1]]), "token_type_ids holds -1"),
        (lambda image, text: text([[1, 2]], None, [[1]]), r"token_type_ids has shape \[1, 1\]"),
    ],
)
def test_bad_arguments_are_named(tiny, minilm, call, message):
    with pytest.raises(errors.InputError, match=message):
        call(tiny, minilm)


def test_a_whole_model_on_the_cpu_matches_the_reference():
    x = np.random.default_rng(0).uniform(-1, 1, (1, 1, 160000)).astype(np.float32)
    wanted = reference.exact_model(open_network("builtin://segmentation").graph(), [x[..., None]])[
        :, 0
    ]
    assert np.allclose(
        tunebench.load("builtin://segmentation", backend="cpu")(x), wanted, atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"backend": "tpu"}, errors.ConfigError),
        ({"backend": "cpu", "math": "fp4"}, errors.ConfigError),
        ({"backend": "cpu", "math": "fp16"}, errors.MathUnsupportedError),
        ({"backend": "library", "driver_only": True}, errors.LibraryForbiddenError),
        ({"device": 99}, errors.NoSuchDeviceError),
    ],
)
def test_load_refuses_what_it_cannot_do(options, error):
    with pytest.raises(error):
        tunebench.load("builtin://resnet18", **options)


def assemble(only, batch):
    gpu, graph = (
        EmulatedGpu(),
        Graph(
            tuple(Port(x, x.shape) for x in only.inputs),
            (only,),
            Port(only.output, only.output.shape),
        ),
    )
    *inputs, output = (
        replace(gpu.allocate(1), nbytes=x.layout(batch, "fp16").nbytes)
        for x in (*only.inputs, only.output)
    )
    return ProgramBuilder(
        graph, batch, "fp16", OpenBackends(gpu, ["cuda"]), Storage(gpu), inputs, output
    ).assemble({})


def test_a_boundary_with_no_kernel_is_named_with_its_batch_math_and_tier():
    with pytest.raises(
        errors.NoKernelError, match="boundary under_test at batch 2 in fp16 on tier sm80: Attention"
    ):
        assemble(attention(4, heads=1, head=512, masked=False), 2)


def test_an_index_past_32_bits_is_refused_before_any_launch():
    with pytest.raises(
        errors.IndexOverflowError, match=r"batch 1048576 in fp16.*2147483648 elements"
    ):
        assemble(product(ops.Linear(8), (2048,)), 2**20)


def test_a_wrong_buffer_length_is_refused():
    only, cpu = product(ops.Linear(8), (4,)), Cpu()
    with pytest.raises(
        errors.BufferLengthError, match=r"fc's tensor \[2, 8\] needs a buffer of 64 bytes, not 60"
    ):
        Site(
            "fc",
            only.problem(2, "fp32"),
            (cpu.allocate(32),),
            cpu.allocate(60),
            only.weights,
            Storage(cpu),
        )


def test_an_invalid_geometry_is_told_from_one_that_is_unimplemented():
    with pytest.raises(errors.InvalidGeometryError):
        Geometry((0,), 128)
    with pytest.raises(errors.InvalidGeometryError):
        ops.Conv(8, (7, 7)).output_shape((3, 3, 1))
    with pytest.raises(errors.UnimplementedError):
        Geometry((1, 70_000), 128)


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        ("nvrtc", r"NVRTC is missing.*\[cuda12\]"),
        ("cublasLt", "cuBLAS is missing.*--driver-only"),
        ("cudnn", "cuDNN is missing.*--driver-only"),
    ],
)
def test_a_gpu_without_a_library_is_an_error_and_not_a_reason_to_use_the_cpu(
    monkeypatch, tmp_path, absent, message
):
    class Pathfinder:
        DynamicLibNotFoundError = LookupError

        @staticmethod
        def load_nvidia_dynamic_lib(name):
            if name == absent:
                raise LookupError

    FakeMachine().install(monkeypatch, libraries=False)
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", Pathfinder)
    # Past the caches, and past the libraries that are asked for before the absent one.
    for module, function in ((compiler, "_nvrtc"), (cublas, "_api"), (cudnn, "_api")):
        monkeypatch.setattr(module, function, getattr(module, function).__wrapped__)
    nvrtc = compiler.nvrtc_version.__wrapped__ if absent == "nvrtc" else str
    monkeypatch.setattr("tunebench.backends.cuda.nvrtc_version", nvrtc)
    if absent == "cudnn":
        monkeypatch.setattr("tunebench.backends.library.cublas_version", str)
    with pytest.raises(errors.LibraryMissingError, match=message):
        plan_run(tiny_config(tmp_path, backends="auto"), None)


def test_a_failed_call_keeps_its_code_across_processes_and_drops_the_bindings_prose(monkeypatch):
    monkeypatch.setattr(cublas, "_api", lambda: SimpleNamespace(cuBLASLtError=KeyError))
    with pytest.raises(errors.CallError) as raised, cublas._calling("cublasLtMatmul"):
        raise KeyError("an unsupported value (CUBLAS_STATUS_INVALID_VALUE). You can set a level.")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.call, error.code) == ("cublasLtMatmul", "CUBLAS_STATUS_INVALID_VALUE")
    assert str(error).startswith("cublasLtMatmul failed with CUBLAS_STATUS_INVALID_VALUE. Run")
