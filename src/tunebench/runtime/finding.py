"""Finds the plan for a model and this machine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tunebench.devices.cards import Card
from tunebench.errors import ConfigError, InvalidGeometryError, PlanError
from tunebench.files import expand_user, user_plan_folder
from tunebench.host.identity import GpuInfo, cpu_name
from tunebench.models.network import Dimensions, Network, Workload
from tunebench.tuning.plan import Plan

PLAN_VARIABLE = "TUNEBENCH_PLAN"


def _plans_in(place: Path) -> list[Plan]:
    """From a file, a results folder, one host's folder, or a folder that `--output` filled."""
    if not place.is_dir():
        return [Plan.read(place)]
    tuned = [*place.glob("tuned/*.json"), *place.glob("*/tuned/*.json")]
    loose = {*place.glob("*.json"), *place.glob("*/*.json")} - set(tuned)
    return [Plan.read(path) for path in sorted([*tuned, *filter(_resembles_a_plan, loose)])]


def _resembles_a_plan(path: Path) -> bool:
    """Other JSON files may lie beside exported plans."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return all(key in content for key in (b'"format_version"', b'"model"', b'"host"'))


@dataclass(frozen=True)
class Seeker:
    network: Network
    source: str
    """As plans name it."""
    model_id: str | None
    cards: Sequence[Card]
    """The GPUs that may be used."""
    cpu_allowed: bool
    dimensions: Dimensions = ()

    def card_for(self, plan: Plan) -> Card | None:
        return next((card for card in self.cards if GpuInfo.of(card) == plan.host.gpu), None)

    def _same_model(self, plan: Plan) -> bool:
        if plan.model.architecture != self.network.architecture.name:
            return False
        workload = Workload.from_label(plan.model.workload)
        if not set(self.dimensions) <= set(workload.dimensions):
            return False
        try:
            return self.network.graph(workload).structure == plan.model.structure
        except (ConfigError, InvalidGeometryError):
            return False

    def _of_this_model(self, plans: Sequence[Plan]) -> list[Plan]:
        """Each with the workloads that fit. The others date from when its id was another model."""
        named = (plan for plan in plans if self.model_id in (None, plan.model.id))
        fitting = (tuple(filter(self._same_model, plan.workloads)) for plan in named)
        return [replace(each[0], other_workloads=each[1:]) for each in fitting if each]

    def _affinity(self, plan: Plan) -> tuple[bool, ...]:
        weights = plan.entries[0].fingerprint.get("weights")
        return (
            plan.host.gpu is not None,
            weights == self.network.checkpoint.identity,
            plan.model.source == self.source,
            plan.host.cpu == cpu_name(),
            plan.host.label is None,
        )

    def _none_fits(self, place: Path, plans: Sequence[Plan]) -> PlanError:
        if ids := {plan.model.id for plan in plans if any(map(self._same_model, plan.workloads))}:
            return PlanError(
                f"{place} has no plan for {self.source} with id {self.model_id!r}. Choose from "
                f"{', '.join(sorted(ids))}."
            )
        wanted = self.source + (f" with id {self.model_id!r}" if self.model_id else "")
        wanted += f" at {Workload(dimensions=self.dimensions).label}" * bool(self.dimensions)
        namesakes = [
            plan.model
            for plan in plans
            if plan.model.source == self.source and self.model_id in (None, plan.model.id)
        ]
        if namesakes:
            sizes = ", ".join(dict.fromkeys(filter(None, (each.workload for each in namesakes))))
            theirs = "one of that name with other layers or shapes" + f" ({sizes})" * bool(sizes)
        else:
            others = dict.fromkeys(f"{plan.model.id} ({plan.model.source})" for plan in plans)
            theirs = f"another model: {', '.join(others)}"
        return PlanError(
            f"{place} has no plan for the model {wanted}, only for {theirs}. Tune this one."
        )

    def choose(self, place: Path) -> Plan:
        plans = _plans_in(place)
        if not plans:
            raise PlanError(f"{place} holds no plan. Run `tunebench tune` first.")
        matching = self._of_this_model(plans)
        if not matching:
            raise self._none_fits(place, plans)
        # Plans for other GPUs must not let a GPU host slip silently onto the CPU.
        use_cpu = self.cpu_allowed and not (self.cards and any(plan.host.gpu for plan in matching))
        runnable = [
            plan for plan in matching if (self.card_for(plan) if plan.host.gpu else use_cpu)
        ]
        if not runnable:
            theirs = ", ".join(
                dict.fromkeys(p.host.gpu.name if p.host.gpu else "the CPU" for p in matching)
            )
            ours = ", ".join(dict.fromkeys(card.name for card in self.cards)) or "the CPU"
            raise PlanError(
                f"{place} has plans for {self.source} on another device ({theirs}), and this is "
                f"{ours}. Tune it here."
            )
        best = max(map(self._affinity, runnable))
        closest = [plan for plan in runnable if self._affinity(plan) == best]
        if len(ids := sorted({plan.model.id for plan in closest})) > 1:
            raise PlanError(
                f"{place} has several plans for {self.source}. Pass id= as one of {', '.join(ids)}."
            )
        return max(closest, key=lambda plan: plan.last_run)

    def discover(self) -> Plan | None:
        """A plan that the environment names must fit. The user's folder may hold none that does."""
        if named := os.environ.get(PLAN_VARIABLE):
            return self.choose(expand_user(named))
        folder = user_plan_folder()
        stored = _plans_in(folder) if folder.exists() else []
        usable = any(
            self.card_for(plan) if plan.host.gpu else self.cpu_allowed and not self.cards
            for plan in self._of_this_model(stored)
        )
        if self.model_id and not usable:
            raise PlanError(f"No plan with id {self.model_id!r} fits in {folder}. Pass plan= too.")
        return self.choose(folder) if usable else None
