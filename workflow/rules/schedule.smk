# Measurements live in the results folder, which is no rule's output, since Snakemake deletes
# outputs before a job starts. Each start compares that folder with the config, and only the jobs
# that are due enter the DAG. Their outputs are small receipts in a folder of this start's own.
#
# A target is this machine, or one kind of node of a cluster. Each has a DAG that waits for no other.

import sys

from tunebench.pipeline.run import RunFolder
from tunebench.pipeline.launch.start import RUN_VARIABLE, announce_failure, is_news, start
from tunebench.pipeline.cluster.submissions import receipts

logger.addFilter(is_news)
# As a module, it is handed its config as values, and the importer's files are not ours to read.
is_module = workflow.modifier.base_snakefile is not None
begun = start(
    config,
    files=[] if is_module else [*workflow.configfiles, *workflow.overwrite_configfiles],
    flags=workflow.config_settings.config,
    submits=not workflow.local_exec,
    submitted=workflow.remote_exec,
)

RUN = f"{begun.folder}/{{target}}"
PIPELINE = [sys.executable, "-m", "tunebench.pipeline"]
STEP = [*PIPELINE, RUN]
# Snakemake sets these to a rule's threads, and OpenMP complains of zero.
QUEUED_STEP = ["env", "OMP_NUM_THREADS=1", "MKL_NUM_THREADS=1", *STEP]


envvars:
    RUN_VARIABLE,


wildcard_constraints:
    target="[^/]+",
    host="[^/]+",
    model="[^/]+",
    backend="[^/]+",
    batch=r"\d+",


onerror:
    announce_failure(begun.folder)


def schedule_of(target):
    # A submitted job comes after its target's plan, and does not have that in its DAG.
    return begun.schedule(
        target, lambda: workflow.remote_exec or checkpoints.plan.get(target=target)
    )


def fetched(wildcards):
    models = schedule_of(wildcards.target).models
    return [f"{RUN.format(**wildcards)}/fetch/{model}.json" for model in models]


def compiled(wildcards):
    """For every host, so that no compiler runs beside a measurement."""
    hosts = schedule_of(wildcards.target).hosts
    return [f"{RUN.format(**wildcards)}/compile/{host}.done" for host in hosts]


def done(stage):
    """The due jobs of one stage: on the rule's host if it has one, and else on every host."""

    def inputs(wildcards):
        target, schedule = wildcards.target, schedule_of(wildcards.target)
        hosts = [wildcards.host] if "host" in wildcards.keys() else schedule.hosts
        folder = RunFolder(begun.folder / target)
        return receipts(schedule, begun.kind(target), folder, stage, hosts)

    return inputs


def ceilings_known(wildcards):
    hosts = schedule_of(wildcards.target).without_ceilings
    return [f"{RUN.format(**wildcards)}/ceilings/{host}.done" for host in hosts]


def final_targets(wildcards):
    if begun.settings.targets:
        return f"{begun.folder}/verdict.done"
    ((target, schedule),) = begun.schedules.items()
    published = schedule.run.store.root / "RESULTS.md"
    if schedule.publish:
        return f"{begun.folder}/{target}/report.json"
    return [] if "{" in str(published) else str(published)  # A brace would be read as a wildcard.


def before_its_stage(wildcards):
    if wildcards.stage == "confirm":
        return f"{RUN.format(**wildcards)}/select/{wildcards.host}.json"
    return compiled(wildcards) + (done("confirm")(wildcards) if wildcards.stage == "mix" else [])


def its_report(wildcards):
    publish = schedule_of(wildcards.target).publish
    return [f"{RUN.format(**wildcards)}/report.json"] if publish else []
