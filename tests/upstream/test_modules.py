"""`tunebench.tune` on a module. Most tests leave out the workflow, and load the export untuned."""

import contextlib
import dataclasses
import sys
from collections import defaultdict, namedtuple

import pytest
from support.tiny import pasted, run, timings

import tunebench
from tunebench import errors

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
nn = torch.nn
QUICK = {"max_load": 0, "ceilings": False, "threads": 1}


@pytest.fixture
def untuned(tmp_path, monkeypatch):
    """`tune`, with a load in place of the workflow. `configs` are those that it would have run."""

    def load(config, _profile):
        tune.configs.append(config)
        return tunebench.load(config["models"][0]["source"], backend="cpu")

    def tune(module, example, **settings):
        return tunebench.tune(module, example, results=tmp_path, **settings)

    tune.configs = []
    monkeypatch.setattr("tunebench.api.modules.tune_and_load", load)
    return tune


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, *inputs):
        return self.function(self.linear, *inputs)


Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    best: object
    pair: object
    note: str = "none"


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 6), nn.Dropout()

    def forward(self, batch, scale=1.0, unused=None, *, label):
        y = self.dropout(self.linear(batch["x"] + batch["more"][0])) * scale + label[:, None]
        return {"label": y, "scores": Scores(y.argmax(1), Pair(y > 0, [y.sum(), None]))}


def nested_call(rows):
    x, more = torch.randn(2, rows, 4)
    return {"batch": {"x": x, "more": [more]}, "scale": 2.0, "label": torch.randn(rows)}


def test_it_takes_the_same_arguments_and_gives_the_same_result(untuned):
    module = Nested()
    fast = untuned(module, nested_call(3))
    assert module.training

    call = nested_call(5)
    right, got = module.eval()(**call), fast(call["batch"], 2.0, None, label=call["label"])
    torch.testing.assert_close(got["label"], right["label"])
    assert (type(got["scores"]), type(got["scores"].pair)) == (Scores, Pair)
    torch.testing.assert_close(got["scores"].best, right["scores"].best)
    torch.testing.assert_close(got["scores"].pair, right["scores"].pair)
    assert (got["scores"].note, fast.math, fast.last_call.calls) == ("none", "fp32", 1)
    assert isinstance(fast, tunebench.Model)

    with pytest.raises(errors.InputError, match=r"scale=2\.0\), and got .*scale=3\.0"):
        fast(**call | {"scale": 3.0})
    with pytest.raises(errors.InputError, match="scale=<ndarray>"):
        fast(**call | {"scale": torch.ones(2).numpy()})
    with pytest.raises(errors.InputError, match="unused"):
        fast(**call, unused=torch.ones(2))


def test_one_image_gives_a_model_for_any_batch_and_size_that_can_replace_a_layer(untuned):
    trunk = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(inplace=True)).eval()
    model, images = nn.Sequential(trunk, nn.Flatten()), torch.randn(3, 3, 9, 14)
    right = model(images)
    model[0] = untuned(trunk, torch.randn(1, 3, 16, 12))

    torch.testing.assert_close(model(images), right)
    torch.testing.assert_close(torch.compile(model, backend="eager")(images), right)
    (config,) = untuned.configs
    assert config["batches"] == [1]
    assert config["models"][0]["dimensions"] == [{"height": 16, "width": 12}]


