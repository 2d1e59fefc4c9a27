"""Splits a model that lists several sizes into one model for each."""

from dataclasses import replace

from tunebench.errors import ConfigError, InputError, SourceMissingError
from tunebench.frontends.network import Network, Workload
from tunebench.names import MARK
from tunebench.output import say
from tunebench.pipeline.run import Run, RunModel
from tunebench.runtime.samples import read_samples
from tunebench.store.sizes import latest_header, stored_names


def _at(model: RunModel, size: Workload) -> RunModel:
    settings = replace(
        model.settings,
        sequence_length=(size.sequence_length,) if size.sequence_length else (),
        image_size=size.image_size[:1] if size.image_size else (),
        dimensions=(size.dimensions,),
    )
    return replace(model, settings=settings)


def _with_samples_that_fit(models: list[RunModel], network: Network) -> list[RunModel]:
    """A file of samples has one shape. The other sizes are judged on random inputs."""
    file, misfits = models[0].settings.samples, {}
    for model in models if file else ():
        try:
            read_samples(file or "", network.graph(model.sizes[0]))
        except InputError as error:
            misfits[model.full_name] = error
    if len(misfits) == len(models):
        raise misfits[models[0].full_name]
    if misfits:
        say(f"The samples have another size than {', '.join(misfits)}, where inputs are random.")
    return [
        replace(x, settings=replace(x.settings, samples=None)) if x.full_name in misfits else x
        for x in models
    ]


def by_size(model: RunModel, run: Run) -> list[RunModel]:
    """Each size goes on under the name that has its latest measurements."""
    hosts, sizes = [local.host.name for local in run.local_hosts], model.sizes
    stored = [(host, name) for host in hosts for name in stored_names(run.store, host, model.id)]
    if len(sizes) == 1 and not any(MARK in name for _, name in stored):
        return [model]
    try:
        network = model.network()
    except SourceMissingError:  # It is skipped or refused with its reason later, or downloaded.
        return [_at(model, sizes[0])]
    headers = filter(None, (latest_header(run.store, host, name) for host, name in stored))
    named = {x.workload: bool(x.named_by_size) for x in sorted(headers, key=lambda x: x.run_id)}
    models: dict[str | None, RunModel] = {}
    for size in sizes:
        label = network.complete(size).label
        if label in models:
            raise ConfigError(f"Model {model.id} lists the size {label} twice. Keep one.")
        has_own_name = named.get(label, len(sizes) > 1)
        models[label] = replace(_at(model, size), workload=label if has_own_name else None)
    return _with_samples_that_fit(list(models.values()), network)
