# Measurements live in the results folder, which is no rule's output, since Snakemake deletes
# outputs before a job starts. Each start compares that folder with the config, and only the jobs
# that are due enter the DAG. Their outputs are small receipts in a folder of this run's own.

import sys

from tunebench.pipeline.start import announce_failure, is_news, start

logger.addFilter(is_news)
schedule = start(config, workflow.overwrite_configfiles)

RUN = f".tunebench/{schedule.run.id}"
STEP = [sys.executable, "-m", "tunebench.pipeline", RUN]


wildcard_constraints:
    host="[^/]+",
    model="[^/]+",
    backend="[^/]+",
    batch=r"\d+",


onerror:
    announce_failure(RUN)


def fetched(wildcards):
    return [f"{RUN}/fetch/{model}.json" for model in schedule.models]


def compiled(wildcards):
    return [f"{RUN}/compile/{host}.json" for host in schedule.hosts]


def measured(wildcards):
    jobs = [job for job in schedule.measurements if job.host == wildcards.host]
    return [f"{RUN}/measure/{job.key}.json" for job in jobs]


def confirmed(wildcards):
    return [f"{RUN}/confirm/{job.key}.json" for job in schedule.confirmations]


def final_targets(wildcards):
    published = schedule.run.store.root / "RESULTS.md"
    return f"{RUN}/report.json" if schedule.publish else str(published)
