"""Hands the user's own module to the jobs of the PyTorch peers. Nothing else is unpickled."""

import io
import pickle
import sys
from pathlib import Path

import cloudpickle
import torch

from tunebench.errors import ConfigError
from tunebench.frontends.pytorch.calls import ModuleCall


def write_call(call: ModuleCall, path: Path) -> None:
    """cloudpickle takes along a class that was defined in a notebook or in the script itself."""
    try:
        torch.save(call, content := io.BytesIO(), pickle_module=cloudpickle)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise ConfigError(
            "The PyTorch peers run in other processes, and the module cannot be sent there "
            f"({error}). Remove what cannot be pickled, or drop those backends."
        ) from error
    folders = [str(Path(each).absolute()) for each in sys.path]  # For classes that are imported.
    path.write_bytes(pickle.dumps((folders, content.getvalue())))


def read_call(path: Path) -> ModuleCall:
    folders, content = pickle.loads(path.read_bytes())
    sys.path += folders
    call: ModuleCall = torch.load(io.BytesIO(content), "cpu", weights_only=False)
    return call
