"""Summaries of timing samples that assume nothing about their distribution."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil, comb
from statistics import median

CONFIDENCE = 0.95
OUTLIER_SIGMAS = 3.5
SIGMAS_PER_MAD = 1.4826
UNSTABLE_SPREAD = 0.05


@cache
def _trim(count: int) -> int:
    """How many samples at each end lie outside the median's confidence interval.

    The number of samples below the true median is binomial. Under six samples even the whole
    range falls short of the confidence, and is given all the same.
    """
    tail, trimmed = 1, 0
    while 2 * (tail + comb(count, trimmed + 1)) / 2**count <= 1 - CONFIDENCE:
        trimmed += 1
        tail += comb(count, trimmed)
    return trimmed


@dataclass(frozen=True)
class Summary:
    median_ms: float
    ci_low_ms: float
    ci_high_ms: float
    p95_ms: float
    mad_ms: float
    outliers: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Summary":
        ordered, middle = sorted(samples), median(samples)
        deviations = [abs(sample - middle) for sample in ordered]
        mad = median(deviations)
        # Timers tick coarsely, so the MAD can be zero. Nothing within 1% is an outlier.
        fence = max(OUTLIER_SIGMAS * SIGMAS_PER_MAD * mad, 0.01 * middle)
        return cls(
            median_ms=middle,
            ci_low_ms=ordered[_trim(len(ordered))],
            ci_high_ms=ordered[-1 - _trim(len(ordered))],
            p95_ms=ordered[ceil(0.95 * len(ordered)) - 1],
            mad_ms=mad,
            outliers=sum(deviation > fence for deviation in deviations),
        )

    def rates(self, nbytes: int | None, flops: int | None) -> tuple[float | None, float | None]:
        """GiB/s and TFLOP/s."""
        seconds = self.median_ms / 1e3
        return (
            nbytes / seconds / 2**30 if nbytes and seconds else None,
            flops / seconds / 1e12 if flops and seconds else None,
        )

    @property
    def half_width_ms(self) -> float:
        return (self.ci_high_ms - self.ci_low_ms) / 2

    @property
    def warning(self) -> str | None:
        spread = SIGMAS_PER_MAD * self.mad_ms
        if self.median_ms > 0 and spread > UNSTABLE_SPREAD * self.median_ms:
            return f"timings vary by {spread / self.median_ms:.0%}; look for other load on the host"
        return None
