"""Every current row at full precision, as CSV or JSON."""

from collections.abc import Callable, Iterator, Sequence

import polars as pl

from tunebench.ir.graph import WHOLE_MODEL
from tunebench.names import MARK, TOKEN_WORKLOAD
from tunebench.report.language import gaps
from tunebench.report.results import HostResults
from tunebench.store.current import CANDIDATE_KEY

Writer = Callable[[pl.DataFrame], str]
SHARDS_ONLY = "steps", "path_hashes", "host_json", "named_by_size", "task", "named_architecture"
FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


def exported_rows(results: HostResults) -> Iterator[pl.DataFrame]:
    """Each model's current rows as files hold them: under its id, with token rates and gaps."""
    whole = pl.when(pl.col("boundary") == WHOLE_MODEL).then("workload")
    tokens = whole.str.extract(TOKEN_WORKLOAD).cast(pl.Int64) * pl.col("batch")
    known = gaps(results)
    for rows in results.timings_by_model():
        yield (
            rows.drop(SHARDS_ONLY)
            .with_columns(tokens_per_s=1e3 * tokens / pl.col("median_ms"))
            .join(known, CANDIDATE_KEY, "left", maintain_order="left")
            .with_columns(pl.col("model").str.strip_suffix(MARK + pl.col("workload").fill_null("")))
        )


def _csv(rows: pl.DataFrame) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets a leading quote."""
    flat = rows.with_columns(pl.col(pl.List(pl.String)).list.join(", "))
    return flat.with_columns(pl.col(pl.String).str.replace(FORMULA_START, "'${1}")).write_csv()


FORMATS: dict[str, Writer] = {".csv": _csv, ".json": lambda rows: rows.write_json() + "\n"}


def export(hosts: Sequence[HostResults], suffix: str) -> bytes:
    rows = pl.concat(of_a_model for host in hosts for of_a_model in exported_rows(host))
    return FORMATS[suffix](rows).encode()
