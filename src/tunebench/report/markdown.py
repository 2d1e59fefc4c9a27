"""A host's report.md, and RESULTS.md across hosts."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from urllib.parse import quote

from tunebench.report.outline import NEVER_POOLED, NOTHING_CONFIRMED, Outline, Section, side_by_side
from tunebench.report.tables import HostResults, Table, model_title

MARKUP = re.compile(r"[\\`*|<>\[\]&~$#]|(?<![^\W_])_|_(?![^\W_])")
LIST_MARKER = re.compile(r"^(\d*)([-+.)])(?=[- ]|$)")


@lru_cache(maxsize=2**14)
def _text(value: str) -> str:
    """Keeps names and messages from being read as markup."""
    return MARKUP.sub(r"\\\g<0>", " ".join(value.split()))


def _bullets(items: Iterable[str]) -> str:
    return "\n".join("- " + LIST_MARKER.sub(r"\1\\\2", _text(item)) for item in items)


def _table(table: Table) -> str:
    rule = ["--:" if table.is_numeric(column) else "---" for column in range(len(table.columns))]
    lines = [map(_text, table.columns), rule, *(map(_text, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _answers(outline: Outline) -> Iterator[str]:
    if not outline.answers:
        yield NOTHING_CONFIRMED
    for answer in outline.answers:
        yield from (f"### {_text(model_title(answer.plan))}", f"**{_text(answer.verdict)}.**")
        if facts := answer.facts:
            values = tuple(f.value + f.unit if f.value else "not measured" for f in facts)
            yield _table(Table(tuple(fact.label for fact in facts), [values]))
        yield _bullets([*answer.warnings, *answer.remarks])


def _section(section: Section) -> Iterator[str]:
    yield f"### {_text(section.title)}"
    if not section.table.rows:
        yield section.if_empty
        return
    yield from (_text(section.caption), _table(section.table))
    if section.notes:
        yield _bullets(section.notes)


def host_report(results: HostResults, outline: Outline | None = None) -> str:
    """Takes the outline where the caller has one, since it is costly to make."""
    outline = outline or Outline(results)
    blocks = [
        f"# {_text(results.host.title)}",
        f"{_text(outline.subtitle)} [report.html](report.html) has the same with plots.",
    ]
    blocks += ["## What to deploy", *_answers(outline)]
    for section in outline.view:
        blocks += ["## Ledger", *_section(section)]
    for title, sections in outline.chapters.items():
        blocks += [f"## {title}", *(block for each in sections for block in _section(each))]
    return "\n\n".join(blocks) + "\n"


def index(outlines: Sequence[Outline]) -> str:
    blocks = ["# Results", NEVER_POOLED]
    blocks += (block for each in side_by_side(outlines) for block in _section(each))
    for outline in outlines:
        results = outline.results
        link = f"{quote(results.view.host)}/report.md"
        blocks += [f"## [{_text(results.host.title)}]({link})", _text(outline.subtitle)]
        blocks += _answers(outline)
        blocks += (block for each in outline.view for block in _section(each))
        blocks += (block for each in outline.headline for block in _section(each))
    return "\n\n".join(blocks) + "\n"
