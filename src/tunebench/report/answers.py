"""What a report opens with: for each model, what to deploy, what a caller gets, and its line."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil, inf

from tunebench.config.settings import Budget
from tunebench.ir.precision import MATHS, Math
from tunebench.plan.file import Plan
from tunebench.report.load_line import LoadLine, UserPaths, load_line
from tunebench.report.results import HostResults
from tunebench.report.tables import Table, energy_figure, error_figure, figure, ratio_figure
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND, Job, is_peer
from tunebench.tuning.peer_comparison import PeerComparison
from tunebench.tuning.recommendation import (
    Option,
    Recommendation,
    count_of_samples,
    limits_of,
    quality_figure,
)

NUMPY_CALL, DEVICE_CALL, DEVICE_TIME = "calls from NumPy", "calls on GPU arrays", "device time"
CLEARLY_FASTER = 1.1
"""Whole calls are timed only a few times each, so a smaller lead is not worth a remark."""


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    """Empty if it was not measured."""
    unit: str = ""
    detail: str = ""

    def __str__(self) -> str:
        text = self.value + self.unit if self.value else "not measured"
        return f"{text} ({self.detail})" if self.detail else text


@dataclass(frozen=True)
class Gain:
    """Over the fastest other engine on the same work."""

    over: str
    ratio: float
    basis: str
    """Which of their times were compared."""


@dataclass(frozen=True)
class Answer:
    plan: Plan
    title: str
    advice: Recommendation
    line: LoadLine
    gain: Gain | None
    facts: list[Fact]
    remarks: list[str]
    warnings: list[str]

    @property
    def verdict(self) -> str:
        return f"Deploy {self.advice.best}" if self.advice.best else "Nothing to recommend"


def _times_ms(option: Option) -> dict[str, float | None]:
    """On the CPU, NumPy's arrays are the device's."""
    row = option.row
    on_gpu = {} if row.device_active == "cpu" else {DEVICE_CALL: row.call_ms}
    return {NUMPY_CALL: row.end_to_end_ms, **on_gpu, DEVICE_TIME: row.median_ms}


def _rate(option: Option, ms: float | None) -> tuple[str, str]:
    """With its unit, if a batch takes `ms`."""
    if not ms:
        return "", ""
    rate = 1e3 * option.batch * (option.tokens or 1) / ms
    unit = " tokens/s" if option.tokens else " items/s"
    return f"{rate:,.0f}" if rate >= 100 else figure(rate, 3), unit


def _most_precise(best: Option, options: Sequence[Option]) -> Math:
    ours = (x.math for x in options if (x.backend, x.batch) == (PLAN_BACKEND, best.batch))
    return min(ours, key=MATHS.index)


def _gain(best: Option, options: Sequence[Option]) -> Gain | None:
    """On whole calls, where all sides have them."""
    # A mix has no peer of its own, so it is set beside the most precise math.
    mixed = best.backend == MIXED_BACKEND
    case = best.batch, _most_precise(best, options) if mixed else best.math
    rivals = [
        each
        for each in options
        if (each.batch, each.math) == case
        and (each.backend == PLAN_BACKEND if is_peer(best.backend) else is_peer(each.backend))
    ]
    for basis in (DEVICE_CALL, NUMPY_CALL, DEVICE_TIME):
        ours = _times_ms(best).get(basis)
        theirs = {each.backend: ms for each in rivals if (ms := _times_ms(each).get(basis))}
        if ours and rivals and len(theirs) == len(rivals):
            name, ms = min(theirs.items(), key=lambda pair: pair[1])
            name = "tunebench's plan" if name == PLAN_BACKEND else name
            return Gain(name + f" in {case[1]}" * mixed, ms / ours, basis)
    return None


def _gain_facts(best: Option, plan: Plan, gain: Gain | None) -> Iterator[Fact]:
    if gain:
        yield Fact(f"over {gain.over}", ratio_figure(gain.ratio), detail=f"in {gain.basis}")
    else:
        yield Fact("over a peer", "", detail="at this batch and math")
    if not is_peer(best.backend):
        mixed = best.backend == MIXED_BACKEND
        pure = [e for e in plan.entries if e.batch == best.batch]
        entries = plan.mixed if mixed else [e for e in pure if e.math == best.math]
        entry = next((e for e in entries if e.batch == best.batch), None)
        ratio = entry.default_ms / entry.median_ms if entry and entry.default_ms else None
        baseline = f"the {pure[0].math} plan" if mixed else "the default"
        yield Fact(f"over {baseline}", ratio_figure(ratio), detail=f"in {DEVICE_TIME}")


def _error(option: Option) -> str:
    return "unchecked" if option.row.rel_error is None else error_figure(option.error)


def _quality_facts(best: Option) -> Iterator[Fact]:
    for label, value in (("top-1 agreement", best.agreement), ("least cosine", best.cosine)):
        if value is not None:
            yield Fact(label, quality_figure(value), detail=f"on {count_of_samples(best)}")


def _facts(best: Option, plan: Plan, gain: Gain | None) -> list[Fact]:
    rates = [
        Fact(label, *_rate(best, ms), f"{figure(ms, 3)} ms a batch" if ms else "")
        for label, ms in _times_ms(best).items()
    ]
    energy = energy_figure(best.row.joules_per_item)
    return [
        *rates,
        *(_gain_facts(best, plan, gain) if any(entry.steps for entry in plan.entries) else []),
        Fact("error", _error(best)),
        *_quality_facts(best),
        *([Fact("energy per item", energy, " mJ")] if energy else []),
    ]


def _aim(budget: Budget) -> str:
    limits = list(map(str, limits_of(budget)))
    within = f", within {' and '.join(limits)}" if limits else ""
    objective = budget.objective or "throughput"
    return f"The aim is {objective}{f' in {DEVICE_TIME}' * (objective != 'energy')}{within}."


def _faster_from_numpy(advice: Recommendation, options: Sequence[Option]) -> Iterator[str]:
    """The choice goes by device time, and copies can turn the order round."""
    best, objective = advice.best, advice.budget.objective or "throughput"
    if not (best and best.row.end_to_end_ms) or objective == "energy":
        return

    def cost(option: Option) -> float:
        items = option.batch if objective == "throughput" else 1
        return (option.row.end_to_end_ms or inf) / items

    def copies_alike(option: Option) -> bool:
        """Our plans for one batch size do, so only the host's noise could turn them round."""
        has_peer = is_peer(option.row.backend) or is_peer(best.row.backend)
        return option.batch == best.batch and not has_peer

    limits = limits_of(advice.budget)
    fitting = (x for x in options if all(each.share(x) <= 1 for each in limits))
    fastest = min((x for x in fitting if not copies_alike(x)), key=cost, default=best)
    if cost(best) > CLEARLY_FASTER * cost(fastest):
        yield f"In {NUMPY_CALL}, {fastest} is {cost(best) / cost(fastest):.2f} times as fast."


