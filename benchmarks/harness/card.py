"""Everything that needs the GPU."""

import torch

from tunebench.devices.cards import usable_cards
from tunebench.devices.lease import lease

DEVICE, MATH, DTYPE, BACKENDS = "cuda", "fp16", torch.float16, ["cuda", "library"]


def reserved():
    """While this is held, a tune compiles its kernels and then waits for the card."""
    return lease(usable_cards(0))


def tensors(arrays):
    return [torch.from_numpy(each).to(DEVICE) for each in arrays]


def cupy_arrays(arrays):
    import cupy

    return list(map(cupy.asarray, arrays))


def synchronizer():
    """It waits for the default stream, which is CuPy's too."""
    return torch.cuda.current_stream().synchronize


def captured(run):
    """A function that replays `run` as a CUDA graph, and the tensor that this writes."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
        run()
    with torch.cuda.graph(graph, stream=stream):
        output = run()
    return graph.replay, output
