"""Judges the run, publishes its results, and says where they went."""

import shutil
from itertools import product

from filelock import FileLock

from tunebench.errors import NothingSucceededError
from tunebench.files import write_json
from tunebench.output import say
from tunebench.pipeline.run import Receipt, Run, RunFolder
from tunebench.pipeline.scheduling.gaps import gaps_left, require_no_gaps
from tunebench.pipeline.scheduling.model_jobs import ModelJobs, fetched_models
from tunebench.pipeline.scheduling.outputs import output_file
from tunebench.plugin_loader import installed_plugins
from tunebench.report.load_line import UserPaths
from tunebench.report.ownership import check_plan_file
from tunebench.report.publish import publish
from tunebench.report.results import HostResults
from tunebench.report.terminal import print_details, print_ending
from tunebench.store.records import write_budget
from tunebench.tuning.plans import plan_files


def _why_nothing_succeeded(folder: RunFolder, fetched: list[ModelJobs | None]) -> str | None:
    if len(fetched) == len(folder.run.present) and not any(fetched):
        return "every model's weights are absent."
    receipts = [folder.read(path, Receipt) for path in folder.receipts()]
    if folder.run.only_retries or any(receipt.outcome == "ok" for receipt in receipts):
        return None
    return next((each.reason for each in receipts if each.outcome in ("skipped", "failed")), None)


def _store_budget(run: Run) -> None:
    for local, model in product(run.local_hosts, run.present):
        if run.sets_budget(local, model):
            write_budget(run.store, local.host.name, model, run.settings.budget)


def _write_outputs(run: Run, results: HostResults) -> None:
    for plan in plan_files([p for p in results.plans if p.model.id in run.settings.ids]):
        say(f"Plan: {run.store.plan_path(results.host.name, plan.model.id)}")
        if path := output_file(run, results.host.name, plan.model.id):
            check_plan_file(path)  # It may have appeared since the run began.
            write_json(path.resolve(), plan)
            say(f"Plan: {path}")


def _print_outcome(run: Run, results: HostResults) -> None:
    models = [model.full_name for model in run.models]
    if run.settings.dry_run:  # This is the only sight of its figures.
        print_details(results, models, everything=False)
        print_ending(results, None, models, everything=True)
        say("Dry run: no plan or report was kept.")
        return
    sources = {model.id: model.source.name for model in run.models}
    plugins = [each for each in run.settings.plugins if each not in installed_plugins()]
    print_ending(results, UserPaths(run.store.root, sources, plugins), models)
    say(f"\nReport: {run.store.root / results.host.name / 'report.html'}")


def main(folder: RunFolder) -> None:
    run, settings = folder.run, folder.run.settings
    fetched = fetched_models(folder)
    try:
        if failure := _why_nothing_succeeded(folder, fetched):
            raise NothingSucceededError(
                "Every job was skipped or failed, so the plans and reports are unchanged. "
                f"The first: {failure}"
            )
        gaps = [gap for found in fetched if found for gap in gaps_left(folder, found)]
        _store_budget(run)
        # Targets finish at different times, and each rewrites the index of all.
        with FileLock(folder.root.parent / ".publishing"):
            published = publish(run.store, [local.host.name for local in run.local_hosts])
        for results in published:
            if not settings.dry_run:
                _write_outputs(run, results)
            _print_outcome(run, results)
    finally:
        if settings.dry_run:
            shutil.rmtree(run.store.root, ignore_errors=True)
    if not run.on_a_cluster:
        require_no_gaps(gaps, run.local_hosts)
    write_json(folder.root / "report.json", gaps)
