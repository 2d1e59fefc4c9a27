"""Linears through cuBLASLt, with the bias, the residual and ReLU fused."""

import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.uploading import uploaded
from tunebench.devices.base import Buffer, Launch
from tunebench.devices.packages import DRIVER_ONLY, require_library, require_module
from tunebench.errors import CallError
from tunebench.ir import ops
from tunebench.ir.precision import ElementType
from tunebench.ir.problem import Problem

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

# cudaDataType, cublasComputeType_t and cublasOperation_t, from CUDA's headers.
DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "qint8": 3, "float8_e4m3fn": 28}
INTEGERS = 10
COMPUTE_32F, COMPUTE_32F_PEDANTIC, COMPUTE_32I, COMPUTE_32F_FAST_TF32 = 68, 69, 72, 77
TRANSPOSE = 1
REDUCE_IN_COMPUTE_TYPE = 2
NO_ALGORITHM = ("NOT_SUPPORTED", "INVALID_VALUE")

WORKSPACE_LIMIT = 32 << 20
MOST_ALGORITHMS = 16
NAME_PARTS = {
    "algo": "ID",
    "tile": "TILE_ID",
    "stages": "STAGES_ID",
    "cluster": "CLUSTER_SHAPE_ID",
    "split_k": "SPLITK_NUM",
    "reduce": "REDUCTION_SCHEME",
    "swizzle": "CTA_SWIZZLING",
    "option": "CUSTOM_OPTION",
}


@cache
def _api() -> Any:
    require_library("cublasLt", "cuBLAS", DRIVER_ONLY)
    return require_module("nvmath.bindings.cublasLt", "cuBLAS's Python binding", DRIVER_ONLY)


@contextmanager
def _calling(name: str) -> Iterator[None]:
    try:
        yield
    except _api().cuBLASLtError as error:
        code = re.search(r"CUBLAS_STATUS_\w+", str(error))
        raise CallError(name, code[0] if code else re.split(r"[:\n]", str(error))[0]) from error


def cublas_version() -> str:
    version = _api().get_version()
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _set(setter: Callable[..., None], target: int, attribute: int, value: np.generic) -> None:
    cell = np.array([value])
    setter(target, attribute, cell.ctypes.data, cell.nbytes)


def library_weight(site: Site, name: str, element: ElementType) -> Buffer:
    return site.constant(f"library {name}", lambda: uploaded(site, name, element))


class _Matmul:
    """y^T = weight x^T, since cuBLAS is column-major. With no bias, it has no epilogue."""

    def __init__(self, problem: Problem, bias_address: int | None) -> None:
        api, op = _api(), problem.op
        assert isinstance(op, ops.Linear | ops.Conv)
        depth = problem.x.shape[-1]
        rows, attributes = problem.x.size // depth, api.MatmulDescAttribute
        inner, outer = DATA_TYPES[problem.x.element], DATA_TYPES[problem.output.element]
        with _calling("cublasLtMatmulDescCreate"):
            # NVIDIA_TF32_OVERRIDE=1 turns plain 32F into tf32. The pedantic type is immune to it.
            compute = COMPUTE_32F_FAST_TF32 if problem.x.element == "float32" else COMPUTE_32F
            compute = compute if problem.precision.tensor_cores else COMPUTE_32F_PEDANTIC
            scalars = DATA_TYPES["float32"]
            if problem.math == "int8":
                compute, scalars, outer = COMPUTE_32I, INTEGERS, INTEGERS
            self.operation = api.matmul_desc_create(compute, scalars)
            describe = partial(_set, api.matmul_desc_set_attribute, self.operation)
            describe(attributes.TRANSA, np.int32(TRANSPOSE))
            epilogue = api.Epilogue.RELU_BIAS if op.activation == "relu" else api.Epilogue.BIAS
            if bias_address:
                describe(attributes.EPILOGUE, np.uint32(epilogue))
                describe(attributes.BIAS_POINTER, np.uint64(bias_address))
            self.weight = api.matrix_layout_create(inner, depth, op.channels, depth)
            self.x = api.matrix_layout_create(inner, depth, rows, depth)
            self.y = api.matrix_layout_create(outer, op.channels, rows, op.channels)
        weakref.finalize(self, api.matmul_desc_destroy, self.operation)
        for layout in (self.weight, self.x, self.y):
            weakref.finalize(self, api.matrix_layout_destroy, layout)


