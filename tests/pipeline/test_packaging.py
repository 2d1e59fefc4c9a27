import sys
import tomllib
import zipfile

import pytest
from support import ROOT
from support.tiny import run, write_config


@pytest.mark.slow
def test_the_wheel_tunes_far_from_the_checkout(tmp_path):
    # By way of the source archive, so that both must be whole.
    built = run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    kernels = [
        {path.name for path in root.rglob("*.cu*")} for root in (tmp_path / "site", ROOT / "src")
    ]
    assert kernels[0] == kernels[1]

    script = "from tunebench.files import *; print(workflow_folder())\n"
    script += "from tunebench.cli.app import main; main()"
    done = run(
        sys.executable,
        "-c",
        script,
        "tune",
        "--config",
        write_config(tmp_path),
        cwd=tmp_path,
        PYTHONPATH=str(tmp_path / "site"),
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site/tunebench/bundled"))
    assert list(tmp_path.glob("results/*/tuned/tiny.json"))


def test_each_driver_extra_has_what_finds_nvrtc():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for name in ("driver12", "driver13"):
        assert any(each.startswith("cuda-pathfinder") for each in extras[name])


def test_pixi_asks_for_cuda_on_linux_alone():
    manifest = tomllib.loads((ROOT / "pixi.toml").read_text())
    features, linux = manifest["feature"], ["linux-64", "linux-aarch64"]
    assert manifest["workspace"]["platforms"] == [*linux, "osx-arm64"]
    assert features["cuda12"]["platforms"] == features["cuda13"]["platforms"] == linux
    for_the_tests = features["nvrtc"]["target"]["linux"]["pypi-dependencies"]
    assert for_the_tests.items() <= features["cuda12"]["pypi-dependencies"].items()
