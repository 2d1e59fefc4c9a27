"""Prints results."""

import re
from collections.abc import Collection

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from tunebench.output import discard_output
from tunebench.report import caveats, language, whole_model
from tunebench.report.answers import recommendations
from tunebench.report.candidates import LEGEND, candidates
from tunebench.report.results import HostResults, model_title
from tunebench.report.tables import Section, Table

PIPED_WIDTH, ROOMY_WIDTH = 200, 120
MOST_NOTES = 10
BRIEF_CANDIDATE = "boundary", "batch", "math", "backend", "candidate", "median ms", "pick"
BRIEF_RECOMMENDATION = "model", "for", "deploy", "p95 ms", "items/s", "tokens/s"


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


def _print_recommendations(console: Console, table: Table) -> None:
    """The reasons go below the table, so that it fits any terminal."""
    reasons = table.keeping("model", "why").rows
    is_shared = len({why for _, why in reasons}) == 1
    caption = reasons[0][1] if is_shared else "\n".join(map(": ".join, reasons))
    print_table(console, table.keeping(*BRIEF_RECOMMENDATION), "What to deploy", caption)


def _print_rates(console: Console, rates: Section, host: str, everything: bool) -> None:
    """A table for each model, since a column of their names would not fit in 80 characters."""
    columns = rates.table.columns[1:] if everything else language.BRIEF
    for model in dict.fromkeys(row[0] for row in rates.table.rows):
        table = rates.table.where(model.__eq__).keeping(*columns)
        title = f"{rates.title} of {model} on {host}"
        print_table(console, table, title, language.GAP * ("gap" in table.columns))


def print_results(
    results: HostResults, models: Collection[str] | None = None, everything: bool = False
) -> None:
    def is_shown(name: str) -> bool:  # A cell may have more after the model's name.
        return models is None or name.split()[0] in models

    console, host = open_console(), results.host.title
    titles = {plan.model.full_name: model_title(plan) for plan in results.answerable}
    shown = sorted(filter(is_shown, results.view.structures))
    for model in shown:
        table = candidates(results, model, everything).table
        table = table if everything else table.keeping(*BRIEF_CANDIDATE)
        print_table(console, table, titles.get(model, model), LEGEND)
    for caveat in (caveats.rejections, caveats.doubts, caveats.missing_work):
        section = caveat(results)
        table = section.table.where(is_shown)
        more = len(table.rows) - MOST_NOTES
        caption = f"{more} more are in the report." * (more > 0)
        print_table(console, Table(table.columns, table.rows[:MOST_NOTES]), section.title, caption)
    plans, peers = whole_model.plans(results), whole_model.peers(results)
    said = (each for each in whole_model.time_caveats(results) if is_shown(each.partition(": ")[0]))
    print_table(console, plans.table.where(is_shown), host, "\n".join(said))
    print_table(console, peers.table.where(is_shown), peers.title)
    _print_recommendations(console, recommendations(results, shown))
    _print_rates(console, language.rates(results, shown), host, everything)
