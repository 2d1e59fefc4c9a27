"""Real failures of the driver and the libraries name their call and code."""

import pytest
from support.boundaries import BOUNDARIES, faults

from tunebench import errors
from tunebench.backends.library import LibraryBackend, cublas, cudnn
from tunebench.devices.base import Buffer
from tunebench.devices.cards import usable_cards
from tunebench.devices.compiler import compile_kernel
from tunebench.devices.launches import Geometry
from tunebench.devices.opening import open_device
from tunebench.devices.tiers import Target
from tunebench.measure.inspection import CHECKSUM

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return open_device(usable_cards()[0])


def test_a_driver_call(gpu):
    with pytest.raises(
        errors.CallError, match=r"cuMemsetD8Async failed with CUDA_ERROR_INVALID_VALUE \(1\)"
    ):
        gpu.fill(Buffer(256, 16, None), 0)


def test_a_module_for_another_card(gpu, monkeypatch):
    other = 75 if gpu.card.capability != 75 else 80
    unsupported = compile_kernel(CHECKSUM, Target(other, other, 1, 1))
    monkeypatch.setattr("tunebench.devices.gpu.compile_kernel", lambda *_: unsupported)
    with pytest.raises(
        errors.ModuleLoadError,
        match=r"checksum.cu does not load at tier sm\d+: cuModuleLoadData .*NO_BINARY",
    ):
        gpu.launcher(CHECKSUM, Geometry((1,), 32))


def test_a_cublas_call(gpu, monkeypatch):
    backend, real = LibraryBackend(gpu), cublas._api().matmul
    # With the input described as if it were the weight.
    monkeypatch.setattr(
        cublas._api(), "matmul", lambda *given: real(*given[:4], given[6], *given[5:])
    )
    with pytest.raises(
        errors.CallError, match=r"cublasLtMatmul failed with \w*(INVALID_VALUE|NOT_SUPP)"
    ):
        faults(backend, BOUNDARIES["linear last"](), 1, "fp32")


def test_a_cudnn_call(gpu, monkeypatch):
    backend, real = LibraryBackend(gpu), cudnn._api().pygraph.execute_plan_at_index

    def with_null_tensors(graph, tensors, *rest):
        real(graph, dict.fromkeys(tensors, 0), *rest)

    monkeypatch.setattr(cudnn._api().pygraph, "execute_plan_at_index", with_null_tensors)
    with pytest.raises(
        errors.CallError, match=r"cudnnBackendExecute failed with CUDNN_STATUS_INTERNAL_ERROR"
    ):
        faults(backend, BOUNDARIES["conv 3x3 of 64"](), 1, "fp32")
