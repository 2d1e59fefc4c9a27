"""Names each boundary's finalists across backends, for `confirm` to time again."""

import polars as pl

from tunebench.files import write_json
from tunebench.frontends.network import Workload
from tunebench.pipeline.run import RunFolder
from tunebench.pipeline.scheduling.due import evidence_for
from tunebench.pipeline.scheduling.model_jobs import fetched_models
from tunebench.store.rows import PLAN_BACKEND
from tunebench.tuning.confirmation import entry_of
from tunebench.tuning.shortlist import shortlist_of


def main(folder: RunFolder, host: str) -> None:
    run, shortlists = folder.run, {}
    rows = pl.read_parquet(folder.output("aggregate", host, "parquet"))
    for request in (r for found in fetched_models(folder) if found for r in found.requests):
        job = request.job
        if (job.host, job.backend) == (host, PLAN_BACKEND) and not request.impossible:
            history = run.store.history(job)
            same_model = history.fingerprint.get("model") == request.fingerprint["model"]
            last = entry_of(history.good) if history.good and same_model else None
            own = rows.filter(model=job.model, batch=job.batch, math=job.math)
            is_step = bool(Workload.from_label(run.model(job.model).workload).generated_tokens)
            shortlists[job.key] = shortlist_of(own, evidence_for(request, run), last, is_step)
    write_json(folder.output("select", host), shortlists)
