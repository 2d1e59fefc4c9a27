"""Every current row at full precision, as CSV or JSON."""

from collections.abc import Callable, Sequence

import polars as pl

from tunebench.graph.graph import WHOLE_MODEL
from tunebench.names import MARK, TOKEN_WORKLOAD
from tunebench.report.tables import HostResults

FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


def for_others(rows: pl.DataFrame) -> pl.DataFrame:
    """The current rows as files hold them: under the model's own id, and with a decoder's rate."""
    whole = pl.when(pl.col("boundary") == WHOLE_MODEL).then("workload")
    tokens = whole.str.extract(TOKEN_WORKLOAD, 0).str.slice(2).cast(pl.Int64) * pl.col("batch")
    return rows.drop("steps").with_columns(
        model=pl.col("model").str.strip_suffix(MARK + pl.col("workload").fill_null("")),
        tokens_per_s=1e3 * tokens / pl.col("median_ms"),
    )


def _csv(rows: pl.DataFrame) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets a leading quote."""
    flat = rows.with_columns(pl.col(pl.List(pl.String)).list.join(", "))
    return flat.with_columns(pl.col(pl.String).str.replace(FORMULA_START, "'${1}")).write_csv()


def _json(rows: pl.DataFrame) -> str:
    return rows.write_json() + "\n"


FORMATS: dict[str, Callable[[pl.DataFrame], str]] = {".csv": _csv, ".json": _json}


def export(hosts: Sequence[HostResults], suffix: str) -> bytes:
    return FORMATS[suffix](pl.concat(for_others(each.timings) for each in hosts)).encode()