@pytest.mark.parametrize(
    ("function", "refused", "condition"),
    [
        (lambda f, x: f(x) * (2 if x.shape[1] % 2 else 3), (3, 5, 4), r"input_0_1 % 2 == 0"),
        (
            lambda f, x: f(x) * (2 if len(x) > 100 else 3),
            (101, 6, 4),
            r"only for \[3, |batch <= 100",
        ),
        (lambda f, x: f(x) * (2 if x.shape[0] > 100 else 3), (101, 6, 4), "batch <= 100"),
        (lambda f, x: f(x) * (2 if x.shape[0] == 1 else 3), (1, 6, 4), "batch is not 1"),
        (lambda f, x: f(x) * (2 if x.shape[1] == 1 else 3), (3, 1, 4), "input_0_1 is not 1"),
        (lambda f, x: f(x) + sum(x[row] for row in range(len(x))), (6, 6, 4), r"only for \[3, "),
        (lambda f, x: nn.AdaptiveAvgPool2d(2)(f(x)[None]), (3, 12, 4), "input_0_1 // 2 == 3"),
        (lambda f, x: sum(y.sum(1) for y in f(x).split(4, 1)), (3, 10, 4), "// 4 == 2"),
    ],
)
def test_a_size_that_takes_another_branch_is_refused(untuned, function, refused, condition):
    module, x = Function(function), torch.randn(3, 6, 4)
    fast = untuned(module, x)
    torch.testing.assert_close(fast(x), module(x))
    with pytest.raises(errors.InputError, match=condition):
        fast(torch.randn(refused))


@pytest.mark.parametrize(
    "function",
    [
        lambda f, x: f(x)[x[:, 0] > 0],
        lambda f, x: torch.linalg.det(f(x)[:, :, None] + torch.eye(4)),
        lambda f, x: torch.cdist(x, f.weight) + (1.0 - (x > 0).long()),
    ],
    ids=["a tail", "an operator that we lack", "what PyTorch cannot export"],
)
def test_a_module_is_no_dead_end(untuned, function):
    module, x = Function(function), torch.randn(7, 4)
    torch.testing.assert_close(untuned(module, torch.randn(5, 4))(x), module(x))


def test_rows_that_mix_are_one_item(untuned):
    module = Function(lambda f, x: f(x - x.mean(0)))
    fast, x = untuned(module, torch.randn(4, 4)), torch.randn(8, 4)
    torch.testing.assert_close(fast(x), module(x))
    assert untuned.configs[0]["batches"] == [1]
    assert untuned.configs[0]["models"][0]["dimensions"] == [{"batch": 4}]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda f, x: f(x) if x.sum() > 0 else x, "cannot export Function: GuardOnDataDependent"),
        (
            lambda f, x: f(x) * (2 if torch.compiler.is_exporting() else 1),
            "is not the module.*off by 1",
        ),
        (lambda f, x: object(), "output is a object"),
        (lambda f, x: torch.fft.rfft(x), "output is complex"),
        (lambda f, x: (x, x.sum().item()), "output 1 is a number that depends on its inputs"),
        (lambda f, x: f(x) + torch.rand(4), "another result each time"),
        (lambda f, x, y: x, r"TypeError.* goes in a tuple"),
        (lambda f, x: None, "returns no tensor"),
        (lambda f, x: f(x.T), "fails on its example inputs: RuntimeError"),
    ],
)
def test_what_cannot_be_exported_faithfully_is_refused(untuned, function, cause):
    with pytest.raises(tunebench.TunebenchError, match=cause):
        untuned(Function(function), torch.randn(3, 4))
    assert not untuned.configs


def test_a_module_that_keeps_a_cache_in_a_buffer_is_refused(untuned):
    def attend(f, x, place):
        return f(f.cache.index_copy_(0, place, x).sum(0))

    module = Function(attend)
    module.linear.register_buffer("cache", torch.zeros(5, 4))
    with pytest.raises(errors.SourceError, match=r"writes to its buffer linear\.cache"):
        untuned(module, (torch.randn(1, 4), torch.tensor([0])))


def test_wrappers_and_autocast_are_left_out_and_torchscript_is_refused(untuned):
    module, x = Function(lambda f, named: f(named["x"])), defaultdict(list, x=torch.randn(3, 4))
    with torch.autocast("cpu"):
        fast = untuned(nn.DataParallel(module), (x,))
    torch.testing.assert_close(fast(x), module(x))
    with pytest.raises(errors.SourceError, match="TorchScript"):
        untuned(torch.jit.trace(module.linear, x["x"]), x["x"])


