"""A pack gives what its source gives under the same plan, or says that it cannot."""

import json
import shutil

import numpy as np
import pytest
from support import typed_models
from support.encoders import as_list, onnx_encoder, padded_text
from support.gguf_twin import write_gguf
from support.heads import HEADS, encoder
from support.onnx_models import save, save_detector
from support.packs import pack, write_plan
from support.sentences import every_module
from support.tiny import images, write_tiny
from support.tiny_decoder import token_ids, write_decoder

import tunebench
from tunebench.errors import InputError, PlanError, UnknownArchitectureError
from tunebench.frontends.network import Workload


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def both(source, sizes=(None,), extra=(), **options):
    """The model from its source and from its pack, once the source and the plan are deleted."""
    root = next(each for each in (source, *source.parents) if each.name == "source").parent
    write_plan(source, results := root / "results", sizes, **options)
    path = pack(source, results, sizes=list(map(Workload.from_label, extra)), **options)
    original = tunebench.load(source, results, **options)
    shutil.rmtree(results)
    (root / "source").rename(root / "gone")
    packed = tunebench.load(path)
    (root / "gone").rename(root / "source")
    assert str(root).encode() not in path.read_bytes()
    assert (type(packed), repr(packed)) == (type(original), repr(original))
    assert packed.candidates(2) == original.candidates(2)
    return original, packed


