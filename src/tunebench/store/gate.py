"""Decides which of a comparison's verdicts fail."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from tunebench.errors import ConfigError
from tunebench.store.call_comparison import CallComparison
from tunebench.store.comparison import Comparison, GroupVerdict, RowVerdict, Verdict, grown_error

REGRESSIONS: tuple[Verdict, ...] = (
    *("broken", "slower", "less accurate", "larger", "missing"),
    "cannot tell",
)


@dataclass(frozen=True)
class Gate:
    threshold: float | None = None
    """The least slowdown that fails, in percent."""
    strict: bool = False
    allow_missing: bool = False

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 <= self.threshold < inf:
            raise ConfigError(f"--threshold is a percentage of 0 or more, not {self.threshold}.")

    def _reaches_threshold(self, ratio: float | None) -> bool:
        return ratio is None or ratio >= 1 + (self.threshold or 0) / 100

    def _is_in_doubt(self, model: RowVerdict) -> bool:
        """Whether a slowdown that would fail has been neither shown nor ruled out."""
        if self.threshold is None:
            return model.verdict == "cannot tell"
        is_open = model.verdict in ("cannot tell", "same", "slower")
        return is_open and self._reaches_threshold(model.worst_ratio)

    def _fault(self, each: RowVerdict | GroupVerdict | CallComparison) -> Verdict | None:
        if each.verdict == "slower" and not self._reaches_threshold(each.ratio):
            is_inaccurate = isinstance(each, RowVerdict) and grown_error(each.pair)
            return "less accurate" if is_inaccurate else None
        return None if each.verdict == "cannot tell" else each.verdict

    def _faults(self, comparison: Comparison) -> Iterator[Verdict | None]:
        yield "missing" if comparison.hosts_only_before else None
        for host in comparison.hosts:
            for judged in (host.kernels, host.groups, host.calls):
                yield from map(self._fault, judged)
            yield from (gap.verdict for gap in host.pairing.gaps)
            # Most kernels are too short to tell in any run, so `strict` is about whole models.
            for model in host.models:
                yield (fault := self._fault(model))
                if self.strict and fault != "slower" and self._is_in_doubt(model):
                    yield "cannot tell"

    def regressions(self, comparison: Comparison) -> list[Verdict]:
        found = set(self._faults(comparison)) - ({"missing"} if self.allow_missing else set())
        return [verdict for verdict in REGRESSIONS if verdict in found]
