import pytest
from onnx_cases import check_operator

from tunebench.models.onnx.operators import OPERATORS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_node_cases_of_onnx_on_our_kernels(operator, tmp_path):
    check_operator(operator, tmp_path / "case.onnx", "cuda")
