"""The operations of decoders, speaker models and bare ResNets, as an expert would write them.

The graph's own weights are used, so batch norms are folded and attention has one projection.
Tensors keep the graph's axes, which to PyTorch is the channels-last memory format.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tunebench.ir import ops
from tunebench.ir.graph import Boundary
from tunebench.ir.precision import Array

ACTIVATIONS: dict[ops.Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "leaky_relu": lambda x: functional.leaky_relu_(x, ops.LEAKY_SLOPE),
    "abs": torch.abs_,
    "log_softmax": lambda x: x.log_softmax(-1),
}
GATES: dict[ops.Gate, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


class Layer(nn.Module):
    """Holds a boundary's weights as parameters of the same names."""

    op: Any
    in_float32 = False
    """Whether its weights stay float32 in every math mode."""

    def __init__(self, boundary: Boundary, dtype: torch.dtype) -> None:
        super().__init__()
        self.op, self.dtype = boundary.op, dtype
        self.take(dict(boundary.weights))

    def take(self, weights: dict[str, Array]) -> None:
        for name, values in weights.items():
            tensor = torch.tensor(values, dtype=torch.float32 if self.in_float32 else self.dtype)
            setattr(self, name, nn.Parameter(tensor, requires_grad=False))


class Conv(Layer):
    fused = False
    """Whether to call cuDNN's fusion of bias, residual and ReLU."""

    def take(self, weights: dict[str, Array]) -> None:
        super().take(weights)
        self.weight.data = _channels_first(self.weight.data)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        op, x = self.op, _channels_first(x)
        residual = None if residual is None else _channels_first(residual)
        if self.fused and op.activation == "relu":
            rest = self.bias, op.stride, op.padding, (1, 1), 1
            if residual is None:
                y = torch.cudnn_convolution_relu(x, self.weight, *rest)
            else:
                y = torch.cudnn_convolution_add_relu(x, self.weight, residual, 1, *rest)
        else:
            y = functional.conv2d(x, self.weight, self.bias, op.stride, op.padding)
            y = ACTIVATIONS[op.activation](y if residual is None else y.add_(residual))
        return _channels_last(functional.max_pool2d(y, (1, op.pool)) if op.pool > 1 else y)


class Linear(Layer):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.op.eps is not None:
            x = functional.rms_norm(x, x.shape[-1:], eps=self.op.eps)
        y = functional.linear(x, self.weight, self.bias if self.op.biased else None)
        if self.op.gated:
            gate, up = y.chunk(2, -1)
            y = GATES[self.op.gate](gate) * up
        return ACTIVATIONS[self.op.activation](y if residual is None else y.add_(residual))


class RmsNorm(Layer):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = functional.rms_norm(x, x.shape[-1:], self.scale, self.op.eps)
        return y if residual is None else y + residual


class SoftCap(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return self.op.cap * torch.tanh(x / self.op.cap)


class ChannelsLast(Layer):
    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        y = x.new_zeros((batch, height, width, self.op.channels), dtype=self.dtype)
        y[..., :channels] = _channels_last(x)
        return y


class MaxPool(Layer):
    def forward(self, x: Tensor) -> Tensor:
        op = self.op
        pooled = functional.max_pool2d(_channels_first(x), op.window, op.stride, op.padding)
        return _channels_last(pooled)


class MeanPool(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((1, 2))


class InstanceNorm(Layer):
    in_float32 = True

    def forward(self, x: Tensor) -> Tensor:
        axes = tuple(range(1, x.ndim - 1))
        variance, mean = torch.var_mean(x.float(), axes, correction=0, keepdim=True)
        if self.op.eps is None:
            y = x - mean
        else:
            gain = self.scale * (variance + self.op.eps).rsqrt()
            y = torch.addcmul(self.shift - mean * gain, x, gain)
        return ACTIVATIONS[self.op.activation](y).to(self.dtype)


class TokenEmbedding(Layer):
    def forward(self, ids: Tensor, position: Tensor | None = None) -> Tensor:
        chosen = ids if position is None else ids.gather(1, position)
        return functional.embedding(chosen, self.words)


class LastToken(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, -1:].clone()


class Lstm(Layer):
    def take(self, weights: dict[str, Array]) -> None:
        op, width, state = self.op, weights["0.weight"].shape[1], {}
        self.lstm = nn.LSTM(width, op.hidden, op.layers, batch_first=True, bidirectional=True)
        for n in range(op.layers):
            for way, name in enumerate((f"l{n}", f"l{n}_reverse")):
                gates = slice(4 * op.hidden * way, 4 * op.hidden * (way + 1))
                state[f"weight_ih_{name}"] = torch.tensor(weights[f"{n}.weight"][gates])
                state[f"weight_hh_{name}"] = torch.tensor(weights[f"{n}.recurrent"][way])
                state[f"bias_ih_{name}"] = torch.tensor(weights[f"{n}.bias"][gates])
                state[f"bias_hh_{name}"] = torch.zeros(4 * op.hidden)
        self.lstm.load_state_dict(state)
        self.lstm.to(self.dtype).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x[:, 0])[0][:, None]


class Filterbank(Layer):
    in_float32 = True

    def forward(self, x: Tensor) -> Tensor:
        op = self.op
        frames = x.unfold(1, op.frame, op.hop)
        frames = frames - frames.mean(-1, keepdim=True)
        previous = torch.cat([frames[..., :1], frames[..., :-1]], -1)
        spectrum = torch.fft.rfft((frames - op.preemphasis * previous) * self.window, op.fft)
        real, imaginary = torch.view_as_real(spectrum).unbind(-1)
        power = torch.addcmul(real.square(), imaginary, imaginary)
        logs = functional.linear(power, self.mel).clamp_min(op.floor).log()
        return (logs - logs.mean(1, keepdim=True)).to(self.dtype)[..., None]


class StatsPool(Layer):
    def forward(self, x: Tensor, masks: Tensor) -> Tensor:
        frames, x = x.shape[1], x.flatten(2).float()
        share = masks[:, :, torch.arange(frames, device=x.device) * masks.shape[2] // frames]
        total = share.sum(2, keepdim=True)
        total = torch.where(total == 0, 1, total)
        mean = share @ x / total
        spread = ((x[:, None] - mean[:, :, None]).square() * share[..., None]).sum(2)
        freedom = total - share.square().sum(2, keepdim=True) / total
        defined = ((share != 0).sum(2, keepdim=True) > 1) & (freedom > 0)
        variance = torch.where(defined, spread / freedom, 0).clamp_min(self.op.variance_floor)
        return torch.cat([mean, variance.sqrt()], 2).to(self.dtype)


LAYERS: dict[type[ops.Op], type[Layer]] = {
    getattr(ops, layer.__name__): layer for layer in Layer.__subclasses__()
}
