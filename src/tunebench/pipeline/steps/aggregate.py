"""Gathers the current row of every candidate on a host."""

import io

from tunebench.files import write_atomically
from tunebench.pipeline.run import RunFolder
from tunebench.store.current import CurrentView


def main(folder: RunFolder, host: str) -> None:
    table = io.BytesIO()
    CurrentView(folder.run.store, host).rows().write_parquet(table)
    write_atomically(folder.output("aggregate", host, "parquet"), table.getvalue())
