"""Looks tokens up, adds a class token, or keeps one token."""

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda import quantised
from tunebench.backends.cuda.launching import by_block_size, kernel_for, vector_width
from tunebench.backends.cuda.uploading import uploaded
from tunebench.devices.base import Buffer
from tunebench.devices.launches import Argument, divisor
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.problem import Problem


def embedding(op: ops.TokenEmbedding, problem: Problem, target: Target) -> list[Candidate]:
    if op.quantised:
        return quantised.embedding(op, problem)
    vector, stored = vector_width(problem, op.channels), problem.output.element
    (batch, length), count = problem.x.shape, problem.output.size // vector

    def words(site: Site) -> Buffer:
        return site.constant("words", lambda: uploaded(site, "words", stored))

    def alone(site: Site) -> tuple[Argument, ...]:
        sizes = divisor(op.channels // vector), length, op.vocabulary
        return site.x, site.second_input, site.output, count, words(site), *sizes

    def with_positions(site: Site) -> tuple[Argument, ...]:
        sizes = length, op.channels, op.vocabulary, -1 if op.padding_id is None else op.padding_id
        return site.x, site.output, batch * length, words(site), site.weight("positions"), *sizes

    if not op.positioned:
        kernel = kernel_for("word_embedding", problem, VECTOR=vector)
        return by_block_size("lookup", kernel, count, alone)
    kernel, threads = kernel_for("token_embedding", problem, VECTOR=vector), 32 * batch * length
    return [] if op.step else by_block_size("token_per_warp", kernel, threads, with_positions)


def shift(
    op: ops.ClassToken | ops.FirstToken | ops.LastToken, problem: Problem, target: Target
) -> list[Candidate]:
    vector = vector_width(problem, problem.x.shape[-1])
    given, made = problem.x.item_size // vector, problem.output.item_size // vector
    token = problem.x.shape[-1] // vector
    places = {ops.ClassToken: token, ops.FirstToken: 0, ops.LastToken: token - given}[type(op)]
    count = problem.batch * made

    def arguments(site: Site) -> tuple[Argument, ...]:
        added = site.weight("positions") if isinstance(op, ops.ClassToken) else None
        return site.x, site.output, count, added, places, given, divisor(made)

    kernel = kernel_for("shift_tokens", problem, VECTOR=vector)
    return by_block_size("copy", kernel, count, arguments)
