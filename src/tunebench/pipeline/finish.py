"""The last step: judge the run, publish its results, and say where they went."""

import shutil
from itertools import product
from pathlib import Path

from filelock import FileLock

from tunebench.errors import NothingSucceededError
from tunebench.files import user_plan_folder, write_json
from tunebench.ledger.records import read_budget, write_budget
from tunebench.output import say
from tunebench.pipeline.run import Receipt, Run, RunFolder
from tunebench.pipeline.survey import read_survey
from tunebench.report.publish import publish
from tunebench.report.terminal import print_results
from tunebench.settings import Budget, Settings
from tunebench.tuning.plan import Plan
from tunebench.tuning.plans import plan_files


def _setback(folder: RunFolder) -> str | None:
    """Why the run came to nothing, if it did."""
    fetched = [model for model in folder.run.models if folder.output("fetch", model).exists()]
    if len(fetched) == len(folder.run.models) and not any(read_survey(folder, m) for m in fetched):
        return "every model's weights are absent."
    receipts = [folder.read(path, Receipt) for path in folder.receipts()]
    if any(receipt.outcome == "ok" for receipt in receipts):
        return None
    return next((each.reason for each in receipts if each.outcome in ("skipped", "failed")), None)


def _export(plan: Plan, settings: Settings, hosts: int) -> Path:
    assert settings.output
    path = Path(settings.output)
    is_folder = settings.output.endswith("/") or path.is_dir() or path == user_plan_folder()
    if hosts > 1:
        path = path / plan.host.name / f"{plan.model.id}.json"
    elif is_folder or len(settings.ids) > 1:
        path /= f"{plan.model.id}.json"
    write_json(path, plan)
    return path


def _store_budget(run: Run) -> None:
    for station, model in product(run.stations, run.models):
        if not run.sets_budget(station, model):
            continue
        if read_budget(run.store, station.host.name, model) != run.settings.budget == Budget():
            say(f"{model} was last tuned under a budget. This run has none, so that is dropped.")
        write_budget(run.store, station.host.name, model, run.settings.budget)


def report_step(folder: RunFolder) -> None:
    run, settings = folder.run, folder.run.settings
    models = [model.full_name for model in settings.models]
    try:
        if setback := _setback(folder):
            raise NothingSucceededError(
                "Every due job was skipped or failed, so the plans and reports are unchanged. "
                f"The first: {setback}"
            )
        _store_budget(run)
        # Targets finish at different times, and each rewrites the index of all.
        with FileLock(folder.root.parent / ".publishing"):
            published = publish(run.store, [station.host.name for station in run.stations])
        for results in published:
            print_results(results, models)
            say("")
            if settings.dry_run:
                say("Dry run: no plan or report was kept.")
                continue
            for plan in plan_files([p for p in results.plans if p.model.id in settings.ids]):
                say(f"Plan: {run.store.plan_path(results.host.name, plan.model.id)}")
                if settings.output:
                    say(f"Plan: {_export(plan, settings, run.hosts_at_most)}")
            say(f"Report: {run.store.root / results.host.name / 'report.html'}")
    finally:
        if settings.dry_run:
            shutil.rmtree(run.store.root, ignore_errors=True)
    write_json(folder.root / "report.json", Receipt("ok"))
