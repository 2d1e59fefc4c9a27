import os

import pytest
from hypothesis import settings
from support.doubles.emulator import EmulatedGpu, needs_the_emulator

from tunebench.cores import usable_cores
from tunebench.devices.cards import usable_cards
from tunebench.devices.opening import open_device
from tunebench.errors import NoUsableGpuError
from tunebench.frontends.checkpoints.open_file import OpenFile

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def why_no_gpu():
    try:
        usable_cards()
    except NoUsableGpuError as error:
        return str(error)
    return None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """GPU tests need the card to themselves, so with one everything takes turns."""
    return 2 if why_no_gpu() and usable_cores() > 1 else 0


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    reason = why_no_gpu()
    for item in items:
        if reason and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))
        if config.pluginmanager.hasplugin("xdist") and shares_a_fixture(item):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def shares_a_fixture(item):
    """With others of its file, which then go to one worker so that it is built once."""
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return any(each[-1].scope == "module" for each in definitions)


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Keep the tests out of the user's cache, plans and locks."""
    with pytest.MonkeyPatch.context() as patch:
        if "TUNEBENCH_CACHE" not in os.environ:
            # Workers share one, so that a kernel is compiled once.
            base = tmp_path_factory.getbasetemp()
            root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
            patch.setenv("TUNEBENCH_CACHE", str(root / "cache"))
        patch.setenv("TUNEBENCH_LOCKS", str(tmp_path_factory.mktemp("locks")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.delenv("TUNEBENCH_PLAN", raising=False)
        yield


@pytest.fixture
def only_our_own(monkeypatch):
    """Keeps ONNX Runtime from standing in, unseen, for a file that the importer declines."""
    monkeypatch.setattr("tunebench.runtime.ort.choice.OrtChoice.untuned", lambda *_: None)


@pytest.fixture
def without_torch(monkeypatch):
    """Where the `torch` extra is installed, what is not implemented would be exported instead."""
    monkeypatch.setattr("tunebench.frontends.pytorch.libraries.find_spec", lambda _: None)


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of a weights file."""
    sizes, read = [], OpenFile.read
    monkeypatch.setattr(OpenFile, "read", lambda file, at, n: sizes.append(n) or read(file, at, n))
    return sizes


@pytest.fixture(
    params=[
        pytest.param("emulator", marks=needs_the_emulator),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def gpu(request):
    """The emulator, and then a real card."""
    if request.param == "emulator":
        return EmulatedGpu()
    return open_device(usable_cards()[0])
