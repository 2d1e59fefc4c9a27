"""A host's report.md, and RESULTS.md across hosts."""

import re
from collections.abc import Iterator, Sequence

from tunebench.report.tables import LEGEND, HostResults, Table, model_title

SUMMARY_CAPTION = (
    "Median time of the whole model, with its inputs already on the device. The default plan is "
    "what runs with no measurement, and the driver-only plan uses tunebench's own kernels alone. "
    "The error is the relative L2 distance from a float64 reference."
)
PEERS_CAPTION = (
    "Each plan beside the fastest peer on the same weights, inputs, math, accuracy check and "
    "timer. A gain under 1 means that the peer is faster. Memory is what each allocates on the GPU."
)
ENVIRONMENT_FIELDS = (
    "driver",
    "power_limit",
    "tier",
    "nvrtc",
    "cudnn",
    "cublas",
    "torch",
    "numpy",
    "blas",
    "threads",
    "cache",
    "time_budget",
)


def _text(value: str) -> str:
    """Keeps names and messages from being read as markup."""
    return re.sub(r"([\\`*|<>\[\]&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(value.split()))


def _table(table: Table) -> str:
    rule = ["--:" if table.is_numeric(column) else "---" for column in range(len(table.columns))]
    lines = [table.columns, rule, *([_text(cell) for cell in row] for row in table.rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _section(title: str, caption: str, table: Table) -> Iterator[str]:
    if table.rows:
        yield from (f"## {title}", caption, _table(table))


def _environment(results: HostResults) -> Table:
    prints = [history.fingerprint for history in results.ledger.histories.values()]
    values = {
        name: sorted({value for each in prints if (value := each.get(name))})
        for name in ENVIRONMENT_FIELDS
    }
    dates = sorted(
        {h.good.header.measured_at[:10] for h in results.ledger.histories.values() if h.good}
    )
    return Table(
        ("field", "value"),
        [(n, ", ".join(v)) for n, v in {**values, "measured": dates}.items() if v],
    )


def host_report(results: HostResults) -> str:
    blocks = [f"# {_text(results.host.title)}"]
    blocks += _section("Plans", SUMMARY_CAPTION, results.summary(results.plans))
    blocks += [
        f"- {_text(plan.model.id)}, batch {entry.batch}, {entry.math}: {_text(entry.why)}."
        for plan in results.plans
        for entry in plan.entries
        if entry.choice != "tuned" or entry.default_ms is None
    ]
    blocks += _section(
        "Against PyTorch", PEERS_CAPTION, results.against_peers(results.ledger.structures)
    )
    blocks += _section(
        "Stale or missing", "The next run tries these again where it can.", results.shortfalls()
    )
    blocks += _section(
        "Rejected candidates",
        "None of these was timed. `--remeasure` tries them again.",
        results.rejections(),
    )
    blocks += _section("Unstable or throttled", "Quote these rows with care.", results.doubts())
    blocks += _section("Environment", "What the timings were taken with.", _environment(results))
    blocks += _section(
        "Set-up costs",
        "Paid once in a process, and left out of every timing.",
        results.set_up_costs(),
    )
    titles = {plan.model.id: model_title(plan) for plan in results.plans}
    for model in sorted(results.ledger.structures):
        caption = (
            f"The leading candidates; timings.parquet has all. {_text(LEGEND)}. `x3` stands for "
            "three boundaries of "
            "equal work. `± ms` is half the median's 95% interval, and `host ms` the cost of a "
            "launch outside a CUDA graph."
        )
        blocks += _section(_text(titles.get(model, model)), caption, results.candidates(model))
    return "\n\n".join(blocks) + "\n"


def index(hosts: Sequence[HostResults]) -> str:
    blocks = ["# Results", f"Each host stands alone: timings are never pooled. {SUMMARY_CAPTION}"]
    for results in hosts:
        blocks.append(f"## [{_text(results.host.title)}]({results.host.name}/report.md)")
        blocks.append(
            _table(results.summary(results.plans)) if results.plans else "No plan is confirmed yet."
        )
        if (standings := results.against_peers(results.ledger.structures)).rows:
            blocks += [PEERS_CAPTION, _table(standings)]
    return "\n\n".join(blocks) + "\n"
