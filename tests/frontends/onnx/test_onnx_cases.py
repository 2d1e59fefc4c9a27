import pytest
from support.doubles.emulator import needs_the_emulator
from support.onnx_cases import check_operator

from tunebench.frontends.onnx.operators import (
    OPERATORS,
    attention,
    fourier,
    grid_sample,
    pooling,
    quantised,
    recurrent,
)

ON_THE_EMULATOR = attention, fourier, grid_sample, pooling, quantised, recurrent


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.slow
def test_the_node_cases_of_onnx_pass_or_are_declined_by_name(operator, tmp_path):
    check_operator(operator, tmp_path / "case.onnx", "cpu")


@pytest.mark.parametrize(
    "operator",
    [
        *(name for family in ON_THE_EMULATOR for name in family.OPERATORS),
        *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan", "Shrink"),
        *("Col2Im", "CenterCropPad", "EyeLike", "Expm1", "Log1p", "MeanVarianceNormalization"),
    ],
)
@pytest.mark.slow
@needs_the_emulator
def test_a_node_case_passes_on_our_kernels(operator, tmp_path):
    check_operator(operator, tmp_path / "case.onnx", "emulator", most=1)
