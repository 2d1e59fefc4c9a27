"""A host's report.html, and index.html across hosts. Each is one file that needs no network."""

import base64
import hashlib
import html
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import jinja2

from tunebench.report.outline import NEVER_POOLED, WHERE_TO_LOAD, Outline
from tunebench.report.plots import plots_of
from tunebench.report.side_by_side import side_by_side
from tunebench.report.tables import Table
from tunebench.report.whole_model import NOTHING_CONFIRMED

TEMPLATES = Path(__file__).with_name("templates")
NUMBER = re.compile(r"(\d+(\.\d+)?(e[-+]\d+)?x?)?")
NAMES = "model", "boundary", "boundaries", "candidate", "source", "hash", "value"
"""Columns that stay text even where they look like numbers."""
PROSE = "why", "note", "a warning", "what changed", "value"
"""Last columns that hold sentences. Only these wrap."""


def _number_columns(table: Table) -> list[int]:
    return [
        index
        for index, name in enumerate(table.columns)
        if name not in NAMES and all(NUMBER.fullmatch(row[index]) for row in table.rows)
    ]


@lru_cache(maxsize=2**14)
def _cell(text: str) -> str:
    """It needs no end tag, and the page is much smaller without."""
    return f"<td>{html.escape(text)}"


def _body(table: Table) -> str:
    """A loop in the template would take most of a large page's time."""
    return "".join(f"<tr>{''.join(map(_cell, row))}</tr>\n" for row in table.rows)


def _file_name(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))[:120]


def _content_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        body=_body, number_columns=_number_columns, file_name=_file_name, content_hash=_content_hash
    )
    environment.globals.update(
        style=(TEMPLATES / "page.css").read_text("utf-8"),
        script=(TEMPLATES / "page.js").read_text("utf-8"),
        nothing_confirmed=NOTHING_CONFIRMED,
        prose=PROSE,
        where_to_load=WHERE_TO_LOAD,
    )
    return environment


def host_page(outline: Outline) -> str:
    # Drawn as the page reaches them, so that only one model's shapes are held at a time.
    plots = ((answer, plots_of(outline.results, answer)) for answer in outline.answers)
    return _environment().get_template("host.html").render(outline=outline, plots=plots)


def index_page(outlines: Sequence[Outline]) -> str:
    template = _environment().get_template("index.html")
    comparisons = side_by_side([outline.results for outline in outlines])
    return template.render(outlines=outlines, note=NEVER_POOLED, comparisons=comparisons)
