"""Exports one checkpoint, in a process of its own, so that the caller stays free of PyTorch.

It reads a request as JSON, and prints the outcome as JSON.
"""

import json
import sys
from pathlib import Path

from tunebench.errors import TunebenchError
from tunebench.frontends.checkpoints.checkpoint import read_checkpoint
from tunebench.frontends.pytorch.calls import ModuleCall
from tunebench.frontends.pytorch.example_inputs import example_inputs
from tunebench.frontends.pytorch.export import Exporter, quietly
from tunebench.frontends.pytorch.upstream import upstream_module


def main(weights: str, output: str, with_head: bool, config: dict[str, object]) -> str:
    checkpoint = read_checkpoint(Path(weights))
    checkpoint.config, checkpoint.with_head = config, with_head
    with quietly():
        module = upstream_module(checkpoint)
        call = ModuleCall(module, (), example_inputs(module.model, weights))
        return Exporter(call, weights).write(Path(output))


if __name__ == "__main__":
    try:
        outcome = {"message": main(**json.load(sys.stdin))}
    except TunebenchError as error:
        outcome = {"message": str(error), "error": type(error).__name__}
    print(json.dumps(outcome))
