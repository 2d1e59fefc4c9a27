"""`tunebench.load`."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from math import inf
from numbers import Real
from pathlib import Path

from tunebench.backends import BACKENDS, backend_class, backends_on
from tunebench.devices.cards import Card, open_context, usable_cards
from tunebench.devices.opening import open_device
from tunebench.devices.tiers import missing_math
from tunebench.errors import (
    ConfigError,
    LibraryForbiddenError,
    MathUnsupportedError,
    NoUsableGpuError,
    PlanError,
    PlanWarning,
)
from tunebench.graph.precision import MATHS, Math, parse_math
from tunebench.host.fingerprint import changes, device_fields, kernel_field
from tunebench.ledger.rows import MIXED_BACKEND
from tunebench.models import open_network
from tunebench.models.network import Network, Workload, dimensions_from
from tunebench.models.sources import public_name
from tunebench.runtime.finding import Seeker
from tunebench.runtime.language import LanguageModel
from tunebench.runtime.model import Model, Recipe, Serving, Tuned
from tunebench.runtime.plugged import Spec, admit_plugins, plugin_specs
from tunebench.runtime.program import Toolbox
from tunebench.runtime.telemetry import Sink, listener_for
from tunebench.tuning.plan import Entry, Plan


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
) -> Model:
    """Open a model and bind it to this machine, under a tuned plan where there is one.

    `plan` is a plan file or a results folder. Without it or a `backend`, the plan is sought at
    $TUNEBENCH_PLAN and then in the user's config folder; with none, default steps run.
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
    name = public_name(os.fspath(source))
    listener = None if telemetry is None else listener_for(telemetry)
    serving = Serving(
        label or name, batch_bytes and int(batch_bytes), fill_ratio, bool(cpu_fallback), listener
    )
    request = _Request(
        backend,
        math if math in (None, MIXED_BACKEND) else parse_math(math or ""),
        driver_only or backend == "cuda",
        strict,
        plugin_specs(plugins),
        Workload(dimensions=dimensions_from(dimensions)),
    )
    if backend not in (None, "auto", *BACKENDS):
        raise ConfigError(f"Unknown backend {backend!r}. Choose from auto, {', '.join(BACKENDS)}.")
    if driver_only and backend == "library":
        raise LibraryForbiddenError(
            "backend='library' needs cuDNN and cuBLAS, which driver_only=True forbids. Drop one."
        )
    chosen = backend in BACKENDS
    cpu_allowed = backend == "cpu" or (not chosen and device is None)
    # The driver takes as long to start as the weights take to read, so the two run side by side.
    with ExitStack() as opened, ThreadPoolExecutor(3) as pool:
        cards = pool.submit(lambda: [] if backend == "cpu" else _cards(device, required=chosen))
        pool.submit(lambda: [opened.callback(open_context(card)) for card in _sole(cards.result())])
        network = open_network(os.fspath(source))
        if plan is not None:
            pool.submit(lambda: network.checkpoint.identity)
        with suppress(*[ConfigError] * (not dimensions)):  # A plan may know the open sizes.
            network.graph(request.workload).require_own(name)

        seeker = Seeker(network, name, id, cards.result(), cpu_allowed, request.workload.dimensions)
        if plan is not None:
            found: Plan | None = seeker.choose(Path(plan).expanduser())
        else:
            found = None if chosen else seeker.discover()
        if found:
            card = seeker.card_for(found)
            recipes = [request.tuned(network, found, card)]
            for other in found.other_workloads:
                if alike := request.in_math_of(recipes[0], other):
                    recipes.append(alike.tuned(network, other, card, recipes[0].toolbox))
        else:
            recipes = [request.untuned(network, next(iter(cards.result()), None))]
        if network.complete(recipes[0].workload).tokens:
            return LanguageModel(recipes, serving)
        return Model(recipes[0], serving)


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


