"""Which sizes of a model count, and the names that their shards are filed under.

A size keeps the name that it was first measured under: the plain id if it was alone, and else
`id@workload`. The sizes that the latest tune asked for count. The others keep their shards.
"""

from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from tunebench.files import write_json
from tunebench.names import MARK, counts_tokens, id_of
from tunebench.store.folder import Store, read_record
from tunebench.store.rows import Header, Job


def _path(store: Store, host: str, model_id: str) -> Path:
    return store.root / host / "sizes" / f"{model_id}.json"


def stored_names(store: Store, host: str, model_id: str) -> set[str]:
    folders = (store.root / host / "shards").glob(f"{model_id}*/")
    return {x.name for x in folders if id_of(x.name) == model_id and not counts_tokens(x.name)}


def latest_header(store: Store, host: str, name: str, until: str | None = None) -> Header | None:
    return next((shard.header for shard in store.finished_shards(host, name, until=until)), None)


def read_sizes(store: Store, host: str, model_id: str) -> set[str] | None:
    """Full names. With no record, every stored size counts."""
    return read_record(_path(store, host, model_id), set[str])


def current_names(store: Store, host: str, model_id: str) -> set[str]:
    return read_sizes(store, host, model_id) or stored_names(store, host, model_id)


def has_sizes(store: Store, host: str, model_id: str, names: Collection[str]) -> bool:
    """A model that only ever had one size at a time needs no record."""
    recorded = read_sizes(store, host, model_id)
    known = {*names, *stored_names(store, host, model_id), *(recorded or ())}
    return recorded == set(names) or not any(MARK in name for name in known)


def write_sizes(store: Store, host: str, model_id: str, names: Collection[str]) -> None:
    if names:
        write_json(_path(store, host, model_id), sorted(names))


def at_current_sizes(store: Store, jobs: Iterable[Job]) -> list[Job]:
    @cache
    def counts(host: str, name: str) -> bool:
        return counts_tokens(name) or name in (read_sizes(store, host, id_of(name)) or [name])

    return [job for job in jobs if counts(job.host, job.model)]
