"""Chooses a decoder's next tokens on the CPU, over the same buffers as the kernel does."""

import numpy as np

from tunebench.devices.base import Buffer, Device, Launch
from tunebench.devices.cpu import view
from tunebench.ir.problem import Layout
from tunebench.ir.sampling import SAMPLING, next_token


def token_chooser(
    _: Device, batch: int, vocabulary: int, capacity: int, *buffers: Buffer
) -> Launch:
    """`buffers` are the logits, the settings, the tokens, the positions and the chosen tokens."""
    logits = view(buffers[0], Layout((batch, vocabulary), "float32"))
    shapes = (batch * SAMPLING.itemsize // 8,), (batch, capacity), (batch,), (capacity, batch)
    words, tokens, positions, chosen = (
        view(each, Layout(shape, "int64")) for each, shape in zip(buffers[1:], shapes, strict=True)
    )

    def launch() -> None:
        np.add(positions, 1, out=positions)
        for item, (place, sampling) in enumerate(zip(positions, words.view(SAMPLING), strict=True)):
            token = next_token(logits[item], tokens[item, :place], sampling)
            chosen[place - sampling["prompt_length"], item] = tokens[item, place : place + 1] = (
                token
            )

    return launch
