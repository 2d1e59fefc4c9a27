"""The last step: judge the run, publish its results, and say where they went."""

import shutil
from pathlib import Path

from tunebench.errors import NothingSucceededError
from tunebench.files import write_json
from tunebench.pipeline.run import Receipt, RunFolder, say
from tunebench.report.publish import publish
from tunebench.report.terminal import print_results
from tunebench.settings import Settings
from tunebench.tuning.plan import Plan


def _judge(folder: RunFolder) -> None:
    receipts = [folder.read(path, Receipt) for path in folder.receipts()]
    setbacks = [receipt for receipt in receipts if receipt.outcome in ("skipped", "failed")]
    if setbacks and not any(receipt.outcome == "ok" for receipt in receipts):
        raise NothingSucceededError(
            "Every due job was skipped or failed, so the plans and reports are unchanged. The "
            f"first: {setbacks[0].reason}"
        )


def _export(plan: Plan, settings: Settings, hosts: int) -> Path:
    assert settings.output
    path = Path(settings.output)
    if hosts > 1:
        path = path / plan.host.name / f"{plan.model.id}.json"
    elif len(settings.models) > 1 or path.is_dir():
        path /= f"{plan.model.id}.json"
    write_json(path, plan)
    return path


def report_step(folder: RunFolder) -> None:
    run, settings = folder.run, folder.run.settings
    models = [model.id for model in settings.models]
    try:
        _judge(folder)
        for results in publish(run.store, [station.host.name for station in run.stations]):
            print_results(results, models)
            say("")
            if settings.dry_run:
                say("Dry run: no plan or report was kept.")
                continue
            for plan in (plan for plan in results.plans if plan.model.id in models):
                say(f"Plan: {run.store.plan_path(results.host.name, plan.model.id)}")
                if settings.output:
                    say(f"Plan: {_export(plan, settings, len(run.stations))}")
            say(f"Report: {run.store.root / results.host.name / 'report.md'}")
    finally:
        if settings.dry_run:
            shutil.rmtree(run.store.root, ignore_errors=True)
    write_json(folder.root / "report.json", Receipt("ok"))
