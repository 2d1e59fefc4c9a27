"""How a run starts, and what becomes of its folder."""

import os
import time

import pytest
from support.tiny import tune

from tunebench.pipeline.failure import KEEP_LOGS_S, claim_run, prune_runs
from tunebench.pipeline.launch import run_snakemake


def age(*folders):
    for folder in folders:
        os.utime(folder, (time.time() - 2 * KEEP_LOGS_S,) * 2)


def test_only_our_own_runs_are_pruned_once_they_are_over_and_old(tmp_path):
    going = claim_run(tmp_path / "going")
    for name in ("over", "recent", "renamed"):
        os.close(claim_run(tmp_path / name))
    (tmp_path / "renamed").rename(tmp_path / "kept")
    (tmp_path / "theirs").mkdir()
    age(*(tmp_path / name for name in ("going", "over", "kept", "theirs")))

    prune_runs(tmp_path)
    os.close(going)
    assert {path.name for path in tmp_path.iterdir()} == {"going", "recent", "kept", "theirs"}


@pytest.mark.slow
def test_a_tune_needs_no_home_and_leaves_the_users_folders_in_its_cache(tmp_path, monkeypatch):
    (home := tmp_path / "home").touch()  # Not even root can write under a file.
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("TUNEBENCH_CACHE", str(tmp_path))
    (theirs := tmp_path / "runs/experiment").mkdir(parents=True)
    age(theirs)

    tune(tmp_path)
    assert list(theirs.parent.iterdir()) == [theirs]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.write_text("models: [\n"), "not valid YAML"),
        (lambda path: path.write_text("- a list\n"), "must hold `key: value` pairs"),
        (lambda path: path.write_text("batches: [1]\n", "utf-16"), "only UTF-8"),
        (lambda path: path.write_text("batches: [1]\n---\n"), "found another document"),
        (lambda path: path.write_text("batches:\t[1]\n"), "found character '\\t'"),
    ],
)
def test_run_tune_names_a_config_file_that_cannot_be_read(tmp_path, capsys, make, message):
    make(path := tmp_path / "mine.yaml")
    with pytest.raises(SystemExit, match="2"):
        run_snakemake.main(["tune", "--cores", "1", "--configfile", str(path)])
    error = capsys.readouterr().err
    assert message in error
    assert str(path) in error
