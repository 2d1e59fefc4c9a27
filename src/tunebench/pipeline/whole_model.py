"""Checks and times plans within a job, as the very programs that `load` would run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import msgspec

from tunebench.backends.base import Storage
from tunebench.errors import DoesNotFitError, NoKernelError, OutOfMemoryError
from tunebench.files import digest
from tunebench.ledger.rows import Row
from tunebench.measure.assay import Assay
from tunebench.measure.bench import Entrant
from tunebench.measure.case import Case
from tunebench.measure.contenders import PlanContender
from tunebench.measure.race import StoppingRule
from tunebench.pipeline.end_to_end import end_to_end
from tunebench.pipeline.measuring import whole_rule
from tunebench.pipeline.workshop import Workshop
from tunebench.runtime.model import Model, Recipe, Serving, Tuned
from tunebench.runtime.program import Assembler
from tunebench.runtime.stepping import EVERY_STEP, LAST_STEP
from tunebench.tuning.descent import name_of
from tunebench.tuning.plan import Step
from tunebench.tuning.selection import Interval

Steps = Mapping[str, Step]
"""By boundary, in the model's order."""


def _as_stored(steps: Steps) -> list[Step]:
    return [replace(step, boundaries=(name,)) for name, step in steps.items()]


def _program_key(steps: Steps) -> str:
    return digest([repr([(*name_of(step), step.math) for step in steps.values()]).encode()])


class WholeModel:
    def __init__(self, shop: Workshop) -> None:
        self._shop, self._storage, self._row = shop, Storage(shop.device), shop.whole_row()
        self._question = shop.question(None)
        self._case = shop.case(self._question)
        self._assembler = self._assembler_on(self._case)
        self._caches_filled = False
        self._errors: dict[str, float] = {}

    def _assembler_on(self, ports: Case | Assay) -> Assembler:
        job, shop = self._shop.task.job, self._shop
        tools = shop.toolbox, self._storage
        return Assembler(shop.graph, job.batch, job.math, *tools, ports.inputs, ports.output)

    def _bind(self, steps: Steps, passes: slice) -> PlanContender:
        program = self._assembler.assemble(steps)
        for name, candidate in program.gone.items():
            raise NoKernelError(f"{candidate} no longer binds at {name}.")
        return PlanContender(program, self._row.backend, passes)

    def _entrant(self, steps: Steps, passes: slice = EVERY_STEP) -> Entrant:
        row = replace(self._row, candidate=_program_key(steps))
        return Entrant(row, partial(self._bind, steps, passes))

    def time(self, plans: Mapping[str, Steps]) -> list[Row]:
        """A row for each plan. Plans with the same steps are one program, which is timed once."""
        entrants = {name: self._entrant(steps) for name, steps in plans.items()}
        distinct = {entrant.row.candidate: entrant for entrant in entrants.values()}.values()
        measured = self._shop.bench.measure(self._case, distinct, whole_rule(self._shop))
        rows = {row.candidate: row for row in measured}
        return [
            replace(
                rows[entrant.row.candidate],
                candidate=name,
                steps=msgspec.json.encode(_as_stored(plans[name])).decode(),
            )
            for name, entrant in entrants.items()
        ]

    def compare(self, plans: Sequence[Steps], rule: StoppingRule) -> list[Interval | None]:
        """A generation is too long to repeat so often, so plans meet on its last token alone."""
        if self._shop.graph.steps > 1 and not self._caches_filled:
            self._assembler.assemble(plans[0]).launch()
            self._caches_filled = True
        entrants = [self._entrant(steps, LAST_STEP) for steps in plans]
        return [
            Interval(each.median_ms, each.ci_low_ms, each.ci_high_ms) if each else None
            for each in self._shop.bench.compare(self._case, entrants, rule)
        ]

    @cached_property
    def _assay(self) -> tuple[Assay, Assembler]:
        shop, job = self._shop, self._shop.task.job
        assay = Assay(shop.ready.on_samples or self._question, shop.device, job.batch, job.math)
        return assay, self._assembler_on(assay)

    def error_of(self, steps: Steps) -> float:
        """On the user's samples, or else on the random items of every check."""
        if (key := _program_key(steps)) not in self._errors:
            assay, assembler = self._assay
            self._errors[key] = assay.error_of(assembler.assemble(steps).launch)
        return self._errors[key]

    def served(self, row: Row, steps: Steps) -> Row:
        """Adds what is asked only of a plan to deploy: whole calls, energy, the user's samples."""
        shop, job = self._shop, self._shop.task.job
        tuned = {job.batch: Tuned(_as_stored(steps), row.median_ms or 0)}
        recipe = Recipe(shop.ready.network, shop.toolbox, job.math, shop.ready.workload, tuned)
        try:
            if shop.ready.on_samples:
                row = replace(row, sample_error=self.error_of(steps))
            model = Model(recipe, Serving(fill_ratio=1), self._storage)
            if not model.tuned_batches:  # It would run default steps at a smaller size instead.
                raise DoesNotFitError("There is no room for a second copy of the batch.")
            row = end_to_end(
                row, model, shop.graph, self._question.examples(job.batch, job.math), job
            )
            replay = self._assembler.assemble(steps).recorded()
            return replace(row, joules_per_item=shop.joules_per_item(replay, row.median_ms))
        except (OutOfMemoryError, DoesNotFitError) as error:  # The plan is confirmed, and stands.
            return replace(row, warning=f"not all of it was measured end to end: {error}")
