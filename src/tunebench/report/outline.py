"""The words and tables of a report, in order. Markdown and HTML both show just these."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tunebench.report import caveats, language, provenance, whole_model
from tunebench.report.answers import Answer, answers
from tunebench.report.candidates import candidates
from tunebench.report.results import HostResults
from tunebench.report.tables import Section, Table, figure
from tunebench.report.whole_model import NOTHING_CONFIRMED

NEVER_POOLED = "Each host stands alone: timings are never pooled."


@dataclass(frozen=True)
class Outline:
    results: HostResults

    @property
    def subtitle(self) -> str:
        period = provenance.period(self.results)
        return f"Measured {period}." if period else "Nothing is measured yet."

    @cached_property
    def answers(self) -> list[Answer]:
        return list(answers(self.results))

    @cached_property
    def language(self) -> list[Section]:
        """The table of language models, where the host has run any."""
        return [language.rates(self.results)] if self.results.token_rates else []

    @cached_property
    def headline(self) -> list[Section]:
        """What the index repeats."""
        return [whole_model.plans(self.results), whole_model.peers(self.results)]

    @cached_property
    def chapters(self) -> dict[str, list[Section]]:
        results = self.results
        details = whole_model.options, whole_model.phases, whole_model.mixed, whole_model.history
        return {
            "Whole models": [*self.headline, *(section(results) for section in details)],
            "Caveats": [section(results) for section in caveats.SECTIONS],
            "Provenance": [section(results) for section in provenance.SECTIONS],
            "Candidates": [candidates(results, model) for model in results.view.structures],
        }


def side_by_side(outlines: Sequence[Outline]) -> list[Section]:
    """A column for each host, where there are several. A row is one model's shapes and work."""
    times: dict[tuple[str, str, int, str, str], dict[str, str]] = {}
    for outline in outlines:
        host = outline.results.host.name
        for plan in outline.results.plans:
            for entry in plan.entries:
                model, cold = plan.model, entry.fingerprint.get("cache") == "cold"
                math = entry.math + " (cold cache)" * cold
                work = model.id, model.workload or "", entry.batch, math, model.structure
                times.setdefault(work, {})[host] = figure(entry.median_ms)
    hosts = [outline.results.host.name for outline in outlines]
    rows = [
        (model, workload, str(batch), math, *(by_host.get(host, "") for host in hosts))
        for (model, workload, batch, math, _), by_host in sorted(times.items())
    ]
    caption = "Each host's plan, in ms of device time. A blank was not measured there."
    table = Table(("model", "workload", "batch", "math", *hosts), rows)
    return [Section("Side by side", caption, table, NOTHING_CONFIRMED)] if hosts[1:] else []
