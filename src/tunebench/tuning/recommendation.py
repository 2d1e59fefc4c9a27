"""What to deploy: the best way to run a model on a host, within a budget."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import floor, inf
from sys import float_info

from tunebench.config.settings import Budget, Objective
from tunebench.engines import is_self_timed
from tunebench.ir.precision import EIGHT_BIT, MATHS, Math
from tunebench.names import tokens_in
from tunebench.plan.file import PlanMath
from tunebench.store.current import CurrentView
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND, Row, is_peer
from tunebench.store.shard import Shard
from tunebench.tuning.confirmation import kept_row, maths_in, sources_of
from tunebench.tuning.peer_comparison import peer_rows, same_work
from tunebench.tuning.selection import MARGIN_OVER_DEFAULT

OWN_BACKENDS = PLAN_BACKEND, MIXED_BACKEND


@dataclass(frozen=True)
class Option:
    """One measured way to run the whole model."""

    batch: int
    math: Math
    row: Row
    memory_mib: float | None
    error: float | None
    """On the user's samples, where the model has any."""
    tokens: int | None = None
    """Of each item, for a decoder."""
    agreement: float | None = None
    cosine: float | None = None
    sample_count: int | None = None
    """What those two rest on."""

    @classmethod
    def of(cls, shard: Shard, row: Row, samples: str | None) -> "Option":
        """`samples` is the hash of those that the model has now."""
        on_cpu = shard.header.device == "cpu"
        nbytes = row.peak_memory_bytes if on_cpu else row.model_memory_bytes
        job, tokens = shard.header.job, tokens_in(shard.header.workload)
        option = cls(job.batch, job.math, row, nbytes and nbytes / 2**20, row.rel_error, tokens)
        if not samples:
            return option
        if shard.fingerprint.get("samples") != samples:
            return replace(option, error=None)
        option = replace(option, error=row.sample_error, sample_count=row.sample_count)
        return replace(option, agreement=row.top1_agreement, cosine=row.least_cosine)

    @property
    def backend(self) -> str:
        return self.row.backend

    @property
    def precision(self) -> PlanMath:
        return "mixed" if self.backend == MIXED_BACKEND else self.math

    @property
    def items_per_s(self) -> float:
        return 1e3 * self.batch / (self.row.median_ms or inf)

    @property
    def tokens_per_s(self) -> float | None:
        return self.tokens and self.tokens * self.items_per_s

    def __str__(self) -> str:
        if self.backend == MIXED_BACKEND:
            precise, *quick = maths_in(self.row)
            return f"the mixed {', '.join(quick[::-1])} and {precise} plan at batch {self.batch}"
        what = f"{self.backend} {self.row.candidate}"
        if self.backend == PLAN_BACKEND:
            what = f"the {self.row.candidate} plan"
        return f"{what} at batch {self.batch} in {self.math}"


Reader = Callable[[Option], float | None]


@dataclass(frozen=True)
class BudgetLimit:
    name: str
    unit: str
    allowed: float
    read: Reader

    def share(self, option: Option) -> float:
        """How much of the limit it uses. A figure that was not measured breaks the limit."""
        value = self.read(option)
        return inf if value is None else value / self.allowed

    def breach(self, option: Option) -> str:
        if (value := self.read(option)) is None:
            return f"its {self.name} was not measured"
        return f"its {self.name} is {value:.3g}{self.unit}, over {self.allowed:g}{self.unit}"

    def __str__(self) -> str:
        return f"{self.name} {self.allowed:g}{self.unit}"


