"""Packs for GPUs that are not here: their plans, their weights' types and their kernels."""

import sys
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT
from support.doubles.emulator import EmulatedGpu, needs_the_emulator
from support.doubles.host_as_device import DeviceArray, take_device_arrays
from support.doubles.machine import FakeCard, FakeMachine
from support.eight_bit import Calibrated
from support.encoders import onnx_encoder, padded_text
from support.packs import A100, add_a_mix, pack, write_plan
from support.sentences import every_module
from support.tiny import images, write_tiny
from support.tiny_decoder import token_ids, write_decoder

import tunebench
from tunebench.devices import compiler
from tunebench.errors import LibraryMissingError, PlanError
from tunebench.files import write_json
from tunebench.frontends.network import Workload
from tunebench.packs.network import PackNetwork
from tunebench.plan.file import Plan, by_boundary
from tunebench.runtime.program import OpenBackends

pytest.importorskip("cuda.bindings.driver")
from support.doubles.idle_driver import IdleDriver

H100 = FakeCard()


@pytest.fixture
def quick_compiler(monkeypatch):
    """Its code is the kernel's key, which takes no time to make."""
    monkeypatch.setattr("tunebench.deploy.has_nvrtc", lambda: True)
    monkeypatch.setattr("tunebench.deploy.nvrtc_version", lambda: "13.0")
    monkeypatch.setattr("tunebench.deploy.kernels.nvrtc_version", lambda: "13.0")
    monkeypatch.setattr(
        "tunebench.deploy.compile_kernel", lambda *given: compiler.kernel_key(*given).encode()
    )


def on(card, monkeypatch, nvrtc=False, **machine):
    """A driver that runs nothing. Nothing can be compiled, even where NVRTC seems to be there."""
    FakeMachine([card], **machine).install(monkeypatch, libraries=nvrtc)
    monkeypatch.setattr(compiler, "has_nvrtc", lambda: nvrtc)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setattr(compiler, "_nvrtc", None)
    return IdleDriver().install(monkeypatch)


@pytest.fixture
def resnet(tmp_path, quick_compiler):
    source = write_tiny(tmp_path / "tiny.safetensors", classes=4000)
    for card in (None, A100, H100):
        maths = ["fp32", "fp16"] if card else ["fp32"]
        write_plan(source, tmp_path / "results", ["32x32"], card, maths, batches=[1, 8])
    return source, tmp_path / "results"


@pytest.mark.parametrize("card", [A100, H100], ids=["A100", "H100"])
def test_each_card_runs_its_own_picks_from_the_packs_kernels(resnet, monkeypatch, card):
    path = pack(*resnet)
    driver = on(card, monkeypatch, nvrtc=True)
    (plan,) = (x for x in PackNetwork(path).plans if x.host.gpu and x.host.gpu.name == card.name)
    for entry in plan.entries:
        model = tunebench.load(path, math=entry.math, strict=True)
        picks = {step.boundaries[0]: f"cuda:{step.candidate}" for step in entry.steps}
        assert (model.device, model.candidates(entry.batch)) == ("cuda", picks)
        assert model(images(entry.batch + 2)).shape == (entry.batch + 2, 4000)
    assert driver.modules
    assert {code.decode() for code in driver.modules} <= PackNetwork(path).index.kernels.keys()
    assert tunebench.load(path, backend="cpu").tuned_batches == (1, 8)


@pytest.mark.parametrize(("make", "math"), [(Calibrated.resnet, "int8"), (Calibrated.bert, "fp8")])
@pytest.mark.usefixtures("quick_compiler")
def test_a_plan_in_8_bits_has_all_its_kernels(tmp_path, monkeypatch, make, math):
    model, results = make(tmp_path / "model"), tmp_path / "results"
    source = tmp_path / "model"
    path = write_plan(source, results, [model.workload.label], H100, [math])
    steps = model.steps(OpenBackends(EmulatedGpu(90, 132), ["cuda"]), math)
    plan = Plan.read(path)
    write_json(path, replace(plan, entries=(replace(plan.entries[0], steps=(*steps.values(),)),)))
    packed = pack(source, results, math=math)

    driver = on(H100, monkeypatch)
    loaded = tunebench.load(packed, strict=True)
    assert loaded.candidates(2) == {name: f"cuda:{x.candidate}" for name, x in steps.items()}
    assert len(loaded(*(x[:3] for x in model.samples))) == 3
    assert {code.decode() for code in driver.modules} <= PackNetwork(packed).index.kernels.keys()


