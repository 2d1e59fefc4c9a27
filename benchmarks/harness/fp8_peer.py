"""PyTorch's own 8-bit path: `torch._scaled_mm` under `torch.compile`."""

import torch
from torch import nn

from harness.peers import GraphedPeer

FP8, ALIGNMENT = torch.float8_e4m3fn, 16
LARGEST = torch.finfo(FP8).max


def _codes(x, scale):
    return (x.float() / scale).clamp(-LARGEST, LARGEST).to(FP8)


class Fp8Linear(nn.Module):
    """With a static scale for its input, as our plans have."""

    def __init__(self, linear, input_peak):
        super().__init__()
        self.bias = linear.bias
        self.register_buffer("input_scale", input_peak.float() / LARGEST)
        self.register_buffer("weight_scale", linear.weight.abs().max().float() / LARGEST)
        self.register_buffer("codes", _codes(linear.weight, self.weight_scale))

    def forward(self, x):
        rows = _codes(x.flatten(0, -2), self.input_scale)
        scales = self.input_scale, self.weight_scale
        y = torch._scaled_mm(rows, self.codes.t(), *scales, bias=self.bias, out_dtype=x.dtype)
        return y.unflatten(0, x.shape[:-1])


@torch.no_grad()
def with_fp8_linears(module, inputs):
    """Changes the module, after a run on these inputs."""
    peaks = {}

    def note(linear, given):
        peaks[linear] = given[0].abs().max()

    linears = [each for each in module.modules() if isinstance(each, nn.Linear)]
    hooks = [each.register_forward_pre_hook(note) for each in linears]
    module(*inputs)
    for hook in hooks:
        hook.remove()
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if child in peaks and not any(n % ALIGNMENT for n in child.weight.shape):
                setattr(parent, name, Fp8Linear(child, peaks[child]))
    return module


class Fp8Peer(GraphedPeer):
    def _prepared(self, module):
        return with_fp8_linears(module, self._inputs)
