"""`tunebench compare`: what became faster or slower, for a person, a program or a pull request."""

import json
from typing import Literal

from tunebench.output import say
from tunebench.report import markdown
from tunebench.report.comparison import closing_lines, conclusion, host_lines, host_sections
from tunebench.report.comparison_record import comparison_record
from tunebench.report.terminal import open_console, print_table
from tunebench.store.comparison import compare
from tunebench.store.gate import Gate
from tunebench.store.snapshot import Snapshot

Form = Literal["terminal", "json", "markdown"]


def print_comparison(
    before: str, after: str, gate: Gate, everything: bool = False, form: Form = "terminal"
) -> int:
    """Returns the exit status."""
    comparison = compare(Snapshot.named(before), Snapshot.named(after))
    regressions, verdict = gate.regressions(comparison), conclusion(comparison, gate)
    hosts = [(x.title, host_sections(x, everything), host_lines(x)) for x in comparison.hosts]
    sides = [f"A: {before}", f"B: {after}"]
    if form == "json":
        say(json.dumps({"a": before, "b": after} | comparison_record(comparison, gate), indent=1))
    elif form == "markdown":
        say(markdown.summary(verdict, [*sides, *closing_lines(comparison)], hosts))
    else:
        console = open_console()
        console.print("\n".join(sides))
        for title, sections, lines in hosts:
            console.print(f"\n{title}", style="bold underline")
            for section in sections:
                print_table(console, section.table, section.title, section.caption)
            console.print("", *lines, sep="\n")
        console.print("", *closing_lines(comparison), sep="\n")
        console.print(verdict, style="bold")
    return int(bool(regressions))
