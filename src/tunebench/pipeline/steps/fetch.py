"""Downloads a model, checks its tensors, and fingerprints its jobs."""

from dataclasses import replace

from tunebench.errors import ConfigError, SourceMissingError
from tunebench.files import write_json
from tunebench.names import tokens_in
from tunebench.pipeline.run import RunFolder
from tunebench.pipeline.scheduling.model_jobs import model_jobs
from tunebench.pipeline.scheduling.models import downloaded, skip_absent
from tunebench.pipeline.scheduling.recording import absence_shards, record_requests


def main(folder: RunFolder, name: str) -> None:
    run, scheduled = folder.run, folder.run.model(name)
    # A model comes here once for each workload.
    is_first = scheduled is next(each for each in run.models if each.id == scheduled.id)
    model = replace(scheduled, source=downloaded(scheduled.source, announce=is_first))
    try:
        found = model_jobs(model, run)
    except SourceMissingError as error:
        skip_absent(model, run, error)
        for shard in absence_shards(run, model.id) if is_first else ():
            run.store.add(shard)
        write_json(folder.output("fetch", name), None)
        return
    if model.is_gguf != scheduled.is_gguf or (
        tokens_in(found.model.workload) and not model.workload
    ):
        raise ConfigError(
            f"Only its download showed {model.source.name} to be a decoder. Run again."
        )
    record_requests(run, found)
    write_json(folder.output("fetch", name), found)