def test_a_card_with_no_plan_is_named_and_does_not_slip_onto_the_cpu(resnet, monkeypatch):
    path, for_one = pack(*resnet), pack(*resnet, name="one", hosts=["a100"])
    FakeMachine([]).install(monkeypatch)
    with pytest.raises(PlanError, match=r"another device \(NVIDIA A100\), and this is the CPU"):
        tunebench.load(for_one)
    on(FakeCard("NVIDIA L4", 89, 24), monkeypatch)
    with pytest.raises(PlanError, match=r"H100.*this is NVIDIA L4\. Tune it here, and pack it"):
        tunebench.load(path)
    on(FakeCard("NVIDIA A100", 80, 40), monkeypatch)
    with pytest.raises(PlanError, match="this is NVIDIA A100, with other memory or multiproc"):
        tunebench.load(path)


def test_one_math_takes_its_hosts_and_halves_the_weights(resnet, monkeypatch):
    whole, half = pack(*resnet, hosts=["a100"]), pack(*resnet, name="half", math="fp16")
    assert [each.host.name for each in PackNetwork(half).plans] == ["a100", "h100"]
    assert b'["float32",[4000,8]' in whole.read_bytes()
    assert b'["float16",[4000,8]' in half.read_bytes()
    with pytest.raises(PlanError, match=r"in bf16 on .*, only in fp32"):
        pack(*resnet, math="bf16")
    with pytest.raises(PlanError, match=r"on the host t4\. Choose from a100"):
        pack(*resnet, hosts=["t4"])

    on(A100, monkeypatch)
    assert (tunebench.load(whole).math, tunebench.load(half).math) == ("fp32", "fp16")
    with pytest.raises(PlanError, match="was packed for fp16 alone, not for fp32"):
        tunebench.load(half, math="fp32")
    with pytest.raises(PlanError, match=r"no plan in tf32 .* Choose from fp32, fp16"):
        tunebench.load(whole, math="tf32")


def test_a_driver_that_is_older_than_the_kernels_is_named(resnet, monkeypatch):
    path = pack(*resnet, hosts=["a100"])
    on(A100, monkeypatch, cuda=12080)
    with pytest.raises(LibraryMissingError, match=r"need CUDA 13, and the NVIDIA driver runs"):
        tunebench.load(path)


def test_code_of_other_kernels_is_never_run(resnet, monkeypatch):
    path = pack(*resnet, hosts=["a100"])
    driver = on(A100, monkeypatch)
    monkeypatch.setattr(compiler, "_source_digest", lambda _: "edited")
    with pytest.raises(LibraryMissingError, match=r"does not hold \w+\.cu .* NVRTC is not here"):
        tunebench.load(path)
    assert not driver.modules


def resnet_calls(folder):
    def calls(model):
        return [model(images(*size)) for size in ((2, 32), (7, 32), (1, 45))]

    return write_tiny(folder / "tiny.safetensors"), ["32x32"], {}, calls


def encoder_calls(folder):
    def calls(model):
        texts = padded_text(2, 5), padded_text(13, 6), padded_text(1, 3)
        return [model(**x, token_type_ids=x["input_ids"] % n) for x in texts for n in (1, 2)]

    return every_module(folder / "encoder"), ["seq5"], {"task": "embedding"}, calls


def decoder_calls(folder):
    def calls(model):
        tokens = [model.generate(token_ids(*size), 3) for size in ((2, 8), (1, 3), (6, 21))]
        sampled = model.generate(token_ids(2, 8), 3, temperature=0.8, top_k=5, seed=1)
        return [*tokens, sampled, model(token_ids(1, 7))]

    return write_decoder(folder / "decoder"), ["pp8", "tg4"], {}, calls


KINDS = [resnet_calls, encoder_calls, decoder_calls]


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("card", [A100, H100], ids=["A100", "H100"])
@pytest.mark.parametrize("kind", KINDS)
def test_sizes_that_were_not_tuned_need_no_nvrtc(tmp_path, monkeypatch, kind, card):
    source, sizes, options, calls = kind(tmp_path)
    write_plan(source, tmp_path / "results", sizes, card, ["fp16"], **options)
    path = pack(source, tmp_path / "results", **options)
    driver = on(card, monkeypatch)
    calls(tunebench.load(path))
    assert len(driver.modules) > 3


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("card", [A100, H100], ids=["A100", "H100"])
@pytest.mark.parametrize("ending", ["hidden", "first token"])
def test_shorter_text_on_device_arrays_needs_no_nvrtc(tmp_path, monkeypatch, ending, card):
    source = onnx_encoder(tmp_path, ending)
    write_plan(source, tmp_path / "results", [None], card, ["fp16"], batches=[1, 8])
    path = pack(source, tmp_path / "results")
    on(card, monkeypatch)
    model = tunebench.load(path)
    take_device_arrays(model, model._device)
    for rows, length in ((8, 64), (2, 17), (1, 5), (8, 100)):
        text = {name: x.view(DeviceArray) for name, x in padded_text(rows, length).items()}
        assert len(model(**text)) == rows


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("length", [48, 200])
def test_several_outputs_need_no_nvrtc_at_a_length_that_was_packed(tmp_path, monkeypatch, length):
    source = onnx_encoder(tmp_path, "both")
    write_plan(source, tmp_path / "results", [None], H100, ["fp16"], batches=[1, 8])
    path = pack(source, tmp_path / "results", sizes=[Workload(length)])
    on(H100, monkeypatch)
    model = tunebench.load(path)
    take_device_arrays(model, model._device)
    found = model(**{name: x.view(DeviceArray) for name, x in padded_text(2, length).items()})
    assert found["y"].shape == (2, length, 32)


