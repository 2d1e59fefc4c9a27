"""Keeps one model from replacing the plan of another. Ids come from file names, which repeat."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tunebench.errors import ConfigError, PlanError
from tunebench.output import say
from tunebench.pipeline.run import Run, RunModel
from tunebench.pipeline.scheduling.outputs import output_file
from tunebench.plan.file import Plan
from tunebench.store.origin import Origin, stored_origin


def _exported(run: Run, host: str, path: Path) -> Origin | None:
    """Of a plan that other results left in the output folder."""
    with suppress(PlanError):
        plan = Plan.read(path)
        if plan.last_run not in {each.stem for each in run.store.shard_paths(host)}:
            fingerprints = [entry.fingerprint for entry in plan.entries]
            return Origin(plan.model.source, plan.model.path_hashes[:1], fingerprints)
    return None


def _owners(run: Run, model_id: str) -> Iterator[tuple[Path, Origin]]:
    """Each place where the run would write under this id, with the model that is there now."""
    for local in run.local_hosts:
        host = local.host.name
        if stored := stored_origin(run.store, host, model_id):
            yield run.store.root / host, stored
        path = output_file(run, host, model_id) if local.makes_plans else None
        in_a_folder = path and path != Path(run.settings.output or "")
        if path and in_a_folder and (exported := _exported(run, host, path)):
            yield path, exported


def check_id_clashes(run: Run, model: RunModel, origin: Origin) -> None:
    """An id that the user chose says which model this is. One from a file's name does not."""
    named = model.settings.id_given or "id" in run.settings.given_keys
    for place, owner in _owners(run, model.id):
        if origin.is_same_model(owner):
            continue
        if not named:
            other = "a" if owner.source != origin.source else "what seems to be another"
            raise ConfigError(
                f"The id {model.id} is taken in {place} by {other} model from {owner.source}, "
                f"whose plan {model.source.name} would replace. To keep both, give this one "
                f"another id, with --id NAME or in the config. To replace that plan, pass "
                f"--id {model.id}."
            )
        say(
            f"The plan {model.id} is for {owner.source}, and will be replaced by one for "
            f"{model.source.public_name}. To keep both, stop now and give this model another id."
        )
