"""Products for the persistent kernel, and its candidates on a card of few multiprocessors."""

from support.boundaries import product, projection
from tunebench.backends.cuda.techniques import conv_persistent
from tunebench.backends.cuda.tiling import Product
from tunebench.devices.tiers import SHARED_BYTES, Target
from tunebench.ir import ops


def hopper(multiprocessors=132):
    return Target(90, 90, multiprocessors, SHARED_BYTES[90])


def persistent(problem, multiprocessors):
    """With few multiprocessors, each block walks over many tiles even of a small product."""
    proposals = conv_persistent.propose(Product(problem, hopper(multiprocessors)))
    return [each.candidate for each in proposals]


def linear_shape(draw):
    op = ops.Linear(8 * draw(1, 70), ("none", "gelu")[draw(0, 1)])
    return product(op, (draw(1, 400), 8 * draw(1, 60)), residual=draw(0, 1))


def conv_shape(draw):
    window, stride = (draw(1, 3), draw(1, 3)), (draw(1, 2), draw(1, 2))
    padding = draw(0, window[0] // 2), draw(0, window[1] // 2)
    op = ops.Conv(8 * draw(1, 40), window, stride, padding, "relu")
    return product(op, (draw(5, 30), draw(5, 30), 8 * draw(1, 20)), residual=draw(0, 1))


def gated_shape(draw):
    op = ops.Linear(8 * draw(1, 50), gated=True, gate=("silu", "gelu_tanh")[draw(0, 1)])
    return projection(op, (draw(1, 400), 8 * draw(1, 40)))
