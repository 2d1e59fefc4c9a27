"""cuDNN's fused plans and cuBLASLt's algorithms, in the order of their own heuristics.

Where a library cannot fuse an activation or a pool, one of our small kernels follows it.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tunebench.backends.base import Backend, Candidate
from tunebench.backends.cuda import (
    CudaBackend,
    attention,
    finishing,
    linear,
    lstm,
    quantised,
    unfused,
)
from tunebench.backends.cuda.launching import gpu_of
from tunebench.backends.cuda.tiling import Product
from tunebench.backends.library.cublas import Cublas, cublas_version
from tunebench.backends.library.cudnn import Cudnn, cudnn_versions
from tunebench.devices.base import Device
from tunebench.devices.compiler import Kernel, source_files
from tunebench.devices.tiers import Target, missing_math
from tunebench.ir import ops
from tunebench.ir.problem import Problem

FUSABLE: tuple[ops.Activation, ...] = ("none", "relu")
SIGNED_CODES = "qint8", "float8_e4m3fn"


class LibraryBackend(Backend):
    name = "library"

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._cublas = Cublas(gpu_of(device))
        self._cudnn = Cudnn(gpu_of(device))

    def candidates(self, problem: Problem) -> Iterable[Candidate]:
        op, target = problem.op, gpu_of(self.device).target
        if problem.math in missing_math(target):
            return ()
        if problem.is_scaled:
            return self._in_eight_bits(problem, target)
        match op:
            case ops.Conv():
                return unfused.completed(op, problem, target, FUSABLE, self._cudnn.convolutions)
            case ops.Linear() if op.quantised:
                return quantised.after_unpacking(op, problem, self.candidates)
            case ops.Linear() if op.options:
                return linear.around(op, problem, self.candidates)
            case ops.Linear():
                return unfused.completed(op, problem, target, FUSABLE, self._cublas.linears)
            case ops.Lstm(bare=False):
                return lstm.with_projections(op, problem, target, self._cublas.linears, ranks=1)
            case ops.Attention() if not op.options:
                return self._cudnn.attentions(op, problem)
            case ops.Attention(length=int()) if not problem.inputs[2:]:  # cuDNN has no such step.
                mixes = self._cudnn.causal_attentions(op, attention.rotated(problem))
                return attention.after_rotation(op, problem, mixes)
        return ()

    def _in_eight_bits(self, problem: Problem, target: Target) -> Iterator[Candidate]:
        """The libraries have no products of unsigned codes, and round nothing to our scales."""
        if problem.x.element not in SIGNED_CODES:
            return
        product = Product(problem, target)
        is_fp8_linear = problem.math == "fp8" and isinstance(problem.op, ops.Linear)
        is_half = problem.output.element == "float16"
        if is_fp8_linear and product.op.activation in FUSABLE and is_half:
            yield from self._cublas.linears(problem)
        if product.is_matrix:
            yield from finishing.after_sums(problem, target, self._cublas.sums)
        elif problem.math == "fp8":  # cuDNN's int8 convolution does not give its sums as int32.
            yield from finishing.after_sums(problem, target, self._cudnn.sums)

    @classmethod
    def versions(cls) -> dict[str, str]:
        return {**CudaBackend.versions(), "cublas": cublas_version(), **cudnn_versions()}

    @classmethod
    def sources(cls, problem: Problem, target: Target | None) -> Iterator[Path]:
        assert target
        yield from Path(__file__).parent.glob("*.py")
        for kernel in cls.kernels(problem, target, width=0):
            yield from source_files(kernel.source)

    @classmethod
    def kernels(cls, problem: Problem, target: Target, width: int) -> Iterator[Kernel]:
        op = problem.op
        if problem.is_scaled:
            if problem.x.element in SIGNED_CODES:
                yield finishing.finishing_kernel(problem, target)
            return
        if isinstance(op, ops.Conv | ops.Linear):
            _, tail = unfused.split(op, problem, target, FUSABLE)
            yield from (kernel for _, candidate in tail for kernel in candidate.kernels)
        if isinstance(op, ops.Linear):
            yield from linear.small_kernels(op, problem).values()
            yield from quantised.unpackers(op, problem)
        elif isinstance(op, ops.Attention) and op.length:
            yield attention.rotation_kernel(op, problem)
        elif isinstance(op, ops.Lstm):
            own = CudaBackend.kernels(problem, target, width=3)
            yield from (kernel for kernel in own if kernel.source.stem in ("lstm", "activate"))
