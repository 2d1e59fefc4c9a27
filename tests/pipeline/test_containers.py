"""Other users, with no name and no home. Acting as one takes root."""

import os
import shutil
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tunebench.devices.lease import is_leased, lease
from tunebench.errors import StorageError
from tunebench.files import cache_folder, cached, user_plan_folder
from tunebench.frontends.sources.hub import HubSource
from tunebench.pipeline.launch import launcher

ANN, BOB = 61001, 61002
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")


@contextmanager
def acting_as(uid):
    os.setresuid(uid, uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@pytest.fixture
def public(monkeypatch):
    """Like /tmp. Pytest's own folders let no other user in."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o1777)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TUNEBENCH_CACHE", str(folder / "cache"))
    monkeypatch.setenv("TUNEBENCH_LOCKS", str(folder / "locks"))
    for name in ("HOME", "XDG_CACHE_HOME", "HF_HOME", "LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    yield folder
    shutil.rmtree(folder)


@needs_root
@pytest.mark.parametrize("mode", [None, 0o777, 0o1777])
def test_users_of_one_cache_each_keep_their_entries_and_trust_no_others(public, mode):
    if mode:
        (public / "cache").mkdir()
        (public / "cache").chmod(mode)
    for uid in (ANN, BOB):
        with acting_as(uid):
            own = str(uid).encode()
            assert [cached("kernels/k", lambda x=x: x) for x in (own, b"again")] == [own, own]
            assert cache_folder().is_relative_to(public / "cache" if mode else public)
            assert launcher._working_folder()[0].is_relative_to(cache_folder())


@needs_root
def test_a_folder_that_another_user_made_in_our_name_is_not_used(public):
    (public / "cache").mkdir()
    (public / "cache").chmod(0o1777)
    with acting_as(ANN):
        (public / f"cache/user-{BOB}").mkdir()
        (public / f"cache/user-{BOB}").chmod(0o777)
    with acting_as(BOB):
        assert cache_folder().stat().st_uid == BOB


@needs_root
def test_what_root_cached_while_building_an_image_serves_every_user(public):
    cached("kernels/k", lambda: b"root's")
    with acting_as(ANN):
        assert cached("kernels/k", lambda: b"again") == b"root's"


@needs_root
def test_a_user_with_no_name_and_no_home_is_given_both_for_snakemake(public, monkeypatch):
    monkeypatch.delenv("XDG_CONFIG_HOME")
    with acting_as(ANN):
        environment = launcher._environment(())
        assert (environment["USER"], environment["HOME"]) == (str(ANN), str(public / "cache"))
        assert not user_plan_folder().exists()


@needs_root
def test_a_home_that_cannot_be_entered_holds_no_plans_and_no_downloads(public, monkeypatch):
    (public / "home").mkdir(0o700)
    monkeypatch.setenv("HOME", str(public / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert HubSource.parse("hf://some/model").snapshot and "HF_HOME" not in os.environ
    with acting_as(ANN):
        assert not user_plan_folder().exists()
        assert HubSource.parse("hf://some/model").snapshot
        assert Path(os.environ["HF_HOME"]).parent == cache_folder()


@needs_root
def test_users_share_the_locks(public):
    with acting_as(ANN), lease([]):
        os.setresuid(0, 0, 0)
        with acting_as(BOB):
            assert is_leased(None)
    with acting_as(BOB), lease([]):
        assert is_leased(None)
    assert stat.S_IMODE((public / "locks").stat().st_mode) == 0o1777


@pytest.mark.parametrize("mode", [0o700, 0o1777])
def test_a_lock_folder_that_was_there_keeps_its_mode(public, mode):
    (public / "locks").mkdir()
    (public / "locks").chmod(mode)
    with lease([]):
        assert stat.S_IMODE((public / "locks").stat().st_mode) == mode


def test_a_link_in_a_locks_place_is_refused_and_its_file_is_left_alone(public):
    (notes := public / "notes").write_text("mine")
    (public / "locks").mkdir()
    (public / "locks/cpu.lock").symlink_to(notes)
    with pytest.raises(StorageError, match=r"cpu\.lock: it is a link"):
        is_leased(None)
    assert notes.read_text() == "mine"
