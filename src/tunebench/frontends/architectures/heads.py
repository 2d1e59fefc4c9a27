"""Which head a checkpoint was saved with, by the class that its config.json names."""

import re

from tunebench.errors import UnknownArchitectureError
from tunebench.frontends.checkpoints.checkpoint import Checkpoint

# transformers names a class by its family and then one of these.
NO_HEAD = "Model"
CAUSAL_LM = "ForCausalLM"
IMAGE_CLASSIFIER = "ForImageClassification"
SEQUENCE_CLASSIFIER = "ForSequenceClassification"
TOKEN_CLASSIFIER = "ForTokenClassification"
QUESTION_ANSWERING = "ForQuestionAnswering"
PRETRAINING = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")

ADAPTER_HEADS = {
    "SEQ_CLS": SEQUENCE_CLASSIFIER,
    "TOKEN_CLS": TOKEN_CLASSIFIER,
    "QUESTION_ANS": QUESTION_ANSWERING,
}
TASK_MODULES = ("classifier.", "score.", "qa_outputs.")
FEATURES_ADVICE = "`task` features (--task features) gives the last hidden state"


def head_of(checkpoint: Checkpoint, families: str, usual: str) -> str:
    """One of the names above, or some other. `usual` is for a config that names no class.

    `families` is a pattern for the start of the classes' names.
    """
    if not checkpoint.with_head:
        return NO_HEAD
    if trained_for := ADAPTER_HEADS.get(str(checkpoint.adapter.task_type)):
        return trained_for  # The config.json is that of the base model.
    heads = {re.sub(f"(?i)^({families})", "", name) for name in checkpoint.listed("architectures")}
    if heads:
        return " and ".join(sorted({NO_HEAD if head in PRETRAINING else head for head in heads}))
    stored = [name for name in checkpoint.names if name.startswith(TASK_MODULES)]
    if stored and usual != IMAGE_CLASSIFIER:
        raise UnknownArchitectureError(
            f"{checkpoint.origin} holds a task head ({stored[0]}), and its config.json does not "
            f"say which. Name the model's class under `architectures` there; {FEATURES_ADVICE}."
        )
    return usual


def other_head(head: str, *implemented: str) -> list[str]:
    """What to refuse, if anything."""
    if head in (NO_HEAD, *implemented):
        return []
    return [f"the head {head} (without it, {FEATURES_ADVICE})"]


def label_count(checkpoint: Checkpoint, module: str) -> int:
    if checkpoint.config.get("num_labels") == 0 or checkpoint.config.get("id2label") == {}:
        raise checkpoint.unimplemented("a classifier with no labels (num_labels: 0)")
    return 1000 if checkpoint.seeded else checkpoint.shape(f"{module}.weight", 2)[0]
