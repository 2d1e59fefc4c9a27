"""Checks and times plans within a job, as the very programs that `load` would run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import msgspec

from tunebench.backends.base import Storage
from tunebench.devices.base import Launch
from tunebench.errors import DoesNotFitError, InputError, NoKernelError, OutOfMemoryError
from tunebench.files import digest
from tunebench.ir.graph import Graph
from tunebench.ir.precision import Math
from tunebench.lowering.trial_scales import as_measured
from tunebench.measure.accuracy import AccuracyCheck
from tunebench.measure.bench import UnboundCandidate
from tunebench.measure.bound import BoundPlan, StepwisePlan, earlier_tokens
from tunebench.measure.calibration import split_samples
from tunebench.measure.case import Case
from tunebench.measure.quality import Quality
from tunebench.measure.race import StoppingRule
from tunebench.pipeline.jobs.context import JobContext
from tunebench.pipeline.jobs.end_to_end import with_plan_calls, with_wall_clock
from tunebench.plan.file import Step
from tunebench.runtime.model import CallOptions, Model
from tunebench.runtime.picks import Tuned
from tunebench.runtime.program import Program, ProgramBuilder
from tunebench.runtime.samples import graph_for
from tunebench.runtime.scaled_graph import scaled_graph
from tunebench.runtime.sizes import LoadedPlan
from tunebench.runtime.stepping import EVERY_STEP, LAST_STEP
from tunebench.store.rows import MIXED_BACKEND, Row
from tunebench.tuning.mixing import Steps
from tunebench.tuning.selection import Interval

Assembler = Callable[[Steps], Program]


def _as_stored(steps: Steps) -> list[Step]:
    return [replace(step, boundaries=(name,)) for name, step in steps.items()]


def _program_key(steps: Steps) -> str:
    return digest([repr([(*step.name, step.math) for step in steps.values()]).encode()])


class WholeModel:
    def __init__(self, context: JobContext, judged_on: Sequence[int] = ()) -> None:
        """`judged_on` are the samples that its rows' figures are of, if not all.

        They are never those that scales were calibrated on.
        """
        if context.ready.scales and (given := context.ready.on_samples):
            _, judged_on = split_samples(len(given.samples[0]))
        self.judged_on = judged_on
        self._context, self._storage = context, Storage(context.device)
        self._row, job = context.whole_row(), context.spec.job
        self._math: Math = "fp32" if job.backend == MIXED_BACKEND else job.math
        """Of the ports and of default steps, as `load` has it."""
        self._oracle = context.oracle(None)
        self._case = context.case(self._oracle)
        self._assemble = self._assembler(self._case, context.graph)
        self._earlier = earlier_tokens(context.graph, context.spec.job.math, context.device)
        self._caches_filled = False
        self._qualities: dict[tuple[object, ...], Quality] = {}

    def _assembler(self, ports: Case | AccuracyCheck, graph: Graph) -> Assembler:
        batch, math = self._context.spec.job.batch, self._math
        tools, sized = (self._context.backends, self._storage), as_measured(graph, math)
        builder = ProgramBuilder(sized, batch, math, *tools, ports.inputs, ports.output)
        return lambda steps: builder.assemble(steps, scaled_graph(graph, steps, math))

    def _bind(self, steps: Steps, passes: slice) -> BoundPlan:
        program = self._assemble(steps)
        for name, candidate in program.gone.items():
            raise NoKernelError(f"{candidate} no longer binds at {name}.")
        return BoundPlan(program, self._row.backend, passes, self._earlier)

    def _bind_stepwise(self, steps: Steps) -> BoundPlan:
        program = self._assemble(steps)
        return StepwisePlan(program, self._row.backend, self._case, self._earlier)

    def _whole_run(self, program: Program) -> Launch:
        bound = BoundPlan(program, self._row.backend, EVERY_STEP, self._earlier)
        return bound.into_output(bound.launch)

    def _unbound(self, steps: Steps, passes: slice = EVERY_STEP) -> UnboundCandidate:
        row = replace(self._row, candidate=_program_key(steps))
        return UnboundCandidate(row, partial(self._bind, steps, passes))

    def time(self, plans: Mapping[str, Steps]) -> list[Row]:
        """A row for each plan. Plans with the same steps are one program, which is timed once."""
        candidates = {name: self._unbound(steps) for name, steps in plans.items()}
        distinct = {unbound.row.candidate: unbound for unbound in candidates.values()}.values()
        measured = self._context.bench.measure(self._case, distinct, self._context.whole_rule)
        rows = {row.candidate: row for row in measured}
        return [
            replace(
                rows[unbound.row.candidate],
                candidate=name,
                steps=msgspec.json.encode(_as_stored(plans[name])).decode(),
            )
            for name, unbound in candidates.items()
        ]

    def compare(self, plans: Sequence[Steps], rule: StoppingRule) -> list[Interval | None]:
        """A generation is too long to repeat so often, so only its last token is timed."""
        graph = self._context.graph
        if (graph.steps > 1 or graph.depth) and not self._caches_filled:
            self._whole_run(self._assemble(plans[0]))()
            self._caches_filled = True
        candidates = [self._unbound(steps, LAST_STEP) for steps in plans]
        return [
            Interval(each.median_ms, each.ci_low_ms, each.ci_high_ms) if each else None
            for each in self._context.bench.compare(self._case, candidates, rule)
        ]

    @cached_property
    def _accuracy(self) -> tuple[AccuracyCheck, Assembler]:
        context, job = self._context, self._context.spec.job
        oracle = context.ready.on_samples or self._oracle
        graph = graph_for(oracle.samples, context.graph)
        accuracy = AccuracyCheck(graph, oracle, context.device, job.batch, job.math)
        return accuracy, self._assembler(accuracy, graph)

    def quality_of(self, steps: Steps, items: Sequence[int] = ()) -> Quality:
        """On these or all of the user's samples, or else on the random items of every check."""
        if (key := (_program_key(steps), *items)) not in self._qualities:
            accuracy, assemble = self._accuracy
            launch = self._whole_run(assemble(steps))
            self._qualities[key] = accuracy.quality_of(launch, items)
        return self._qualities[key]

    def with_quality(self, row: Row, steps: Steps) -> Row:
        """Adds the figures on the user's samples, if there are any."""
        if not self._context.ready.on_samples:
            return row
        found = self.quality_of(steps, self.judged_on)
        row = replace(row, sample_count=found.items, sample_error=found.error)
        return replace(row, top1_agreement=found.agreement, least_cosine=found.cosine)

    def _with_calls(self, row: Row, steps: Steps) -> Row:
        context, job = self._context, self._context.spec.job
        tuned = {job.batch: Tuned(_as_stored(steps), row.median_ms or 0)}
        network, workload = context.ready.network, context.ready.subject.workload
        loaded = LoadedPlan(network, context.backends, self._math, workload, tuned)
        model = Model([loaded], CallOptions(fill_ratio=1), self._storage)
        if not model.tuned_batches:  # It would run default steps at a smaller size instead.
            raise DoesNotFitError("There is no room for a second copy of the batch.")
        return with_plan_calls(row, model, self._oracle.examples(job.batch, job.math), context)

    def with_deployment_figures(self, row: Row, steps: Steps) -> Row:
        """Adds what is measured only for the kept plan: whole calls, energy, the user's samples."""
        context = self._context
        row = with_wall_clock(row, partial(self._bind_stepwise, steps), self._case, context)
        try:
            row = self.with_quality(row, steps)
            if not context.graph.depth:  # No call starts from a cache that is filled already.
                row = self._with_calls(row, steps)
            replay = self._assemble(steps).recorded()
            return replace(row, joules_per_item=context.joules_per_item(replay, row.median_ms))
        except (OutOfMemoryError, MemoryError, DoesNotFitError, InputError) as error:
            # The plan stands. A tail may refuse random inputs.
            return replace(row, warning=f"not all of it was measured end to end: {error}")
