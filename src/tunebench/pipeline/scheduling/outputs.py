"""Where a run writes, and whether it may."""

import os
from itertools import product
from pathlib import Path

from tunebench.errors import ConfigError
from tunebench.files import user_plan_folder
from tunebench.pipeline.run import Run
from tunebench.report.ownership import check_pages, check_plan_file
from tunebench.store.records import budgeted_models, read_budget, read_host


def output_file(run: Run, host: str, model_id: str) -> Path | None:
    """Where `output` puts this plan."""
    if not (output := run.settings.output):
        return None
    path = Path(output)
    if run.hosts_at_most > 1:
        return path / host / f"{model_id}.json"
    is_folder = output.endswith("/") or os.path.isdir(path) or path == user_plan_folder()  # noqa: PTH112
    return path / f"{model_id}.json" if is_folder or len(run.settings.ids) > 1 else path


def check_destinations(run: Run) -> None:
    """Whatever would keep the run from publishing stops it before any work."""
    if run.store.root.is_file():
        raise ConfigError(f"The results folder {run.settings.results} is a file. Choose another.")
    check_pages(run.store, [local.host for local in run.local_hosts])
    for local, model_id in product(run.local_hosts, sorted(run.settings.ids)):
        if path := output_file(run, local.host.name, model_id):
            if file := next(filter(os.path.isfile, path.parents), None):
                raise ConfigError(f"The output must be a folder here, and {file} is a file.")
            check_plan_file(path)

    # Publishing reads every host's records, and these raise if one is lost.
    ours = {local.host.name for local in run.local_hosts}
    for host in run.store.hosts():
        if host not in ours:
            read_host(run.store, host)
        for model in budgeted_models(run.store, host):
            if host not in ours or not run.sets_budget(run.local_host(host), model):
                read_budget(run.store, host, model)
