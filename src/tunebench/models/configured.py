"""Opens a model as its settings describe it."""

from tunebench.graph.graph import Graph
from tunebench.models import open_network
from tunebench.models.network import Network, Workload
from tunebench.settings import ModelSettings


def open_graph(model: ModelSettings, download: bool = False) -> tuple[Network, Workload, Graph]:
    network = open_network(model.source, download=download)
    size = (model.image_size, model.image_size) if model.image_size else None
    workload = network.complete(Workload(model.sequence_length, size, dimensions=model.dimensions))
    return network, workload, network.graph(workload)