def test_a_recurrent_layer_takes_any_length(untuned):
    module, x = nn.GRU(4, 5, batch_first=True), torch.randn(3, 9, 4)
    torch.testing.assert_close(untuned(module, torch.randn(1, 6, 4))(x), module(x))


def test_an_encoder_with_a_fast_path_takes_a_padding_mask_of_the_examples_type(untuned):
    def call(*lengths):
        padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        return {"src": torch.randn(*padding.shape, 8), "src_key_padding_mask": padding}

    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    fast, given = untuned(module, call(6, 4)), call(9, 2, 5)
    with torch.enable_grad():  # Without gradients, PyTorch zeroes the padded positions.
        right = module(**given)
    torch.testing.assert_close(fast(**given), right)
    torch.testing.assert_close(tunebench.load(fast.source, backend="onnxruntime")(**given), right)
    with pytest.raises(errors.InputError, match=r"torch\.float32, and the example had torch\.bool"):
        fast(given["src"], src_key_padding_mask=given["src_key_padding_mask"].float())


def test_an_example_of_a_refused_size_gets_an_export_of_its_own(untuned, capsys):
    module = Function(lambda f, x: f(x) * (2 if x.shape[0] == 1 else 3))
    for rows in 3, 1, 3, 1:
        x = torch.randn(rows, 4)
        torch.testing.assert_close(untuned(module, x)(x), module(x))
    assert capsys.readouterr().out.count("Exporting") == 2


def test_a_plan_that_is_not_the_module_is_refused(untuned, monkeypatch):
    right = tunebench.Model.__call__
    monkeypatch.setattr(tunebench.Model, "__call__", lambda *given: right(*given) * 1.01)
    with pytest.raises(errors.ExecutionError, match=r"is not Linear: output is off by 0\.01"):
        untuned(nn.Linear(4, 4), torch.randn(3, 4))


def test_in_8_bits_an_example_may_be_beyond_the_calibrated_range(untuned, monkeypatch):
    class Saturating(tunebench.Model):
        math = "int8"

        def __call__(self, *given, **named):
            return super().__call__(*given, **named).clip(-0.1, 0.1)

    def load(config, _profile):
        model = tunebench.load(config["models"][0]["source"], backend="cpu")
        model.__class__ = Saturating
        return model

    monkeypatch.setattr("tunebench.api.modules.tune_and_load", load)
    module, x = nn.Linear(4, 4), 10 * torch.randn(3, 4)
    torch.testing.assert_close(untuned(module, x, math="int8")(x), module(x).clip(-0.1, 0.1))

    right = tunebench.Model.__call__
    monkeypatch.setattr(tunebench.Model, "__call__", lambda *given: right(*given) * 1.01)
    with pytest.raises(errors.ExecutionError, match=r"is not Linear: output is off by 0\.01"):
        untuned(module, x, math="int8")


def test_an_export_follows_the_weights_and_the_code_and_is_mended(untuned, capsys):
    module, x = Function(lambda f, x: f(x).clamp(max=50)), torch.randn(3, 4)

    def exports():
        fast = untuned(module, x)
        torch.testing.assert_close(fast(100 * x), module(100 * x), atol=1e-4, rtol=1e-4)
        return capsys.readouterr().out.count("Exporting"), fast.source

    _, first = exports()
    assert exports() == (0, first)
    first.with_name("model.onnx.data").write_bytes(b"cut")
    first.write_bytes(first.read_bytes()[:-9])
    assert exports() == (1, first)
    before = module(x)
    module.linear.bias += 1
    count, retrained = exports()
    assert (count, retrained.parents[1]) == (1, first.parents[1])
    torch.testing.assert_close(tunebench.load(first, backend="cpu")(x), before)
    module.function = lambda f, x: f(x).clamp(max=60)  # The example cannot tell them apart.
    count, second = exports()
    assert count == 1
    assert second.parents[1] != first.parents[1]
    assert b"test_modules.py" not in second.read_bytes()


