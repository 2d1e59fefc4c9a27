"""Finds the kernel plugins that a plan picked. A plan names them, but never where their code is."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tunebench.backends import is_plugged
from tunebench.backends.base import Backend
from tunebench.errors import PlanError
from tunebench.files import digest, expand_user
from tunebench.plan.file import Entry, Step
from tunebench.plan.fingerprint import Fingerprint, source_field
from tunebench.plugin_loader import installed_plugins
from tunebench.runtime.program import OpenBackends

Spec = str | os.PathLike[str]


def plugin_specs(given: Spec | Iterable[Spec]) -> tuple[str, ...]:
    specs = [str(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]
    return tuple(str(expand_user(s).absolute()) if s.endswith(".py") else s for s in specs)


def add_backend(backends: OpenBackends, backend: type[Backend]) -> None:
    if backend.name not in backends.allowed:
        backends.allowed = [*backends.allowed, backend.name]
        backends.opened[backend.name] = backend(backends.device)


def admit_plugins(
    backends: OpenBackends, entry: Entry, steps: Iterable[Step], specs: Sequence[str]
) -> Fingerprint:
    """Gives their fields as they are now. Nothing has checked an edited one, so it stays out."""
    now = Fingerprint()
    for name in sorted({step.backend for step in steps if is_plugged(step.backend)}):
        from tunebench.backends.plugins import plugged_backends  # It imports every kernel family.

        backend = plugged_backends(specs).get(name)
        backend = backend or plugged_backends(installed_plugins()).get(name)
        if backend is None:
            raise PlanError(
                f"The plan picked the kernel plugin {name.partition('.')[2]}, which is not here. "
                "Pass its file as plugins=[...], install its package, or tune again without it."
            )
        sources = source_field(name, backend.own_files())
        # A plan of 0.1.0 holds the hash of the files' bytes, comments and all.
        of_bytes = dict.fromkeys(sources, digest(sorted(map(Path.read_bytes, backend.own_files()))))
        sources = {**of_bytes} if of_bytes.items() <= entry.fingerprint.items() else sources
        if sources.items() <= entry.fingerprint.items():
            add_backend(backends, backend)
        now |= sources | backend.versions()
    return now
