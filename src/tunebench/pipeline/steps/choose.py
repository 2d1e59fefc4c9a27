"""The steps between measuring and confirming: aggregate and select."""

import io

import polars as pl

from tunebench.files import write_atomically, write_json
from tunebench.pipeline.run import RunFolder
from tunebench.pipeline.scheduling.due import evidence_for
from tunebench.pipeline.scheduling.model_jobs import read_model_jobs
from tunebench.store.current import CurrentView
from tunebench.store.rows import PLAN_BACKEND
from tunebench.tuning.confirmation import entry_of
from tunebench.tuning.shortlist import shortlist_of


def aggregate_step(folder: RunFolder, host: str) -> None:
    table = io.BytesIO()
    CurrentView(folder.run.store, host).rows().write_parquet(table)
    write_atomically(folder.output("aggregate", host, "parquet"), table.getvalue())


def select_step(folder: RunFolder, host: str) -> None:
    run, shortlists = folder.run, {}
    rows = pl.read_parquet(folder.output("aggregate", host, "parquet"))
    surveys = [
        read_model_jobs(folder, path.stem) for path in (folder.root / "fetch").glob("*.json")
    ]
    for request in (request for found in surveys if found for request in found.requests):
        job = request.job
        if (job.host, job.backend) == (host, PLAN_BACKEND) and not request.impossible:
            history = run.store.history(job)
            same_model = history.fingerprint.get("model") == request.fingerprint["model"]
            last = entry_of(history.good) if history.good and same_model else None
            own = rows.filter(model=job.model, batch=job.batch, math=job.math)
            shortlists[job.key] = shortlist_of(own, evidence_for(request, run), last)
    write_json(folder.output("select", host), shortlists)
