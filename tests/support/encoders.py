"""A small text encoder in ONNX, and padded text for any encoder."""

import numpy as np

from support.onnx_models import save

VOCABULARY, POSITIONS = 11, 300
ENDINGS = {
    "hidden": ("y", "y = Identity(h)"),
    "first token": ("y", "f = Gather<axis=1>(h, nought) g = MatMul(f, head) y = Tanh(g)"),
    "both": ("y, float[] z", "y = Identity(h) f = Gather<axis=1>(h, nought) z = MatMul(f, head)"),
    "mean of all positions": ("y", "y = ReduceMean<keepdims=0>(h, one)"),
    "last position": ("y", "y = Gather<axis=1>(h, last)"),
    "a score a position": ("y", "g = MatMul(h, head) y = Gather<axis=2>(g, nought)"),
    "tags": ("y", "g = MatMul(h, head) y = Less(g, unit)"),
    "masked scores": ("y", "g = MatMul(h, head) n = Unsqueeze(low, two) y = Add(g, n)"),
    "periodic in the length": ("y", "m = Mod(length, five) n = Cast<to=1>(m) y = Add(h, n)"),
    "scaled by the length": ("y", "n = Cast<to=1>(length) y = Div(h, n)"),
}
"""Each has the outputs, and the nodes that make them from the hidden states."""


def onnx_encoder(folder, ending="hidden"):
    outputs, nodes = ENDINGS[ending]
    heads = "".join(
        f"{n}0 = MatMul(x, w{n}) {n}1 = Reshape({n}0, split) {n} = Transpose<perm={order}>({n}1) "
        for n, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    text = f"""(int64[N, T] input_ids, int64[N, T] attention_mask) => ({outputs}) {{
        length = Shape<start=1>(input_ids) placed = Slice(positions, zero, length)
        looked_up = Gather(words, input_ids) x = Add(looked_up, placed) {heads}
        kept = Cast<to=1>(attention_mask) dropped = Sub(unit, kept) low = Mul(dropped, lowest)
        hiding = Unsqueeze(low, middle) scores = MatMul(q, k) logits = Add(scores, hiding)
        shares = Softmax(logits) mixed = MatMul(shares, v)
        back = Transpose<perm=[0, 2, 1, 3]>(mixed)
        joined = Reshape(back, whole) wide = MatMul(joined, wo) both = Add(wide, x)
        h = LayerNormalization(both, gain) {nodes}
    }}"""
    rng = np.random.default_rng(0)
    weights = {f"w{n}": rng.standard_normal((32, 32), np.float32) / 12 for n in "qkvo"}
    weights |= {"words": (VOCABULARY, 32), "positions": (POSITIONS, 32), "gain": (32,)}
    weights |= {"head": rng.standard_normal((32, 3), np.float32) / 6}
    sizes = {"split": [0, 0, 2, 16], "whole": [0, 0, 32], "middle": [1, 2], "zero": [0], "one": [1]}
    numbers = {
        "nought": 0,
        "last": -1,
        "two": [2],
        "five": [5],
        "unit": np.float32(1),
        "lowest": np.float32(-1e4),
    }
    return save(folder / "encoder.onnx", text, **weights, **sizes, **numbers)


def padded_text(rows, length, padding="right", vocabulary=VOCABULARY):
    """Padding is on the `right`, on the `left`, or `scattered`."""
    rng = np.random.default_rng([rows, length])
    mask = np.arange(length) < rng.integers(1, length + 1, (rows, 1))
    mask = {"right": mask, "left": mask[:, ::-1], "scattered": rng.permuted(mask, axis=1)}[padding]
    ids = rng.integers(1, vocabulary, (rows, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def as_list(outputs):
    return list(outputs.values()) if isinstance(outputs, dict) else [outputs]


def zeroed(outputs, mask):
    """Each with zeros at the padded positions, if it has positions."""
    return [(y.T * mask.T).T if y.shape[:2] == mask.shape else y for y in outputs]
