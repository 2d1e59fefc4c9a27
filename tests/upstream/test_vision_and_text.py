import numpy as np
import pytest

import tunebench
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir.reference import exact_model

REASON = "needs the upstream extra"
torch, timm, transformers = (
    pytest.importorskip(name, reason=REASON) for name in ("torch", "timm", "transformers")
)
save_file = pytest.importorskip("safetensors.torch").save_file

IMAGES = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)


def distance(ours, theirs):
    assert ours.shape == tuple(theirs.shape)
    return np.linalg.norm(ours - theirs.numpy()) / np.linalg.norm(theirs.numpy())


def trained_looking(model):
    """Fresh batch norms are the identity, which would hide a mistake in folding them."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.uniform_(
                *(0.5, 1.5) if name.endswith(("weight", "running_var")) else (-0.2, 0.2)
            )
    return model.eval()


def tokens(vocabulary, padding_id):
    ids = np.random.default_rng(0).integers(5, vocabulary, (3, 21))
    ids[1, 9:] = ids[2, :4] = padding_id  # Padded on the right, and on the left.
    return ids, (ids != padding_id).astype(np.int64)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_timm_resnets(name, backend):
    theirs = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()(torch.tensor(IMAGES))
    assert distance(tunebench.load(f"hf://{name}", backend=backend)(IMAGES), theirs) < 1e-4


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_transformers_image_classifiers(name, backend):
    theirs = transformers.AutoModelForImageClassification.from_pretrained(name)(
        torch.tensor(IMAGES)
    ).logits
    assert distance(tunebench.load(f"hf://{name}", backend=backend)(IMAGES), theirs) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
    ],
)
def test_text_encoders_with_padding(name, backend):
    model = transformers.AutoModel.from_pretrained(name)
    inputs = tokens(model.config.vocab_size, model.config.pad_token_id)
    theirs = (
        model(*map(torch.tensor, inputs)).last_hidden_state * torch.tensor(inputs[1])[..., None]
    )
    assert distance(tunebench.load(f"hf://{name}", backend=backend)(*inputs), theirs) < 1e-4


@pytest.mark.parametrize("name", ["cross-encoder/ms-marco-MiniLM-L6-v2", "dslim/bert-base-NER"])
def test_text_encoders_with_their_heads(name, backend):
    config = transformers.AutoConfig.from_pretrained(name)
    model = getattr(transformers, config.architectures[0]).from_pretrained(name)
    inputs = tokens(config.vocab_size, config.pad_token_id)
    theirs = model(*map(torch.tensor, inputs)).logits
    theirs = theirs * torch.tensor(inputs[1])[..., None] if theirs.ndim == 3 else theirs
    assert distance(tunebench.load(f"hf://{name}", backend=backend)(*inputs), theirs) < 1e-4


QUERIES = ["How many people live in Berlin?"] * 2 + ["What is a GPU?"]
PASSAGES = ["Berlin has 3.5 million inhabitants.", "Berlin is known for its museums.", "A chip."]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def pairs(count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    return tokenizer(QUERIES[:count], PASSAGES[:count], padding=True, return_tensors="pt")


def test_a_reranker_on_pairs_of_texts(backend):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    ours = tunebench.load(f"hf://{RERANKER}", backend=backend)
    for inputs in map(pairs, (3, 1)):
        assert distance(ours(**inputs).numpy(), model(**inputs).logits) < 1e-4


def test_question_answering_takes_token_types_third(backend, tmp_path):
    config = transformers.BertConfig(type_vocab_size=3, **SMALL)
    model = trained_looking(transformers.BertForQuestionAnswering(config))
    model.save_pretrained(tmp_path)
    inputs = [pairs(3)[name] for name in ("input_ids", "attention_mask", "token_type_ids")]
    inputs[2][0] *= 2
    ours = tunebench.load(tmp_path, backend=backend)(*inputs)
    for name, theirs in model(*inputs).items():
        assert distance(ours[name].numpy(), theirs) < 1e-4


@pytest.mark.parametrize("name", ["resnet34", "wide_resnet50_2"])
def test_torchvision_resnets(name, backend, tmp_path):
    model, x = (
        trained_looking(pytest.importorskip("torchvision").models.get_model(name)),
        IMAGES[..., :64, :80],
    )
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    ours = tunebench.load(tmp_path, backend=backend, architecture=name)(x)
    assert distance(ours, model(torch.tensor(x))) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"layer_type": "basic"},
        {"downsample_in_first_stage": True},
        {"downsample_in_bottleneck": True, "num_channels": 1},
    ],
)
def test_transformers_resnet_variants(options, backend, tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 48], depths=[2, 1], **options
    )
    model, x = (
        trained_looking(transformers.ResNetForImageClassification(config)),
        IMAGES[:, : config.num_channels, :45, :45],
    )
    model.save_pretrained(tmp_path)
    assert (
        distance(tunebench.load(tmp_path, backend=backend)(x), model(torch.tensor(x)).logits) < 1e-4
    )


SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "initializer_range": 0.2,
}


def test_a_vit_without_a_classifier_gives_its_last_hidden_state(backend, tmp_path):
    model, x = (
        trained_looking(
            transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **SMALL))
        ),
        IMAGES[..., :32, :32],
    )
    model.save_pretrained(tmp_path)
    assert (
        distance(
            tunebench.load(tmp_path, backend=backend)(x), model(torch.tensor(x)).last_hidden_state
        )
        < 1e-4
    )


@pytest.mark.parametrize(("image", "patch"), [([32, 48], 8), ([30, 21], [4, 7]), (24, [12, 5])])
def test_a_vit_need_not_be_square(image, patch, backend, tmp_path):
    config = transformers.ViTConfig(image_size=image, patch_size=patch, **SMALL)
    model = trained_looking(transformers.ViTForImageClassification(config))
    model.save_pretrained(tmp_path)
    height, width = np.broadcast_to(image, 2)
    x = IMAGES[..., :height, :width]
    theirs = model(torch.tensor(x)).logits
    assert distance(tunebench.load(tmp_path, backend=backend)(x), theirs) < 1e-4


def test_resnets_with_no_head(backend, tmp_path):
    x = IMAGES[..., :40, :56]

    def ours(folder, **options):
        return tunebench.load(tmp_path / folder, backend=backend, **options)(x)

    model = trained_looking(timm.create_model("resnet18", num_classes=0))
    timm.models._hub.save_for_hf(model, tmp_path / "timm", safe_serialization=True)
    assert distance(ours("timm"), model(torch.tensor(x))) < 1e-4
    save_file(model.state_dict(), tmp_path / "bare.safetensors")
    assert (
        distance(ours("bare.safetensors", architecture="resnet18"), model(torch.tensor(x))) < 1e-4
    )

    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 48], depths=[2, 1])
    model = trained_looking(transformers.ResNetModel(config))
    config.save_pretrained(tmp_path / "no class")
    save_file(model.state_dict(), tmp_path / "no class/model.safetensors")
    model.save_pretrained(tmp_path / "saved")
    for folder in ("no class", "saved"):
        assert distance(ours(folder), model(torch.tensor(x)).last_hidden_state) < 1e-4


def test_the_reference_itself_matches_transformers_in_float64(tmp_path):
    model = trained_looking(
        transformers.XLMRobertaModel(transformers.XLMRobertaConfig(vocab_size=99, **SMALL))
    )
    model.save_pretrained(tmp_path)
    inputs = tokens(99, model.config.pad_token_id)
    ours = exact_model(open_network(str(tmp_path)).graph(Workload(21)), inputs)
    assert distance(ours, model.double()(*map(torch.tensor, inputs)).last_hidden_state) < 2e-7
