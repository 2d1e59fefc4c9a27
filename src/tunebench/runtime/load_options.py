"""Turns what a caller of `load` chose, and a plan if there is one, into what is to run."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tunebench.backends import BACKENDS, backend_class, backends_on
from tunebench.devices.cards import Card
from tunebench.devices.opening import open_device
from tunebench.devices.tiers import Target, missing_math
from tunebench.errors import MathUnsupportedError, PlanError, PlanWarning
from tunebench.frontends.network import Network, Workload
from tunebench.ir.graph import Graph
from tunebench.ir.precision import EIGHT_BIT, MATHS, Math, parse_math
from tunebench.names import tokens_in
from tunebench.plan.file import MIXED, Entry, Plan, Recommended, Step
from tunebench.plan.fingerprint import Fingerprint, changes, device_fields, kernel_field
from tunebench.runtime.picks import Tuned
from tunebench.runtime.plugged import admit_plugins
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan


@dataclass(frozen=True)
class LoadOptions:
    math: str | None
    """A precision, or `mixed`."""
    driver_only: bool
    strict: bool
    plugins: tuple[str, ...]
    workload: Workload

    def _backends(
        self, card: Card | None, tier: str, math: Math, driver_only: bool
    ) -> OpenBackends:
        if reason := missing_math(card.target(tier) if card else None).get(math):
            raise MathUnsupportedError(f"There is no {math} here: {reason}. Choose another math.")
        return self.open_backends(card, tier, backends_on("cuda" if card else "cpu", driver_only))

    def open_backends(self, card: Card | None, tier: str, allowed: list[str]) -> OpenBackends:
        return OpenBackends(open_device(card, tier, guest=True), allowed)

    def machine_fields(self, card: Card | None, tier: str, used: Collection[str]) -> Fingerprint:
        """Only of the `used` backends, so a driver-only plan never asks after the libraries."""
        fields = device_fields(card, tier)
        for backend in used:
            fields |= backend_class(backend).versions()
        return fields

    def untuned(self, network: Network, card: Card | None, library_first: bool) -> LoadedPlan:
        if self.math == MIXED:
            raise PlanError("math='mixed' needs a plan that was tuned with a budget. Pass one.")
        math = parse_math(self.math or "fp32")
        if math in EIGHT_BIT:
            raise PlanError(
                f"math='{math}' needs the scales of a plan. Tune with --math {math} and --samples, "
                "and pass that plan."
            )
        backends = self._backends(card, "auto", math, self.driver_only)
        backends.library_first = library_first
        for name in backends.allowed:  # A broken installation shows now, not at the first call.
            backend_class(name).versions()
        return LoadedPlan(network, backends, math, self.workload)

    def _entries(self, plan: Plan, most_precise: Math) -> tuple[Math, list[Entry]]:
        """The math of default steps, and the entries to run."""
        stored = {(entry.batch, entry.math): entry for entry in plan.entries}
        mixed = {entry.batch: entry for entry in plan.mixed}
        if advice := None if self.math else plan.recommended:
            sizes = advice.sizes.items()
            entries = [mixed.get(n) if p == MIXED else stored.get((n, p)) for n, p in sizes]
            return _default_math(advice), list(filter(None, entries))
        if self.math != MIXED:
            math = parse_math(self.math or most_precise)
            return math, [entry for entry in plan.entries if entry.math == math]
        if not mixed:
            raise PlanError(
                f"The plan for {plan.model.id} has no mixed steps. Tune several maths with a "
                "max_error, min_agreement or min_cosine that the fastest alone does not meet."
            )
        precise = {entry.batch: entry for entry in plan.entries if entry.math == most_precise}
        return "fp32", list((precise | mixed).values())

    def _precedence(self, plan: Plan) -> tuple[bool, int, int]:
        """The size that sets the precision comes first: the most precise, and then the largest."""
        maths = {entry.math for entry in plan.entries}
        if self.math:
            lacks, rank = not (plan.mixed if self.math == MIXED else self.math in maths), 0
        elif advice := plan.recommended:
            lacks, rank = False, MATHS.index(_default_math(advice))
        else:
            lacks, rank = True, min(map(MATHS.index, maths))
        return lacks, rank, -Workload.from_label(plan.model.workload).extent

    def entries_by_size(self, plan: Plan) -> list[tuple[Plan, list[Entry]]]:
        """What each workload has in the chosen math. The leading one comes first."""
        return [
            (each, self._entries(each, min((x.math for x in each.entries), key=MATHS.index))[1])
            for each in sorted(plan.workloads, key=self._precedence)
        ]

    def tuned(self, network: Network, plan: Plan, card: Card | None) -> list[LoadedPlan]:
        """One for each workload. They share their weights, so all take the first's math."""
        generates = any(tokens_in(each.model.workload) for each in plan.workloads)
        lead, *others = (
            plan.workloads if generates else sorted(plan.workloads, key=self._precedence)
        )
        self._check_eight_bits(plan, lead)
        first = self._loaded(network, lead, card)
        loaded_plans, driver_only = [first], "library" not in first.backends.allowed
        for other in others:
            if generates and not any(entry.math == first.math for entry in other.entries):
                continue
            math: str | None = MIXED if self.math == MIXED and other.mixed else first.math
            entries = other.entries
            if advice := None if self.math or generates else other.recommended:
                math = None if _default_math(advice) == first.math else math
                entries = tuple(entry for entry in entries if entry.batch <= advice.batch)
            alike = replace(self, math=math, driver_only=driver_only)
            within_budget = replace(other, entries=entries)
            loaded_plans.append(alike._loaded(network, within_budget, card, first.backends))
        self._report_unmet_budgets(plan, first.math)
        return loaded_plans

    def _check_eight_bits(self, plan: Plan, lead: Plan) -> None:
        """They never run unasked, and never without their scales."""
        if self.math in EIGHT_BIT and self.math not in plan.maths:
            raise PlanError(
                f"The plan for {plan.model.id} has no scales for {self.math}. Tune with --math "
                f"{self.math} and --samples, or choose from {', '.join(plan.maths)}."
            )
        if not (self.math or lead.recommended) and {*plan.maths} <= {*EIGHT_BIT}:
            raise PlanError(
                f"The plan for {plan.model.id} has only {' and '.join(plan.maths)}, and 8 bits run "
                "only when asked for, or within a limit on accuracy that they meet. Pass "
                f"math='{plan.maths[0]}' (--math), or tune another math too."
            )

    def _report_unmet_budgets(self, plan: Plan, math: Math) -> None:
        """Even the most precise math that was tuned may be under the user's floor.

        And 8 bits that meet the budget of one size run at the others too.
        """
        unproven = [x for x in plan.workloads if not (self.math or x.recommended)]
        limited = (x for x in unproven if math in EIGHT_BIT or (x.budget and x.budget.has_floor))
        if unmet := ", ".join(x.model.full_name for x in limited):
            problem = (
                f"No plan for {unmet} is known to meet its budget, so it would run in {math} "
                "without that proof. `tunebench recommend` says why; to run it as it is, pass math."
            )
            if self.strict:
                raise PlanError(problem)
            warnings.warn(problem, PlanWarning, stacklevel=4)

    def _loaded(
        self, network: Network, plan: Plan, card: Card | None, backends: OpenBackends | None = None
    ) -> LoadedPlan:
        maths = sorted({entry.math for entry in plan.entries}, key=MATHS.index)
        math, entries = self._entries(plan, maths[0])
        basis = (entries or plan.entries)[0].fingerprint
        driver_only = self.driver_only or basis.get("policy") == "driver-only"
        backends = backends or self._backends(card, basis.get("tier") or "auto", math, driver_only)
        workload = Workload.from_label(plan.model.workload)

        tuned = {}
        doubts = []
        if not (entries or math in EIGHT_BIT):  # Those are tuned at one size, and borrowed.
            doubts.append(f"it has no steps for {math}, only for {', '.join(maths)}")
        for entry in entries:
            steps, median_ms = entry.steps, entry.median_ms
            if driver_only and any(step.backend == "library" for step in steps):
                steps, median_ms = entry.driver_only_steps or (), entry.driver_only_ms or median_ms
                doubts += [f"it has no driver-only steps for batch {entry.batch}"] * (not steps)
            tuned[entry.batch] = Tuned(steps, median_ms)
            plugged = admit_plugins(backends, entry, steps, self.plugins)
            doubts += changes(entry.fingerprint, plugged, plugged)
            doubts += self._changes_since(entry, steps, network, network.graph(workload), card)
        self.report(plan, doubts)
        return LoadedPlan(network, backends, math, workload, tuned, self.strict)

    def model_fields(
        self,
        network: Network,
        graph: Graph,
        entry: Entry,
        used: Collection[str],
        target: Target | None,
    ) -> Fingerprint:
        """The model, its weights, and the code of the `used` backends' kernels."""
        fields: Fingerprint = {"model": graph.structure, "weights": network.checkpoint.identity}
        for backend in used:
            fields |= kernel_field(backend, graph, entry.batch, entry.math, target)
        return fields

    def _changes_since(
        self, entry: Entry, steps: Sequence[Step], network: Network, graph: Graph, card: Card | None
    ) -> list[str]:
        tier = entry.fingerprint.get("tier") or "auto"
        used = BACKENDS.keys() & {step.backend for step in steps}
        now = self.machine_fields(card, tier, used)
        now |= self.model_fields(network, graph, entry, used, card.target(tier) if card else None)
        if changes(entry.fingerprint, now, now.keys() & {"weights"}) and any(
            x.scale for x in steps
        ):
            raise PlanError(
                f"The scales of this plan were calibrated for other weights than those of "
                f"{network.checkpoint.origin}. Tune again, or pass a math of 16 bits or more."
            )
        return changes(entry.fingerprint, now, sorted(now.keys() & entry.fingerprint.keys()))

    def report(self, plan: Plan, doubts: Sequence[str], depth: int = 5) -> None:
        """Warns that a plan is out of date, or under `strict` refuses it."""
        if doubts:
            name = plan.model.full_name if plan.model.named_by_size else plan.model.id
            problem = f"The plan for {name} is out of date: {'; '.join(dict.fromkeys(doubts))}."
            if self.strict:
                raise PlanError(f"{problem} Tune again, or drop strict=True (--strict).")
            warnings.warn(
                f"{problem} It still runs; tune again to confirm it.", PlanWarning, stacklevel=depth
            )


def _default_math(advice: Recommended) -> Math:
    return "fp32" if advice.math == MIXED else advice.math
