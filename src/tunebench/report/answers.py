"""What a report opens with: for each model, what to deploy and what that gains."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tunebench.config.settings import Budget
from tunebench.engines import is_self_timed
from tunebench.ir.precision import MATHS
from tunebench.plan.file import Plan
from tunebench.report.results import HostResults
from tunebench.report.tables import Table, energy_figure, error_figure, figure, ratio_figure
from tunebench.store.rows import MIXED_BACKEND, Job, is_peer
from tunebench.tuning.peer_comparison import PeerComparison
from tunebench.tuning.recommendation import Option, Recommendation, limits_of


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    """Empty if it was not measured."""
    unit: str = ""


@dataclass(frozen=True)
class Answer:
    plan: Plan
    advice: Recommendation
    facts: list[Fact]
    remarks: list[str]
    warnings: list[str]

    @property
    def verdict(self) -> str:
        return f"Deploy {self.advice.best}" if self.advice.best else "Nothing to recommend"


def _aim(budget: Budget) -> str:
    limits = [f"{each.name} {each.allowed:g}{each.unit}" for each in limits_of(budget)]
    within = f", within {' and '.join(limits)}" if limits else ""
    return f"The aim is {budget.objective or 'throughput'}{within}."


def _rate(option: Option) -> tuple[str, str]:
    """With its unit."""
    rate = option.tokens_per_s or option.items_per_s
    unit = " tokens/s" if option.tokens else " items/s"
    return f"{rate:,.0f}" if rate >= 100 else figure(rate, 3), unit


def _facts(best: Option, plan: Plan, peer_comparisons: list[PeerComparison]) -> list[Fact]:
    def gain(over_ms: float | None) -> str:
        return ratio_figure(over_ms and best.row.median_ms and over_ms / best.row.median_ms)

    # A mix has no default or peer of its own, so it is set beside the most precise math.
    mixed = best.backend == MIXED_BACKEND
    entries, math = (plan.mixed, MATHS[0]) if mixed else (plan.entries, best.math)
    entry = next((e for e in entries if (e.batch, e.math) == (best.batch, best.math)), None)
    comparison = {(c.job.batch, c.job.math): c for c in peer_comparisons}.get((best.batch, math))
    if is_peer(best.backend):
        rival, rival_ms = "tunebench's plan", entry.median_ms if entry else None
    elif comparison:
        rival, rival_ms = comparison.peer.backend + f" in {math}" * mixed, comparison.peer.median_ms
    else:
        rival, rival_ms = "a peer", None
    baseline = f"the {math} plan" if mixed else "the default"
    gains = [
        Fact(f"over {baseline}", gain(entry.default_ms if entry else None)),
        Fact(f"over {rival}", gain(rival_ms)),
    ]
    return [
        Fact("throughput", *_rate(best)),
        *(gains if any(entry.steps for entry in plan.entries) else []),
        Fact("device time", figure(best.row.median_ms, 3), " ms"),
        Fact("end to end", figure(best.row.end_to_end_ms, 3), " ms"),
        Fact("energy per item", energy_figure(best.row.joules_per_item), " mJ"),
    ]


def _span(gains: Sequence[float], over: str) -> str:
    ends = dict.fromkeys(map(ratio_figure, (min(gains), max(gains))))
    return f"{' to '.join(ends)} over {over} ({len(gains)} case{'s' * (len(gains) > 1)})"


def _remarks(
    plan: Plan, advice: Recommendation, peer_comparisons: list[PeerComparison]
) -> Iterator[str]:
    yield f"{_aim(advice.budget)} {advice.why}"
    if advice.best and (second := advice.runner_up):
        yield (
            f"The runner-up is {second}: {figure(second.row.median_ms, 3)} ms, "
            f"{''.join(_rate(second))}."
        )
    gains = {
        "the default": [e.default_ms / e.median_ms for e in plan.entries if e.default_ms],
        "the fastest peer": [gain for c in peer_comparisons if (gain := c.speed_up(c.plan))],
    }
    if spans := [_span(values, over) for over, values in gains.items() if values]:
        yield f"Across batches and precisions, the plans gain {', and '.join(spans)}."


def answers(results: HostResults) -> Iterator[Answer]:
    comparison_of = {each.job: each for each in results.peer_comparisons}
    stale = results.view.stale
    for plan in results.answerable:
        model = plan.model.full_name
        advice = results.recommendation(model)
        jobs = [shard.header.job for shard in results.view.confirmations(model)]
        peer_comparisons = [comparison_of[job] for job in jobs if job in comparison_of]
        facts, warnings = [], []
        if why := results.view.latest(model).header.why_no_plan:
            how = f"runs it on {plan.entries[0].choice}" if plan.entries else "has no plan for it"
            warnings.append(f"tunebench.load {how}: {why}.")
        if best := advice.best:
            facts, case = _facts(best, plan, peer_comparisons), (best.batch, best.math)
            if reason := stale.get(Job(results.view.host, model, best.backend, *case)):
                warnings.append(f"This measurement is stale: {reason}")
            if best.row.reason:
                warnings.append(f"Of this measurement: {best.row.reason}.")
            if best.row.warning:
                warnings.append(f"This measurement is unstable: {best.row.warning}")
            if best.row.throttled:
                cause = ", ".join(best.row.throttle_reasons or ["low clock"])
                warnings.append(f"The GPU was throttled during this measurement: {cause}.")
        yield Answer(plan, advice, facts, list(_remarks(plan, advice, peer_comparisons)), warnings)


def recommendations(
    results: HostResults, models: Collection[str], budget: Budget | None = None
) -> Table:
    """The answers in one row each, for the terminal."""
    rows = []
    for model in (model for model in results.view.structures if model in models):
        peers = (shard.header.job_backend for shard in results.view.peer_shards(model))
        if any(map(is_self_timed, peers)) and not results.options[model]:
            continue
        advice = results.recommendation(model, budget)
        best = advice.best
        rows.append(
            {
                "model": results.view.title(model),
                "for": advice.budget.objective or "throughput",
                "deploy": best or "nothing",
                "p95 ms": best and figure(best.row.p95_ms),
                "items/s": best and ("" if best.tokens else figure(best.items_per_s)),
                "tokens/s": best and figure(best.tokens_per_s),
                "mJ/item": best and energy_figure(best.row.joules_per_item),
                "MiB": best and figure(best.memory_mib, 3),
                "error": best and error_figure(best.error),
                "runner-up": best and advice.runner_up,
                "why": advice.why,
            }
        )
    return Table.of(rows)
