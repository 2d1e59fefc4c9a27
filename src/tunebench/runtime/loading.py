"""`tunebench.load`."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from math import inf
from numbers import Integral, Real
from typing import TYPE_CHECKING, cast

from tunebench.backends import BACKENDS
from tunebench.devices.cards import Card, open_context, usable_cards
from tunebench.errors import (
    ConfigError,
    LibraryForbiddenError,
    LimitError,
    NoUsableGpuError,
    SourceError,
)
from tunebench.files import expand_user
from tunebench.frontends import fetch, open_network
from tunebench.frontends.network import Task, Workload, dimensions_from
from tunebench.frontends.sources import short_name
from tunebench.ir.precision import parse_math
from tunebench.names import id_from
from tunebench.packs import is_pack
from tunebench.packs.network import PackNetwork
from tunebench.plan.file import MIXED, Plan
from tunebench.runtime.finding import PlanFinder
from tunebench.runtime.language import LanguageModel
from tunebench.runtime.load_options import LoadOptions
from tunebench.runtime.model import CallOptions, Model
from tunebench.runtime.ort import ONNX_RUNTIME
from tunebench.runtime.pack_options import PackOptions, refuse_others, with_other_sizes
from tunebench.runtime.plugged import Spec, plugin_specs
from tunebench.runtime.sizes import LoadedPlan
from tunebench.runtime.telemetry import Sink, listener_for

if TYPE_CHECKING:
    from tunebench.frontends.onnx import OnnxNetwork


def load(
    source: str | os.PathLike[str],
    plan: str | os.PathLike[str] | None = None,
    *,
    backend: str | None = None,
    math: str | None = None,
    id: str | None = None,
    driver_only: bool = False,
    strict: bool = False,
    device: int | None = None,
    batch_bytes: int | None = None,
    fill_ratio: float = 0.5,
    cpu_fallback: bool = False,
    telemetry: "Sink | None" = None,
    label: str | None = None,
    plugins: Spec | Iterable[Spec] = (),
    dimensions: Mapping[str, int] | None = None,
    task: Task = "auto",
    architecture: str | None = None,
) -> Model:
    """Open a model and bind it to this machine, under a tuned plan where there is one.

    `source` may be a file that `tunebench pack` wrote, which holds its own plans. Otherwise
    `plan` is a plan file or a results folder. Without it or a `backend`, the plan is sought at
    $TUNEBENCH_PLAN and then in the user's config folder; with none, default steps run.
    `task` is `auto` for what the checkpoint's config names, with its head, `features` for the last
    hidden state, or `embedding` for a sentence-transformers folder's vector. `architecture` says
    what a checkpoint with no config is, such as `resnet50`.

    An ONNX file runs on ONNX Runtime where the plan says so, where nothing else can run it, or with
    `backend="onnxruntime"`.

    `math` defaults to the plan's recommendation where the config set a budget, and else to the most
    precise one that was tuned. `id` chooses among several plans.
    `driver_only` keeps cuDNN and cuBLAS out of the process. `strict` refuses a plan that was tuned
    with another driver, libraries, kernels or weights, where otherwise it warns. `dimensions` sizes
    an ONNX model's dynamic dimensions, and chooses among plans that were tuned at several sizes.
    `plugins` are the files or modules of the kernel plugins that a plan picked, unless installed.

    A batch takes at most `batch_bytes`, or else `fill_ratio` of the memory that is free now. With
    `cpu_fallback`, one that fails on the GPU runs on the CPU. Each call's record goes under `label`
    to `telemetry`, which is a logger, a queue or a callable.
    """
    if not (isinstance(fill_ratio, Real) and 0 < fill_ratio <= 1):
        raise ConfigError(f"fill_ratio is over 0 and at most 1, not {fill_ratio!r}.")
    if batch_bytes is not None and not (isinstance(batch_bytes, Real) and 1 <= batch_bytes < inf):
        raise ConfigError(f"batch_bytes is a number, at least 1, not {batch_bytes!r}.")
    if not (device is None or isinstance(device, Integral)):
        raise ConfigError(
            f"device is a GPU's number, not {device!r}. For the CPU, pass backend='cpu'."
        )
    if plan == "":
        raise ConfigError("plan is empty. Name a plan file or a results folder, or leave it out.")
    listener = None if telemetry is None else listener_for(telemetry)
    choices = LoadOptions(
        math if math in (None, MIXED) else parse_math(math or ""),
        driver_only or backend == "cuda",
        strict,
        plugin_specs(plugins),
        Workload(dimensions=dimensions_from(dimensions)),
    )
    if backend not in (None, *(known := ("auto", *BACKENDS, ONNX_RUNTIME))):
        raise ConfigError(f"Unknown backend {backend!r}. Choose from {', '.join(known)}.")
    if driver_only and backend == "library":
        raise LibraryForbiddenError(
            "backend='library' needs cuDNN and cuBLAS, which driver_only=True forbids. Drop one."
        )

    def call_options(name: str) -> CallOptions:
        budget = batch_bytes and int(batch_bytes)
        return CallOptions(label or name, budget, fill_ratio, bool(cpu_fallback), listener)

    chosen = backend in BACKENDS
    cpu_allowed = backend == "cpu" or (not chosen and device is None)
    # The driver takes as long to start as the weights take to read, so the two run side by side.
    with ExitStack() as opened, ThreadPoolExecutor(3) as pool:
        cards = pool.submit(lambda: [] if backend == "cpu" else _cards(device, required=chosen))
        pool.submit(lambda: [opened.callback(open_context(card)) for card in _sole(cards.result())])
        if is_pack(os.fspath(source)):
            pack = PackNetwork(path := expand_user(source))
            refuse_others(pack, plan, task, architecture, backend)
            choices, name = PackOptions.of(pack, choices), pack.index.source
            sizes = choices.workload.dimensions
            finder = PlanFinder(pack, name, "", id, cards.result(), cpu_allowed, sizes)
            held = finder.choose(path, pack.plans)
            choices.require_math(held)
            tuned = choices.tuned(pack, held, finder.card_for(held))
            return _model(with_other_sizes(tuned, pack), call_options(name))
        resolved = fetch(os.fspath(source))
        network = open_network(resolved, task=task, architecture=architecture)
        name = resolved.public_name
        if plan is not None:
            pool.submit(lambda: network.checkpoint.identity)
        graph = None
        try:
            # ONNX Runtime is also the way round a file that the importer takes for faulty.
            with suppress(*[SourceError, LimitError] * (backend == ONNX_RUNTIME)):
                graph = network.graph(choices.workload)
                graph.check_weights(maths=())
        except ConfigError:
            if dimensions:  # Without them, a plan may yet know the open sizes.
                raise

        names = name, id_from(short_name(resolved.name)), id
        finder = PlanFinder(
            network, *names, cards.result(), cpu_allowed, choices.workload.dimensions
        )
        if plan is not None:
            found: Plan | None = finder.choose(expand_user(plan))
        else:
            found = finder.discover() if backend in (None, "auto") else None
        network = finder.network_for(found) if found else network
        card = finder.card_for(found) if found else next(iter(cards.result()), None)
        options = call_options(name)
        if resolved.format == "onnx" or network.export:
            from tunebench.runtime.ort.choice import OrtChoice  # It imports ONNX, which is slow.

            choice = OrtChoice(cast("OnnxNetwork", network), choices, backend, options)
            model = choice.tuned(found, card) if found else choice.untuned(graph, card, cpu_allowed)
            if model:
                return model
        elif backend == ONNX_RUNTIME:
            raise ConfigError(f"ONNX Runtime runs only ONNX files, not {name}. Drop that backend.")
        if found:
            return _model(choices.tuned(network, found, card), options)
        return _model([choices.untuned(network, card, backend == "library")], options)


def _model(plans: list[LoadedPlan], options: CallOptions) -> Model:
    is_decoder = plans[0].network.graph(plans[0].workload).state
    return (LanguageModel if is_decoder else Model)(plans, options)


def _sole(cards: list[Card]) -> list[Card]:
    """Of several cards, it is the plan that says which to open."""
    return cards if len(cards) == 1 else []


def _cards(device: int | None, required: bool) -> list[Card]:
    try:
        return usable_cards(device)
    except NoUsableGpuError:
        if required or device is not None:
            raise
        return []
