"""Keeps one model from replacing the plan of another. Ids come from file names, which repeat."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunebench.config.settings import ModelSettings
from tunebench.errors import ConfigError, PlanError
from tunebench.frontends.sources import is_path, public_name
from tunebench.frontends.sources.hub import HUB, HubSource
from tunebench.names import MARK
from tunebench.output import say
from tunebench.pipeline.run import Run
from tunebench.pipeline.scheduling.outputs import output_file
from tunebench.plan.file import Plan
from tunebench.plan.fingerprint import Fingerprint


@dataclass(frozen=True)
class Origin:
    """What is known of where a model came from."""

    source: str
    path_hashes: Collection[str]
    fingerprints: Collection[Fingerprint]

    @property
    def weights(self) -> set[str]:
        found = (each.get(field) for each in self.fingerprints for field in ("weights", "gguf"))
        return set(filter(None, found))

    @property
    def _places(self) -> set[str]:
        if self.source.startswith(HUB):  # Another revision is the same model, trained further.
            place = HubSource.parse(self.source)
            return {f"{place.repository}/{place.file}"}
        return set(self.path_hashes) if is_path(self.source) else {self.source}

    def is_same_model(self, other: "Origin") -> bool:
        """It was moved and kept its weights, or retrained and kept its place."""
        return bool(self.weights & other.weights or self._places & other._places)


def _stored(run: Run, host: str, model_id: str) -> Origin | None:
    """Of the latest run that timed the whole model."""
    latest, fingerprints = None, []
    for shard in run.store.finished_shards(host, model_id, f"{model_id}{MARK}*"):
        if latest and shard.header.run_id != latest.run_id:
            break
        if shard.fingerprint.keys() & {"weights", "gguf"}:
            latest = shard.header
            fingerprints.append(shard.fingerprint)
    return Origin(latest.source, latest.path_hashes or (), fingerprints) if latest else None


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
        if stored := _stored(run, host, model_id):
            yield run.store.root / host, stored
        path = output_file(run, host, model_id) if local.confirms else None
        in_a_folder = path and path != Path(run.settings.output or "")
        if path and in_a_folder and (exported := _exported(run, host, path)):
            yield path, exported


def check_id_clashes(run: Run, model: ModelSettings, origin: Origin) -> None:
    """An id that the user chose says which model this is. One from a file's name does not."""
    named = model.id_given or "id" in run.settings.given_keys
    for place, owner in _owners(run, model.id):
        if origin.is_same_model(owner):
            continue
        if not named:
            other = "a" if owner.source != origin.source else "what seems to be another"
            raise ConfigError(
                f"The id {model.id} is taken in {place} by {other} model from {owner.source}, "
                f"whose plan {model.source} would replace. To keep both, give this one another "
                f"id, with --id NAME or in the config. To replace that plan, pass --id {model.id}."
            )
        say(
            f"The plan {model.id} is for {owner.source}, and will be replaced by one for "
            f"{public_name(model.source)}. To keep both, stop now and give this model another id."
        )
