"""`tunebench recommend`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from tunebench.config.reader import checked
from tunebench.config.settings import Budget
from tunebench.engines import is_self_timed
from tunebench.errors import ConfigError
from tunebench.names import id_of
from tunebench.report.answers import answers
from tunebench.report.load_line import UserPaths
from tunebench.report.results import HostResults
from tunebench.report.terminal import print_answers
from tunebench.store.folder import Store


def print_recommendations(folder: Path, ids: Sequence[str], flags: Mapping[str, Any]) -> None:
    budget = msgspec.convert(checked(flags), Budget) if flags else None
    store = Store.existing(folder)
    hosts = [HostResults.read(store, name) for name in store.hosts()]
    names = {
        model: {model, id_of(model), host.view.title(model)}
        for host in hosts
        for model in host.view.structures
    }
    known = sorted(names)
    if unknown := [name for name in ids if not any(name in each for each in names.values())]:
        raise ConfigError(f"No model has the id {unknown[0]!r}. Choose from {', '.join(known)}.")
    chosen = [name for name in known if not ids or names[name] & set(ids)]
    ran = {job.backend for host in hosts for job in host.view.histories if job.model in chosen}
    if ran and all(map(is_self_timed, ran)):
        raise ConfigError(
            f"Only {' and '.join(sorted(ran))} ran {', '.join(chosen)}, and its output is "
            "unchecked, so there is nothing to recommend. `tunebench report` prints its rates."
        )
    if not any(host.answerable for host in hosts):
        raise ConfigError(f"{folder} holds no confirmed plan. Run `tunebench tune` to the end.")
    for host in hosts:
        if given := list(answers(host, UserPaths(store.root), chosen, budget)):
            print_answers(given, host.host.title, brief=False)
