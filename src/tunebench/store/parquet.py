"""A shard as a Parquet file. The schema follows from the fields of `Header` and `Row`."""

import re
import types
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

import msgspec
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from tunebench.errors import FormatVersionError, ShardError
from tunebench.ir.graph import WHOLE_MODEL
from tunebench.store.rows import FORMAT_VERSION, Header, Row
from tunebench.store.shard import Shard

if TYPE_CHECKING:
    import polars as pl

FOLDERS = re.compile(r"(?<![\w.:/])~?/(?:[^/\n:'\"]+/)+")
SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
LABELS = "format_version", "backend", "status", "backend_active", "device_active"
UNREADABLE = pa.ArrowException, OSError, KeyError, TypeError, ValueError, msgspec.ValidationError


def _arrow_type(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        return _arrow_type(arguments[0])
    if origin is list:
        return pa.list_(_arrow_type(arguments[0]))
    return pa.string() if origin is Literal else SCALARS[annotation]


SCHEMA = pa.schema([(f.name, _arrow_type(f.type)) for kind in (Header, Row) for f in fields(kind)])


def encode(shard: Shard) -> bytes:
    """Reasons lose their folders, which can name a user."""
    records = [
        asdict(shard.header) | vars(row) | {"reason": row.reason and FOLDERS.sub("", row.reason)}
        for row in shard.rows
    ]
    # By way of JSON, NaN becomes null, and Arrow does not import pandas in every job.
    lines, sink = msgspec.json.Encoder().encode_lines(records), pa.BufferOutputStream()
    whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    table = pyarrow.json.read_json(pa.BufferReader(lines), whole, pyarrow.json.ParseOptions(SCHEMA))
    pq.write_table(table, sink, compression="zstd", write_statistics=False, store_schema=False)
    return bytes(sink.getvalue())


def read(path: Path) -> Shard:
    try:
        records = pq.ParquetFile(path).read(use_threads=False).to_pylist()
        if (version := max(record["format_version"] for record in records)) > FORMAT_VERSION:
            raise FormatVersionError(path, version, FORMAT_VERSION)
        return Shard(msgspec.convert(records[0], Header), msgspec.convert(records, list[Row]))
    except UNREADABLE as error:
        raise ShardError(
            f"{path} is not a readable shard ({error}). Move it away and run again."
        ) from error


def _scan(sources: list[Path] | list[bytes]) -> "pl.DataFrame":
    import polars as pl  # Measuring jobs write shards, and are spared it.

    # A shard from before a column was added lacks it.
    return (
        pl.scan_parquet(
            sources,
            schema=pl.DataFrame(SCHEMA.empty_table()).schema,
            missing_columns="insert",
            extra_columns="ignore",
            include_file_paths="file",
            glob=False,
            hive_partitioning=False,
            use_statistics=False,
        )
        .collect()
        .rechunk()
    )


def _abridge(table: "pl.DataFrame") -> list[Shard]:
    import polars as pl

    first_of_its_kind = pl.struct(pl.col("file").rle_id(), *LABELS).is_first_distinct()
    telling = first_of_its_kind | (pl.col("boundary") == WHOLE_MODEL)
    files: dict[str, list[dict[str, Any]]] = {}
    for record in table.filter(telling).iter_rows(named=True):
        if record["format_version"] > FORMAT_VERSION:
            raise ValueError("a newer format")
        files.setdefault(record["file"], []).append(record)
    return [
        Shard(msgspec.convert(records[0], Header), msgspec.convert(records, list[Row]))
        for records in files.values()
    ]


def read_many(paths: Sequence[Path]) -> tuple[list[Shard], "pl.DataFrame"]:
    """Each shard abridged, and all rows as one table without the samples.

    An abridged shard has its whole-model rows, and the first row with each set of labels. That is
    enough to check it and to judge its job, at a tenth of the cost of `read`.
    """
    import polars as pl

    with suppress(*UNREADABLE, pl.exceptions.PolarsError, pl.exceptions.PanicException):
        table = _scan(list(paths))
        if len(shards := _abridge(table)) == len(paths):
            return shards, table.drop("samples_ms", "file")
    # Only the slow reader can name the file at fault, or take a column of a narrower type.
    shards = [read(path) for path in paths]
    return shards, _scan([encode(shard) for shard in shards]).drop("samples_ms", "file")
