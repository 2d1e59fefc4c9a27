"""Prints results."""

import re
from collections.abc import Collection

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from tunebench.output import discard_output
from tunebench.report import language
from tunebench.report.tables import LEGEND, HostResults, Table, model_title

PIPED_WIDTH, ROOMY_WIDTH = 200, 120
MOST_NOTES = 10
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


def _print_notes(
    console: Console, table: Table, title: str, models: Collection[str] | None
) -> None:
    """Each row starts with its model's name."""
    rows = [row for row in table.rows if models is None or row[0].split()[0] in models]
    more = len(rows) - MOST_NOTES
    print_table(
        console,
        Table(table.columns, rows[:MOST_NOTES]),
        title,
        f"{more} more are in the report." * (more > 0),
    )


def _print_recommendations(console: Console, table: Table) -> None:
    """Narrow enough for any terminal: the reasons go below."""
    brief = (name for name in table.columns if name in BRIEF_RECOMMENDATION)
    reasons = table.keeping("model", "why").rows
    if len({why for _, why in reasons}) == 1:
        caption = reasons[0][1]
    else:
        caption = "\n".join(f"{model}: {why}" for model, why in reasons)
    print_table(console, table.keeping(*brief), "What to deploy", caption)


def _print_ledger(console: Console, view: Table, host: str, everything: bool) -> None:
    """A table for each model, since a column of their names would not fit in 80 characters."""
    names = [name for name in view.columns[1:] if everything or name in language.BRIEF]
    for model in dict.fromkeys(row[0] for row in view.rows):
        own = Table(view.columns, [row for row in view.rows if row[0] == model])
        own = own.keeping(*names).without_blank_columns()
        title = f"{language.TITLE} of {model} on {host}"
        print_table(console, own, title, language.GAP * ("gap" in own.columns))


def print_results(
    results: HostResults, models: Collection[str] | None = None, everything: bool = False
) -> None:
    console = open_console()
    titles = {plan.model.full_name: model_title(plan) for plan in results.answerable}
    shown = [
        model for model in sorted(results.view.structures) if models is None or model in models
    ]
    for model in shown:
        table = results.candidates(model, everything)
        brief = table.keeping(
            "boundary", "batch", "math", "backend", "candidate", "median ms", "pick"
        )
        print_table(console, table if everything else brief, titles.get(model, model), LEGEND)
    _print_notes(console, results.rejections(), "Rejected candidates", models)
    _print_notes(console, results.doubts(), "Unstable or throttled", models)
    _print_notes(console, results.missing_work(), "Stale or missing", models)
    summary = results.summary([p for p in results.plans if p.model.full_name in shown])
    print_table(console, summary.without_blank_columns(), results.host.title)
    print_table(console, results.against_peers(shown).without_blank_columns(), results.peers_title)
    _print_recommendations(console, results.recommendations(shown))
    _print_ledger(console, language.ledger_table(results, shown), results.host.title, everything)