class Cublas:
    def __init__(self, gpu: "Gpu") -> None:
        self._gpu = gpu
        with _calling("cublasLtCreate"):
            self._handle = _api().create()

    def linears(self, problem: Problem) -> Iterator[Candidate]:
        if problem.inputs[1:] and problem.inputs[1].element != problem.output.element:
            return  # cuBLASLt adds a residual only in the output's type.
        yield from self._candidates(problem, bare=False)

    def sums(self, problem: Problem) -> Iterator[Candidate]:
        """Of a product in 8 bits, as `finishing.after_sums` takes them."""
        return self._candidates(problem, bare=True)

    def _candidates(self, problem: Problem, bare: bool) -> Iterator[Candidate]:
        matmul = _Matmul(problem, None if bare else 1 << 20)  # Only its alignment matters here.
        named = {self._name(result): result for result in self._heuristics(matmul)}
        for name, result in named.items():
            yield Candidate(name, partial(self._bind, result, bare))

    def _heuristics(self, matmul: _Matmul) -> list[Any]:
        api = _api()
        preference = api.matmul_preference_create()
        prefer = partial(_set, api.matmul_preference_set_attribute, preference)
        attributes = api.MatmulPreferenceAttribute
        prefer(attributes.MAX_WORKSPACE_BYTES, np.uint64(WORKSPACE_LIMIT))
        prefer(attributes.REDUCTION_SCHEME_MASK, np.uint32(REDUCE_IN_COMPUTE_TYPE))
        results, found = api.MatmulHeuristicResult(MOST_ALGORITHMS), np.zeros(1, np.int32)
        try:
            with _calling("cublasLtMatmulAlgoGetHeuristic"):
                api.matmul_algo_get_heuristic(
                    *(self._handle, matmul.operation, matmul.weight, matmul.x, matmul.y, matmul.y),
                    *(preference, MOST_ALGORITHMS, results.ptr, found.ctypes.data),
                )
        except CallError as error:
            if not any(code in error.code for code in NO_ALGORITHM):
                raise
        finally:
            api.matmul_preference_destroy(preference)
        return [results[index] for index in range(found[0])]

    @staticmethod
    def _name(result: Any) -> str:
        api, parts = _api(), []
        for label, key in NAME_PARTS.items():
            attribute = api.MatmulAlgoConfigAttribute[key]
            value = np.zeros(1, api.get_matmul_algo_config_attribute_dtype(attribute))
            written = np.zeros(1, np.uint64)
            with _calling("cublasLtMatmulAlgoConfigGetAttribute"):
                api.matmul_algo_config_get_attribute(
                    result.ptr, attribute, value.ctypes.data, value.nbytes, written.ctypes.data
                )
            if label == "algo" or value[0] > (label == "split_k"):
                parts.append(f"{label}{value[0]}")
        return "_".join(["cublaslt", *parts])

    def _bind(self, result: Any, bare: bool, site: Site) -> Launch:
        problem = site.problem
        weight = site.plain_weight or library_weight(site, "weight", problem.x.element)
        bias = None if bare else library_weight(site, "bias", problem.output.element).address
        matmul, workspace = _Matmul(problem, bias), site.scratch(int(result.workspace_size))
        residual = site.second_input or site.output
        # In fp8, a linear's weights have one scale.
        gain = site.weights["weight_scale"][0] if problem.is_scaled and not bare else 1
        kind = np.int32 if problem.math == "int8" else np.float32
        scales = np.array([gain, site.second_input is not None], kind)
        stream = int(self._gpu.stream)

        def launch() -> None:
            with _calling("cublasLtMatmul"):
                _api().matmul(
                    *(self._handle, matmul.operation, scales.ctypes.data),
                    *(weight.address, matmul.weight, site.x.address, matmul.x),
                    *(scales.ctypes.data + 4, residual.address, matmul.y),
                    *(site.output.address, matmul.y),
                    *(result.ptr, workspace.address, workspace.nbytes, stream),
                )

        return launch
