"""Runs a checkpoint that has no architecture of ours through a cached export of upstream's."""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import chain
from pathlib import Path

import psutil

from tunebench import errors
from tunebench.files import cache_folder, digest
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.checkpoints.sentence_modules import read_sentence_modules
from tunebench.frontends.network import Task
from tunebench.frontends.pytorch.export_folder import exported_file
from tunebench.frontends.pytorch.libraries import require_libraries
from tunebench.frontends.pytorch.network import ExportedEmbedder, ExportedNetwork

METHOD = 2
"""Raise this when a change to the export makes the cached ones wrong."""
BYTES_A_PARAMETER = 16
"""The module, the ONNX file, our import of that, and the evaluator that checks the import."""
ISOLATED = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}


def exported_network(checkpoint: Checkpoint, task: Task, why: str) -> ExportedNetwork:
    """`why` is what keeps our own architectures from running it."""
    settings = json.dumps([METHOD, checkpoint.with_head, checkpoint.config], sort_keys=True)
    identity = digest([f"{checkpoint.identity} {settings}".encode()])
    folder = cache_folder() / "exports" / identity
    file = exported_file(folder, identity, partial(_export, checkpoint, why))
    # Each machine makes its own export, and a plan from one must suit the others.
    file.identity, file.origin = identity, checkpoint.origin
    if task == "embedding":
        embedder = ExportedEmbedder.of(file)
        embedder.modules = read_sentence_modules(Path(checkpoint.origin))
        chunks = (chunk for each in embedder.modules.files for chunk in each.chunks())
        file.identity = digest(chain([identity.encode()], chunks))
        return embedder
    network = ExportedNetwork.of(file)
    network.upstream, network.export = checkpoint, file.path
    return network


def _export(checkpoint: Checkpoint, why: str, output: Path) -> None:
    require_libraries(checkpoint.config, why)
    needed, free = BYTES_A_PARAMETER * checkpoint.parameters, psutil.virtual_memory().available
    if needed > free:
        raise errors.DoesNotFitError(
            f"{why} Exporting it from PyTorch takes about {needed / 2**30:.0f} GiB of RAM, and "
            f"{free / 2**30:.0f} GiB are free. Use a machine with more."
        )
    print(f"Exporting {checkpoint.origin} from PyTorch. This happens once.", file=sys.stderr)
    request = {
        "weights": checkpoint.origin,
        "output": str(output),
        "with_head": checkpoint.with_head,
        "config": checkpoint.config,
    }
    # Without -P, a repository's own files could be imported from the working folder.
    done = subprocess.run(
        [sys.executable, "-P", "-m", __package__],
        input=json.dumps(request),
        capture_output=True,
        text=True,
        env=os.environ | ISOLATED,
        check=False,
    )
    if done.returncode:
        cause = "".join(done.stderr.strip().splitlines()[-1:]) or f"status {done.returncode}"
        raise errors.SourceError(f"The export of {checkpoint.origin} crashed: {cause}")
    outcome = json.loads(done.stdout.splitlines()[-1])
    if "error" in outcome:
        raise getattr(errors, outcome["error"])(outcome["message"])
    print(outcome["message"], file=sys.stderr)
