"""One job's rows."""

import json
from dataclasses import dataclass

from tunebench.backends import BACKENDS, family_of
from tunebench.errors import ShardError
from tunebench.store.rows import PLAN_BACKEND, Header, Row


@dataclass(frozen=True)
class Shard:
    header: Header
    rows: list[Row]

    @property
    def fingerprint(self) -> dict[str, str | None]:
        fields: dict[str, str | None] = json.loads(self.header.fingerprint)
        return fields

    @property
    def fastest(self) -> Row:
        """Of a peer's finished shard: its best variant."""
        return min((r for r in self.rows if r.status == "ok"), key=lambda r: r.median_ms or 0)

    def check_labels(self, name: str) -> None:
        """Refuse timings that are filed under another backend or device than the one that ran."""
        for row in self.rows:
            if problem := self._mislabelling(row):
                raise ShardError(
                    f"Shard {name} is refused: at {row.boundary}, {problem}. "
                    "Move it away and measure again."
                )

    def _mislabelling(self, row: Row) -> str | None:
        job_backend, device = self.header.job_backend, self.header.device
        family = family_of(row.backend)
        belongs_on = BACKENDS.get(family, device)
        if job_backend not in (row.backend, PLAN_BACKEND) or belongs_on != device:
            return f"a job of backend {job_backend} on {device} holds a {row.backend} row"
        if row.status == "ok" and (row.backend_active, row.device_active) != (family, device):
            return (
                f"{row.candidate} is labelled {row.backend} on {device}, "
                f"but ran as {row.backend_active} on {row.device_active}"
            )
        return None
