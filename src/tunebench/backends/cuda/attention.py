"""Attention: an encoder's, and with a rotary embedding and a cache a decoder's prompt and step."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import attention_wgmma, flash_attention
from tunebench.backends.cuda.attention_step import (
    AttentionStep,
    gains,
    score_defines,
    softmax_scale,
    turns,
)
from tunebench.backends.cuda.flash_attention import Flash, Rows, Scoring, Tile
from tunebench.backends.cuda.launching import covering, gpu_of, kernel_for, vector_width
from tunebench.devices.base import Buffer, Launch, in_order
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Argument, divisor
from tunebench.devices.tiers import Target
from tunebench.ir.ops import Attention
from tunebench.ir.problem import Problem

FEW_QUERIES = (
    Tile(4, 64, 2, 2),
    Tile(2, 64, 4, 2),
    Tile(2, 64, 4),
    Tile(2, 32, 4, 2),
    Tile(2, 64, 2, 2),
)
MANY_QUERIES = Tile(4, 64, 1, 2), Tile(8, 64, 1, 2), Tile(4, 64)


def _by_token(op: Attention, problem: Problem, start: Buffer, pitch: int) -> Rows:
    """Queries or results, whose tokens are `pitch` apart."""
    _, length, width = problem.output.shape
    return Rows(start, 0, (length * pitch, width // op.key_heads, width // op.heads, pitch))


def cached_operands(site: Site) -> tuple[Rows, Rows, Rows]:
    """For the site that `after_rotation` gives: the rotated queries, and the cache."""
    op, (queries, cache) = site.problem.op, site.problem.inputs
    assert isinstance(op, Attention)
    _, _, groups, capacity, head = cache.shape
    keys = Rows(site.inputs[1], 0, (cache.item_size, capacity * head, 0, head))
    offset = groups * capacity * head * cache.element_bytes
    values = replace(keys, start=keys.start.part(offset, keys.start.nbytes - offset))
    return _by_token(op, site.problem, site.x, queries.shape[-1]), keys, values


def _joined_operands(op: Attention, site: Site) -> tuple[Rows, Rows, Rows]:
    """From the one input, which has them side by side."""
    (_, length, pitch), head = site.problem.x.shape, site.problem.output.shape[-1] // op.heads
    keys = Rows(site.x, op.heads * head, (length * pitch, head, 0, pitch))
    values = replace(keys, offset=keys.offset + op.key_heads * head)
    return _by_token(op, site.problem, site.x, pitch), keys, values


def _flash(
    op: Attention,
    problem: Problem,
    target: Target,
    inputs: Callable[[Site], tuple[Rows, Rows, Rows]],
) -> Flash:
    batch, length, width = problem.output.shape
    head, words = width // op.heads, 1 + op.packed

    def mask(site: Site) -> list[Argument]:
        return [(None if op.length else site.second_input, 0, words, 0, 0, words * length)]

    defines = {"STRIDED": False, "TERMS": 1, "PACKED": op.packed, **score_defines(op)}
    return Flash(
        *("packed" if op.packed else "flash", problem, target),
        axes=(batch, op.key_heads, op.heads // op.key_heads, length),
        keys=op.depth + length,
        head=head,
        key_size=head,
        value_size=head,
        piece=16 // problem.x.element_bytes,
        operands=lambda site: (*inputs(site), _by_token(op, problem, site.output, width)),
        scoring=lambda _: Scoring(defines, softmax_scale(op, head), mask),
        causal=bool(op.length),
    )


def rotation_kernel(op: Attention, problem: Problem) -> Kernel:
    vector = vector_width(problem, problem.inputs[1].shape[-1])
    return kernel_for("rotate_into_cache", problem, VECTOR=vector, NORM=op.eps is not None)


def rotated(problem: Problem) -> Problem:
    """What is left of a prompt's attention once its queries are rotated and its cache is filled."""
    return replace(problem, inputs=(problem.output.of(problem.x.element), problem.inputs[1]))


def after_rotation(
    op: Attention, problem: Problem, attentions: Iterable[Candidate]
) -> Iterator[Candidate]:
    """Each candidate for the `rotated` problem, behind the kernel that rotates."""
    (*_, capacity, head), rest = problem.inputs[1].shape, rotated(problem)
    kernel, vector = rotation_kernel(op, problem), vector_width(problem, head)
    count = problem.x.size // vector
    axes = head // vector, op.heads + 2 * op.key_heads, problem.x.shape[1]
    sizes: tuple[Argument, ...] = count, *map(divisor, axes), op.heads, capacity

    def bind(attention: Candidate, site: Site) -> Launch:
        queries, cache = site.scratch(rest.x.nbytes), site.inputs[1]
        earlier = op.depth * head
        table = turns(op, site).part(4 * earlier, 0)
        tensors = site.x, table, queries, cache.part(earlier * problem.inputs[1].element_bytes, 0)
        norm = gains(op, site), float(op.eps or 0)
        geometry = replace(covering(count, 256), roomy=True)
        rotate = gpu_of(site.device).launcher(kernel, geometry, *tensors, *sizes, *norm)
        mix = attention.bind(site.part("mix", rest, (queries, cache), site.output))
        return in_order([rotate, mix])

    for each in attentions:
        yield replace(each, bind=partial(bind, each), kernels=(*each.kernels, kernel))


def _whole_sequences(flash: Flash, tiles: Iterable[Tile]) -> Iterator[Candidate]:
    yield from attention_wgmma.candidates(flash)
    yield from flash_attention.candidates(flash, tiles)


def candidates(op: Attention, problem: Problem, target: Target) -> Iterator[Candidate]:
    if not op.length:
        flash = _flash(op, problem, target, partial(_joined_operands, op))
        teams = (4, 8, 2) if flash.crowded else (2, 4, 1)
        return _whole_sequences(flash, (Tile(n, keys) for n in teams for keys in (64, 128)))
    if problem.inputs[2:]:
        return AttentionStep(op, problem, target).candidates()
    flash = _flash(op, rotated(problem), target, cached_operands)
    tiles = MANY_QUERIES + FEW_QUERIES if flash.crowded else FEW_QUERIES + MANY_QUERIES
    return after_rotation(op, problem, _whole_sequences(flash, tiles))
