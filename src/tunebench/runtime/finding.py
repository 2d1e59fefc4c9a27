"""Finds the plan for a model and this machine."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tunebench.devices.cards import Card
from tunebench.devices.identity import GpuInfo, cpu_name, identify
from tunebench.errors import ConfigError, InvalidGeometryError, PlanError, TunebenchError
from tunebench.files import expand_user, user_plan_folder
from tunebench.frontends.network import Dimensions, Network, Workload
from tunebench.ir.graph import Graph
from tunebench.plan.file import Plan

PLAN_VARIABLE = "TUNEBENCH_PLAN"


@dataclass(frozen=True)
class _Found:
    plans: list[Plan]
    unreadable: dict[Path, TunebenchError]


def _plans_in(place: Path) -> _Found:
    """From a file, a results folder, one host's folder, or a folder that `--output` filled."""
    if not place.is_dir():
        return _Found([Plan.read(place)], {})
    # No id starts with a dot, and macOS leaves a `._name` beside each file that it copies.
    tuned = [*place.glob("tuned/[!.]*.json"), *place.glob("*/tuned/[!.]*.json")]
    loose = {*place.glob("[!.]*.json"), *place.glob("*/[!.]*.json")} - set(tuned)
    found = _Found([], {})
    for path in sorted([*tuned, *filter(_resembles_a_plan, loose)]):
        try:
            found.plans.append(Plan.read(path))
        except TunebenchError as error:
            found.unreadable[path] = error
    return found


