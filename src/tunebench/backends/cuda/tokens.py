"""The two ends of a decoder: looking tokens up, and keeping the last."""

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import by_block_size, kernel_for, vector_width
from tunebench.devices.launches import Argument, divisor
from tunebench.devices.tiers import Target
from tunebench.ir.decoder_ops import LastToken, WordEmbedding
from tunebench.ir.precision import numpy_type
from tunebench.ir.problem import Problem


def word_embedding(op: WordEmbedding, problem: Problem, target: Target) -> list[Candidate]:
    vector = vector_width(problem, op.channels)
    count, stored = problem.output.size // vector, numpy_type(problem.output.element)

    def arguments(site: Site) -> tuple[Argument, ...]:
        words = site.constant("words", lambda: site.weights["words"].astype(stored, copy=False))
        sizes = divisor(op.channels // vector), problem.x.shape[1], op.vocabulary
        return site.x, site.second_input, site.output, count, words, *sizes

    kernel = kernel_for("word_embedding", problem, VECTOR=vector)
    return by_block_size("lookup", kernel, count, arguments)


def last_token(op: LastToken, problem: Problem, target: Target) -> list[Candidate]:
    _, length, width = problem.x.shape
    vector = vector_width(problem, width)
    pieces, count = width // vector, problem.output.size // vector
    sizes = -(length - 1) * pieces, length * pieces, divisor(pieces)
    kernel = kernel_for("shift_tokens", problem, VECTOR=vector)
    return by_block_size(
        "copy", kernel, count, lambda site: (site.x, site.output, count, None, *sizes)
    )
