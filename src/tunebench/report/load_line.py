"""The call of `tunebench.load` that runs a recommendation, as text to paste."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tunebench.backends import is_plugged
from tunebench.engines import is_loadable
from tunebench.frontends.sources import is_path
from tunebench.ir.precision import MATHS
from tunebench.plan.file import MIXED, Entry, ModelInfo, Plan
from tunebench.report.results import HostResults
from tunebench.store.folder import EXPORTS, Store
from tunebench.store.origin import path_hash
from tunebench.store.rows import is_peer
from tunebench.tuning.confirmation import DRIVER_ONLY
from tunebench.tuning.recommendation import Option, Recommendation, recommend


@dataclass(frozen=True)
class UserPaths:
    """Where the user's files are. Results keep no folders, so a page has only these defaults."""

    results: Path = Path("results")
    sources: Mapping[str, str] = field(default_factory=dict)
    """By model id."""
    plugins: Sequence[str] | None = None
    """Those that are not installed, or None if that is not known."""


@dataclass(frozen=True)
class LoadLine:
    code: str
    """Empty if `load` runs none of the options."""
    notes: Sequence[str] = ()
    """What the reader must fill in, and where it runs something else than was recommended."""


def _literal(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str) and value.isprintable():
        return json.dumps(value, ensure_ascii=False)
    return repr(value)


def _source(model: ModelInfo, store: Store, paths: UserPaths) -> str | None:
    """None for a local file that is neither a module's export nor beside the results."""
    if model.id in paths.sources:
        return paths.sources[model.id]
    if not is_path(model.source):
        return model.source
    exports = (store.root / EXPORTS / model.id).rglob("*.onnx")
    places = Path("..", model.source), *(each.relative_to(store.root) for each in exports)
    found = next((place for place in places if path_hash(place) in model.path_hashes), None)
    return os.path.normpath(paths.results / found) if found else None


def _can_load(option: Option) -> bool:
    return not is_peer(option.backend) or is_loadable(option.backend, option.row.candidate or "")


def _follows_budget(option: Option, sizes: Sequence[Plan]) -> bool:
    """Whether `load` runs it unasked. Naming the math would lift the budget's cap on the batch."""
    chosen = {x.recommended and (x.recommended.batch, x.recommended.math) for x in sizes}
    return (option.batch, option.precision) in chosen and all(
        each and each[1] == option.precision for each in chosen
    )


def _engine(option: Option, entries: Sequence[Entry], on_gpu: bool) -> dict[str, object]:
    """The arguments that keep `load` from running another engine than the option's."""
    if is_peer(option.backend):
        return {"backend": option.backend}
    if any(entry.fingerprint.get("policy") == DRIVER_ONLY for entry in entries):
        return {"driver_only": True}
    if any(entry.peer for entry in entries):
        return {"backend": "library"} if on_gpu else {"driver_only": True}
    return {}


def load_line(
    results: HostResults, plan: Plan, advice: Recommendation, paths: UserPaths
) -> LoadLine:
    model, option, notes = plan.model, advice.best, []
    if option and not _can_load(option):
        loadable = list(filter(_can_load, results.options[model.full_name]))
        other = recommend(loadable, advice.budget).best
        instead = f" The line loads {other}, the best that it can run." if other else ""
        notes.append(f"tunebench.load cannot run {option.backend} {option.row.candidate}.{instead}")
        option = other
    if option is None:
        return LoadLine("", notes)

    if (source := _source(model, results.view.store, paths)) is None:
        notes.append(f"Put the folder of {model.source} before its name; results do not keep it.")
    sizes = [each for each in results.plans if each.model.id == model.id]
    maths = MATHS if option.precision == MIXED else (option.math,)
    entries = [x for each in sizes for x in (*each.entries, *each.mixed) if x.math in maths]
    steps = (step for entry in entries for step in entry.steps)
    plugged = sorted({step.backend.partition(".")[2] for step in steps if is_plugged(step.backend)})
    if plugged and paths.plugins is None:
        notes.append(f"Unless installed, add plugins=[...] with the file of {', '.join(plugged)}.")

    header = results.view.latest(model.full_name).header
    # The plan's own file leaves no doubt of the id, the host or its label.
    file = Store(paths.results).plan_path(results.view.host, model.id)
    arguments = {
        "plan": sizes and str(file),
        "math": not _follows_budget(option, sizes) and option.precision,
        "task": header.task != "auto" and header.task,
        "architecture": header.named_architecture,
        **_engine(option, entries, bool(results.host.gpu)),
        "plugins": plugged and list(paths.plugins or ()),
    }
    named = (f"{name}={_literal(value)}" for name, value in arguments.items() if value)
    listed = ", ".join([_literal(source or model.source), *named])
    return LoadLine(f"model = tunebench.load({listed})", notes)