def assert_same(models, *inputs, **named):
    wanted, found = (model(*inputs, **named) for model in models)
    assert type(found) is type(wanted)
    assert not isinstance(found, dict) or list(found) == list(wanted)
    for ours, theirs in zip(as_list(found), as_list(wanted), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_resnet_takes_any_batch_and_image_size(folder):
    models = both(write_tiny(folder / "tiny.safetensors"), ["32x32", "48x48"])
    for x in (images(2), images(5, 48), images(0), images(1, 3), images(3, 57)[..., :40]):
        assert_same(models, x)
    with pytest.raises(InputError, match=r"expected \[batch, 3, height, width\]"):
        models[1](images(1)[0])


@pytest.mark.parametrize("head", HEADS)
def test_every_head_runs_at_its_tuned_size_and_at_others(folder, head):
    source, x = HEADS[head](folder)
    models = both(source, ["20x20" if x.ndim == 4 else "seq5"])
    assert_same(models, x)
    assert_same(models, x[..., :-1])
    assert_same(models, x[..., :1])


@pytest.mark.parametrize("task", ["auto", "embedding"])
def test_an_encoder_takes_padded_text_and_token_types_up_to_its_last_position(folder, task):
    source = every_module(folder) if task == "embedding" else encoder(folder, "BertModel", {})[0]
    models = both(source, ["seq4", "seq6"], task=task)
    longest = json.loads((source / "config.json").read_text())["max_position_embeddings"]
    for length in (1, 4, 5, longest):
        text = padded_text(3, length)
        assert_same(models, **text)
        assert_same(models, text["input_ids"])
        assert_same(models, **text, token_type_ids=text["input_ids"] % 2)
    with pytest.raises(InputError, match=f"takes up to {longest} tokens, and {longest + 1} were"):
        models[1](**padded_text(1, longest + 1))


def test_a_decoder_generates_at_any_length_with_its_own_settings(folder):
    settings = {"eos_token_id": list(range(0, 96, 9)), "pad_token_id": 1, "repetition_penalty": 3}
    (write_decoder(folder) / "generation_config.json").write_text(json.dumps(settings))
    # One that lies beside the pack belongs to another model.
    folder.with_name("generation_config.json").write_text("{}")
    original, packed = models = both(folder, ["pp8", "tg4", "pp8-d16", "tg4-d16"])
    assert_same(models, token_ids(2, 11))
    for ids in (token_ids(2, 8), token_ids(3, 1), token_ids(1, 590)):
        np.testing.assert_array_equal(packed.generate(ids, 10), original.generate(ids, 10))
    plain = packed.generate(ids := token_ids(3, 1), 10, eos_token_id=[], repetition_penalty=1)
    assert not np.array_equal(plain, packed.generate(ids, 10))
    with pytest.raises(InputError, match="takes up to 600 tokens"):
        packed.generate(token_ids(1, 599), 5)


@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_a_gguf_file_keeps_its_blocks(folder, tmp_path, kind):
    write_gguf(write_decoder(tmp_path / "twin"), path := folder / "model.gguf", kind)
    original, packed = models = both(path, ["pp8", "tg4"])
    assert_same(models, ids := token_ids(2, 11))
    np.testing.assert_array_equal(packed.generate(ids, 5), original.generate(ids, 5))
    assert (b'"bands":[["Q8_0",' in (tmp_path / "model.tunebench").read_bytes()) == (kind != "F16")


def test_generation_settings_that_are_not_implemented_are_refused_when_packing(folder, tmp_path):
    (write_decoder(folder) / "generation_config.json").write_text('{"num_beams": 4}')
    write_plan(folder, tmp_path / "results", ["pp8"])
    with pytest.raises(UnknownArchitectureError, match="num_beams"):
        pack(folder, tmp_path / "results")


@pytest.mark.usefixtures("only_our_own")
@pytest.mark.parametrize("name", list(typed_models.MODELS)[::3])
def test_integers_booleans_and_doubles_keep_their_types_and_values(folder, name):
    path, inputs = typed_models.saved(name, folder)
    assert_same(both(path), **inputs)


def test_an_onnx_file_runs_at_the_sizes_that_were_tuned_or_named_and_no_others(folder):
    text = """(float[N, 3, H, W] x) => (y) { rows = Shape<start=2, end=3>(x) n = Cast<to=1>(rows)
        c = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w) y = Mul(c, n) }"""
    path = save(folder / "model.onnx", text, w=(4, 3, 3, 3))
    models = both(path, ["H=8,W=8", "H=9,W=8"], extra=["H=12,W=8"])
    for x in (images(3, 8), images(0, 8), images(2, 9)[..., :8], images(1, 12)[..., :8]):
        assert_same(models, x)
    with pytest.raises(InputError, match=r"only at H=8,W=8; H=9,W=8; H=12,W=8\. .*--dimension"):
        models[1](images(1, 10))


def test_rows_that_affect_each_other_are_not_split_into_items(folder):
    path = save(folder / "model.onnx", "(float[N, 4] x) => (y) { y = Softmax<axis=0>(x) }")
    models, x = both(path, ["N=2"]), np.arange(16, dtype=np.float32).reshape(4, 4)
    assert_same(models, x[:2])
    with pytest.raises(InputError, match="only at N=2"):
        models[1](x)


def test_a_file_of_fixed_sizes_takes_several_items_and_a_scalar(folder):
    text = "(float[1, 4] x, float s) => (y) { y = Mul(x, s) }"
    models, x = both(save(folder / "model.onnx", text)), np.ones((3, 4), np.float32)
    assert_same(models, x[:1], np.float32(2))
    assert_same(models, x, np.float32([1, 2, 3]))
    with pytest.raises(InputError, match="x has shape"):
        models[1](x[:1, :3], np.float32(2))


def test_an_exported_encoder_takes_shorter_text_up_to_a_length_that_was_named(folder):
    original, packed = both(onnx_encoder(folder, "both"), ["T=8"], extra=["T=40"])
    for text in (padded_text(3, length) for length in (2, 8, 19, 40)):
        for ours, theirs in zip(packed(**text).values(), original(**text).values(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
    with pytest.raises(InputError, match="only at T=8; T=40"):
        packed(**padded_text(1, 41))


def test_an_encoder_whose_constants_follow_its_length_takes_no_shorter_text(folder):
    models = both(onnx_encoder(folder, "scaled by the length"), ["T=8"])
    assert_same(models, **padded_text(2, 8))
    with pytest.raises(InputError, match="only at T=8"):
        models[1](**padded_text(2, 7))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (save_detector, "depend on the data, from NonMaxSuppression on"),
        (
            lambda to: save(to / "m.onnx", "(float[N, 2, 2] x) => (y) { y = Det(x) }"),
            "uses .*Det",
        ),
    ],
)
def test_what_needs_another_engine_is_refused_by_name(folder, tmp_path, model, reason):
    write_plan(source := model(folder), tmp_path / "results")
    with pytest.raises(UnknownArchitectureError, match=f"{reason}.* cannot be packed"):
        pack(source, tmp_path / "results")
    assert not list(tmp_path.glob("*.*"))


def test_a_plan_that_picked_a_plugin_is_refused_by_name(folder, tmp_path):
    path = write_plan(source := write_tiny(folder / "m.safetensors"), tmp_path / "results")
    path.write_text(path.read_text().replace('"backend": "cpu"', '"backend": "cuda.warp"', 1))
    with pytest.raises(PlanError, match="the kernel plugin warp, whose Python code"):
        pack(source, tmp_path / "results")
