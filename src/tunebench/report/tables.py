"""Tables of plain text cells for any renderer, and how figures are written in them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]

    @classmethod
    def of(cls, records: Iterable[Mapping[str, object]]) -> "Table":
        """Each record has a cell for each column. A column that is all blank is left out."""
        rows = [{k: "" if v is None else str(v) for k, v in each.items()} for each in records]
        columns = tuple(name for name in next(iter(rows), ()) if any(row[name] for row in rows))
        return cls(columns, [tuple(row[name] for name in columns) for row in rows])

    def is_numeric(self, column: int) -> bool:
        return all(row[column][:1].isdigit() for row in self.rows if row[column])

    def where(self, holds: Callable[[str], bool]) -> "Table":
        """The rows whose first cell passes the test."""
        rows = (row for row in self.rows if holds(row[0]))
        return Table.of(dict(zip(self.columns, row, strict=True)) for row in rows)

    def keeping(self, *columns: str) -> "Table":
        """Those of the columns that it has."""
        places = {name: self.columns.index(name) for name in columns if name in self.columns}
        return Table(tuple(places), [tuple(row[i] for i in places.values()) for row in self.rows])


@dataclass(frozen=True)
class Section:
    title: str
    caption: str
    table: Table
    if_empty: str = "None."
    notes: Sequence[str] = ()


def figure(value: float | None, digits: int = 4) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 10**digits else f"{value:#.{digits}g}".rstrip(".")


def error_figure(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"


def ratio_figure(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def memory_figure(nbytes: int | None) -> str:
    return figure(nbytes and nbytes / 2**20, 3)


def energy_figure(joules: float | None) -> str:
    return figure(joules and 1e3 * joules, 3)
