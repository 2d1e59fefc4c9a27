"""Prints figures, stores them and judges them. It needs neither a GPU nor PyTorch."""

import csv
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    what: str
    measured: float | None
    sign: str
    limit: float

    @property
    def met(self):
        if self.measured is None:
            return False
        return self.measured <= self.limit if self.sign == "≤" else self.measured >= self.limit


def print_row(*cells):
    texts = (f"{x:.4g}" if isinstance(x, float) else "" if x is None else str(x) for x in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_targets(targets):
    """Gives the exit status."""
    print_header("", "measured", "target", "")
    for each in targets:
        print_row(each.what, each.measured, f"{each.sign} {each.limit}", "" if each.met else "MISS")
    return int(not all(each.met for each in targets))


def store(path, row, columns, case):
    """In a CSV file, in place of the row that is the same in the columns `case`."""
    rows = [*csv.DictReader(path.read_text().splitlines())] if path.exists() else []
    rows.append({key: f"{x:.4g}" if isinstance(x, float) else x for key, x in row.items()})
    by_case = {tuple(str(each[name]) for name in case): each for each in rows}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(by_case[each] for each in sorted(by_case))
