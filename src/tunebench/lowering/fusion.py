"""Applies the rules that rewrite plain values into the operations that kernels compute."""

from collections import Counter
from collections.abc import Callable, Sequence

from tunebench.ir.indexing import indices_among
from tunebench.ir.values import Value, in_order, unreshaped, with_inputs
from tunebench.lowering import (
    attention,
    epilogues,
    excitation,
    idioms,
    movement,
    products,
    strided_attention,
    unary,
)
from tunebench.lowering.epilogues import Rule
from tunebench.lowering.padding_masks import Trials
from tunebench.lowering.repeats import without_repeats
from tunebench.lowering.siblings import with_siblings_joined

Rewrite = Callable[[Value], Value]
"""A rule that must see the whole graph. It gives the root itself where it does not fit."""
FOR_IMPORTS: dict[Rule | Rewrite, int] = {
    without_repeats: 2,
    with_siblings_joined: 2,
    idioms.any_layer_norm: 2,
    movement.composed: 2,
    movement.before_a_map: 2,
    movement.before_a_norm: 2,
    movement.resampled_at_once: 2,
    excitation.recognised: 2,
    unary.named: 2,
    products.after_scaling: 2,
    products.gated_halves: 2,
    products.unscaled_norm: 2,
    epilogues.absorbed_late: 2,
}
"""Our own architectures go without these, since no plan of theirs can ask for earlier rules."""
ADDED_IN: dict[Rule | Rewrite, int] = {
    epilogues.pooled: 2,
    products.gated: 2,
    products.lone_norm: 2,
    products.with_norm: 2,
    strided_attention.rearranging: 2,
    strided_attention.recognised: 2,
    **FOR_IMPORTS,
}
"""The version of the rules from which ONNX files get each. A stored plan may need an earlier."""
INLINING_ADDED_IN = 2
"""The same for maps that are computed where they are read."""
RULES_VERSION = max(ADDED_IN.values())


def fused(root: Value, version: int, imported: bool) -> tuple[Value, int]:
    """With the earliest version of the rules that gives the same."""

    def applies(rule: Rule | Rewrite) -> bool:
        return ADDED_IN.get(rule, 1) <= version and (imported or rule not in FOR_IMPORTS)

    indices, tried = indices_among(in_order(root)), Trials()
    passes: list[list[Rule] | Rewrite] = [
        without_repeats,
        [lambda value, _: idioms.gelu(value) or idioms.layer_norm(value), idioms.any_layer_norm],
        [epilogues.absorbed],
        [lambda value, _: attention.recognised(value, indices, tried)],
        with_siblings_joined,
        [strided_attention.rearranging],
        [strided_attention.recognised],
        [movement.composed, movement.resampled_at_once, excitation.recognised, unary.named],
        [movement.before_a_norm],
        without_repeats,  # Each reader has been given a norm of its own.
        [epilogues.pooled, products.with_norm, products.joined, products.gated],
        [products.gated_halves],
        [products.lone_norm, products.norm_with_residual],
        [products.unscaled_norm, products.after_scaling, epilogues.absorbed_late],
        [movement.before_a_map],
    ]
    used = set[Rule | Rewrite]()
    for each in passes:
        if isinstance(each, list):
            root = _rewritten(root, [rule for rule in each if applies(rule)], used)
        elif applies(each) and (changed := each(root)) is not root:
            root = changed
            used.add(each)
    return root, max((ADDED_IN.get(rule, 1) for rule in used), default=1)


def _rewritten(root: Value, rules: Sequence[Rule], used: set[Rule | Rewrite]) -> Value:
    """From the inputs on, each value gives way to what the first rule that fits makes of it."""
    if not rules:
        return root
    order, now = in_order(root), dict[Value, Value]()
    readers = Counter(x for value in order for x in value.inputs)

    def read_once(value: Value) -> bool:
        """Through any reshapes. What a rule has just made has no readers but its own."""
        inner = unreshaped(value) is value or read_once(value.inputs[0])
        return inner and readers[value] <= 1

    for old in order:
        inputs = tuple(map(now.__getitem__, old.inputs))
        new = with_inputs(old, inputs)
        for rule in rules if inputs else ():
            if made := rule(new, read_once):
                new = made
                used.add(rule)
                break
        now[old], new.name, readers[new] = new, new.name or old.name, readers[old]
    return now[root]
