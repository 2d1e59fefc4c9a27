"""A verdict for each row of two snapshots, and for each job and host as a whole."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from math import exp, log
from statistics import median
from typing import Literal

from tunebench.errors import ConfigError
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.store import drift
from tunebench.store.call_comparison import CallComparison, CallVerdict, judge_calls
from tunebench.store.drift import Judgement, Timing
from tunebench.store.pairing import Pair, Pairing, match_hosts, pair_up
from tunebench.store.rows import Job, Row
from tunebench.store.snapshot import Snapshot

Verdict = (
    CallVerdict | Literal["broken", "fixed", "less accurate", "missing", "only in A", "only in B"]
)

ERROR_GROWTH = 10
"""Another order of summation moves an error by a small factor, and a lost digit by this one."""
ROUNDING_ERROR = 2.0**-24
"""Of float32. An error below it is luck."""
MOST_REASONS_NAMED = 3


@dataclass(frozen=True)
class RowVerdict:
    pair: Pair
    verdict: Verdict
    ratio: float | None = None
    """B's time over A's."""
    margin: float | None = None
    """The ratio that drift alone could explain."""
    worst_ratio: float | None = None
    """The most that the intervals and drift leave possible."""


@dataclass(frozen=True)
class GroupVerdict:
    """Of the median ratio of many rows, which shows a shift that is too small to see in any one."""

    job: Job | None
    """None for all of a host's jobs."""
    rows: int
    verdict: Judgement
    ratio: float
    margin: float


@dataclass(frozen=True)
class HostComparison:
    pairing: Pairing
    models: list[RowVerdict]
    kernels: list[RowVerdict]
    groups: list[GroupVerdict]
    calls: list[CallComparison]

    @property
    def title(self) -> str:
        return " against ".join(dict.fromkeys((self.pairing.before_host, self.pairing.after_host)))

    @property
    def verdicts(self) -> list[Verdict]:
        rows: list[Verdict] = [each.verdict for each in self.models + self.kernels]
        rows += (each.verdict for each in self.groups)
        rows += (each.verdict for each in self.calls)
        rows += (gap.verdict for gap in self.pairing.gaps if gap.verdict)
        return rows


@dataclass(frozen=True)
class Comparison:
    hosts: list[HostComparison]
    hosts_only_before: list[str]
    hosts_only_after: list[str]

    @property
    def verdicts(self) -> set[Verdict]:
        verdicts = {verdict for host in self.hosts for verdict in host.verdicts}
        return verdicts | {"missing"} if self.hosts_only_before else verdicts


@dataclass(frozen=True)
class _Timed:
    """A pair that was timed on both sides."""

    job: Job
    before: Timing
    after: Timing
    on_wall_clock: bool

    @property
    def ratio(self) -> float | None:
        # With a cold cache a time is a difference, which can come out as nothing.
        if min(self.before.median_ms, self.after.median_ms) <= 0:
            return None
        return self.after.median_ms / self.before.median_ms


def _timing(row: Row | None) -> Timing | None:
    if row is None or row.status != "ok" or row.median_ms is None:
        return None
    low = row.median_ms if row.ci_low_ms is None else row.ci_low_ms
    high = row.median_ms if row.ci_high_ms is None else row.ci_high_ms
    launches = row.launches_per_sample if row.method == "graph" else None
    if launches and row.p95_ms and row.boundary != WHOLE_MODEL:
        # Some kernels have two speeds, and a narrow interval around whichever prevailed.
        high = max(high, row.p95_ms)
    return Timing(row.median_ms, low, high, launches)


def _timed(pair: Pair) -> _Timed | None:
    before, after = _timing(pair.before), _timing(pair.after)
    if before is None or after is None:
        return None
    return _Timed(pair.job, before, after, not (before.launches and after.launches))


def _untimed_verdict(pair: Pair) -> Verdict | None:
    """None where the candidate ran on neither side."""
    ran_before, ran_after = (_timing(row) is not None for row in (pair.before, pair.after))
    failed_before, failed_after = (
        row is not None and row.status not in ("ok", "skipped") for row in (pair.before, pair.after)
    )
    if ran_before and failed_after:
        return "broken"
    if ran_before:  # Which kernels a search reaches varies from run to run.
        return "missing" if pair.row.boundary == WHOLE_MODEL else "only in A"
    if ran_after:
        return "fixed" if failed_before else "only in B"
    return None


def grown_error(pair: Pair) -> tuple[float, float] | None:
    """A's error and B's, on random inputs or on the user's samples, if it grew by much."""
    if pair.before is None or pair.after is None:
        return None
    for old, new in (
        (pair.before.rel_error, pair.after.rel_error),
        (pair.before.sample_error, pair.after.sample_error),
    ):
        if old is not None and new is not None and new > ERROR_GROWTH * max(old, ROUNDING_ERROR):
            return old, new
    return None


