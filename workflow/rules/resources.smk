# What each job asks of the scheduler, here or on a cluster.

from tunebench.store.rows import Job
from tunebench.pipeline.cluster.submissions import RESOURCES, bundles, needs_a_gpu, resources

# A GPU job mostly waits: for its card, or for the card's work. So on this machine it counts for a
# place in a short queue and for no core, which lets the next jobs get ready while one holds the card.
# Fetching mostly waits too, and takes the same places.
queue_length = sum(schedule.queue_length for schedule in begun.schedules.values())
QUEUED = int(queue_length > 0)
if QUEUED and "gpu_queue" not in workflow.global_resources:
    workflow.register_resource("gpu_queue", queue_length)


def its_job(backend=None, math=None):
    return lambda w: [Job.of(w.host, w.model, backend or w.backend, int(w.batch), math or w.math)]


def its_key(backend=None, math=None):
    return lambda w: its_job(backend, math)(w)[0].key


def its_bundle(w):
    return bundles(schedule_of(w.target), begun.kind(w.target), w.stage, w.host)[int(w.index)]


def every_model(w):
    """For each, the job that needs the most memory."""
    schedule = schedule_of(w.target)
    by_size = sorted(schedule.due, key=lambda job: schedule.footprints[job.key].ram_bytes)
    return list({job.model: job for job in by_size}.values())


def on_a_node(jobs=lambda wildcards: [], gpu=True):
    """The resources of a rule that a cluster runs. There are none on this machine."""

    def resource(name):
        def value(wildcards, attempt):
            target = wildcards.target
            footprints = [schedule_of(target).footprints[job.key] for job in jobs(wildcards)]
            card = gpu and needs_a_gpu(begun.run_of(target))
            return resources(begun.kind(target), card, footprints, attempt)[name]

        return value

    # One that no target sets is left out, since even None would override a profile's default.
    asked = [resources(kind, True, (), 1) for kind in begun.settings.targets]
    return {n: resource(n) for n in RESOURCES if any(each[n] is not None for each in asked)}
