"""How a score is taken apart, and that the kernels put it together again."""

import numpy as np
import pytest
from support.boundaries import (
    BOUNDARIES,
    assert_all_right,
    faults,
    one_of_each_technique,
    windowed_attention,
)
from support.doubles.emulator import EmulatedGpu, needs_the_emulator

from tunebench.backends.cuda import CudaBackend, score_parts


def parts_of(boundary, tile_keys=64):
    defines = score_parts.scoring(boundary.op, boundary.problem(2, "fp16"), tile_keys).defines
    return {"SCORE", "KEY_BIAS", "TABLE"} & set(defines), defines["TERMS"]


def test_constant_biases_share_one_table_and_a_padding_mask_is_read_once_a_key():
    boundary = windowed_attention(2, 3, 20, 16, by_window=True, masked=True)
    assert parts_of(boundary) == ({"TABLE", "KEY_BIAS"}, 2)
    assert parts_of(boundary, tile_keys=None) == ({"SCORE", "KEY_BIAS"}, 3)


def test_a_score_that_is_not_a_sum_is_left_whole():
    assert parts_of(BOUNDARIES["strided attention"]()) == ({"SCORE"}, 3)


def test_a_negative_scale_is_applied_before_the_peak_is_sought():
    assert parts_of(windowed_attention(1, 1, 20, 16, by_head=False)) == (set(), 0)
    assert parts_of(windowed_attention(1, 1, 20, 16, scale=-0.5, by_head=False)) == ({"SCORE"}, 0)


def test_biases_whose_sum_would_be_huge_stay_apart(monkeypatch):
    monkeypatch.setattr(score_parts, "LARGEST_TABLE", 3 * 32 * 64)
    assert parts_of(windowed_attention(2, 3, 20, 16)) == ({"TABLE"}, 1)
    assert parts_of(windowed_attention(2, 3, 20, 16, by_window=True)) == ({"SCORE"}, 2)


@needs_the_emulator
@pytest.mark.parametrize("hidden", [-100.0, np.finfo(np.float32).min, -np.inf])
def test_a_constant_mask_may_hide_a_querys_whole_first_tile(hidden):
    boundary = windowed_attention(1, 1, 70, 16)
    boundary.weights["w0"] = np.where(np.tri(70, k=-1).ravel(), hidden, boundary.weights["w0"])
    backend = CudaBackend(EmulatedGpu())
    assert_all_right(faults(backend, boundary, 1, "fp16", one_of_each_technique))