class BudgetFloor(BudgetLimit):
    """The least that a figure on the user's samples may be. At best it is 1."""

    def share(self, option: Option) -> float:
        value = self.read(option)
        return inf if value is None else (1 - value) / max(1 - self.allowed, float_info.min)

    def breach(self, option: Option) -> str:
        if (value := self.read(option)) is not None:
            found = f"{quality_figure(value)} on {count_of_samples(option)}"
            return f"its {self.name} is {found}, under {self.allowed:.10g}"
        mend = "tune with this limit and samples of this size"
        if is_peer(option.backend):
            mend = "only tunebench's own plans have one"
        elif option.backend == PLAN_BACKEND and option.sample_count:
            mend = "no output of this model has one, so set another limit"
        return f"{super().breach(option)} ({mend})"

    def __str__(self) -> str:
        return f"{self.name} {self.allowed:.10g}"


class NoEightBits(BudgetLimit):
    """Where nothing limits accuracy. `read` says whether an option has 8-bit steps."""

    def breach(self, option: Option) -> str:
        return (
            "8 bits are chosen only under max_error, min_agreement or min_cosine "
            f"(tunebench.load runs it in any case with math='{option.precision}')"
        )


def _has_eight_bits(option: Option) -> bool:
    maths = maths_in(option.row) if option.backend == MIXED_BACKEND else [option.math]
    return any(math in EIGHT_BIT for math in maths)


NO_EIGHT_BITS = NoEightBits("precision", "", 0.5, _has_eight_bits)


def quality_figure(value: float | None) -> str:
    """Rounded down, so that it never reads as within a floor that it misses."""
    return "" if value is None else f"{floor(round(value * 1e8, 4)) / 1e8:.8g}"


def count_of_samples(option: Option) -> str:
    count = f"{option.sample_count} sample{'s' * (option.sample_count != 1)}"
    if option.backend == MIXED_BACKEND:
        return f"{count} that its search did not see"
    return count + " that its calibration did not see" * (option.math in EIGHT_BIT)


@dataclass(frozen=True)
class Recommendation:
    budget: Budget
    best: Option | None
    """None if nothing fits."""
    runner_up: Option | None
    """The next best that fits. If nothing fits, what comes closest."""
    why: str
    """The limits or the tie that rule out something better, or why nothing fits."""


COSTS: dict[Objective, Reader] = {
    "throughput": lambda option: 1 / option.items_per_s,
    "latency": lambda option: option.row.p95_ms,
    "energy": lambda option: option.row.joules_per_item,
}


def limits_of(budget: Budget) -> list[BudgetLimit]:
    known: list[tuple[type[BudgetLimit], str, str, float | None, Reader]] = [
        (BudgetLimit, "p95 latency", " ms", budget.max_latency_ms, lambda x: x.row.p95_ms),
        (BudgetLimit, "memory", " MiB", budget.max_memory_mib, lambda x: x.memory_mib),
        (BudgetLimit, "error", "", budget.max_error, lambda x: x.error),
        (BudgetFloor, "top-1 agreement", "", budget.min_agreement, lambda x: x.agreement),
        (BudgetFloor, "least cosine", "", budget.min_cosine, lambda x: x.cosine),
    ]
    return [kind(name, unit, allowed, read) for kind, name, unit, allowed, read in known if allowed]


def _tie_order(option: Option) -> tuple[bool, int, bool, int]:
    """Breaks ties: our own plans first, then the most precise, then the smallest batch."""
    plain = option.backend != MIXED_BACKEND
    loosest = option.math if plain else maths_in(option.row)[-1]
    return is_peer(option.backend), MATHS.index(loosest), plain, option.batch


def _best(costs: dict[int, float], options: Sequence[Option]) -> int:
    """Options that ran in different processes tie within a margin."""
    bar = min(costs.values()) * (1 + MARGIN_OVER_DEFAULT)
    return min((i for i in costs if costs[i] <= bar), key=lambda i: _tie_order(options[i]))


def _why_not_the_first(costs: dict[int, float], best: int, options: Sequence[Option]) -> str:
    first = min(costs, key=costs.__getitem__)
    if costs[first] == costs[best]:
        return ""
    return (
        f" It ties with {options[first]}, which is {costs[best] / costs[first] - 1:.1%} better. A "
        "tie goes to tunebench's own plan, then to more precision, then to the smaller batch."
    )


