import pytest

from tunebench.runtime.ort.choice import OrtChoice


@pytest.fixture(autouse=True)
def _only_our_own(monkeypatch):
    """These test the importer, so ONNX Runtime must not stand in for it unseen."""
    monkeypatch.setattr(OrtChoice, "untuned", lambda *_: None)
