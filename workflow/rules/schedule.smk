# Measurements live in the results folder, which is no rule's output, since Snakemake deletes
# outputs before a job starts. Each start compares that folder with the config, and only the jobs
# that are due enter the DAG. Their outputs are small receipts in a folder of this run's own.

import sys

from tunebench.pipeline.start import announce_failure, is_news, start

logger.addFilter(is_news)
schedule = start(config, workflow.overwrite_configfiles)

RUN = f".tunebench/{schedule.run.id}"
STEP = [sys.executable, "-m", "tunebench.pipeline", RUN]
# Snakemake sets these to a rule's threads, and OpenMP complains of zero.
DEVICE_STEP = ["env", "OMP_NUM_THREADS=1", "MKL_NUM_THREADS=1", *STEP]

# A GPU job mostly waits: for its card, or for the card's work. So here it counts for a place in
# a short queue and for no core, which lets the next jobs get ready while one holds the card.
queued = workflow.local_exec and any(station.cards for station in schedule.run.stations)
if queued and "gpu_queue" not in workflow.global_resources:
    workflow.register_resource("gpu_queue", schedule.queue_length)


wildcard_constraints:
    host="[^/]+",
    model="[^/]+",
    backend="[^/]+",
    batch=r"\d+",


onerror:
    announce_failure(RUN)


def queue_places(wildcards):
    return int(queued and bool(schedule.run.station(wildcards.host).cards))


def device_threads(wildcards):
    return 1 - queue_places(wildcards)


def fetched(wildcards):
    return [f"{RUN}/fetch/{model}.json" for model in schedule.models]


def compiled(wildcards):
    return [f"{RUN}/compile/{host}.json" for host in schedule.hosts]


def measured(wildcards):
    jobs = [job for job in schedule.measurements if job.host == wildcards.host]
    return [f"{RUN}/measure/{job.key}.json" for job in jobs]


def compared(wildcards):
    """All else that the report waits for: the peers, the mixed plans and the ceilings."""
    return [
        *(f"{RUN}/measure/{job.key}.json" for job in schedule.comparisons),
        *(f"{RUN}/mix/{job.key}.json" for job in schedule.mixes),
        *(f"{RUN}/ceilings/{host}.json" for host in schedule.without_ceilings),
    ]


def confirmed_for_mixing(wildcards):
    place = wildcards.host, wildcards.model, int(wildcards.batch)
    jobs = [job for job in schedule.confirmations if (job.host, job.model, job.batch) == place]
    return [f"{RUN}/confirm/{job.key}.json" for job in jobs]


def confirmed(wildcards):
    return [f"{RUN}/confirm/{job.key}.json" for job in schedule.confirmations]


def final_targets(wildcards):
    published = schedule.run.store.root / "RESULTS.md"
    return f"{RUN}/report.json" if schedule.publish else str(published)
