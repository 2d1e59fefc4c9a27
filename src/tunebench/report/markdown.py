"""A host's report.md, and RESULTS.md across hosts."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from urllib.parse import quote

from tunebench.report.outline import NEVER_POOLED, WHERE_TO_LOAD, Outline
from tunebench.report.results import model_title
from tunebench.report.side_by_side import side_by_side
from tunebench.report.tables import Section, Table
from tunebench.report.whole_model import NOTHING_CONFIRMED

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
    yield WHERE_TO_LOAD if outline.answers else NOTHING_CONFIRMED
    for answer in outline.answers:
        yield from (f"### {_text(model_title(answer.plan))}", f"**{_text(answer.verdict)}.**")
        if facts := answer.facts:
            yield _table(Table(tuple(fact.label for fact in facts), [tuple(map(str, facts))]))
        if answer.line.code:
            yield f"```python\n{answer.line.code}\n```"
        yield _bullets([*answer.line.notes, *answer.warnings, *answer.remarks])


def _sections(sections: Iterable[Section]) -> Iterator[str]:
    for section in sections:
        yield f"### {_text(section.title)}"
        if section.table.rows:
            yield from (_text(section.caption), _table(section.table), _bullets(section.notes))
        else:
            yield section.if_empty


def _document(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def host_report(outline: Outline) -> str:
    blocks = [
        f"# {_text(outline.results.host.title)}",
        f"{_text(outline.subtitle)} [report.html](report.html) has the same with plots.",
    ]
    blocks += ["## What to deploy", *_answers(outline)]
    for title, sections in {"Language models": outline.language, **outline.chapters}.items():
        blocks += [f"## {title}", *_sections(sections)] if sections else []
    return _document(blocks)


def index(outlines: Sequence[Outline]) -> str:
    comparisons = side_by_side([outline.results for outline in outlines])
    blocks = ["# Results", NEVER_POOLED, *_sections(comparisons)]
    for outline in outlines:
        link = f"{quote(outline.results.view.host)}/report.md"
        blocks += [f"## [{_text(outline.results.host.title)}]({link})", _text(outline.subtitle)]
        blocks += [*_answers(outline), *_sections([*outline.language, *outline.headline])]
    return _document(blocks)


def summary(
    verdict: str,
    facts: Iterable[str],
    chapters: Iterable[tuple[str, Iterable[Section], Iterable[str]]],
) -> str:
    """For a pull request. A chapter is a title, its tables and its closing lines."""
    blocks = [f"**{_text(verdict)}**", _bullets(facts)]
    for title, sections, lines in chapters:
        blocks += [f"## {_text(title)}", _bullets(lines), *_sections(sections)]
    return _document(blocks)
