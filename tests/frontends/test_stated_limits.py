"""Past a limit, the refusal comes before the memory or the time is spent."""

import json
import re

import pytest
from support import ROOT
from support.resources import refused
from support.saved import INDEX
from support.tiny import plan_run, tiny_config

from tunebench import limits
from tunebench.config.reader import read_config
from tunebench.frontends import open_network
from tunebench.frontends.network import Workload
from tunebench.frontends.sources.companions import parts_of


def sparse(path, start, size):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


@pytest.mark.parametrize(
    ("name", "start"),
    [("model.safetensors", (1 << 29).to_bytes(8, "little") + b"{"), (INDEX, b"{")],
)
def test_a_huge_header_or_index(tmp_path, name, start):
    sparse(tmp_path / name, start, 1 << 30)
    with refused(f"{name} has [0-9,]+ bytes, and the limit is 67,108,864"):
        open_network(str(tmp_path))


def test_a_huge_graph_file(tmp_path):
    with refused("external data"):
        parts_of(sparse(tmp_path / "model.onnx", b"\x08\x08", 1 << 31))


def test_a_huge_weight(tmp_path):
    shape = [1 << 25, 3, 7, 7]
    nbytes = 2 * 147 << 25
    entries = {
        "conv1.weight": {"dtype": "F16", "shape": shape, "data_offsets": [0, nbytes]},
        "layer1.0.x": {"dtype": "F16", "shape": [0], "data_offsets": [nbytes, nbytes]},
    }
    header = json.dumps(entries).encode()
    start = len(header).to_bytes(8, "little") + header
    sparse(tmp_path / "model.safetensors", start, len(start) + nbytes)
    with refused("conv1.weight has 4,932,501,504 elements"):
        open_network(str(tmp_path), architecture="resnet").graph()


def test_a_huge_input(tmp_path):
    network = open_network(tiny_config(tmp_path)["models"][0]["source"])
    with refused("one item of pixels has 30,000,000,000 elements"):
        network.graph(Workload(image_size=(100_000, 100_000)))


ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(40)
)


@pytest.mark.parametrize(
    "text", [ALIASES, "batches: &a [*a]", json.dumps({"batches": [1] * 30_000})], ids=len
)
def test_a_config_of_too_many_values(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with refused("more than the limit of 20,000 values"):
        read_config(tmp_path / "config.yaml")


def test_weights_in_place_of_a_config(tmp_path):
    with refused("Check that this is the config file"):
        read_config(sparse(tmp_path / "config.yaml", b"", 1 << 32))


def test_too_many_jobs(tmp_path):
    config = tiny_config(tmp_path, batches=list(range(1, 1001)))
    config["models"] = [config["models"][0] | {"id": f"m{n}"} for n in range(6)]
    with refused("more than the limit of 10,000 jobs"):
        plan_run(config, None)


def test_every_limit_is_stated():
    manual = (ROOT / "docs/files.md").read_text()
    stated = set(re.findall(r"\| ([\d,]+ \w+)", manual))
    found = [each for each in vars(limits).values() if isinstance(each, limits.Limit)]
    assert stated == {f"{limit.most:,} {limit.unit}" for limit in found}