class _Judge:
    """Knows how noisy one host's rows are. False alarms are shared out among all `hosts`."""

    def __init__(self, pairs: Sequence[Pair], hosts: int) -> None:
        self._hosts = hosts
        self._on_gpu: dict[Job, list[float]] = defaultdict(list)
        self._on_wall: dict[Job, list[float]] = defaultdict(list)
        for timed in filter(None, map(_timed, pairs)):
            if timed.ratio:
                log_ratios = self._on_wall if timed.on_wall_clock else self._on_gpu
                log_ratios[timed.job].append(log(timed.ratio))
        self._gpu_scatter = drift.scatter(self._on_gpu.values())
        # On the wall clock, jobs that disagree with each other are the best sign of other load.
        pooled = list(chain(*self._on_wall.values()))
        self.wall_drift = drift.WALL_CLOCK.given(drift.scatter([pooled]))

    def _drift(self, on_gpu: drift.Drift, on_wall_clock: bool) -> float:
        return self.wall_drift if on_wall_clock else on_gpu.given(self._gpu_scatter)

    def rows(self, pairs: Sequence[Pair], on_gpu: drift.Drift) -> list[RowVerdict]:
        timings = list(map(_timed, pairs))
        count, verdicts = self._hosts * sum(map(bool, timings)), []
        for pair, timed in zip(pairs, timings, strict=True):
            if timed:
                size = self._drift(on_gpu, timed.on_wall_clock)
                judged: Verdict = drift.judge(timed.before, timed.after, size, count)
                if judged != "slower" and grown_error(pair):
                    judged = "less accurate"
                margin, worst = (
                    drift.margin(size, count),
                    drift.worst(timed.before, timed.after, size),
                )
                verdicts.append(RowVerdict(pair, judged, timed.ratio, margin, worst))
            elif verdict := _untimed_verdict(pair):
                verdicts.append(RowVerdict(pair, verdict))
        return verdicts

    def groups(self) -> list[GroupVerdict]:
        by_job, on_wall_clock = (self._on_gpu, False) if self._on_gpu else (self._on_wall, True)
        size = self._drift(drift.GPU_GROUP, on_wall_clock)
        jobs = {job: each for job, each in by_job.items() if len(each) >= drift.FEWEST_ROWS}

        def verdict(job: Job | None, log_ratios: list[float], among: int) -> GroupVerdict:
            ratio, count = exp(median(log_ratios)), self._hosts * among
            judged = drift.judge_ratio(ratio, size, count)
            return GroupVerdict(job, len(log_ratios), judged, ratio, drift.margin(size, count))

        everything = list(chain(*by_job.values()))
        overall = [verdict(None, everything, 1)] if len(everything) >= drift.FEWEST_ROWS else []
        return overall + [verdict(job, each, len(jobs)) for job, each in jobs.items()]


def judge_host(pairing: Pairing, hosts: int = 1) -> HostComparison:
    judge = _Judge(pairing.pairs, hosts)
    models = [pair for pair in pairing.pairs if pair.row.boundary == WHOLE_MODEL]
    kernels = [pair for pair in pairing.pairs if pair.row.boundary != WHOLE_MODEL]
    rows = judge.rows(models, drift.GPU_MODEL), judge.rows(kernels, drift.GPU_KERNEL)
    calls = list(judge_calls(pairing, judge.wall_drift, hosts))
    return HostComparison(pairing, *rows, judge.groups(), calls)


def _has_common_ground(host: HostComparison) -> bool:
    """A job that B attempted in vain is in common too."""
    pairing = host.pairing
    attempted = any(gap.verdict and gap.attempted for gap in pairing.gaps)
    judged = {each.verdict for each in host.models + host.kernels}
    return pairing.shared_jobs > 0 or attempted or not judged <= {"only in A", "only in B"}


def compare(before: Snapshot, after: Snapshot) -> Comparison:
    matched = match_hosts(before, after)
    hosts = [judge_host(pair_up(before, after, *names), len(matched)) for names in matched]
    if not any(map(_has_common_ground, hosts)):
        examples = {gap.reason: gap.job for host in hosts for gap in host.pairing.gaps}
        reasons = [f"{job}: {reason}" for reason, job in examples.items()][:MOST_REASONS_NAMED]
        raise ConfigError(
            f"{before} and {after} have no measurement in common "
            f"({'; '.join(reasons) or 'no candidate was timed in both'}). "
            "Tune both with the same models, batches, math and cache."
        )
    paired_before, paired_after = zip(*matched, strict=True)
    return Comparison(
        hosts,
        [host for host in before.hosts() if host not in paired_before],
        [host for host in after.hosts() if host not in paired_after],
    )
