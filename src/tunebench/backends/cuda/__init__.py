"""Our own kernels, compiled by NVRTC. They cover every operation and need only the driver."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tunebench.backends.base import Backend, Candidate
from tunebench.backends.cuda import (
    after_map,
    arrays,
    attention,
    attention_step,
    elementwise,
    excitation,
    group_norm,
    gru,
    linear,
    lstm,
    matmul,
    norms,
    pooling,
    products,
    ranking,
    speech,
    strided_attention,
    tokens,
)
from tunebench.backends.cuda.launching import gpu_of
from tunebench.code_hash import files_behind
from tunebench.devices.compiler import Kernel, nvrtc_version, source_files
from tunebench.devices.launches import check_indexable
from tunebench.devices.tiers import Target, missing_math
from tunebench.ir import ops
from tunebench.ir.problem import Problem

Family = Callable[[Any, Problem, Target], Iterable[Candidate]]

FAMILIES: dict[type[ops.Op], Family] = {
    ops.Conv: products.candidates,
    ops.Linear: linear.candidates,
    ops.Activate: elementwise.activate,
    ops.SoftCap: elementwise.soft_cap,
    ops.ChannelsLast: elementwise.channels_last,
    ops.TokenEmbedding: tokens.embedding,
    ops.ClassToken: tokens.shift,
    ops.FirstToken: tokens.shift,
    ops.LastToken: tokens.shift,
    ops.PoolTokens: pooling.candidates,
    ops.MaxPool: arrays.max_pool,
    ops.MeanPool: arrays.mean_pool,
    ops.LayerNorm: norms.layer_norm,
    ops.RmsNorm: norms.rms_norm,
    ops.InstanceNorm: norms.instance_norm,
    ops.GroupNorm: group_norm.candidates,
    ops.SqueezeExcite: excitation.candidates,
    ops.Attention: attention.candidates,
    ops.StridedAttention: strided_attention.candidates,
    ops.Lstm: lstm.candidates,
    ops.Gru: gru.candidates,
    ops.Filterbank: speech.filterbank,
    ops.StatsPool: speech.stats_pool,
    ops.Map: elementwise.mapped,
    ops.AfterMap: after_map.candidates,
    ops.Reduce: arrays.reduce,
    ops.Softmax: arrays.softmax,
    ops.Resample: arrays.resample,
    ops.MatMul: matmul.candidates,
    ops.TopK: ranking.top_k,
    ops.Scatter: ranking.scatter,
}


def own_candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    if problem.math not in missing_math(target):
        yield from FAMILIES[type(problem.op)](problem.op, problem, target)


def named(problem: Problem, target: Target, name: str) -> Iterable[Candidate]:
    if isinstance(problem.op, ops.Lstm) and not problem.op.bare:
        return lstm.named(problem.op, problem, target, name)
    if isinstance(problem.op, ops.LayerNorm):
        return (x for x in norms.released_layer_norms(problem.op, problem) if x.name == name)
    if isinstance(problem.op, ops.Conv | ops.Linear) and problem.math not in missing_math(target):
        return islice(products.named(problem.op, problem, target, name), 1)
    return ()


def _check_sizes(problem: Problem) -> None:
    for layout in (*problem.inputs, problem.output):
        check_indexable("A tensor", layout.shape)


class CudaBackend(Backend):
    name = "cuda"

    def candidates(self, problem: Problem) -> Iterator[Candidate]:
        _check_sizes(problem)
        return own_candidates(problem, gpu_of(self.device).target)

    def named(self, problem: Problem, name: str) -> Iterable[Candidate]:
        _check_sizes(problem)
        return named(problem, gpu_of(self.device).target, name)

    def refitted(self, problem: Problem, name: str) -> str:
        target = gpu_of(self.device).target
        if isinstance(problem.op, ops.Attention):
            return attention_step.refitted(problem.op, problem, target, name)
        return products.refitted(problem, target, name)

    @classmethod
    def versions(cls) -> dict[str, str]:
        return {"nvrtc": nvrtc_version()}

    @classmethod
    def sources(cls, problem: Problem, target: Target | None) -> Iterator[Path]:
        assert target
        yield from files_behind(sys.modules[FAMILIES[type(problem.op)].__module__], __name__)
        for source in {kernel.source for kernel in cls.kernels(problem, target, sys.maxsize)}:
            yield from source_files(source)

    @classmethod
    def kernels(cls, problem: Problem, target: Target, width: int) -> Iterator[Kernel]:
        for candidate in islice(own_candidates(problem, target), width):
            yield from candidate.kernels
