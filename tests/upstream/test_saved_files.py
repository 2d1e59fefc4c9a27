"""Checkpoints as PyTorch, transformers and timm really write them."""

import numpy as np
import pytest

import tunebench
from tunebench.errors import WeightsFileError
from tunebench.frontends.sources import locate

torch, timm, transformers, safetensors_torch, huggingface_hub = (
    pytest.importorskip(name, reason="needs the upstream extra")
    for name in ("torch", "timm", "transformers", "safetensors.torch", "huggingface_hub")
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
IDS = np.random.default_rng(0).integers(5, 99, (2, 9))
IMAGES = np.random.default_rng(0).standard_normal((1, 3, 64, 64), np.float32)


def assert_matches(source, x, theirs, **settings):
    ours = tunebench.load(source, backend="cpu", **settings)(x)
    assert np.linalg.norm(ours - theirs.numpy()) < 1e-4 * np.linalg.norm(theirs.numpy())


def small_masked_lm():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.RobertaConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    return transformers.RobertaForMaskedLM(config).eval()


@pytest.mark.parametrize("stored", ["bfloat16", "float16", "float64"])
def test_shards_that_transformers_wrote(tmp_path, stored):
    model = transformers.AutoModel.from_pretrained(MINILM).to(getattr(torch, stored))
    model.save_pretrained(tmp_path, max_shard_size="30MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches(tmp_path, IDS, model.float()(torch.tensor(IDS)).last_hidden_state)


@pytest.mark.parametrize("way", ["save_model", "save_pretrained", "save_torch_model"])
def test_tied_tensors_of_which_one_was_saved(tmp_path, way):
    model = small_masked_lm()
    model.config.save_pretrained(tmp_path)
    if way == "save_model":
        safetensors_torch.save_model(model, tmp_path / "model.safetensors")
        stored = safetensors_torch.load_file(tmp_path / "model.safetensors")
        assert "roberta.embeddings.word_embeddings.weight" not in stored
    elif way == "save_pretrained":
        model.save_pretrained(tmp_path)
    else:
        huggingface_hub.save_torch_model(model, tmp_path, max_shard_size="20KB")
    assert_matches(tmp_path, IDS, model.roberta(torch.tensor(IDS)).last_hidden_state)


def test_a_timm_model_saved_from_inside_its_training_wrappers(tmp_path):
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    trainer = torch.nn.Module()
    trainer.model, trainer.fc = torch.compile(torch.nn.DataParallel(model)), torch.nn.Linear(9, 2)
    assert "model._orig_mod.module.fc.weight" in trainer.state_dict()
    safetensors_torch.save_model(trainer, tmp_path / "last.safetensors")
    assert_matches(tmp_path, IMAGES, model.cpu()(torch.tensor(IMAGES)), architecture="resnet18")


def test_gamma_and_beta_through_a_link_into_the_hubs_cache(tmp_path):
    name = "google-bert/bert-base-uncased"
    (tmp_path / "bert.safetensors").symlink_to(locate(f"hf://{name}", download=True))
    with safetensors_torch.safe_open(tmp_path / "bert.safetensors", "pt") as file:
        assert "bert.embeddings.LayerNorm.gamma" in set(file.keys())
    theirs = transformers.AutoModel.from_pretrained(name)(torch.tensor(IDS)).last_hidden_state
    assert_matches(tmp_path, IDS, theirs)


@pytest.mark.parametrize("zipped", [True, False])
def test_both_of_pytorchs_pickles_are_named(tmp_path, zipped):
    path = tmp_path / "weights"
    torch.save(small_masked_lm().state_dict(), path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(WeightsFileError, match="a PyTorch pickle"):
        tunebench.load(path)


def test_a_repository_with_only_onnx_weights():
    path = locate("hf://Xenova/all-MiniLM-L6-v2", download=True)
    assert path.parts[-2:] == ("onnx", "model.onnx")
    assert locate("hf://Xenova/all-MiniLM-L6-v2", download=False) == path
