import json
import re
import tomllib
from pathlib import Path

import pytest
import typer
import yaml
from support import ROOT
from support.tiny import write_tiny

from tunebench.cli.app import app
from tunebench.config.flags import config_from_flags
from tunebench.config.reader import read_config, settings_from
from tunebench.config.settings import MODEL_OPTIONS, OPTIONS, Budget, NodeKind, options_of
from tunebench.errors import ConfigError, WeightsFileError

CLEAN = (
    "models:\n  - {id: a, source: 'builtin://resnet18'}\nbatches: [8]\nmath: [fp16]\nbackends: "
    "[cuda]\n"
)


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return settings_from(read_config(path))


def test_the_default_config_has_the_four_models_and_a_users_list_replaces_them():
    assert [m.id for m in settings_from({}).models] == [
        "resnet18",
        "minilm",
        "segmentation",
        "embedding",
    ]
    assert [
        m.id for m in settings_from({"models": ["hf://timm/resnet50.a1_in1k@main"]}).models
    ] == ["resnet50.a1_in1k"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t").encode("utf-16"),
        CLEAN.replace(": ", ":\t").replace("]", "]\t"),
        f"---\n{CLEAN}...\n",
        f"{CLEAN}---\n",
        CLEAN + "max_load: 75E-2",
        CLEAN + "max_load: '.75'\nceilings: 'Yes'\ndry_run: 0\ntimeout:\nlabel: ~",
        CLEAN.replace("[fp16]", "half, FP16").replace("[8]", "8, 8").replace("id: a", "id: ' a'"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        CLEAN.replace("[fp16]", "FP16").replace("[8]", '"8"').replace("[cuda]", "CUDA"),
        CLEAN.replace("[fp16]", "[float16, fp16]").replace("[8]", "[8, 8.0]"),
        json.dumps(
            {
                "models": {"id": "a", "source": "builtin://resnet18"},
                "batches": 8,
                "math": "half",
                "backends": ["cuda"],
            }
        ),
    ],
)
def test_a_config_as_people_write_it_means_the_same(tmp_path, content):
    assert read(tmp_path / "theirs.yaml", content) == read(tmp_path / "clean.yaml", CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("batchs: [1]", "Unknown config key 'batchs'. Did you mean 'batches'?"),
        (
            "models: [{source: x, sequence_len: 4}]",
            "'sequence_len' in models[0]. Did you mean 'sequence_length'?",
        ),
        ("MAX-LOAD: 0", "Did you mean 'max_load'?"),
        ("precision: fp16", "Did you mean 'math'?"),
        ("image_size: 64", "'image_size'. It belongs in an entry of `models`."),
        ("models: [{source: x, threads: 1}]", "It belongs at the top level."),
        ("batches: 1,024", "batches[0]: '1,024' is not a whole number"),
        ("prompt_tokens: 8,192", "'8,192' is not a whole number"),
        ("batches: 1\nbatches: 2", "sets 'batches' twice"),
        ('{"models": {"source": "x", "source": "y"}}', "sets 'source' twice"),
        ("models: [a/net.onnx, b/NET.gguf]", "Two models have the id 'net', letter case aside"),
        ("models:", "Config key models"),
        ('results: "a\\0"', "cannot be a path"),
        ("label: 2026-13-45", "not valid YAML"),
        ("label: é".encode("cp1252"), "Save it as UTF-8"),
        ("label: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("batches: [1, 0]", "batches[1]: 0 is not a whole number from 1"),
        ("math: [fp7]", "math[0]: 'fp7' is not one of"),
        ("objective: speed", "'speed' is not one of throughput, latency, energy."),
        ("prompt_tokens: '-3'", "prompt_tokens[0]: -3 is not a whole number from 0"),
        ("max_wait: .nan", "max_wait: nan is not a number"),
        ("max_wait: inf", "max_wait: 'inf' is not a number"),
        ("batches: true", "batches[0]: True is not a whole number"),
        ("dry_run: maybe", "'maybe' is not true or false"),
        ("timeout: 1e9", "up to 86400"),
        ("models:\n\t- a", "indented with spaces, never tabs"),
        ("batches: 1\n---\nmath: fp16", "in one document"),
        ("targets: [{name: a, cpu: 2}]", "'cpu' in targets[0]. Did you mean 'cpus'?"),
        ("backends: []", "Config key backends"),
        ("models: [{id: a}]", "models[0]: 'source' is required"),
        ("models: [{id: ../a, source: x}]", "models[0].id: '../a' is not a name of letters"),
        ("models: [{id: a, source: x}, {id: A, source: y}]", "Two models have the id 'a'"),
        ("id: [bert]", "No model has the id 'bert'. Choose from resnet18"),
        ("driver_only: true\ninclude_library: true", "contradict"),
        ("models: [", "not valid YAML"),
        ("", "is empty"),
        ("# models: [x]\n", "is empty"),
        ("results: 2026_12_29", "results: it was read as 20261229, and a name or a path is wanted"),
        ("label: 007", """`label: "007"` in a file, or `--config 'label=!!str 007'`"""),
        ("label: no", "label: it was read as False"),
        ("models: [{id: 1.10, source: x}]", "models[0].id: it was read as 1.1"),
        ("models: [{source: x, task: classify}]", "'classify' is not one of auto, features"),
        ("- a", "must hold `key: value` pairs"),
    ],
)
def test_a_bad_config_is_refused_with_its_key(tmp_path, content, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        read(tmp_path / "config.yaml", content)


def test_a_source_is_found_beside_its_config_from_any_folder(tmp_path):
    weights = write_tiny(tmp_path / "mes poids é.safetensors")
    (model,) = read(tmp_path / "config.yaml", f"models: ['{weights.name}']").models
    assert (model.source, model.id) == (str(weights), "mes-poids")


def test_an_id_names_a_single_source_and_chooses_among_several():
    def ids(*sources, id):
        return settings_from(config_from_flags(None, sources, {"id": [id]})).ids

    assert list(ids("builtin://minilm", id="mine")) == ["mine"]
    assert list(ids("builtin://minilm", "builtin://resnet18", id="minilm")) == ["minilm"]


def test_flags_override_the_file(tmp_path):
    (tmp_path / "config.yaml").write_text(CLEAN + "include_library: true\n")
    flags = {"batches": (2, 4), "driver_only": True, "max_load": "0", "sequence_length": 64}
    settings = settings_from(
        config_from_flags(tmp_path / "config.yaml", ["builtin://minilm"], flags)
    )
    assert (settings.batches, settings.math, settings.driver_only, settings.max_load) == (
        (2, 4),
        ("fp16",),
        True,
        0,
    )
    assert [(model.id, model.sequence_length) for model in settings.models] == [("minilm", (64,))]


def test_a_flag_of_several_values_takes_commas():
    flags = {"batches": ("1,8", "32"), "math": ("FP32, half",), "backends": ("cpu,cuda",)}
    settings = settings_from(config_from_flags(None, [], flags))
    assert (settings.batches, settings.math) == ((1, 8, 32), ("fp32", "fp16"))
    assert settings.backends == ("cpu", "cuda")
    with pytest.raises(ConfigError, match="'1,024' is not a whole number"):
        config_from_flags(None, [], {"prompt_tokens": ("1,024",)})


def test_a_speaker_folder_replaces_the_default_models_and_brings_their_usual_math(tmp_path):
    models = settings_from({"models_dir": str(tmp_path), "segmentation_math": "tf32"}).models
    assert [(m.id, Path(m.source).name, m.math, m.usual_math) for m in models] == [
        ("segmentation", "segmentation-3.0.safetensors", ("tf32",), "fp32"),
        ("embedding", "wespeaker-multimask-tail.safetensors", None, "tf32"),
    ]


def test_every_key_is_documented():
    manual = (ROOT / "config/README.md").read_text()
    assert [key for key in (*OPTIONS, *MODEL_OPTIONS) if f"`{key}`" not in manual] == []
    manual = (ROOT / "docs/cluster.md").read_text()
    assert [key for key in options_of(NodeKind) if f"`{key}`" not in manual] == []


def test_the_documented_flags_are_those_of_the_command():
    manual = (ROOT / "config/README.md").read_text()
    tables = "".join(line for line in manual.splitlines() if line.startswith("|"))
    parameters = typer.main.get_command(app).commands["tune"].params
    flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    documented = set(re.findall(r"`(--?[a-z][a-z-]*)", tables))
    assert documented <= flags
    limits = {each.flags for each in options_of(Budget).values()}
    assert flags - documented - limits <= {"sources", "--config", "--profile", "--ceilings"}


def test_pixi_pins_the_same_versions_as_pip():
    pinned = {
        line.split()[0]
        for path in (ROOT / "pins").iterdir()
        for line in path.read_text().splitlines()
    }
    manifest = tomllib.loads((ROOT / "pixi.toml").read_text())
    tables = [part["pypi-dependencies"] for part in (manifest, *manifest["feature"].values())]
    assert {
        name + pin for table in tables for name, pin in table.items() if name != "tunebench"
    } <= pinned


def test_a_damaged_speaker_model_is_not_called_missing(tmp_path):
    (tmp_path / "segmentation.safetensors").write_bytes(b"cut short")
    with pytest.raises(WeightsFileError, match=r"segmentation\.safetensors is not safetensors"):
        settings_from({"models_dir": str(tmp_path)})


def test_a_models_folder_that_is_absent_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"no folder .*nope"):
        settings_from({"models_dir": str(tmp_path / "nope")})
