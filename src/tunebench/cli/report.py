"""`tunebench report`: writes the plans and reports again, prints them, and exports the rows."""

from collections.abc import Sequence
from pathlib import Path

from tunebench.errors import ConfigError
from tunebench.files import expand_user, write_atomically
from tunebench.output import say
from tunebench.report.exports import FORMATS, export
from tunebench.report.load_line import UserPaths
from tunebench.report.ownership import check_export_file
from tunebench.report.publish import publish
from tunebench.report.terminal import print_details, print_ending
from tunebench.store.folder import Store


def write_reports(results: Path, everything: bool, exports: Sequence[Path]) -> None:
    store = Store.existing(results)
    for path in exports:
        if path.suffix.lower() not in FORMATS:
            raise ConfigError(f"Cannot export to {path}. End its name in {' or '.join(FORMATS)}.")
        check_export_file(expand_user(path))
    hosts = publish(store, store.hosts())
    for host in hosts:
        if everything:
            print_details(host)
        print_ending(host, UserPaths(store.root), everything=everything)
    say(f"\nReport: {store.root / 'index.html'}")
    for path in exports:
        write_atomically(expand_user(path).resolve(), export(hosts, path.suffix.lower()))
        say(f"Export: {path}")
