"""These compare with the models' own implementations. They need the `upstream` extra."""

import pytest


@pytest.fixture(
    params=["cpu", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("cuda", "library"))]
)
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield
