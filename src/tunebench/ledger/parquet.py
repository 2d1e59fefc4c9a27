"""A shard as a Parquet file. The schema follows from the fields of `Header` and `Row`."""

import re
import types
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

import msgspec
import pyarrow as pa
import pyarrow.json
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
