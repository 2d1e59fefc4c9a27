"""Adds warp_linear.cu to the candidates of every linear boundary."""

from tunebench.plugins import Geometry, KernelPlugin, ceil_div, ops


class WarpLinear(KernelPlugin):
    name = "warp_linear"
    source = "warp_linear.cu"
    op = ops.Linear
    space = {"WARPS": (2, 8), "VECTOR": (1, 4)}

    def takes(self, problem, point):
        depth = problem.x.shape[-1]
        return problem.op.activation in ("none", "relu") and depth % point["VECTOR"] == 0

    def geometry(self, problem, point):
        blocks = ceil_div(problem.output.size, point["WARPS"])
        return Geometry(grid=(blocks,), threads=32 * point["WARPS"])

    def arguments(self, site, point):
        x, op = site.problem.x, site.problem.op
        tensors = site.x, site.second_input, site.weight("weight"), site.weight("bias"), site.output
        return *tensors, x.size // x.shape[-1], x.shape[-1], op.channels, op.activation == "relu"
