"""The upstream modules under `torch.compile`."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from torch import nn

from harness import card, timing
from harness.models import CHANNELS_LAST, EAGER_ATTENTION, MODELS, PATCH_PRODUCT


def reference_path(folder, name, batch):
    return folder / "models" / f"{name}-{batch}.npy"


@torch.no_grad()
def save_reference(folder, name, batch, module=None):
    """What the module gives in fp32."""
    torch.backends.cudnn.allow_tf32 = False
    module, given = module or MODELS[name].module(), card.tensors(MODELS[name].inputs(batch))
    np.save(reference_path(folder, name, batch), module.to(card.DEVICE)(*given).cpu().numpy())
    torch.cuda.empty_cache()  # Dozens of workers share the card.


def _configure(compile_threads, **options):
    from torch._inductor import config

    torch.set_grad_enabled(False)
    for key, value in (options | {"compile_threads": compile_threads}).items():
        setattr(config, key, value)


class PatchProduct(nn.Module):
    """In place of a convolution whose windows lie side by side."""

    def __init__(self, convolution):
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

    def forward(self, x):
        height, width = self.weight.shape[2:]
        patches = x.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 1, 3, 5)
        y = nn.functional.linear(patches.flatten(3), self.weight.flatten(1), self.bias)
        return y.permute(0, 3, 1, 2)


def _simplify_vision_transformer(module):
    """While it is traced, transformers makes a mask of ones for each attention that it knows.

    At 197 tokens PyTorch then multiplies in float32, which doubles ViT's time.
    """
    from transformers import AttentionInterface

    AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
    module.upstream.set_attn_implementation("unmasked")
    path, first = next(x for x in module.named_modules() if isinstance(x[1], nn.Conv2d))
    module.set_submodule(path, PatchProduct(first))


class GraphedPeer:
    """One variant of a model at one batch size: compiled, and replayed as a CUDA graph."""

    def __init__(self, folder, name, batch, variant, compile_threads):
        model, self._reference = MODELS[name], reference_path(folder, name, batch)
        # Left to itself, Inductor would turn a second layout back into channels-last.
        is_first = variant == model.variants[0]
        _configure(compile_threads, freezing=True, layout_optimization=is_first)
        self._arrays = model.inputs(batch)
        module, self._given = model.module().to(card.DEVICE), card.tensors(self._arrays)
        if is_first:
            save_reference(folder, name, batch, module)
        if variant == PATCH_PRODUCT:
            _simplify_vision_transformer(module)
        if variant == EAGER_ATTENTION:
            module.upstream.set_attn_implementation("eager")
        form = {"memory_format": torch.channels_last} if variant == CHANNELS_LAST else {}
        self._inputs = [
            x.to(card.DTYPE, copy=True, **form) if x.is_floating_point() else x.clone()
            for x in self._given
        ]
        self._compiled = torch.compile(self._prepared(module.to(card.DTYPE, **form)), dynamic=False)
        self._compiled(*self._inputs)
        torch.cuda.empty_cache()

    def _prepared(self, module):
        return module

    @cached_property
    def _graph(self):
        torch.backends.cudnn.benchmark = True
        # cuDNN keeps its choices for each thread, and this one's were made on a busy card.
        with ThreadPoolExecutor(1) as thread:
            run = torch.no_grad()(lambda: self._compiled(*self._inputs))
            return thread.submit(card.captured, run).result()

    def _call(self, tensors):
        replay, output = self._graph
        for place, tensor in zip(self._inputs, tensors, strict=True):
            place.copy_(tensor)
        replay()
        return output.to(torch.float32, copy=True)

    def _from_numpy(self):
        return self._call(card.tensors(self._arrays)).cpu().numpy()

    @cached_property
    def _error(self):
        return timing.relative_error(self._from_numpy(), np.load(self._reference))

    def time(self):
        return {
            "peer_error": self._error,
            "peer_device_ms": timing.sustained_ms(self._graph[0]),
            "peer_call_ms": timing.call_ms(lambda: self._call(self._given)),
            "peer_numpy_ms": timing.call_ms(self._from_numpy),
        }


def dynamic_peer(name, compile_threads):
    """A function of NumPy arrays of any size."""
    _configure(compile_threads)
    compiled = torch.compile(MODELS[name].module().to(card.DEVICE, card.DTYPE), dynamic=True)
    return lambda *arrays: compiled(*card.tensors(arrays)).float().cpu().numpy()
