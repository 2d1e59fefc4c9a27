"""Sizes past which a file or a config is refused, before memory is spent on it.

Each is far above real use. docs/files.md states them.
"""

from dataclasses import dataclass

from tunebench.errors import LimitError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    advice: str = "It is probably damaged; fetch or export it again."

    def check(self, amount: int, what: str) -> None:
        """`what` is the subject of the message, such as "The header of model.safetensors"."""
        if amount > self.most:
            raise LimitError(
                f"{what} has {amount:,} {self.unit}, and the limit is {self.most:,}. {self.advice}"
            )

    def check_so_far(self, amount: int, what: str) -> None:
        """For what is too large even to be counted to its end."""
        if amount > self.most:
            raise LimitError(
                f"{what} has more than the limit of {self.most:,} {self.unit}. {self.advice}"
            )


HEADER_BYTES = Limit(64 << 20, "bytes")
"""What describes the tensors: a weights file's header, a shard index or a config.json."""
GRAPH_BYTES = Limit((2 << 30) - 1, "bytes", "Export it with its weights as external data.")
"""An ONNX file, less its external data. Protobuf itself reads no more."""
GRAPH_NODES = Limit(200_000, "nodes", "Export a part of the model, or leave its loops rolled.")
TENSOR_ELEMENTS = Limit(1 << 32, "elements", "Check the model's sizes.")
"""A weight, or one item of an activation. A batch that outgrows the memory gets a row instead."""
COMPUTED_ELEMENTS = Limit(1 << 29, "elements", "Check the model's sizes.")
"""A constant that an import would make out of less, so that a small file cannot fill the memory."""
CONFIG_BYTES = Limit(1 << 20, "bytes", "Check that this is the config file.")
CONFIG_VALUES = Limit(
    20_000, "values", "Split it, or look for YAML aliases that repeat each other."
)
JOBS = Limit(10_000, "jobs", "Tune fewer models, batches or math modes in one run.")
"""On one target: every model at every batch, math and backend."""
