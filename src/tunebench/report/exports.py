"""Every current row at full precision, as CSV or JSON."""

from collections.abc import Callable, Sequence

import polars as pl

from tunebench.report.tables import HostResults

FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


def _csv(rows: pl.DataFrame) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets a leading quote."""
    flat = rows.with_columns(pl.col(pl.List(pl.String)).list.join(", "))
    return flat.with_columns(pl.col(pl.String).str.replace(FORMULA_START, "'${1}")).write_csv()


def _json(rows: pl.DataFrame) -> str:
    return rows.write_json() + "\n"


FORMATS: dict[str, Callable[[pl.DataFrame], str]] = {".csv": _csv, ".json": _json}


def export(hosts: Sequence[HostResults], suffix: str) -> bytes:
    return FORMATS[suffix](pl.concat(each.timings.drop("steps") for each in hosts)).encode()
