"""NumPy on BLAS, in fp32, or as a GPU would run a plan in 8 bits."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from tunebench.backends.base import Backend, Candidate, Site
from tunebench.backends.cpu import simulation, techniques
from tunebench.code_hash import files_behind
from tunebench.devices.base import Launch
from tunebench.devices.cpu import view
from tunebench.devices.tiers import Target
from tunebench.ir import ops
from tunebench.ir.precision import Array
from tunebench.ir.problem import Problem


def _bind(compute: Callable[..., Array], site: Site) -> Launch:
    problem = site.problem
    inputs = [view(*pair) for pair in zip(site.inputs, problem.inputs, strict=True)]
    output = view(site.output, problem.output)
    kept = {} if site.variants else site.storage.arrays
    weights = kept[site.name] = kept.get(site.name) or dict(site.weights)
    return lambda: np.copyto(output, compute(problem.op, weights, *inputs))


class CpuBackend(Backend):
    name = "cpu"

    def candidates(self, problem: Problem) -> Iterator[Candidate]:
        simulates = problem.precision.activations == "float16"
        if simulates or not problem.precision.tensor_cores:
            bind = simulation.bind_simulated if simulates else _bind
            for name, compute in techniques.for_op(problem.op).items():
                yield Candidate(name, partial(bind, compute))

    @classmethod
    def versions(cls) -> dict[str, str]:
        blas = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        blas.sort(key=lambda pool: "numpy" not in pool["filepath"])  # SciPy brings another.
        found = {"blas": f"{blas[0]['internal_api']} {blas[0]['version']}"} if blas else {}
        return {"numpy": np.__version__, **found}

    @classmethod
    def sources(cls, problem: Problem, target: Target | None) -> Iterable[Path]:
        formulas = files_behind(sys.modules[type(problem.op).__module__], ops.__name__)
        return Path(__file__), Path(techniques.__file__), Path(simulation.__file__), *formulas
