"""Small models with each of the heads, and inputs for them."""

import numpy as np

from support.saved import BERT_CONFIG, bert_tensors, linear, prefixed, save_folder
from support.tiny import RESNET_CONFIG, images, tiny_tensors
from support.tiny_decoder import token_ids, write_decoder

IDS = np.array([[2, 5, 10, 3, 4], [7, 7, 2, 9, 6]])


def encoder(folder, name, head):
    family = "bert" if name.startswith("Bert") else "roberta"
    config = {"model_type": family, "architectures": [name], "num_attention_heads": 1}
    config |= {"pad_token_id": 0}
    # Weights of this size keep the attention soft, and so the errors of fp16 usual.
    trunk = {name: x / 3 for name, x in bert_tensors().items()}
    return save_folder(folder, prefixed(f"{family}.", trunk) | head, BERT_CONFIG | config), IDS


def resnet(folder, classifier=None, **config):
    tensors = tiny_tensors() | (classifier or {})
    return save_folder(folder, tensors, RESNET_CONFIG | config), images(2, 20)


POOLER = linear("bert.pooler.dense", 8)
HEADS = {
    "reranker": lambda folder: encoder(
        folder, "BertForSequenceClassification", POOLER | linear("classifier", 1)
    ),
    "classifier": lambda folder: encoder(
        folder,
        "RobertaForSequenceClassification",
        linear("classifier.dense", 8) | linear("classifier.out_proj", 2),
    ),
    "tagger": lambda folder: encoder(folder, "BertForTokenClassification", linear("classifier", 7)),
    "answers": lambda folder: encoder(folder, "BertForQuestionAnswering", linear("qa_outputs", 2)),
    "max pool": lambda folder: resnet(folder, global_pool="max", num_classes=0),
    "avgmax pool": lambda folder: resnet(folder, global_pool="avgmax"),
    "catavgmax pool": lambda folder: resnet(folder, linear("fc", 3, 16), global_pool="catavgmax"),
    "pooled vector": lambda folder: resnet(folder, num_classes=0),
    "feature map": lambda folder: resnet(folder, global_pool="", num_classes=0),
    "headless decoder": lambda folder: (
        write_decoder(folder, architectures=["LlamaModel"]),
        token_ids(2, 5),
    ),
}
"""Each saves its model in a folder, and gives that and an input."""
