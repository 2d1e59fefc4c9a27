"""BERT-family text encoders and their task heads: BERT, MiniLM, RoBERTa and XLM-RoBERTa."""

from collections.abc import Callable
from dataclasses import replace

from tunebench.errors import ConfigError
from tunebench.frontends.architectures import heads
from tunebench.frontends.architectures.layers import Layers, channels_first, gelu, named
from tunebench.frontends.checkpoints.accounting import Implemented
from tunebench.frontends.checkpoints.checkpoint import Checkpoint
from tunebench.frontends.network import Architecture, Workload
from tunebench.ir import ops
from tunebench.ir.graph import Tensor
from tunebench.ir.results import Result
from tunebench.ir.values import PlainGraph, Value, apply, operation
from tunebench.ir.weights import LazyArray

MODEL_TYPES = ("bert", "roberta", "xlm-roberta")
USUAL_LENGTH = 128
IMPLEMENTED: Implemented = {
    "hidden_act": ("gelu", "gelu_python"),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "is_causal": (False,),
    "add_cross_attention": (False,),
}


def _padding_id(checkpoint: Checkpoint) -> int | None:
    """RoBERTa numbers its positions from the padding id; BERT does not."""
    if checkpoint.config["model_type"] == "bert":
        return None
    return checkpoint.setting("pad_token_id", int, 1)


def _longest(checkpoint: Checkpoint) -> int:
    padding_id = _padding_id(checkpoint)
    skipped = 0 if padding_id is None else padding_id + 1
    return checkpoint.setting("max_position_embeddings", int) - skipped


def _embed(layers: Layers, ids: Value) -> tuple[Value, LazyArray]:
    """The embeddings with token type 0, and how each type differs from that."""
    setting = layers.checkpoint.setting
    width = setting("hidden_size", int)
    words, positions, token_types = (
        layers.take(f"embeddings.{kind}_embeddings.weight", rows, width)
        for kind, rows in (
            ("word", setting("vocab_size", int)),
            ("position", setting("max_position_embeddings", int)),
            ("token_type", setting("type_vocab_size", int, 2)),
        )
    )
    op = ops.TokenEmbedding(words.shape[0], width, _padding_id(layers.checkpoint))
    x = operation("embeddings", op, ids, words=words, positions=positions)
    return x + token_types[0], token_types - token_types[0]


def _classify(layers: Layers, x: Value, module: str = "classifier") -> PlainGraph:
    return layers.finish(layers.linear(module, heads.label_count(layers.checkpoint, module), x))


def _sequence_classifier(layers: Layers, x: Value) -> PlainGraph:
    dense, last = "classifier.dense", "classifier.out_proj"
    if layers.checkpoint.config["model_type"] == "bert":
        dense, last = "pooler.dense", "classifier"
    x = layers.linear(dense, x.shape[-1], operation("first_token", ops.FirstToken(), x))
    return _classify(layers, named(f"{dense}.tanh", apply("tanh", x)), last)


def _question_answering(layers: Layers, x: Value) -> PlainGraph:
    length = x.shape[1]
    logits = channels_first("qa_outputs.split", layers.linear("qa_outputs", 2, x))
    results = Result("start_logits", (length,)), Result("end_logits", (length,))
    return layers.finish(logits, seen_as=(2 * length,), results=results)


HEADS: dict[str, Callable[[Layers, Value], PlainGraph]] = {
    heads.SEQUENCE_CLASSIFIER: _sequence_classifier,
    heads.TOKEN_CLASSIFIER: _classify,
    heads.QUESTION_ANSWERING: _question_answering,
}


def _build(checkpoint: Checkpoint, workload: Workload) -> PlainGraph:
    head = heads.head_of(checkpoint, "Bert|Roberta|XLMRoberta", usual=heads.NO_HEAD)
    checkpoint.require(IMPLEMENTED, *heads.other_head(head, *HEADS))
    length, setting = workload.sequence_length, checkpoint.setting
    assert length
    if length > _longest(checkpoint):
        raise ConfigError(
            f"{checkpoint.origin} has positions for {_longest(checkpoint)} tokens, and "
            f"sequence_length is {length}. Choose a shorter one."
        )
    layers, norm = Layers(checkpoint), ops.LayerNorm(setting("layer_norm_eps", float, 1e-12))
    vocabulary = setting("vocab_size", int)
    ids = layers.input(Tensor("input_ids", (length,), "int64", "tokens", vocabulary))
    mask = layers.input(Tensor("attention_mask", (length,), "int64", "padding_mask"))

    x, token_types = _embed(layers, ids)
    x = layers.norm("embeddings.LayerNorm", norm, x)
    width, inner = x.shape[-1], setting("intermediate_size", int)
    for index in range(setting("num_hidden_layers", int)):
        layer = f"encoder.layer.{index}"
        mixed = layers.self_attention(f"{layer}.attention.self", x, mask)
        x = layers.linear(f"{layer}.attention.output.dense", width, mixed) + x
        x = layers.norm(f"{layer}.attention.output.LayerNorm", norm, x)
        wide = gelu(layers.linear(f"{layer}.intermediate.dense", inner, x))
        x = layers.linear(f"{layer}.output.dense", width, wide) + x
        x = layers.norm(f"{layer}.output.LayerNorm", norm, x)
    graph = HEADS[head](layers, x) if head in HEADS else layers.finish(x, gives_features=True)
    return replace(graph, token_types=token_types)


ARCHITECTURE = Architecture(
    name="bert",
    recognises=lambda checkpoint: checkpoint.config.get("model_type") in MODEL_TYPES,
    build=_build,
    builtins={
        "minilm": {
            "model_type": "bert",
            "vocab_size": 30522,
            "max_position_embeddings": 512,
            "hidden_size": 384,
            "intermediate_size": 1536,
            "num_attention_heads": 12,
            "num_hidden_layers": 6,
        }
    },
    usual_workload=lambda checkpoint: Workload(min(USUAL_LENGTH, _longest(checkpoint))),
    workload_of=lambda x: Workload(x[1] if len(x) == 2 else None),
    has_features=True,
)
