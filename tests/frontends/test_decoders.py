"""Decoders on the CPU and the emulator. tests/upstream compares them with transformers."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
from support.tiny import timings, tune
from support.tiny_decoder import decoder_tensors, token_ids, write_decoder

import tunebench
from tunebench.backends.base import Storage
from tunebench.backends.cpu import techniques
from tunebench.devices.cpu import Cpu
from tunebench.devices.identity import identify
from tunebench.errors import (
    ExecutionError,
    InputError,
    PlanError,
    SourceError,
    TensorMissingError,
    UnknownArchitectureError,
)
from tunebench.files import write_json
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.ir.reference import exact_model
from tunebench.measure.bound import BoundPlan
from tunebench.measure.case import Case
from tunebench.measure.oracle import Oracle
from tunebench.plan.file import FORMAT_VERSION, Entry, ModelInfo, Plan
from tunebench.runtime.program import OpenBackends, ProgramBuilder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def network(folder):
    return open_network(str(folder))


@pytest.fixture(scope="module")
def model(folder):
    return tunebench.load(folder, backend="cpu")


def exact_logits(network, ids):
    return exact_model(network.graph(Workload(sequence_length=ids.shape[1])), [ids])


def greedy_without_a_cache(network, ids, count):
    for _ in range(count):
        ids = np.column_stack([ids, exact_logits(network, ids)[:, -1].argmax(1)])
    return ids


def bound(network, workload, batch=2):
    graph, cpu = network.graph(workload), Cpu()
    case = Case(Oracle.of_model(graph), cpu, batch, "fp32", 1e-5)
    tools = OpenBackends(cpu, ["cpu"]), Storage(cpu)
    return case, ProgramBuilder(graph, batch, "fp32", *tools, case.inputs, case.output).assemble({})


def test_a_call_gives_every_tokens_logits_and_none_sees_a_later_one(model, network):
    ids = token_ids(3, 140)
    logits = model(ids)

    assert logits.shape == (3, 140, 96)
    np.testing.assert_allclose(logits, exact_logits(network, ids), atol=1e-4)
    np.testing.assert_allclose(model(ids[:, :5]), logits[:, :5], atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_generation_runs_every_step_and_ends_where_a_prompt_does(network, tokens):
    case, program = bound(network, Workload(generated_tokens=tokens))
    seen = []

    def watched():
        seen.append(int(Cpu().read(program.state.position, position)[0, 0]))
        program.one_pass()

    position = network.graph(Workload(generated_tokens=tokens)).state[-1].layout(2, "fp32")
    assert case.fault(case.deviation_of(program.state.over(slice(None), watched))) is None
    assert seen == list(range(tokens))
    assert case.intact()


def test_a_generation_cannot_pass_on_what_an_earlier_one_left_in_the_cache(network):
    case, program = bound(network, Workload(generated_tokens=6))
    whole, last_step = (
        BoundPlan(program, "plan"),
        program.state.over(slice(5, 6), program.one_pass),
    )

    assert case.fault(case.deviation_of(whole.into_output(whole.launch))) is None
    assert case.fault(case.deviation_of(last_step)) is None
    assert "NaN" in case.fault(case.deviation_of(whole.into_output(last_step)))


def test_generate_matches_recomputing_everything_for_each_token(model, network):
    for batch, length, count in ((2, 5, 12), (2, 9, 1), (9, 1, 3), (1, 254, 4)):
        ids = token_ids(batch, length)
        np.testing.assert_array_equal(
            model.generate(ids, count), greedy_without_a_cache(network, ids, count)
        )
        assert model.last_call.items == batch
    assert model.generate(token_ids(0, 4), 3).shape == (0, 7)


def test_generate_stops_once_every_sequence_has_ended(model):
    ids = token_ids(2, 4)
    free = model.generate(ids, 12)[:, 4:]
    ends = [int(free[0, 1]), int(free[1, 5])]
    stops = [int(np.isin(row, ends).argmax()) for row in free]
    ended = model.generate(ids, 12, eos_token_id=ends)[:, 4:]

    assert stops[0] != stops[1]
    assert ended.shape[1] == max(stops) + 1
    for row, whole, stop in zip(ended, free, stops, strict=True):
        assert row.tolist() == [*whole[:stop], *[whole[stop]] * (len(row) - stop)]


def with_generation_config(folder, generation, **config):
    write_decoder(folder, **config)
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return tunebench.load(folder, backend="cpu")


def test_generate_ends_and_pads_as_the_models_files_say(tmp_path, model):
    ids = token_ids(2, 4)
    free = model.generate(ids, 12)[:, 4:].tolist()
    ends = {"eos_token_id": [free[1][3], free[0][1]]}

    def generated(name, generation, config, **arguments):
        own = with_generation_config(tmp_path / name, generation, **config)
        return own.generate(ids, 12, **arguments)[:, 4:].tolist()

    def ended(padding):
        return [free[0][:2] + [padding] * 2, free[1][:4]]

    assert generated("both", ends | {"pad_token_id": 95}, {"eos_token_id": free[0][0]}) == ended(95)
    assert generated("config alone", None, ends) == ended(free[1][3])
    assert generated("not in the file that counts", {"do_sample": True}, ends) == free
    assert generated("turned off", ends, {}, eos_token_id=[]) == free


def test_a_repetition_penalty_comes_from_the_file_or_the_call(tmp_path, model):
    penalised, ids = with_generation_config(tmp_path, {"repetition_penalty": 1e6}), token_ids(1, 4)
    tokens = penalised.generate(ids, 30)

    assert len(set(tokens[0, 4:]) - set(ids[0])) == 30 > len(set(model.generate(ids, 30)[0, 4:]))
    np.testing.assert_array_equal(model.generate(ids, 30, repetition_penalty=1e6), tokens)
    assert set(model.generate(ids, 5, repetition_penalty=1e-50)[0]) == set(ids[0])
    np.testing.assert_array_equal(
        penalised.generate(ids, 30, repetition_penalty=1), model.generate(ids, 30)
    )


@pytest.mark.parametrize("generation", [{"num_beams": 4}, {"eos_token_id": "</s>"}])
def test_a_generation_config_that_cannot_be_followed_stops_generate_alone(tmp_path, generation):
    model = with_generation_config(tmp_path, generation)
    assert model([[1, 2]]).shape == (1, 2, 96)
    with pytest.raises(SourceError, match=f"generation_config.json .*{next(iter(generation))}"):
        model.generate([[1, 2]], 2)


def test_a_decoder_without_its_head_gives_what_the_head_reads(tmp_path, folder, model):
    tensors, ids = decoder_tensors(), token_ids(2, 5)
    head = tensors.pop("lm_head.weight")
    saved = write_decoder(tmp_path, tensors, architectures=["LlamaModel"], tie_word_embeddings=True)
    for source, task in ((saved, "auto"), (folder, "features")):
        headless = tunebench.load(source, backend="cpu", task=task)
        hidden = headless(ids, attention_mask=np.ones_like(ids))
        np.testing.assert_allclose(hidden @ head.T, model(ids), atol=1e-4)
        with pytest.raises(InputError, match="cannot generate"):
            headless.generate(ids, 2)


def test_without_a_causal_mask_each_length_has_its_own_rotations(tmp_path):
    source = write_decoder(tmp_path, is_causal=False)
    model, network = tunebench.load(source, backend="cpu"), open_network(str(source))
    for length in 5, 40, 1, 9:
        inputs = [ids := token_ids(2, length), np.ones_like(ids)]
        wanted = exact_model(network.graph(Workload(sequence_length=length)), inputs)
        np.testing.assert_allclose(model(ids), wanted, atol=1e-4)


def test_a_top_level_original_context_overrides_that_of_the_rope_scaling(tmp_path):
    def logits(name, nested, **top):
        scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
        folder = write_decoder(tmp_path / name, rope_scaling=scaling | {key: nested}, **top)
        return tunebench.load(folder, backend="cpu")(token_ids(1, 9))

    key = "original_max_position_embeddings"
    np.testing.assert_array_equal(logits("both", 512, **{key: 16}), logits("nested", 16))
    assert not np.allclose(logits("other", 512), logits("nested", 16), atol=1e-3)


def test_generate_reaches_the_last_position_and_no_further(model):
    assert model.generate(token_ids(1, 598), 2).shape == (1, 600)
    with pytest.raises(InputError, match="positions for 600 tokens, and 601"):
        model.generate(token_ids(1, 598), 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate([[1, 96]], 2), "holds 96, outside the vocabulary"),
        (lambda m: m.generate([[1.5]], 2), "expected integers"),
        (lambda m: m.generate([1, 2], 2), r"shape \[2\], expected \[batch, tokens\]"),
        (lambda m: m.generate([[1]], 0), "max_new_tokens"),
        (lambda m: m.generate([[1]], 2, eos_token_id="</s>"), "eos_token_id"),
        (lambda m: m.generate([[1], [2]], 2, attention_mask=[[1], [0]]), "no token of prompt 1"),
        (lambda m: m.generate([[1, 2]], 2, attention_mask=[[1]]), "attention_mask has shape"),
        (lambda m: m.generate([[1]], 2, temperature=-1), "temperature"),
        (lambda m: m.generate([[1]], 2, top_k=0.5), "top_k"),
        (lambda m: m.generate([[1]], 2, top_p=90), "top_p"),
        (lambda m: m.generate([[1]], 2, seed="a"), "seed"),
        (lambda m: m.stream([[1]], 600), "positions for 600"),
        (lambda m: m.stream(token_ids(999, 1), 2), "not 999"),
        (lambda m: m.generate([[1]], 2, repetition_penalty=0), "repetition_penalty"),
        (lambda m: m.generate([[1]], 2, eos_token_id=[3, [4, 5]]), "eos_token_id"),
        (lambda m: m([[1, 2]], [[-1e4, 0]]), "attention_mask holds -10000"),
        (lambda m: m([[1, 2], [3]], [[1, 1], [1, 0]]), "input_ids cannot be read"),
        (lambda m: m([[1, 2, 3]], [[1, 0, 1]]), "between kept ones"),
        (lambda m: m([[1, 2]], attention_mask=[1, 1]), "attention_mask has shape"),
        (lambda m: m(token_ids(1, 0)), "a token or more"),
        (lambda m: m(token_ids(1, 601)), "positions for 600"),
    ],
)
def test_bad_arguments_are_named(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


def test_padding_on_either_side_changes_no_real_token(model):
    ids, mask = (
        [[5, 6, 0, 0], [0, 0, 5, 6], [0, 5, 6, 0]],
        [[1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 1, 0]],
    )
    out = np.empty((3, 4, 96), np.float32)
    for padded in model(input_ids=ids, attention_mask=mask), model(ids, mask, out=out):
        real = padded[np.bool_(mask)].reshape(3, 2, 96)
        np.testing.assert_allclose(real, model([[5, 6]] * 3), atol=1e-5)
    assert padded is out


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_decoder_that_is_not_causal_rotates_each_length_by_its_own_table(tmp_path):
    folder = write_decoder(tmp_path, is_causal=False)
    model = tunebench.load(folder, backend="cpu")
    for length in 5, 1, 40, 9:
        ids = token_ids(2, length)
        np.testing.assert_array_equal(model(ids), tunebench.load(folder, backend="cpu")(ids))


def test_logits_that_overflow_are_an_error_and_not_a_token(tmp_path):
    tensors = decoder_tensors()
    tensors["lm_head.weight"] = np.sign(tensors["lm_head.weight"]) * np.float32(2e38)
    model = tunebench.load(write_decoder(tmp_path, tensors), backend="cpu")
    with pytest.raises(ExecutionError, match="not finite in fp32"):
        model.generate([[1, 2]], 2)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"rope_scaling": {"rope_type": "dynamic", "alpha": 4}}, ["alpha: 4"]),
        ({"rope_scaling": {"rope_type": "yarn", "attn_factor": 0.9}}, ["0.9", "attention_factor"]),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, ["layer_types"]),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, ["sliding_attention"]),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, ["use_bidirectional"]),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 9}}, ["every layer"]),
        ({"architectures": ["LlamaBidirectionalModel"]}, ["BidirectionalModel"]),
        ({"auto_map": {"AutoModel": "own.Model"}}, ["auto_map: own.Model"]),
        ({"auto_map": {"AutoModel": "modeling_phi3_v.Phi3VModel"}}, ["Phi3VModel"]),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, ["full_attention"]),
        ({"layer_types": ["full_attention", "sliding_attention"]}, ["sliding_attention"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["ForSequenceClassification"]),
        ({"architectures": "LlamaForTokenClassification", "layer_types": 5}, ["ForToken", "'5'"]),
        (
            {
                "hidden_act": "gelu",
                "sliding_window": 64,
                "rope_scaling": {"type": "proportional"},
                "partial_rotary_factor": 0.5,
                "quantization_config": {"bits": 4},
            },
            ["'gelu'", "sliding_window: 64", "'proport", "partial_rotary", "quantization_config"],
        ),
    ],
)
@pytest.mark.usefixtures("without_torch")
def test_every_feature_that_is_not_implemented_is_named(tmp_path, config, named):
    with pytest.raises(UnknownArchitectureError) as refusal:
        tunebench.load(write_decoder(tmp_path, **config), backend="cpu")
    assert [each for each in named if each not in str(refusal.value)] == []


@pytest.mark.parametrize(("key", "value"), [("max_position_embeddings", 0), ("rope_theta", 9**999)])
def test_a_number_out_of_range_is_named(tmp_path, key, value):
    with pytest.raises(SourceError, match=key):
        tunebench.load(write_decoder(tmp_path, **{key: value}), backend="cpu")


def plan_of(source, label):
    """One that leaves every boundary to its default."""
    network = open_network(str(source))
    structure = network.graph(Workload.from_label(label)).structure
    info = ModelInfo("llm", source.name, False, "llama", label, structure)
    fingerprint = {"weights": network.checkpoint.identity}
    entry = Entry(1, "fp32", "tuned", "", 1, 1, 0, "run", fingerprint, ())
    return Plan(FORMAT_VERSION, info, identify(None), (entry,))


def test_a_decoder_that_was_tuned_at_a_sequence_length_generates(tmp_path, folder, model):
    write_json(tmp_path / "plan.json", plan_of(folder, "seq6"))
    tuned, ids = tunebench.load(folder, tmp_path / "plan.json", strict=True), token_ids(2, 6)

    np.testing.assert_array_equal(tuned.generate(ids, 3), model.generate(ids, 3))
    np.testing.assert_allclose(tuned(ids), model(ids), atol=1e-5)
    assert tuned.last_call.batches == 2  # As the tuned size splits them.


def test_workloads_from_when_the_id_was_another_model_are_passed_over(tmp_path, folder):
    tensors = {name: x for name, x in decoder_tensors(seed=1).items() if ".1." not in name}
    shallow = write_decoder(tmp_path / "shallow", tensors, num_hidden_layers=1)
    both = replace(plan_of(shallow, "pp4"), other_workloads=(plan_of(folder, "tg4"),))
    write_json(tmp_path / "plan.json", both)

    for source in (shallow, folder):
        assert tunebench.load(source, tmp_path / "plan.json", strict=True).tuned_batches == (1,)


def test_a_missing_head_is_the_embedding_only_where_the_config_ties_them(tmp_path):
    tensors, ids = decoder_tensors(), token_ids(1, 3)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    wanted = tunebench.load(write_decoder(tmp_path / "both", tensors), backend="cpu")(ids)
    del tensors["lm_head.weight"]

    tied = write_decoder(tmp_path / "tied", tensors, tie_word_embeddings=True)
    np.testing.assert_array_equal(tunebench.load(tied, backend="cpu")(ids), wanted)
    with pytest.raises(TensorMissingError, match=r"lm_head\.weight.*`task` features"):
        tunebench.load(write_decoder(tmp_path / "untied", tensors), backend="cpu")


@pytest.mark.slow
def test_load_runs_the_prompts_plan_and_then_the_steps(tmp_path, folder, network, monkeypatch):
    models = [{"id": "tiny", "source": str(folder)}]
    tune(tmp_path, models=models, prompt_tokens=[16], generated_tokens=[4], repetitions=3)
    whole = timings(tmp_path).filter(boundary="model", candidate="tuned", status="ok")
    parts = timings(tmp_path).filter(boundary="lm_head", workload="tg4")
    assert sorted(whole["workload"]) == ["pp16", "tg4"]
    assert whole.filter(workload="tg4")["flops"][0] > 4 * parts["flops"].max()

    (path,) = (tmp_path / "results").glob("*/tuned/tiny.json")
    plan = json.loads(path.read_text())

    def plan_with(picks):
        for each in (plan, *plan["other_workloads"]):
            for step in each["entries"][0]["steps"]:
                if step["boundaries"] == ["lm_head"]:
                    step["candidate"] = picks[each["model"]["workload"]]
        path.write_text(json.dumps(plan))
        return path

    ran, offered = [], techniques.for_op(network.graph().boundaries[-1].op)
    for name in ("for_prompts", "for_steps"):

        def spy(op, *arguments, name=name):
            ran.append(name)
            return op.formula(*arguments)

        monkeypatch.setitem(offered, name, spy)
    with warnings.catch_warnings(action="error"):
        model = tunebench.load(folder, plan_with({"pp16": "for_prompts", "tg4": "for_steps"}))
    ids = token_ids(1, 7)
    np.testing.assert_array_equal(model.generate(ids, 3), greedy_without_a_cache(network, ids, 3))
    model(ids)
    assert ran == ["for_prompts", "for_steps", "for_steps", "for_prompts"]

    with pytest.raises(PlanError, match="gone at lm_head"):
        tunebench.load(folder, plan_with({"pp16": "plain", "tg4": "gone"}), strict=True)
