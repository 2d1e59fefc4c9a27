import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunebench.measure.statistics import Summary

SAMPLES = st.lists(st.floats(1e-4, 1e4), min_size=1, max_size=300)


@given(SAMPLES, st.randoms())
def test_a_summary_is_ordered_and_ignores_the_order_of_its_samples(samples, random):
    summary = Summary.of(samples)
    assert (
        min(samples) <= summary.ci_low_ms <= summary.median_ms <= summary.ci_high_ms <= max(samples)
    )
    assert summary.median_ms <= summary.p95_ms <= max(samples)
    assert summary.outliers <= len(samples) / 2
    assert summary == Summary.of(random.sample(samples, len(samples)))


@given(SAMPLES)
def test_median_p95_and_mad_agree_with_numpy(samples):
    summary = Summary.of(samples)
    assert summary.median_ms == pytest.approx(np.median(samples))
    assert summary.p95_ms == np.quantile(samples, 0.95, method="inverted_cdf")
    assert summary.mad_ms == pytest.approx(
        np.median(np.abs(samples - np.median(samples))), abs=1e-9
    )


@pytest.mark.parametrize(
    ("count", "ranks"), [(6, (1, 6)), (10, (2, 9)), (20, (6, 15)), (100, (40, 61))]
)
def test_the_interval_takes_the_textbook_order_statistics(count, ranks):
    summary = Summary.of(range(1, count + 1))
    assert (summary.ci_low_ms, summary.ci_high_ms) == ranks


@pytest.mark.parametrize("count", [6, 15, 60])
def test_the_interval_holds_the_true_median_of_a_skewed_distribution(count):
    trials = np.random.default_rng(count).lognormal(0, 1, (2000, count))
    held = [s.ci_low_ms <= 1 <= s.ci_high_ms for s in map(Summary.of, trials.tolist())]
    assert 0.94 <= np.mean(held) <= 0.985


def test_a_spike_is_counted_and_moves_nothing():
    summary = Summary.of([1.0, 1.001, 0.999] * 10 + [50.0])
    assert (summary.median_ms, summary.outliers, summary.warning) == (1.0, 1, None)


def test_an_unstable_row_is_warned_of_with_its_figure():
    assert Summary.of([0.9, 1.0, 1.1] * 10).warning.startswith("timings vary by 15%")
