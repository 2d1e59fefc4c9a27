"""Prints results."""

import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from tunebench.output import discard_output
from tunebench.report import caveats, language, whole_model
from tunebench.report.answers import Answer, answer_table, answers
from tunebench.report.candidates import LEGEND, candidates
from tunebench.report.load_line import UserPaths
from tunebench.report.results import HostResults, model_title
from tunebench.report.tables import Section, Table

PIPED_WIDTH, ROOMY_WIDTH = 200, 120
BRIEF_CANDIDATE = "boundary", "batch", "math", "backend", "candidate", "median ms", "pick"
BRIEF_ANSWER = "model", "deploy", "NumPy ms", "GPU arrays ms", "error", "gain", "over"
ANSWER_LEGEND = {
    "NumPy ms": "NumPy ms is a whole call of one batch, with its copies.",
    "GPU arrays ms": "GPU arrays ms is a whole call on those.",
    "device ms": "Device figures leave out the call around the kernels.",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        discard_output()  # Rich would exit.


def open_console() -> Console:
    console = _Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    return console


def _printable(text: str) -> str:
    """A name or a reason must not send escape codes to the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def print_table(console: Console, table: Table, title: str = "", caption: str = "") -> None:
    if not table.rows:
        return
    padding = (0, 1) if console.width >= ROOMY_WIDTH else (0, 1, 0, 0)
    drawn = RichTable(box=box.SIMPLE_HEAD, padding=padding, pad_edge=False, show_edge=False)
    for index, column in enumerate(table.columns):
        drawn.add_column(
            column, justify="right" if table.is_numeric(index) else "left", overflow="fold"
        )
    for row in table.rows:
        picked = "pick" in table.columns and row[table.columns.index("pick")]
        drawn.add_row(*(Text(_printable(cell)) for cell in row), style="bold" if picked else None)
    console.print()
    if title:
        console.print(_printable(title), style="bold")
    console.print(drawn)
    if caption:
        console.print(_printable(caption), style="dim")


def _print_lines(console: Console, lines: Iterable[str], style: str | None = None) -> None:
    """The terminal wraps them, so that each can be copied whole."""
    for line in dict.fromkeys(lines):
        console.print(_printable(line), style=style, soft_wrap=True)


def _wrapped(table: Table, width: int) -> Table | None:
    """With line breaks that make it fit, or None if that would split a word or a figure."""
    columns = list(zip(table.columns, *table.rows, strict=True))
    widths = [max(map(len, cells)) for cells in columns]
    least = [max(len(word) for cell in cells for word in cell.split()) for cells in columns]
    room = width - (3 if width >= ROOMY_WIDTH else 2) * (len(columns) - 1) - 1
    if sum(least) > room:
        return None
    while sum(widths) > room:
        widths[max(range(len(widths)), key=lambda i: (widths[i] > least[i], widths[i]))] -= 1
    head, *rows = (
        tuple(textwrap.fill(x, n, break_on_hyphens=False) for x, n in zip(row, widths, strict=True))
        for row in (table.columns, *table.rows)
    )
    return Table(head, rows)


def _print_unbroken(console: Console, table: Table, title: str) -> None:
    """In too narrow a terminal, each cell gets a line."""
    if fitting := _wrapped(table, console.width):
        print_table(console, fitting, title)
        return
    _print_lines(console, ["", title], "bold")
    for name, *cells in table.rows:
        pairs = zip(table.columns[1:], cells, strict=True)
        _print_lines(console, [name, *(f"  {column}: {cell}" for column, cell in pairs if cell)])


def _legend(table: Table) -> Iterator[str]:
    yield from (text for column, text in ANSWER_LEGEND.items() if column in table.columns)
    if "gain" in table.columns:
        starred = any(gain.endswith("*") for (gain,) in table.keeping("gain").rows)
        yield "The gain is in whole calls" + ", or with * in device time" * starred + "."


def print_answers(given: Sequence[Answer], host: str, brief: bool = True) -> None:
    """The table of what to deploy, with its reasons, warnings and load lines below it."""
    console, table = open_console(), answer_table(given)
    if not given:
        _print_lines(console, ["", f"{host}: {whole_model.NOTHING_CONFIRMED}"])
        return
    if brief:
        all_called = all(x.advice.best.row.end_to_end_ms for x in given if x.advice.best)
        table = table.keeping(*BRIEF_ANSWER, *["device ms"] * (not all_called))
    _print_unbroken(console, table, f"What to deploy on {host}")
    console.print(" ".join(_legend(table)), style="dim")
    reasons = [(each.title, each.remarks[0]) for each in given]
    is_shared = len({why for _, why in reasons}) == 1
    _print_lines(console, (why if is_shared else f"{name}: {why}" for name, why in reasons), "dim")
    _print_lines(console, (f"{x.title}: {text}" for x in given for text in x.warnings), "yellow")
    console.print()
    _print_lines(console, (each.line.code for each in given if each.line.code))
    _print_lines(console, (f"# {x.plan.model.id}: {n}" for x in given for n in x.line.notes), "dim")


def _print_rates(console: Console, rates: Section, host: str, everything: bool) -> None:
    """A table for each model, since a column of their names would not fit in 80 characters."""
    columns = rates.table.columns[1:] if everything else language.BRIEF
    for model in dict.fromkeys(row[0] for row in rates.table.rows):
        own = rates.table.where(model.__eq__)
        table = own.keeping(*columns)
        title = f"{rates.title} of {model} on {host}"
        caption = language.GAP * ("gap" in table.columns)
        print_table(
            console, table, title, caption if everything else caption + language.differences(own)
        )


def _is_among(models: Collection[str] | None) -> Callable[[str], bool]:
    """A cell may have more after the model's name."""
    return lambda cell: models is None or cell.split()[0] in models


def print_details(
    results: HostResults, models: Collection[str] | None = None, everything: bool = True
) -> None:
    """Candidates, caveats and whole models. Without `everything`, the leading candidates alone."""
    console, is_shown = open_console(), _is_among(models)
    titles = {plan.model.full_name: model_title(plan) for plan in results.answerable}
    for model in sorted(filter(is_shown, results.view.structures)):
        table = candidates(results, model, everything).table
        table = table if everything else table.keeping(*BRIEF_CANDIDATE)
        print_table(console, table, titles.get(model, model), LEGEND)
    for caveat in (caveats.rejections, caveats.doubts, caveats.missing_work):
        section = caveat(results)
        print_table(console, section.table.where(is_shown), section.title)
    plans, peers = whole_model.plans(results), whole_model.peers(results)
    print_table(console, plans.table.where(is_shown), results.host.title)
    print_table(console, peers.table.where(is_shown), peers.title)


def _caveat_counts(results: HostResults, is_shown: Callable[[str], bool]) -> Iterator[str]:
    units = {caveats.missing_work: "job", caveats.rejections: "row", caveats.doubts: "selected row"}
    for caveat, unit in units.items():
        section = caveat(results)
        if rows := section.table.where(is_shown).rows:
            count = f"{len(rows)} {unit}{'s' * (len(rows) > 1)}"
            first = f", such as {rows[0][0]}: {rows[0][-1]}" * (caveat is caveats.missing_work)
            yield f"{section.title}: {count}{first.rstrip('.')}."


def print_ending(
    results: HostResults,
    paths: UserPaths | None,
    models: Collection[str] | None = None,
    everything: bool = False,
) -> None:
    """Any language models' rates, a count of each kind of caveat, and the answers.

    `paths` is None where no plan is kept, and so there is nothing to load.
    """
    console, host, is_shown = open_console(), results.host.title, _is_among(models)
    shown = list(filter(is_shown, results.view.structures))
    rates = language.rates(results, shown)
    _print_rates(console, rates, host, everything)
    if counts := list(_caveat_counts(results, is_shown)):
        pointer = ["The report lists them, as does `tunebench report --all`."] * (not everything)
        _print_lines(console, ["", *counts, *pointer], "yellow")
    # A GGUF file has rates, and nothing to load.
    if (given := list(answers(results, paths, shown))) or not rates.table.rows:
        print_answers(given, host)
