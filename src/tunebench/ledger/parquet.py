"""A shard as a Parquet file. The schema follows from the fields of `Header` and `Row`."""

import math
import re
import types
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from tunebench.errors import FormatVersionError, ShardError
from tunebench.ledger.rows import FORMAT_VERSION, Header, Row
from tunebench.ledger.shard import Shard

FOLDERS = re.compile(r"(?<![\w.:/])~?/(?:[^/\n:'\"]+/)+")
SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
UNREADABLE = pa.ArrowException, OSError, KeyError, TypeError, ValueError, msgspec.ValidationError


def _arrow_type(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        return _arrow_type(arguments[0])
    if origin is list:
        return pa.list_(_arrow_type(arguments[0]))
    return pa.string() if origin is Literal else SCALARS[annotation]


SCHEMA = pa.schema([(f.name, _arrow_type(f.type)) for kind in (Header, Row) for f in fields(kind)])


def _publishable(row: Row) -> Row:
    """Without folders, which can name a user, and with null for what is not a number."""
    broken: dict[str, Any] = {
        k: None for k, v in vars(row).items() if isinstance(v, float) and not math.isfinite(v)
    }
    return replace(row, reason=row.reason and FOLDERS.sub("", row.reason), **broken)


def encode(shard: Shard) -> bytes:
    header, sink = asdict(shard.header), pa.BufferOutputStream()
    table = pa.Table.from_pylist([header | vars(_publishable(row)) for row in shard.rows], SCHEMA)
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