def _span(gains: Sequence[float], over: str) -> str:
    ends = dict.fromkeys(map(ratio_figure, (min(gains), max(gains))))
    return f"{' to '.join(ends)} over {over} ({len(gains)} case{'s' * (len(gains) > 1)})"


def _remarks(
    plan: Plan, advice: Recommendation, peer_comparisons: list[PeerComparison]
) -> Iterator[str]:
    proof = _quality_facts(advice.best) if advice.best and advice.budget.has_floor else ()
    yield " ".join([_aim(advice.budget), *(f"The {x.label} is {x}." for x in proof), advice.why])
    if advice.best and (second := advice.runner_up):
        ms = second.row.median_ms
        yield (
            f"The runner-up is {second}: {''.join(_rate(second, ms))} and {figure(ms, 3)} ms in "
            f"{DEVICE_TIME}."
        )
    gains = {
        "the default": [e.default_ms / e.median_ms for e in plan.entries if e.default_ms],
        "the fastest peer": [gain for c in peer_comparisons if (gain := c.speed_up(c.plan))],
    }
    if spans := [_span(values, over) for over, values in gains.items() if values]:
        yield (
            f"In {DEVICE_TIME} across batches and precisions, the plans gain "
            f"{', and '.join(spans)}."
        )


def _too_few_samples(best: Option, budget: Budget) -> Iterator[str]:
    least = budget.min_agreement
    if least and least < 1 and (best.sample_count or 0) < (enough := ceil(0.999 / (1 - least))):
        yield (
            f"The top-1 agreement rests on {count_of_samples(best)}. It takes {enough} to tell "
            f"{least:g} from 1: tune with this limit and more samples."
        )


