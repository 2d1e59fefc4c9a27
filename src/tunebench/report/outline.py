"""The words and tables of a report, in order. Markdown and HTML both show just these."""

from dataclasses import dataclass
from functools import cached_property

from tunebench.report import caveats, language, provenance, whole_model
from tunebench.report.answers import Answer, answers
from tunebench.report.candidates import candidates
from tunebench.report.load_line import UserPaths
from tunebench.report.results import HostResults
from tunebench.report.tables import Section

NEVER_POOLED = "Each host stands alone: timings are never pooled."
WHERE_TO_LOAD = "Run a line after import tunebench, from the folder above the results."


@dataclass(frozen=True)
class Outline:
    results: HostResults

    @property
    def subtitle(self) -> str:
        period = provenance.period(self.results)
        return f"Measured {period}." if period else "Nothing is measured yet."

    @cached_property
    def answers(self) -> list[Answer]:
        return list(answers(self.results, UserPaths()))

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
        quality = [each for each in [whole_model.quality(results)] if each.table.rows]
        return {
            "Whole models": [*self.headline, *quality, *(section(results) for section in details)],
            "Caveats": [section(results) for section in caveats.SECTIONS],
            "Provenance": [section(results) for section in provenance.SECTIONS],
            "Candidates": [candidates(results, model) for model in results.view.structures],
        }
