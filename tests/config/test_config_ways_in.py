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

from tunebench.cli.tune import config_from_flags
from tunebench.config.origins import anchored
from tunebench.config.reader import settings_from
from tunebench.errors import ConfigError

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


def clean_settings(project, results):
    models = [
        {"id": "a", "source": str(project / "mes modèles/é.safetensors"), "image_size": 32},
        {"id": "b", "source": str(project.parent / "b.safetensors"), "math": ["fp32"]},
    ]
    clean = {"models": models, "batches": [8], "math": ["fp16", "fp32"], "backends": ["cpu"]}
    return settings_from(clean | {"threads": 1, "results": str(results / "résultats")})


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
    config = config_from_flags(Path("~/my project/config.yaml"), [], {}, {})
    assert settings_from(config) == clean_settings(project, results=project)


@pytest.mark.parametrize("text", [UNTIDY, json.dumps(yaml.safe_load(UNTIDY), indent=2)], ids=len)
def test_through_snakemake_with_a_second_file_in_another_folder(project, text):
    Path("more.yaml").write_text("threads: 1")
    files = as_windows_saves(project / "config", text), "more.yaml"
    assert_snakemake_reads(clean_settings(project, project), INCLUDING, "--configfile", *files)


def test_through_a_workflow_that_imports_ours_and_keeps_the_results_in_its_own_folder(project):
    as_windows_saves(project / "theirs.yaml", "tuning:\n  " + UNTIDY.replace("\n", "\n  "))
    assert_snakemake_reads(clean_settings(project, results=Path.cwd()), IMPORTING)


def test_a_path_given_with_snakemakes_config_flag_starts_from_the_working_folder(project):
    (project / "config.yaml").write_text("results: theirs")
    config = anchored({"results": "mine"}, [project / "config.yaml"], imported=False)
    assert settings_from(config).results == str(Path.cwd() / "mine")


def test_a_key_set_twice_is_refused_though_snakemake_keeps_the_last(project):
    (project / "config.yaml").write_text("batches: 1\nbatches: 2")
    with pytest.raises(ConfigError, match="sets 'batches' twice"):
        anchored({"batches": 2}, [project / "config.yaml"], imported=False)
    assert anchored({"batches": 2}, [project / "config.yaml"], imported=True) == {"batches": 2}


def test_what_exists_only_in_the_working_folder_is_still_used_with_a_note(project, capsys):
    Path("earlier").mkdir()
    settings = settings_from({"results": "earlier", "models": ["absent"]}, project)
    assert settings.results == str(Path.cwd() / "earlier")
    assert settings.models[0].source == str(project / "absent")
    assert capsys.readouterr().err.startswith("Note: earlier is not beside its config file")


def test_a_name_that_snakemake_turned_into_a_number_is_refused_with_a_quoting_that_works(project):
    with pytest.raises(ConfigError, match="--config 'results=!!str 007'"):
        settings_from(parse_config(["results=2026_12_29"]))
    settings = settings_from(parse_config(["results=!!str 2026_12_29", "label=!!str 007"]))
    assert (Path(settings.results).name, settings.label) == ("2026_12_29", "007")
