import os

import pytest
from hypothesis import settings

from tunebench.devices.cards import usable_cards
from tunebench.errors import NoUsableGpuError

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    try:
        usable_cards()
    except NoUsableGpuError as error:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {error}"))


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Keep the tests out of the user's cache, plans and locks."""
    with pytest.MonkeyPatch.context() as patch:
        if "TUNEBENCH_CACHE" not in os.environ:
            patch.setenv("TUNEBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TUNEBENCH_LOCKS", str(tmp_path_factory.mktemp("locks")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.delenv("TUNEBENCH_PLAN", raising=False)
        yield
