import pytest


@pytest.fixture(autouse=True)
def _always_our_own(only_our_own):
    """All of these test the importer."""