def test_a_file_of_the_users_is_not_replaced(untuned, tmp_path):
    (folder := tmp_path / "exports/mine").mkdir(parents=True)
    (folder / "model.onnx").write_text("precious")
    with pytest.raises(errors.StorageError, match="tunebench did not write"):
        untuned(nn.Linear(4, 4), torch.randn(3, 4), id="mine")
    assert (folder / "model.onnx").read_text() == "precious"


@pytest.mark.parametrize("function", [lambda f, x: f(x), lambda f, x: f(x.half())])
def test_a_half_precision_module_answers_in_its_own_type(untuned, function):
    module, x = Function(function).half(), torch.randn(3, 4).half()
    torch.testing.assert_close(untuned(module, x)(x), module(x), atol=2e-3, rtol=2e-3)
    assert module.linear.weight.dtype == torch.float16


@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_a_transformers_model_gives_its_model_output(untuned, family):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    module = getattr(transformers, f"{family}Model")(
        getattr(transformers, f"{family}Config")(**sizes)
    )

    def tokens(*lengths):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        ids = torch.randint(50, mask.shape)
        return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask})

    fast, batch = untuned(module, tokens(9, 6)), tokens(3, 12, 7)
    got, right, real = fast(**batch), module.eval()(**batch), batch["attention_mask"] == 1
    assert untuned.configs[0]["batches"] == [2]
    assert (type(got), fast.config) == (type(right), module.config)
    assert [*got] == [name for name in right if torch.is_tensor(right[name])]
    torch.testing.assert_close(got[0][real], right[0][real], atol=1e-4, rtol=1e-4)


SCRIPT = """
import contextlib, io, sys, threading, torch, tunebench
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x), x.argmax(1)

def main():
    torch.manual_seed(0)
    net, x = Net(nn.Linear(8, 8), nn.GELU()), torch.randn(4, 8)
    for _ in range(2):
        with contextlib.redirect_stdout(io.StringIO()) as cell:  # As in a notebook.
            fast = tunebench.tune(net, x, backends=sys.argv[1], **{settings})
        print(cell.getvalue(), fast.tuned_batches, "|")
    torch.testing.assert_close(fast(x.to(fast.device)), net(x), check_device=False)
    print("right")

thread = threading.Thread(target=main)
thread.start()
thread.join()
"""


def test_a_script_tunes_its_own_module_beside_pytorch_once(tmp_path, backend):
    (tmp_path / "script.py").write_text(SCRIPT.format(settings=QUICK | {"math": "fp32"}))
    done = run(sys.executable, "script.py", f"{backend},torch", cwd=tmp_path)
    first, second, end = done.stdout.split("|")

    assert end.strip() == "right", done.stderr
    assert "[1/" in first
    (page,) = tmp_path.glob("results/*/report.md")
    with contextlib.chdir(tmp_path):
        assert [x.tuned_batches for x in pasted(first + page.read_text())] == [(4,), (4,)]
    assert "Up to date" in second
    assert second.strip().endswith("(4,)")
    peer = timings(tmp_path).filter(backend="torch", candidate="eager")
    assert peer["status"].to_list() == ["ok"], peer["reason"].to_list()
    assert not [*tmp_path.rglob("*.pickle")]


def test_sizes_that_are_padded_again_and_again_stay_fixed(untuned, capsys):
    def halved(f, x):
        return nn.functional.pad(x, (0, max(-x.shape[3] % 4, 1), 0, x.shape[2] % 2))[..., ::2]

    module, x = nn.Sequential(*(Function(halved) for _ in range(6))), torch.randn(3, 3, 8, 700)
    torch.testing.assert_close(untuned(module, x)(x[:2]), module(x[:2]))
    said = capsys.readouterr().out
    assert "width" not in said
    assert "no short formula" in said
