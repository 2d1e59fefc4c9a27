"""Networks that we did not write, exported to ONNX by both of PyTorch's exporters."""

import warnings

import torch
from torch import nn
from torch.nn import functional

EXPORTERS = {"torchscript": False, "dynamo": True}


def settled(module, x):
    """In evaluation mode, with batch norms that have seen data, as a trained model's have."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            layer.reset_running_stats()
    with torch.no_grad():
        module.train()(x)
    return module.eval()


def export(module, inputs, path, exporter, **options):
    """With a dynamic batch. `inputs` are by name."""
    if EXPORTERS[exporter]:
        options["dynamic_shapes"] = [{0: "batch"} for _ in inputs]
    else:
        options["dynamic_axes"] = {name: {0: "batch"} for name in inputs}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            dynamo=EXPORTERS[exporter],
            verbose=False,
            **options,
        )
    return path


def block(before, after, dilation=1):
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1),
        nn.BatchNorm2d(after),
        nn.ReLU(),
        nn.Conv2d(after, after, 3, padding=dilation, dilation=dilation),
        nn.GroupNorm(4, after),
        nn.LeakyReLU(0.1),
    )


class UNet(nn.Module):
    """Goes up once by each of the usual ways, and has two outputs."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 16), block(16, 32), block(32, 64), block(64, 64, 2)])
        self.overlapping = nn.ConvTranspose2d(64, 64, 3, 2, 1, output_padding=1)
        self.tiled = nn.ConvTranspose2d(32, 32, 2, 2)
        self.up = nn.ModuleList([block(128, 32), block(64, 16), block(32, 16)])
        self.head = nn.Conv2d(16, 3, 1)

    def forward(self, x):
        a = self.down[0](x)
        b = self.down[1](functional.max_pool2d(a, 2))
        c = self.down[2](functional.avg_pool2d(b, 2))
        d = self.down[3](functional.max_pool2d(c, 2))
        y = self.up[0](torch.cat([self.overlapping(d), c], 1))
        y = self.up[1](torch.cat([self.tiled(y), b], 1))
        y = functional.interpolate(y, scale_factor=2, mode="bilinear")
        return self.head(self.up[2](torch.cat([y, a], 1))).softmax(1), d.mean((2, 3))


class Listener(nn.Module):
    """A small audio network."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.ReflectionPad1d(4),
            nn.Conv1d(1, 32, 9, 4),
            nn.InstanceNorm1d(32, affine=True),
            nn.GELU(),
            nn.Conv1d(32, 64, 3, dilation=2, groups=4),
            nn.GLU(1),
            nn.MaxPool1d(3),
        )
        self.both_ways = nn.LSTM(32, 32, 2, batch_first=True, bidirectional=True)
        self.one_way = nn.LSTM(64, 20, batch_first=True)
        self.head = nn.Linear(20, 5)

    def forward(self, x):
        y = self.one_way(self.both_ways(self.front(x).transpose(1, 2))[0])[0]
        return self.head(y).log_softmax(-1)


class LastHidden(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        return self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def _timm(name, **options):
    import timm

    images = torch.randn(2, 3, 224, 224)
    return settled(timm.create_model(name, **options), images), {"images": images}


def _unet():
    images = torch.randn(2, 3, 64, 64)
    return settled(UNet(), images), {"images": images}


NETWORKS = {
    "mobilenetv3": lambda: _timm("mobilenetv3_large_100"),
    "efficientnet_b0": lambda: _timm("efficientnet_b0"),
    "vit": lambda: _timm("vit_tiny_patch16_224", depth=2),
    "unet": _unet,
    "listener": lambda: (Listener(), {"sound": torch.randn(2, 1, 400)}),
}


def exported(name, exporter, folder):
    torch.manual_seed(0)
    return export(*NETWORKS[name](), folder / f"{name}.onnx", exporter)