def recommend(options: Sequence[Option], budget: Budget) -> Recommendation:
    objective, limits = budget.objective or "throughput", limits_of(budget)
    unlimited = [NO_EIGHT_BITS] * (not budget.accuracy_limits)
    costs = {i: cost for i, each in enumerate(options) if (cost := COSTS[objective](each))}
    if not costs:
        why = f"Nothing can be chosen, since {objective} was not measured on this host."
        return Recommendation(budget, None, None, why)

    def broken(i: int) -> list[BudgetLimit]:
        return [limit for limit in (*limits, *unlimited) if limit.share(options[i]) > 1]

    def breaches(i: int) -> str:
        return ", and ".join(limit.breach(options[i]) for limit in broken(i))

    fitting = {i: cost for i, cost in costs.items() if not broken(i)}
    if not fitting:
        near = min(costs, key=lambda i: (max(x.share(options[i]) for x in broken(i)), costs[i]))
        why = f"Nothing fits. The closest is {options[near]}: {breaches(near)}."
        return Recommendation(budget, None, options[near], why)

    best = _best(fitting, options)
    others = {i: cost for i, cost in fitting.items() if i != best}
    runner_up = options[_best(others, options)] if others else None
    tie = _why_not_the_first(fitting, best, options)
    better = [i for i in costs if broken(i) and costs[i] * (1 + MARGIN_OVER_DEFAULT) < costs[best]]
    if not better:
        why = "No limit binds." if limits else "No limit was set."
        return Recommendation(budget, options[best], runner_up, why + tie)
    # Of those that would do better, the one that is easiest to allow.
    rival = min(better, key=lambda i: (len(broken(i)), costs[i]))
    binding = " and ".join(limit.name for limit in broken(rival))
    why = (
        f"The limit on {binding} binds: {options[rival]} is "
        f"{costs[best] / costs[rival]:.2f} times as good, but {breaches(rival)}."
    )
    return Recommendation(budget, options[best], runner_up, why + tie)


def options_of(view: CurrentView, model: str) -> Iterator[Option]:
    """Each confirmed plan, and the fastest variant of each checked peer on the latest work."""
    confirmations = view.confirmations(model)
    latest = sorted(confirmations, key=lambda shard: shard.header.run_id)[-1:]
    option = partial(Option.of, samples=latest[0].fingerprint.get("samples") if latest else None)

    def loadable(shard: Shard, row: Row) -> list[Option]:
        """Scales belong to their weights, so `load` refuses those of earlier ones."""
        is_current = shard.fingerprint.get("weights") == latest[0].fingerprint.get("weights")
        found = option(shard, row)
        return [found] if is_current or not _has_eight_bits(found) else []

    for shard in confirmations:
        if kept := kept_row(shard.rows):
            yield from loadable(shard, kept)
        yield from (option(shard, row) for row in peer_rows(view, shard))
    confirmed = {(shard.header.batch, shard.header.math) for shard in confirmations}
    checked = [s for s in view.peer_shards(model) if not is_self_timed(s.header.job_backend)]
    basis = latest or sorted(checked, key=lambda shard: shard.header.run_id)[-1:]
    for shard in checked:
        has_no_plan = (shard.header.batch, shard.header.math) not in confirmed
        if has_no_plan and same_work(shard, basis[0]):
            yield option(shard, shard.fastest)
    for shard in mixes_of(view, model):
        for row in shard.rows:
            if (row.candidate, row.status) == (MIXED_BACKEND, "ok"):
                yield from loadable(shard, row)


def mixes_of(view: CurrentView, model: str) -> Iterator[Shard]:
    """The mixed plans that were made from the present confirmations."""
    confirmed = {
        f"{s.header.batch} {s.header.math} {s.header.run_id}" for s in view.confirmations(model)
    }
    for shard in view.finished(model, MIXED_BACKEND):
        if {f"{shard.header.batch} {source}" for source in sources_of(shard)} <= confirmed:
            yield shard
