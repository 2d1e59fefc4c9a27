"""One untidy config gives the clean one's settings by every way in, from any working folder."""

import json
import sys
from pathlib import Path

import msgspec
import pytest
import yaml
from snakemake.cli import parse_config
from support import ROOT
from support.tiny import run, write_tiny

from tunebench.config.flags import config_from_flags
from tunebench.config.reader import from_snakemake, settings_from
from tunebench.errors import ConfigError, SourceMissingError
from tunebench.frontends.sources import locate

UNTIDY = """\
models:
  - {id: a, source: mes modèles/é.safetensors, image_size: "32"}
  - {id: b, source: ~/b.safetensors, math: float32}
batches: "8"
math: [FP16, float16, Fp32]
backends: CPU
threads: 1
results: résultats
"""
# The real Snakefile reads the config, and its settings are then written out.
SHOW = """
import msgspec
open("settings.json", "wb").write(msgspec.json.encode({}begun.settings))
"""
INCLUDING = f"include: {str(ROOT / 'Snakefile')!r}" + SHOW.format("")
IMPORTING = f"""
configfile: "../my project/theirs.yaml"
module tunebench:
    snakefile: {str(ROOT / "Snakefile")!r}
    config: config["tuning"]
use rule * from tunebench as tunebench_*
""" + SHOW.format("tunebench.")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder is another, and has a file of the model's name too."""
    for folder in ("my project", "elsewhere"):
        (tmp_path / folder / "mes modèles").mkdir(parents=True)
        write_tiny(tmp_path / folder / "mes modèles/é.safetensors")
    write_tiny(tmp_path / "b.safetensors")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "elsewhere")
    return tmp_path / "my project"


def clean_settings(project, **more):
    models = [
        {"id": "a", "source": str(project / "mes modèles/é.safetensors"), "image_size": 32},
        {"id": "b", "source": str(project.parent / "b.safetensors"), "math": ["fp32"]},
    ]
    clean = {"models": models, "batches": [8], "math": ["fp16", "fp32"], "backends": ["cpu"]}
    return settings_from(clean | more | {"threads": 1, "results": str(project / "résultats")})


def as_windows_saves(path, text):
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


def assert_snakemake_reads(expected, snakefile, *arguments):
    Path("Snakefile").write_text(snakefile)
    done = run(sys.executable, "-m", "snakemake", "--list-rules", *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    found = Path("settings.json").read_text().replace("elsewhere/../", "")
    assert json.loads(found) == json.loads(msgspec.json.encode(expected))


def test_through_the_command(project):
    as_windows_saves(project / "config.yaml", UNTIDY)
    config = config_from_flags(Path("~/my project/config.yaml"), [], {})
    assert settings_from(config) == clean_settings(project)


@pytest.mark.parametrize("text", [UNTIDY, json.dumps(yaml.safe_load(UNTIDY), indent=2)], ids=len)
def test_through_snakemake_with_a_second_file_in_another_folder(project, text):
    Path("more.yaml").write_text("threads: 1")
    (project / "first.yaml").write_text("output: x")
    files = project / "first.yaml", as_windows_saves(project / "config", text), "more.yaml"
    expected = clean_settings(project, output=str(Path.cwd() / "x"))
    assert_snakemake_reads(expected, INCLUDING, "--configfile", *files, "--config", "output=x")


def test_through_a_workflow_that_imports_ours_whose_paths_start_from_the_working_folder(project):
    theirs = "theirs: 1\ntheirs: 2\ntuning:\n  "  # The importer's keys are not ours to judge.
    as_windows_saves(project / "theirs.yaml", theirs + UNTIDY.replace("\n", "\n  "))
    assert_snakemake_reads(clean_settings(Path.cwd()), IMPORTING)


def test_a_path_given_with_snakemakes_config_flag_starts_from_the_working_folder(project):
    (project / "config.yaml").write_text("results: theirs")
    config = from_snakemake({"results": "theirs"}, [project / "config.yaml"], {"results"})
    assert settings_from(config).results == str(Path.cwd() / "theirs")


def test_a_key_set_twice_is_refused_though_snakemake_keeps_the_last(project):
    (project / "config.yaml").write_text("batches: 1\nbatches: 2")
    with pytest.raises(ConfigError, match="sets 'batches' twice"):
        from_snakemake({"batches": 2}, [project / "config.yaml"], ())


def test_a_flag_overrides_its_rival_key_by_both_ways_in(project):
    content = {"models": ["builtin://minilm"], "include_library": True}
    (path := project / "config.yaml").write_text(json.dumps(content))
    flags = {"models_dir": "mes modèles", "driver_only": True}
    settings = settings_from(from_snakemake(content | flags, [path], flags))
    assert (settings.ids, settings.driver_only) == ({"segmentation", "embedding"}, True)
    assert settings == settings_from(config_from_flags(path, [], flags))


def test_what_exists_only_in_the_working_folder_is_not_used_and_the_error_says_where(project):
    Path("earlier").mkdir()
    settings = settings_from({"results": "earlier", "models": ["earlier"]}, project)
    assert settings.results == settings.models[0].source == str(project / "earlier")
    with pytest.raises(SourceMissingError, match=f"{project}/earlier does not exist"):
        locate(settings.models[0].source, download=False)


def test_a_name_that_snakemake_turned_into_a_number_is_refused_with_a_quoting_that_works(project):
    with pytest.raises(ConfigError, match="--config 'results=!!str 007'"):
        settings_from(parse_config(["results=2026_12_29"]))
    settings = settings_from(parse_config(["results=!!str 2026_12_29", "label=!!str 007"]))
    assert (Path(settings.results).name, settings.label) == ("2026_12_29", "007")
