"""`tunebench doctor`: what is usable on this machine, and how to mend what is not."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tunebench.backends import backend_class, backends_on
from tunebench.backends.base import Storage
from tunebench.backends.library.cublas import cublas_version
from tunebench.backends.library.cudnn import cudnn_versions
from tunebench.backends.plugins import plugged_backends
from tunebench.config.settings import Budget, Settings
from tunebench.cores import usable_cores
from tunebench.devices import interop
from tunebench.devices.cards import Card, visible_cards
from tunebench.devices.compiler import nvrtc_version
from tunebench.devices.identity import cpu_name
from tunebench.devices.opening import open_device
from tunebench.devices.tiers import missing_math
from tunebench.devices.toolchain import check_toolchain
from tunebench.engines import PEERS, engine_of
from tunebench.engines.base import NotInstalledError
from tunebench.engines.plugins import plugged_peers
from tunebench.errors import ExecutionError, NoUsableGpuError, TunebenchError
from tunebench.frontends.architectures.layers import Layers, relu
from tunebench.frontends.checkpoints.checkpoint import SeededCheckpoint
from tunebench.ir import ops
from tunebench.ir.graph import Graph, Tensor
from tunebench.ir.precision import PRECISIONS
from tunebench.lowering import lower
from tunebench.measure.case import Case
from tunebench.measure.oracle import Oracle
from tunebench.plan.fingerprint import driver_label
from tunebench.plugin_loader import installed_plugins
from tunebench.runtime.program import OpenBackends, ProgramBuilder


class Finding(NamedTuple):
    subject: str
    state: str
    """`ok`; `absent`, where there is just no usable GPU or an optional peer; or `broken`."""
    detail: str


def _examine(subject: str, test: Callable[[], object]) -> Finding:
    try:
        return Finding(subject, "ok", str(test()))
    except NotInstalledError as error:
        return Finding(subject, "absent", f"Optional. {error}")
    except TunebenchError as error:
        state = "absent" if isinstance(error, NoUsableGpuError) else "broken"
        return Finding(subject, state, str(error))


def _small_model() -> Graph:
    layers = Layers(SeededCheckpoint("doctor", {}))
    x = layers.input(Tensor("x", (8, 8, 16)))
    x = layers.conv("conv", ops.Conv(16, (3, 3), padding=(1, 1)), x)
    return lower(layers.finish(layers.linear("linear", 16, relu(x))))


def _try_backend(name: str, card: Card | None) -> str:
    """Run a convolution and a linear, and check the result."""
    versions = backend_class(name).versions()
    graph, device = _small_model(), open_device(card)
    case = Case(Oracle.of_model(graph), device, 1, "fp32", PRECISIONS["fp32"].model_error)
    tools = OpenBackends(device, [name]), Storage(device)
    program = ProgramBuilder(graph, 1, "fp32", *tools, case.inputs, case.output).assemble({})
    if fault := case.fault(case.deviation_of(program.launch)):
        raise ExecutionError(
            f"A test model ran, but {fault}. Unset NVIDIA_TF32_OVERRIDE, or reinstall the "
            "libraries."
        )
    libraries = ", ".join(f"{library} {version}" for library, version in versions.items())
    return f"ran a test model correctly with {libraries}"


def _describe(card: Card) -> str:
    tier = card.target().tier
    lacking = "".join(f"; no {math}" for math in missing_math(card.target()))
    memory = f"{card.memory_bytes / 2**30:.0f} GiB"
    return f"{card.name}, sm{card.capability}, {memory}, tier sm{tier}{lacking}"


def _try_toolchain(card: Card) -> str:
    check_toolchain(card)
    return f"NVRTC {nvrtc_version()} compiles for sm{card.capability}, and the driver runs its code"


def _try_plugin(spec: str) -> str:
    return f"gives {' and '.join([*plugged_backends([spec]), *plugged_peers([spec])])}"


def findings(llama_bench: str | None = None) -> Iterator[Finding]:
    yield Finding("processor", "ok", f"{cpu_name()}, {usable_cores()} cores")
    yield _examine("backend cpu", partial(_try_backend, "cpu", None))
    driver = _examine("driver", lambda: driver_label(visible_cards()[0]))
    yield driver
    cards = visible_cards() if driver.state == "ok" else []
    usable = []
    for card in cards:
        finding = _examine(f"device {card.ordinal}", partial(_describe, card))
        usable += [card] * (finding.state == "ok")
        yield finding

    libraries: dict[str, Callable[[], object]] = {
        "NVRTC": nvrtc_version,
        "cuBLAS": cublas_version,
        "cuDNN": lambda: cudnn_versions()["cudnn"],
        "CuPy": lambda: interop.cupy().__version__,
    }
    for subject, test in libraries.items():
        needless = Finding(subject, "absent", "not needed without a usable GPU")
        yield _examine(subject, test) if usable else needless
    for card in usable:
        yield _examine(f"driver and NVRTC for device {card.ordinal}", partial(_try_toolchain, card))
    for name in backends_on("cuda"):
        for card in usable:
            subject = f"backend {name} on device {card.ordinal}"
            yield _examine(subject, partial(_try_backend, name, card))
        if not usable:
            needs = "needs an NVIDIA driver and a GPU of sm75 or later"
            yield Finding(f"backend {name}", "absent", needs)
    settings = Settings(models=(), threads=1, budget=Budget(), llama_bench=llama_bench)
    for name in PEERS:
        test = partial(engine_of(name).self_test, settings, has_a_gpu=bool(usable))
        yield _examine(f"backend {name}", test)
    for spec in installed_plugins():
        yield _examine(f"plugin {spec}", partial(_try_plugin, spec))
