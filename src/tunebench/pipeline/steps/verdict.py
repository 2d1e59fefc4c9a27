"""Fails if anything has no plan. It follows every target's report, so a gap holds none up."""

from tunebench.pipeline.run import LocalHost, Run, RunFolder
from tunebench.pipeline.scheduling.gaps import Gap, require_no_gaps


def main(start: RunFolder, *targets: str) -> None:
    gaps, local_hosts = list[Gap](), list[LocalHost]()
    for root in (start.root / target for target in targets):
        local_hosts += start.read(root / "identity.json", Run).local_hosts
        if (root / "report.json").exists():
            gaps += start.read(root / "report.json", list[Gap])
    require_no_gaps(gaps, local_hosts)
