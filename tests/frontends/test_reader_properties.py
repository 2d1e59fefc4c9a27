"""Whatever a file holds, a reader gives a result or one of our errors, and nothing else."""

import json
from contextlib import suppress
from copy import deepcopy

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save
from support.saved import BERT_CONFIG, INDEX, bert_tensors, save_folder, save_shards
from support.tiny import RESNET_CONFIG, tiny_tensors

from tunebench import TunebenchError
from tunebench.config.reader import read_config, settings_from
from tunebench.config.settings import OPTIONS
from tunebench.errors import WeightsFileError
from tunebench.frontends import open_network
from tunebench.frontends.sources.companions import inside

WEIGHTS = save(tiny_tensors())
HEADER_END = 8 + int.from_bytes(WEIGHTS[:8], "little")
CONFIG = {
    "models": [
        {"id": "a", "source": "builtin://resnet18", "math": ["fp32"], "image_size": 32},
        {"source": "net.onnx", "dimensions": {"height": 8}, "samples": "x.npy"},
    ],
    "targets": [{"name": "t", "backends": ["cpu"], "cpus": 2}],
} | json.loads(
    json.dumps({key: each.default for key, each in OPTIONS.items() if each.panel and each.default})
)
CONFIG["results"] = "out"

ODD = [
    "",
    "auto",
    "~nobody/x",
    "x" * 5000,
    "\0",
    "\ud800",
    "hf://",
    "²",
    "9" * 5000,
    10**400,
    1e300,
]
SCALARS = st.sampled_from(ODD) | st.one_of(
    st.none(), st.booleans(), st.integers(-2, 20), st.integers(), st.floats(), st.text(max_size=6)
)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.text(max_size=3), SCALARS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("readers")
    for place in (made, made / "shards"):
        place.mkdir(exist_ok=True)
        (place / "config.json").write_text(json.dumps(RESNET_CONFIG))
    return made


@st.composite
def with_bytes_changed(draw, content, end=None):
    changed = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, (end or len(content)) - 1))
        changed[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(changed)


@st.composite
def with_a_value_changed(draw, document):
    parent = changed = deepcopy(document)
    while True:
        key = draw(
            st.sampled_from(list(parent if isinstance(parent, dict) else range(len(parent))))
        )
        if not (parent[key] and isinstance(parent[key], dict | list) and draw(st.integers(0, 3))):
            parent[key] = draw(VALUES)
            return changed
        parent = parent[key]


def with_header(header):
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + WEIGHTS[HEADER_END:]


def opens_or_is_refused(source):
    with suppress(TunebenchError):
        graph = open_network(str(source)).graph()
        assert all(np.isfinite(w).all() for b in graph.boundaries for w in b.weights.values())


@given(st.integers(0, len(WEIGHTS) - 1) | st.integers(0, HEADER_END))
def test_weights_cut_anywhere_are_refused(folder, length):
    (folder / "cut.safetensors").write_bytes(WEIGHTS[:length])
    with pytest.raises(WeightsFileError, match=r"cut short|empty"):
        open_network(str(folder / "cut.safetensors"))


@given(
    with_bytes_changed(WEIGHTS, HEADER_END)
    | with_a_value_changed(json.loads(WEIGHTS[8:HEADER_END])).map(with_header)
    | st.binary(min_size=4, max_size=4).map(lambda word: WEIGHTS[:-400] + word * 100)
)
def test_damaged_weights(folder, content):
    (folder / "damaged.safetensors").write_bytes(content)
    opens_or_is_refused(folder / "damaged.safetensors")


@given(st.permutations(list(tiny_tensors())), st.integers(2, 5), st.data())
@settings(max_examples=25)
def test_any_sharding_under_any_wrappers_gives_the_same_tensors(
    tmp_path_factory, order, count, data
):
    wrappers = st.lists(st.sampled_from(["module.", "model.", "_orig_mod.", "mine."]), max_size=4)
    prefix, tensors = "".join(data.draw(wrappers)), tiny_tensors()
    paths = save_shards(
        tmp_path_factory.mktemp("s"), {prefix + k: tensors[k] for k in order}, count
    )
    checkpoint = open_network(str(data.draw(st.sampled_from(paths)))).checkpoint
    assert all(np.array_equal(checkpoint.take(k, *x.shape), x) for k, x in tensors.items())


@given(st.data())
def test_a_damaged_index(folder, data):
    save_shards(folder / "shards", tiny_tensors())
    index = (folder / "shards" / INDEX).read_bytes()
    edited = with_a_value_changed(json.loads(index)).map(lambda each: json.dumps(each).encode())
    (folder / "shards" / INDEX).write_bytes(data.draw(edited | with_bytes_changed(index)))
    opens_or_is_refused(folder / "shards")


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", "up", "C:", "~", " "]), max_size=7))
@settings(max_examples=300)
def test_no_name_leads_out_of_the_folder(folder, pieces):
    home = folder / "home"
    if not home.exists():
        (home / "a").mkdir(parents=True)
        (home / "up").symlink_to("..")
    with suppress(WeightsFileError):
        assert inside(home, "".join(pieces)).resolve().is_relative_to(home.resolve())


@given(with_a_value_changed(BERT_CONFIG | {"layer_norm_eps": 1e-5, "type_vocab_size": 2}))
def test_a_damaged_config_json(folder, config):
    opens_or_is_refused(save_folder(folder / "bert", bert_tensors(), config))


@given(
    with_a_value_changed(CONFIG).map(lambda config: json.dumps(config).encode())
    | with_bytes_changed(yaml.safe_dump(CONFIG).encode())
    | st.dictionaries(st.sampled_from(list(OPTIONS)), VALUES, max_size=1).map(
        lambda config: json.dumps(config).encode()
    )
)
@settings(max_examples=200)
def test_a_damaged_config(folder, content):
    (folder / "config.yaml").write_bytes(content)
    with suppress(TunebenchError):
        assert settings_from(read_config(folder / "config.yaml")).models


def test_the_undamaged_config_is_accepted():
    assert len(settings_from(CONFIG).models) == 2
