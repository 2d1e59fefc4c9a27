"""Opens a model as its settings describe it."""

from dataclasses import replace

from tunebench.config.settings import ModelSettings
from tunebench.frontends import open_network
from tunebench.frontends.network import Network, Workload
from tunebench.ir.graph import Graph


def network_of(model: ModelSettings, download: bool = False) -> Network:
    return open_network(
        model.source, download=download, task=model.task, architecture=model.architecture
    )


def open_graph(model: ModelSettings, download: bool = False) -> tuple[Network, Workload, Graph]:
    network = network_of(model, download)
    size = (model.image_size, model.image_size) if model.image_size else None
    asked = replace(
        Workload.from_label(model.workload),
        sequence_length=model.sequence_length,
        image_size=size,
        dimensions=model.dimensions,
    )
    workload = network.complete(asked)
    return network, workload, network.graph(workload)
