"""Slips misbehaving candidates into the middle of a real backend's list."""

import os
import signal
import time
import traceback
from functools import partial
from pathlib import Path

from tunebench.backends.base import Candidate
from tunebench.devices.compiler import Kernel
from tunebench.devices.launches import Geometry
from tunebench.errors import InvalidGeometryError, UnimplementedError
from tunebench.pipeline.steps.measure import measure_kernels

FAULTS = Kernel.of(Path(__file__).with_name("faults.cu"))
VICTIM = "fc"


def _on_gpu(site, entry, *arguments):
    return site.device.launcher(FAULTS, Geometry((1,), 32, overlap=False), *arguments, entry=entry)


def _copy(site, target, source):
    if site.device.kind == "cuda":
        return _on_gpu(site, "copy", target, source, source.nbytes)
    return partial(site.device.copy, target, source)


def _clear(site, buffer):
    if site.device.kind == "cuda":
        return _on_gpu(site, "clear", buffer, buffer.nbytes)
    return partial(site.device.fill, buffer, 0)


def _after(honest, harm):
    return lambda: (honest(), harm())


def illegal_access(site, honest):
    if site.device.kind == "cuda":
        return _on_gpu(site, "illegal_access", None)
    return partial(os.kill, os.getpid(), signal.SIGSEGV)


def kills_its_process(site, honest):
    return partial(os._exit, 3)


def never_returns(site, honest):
    return (
        _on_gpu(site, "spin", 20_000_000)
        if site.device.kind == "cuda"
        else partial(time.sleep, 600)
    )


def fails_only_while_timed(site, honest):
    def die_in_a_draw():
        if any(frame.name == "draw" for frame in traceback.extract_stack()):
            os._exit(4)

    return _after(honest, die_in_a_draw)


def writes_half(site, honest):
    """It copies in the first half of the right answer, and so relies on what ran before it."""
    half, saved = site.output.nbytes // 2, site.device.allocate(site.output.nbytes)
    honest()
    site.device.copy(saved, site.output)
    return _copy(site, site.output.part(0, half), saved.part(0, half))


def one_wrong_element(site, honest):
    return _after(honest, _clear(site, site.output.part(site.output.nbytes - 4, 4)))


def alters_its_input(site, honest):
    saved, x = site.device.allocate(site.output.nbytes), site.x.part(0, 4)
    honest()
    site.device.copy(saved, site.output)
    return _after(_copy(site, site.output, saved), _clear(site, x))


def writes_past_its_output(site, honest):
    beyond = type(site.output)(site.output.address + site.output.nbytes + 64, 4, None)
    return _after(honest, _clear(site, beyond))


def raises(site, honest):
    raise ValueError("no such thing")


def declines(site, honest):
    raise UnimplementedError("it does not do this shape")


def has_invalid_geometry(site, honest):
    raise InvalidGeometryError("A grid of no blocks.")


def synchronises(site, honest):
    return _after(honest, site.device.synchronize)


def has_a_slow_launcher(site, honest):
    return _after(honest, partial(time.sleep, 0.002))


def launches_thousands(site, honest):
    return lambda: [honest() for _ in range(3000)]


class Saboteur:
    def __init__(self, backend, problem, tricks):
        self.backend, self.problem, self.tricks = backend, problem, tricks

    def candidates(self, problem):
        first, *others = self.backend.candidates(problem)
        if problem != self.problem:
            return [first]
        bad = [
            Candidate(t.__name__, lambda site, t=t: t(site, first.bind(site))) for t in self.tricks
        ]
        return [first, *bad, others[0]]


def measure_with(tricks, context):
    job = context.spec.job
    (victim,) = (each for each in context.graph.boundaries if each.name == VICTIM)
    real = context.backends.backend(job.backend)
    context.backends.opened[job.backend] = Saboteur(
        real, victim.problem(job.batch, job.math), tricks
    )
    measure_kernels(context)