def test_without_nvrtc_the_hosts_that_need_it_are_named(resnet, monkeypatch):
    monkeypatch.setattr("tunebench.deploy.has_nvrtc", lambda: False)
    with pytest.raises(LibraryMissingError, match=r"for a100 and h100 .* pass --host \w"):
        pack(*resnet)


@pytest.mark.usefixtures("quick_compiler")
def test_a_pack_has_the_conversions_of_a_mixed_plan_at_any_size(tmp_path, monkeypatch):
    source = write_tiny(tmp_path / "tiny.safetensors")
    add_a_mix(write_plan(source, tmp_path / "results", ["32x32"], A100, ["tf32", "fp16"]))
    path = pack(source, tmp_path / "results", math="mixed")
    on(A100, monkeypatch)
    model = tunebench.load(path)
    assert (model.math, model(images(2)).shape, model(images(3, 40)).shape) == (
        "mixed",
        (2, 10),
        (3, 10),
    )


@pytest.mark.slow
@needs_the_emulator
def test_a_mixed_plan_converts_packed_tokens_too(tmp_path, monkeypatch):
    source, maths = every_module(tmp_path), ["tf32", "fp16", "bf16"]
    add_a_mix(write_plan(source, tmp_path / "results", ["seq6"], A100, maths, task="embedding"))
    text = padded_text(5, 6, "scattered")
    wanted = tunebench.load(source, backend="cpu", task="embedding")(**text)
    FakeMachine([A100]).install(monkeypatch)
    emulated = lambda *_, **__: EmulatedGpu(80, 132)  # noqa: E731
    monkeypatch.setattr("tunebench.runtime.load_options.open_device", emulated)
    found = tunebench.load(source, tmp_path / "results", math="mixed", task="embedding")(**text)
    assert 1e-4 < np.linalg.norm(found - wanted) / np.linalg.norm(wanted) < 3e-2


@pytest.mark.slow
@needs_the_emulator
@pytest.mark.parametrize("kind", KINDS)
def test_weights_in_fp16_give_the_very_bits_that_the_source_gives(tmp_path, monkeypatch, kind):
    source, sizes, options, calls = kind(tmp_path)
    write_plan(source, tmp_path / "results", sizes, A100, ["fp16"], **options)
    path = pack(source, tmp_path / "results", **options)
    held = PackNetwork(path).precompiled.code.values()
    assert {read()[:4].tobytes() for read in held} == {b"\x7fELF"}
    assert b'["float16",' in path.read_bytes()

    FakeMachine([A100]).install(monkeypatch)
    for module in ("load_options", "pack_options"):
        emulated = lambda *_, **__: EmulatedGpu(80, 132)  # noqa: E731
        monkeypatch.setattr(f"tunebench.runtime.{module}.open_device", emulated)
    wanted = calls(tunebench.load(source, tmp_path / "results", **options))
    for ours, theirs in zip(calls(tunebench.load(path)), wanted, strict=True):
        assert np.isfinite(ours).all()
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.filterwarnings("ignore:The plan for .* is out of date")
@pytest.mark.parametrize("name", ["resnet", "bert", "vit", "llama", "exported.onnx"])
def test_the_plans_that_an_h100_really_tuned_have_all_their_kernels(tmp_path, monkeypatch, name):
    with tarfile.open(ROOT / "tests/fixtures/0.1.0.tar.xz") as archive:
        wanted = (x for x in archive if x.name.startswith("models") or "/tuned/" in x.name)
        archive.extractall(tmp_path, wanted, filter="data")
    path = pack(tmp_path / "models" / name, tmp_path / "results", id=name.removesuffix(".onnx"))
    (plan,) = (each for each in PackNetwork(path).plans if each.host.gpu)
    on(FakeCard(memory_gib=plan.host.gpu.memory_gib), monkeypatch, nvrtc=True)
    for entry in next(x for x in plan.workloads if "tg" not in str(x.model.workload)).entries:
        steps = by_boundary(entry.driver_only_steps or entry.steps)
        model = tunebench.load(path, math=entry.math, driver_only=True)
        assert model.candidates(entry.batch) == {n: f"cuda:{x.candidate}" for n, x in steps.items()}
