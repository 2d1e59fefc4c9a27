"""Applies the rules that rewrite plain values into the operations that kernels compute."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tunebench.ir.indexing import indices_among
from tunebench.ir.values import Value, in_order, unreshaped
from tunebench.lowering import attention, epilogues, idioms, products, strided_attention
from tunebench.lowering.epilogues import Rule

ADDED_IN: dict[Rule, int] = {
    epilogues.pooled: 2,
    products.gated: 2,
    products.lone_norm: 2,
    products.with_norm: 2,
    strided_attention.rearranging: 2,
    strided_attention.recognised: 2,
}
"""The version of the rules from which ONNX files get each. A stored plan may need an earlier."""
RULES_VERSION = max(ADDED_IN.values())


def fused(root: Value, version: int) -> tuple[Value, int]:
    """With the earliest version of the rules that gives the same."""
    indices = indices_among(in_order(root))
    passes: list[list[Rule]] = [
        [lambda value, _: idioms.gelu(value) or idioms.layer_norm(value)],
        [epilogues.absorbed],
        [lambda value, _: attention.recognised(value, indices)],
        [strided_attention.rearranging],
        [strided_attention.recognised],
        [epilogues.pooled, products.with_norm, products.joined, products.gated],
        [products.lone_norm, products.norm_with_residual],
    ]
    used = set[Rule]()
    for rules in passes:
        root = _rewritten(root, [rule for rule in rules if ADDED_IN.get(rule, 1) <= version], used)
    return root, max((ADDED_IN.get(rule, 1) for rule in used), default=1)


def _rewritten(root: Value, rules: Sequence[Rule], used: set[Rule]) -> Value:
    """From the inputs on, each value gives way to what the first rule that fits makes of it."""
    order, now = in_order(root), dict[Value, Value]()
    readers = Counter(x for value in order for x in value.inputs)

    def read_once(value: Value) -> bool:
        """Through any reshapes. What a rule has just made has no readers but its own."""
        inner = unreshaped(value) is value or read_once(value.inputs[0])
        return inner and readers[value] <= 1

    for old in order:
        inputs = tuple(map(now.__getitem__, old.inputs))
        new = old if inputs == old.inputs else replace(old, inputs=inputs)
        for rule in rules if inputs else ():
            if made := rule(new, read_once):
                new = made
                used.add(rule)
                break
        now[old], new.name, readers[new] = new, new.name or old.name, readers[old]
    return now[root]