def _resembles_a_plan(path: Path) -> bool:
    """Other JSON files may lie beside exported plans."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return all(key in content for key in (b'"format_version"', b'"model"', b'"host"'))


@dataclass(frozen=True)
class PlanFinder:
    """Chooses, among the plans in a file or folder, the one for this model on this machine."""

    network: Network
    source: str
    """As plans name it."""
    usual_id: str
    """What a tune calls it unasked."""
    model_id: str | None
    cards: Sequence[Card]
    """The GPUs that may be used."""
    cpu_allowed: bool
    dimensions: Dimensions = ()

    def card_for(self, plan: Plan) -> Card | None:
        return next((card for card in self.cards if GpuInfo.of(card) == plan.host.gpu), None)

    def _graph_for(self, plan: Plan) -> Graph | None:
        """This model at the plan's sizes."""
        workload = Workload.from_label(plan.model.workload)
        alike = plan.model.architecture == self.network.architecture.name
        if alike and set(self.dimensions) <= set(workload.dimensions):
            with suppress(ConfigError, InvalidGeometryError):
                return self.network.kept_graph(workload)
        return None

    def _same_model(self, plan: Plan) -> bool:
        graph = self._graph_for(plan)
        return graph is not None and graph.structure == plan.model.structure

    def _as_tuned(self, plan: Plan) -> "PlanFinder":
        """With the model split as it was when the plan was tuned, perhaps by an earlier release."""
        graphs = (self._graph_for(each) for each in plan.workloads if not self._same_model(each))
        if not (any(x and (x.rules > 1 or x.unsupported) for x in graphs) and self.network.earlier):
            return self

        def fit(finder: PlanFinder) -> tuple[bool, int]:
            """The size that was tuned last counts most."""
            return finder._same_model(plan), sum(map(finder._same_model, plan.workloads))

        return max(self, replace(self, network=self.network.earlier)._as_tuned(plan), key=fit)

    def network_for(self, *plans: Plan) -> Network:
        """The one whose boundaries these plans name."""
        first, *others = (self._as_tuned(plan).network for plan in plans)
        if any(each is not first for each in others):
            raise PlanError(
                f"The plans for {self.source} on {', '.join(x.host.name for x in plans)} are from "
                "releases that split it into different boundaries. Tune the older ones again, or "
                "choose one --host."
            )
        return first

    def _same_files(self, plan: Plan) -> bool:
        """Another release, or another `task`, may have split them into other boundaries."""
        checkpoint = self.network.checkpoint
        if checkpoint.seeded and plan.model.source != self.source:
            return False
        weights = plan.entries[0].fingerprint.get("weights")
        return self._graph_for(plan) is not None and weights == checkpoint.identity

    def _of_this_model(self, plans: Sequence[Plan]) -> list[Plan]:
        """Each with the workloads that fit. The others date from when its id was another model."""
        named = [plan for plan in plans if self.model_id in (None, plan.model.id)]
        for fits in (PlanFinder._same_model, PlanFinder._same_files):
            fitting = [
                tuple(filter(partial(fits, self._as_tuned(plan)), plan.workloads)) for plan in named
            ]
            if any(fitting):
                return [replace(each[0], other_workloads=each[1:]) for each in fitting if each]
        return []

    @property
    def _own_hosts(self) -> list[str]:
        return [identify(card).name for card in self.cards] or [identify(None).name]

    def _refuse_if_ours(
        self, found: _Found, matching: Sequence[Plan], hosts: Sequence[str]
    ) -> None:
        """A worse plan, or none, must not stand in silently for one that cannot be read."""
        ids = {self.model_id or self.usual_id, *(plan.model.id for plan in matching)}
        for path, error in found.unreadable.items():
            host = path.parents[1].name if path.parent.name == "tuned" else None
            if path.stem in ids and (host is None or host.startswith(tuple(hosts))):
                raise error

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
        if ids := {
            x.model.id for x in plans if any(map(self._as_tuned(x)._same_model, x.workloads))
        }:
            return PlanError(
                f"{place} has no plan for {self.source} with id {self.model_id!r}. Choose from "
                f"{', '.join(sorted(ids))}."
            )
        wanted = self.source + (f" with id {self.model_id!r}" if self.model_id else "")
        wanted += f" at {Workload(dimensions=self.dimensions).label}" * bool(self.dimensions)
        namesakes = [
            each.model
            for plan in plans
            for each in plan.workloads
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

    def _matching(self, place: Path, found: _Found, hosts: Sequence[str]) -> list[Plan]:
        plans, matching = found.plans, self._of_this_model(found.plans)
        self._refuse_if_ours(found, matching, hosts)
        if found.unreadable and not matching:
            raise next(iter(found.unreadable.values()))
        if not plans:
            raise PlanError(f"{place} holds no plan. Run `tunebench tune` first.")
        if not matching:
            raise self._none_fits(place, plans)
        return matching

    def for_each_host(self, place: Path, names: Sequence[str]) -> list[Plan]:
        """Whatever this machine is. With no `names`, it is every host that has a plan."""
        by_host: dict[str, list[Plan]] = {}
        for plan in self._matching(place, _plans_in(place), names or [""]):
            by_host.setdefault(plan.host.name, []).append(plan)
        if unknown := [name for name in names if name not in by_host]:
            raise PlanError(
                f"{place} has no plan for {self.source} on the host {unknown[0]}. Choose from "
                f"{', '.join(by_host)}."
            )
        return [self._closest(place, by_host[name]) for name in dict.fromkeys(names or by_host)]

    def choose(self, place: Path, held: list[Plan] | None = None) -> Plan:
        """`held` are those of a pack."""
        found = _Found(held, {}) if held else _plans_in(place)
        matching = self._matching(place, found, self._own_hosts)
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
            namesake = ours in {plan.host.gpu.name for plan in matching if plan.host.gpu}
            ours += ", with other memory or multiprocessors" * namesake
            raise PlanError(
                f"{place} has plans for {self.source} on another device ({theirs}), and this is "
                f"{ours}. Tune it here{', and pack it again' * bool(held)}."
            )
        return self._closest(place, runnable)

    def _closest(self, place: Path, plans: Sequence[Plan]) -> Plan:
        best = max(map(self._affinity, plans))
        closest = [plan for plan in plans if self._affinity(plan) == best]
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
        found = _plans_in(folder) if folder.exists() else _Found([], {})
        matching = self._of_this_model(found.plans)
        self._refuse_if_ours(found, matching, self._own_hosts)
        usable = any(
            self.card_for(plan) if plan.host.gpu else self.cpu_allowed and not self.cards
            for plan in matching
        )
        if self.model_id and not usable:
            raise PlanError(f"No plan with id {self.model_id!r} fits in {folder}. Pass plan= too.")
        return self.choose(folder) if usable else None
