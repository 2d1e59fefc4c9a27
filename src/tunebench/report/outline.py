"""The words and tables of a report, in order. Markdown and HTML both show just these."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tunebench.report import caveats, language, provenance, whole_model
from tunebench.report.answers import Answer, answers
from tunebench.report.tables import LEGEND, HostResults, Table, figure

NOTHING_CONFIRMED = "No plan is confirmed yet."
NEVER_POOLED = "Each host stands alone: timings are never pooled."
NO_PHASES = "No call was timed end to end in these results, so there are no phases to show."
NO_CEILINGS = "This host's ceilings were not measured, so the roofline has no roofs."
NO_HISTORY = "There is no earlier run to compare with."


@dataclass(frozen=True)
class Section:
    title: str
    caption: str
    table: Table
    if_empty: str = "None."
    notes: Sequence[str] = ()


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
    def view(self) -> list[Section]:
        """It leads the report, where the host has run a language model."""
        table, notes = language.ledger_table(self.results), language.ledger_notes(self.results)
        return [Section(language.TITLE, language.CAPTION, table, notes=notes)] if table.rows else []

    @cached_property
    def headline(self) -> list[Section]:
        """What the index repeats."""
        return [_plans(self.results), _peers(self.results)]

    @cached_property
    def chapters(self) -> dict[str, list[Section]]:
        return {
            "Whole models": [*self.headline, *_whole_models(self.results)],
            "Caveats": _caveats(self.results),
            "Provenance": _provenance(self.results),
            "Candidates": _candidates(self.results),
        }


def _plans(results: HostResults) -> Section:
    return Section(
        "Plans",
        "Median time of the whole model, with its inputs already on the device. The default plan "
        "is what runs with no measurement, and the driver-only plan uses tunebench's own kernels "
        "alone. The error is the relative L2 distance from a float64 reference.",
        results.summary(results.plans).without_blank_columns(),
        NOTHING_CONFIRMED,
        [
            f"{plan.model.full_name}, batch {entry.batch}, {entry.math}: {entry.why}."
            for plan in results.plans
            for entry in plan.entries
            if entry.choice != "tuned" or entry.default_ms is None
        ],
    )


def _peers(results: HostResults) -> Section:
    return Section(
        results.peers_title,
        "Each plan beside the fastest peer on the same weights, inputs, math, accuracy check and "
        "timer. A gain under 1 means that the peer is faster. Memory is what each allocates on "
        "the GPU.",
        results.against_peers(results.view.structures).without_blank_columns(),
        "No peer was measured on the same work.",
    )


def _whole_models(results: HostResults) -> list[Section]:
    options = whole_model.options_table(results)
    optional = {"end-to-end ms": "End-to-end latency", "mJ/item": "Energy"}
    return [
        Section(
            "Latency, throughput and energy",
            "Every option that a recommendation chooses from. Device time starts with the inputs "
            "on the device, and items/s follows from it. End to end is a whole call on NumPy "
            "arrays.",
            options,
            NOTHING_CONFIRMED,
            [
                f"{what} was not measured."
                for c, what in optional.items()
                if c not in options.columns
            ],
        ),
        Section(
            "Phases of a call",
            "Where a call of the loaded model spends its time. Phases can overlap, so they need "
            "not add up to the call.",
            whole_model.phases_table(results),
            NO_PHASES,
        ),
        Section(
            "Mixed precision",
            "The plan that gives each boundary its own math under the error limit, beside the two "
            "pure plans on the same inputs. There is none where tf32 alone meets the limit, or "
            "where no boundary can take it.",
            whole_model.mixed_table(results.view),
            "No mixed plan was measured.",
        ),
        Section(
            "History",
            "The kept plan in each run that confirmed it. Runs drift apart by themselves, so let "
            "tunebench compare judge a difference.",
            whole_model.history_table(results.view),
            NO_HISTORY,
        ),
    ]


def _caveats(results: HostResults) -> list[Section]:
    return [
        Section(
            "Stale or missing",
            "Jobs that were skipped, failed or are out of date. The next run tries these again "
            "where it can.",
            results.missing_work(),
        ),
        Section(
            "Rejected candidates",
            "None of these was timed. A run with --remeasure tries them again.",
            results.rejections(),
        ),
        Section(
            "Unstable or throttled",
            "Selected and whole-model rows. Quote these with care.",
            results.doubts(),
        ),
        Section(
            "Unstable or throttled, and not selected",
            "How many other candidates were. timings.parquet names each.",
            caveats.doubtful_losers(results),
        ),
        Section(
            "Ties",
            "The selected candidate is not clearly faster than another.",
            caveats.ties(results),
        ),
        Section(
            "Unsupported candidates",
            "Their backend declined them. timings.parquet names each.",
            caveats.declined(results),
        ),
    ]


def _provenance(results: HostResults) -> list[Section]:
    return [
        Section(
            "Environment", "What the timings were taken with.", provenance.environment(results)
        ),
        Section("Models", "What was run.", provenance.sources(results)),
        Section("Runs", "Where the current rows come from.", provenance.runs(results)),
        Section(
            "Ceilings",
            "The most that this host was seen to do, on a large copy and a large matrix product.",
            provenance.ceilings(results),
            NO_CEILINGS,
        ),
        Section(
            "Set-up costs",
            "Paid once in a process, and left out of every timing.",
            results.set_up_costs(),
        ),
    ]


def _candidates(results: HostResults) -> list[Section]:
    caption = (
        f"The leading candidates; timings.parquet has all. In the pick column, {LEGEND}. x3 stands "
        "for three boundaries of equal work. ± ms is half the median's 95% interval, and host ms "
        "the cost of a launch outside a CUDA graph."
    )
    return [
        Section(f"Candidates of {model}", caption, results.candidates(model))
        for model in results.view.structures
    ]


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