def _warnings(results: HostResults, plan: Plan, advice: Recommendation) -> Iterator[str]:
    view, model = results.view, plan.model.full_name
    if why := view.latest(model).header.why_no_plan:
        how = f"runs it on {plan.entries[0].choice}" if plan.entries else "has no plan for it"
        yield f"tunebench.load {how}: {why}."
    for why in dict.fromkeys(option.row.reason for option in results.options[model]):
        if why:
            yield f"{why[0].upper()}{why[1:]}."
    if best := advice.best:
        if reason := view.stale.get(Job(view.host, model, best.backend, best.batch, best.math)):
            yield f"This measurement is stale: {reason}"
        yield from _too_few_samples(best, advice.budget)
        if best.row.warning:
            yield f"This measurement is unstable: {best.row.warning}"
        if best.row.throttled:
            cause = ", ".join(best.row.throttle_reasons or ["low clock"])
            yield f"The GPU was throttled during this measurement: {cause}."
    yield from _faster_from_numpy(advice, results.options[model])


def answers(
    results: HostResults,
    paths: UserPaths | None,
    models: Collection[str] | None = None,
    budget: Budget | None = None,
) -> Iterator[Answer]:
    """With no budget, each is under the one that its model was last tuned with."""
    comparison_of = {each.job: each for each in results.peer_comparisons}
    for plan in results.answerable:
        if models is not None and plan.model.full_name not in models:
            continue
        model = plan.model.full_name
        advice = results.recommendation(model, budget)
        jobs = [shard.header.job for shard in results.view.confirmations(model)]
        peer_comparisons = [comparison_of[job] for job in jobs if job in comparison_of]
        gain = _gain(advice.best, results.options[model]) if advice.best else None
        yield Answer(
            plan,
            results.view.title(model) + " (seeded)" * plan.model.seeded,
            advice,
            load_line(results, plan, advice, paths) if paths else LoadLine(""),
            gain,
            _facts(advice.best, plan, gain) if advice.best else [],
            list(_remarks(plan, advice, peer_comparisons)),
            list(_warnings(results, plan, advice)),
        )


def _cells(answer: Answer) -> dict[str, object]:
    best, gain = answer.advice.best, answer.gain
    times = _times_ms(best) if best else {}
    by_device_time = gain is not None and gain.basis == DEVICE_TIME
    return {
        "model": answer.title,
        "deploy": best or "nothing",
        "NumPy ms": figure(times.get(NUMPY_CALL), 3),
        "GPU arrays ms": figure(times.get(DEVICE_CALL), 3),
        "device ms": figure(times.get(DEVICE_TIME), 3),
        "error": best and _error(best),
        "gain": gain and ratio_figure(gain.ratio) + "*" * by_device_time,
        "over": gain and gain.over,
        "device p95 ms": best and figure(best.row.p95_ms),
        "device items/s": best and ("" if best.tokens else figure(best.items_per_s)),
        "device tokens/s": best and figure(best.tokens_per_s),
        "mJ/item": best and energy_figure(best.row.joules_per_item),
        "MiB": best and figure(best.memory_mib, 3),
        "runner-up": best and answer.advice.runner_up,
    }


def answer_table(given: Iterable[Answer]) -> Table:
    """A row for each, for the terminal. A star marks a gain that is in device time."""
    return Table.of(map(_cells, given))