@dataclass(frozen=True)
class _Request:
    backend: str | None
    math: str | None
    """A math mode, or `mixed`."""
    driver_only: bool
    strict: bool
    plugins: tuple[str, ...]
    workload: Workload

    def _toolbox(self, card: Card | None, tier: str, math: Math, driver_only: bool) -> Toolbox:
        if reason := missing_math(card.target(tier).tier if card else None).get(math):
            raise MathUnsupportedError(f"There is no {math} here: {reason}. Choose another math.")
        device = open_device(card, tier, guest=True)
        return Toolbox(device, backends_on(device.kind, driver_only))

    def untuned(self, network: Network, card: Card | None) -> Recipe:
        if self.math == MIXED_BACKEND:
            raise PlanError("math='mixed' needs a plan that was tuned with max_error. Pass one.")
        math = parse_math(self.math or "fp32")
        toolbox = self._toolbox(card, "auto", math, self.driver_only)
        for name in toolbox.allowed:
            backend_class(
                name
            ).versions()  # A broken installation shows now, not at the first call.
        return Recipe(network, toolbox, math, self.workload)

    def _entries(self, plan: Plan, most_precise: Math) -> tuple[Math, list[Entry]]:
        """The math of default steps, and the entries to run."""
        stored = {(entry.batch, entry.math): entry for entry in plan.entries}
        mixed = {entry.batch: entry for entry in plan.mixed}
        if advice := None if self.math else plan.recommended:
            sizes = advice.sizes.items()
            entries = [mixed.get(n) if p == "mixed" else stored.get((n, p)) for n, p in sizes]
            return "fp32" if advice.math == "mixed" else advice.math, list(filter(None, entries))
        if self.math != MIXED_BACKEND:
            math = parse_math(self.math or most_precise)
            return math, [entry for entry in plan.entries if entry.math == math]
        if not mixed:
            raise PlanError(
                f"The plan for {plan.model.id} has no mixed steps. Tune fp32 and tf32 with a "
                "max_error that tf32 alone does not meet."
            )
        precise = {entry.batch: entry for entry in plan.entries if entry.math == "fp32"}
        return "fp32", list((precise | mixed).values())

    def in_math_of(self, first: Recipe, plan: Plan) -> "_Request | None":
        """A decoder's workloads share their caches, so all run in one math, or not at all."""
        math = MIXED_BACKEND if self.math == MIXED_BACKEND and plan.mixed else first.math
        alike = replace(self, math=math, driver_only="library" not in first.toolbox.allowed)
        return alike if any(entry.math == first.math for entry in plan.entries) else None

    def tuned(
        self, network: Network, plan: Plan, card: Card | None, toolbox: Toolbox | None = None
    ) -> Recipe:
        maths = sorted({entry.math for entry in plan.entries}, key=MATHS.index)
        math, entries = self._entries(plan, maths[0])
        basis = (entries or plan.entries)[0].fingerprint
        driver_only, tier = (
            self.driver_only or basis.get("policy") == "driver-only",
            basis.get("tier") or "auto",
        )
        toolbox = toolbox or self._toolbox(card, tier, math, driver_only)

        tuned, doubts = (
            {},
            [] if entries else [f"it has no steps for {math}, only for {', '.join(maths)}"],
        )
        for entry in entries:
            steps, median_ms = entry.steps, entry.median_ms
            if driver_only and any(step.backend == "library" for step in steps):
                steps, median_ms = entry.driver_only_steps or (), entry.driver_only_ms or median_ms
                doubts += [f"it has no driver-only steps for batch {entry.batch}"] * (not steps)
            tuned[entry.batch] = Tuned(steps, median_ms)
            plugged = admit_plugins(toolbox, entry, steps, self.plugins)
            doubts += changes(entry.fingerprint, plugged, plugged)
            doubts += _changes_since(entry, [step.backend for step in steps], network, plan, card)
        if doubts:
            problem = (
                f"The plan for {plan.model.id} is out of date: {'; '.join(dict.fromkeys(doubts))}."
            )
            if self.strict:
                raise PlanError(f"{problem} Tune again, or drop strict=True.")
            warnings.warn(
                f"{problem} It still runs; tune again to confirm it.", PlanWarning, stacklevel=3
            )
        return Recipe(
            network, toolbox, math, Workload.from_label(plan.model.workload), tuned, self.strict
        )


def _changes_since(
    entry: Entry, backends: Sequence[str], network: Network, plan: Plan, card: Card | None
) -> list[str]:
    """Only what the steps depend on, so a driver-only plan never asks after the libraries."""
    tier, graph = (
        entry.fingerprint.get("tier") or "auto",
        network.graph(Workload.from_label(plan.model.workload)),
    )
    now = device_fields(card, tier) | {"weights": network.checkpoint.identity}
    for backend in BACKENDS.keys() & backends:
        now |= backend_class(backend).versions()
        now |= kernel_field(
            backend, graph, entry.batch, entry.math, card.target(tier) if card else None
        )
    return changes(entry.fingerprint, now, sorted(now.keys() & entry.fingerprint.keys()))
