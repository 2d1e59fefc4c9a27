import pytest
from support.onnx_cases import check_operator

from tunebench.frontends.onnx.operators import OPERATORS


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.slow
def test_the_node_cases_of_onnx_pass_or_are_declined_by_name(operator, tmp_path):
    check_operator(operator, tmp_path / "case.onnx", "cpu")
