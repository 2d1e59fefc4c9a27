"""`tunebench merge`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tunebench.errors import ConfigError
from tunebench.files import expand_user
from tunebench.output import say
from tunebench.report.ownership import check_pages
from tunebench.report.publish import publish
from tunebench.store.checksums import is_published
from tunebench.store.folder import Store
from tunebench.store.merging import merge
from tunebench.store.records import read_host


def _hosts_in(folder: Path) -> Iterator[tuple[Store, str]]:
    """Of a results folder, or of one host's folder within it."""
    if Store(folder.parent).has_host(folder.name):
        yield Store(folder.parent), folder.name
    elif names := Store(folder).hosts():
        yield from ((Store(folder), name) for name in names)
    else:
        raise ConfigError(f"{folder} holds no results. Name a results folder, or a host's in one.")


def merge_and_publish(folders: Sequence[Path], results: Path) -> None:
    store = Store(expand_user(results))
    sources = [host for folder in folders for host in _hosts_in(expand_user(folder).resolve())]
    check_pages(store, [read_host(source, name) for source, name in sources])
    added = merge(sources, store)
    for host, count in added.items():
        say(f"{host}: {count} new shard{'s' * (count != 1)}")
    # A merge that was stopped before its reports has nothing new to add, and still owes them.
    if due := [host for host in added if not is_published(store, host)]:
        publish(store, due)
        say(f"Report: {store.root / 'index.html'}")
