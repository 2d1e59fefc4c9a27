"""A ResNet small enough to tune in a moment, and ways to run the product on it."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import polars as pl
from safetensors.numpy import save_file

import tunebench
from tunebench.config.reader import settings_from
from tunebench.files import write_json
from tunebench.measure.supervisor import HeldDevice, supervise
from tunebench.pipeline.jobs.context import in_job_context
from tunebench.pipeline.jobs.preparation import JobSpec
from tunebench.pipeline.launch.start import THIS_MACHINE, begin
from tunebench.pipeline.run import RunFolder
from tunebench.pipeline.scheduling.schedule import Schedule
from tunebench.pipeline.steps import identify, plan
from tunebench.store.rows import Job

IMAGE = 32
RESNET_CONFIG = {"architecture": "resnet"}


def tiny_tensors(seed=0, classes=10):
    rng, tensors = np.random.default_rng(seed), {}
    for conv, norm, shape in [
        ("conv1", "bn1", (8, 3, 7, 7)),
        ("layer1.0.conv1", "layer1.0.bn1", (8, 8, 3, 3)),
        ("layer1.0.conv2", "layer1.0.bn2", (8, 8, 3, 3)),
    ]:
        tensors[f"{conv}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        for part in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{part}"] = rng.uniform(0.5, 1.5, 8)
    tensors |= {"fc.weight": rng.normal(0, 0.3, (classes, 8)), "fc.bias": rng.normal(size=classes)}
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def write_tiny(path, **options):
    """With its config.json beside it."""
    save_file(tiny_tensors(**options), path)
    path.with_name("config.json").write_text(json.dumps(RESNET_CONFIG))
    return path


def images(batch, size=IMAGE):
    return np.random.default_rng(batch).standard_normal((batch, 3, size, size), np.float32)


def tiny_config(folder, **settings):
    """For the CPU, with the quiet-host guard off, unless `settings` say otherwise."""
    weights = folder / "tiny.safetensors"
    if not weights.exists():
        write_tiny(weights)
    model = {"id": "tiny", "source": str(weights), "image_size": IMAGE}
    usual = {"models": [model], "backends": ["cpu"], "max_load": 0, "threads": 1, "ceilings": False}
    return usual | {"results": str(folder / "results")} | settings


def write_config(folder, **settings):
    path = folder / "tunebench.json"
    path.write_text(json.dumps(tiny_config(folder, **settings)))
    return path


def run(*command, cwd=None, **environment):
    options = {"capture_output": True, "text": True, "cwd": cwd, "env": os.environ | environment}
    return subprocess.run(list(map(str, command)), check=False, **options)


def cli(*arguments, **options):
    return run(sys.executable, "-m", "tunebench", *arguments, **options)


def tune(folder, *flags, **settings):
    done = cli("tune", "--config", write_config(folder, **settings), *flags, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def full_report(folder):
    """What `report --all` prints."""
    done = cli("report", "--all", cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pasted(printed):
    """The models that its load lines give."""
    models = []
    for line in printed.splitlines():
        if line.startswith("model = tunebench.load("):
            exec(line, names := {"tunebench": tunebench})
            models.append(names["model"])
    return models


def timings(folder):
    (path,) = (folder / "results").glob("*/timings.parquet")
    return pl.read_parquet(path)


def plan_run(config, base):
    """The schedule of this machine."""
    return begin(settings_from(config, base)).schedules[THIS_MACHINE]


def supervised(do, folder, backend, math="fp32", batch=2, **settings):
    """The rows of `do(context)`, run in a real worker process under the real supervisor."""
    planned = plan_run(tiny_config(folder, backends=[backend], **settings), None).run
    (local,) = planned.local_hosts
    job = Job(local.host.name, "tiny", backend, batch, math)
    spec, card = JobSpec(planned, job, planned.model("tiny")), next(iter(local.cards), None)
    return supervise(
        partial(in_job_context, do, spec), lambda: HeldDevice(card), planned.settings.timeout
    )


def plan_target(folder, begun, target):
    """The schedule of one target of a cluster."""
    here = RunFolder(folder / target)
    write_json(here.root / "request.json", begun.run_of(target))
    identify.main(here)
    plan.main(here)
    return here.read(here.root / "schedule.json", Schedule)
