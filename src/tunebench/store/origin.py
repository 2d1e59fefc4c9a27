"""Tells whether two results under one id are of the same model."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tunebench.files import digest
from tunebench.frontends.sources import is_path
from tunebench.frontends.sources.hub import HUB, HubSource
from tunebench.names import MARK
from tunebench.plan.fingerprint import Fingerprint
from tunebench.store.folder import Store


def path_hash(relative: str | Path) -> str:
    return digest([os.fsencode(relative)])[:8]


@dataclass(frozen=True)
class Origin:
    """What is known of where a model came from."""

    source: str
    path_hashes: Collection[str]
    fingerprints: Collection[Fingerprint]
    run_id: str | None = None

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


def stored_origin(store: Store, host: str, model_id: str) -> Origin | None:
    """Of the latest run that timed the whole model."""
    latest, fingerprints = None, []
    for shard in store.finished_shards(host, model_id, f"{model_id}{MARK}*"):
        if latest and shard.header.run_id != latest.run_id:
            break
        if shard.fingerprint.keys() & {"weights", "gguf"}:
            latest = shard.header
            fingerprints.append(shard.fingerprint)
    if latest is None:
        return None
    return Origin(latest.source, latest.path_hashes or (), fingerprints, latest.run_id)
