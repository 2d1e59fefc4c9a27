"""Convolution and attention as cuDNN graphs.

Layer norm is left out: cuDNN compiles it for up to a second in every process, and is no faster.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from math import sqrt
from typing import TYPE_CHECKING, Any

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.attention import cached_operands
from tunebench.backends.library.cublas import library_weight
from tunebench.devices.base import Buffer, Launch
from tunebench.devices.packages import DRIVER_ONLY, require_library, require_module
from tunebench.errors import CallError, UnimplementedError
from tunebench.ir import ops
from tunebench.ir.precision import ElementType
from tunebench.ir.problem import Problem

if TYPE_CHECKING:
    from tunebench.devices.gpu import Gpu

DATA_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16"}
DATA_TYPES |= {"float8_e4m3fn": "FP8_E4M3"}
LIBRARIES = {"cudart": "The CUDA runtime", "nvrtc": "NVRTC", "cublasLt": "cuBLAS", "cudnn": "cuDNN"}
WORKSPACE_LIMIT = 1 << 30
EARLY_COMPILED_PLANS = 1
"""Plans that cuDNN compiles at run time take a second each. Past this many, they go last."""
COMPILED_PLAN_EFFORT = 8

Binding = Callable[[Site], Buffer]


@cache
def _api() -> Any:
    for library, what in LIBRARIES.items():
        require_library(library, what, DRIVER_ONLY)
    # The frontend imports PyTorch wherever that is installed, which costs every job seconds.
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return require_module("cudnn", "cuDNN's Python frontend", DRIVER_ONLY)
    finally:
        if hide_torch:
            del sys.modules["torch"]


@contextmanager
def _calling(name: str) -> Iterator[None]:
    try:
        yield
    except _api().cudnnGraphNotSupportedError as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UnimplementedError(f"cuDNN declines: {reason}") from error
    except RuntimeError as error:
        code = re.search(r"CUDNN_STATUS_\w+", str(error))
        if code and "NOT_SUPPORTED" in code[0]:
            raise UnimplementedError(f"cuDNN declines: {code[0]}") from error
        raise CallError(name, code[0] if code else str(error)[:200]) from error


def cudnn_versions() -> dict[str, str]:
    return {"cudnn": _api().backend_version_string(), "cudnn_frontend": _api().__version__}


class _Graph:
    """A cuDNN graph that remembers where each of its tensors is found at a site."""

    def __init__(self, handle: int, capability: int, problem: Problem) -> None:
        self.handle, self.problem = handle, problem
        single = self._type("float32")
        self.nodes = _api().pygraph(
            io_data_type=self._type(problem.x.element),
            intermediate_data_type=single,
            compute_data_type=single,
            handle=handle,
            # Else it asks the CUDA runtime, and raises where it finds both 12 and 13.
            sm_version=capability,
        )
        self._bindings: list[tuple[Any, Binding]] = []

    @staticmethod
    def _type(element: ElementType) -> Any:
        return getattr(_api().data_type, DATA_TYPES[element])

    def input(self, axes: "_Axes", binding: Binding) -> Any:
        kind = self._type(self.problem.x.element)
        tensor = self.nodes.tensor(dim=axes[0], stride=axes[1], data_type=kind)
        self._bindings.append((tensor, binding))
        return tensor

    def weight(self, name: str, axes: "_Axes") -> Any:
        return self.input(axes, partial(library_weight, name=name, element=self.problem.x.element))

    def candidates(self, result: Any, axes: "_Axes") -> Iterator[Candidate]:
        api, graph = _api(), self.nodes
        result.set_output(True).set_dim(axes[0]).set_stride(axes[1])
        result.set_data_type(self._type(self.problem.output.element))
        self._bindings.append((result, lambda site: site.output))
        try:
            with _calling("cudnnBackendFinalize"):
                graph.validate()
                graph.build_operation_graph()
                graph.create_execution_plans([api.heur_mode.A, api.heur_mode.FALLBACK])
        except UnimplementedError:
            return
        # cuDNN takes tf32 for fp32 tensors unasked, and a result must not vary between runs.
        notes = api.numerical_note
        barred = [notes.NONDETERMINISTIC, notes.REDUCED_PRECISION_REDUCTION]
        if not self.problem.precision.tensor_cores:
            barred += [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS]
        graph.deselect_numeric_notes(barred)

        plans: dict[str, int] = {}
        for index in range(graph.get_execution_plan_count()):
            plans.setdefault(graph.get_plan_name_at_index(index), index)
        compiled = api.behavior_note.RUNTIME_COMPILATION
        behaviour = graph.get_behavior_notes_for_plan_at_index
        slow = [name for name, index in plans.items() if compiled in behaviour(index)]
        for name in sorted(plans, key=lambda name: name in slow[EARLY_COMPILED_PLANS:]):
            bind = partial(self._bind, plans[name])
            effort = COMPILED_PLAN_EFFORT if name in slow else 1
            yield Candidate(f"cudnn_{name.replace('=', '.')}", bind, effort=effort)

    def _bind(self, index: int, site: Site) -> Launch:
        with _calling("cudnnBackendFinalize"):
            self.nodes.build_plan_at_index(index)
        needed = self.nodes.get_workspace_size_plan_at_index(index)
        if needed > WORKSPACE_LIMIT:
            raise UnimplementedError(f"it needs a workspace of {needed / 2**30:.1f} GiB")
        workspace = site.scratch(needed)
        places = {tensor.get_uid(): binding(site) for tensor, binding in self._bindings}

        def launch() -> None:
            addresses = {uid: buffer.address for uid, buffer in places.items()}
            with _calling("cudnnBackendExecute"):
                self.nodes.execute_plan_at_index(addresses, workspace.address, index, self.handle)

        return launch


_Axes = tuple[list[int], list[int]]
"""Sizes and strides."""


def _channels_last(shape: Sequence[int]) -> _Axes:
    """cuDNN names its axes N, C, H, W whatever their order in memory."""
    batch, height, width, channels = shape
    strides = [height * width * channels, 1, width * channels, channels]
    return [batch, channels, height, width], strides


class Cudnn:
    def __init__(self, gpu: "Gpu") -> None:
        with _calling("cudnnCreate"):
            self._handle = _api().create_handle()
            _api().set_stream(self._handle, int(gpu.stream))
        self._new_graph = partial(_Graph, self._handle, gpu.card.capability)

    def _convolved(self, problem: Problem) -> tuple[_Graph, Any]:
        op, graph = problem.op, self._new_graph(problem)
        assert isinstance(op, ops.Conv)
        x = graph.input(_channels_last(problem.x.shape), lambda site: site.x)
        filter_shape = op.channels, *op.window, problem.x.shape[3] // op.groups
        filters = graph.weight("weight", _channels_last(filter_shape))
        y = graph.nodes.conv_fprop(
            x, filters, padding=list(op.padding), stride=list(op.stride), dilation=list(op.dilation)
        )
        return graph, y

    def sums(self, problem: Problem) -> Iterator[Candidate]:
        """Of a convolution in fp8, as `finishing.after_sums` takes them."""
        graph, y = self._convolved(problem)
        return graph.candidates(y, _channels_last(problem.output.shape))

    def convolutions(self, problem: Problem) -> Iterator[Candidate]:
        op, (graph, y) = problem.op, self._convolved(problem)
        assert isinstance(op, ops.Conv)
        output = _channels_last(problem.output.shape)
        # The residual comes before the bias: that is the pattern of cuDNN's precompiled kernels.
        if problem.inputs[1:]:
            y = graph.nodes.add(y, graph.input(output, lambda site: site.inputs[1]))
        y = graph.nodes.bias(y, graph.weight("bias", _channels_last((1, 1, 1, op.channels))))
        return graph.candidates(graph.nodes.relu(y) if op.activation == "relu" else y, output)

    def attentions(self, op: ops.Attention, problem: Problem) -> Iterator[Candidate]:
        if problem.inputs[1:] or problem.x.element == "float32":
            return iter(())  # cuDNN takes half types only, and lengths rather than any mask.
        graph, (batch, length, width) = self._new_graph(problem), problem.output.shape
        head, part_bytes = width // op.heads, width * problem.x.element_bytes

        def axes(pitch: int) -> _Axes:
            return [batch, op.heads, length, head], [length * pitch, head, pitch, 1]

        def part(index: int, site: Site) -> Buffer:
            return site.x.part(index * part_bytes, site.x.nbytes - index * part_bytes)

        q, k, v = (graph.input(axes(3 * width), partial(part, index)) for index in range(3))
        y, _ = graph.nodes.sdpa(q, k, v, generate_stats=False, attn_scale=1 / sqrt(head))
        return graph.candidates(y, axes(width))

    def causal_attentions(self, op: ops.Attention, problem: Problem) -> Iterator[Candidate]:
        """Of rotated queries, over the start of a cache."""
        (batch, length, width), cache = problem.x.shape, problem.inputs[1]
        *_, capacity, head = cache.shape
        if problem.x.element == "float32" or length == 1:
            return iter(())  # cuDNN takes half types only, and one query to mean a step.
        if op.depth or op.cap or (op.window or length) < length:
            return iter(())
        graph = self._new_graph(problem)
        by_token = [batch, op.heads, length, head], [length * width, head, width, 1]
        cached = [batch, op.key_heads, length, head], [cache.item_size, capacity * head, head, 1]

        def operand(index: int, site: Site) -> Buffer:
            return cached_operands(site)[index].start

        q, k, v = (graph.input(cached if i else by_token, partial(operand, i)) for i in range(3))
        options = {"generate_stats": False, "use_causal_mask": True}
        y, _ = graph.nodes.sdpa(q, k, v, attn_scale=op.score_scale(head), **options)
        return graph.candidates(y, by_token)
