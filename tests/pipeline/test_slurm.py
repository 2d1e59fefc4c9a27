"""The real workflow, through the shipped profile, on a real Slurm of two nodes.

The part that talks to Slurm is this same file, run as a program in Slurm's private namespaces.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import DOUBLES, ROOT
from support.tiny import run, write_config

from tunebench.store.checksums import is_published
from tunebench.store.folder import Store

PRIVATE = "unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"
TARGETS = [
    {"name": "one", "label": "a", "constraint": "first", "partition": "main", "cpus": 1},
    {"name": "two", "label": "b", "constraint": "second", "cpus": 1, "jobs_per_submission": 2},
    # Slurm gives it a GPU that has no driver, which makes it a dead target.
    {"name": "dead", "gpu_type": "h200-nvl", "backends": ["cuda"], "cpus": 1, "max_minutes": 2},
]


def lacking():
    if missing := [
        name for name in ("slurmctld", "slurmd", "munged", "ip") if not shutil.which(name)
    ]:
        return f"needs {missing[0]}; Debian has it in slurm-wlm, munge and iproute2"
    if not find_spec("snakemake_executor_plugin_slurm"):
        return "needs the `cluster` extra"
    return run(*PRIVATE, "true").returncode and "needs the right to make namespaces"


def submitted():
    lines = run("scontrol", "show", "jobs", "--oneliner").stdout.splitlines()
    return [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines if "JobId" in line]


def submit(folder, config, profile, *flags):
    command = [sys.executable, "-m", "snakemake", "tune", "--profile", f"profiles/{profile}"]
    command += [
        "--directory",
        folder,
        "--configfile",
        config,
        "--seconds-between-status-checks",
        "1",
    ]
    log = (folder / "snakemake.log").open("a")
    return subprocess.Popen([*command, *flags], cwd=ROOT, stdout=log, stderr=log)


def shards(folder):
    return sorted(str(path) for path in folder.glob("results/*/shards/*/*/*/*.parquet"))


def scenario(folder):
    """A run in which one job is cancelled, the same again, and then one through cluster-generic."""
    config, seen = write_config(folder, targets=TARGETS, batches=[1, 2]), {}
    quickly = "--retries", "0", "--slurm-init-seconds-before-status-checks", "1"
    first, victims = submit(folder, config, "slurm", *quickly), []
    while not victims and first.poll() is None:
        victims = [job for job in submitted() if re.match("rule_measure.*one", job["Comment"])]
        time.sleep(0.1)
    run("scancel", *(job["JobId"] for job in victims[:1]))
    seen["first"] = first.wait(), shards(folder), submitted()
    seen["reports"] = [path.parent.name[-1] for path in folder.glob("results/*/report.html")]
    seen["second"] = submit(folder, config, "slurm", *quickly).wait(), shards(folder), submitted()

    config = write_config(folder, targets=TARGETS[:1], batches=[1, 2])
    seen["generic"] = submit(folder, config, "cluster-generic").wait(), shards(folder), submitted()
    (folder / "seen.json").write_text(json.dumps(seen))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := lacking():
        pytest.skip(reason)
    folder, path = tmp_path_factory.mktemp("slurm"), os.pathsep.join(sys.path)
    script = DOUBLES / "slurm.sh"
    inside = "bash", script, folder / "slurm", sys.executable, __file__, folder
    done = run("timeout", "--signal", "KILL", 600, *PRIVATE, *inside, PYTHONPATH=path)
    assert done.returncode == 0, done.stdout + done.stderr
    print((folder / "snakemake.log").read_text())
    return folder, json.loads((folder / "seen.json").read_text())


def named(jobs, pattern):
    return [job for job in jobs if re.match(f"rule_{pattern}", job.get("Comment", ""))]


def test_a_cancelled_job_loses_only_itself_and_a_dead_target_blocks_no_report(cluster):
    _, seen = cluster
    status, kept, jobs = seen["first"]
    assert status != 0
    assert sorted(job["JobState"] for job in named(jobs, "measure")) == ["CANCELLED", "COMPLETED"]
    assert (len(kept), seen["reports"]) == (1 + 4, ["b"])


def test_the_same_command_does_only_what_is_missing(cluster):
    folder, seen = cluster
    (_, before, earlier), (_, after, jobs) = seen["first"], seen["second"]
    assert set(before) < set(after)
    assert (len(after), len(named(jobs, "measure")) - len(named(earlier, "measure"))) == (8, 1)

    store = Store(folder / "results")
    assert [host[-2:] for host in store.hosts()] == ["_a", "_b"]
    for host in store.hosts():
        assert is_published(store, host)
        assert store.plan_path(host, "tiny").exists()
        assert host in (store.root / "index.html").read_text()


def test_each_job_runs_on_its_kind_of_node_and_short_ones_share_a_submission(cluster):
    jobs = cluster[1]["second"][2]
    finished = [job for job in jobs if job["JobState"] == "COMPLETED"]
    assert {job["NodeList"] for job in named(finished, "(measure|confirm)")} == {"one"}
    assert [job["NodeList"] for job in named(jobs, "bundle")] == ["two"] * 2
    assert not any("TresPerNode" in job for job in finished)


def test_a_gpu_job_runs_once_with_one_gpu_of_its_type(cluster):
    folder, seen = cluster
    (job,) = named(seen["first"][2], "identify.*dead")
    assert (job["NodeList"], job["NumTasks"], job["TimeLimit"]) == ("two", "1", "00:02:00")
    assert job["TresPerNode"].endswith("gpu:h200-nvl:1")
    assert "On target dead: No NVIDIA driver" in (folder / "snakemake.log").read_text()


def test_cluster_generic_probes_the_target_and_finds_it_up_to_date(cluster):
    (_, before, earlier), (status, after, jobs) = cluster[1]["second"], cluster[1]["generic"]
    assert (status, after, len(jobs)) == (0, before, len(earlier) + 1)


if __name__ == "__main__":
    scenario(Path(sys.argv[1]))
