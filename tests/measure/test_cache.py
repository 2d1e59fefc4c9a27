"""What is cached is checked, made again where it is damaged, and kept apart between users."""

import numpy as np
import pytest
from support.tiny import tiny_config

from tunebench.config.reader import settings_from
from tunebench.files import cache_folder, cached
from tunebench.measure.oracle import Oracle
from tunebench.pipeline.run import RunModel

DAMAGE = {
    "zeroed values": lambda path: np.save(path, np.zeros_like(np.load(path))),
    "zeroed file": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "another shape": lambda path: np.save(path, np.ones(3, np.float32)),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-30]),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_reference_is_computed_again(tmp_path, cache, damage):
    graph = RunModel.of(settings_from(tiny_config(tmp_path)).models[0]).open()[1].graph
    right = Oracle.of_model(graph).answer(0)
    (entry,) = cache.rglob("*.npy")
    whole = entry.read_bytes()
    DAMAGE[damage](entry)
    np.testing.assert_array_equal(Oracle.of_model(graph).answer(0), right)
    assert entry.read_bytes() == whole


def test_an_entry_is_made_once_and_counts_only_under_its_own_name():
    assert [cached("a", lambda made=made: made) for made in (b"1\n", b"2")] == [b"1\n", b"1\n"]
    (cache_folder() / "a").rename(cache_folder() / "b")
    assert cached("b", lambda: b"3") == b"3"
