"""Launches kernels/finish_sums.cu after a library's product in 8 bits."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from tunebench.backends.base import Candidate, Site
from tunebench.backends.cuda.launching import gpu_of, kernel_for
from tunebench.backends.cuda.tiling import Product, Tiling
from tunebench.devices.base import Launch, in_order
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Geometry
from tunebench.devices.tiers import Target
from tunebench.ir.problem import Problem

TILE_M, TILE_N, THREADS = 64, 64, 256


def finishing_kernel(problem: Problem, target: Target) -> Kernel:
    macros = Product(problem, target).epilogue_macros
    return kernel_for("finish_sums", problem, TILE_M=TILE_M, TILE_N=TILE_N, **macros)


def after_sums(
    problem: Problem, target: Target, products: Callable[[Problem], Iterable[Candidate]]
) -> Iterator[Candidate]:
    """`products` write the sums of codes alone, 4 bytes each: int32 for int8, and else float32."""
    bare = replace(problem, inputs=(problem.x,), output=problem.output.of("float32"))
    tiling = Tiling(Product(problem, target), TILE_M, TILE_N, stages=0, slabs=0)
    kernel, geometry = finishing_kernel(problem, target), Geometry((tiling.tiles,), THREADS)

    def bind(product: Candidate, site: Site) -> Launch:
        sums = site.scratch(bare.output.nbytes)
        summing = product.bind(site.part("sums", bare, [site.x], sums))
        finishing = gpu_of(site.device).launcher(kernel, geometry, sums, tiling.epilogue(site))
        return in_order([summing, finishing])

    for each in products(bare):
        yield Candidate(f"{each.name}+finish", partial(bind, each), (kernel,), each.effort)
