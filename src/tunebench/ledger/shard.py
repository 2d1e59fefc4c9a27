"""One job's rows as a Parquet file."""

import math
import re
import types
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from tunebench.backends import BACKENDS
from tunebench.errors import FormatVersionError, ShardError
from tunebench.ledger.rows import FORMAT_VERSION, PLAN_BACKEND, Header, Row

FOLDERS = re.compile(r"(?<![\w.:/])~?/(?:[^/\n:'\"]+/)+")
SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def _arrow_type(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        return _arrow_type(arguments[0])
    if origin is list:
        return pa.list_(_arrow_type(arguments[0]))
    return pa.string() if origin is Literal else SCALARS[annotation]


SCHEMA = pa.schema([(f.name, _arrow_type(f.type)) for kind in (Header, Row) for f in fields(kind)])


@dataclass(frozen=True)
class Shard:
    header: Header
    rows: list[Row]

    def encode(self) -> bytes:
        self.check_labels(str(self.header.job))
        header = asdict(self.header)
        records = [header | vars(_publishable(row)) for row in self.rows]
        sink = pa.BufferOutputStream()
        options = {"compression": "zstd", "write_statistics": False, "store_schema": False}
        pq.write_table(pa.Table.from_pylist(records, SCHEMA), sink, **options)
        return bytes(sink.getvalue())

    @classmethod
    def read(cls, path: Path) -> "Shard":
        try:
            records = pq.ParquetFile(path).read(use_threads=False).to_pylist()
            version = max(record["format_version"] for record in records)
            if version > FORMAT_VERSION:
                raise FormatVersionError(
                    f"{path} has format version {version}, and this tunebench reads up to "
                    f"{FORMAT_VERSION}. Upgrade tunebench."
                )
            shard = cls(msgspec.convert(records[0], Header), msgspec.convert(records, list[Row]))
        except (
            pa.ArrowException,
            OSError,
            KeyError,
            TypeError,
            ValueError,
            msgspec.ValidationError,
        ) as error:
            raise ShardError(
                f"{path} is not a readable shard ({error}). Move it away and run again."
            ) from error
        shard.check_labels(str(path))
        return shard

    def check_labels(self, name: str) -> None:
        """Refuse timings that are filed under another backend or device than the one that ran."""
        header = self.header
        for row in self.rows:
            registered = BACKENDS[row.backend].device if row.backend in BACKENDS else header.device
            claimed, ran = (row.backend, header.device), (row.backend_active, row.device_active)
            if header.job_backend not in (row.backend, PLAN_BACKEND) or registered != header.device:
                problem = f"a job of backend {header.job_backend} on {header.device} holds a {row.backend} row"
            elif row.status == "ok" and claimed != ran:
                problem = "{} is labelled {} on {}, but ran as {} on {}".format(
                    row.candidate, *claimed, *ran
                )
            else:
                continue
            raise ShardError(
                f"Shard {name} is refused: at {row.boundary}, {problem}. Move it away and measure again."
            )


def _publishable(row: Row) -> Row:
    """Without folders, which can name a user, and with null for what is not a number."""
    broken: dict[str, Any] = {
        k: None for k, v in vars(row).items() if isinstance(v, float) and not math.isfinite(v)
    }
    return replace(row, reason=row.reason and FOLDERS.sub("", row.reason), **broken)
