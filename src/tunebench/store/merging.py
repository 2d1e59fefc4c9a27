"""Checks the results of another machine, and adds them to a store."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tunebench.backends import BACKENDS
from tunebench.devices.identity import Host
from tunebench.errors import ShardError
from tunebench.files import write_atomically
from tunebench.names import MARK, id_of
from tunebench.store import records
from tunebench.store.folder import Store
from tunebench.store.origin import stored_origin
from tunebench.store.records import read_host
from tunebench.store.rows import MIXED_BACKEND, PLAN_BACKEND
from tunebench.store.shard import Shard
from tunebench.store.sizes import current_names, stored_names, write_sizes


def _mismatch(shard: Shard, host: Host, path: Path) -> str | None:
    header, hardware = shard.header, host.gpu.name if host.gpu else host.cpu
    measured_on = shard.fingerprint.get("device", hardware)
    # Every peer and plugin fingerprints its own code.
    own = header.job_backend in (*BACKENDS, PLAN_BACKEND, MIXED_BACKEND)
    if not own and f"{header.job_backend}_kernels" not in shard.fingerprint:
        return f"its backend {header.job_backend!r} is unknown"
    if header.run_id != path.stem:
        return f"it is named for run {path.stem} but holds run {header.run_id}"
    if (header.device == "cuda", measured_on) != (host.gpu is not None, hardware):
        return f"it lies under {host.title}, but ran as {header.device} on {measured_on}"
    return None


def checked_shards(store: Store, name: str) -> Iterator[Path]:
    """Each of a host's shards, once its format, its host and its backend are found to be right."""
    host = read_host(store, name)
    if not host.name == name == host.name_from_parts:
        raise ShardError(
            f"{store.root / name} is refused: its host.json describes {host.name_from_parts}. "
            "Give the folder its own name back; a `label` keeps like machines apart."
        )
    for job in store.jobs(name):
        for path, shard in zip(store.paths(job), store.shards(job), strict=True):
            if problem := _mismatch(shard, host, path):
                raise ShardError(f"Shard {path} is refused: {problem}. Move it away and try again.")
            yield path


def _is_ahead(source: Store, target: Store, host: str, *models: str) -> bool:
    """By run ids, which keep their order when a clock is set back."""
    theirs, ours = (
        max((path.stem for x in models for path in store.shard_paths(host, x)), default="")
        for store in (source, target)
    )
    return theirs > ours


def _check_ids(source: Store, other: Store, host: str) -> None:
    """One store may have replaced a model on purpose, and then has its runs too."""
    for model in sorted({id_of(job.model) for job in source.jobs(host)}):
        new, old = (stored_origin(store, host, model) for store in (source, other))
        if new and old and not new.is_same_model(old):
            runs = ({path.stem for path in store.shard_paths(host)} for store in (source, other))
            if not {new.run_id, old.run_id} & set.intersection(*runs):
                raise ShardError(
                    f"{source.root / host} is refused: its {model} is from {new.source}, and that "
                    f"of {other.root / host} is another model, from {old.source}. Tune one of them "
                    f"again with another --id, or move its shards/{model} away."
                )


def _copy_records(source: Store, target: Store, host: str) -> None:
    """What was last asked of a model goes with its latest shards, as a host's ceilings do."""
    if not target.has_host(host):
        records.write_host(target, read_host(source, host))
    for model_id in {id_of(job.model) for job in source.jobs(host)}:
        ahead = _is_ahead(source, target, host, model_id, f"{model_id}{MARK}*")
        names = current_names(source if ahead else target, host, model_id)
        if (
            len(names | stored_names(source, host, model_id) | stored_names(target, host, model_id))
            > 1
        ):
            write_sizes(target, host, model_id, names)
    for model in {job.model for job in source.jobs(host)}:
        if _is_ahead(source, target, host, model):
            if requests := records.requests_of(source, host, model):
                records.write_requests(target, host, model, requests)
            if records.budget_path(source, host, model).exists():
                records.write_budget(target, host, model, records.read_budget(source, host, model))
    new, old = records.read_ceilings(source, host), records.read_ceilings(target, host)
    if new and (old is None or _is_ahead(source, target, host, "*")):
        records.write_ceilings(target, host, new)


def merge(sources: Sequence[tuple[Store, str]], target: Store) -> dict[str, int]:
    """Everything is checked before anything is written. Gives the count of new shards, by host."""
    shards: dict[Path, Path] = {}
    hosts = {name: read_host(target, name) for name in target.hosts()}
    for source, name in sources:
        if hosts.setdefault(name, read_host(source, name)) != read_host(source, name):
            raise ShardError(
                f"{source.root / name} is refused: another host has that name already. Tune one of "
                "them again with a `label`."
            )
        for path in checked_shards(source, name):
            place = path.relative_to(source.root)
            twin = target.root / place if (target.root / place).exists() else shards.get(place)
            if twin is None:
                shards[place] = path
            elif twin.read_bytes() != path.read_bytes():
                raise ShardError(
                    f"Shard {path} is refused: {twin} has its name and other contents, and "
                    "measurements are never replaced. Move one of them away."
                )
        for model in records.budgeted_models(source, name):
            records.read_budget(source, name, model)
        for other in {target, *(store for store, host in sources if host == name)} - {source}:
            _check_ids(source, other, name)

    for source, name in sources:
        _copy_records(source, target, name)
        for path in (path for path in shards.values() if source.root / name in path.parents):
            write_atomically(target.root / path.relative_to(source.root), path.read_bytes())
    return {name: sum(place.parts[0] == name for place in shards) for _, name in sources}
