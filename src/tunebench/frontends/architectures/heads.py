"""Which head a checkpoint was saved with, by the class that its config.json names."""

import re

from tunebench.errors import SourceError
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
    adapter, classes = checkpoint.adapter, checkpoint.listed("architectures")
    if trained_for := ADAPTER_HEADS.get(str(adapter.task_type)):
        return trained_for  # The config.json is that of the base model.
    brought = [x for x in (*adapter.replacements, *adapter.updates) if x.startswith(TASK_MODULES)]
    if brought and adapter.model_class:
        classes = [str(adapter.model_class)]
    heads = {re.sub(f"(?i)^({families})", "", name) for name in classes}
    head = " and ".join(sorted({NO_HEAD if each in PRETRAINING else each for each in heads}))
    stored = brought if head else [x for x in checkpoint.names if x.startswith(TASK_MODULES)]
    if stored and (head or usual) in (NO_HEAD, CAUSAL_LM):
        raise SourceError(
            f"{checkpoint.origin} holds a task head ({stored[0]}), and its config.json does not "
            f"say which. Name the model's class under `architectures` there; {FEATURES_ADVICE}."
        )
    return head or usual


def other_head(head: str, *implemented: str) -> list[str]:
    """What to refuse, if anything."""
    if head in (NO_HEAD, *implemented):
        return []
    return [f"the head {head} (without it, {FEATURES_ADVICE})"]


def label_count(checkpoint: Checkpoint, module: str) -> int:
    if checkpoint.config.get("num_labels") == 0 or checkpoint.config.get("id2label") == {}:
        raise checkpoint.unimplemented("a classifier with no labels (num_labels: 0)")
    return 1000 if checkpoint.seeded else checkpoint.shape(f"{module}.weight", 2)[0]
