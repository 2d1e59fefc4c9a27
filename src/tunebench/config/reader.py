"""Reads configs as people write them, checks them against the schema, and merges them.

A relative path starts from the folder of the config file that holds it. One that comes from
anywhere else starts from the working folder.
"""

import datetime
import difflib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass, replace
from itertools import product
from math import isfinite, prod
from pathlib import Path
from typing import Any, get_args

import msgspec
import yaml
from yaml.composer import Composer

from tunebench.config.settings import (
    MODEL_OPTIONS,
    OPTIONS,
    Budget,
    Count,
    ModelSettings,
    Option,
    PathKind,
    Settings,
    Size,
    options_of,
)
from tunebench.config.suite import config_of_suite, is_suite
from tunebench.cores import usable_cores
from tunebench.devices.tiers import parse_tier
from tunebench.errors import ConfigError, LibraryForbiddenError
from tunebench.files import expand_user, workflow_folder
from tunebench.frontends.sources import is_path, short_name
from tunebench.frontends.speaker_folder import SPEAKER_MODELS, speaker_sources
from tunebench.ir.precision import MATH_ALIASES, Math
from tunebench.limits import CONFIG_BYTES, CONFIG_VALUES, JOBS
from tunebench.names import id_from
from tunebench.plugin_loader import installed_plugins

Config = dict[str, Any]

OTHER_TOOLS_KEYS = {"precision": "math", "dtype": "math", "path": "source", "gpu": "device"}
RIVAL_KEYS = {"models", "models_dir"}, {"driver_only", "include_library"}
"""A config that sets one key of a pair overrides both in the configs before it."""
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NUMBER = re.compile(r"-?(\d{1,30}(\.\d*)?|\.\d+)([eE][-+]?\d\d?)?")
IS_A_PATH: dict[PathKind, Callable[[str], bool]] = {
    "path": bool,
    "source": is_path,
    "plugin": lambda text: text.endswith(".py"),  # Otherwise it is a module.
    "program": lambda text: "/" in text,  # A bare name is sought on the PATH.
}


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> Config:
    """JSON and YAML would both silently keep the last."""
    content: Config = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"it sets {key!r} twice in one place. Keep one.")
        content[key] = value
    return content


class _Loader(Composer, yaml.CSafeLoader):
    """Counts values as it goes, and an alias as all that it repeats."""

    def __init__(self, stream: bytes) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        Composer.__init__(self)
        self._count = 0
        self._sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        is_alias, before = self.check_event(yaml.AliasEvent), self._count
        node = super().compose_node(parent, index)
        if is_alias:  # One to a node that is not finished holds itself, without end.
            self._count += self._sizes.get(node, CONFIG_VALUES.most + 1)
        else:
            self._count += 1
            self._sizes[node] = self._count - before
            if isinstance(node, yaml.MappingNode):
                _without_repeats((k.value, v) for k, v in node.value if isinstance(k.value, str))
        CONFIG_VALUES.check_so_far(self._count, "The config")
        return node


def _documents(raw: bytes) -> list[Any]:
    try:  # JSON first, as Snakemake reads it. Both parsers take UTF-8 and UTF-16.
        content = json.loads(raw, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeError):
        return list(yaml.load_all(raw, _Loader))
    CONFIG_VALUES.check_so_far(raw.count(b","), "The config")
    return [content]


def parse_file(path: Path) -> Config:
    """A YAML or JSON file's keys and values, not yet checked."""
    try:
        with path.open("rb") as file:
            raw = file.read(CONFIG_BYTES.most + 1)
        CONFIG_BYTES.check_so_far(len(raw), f"The config {path}")
        documents = [each for each in _documents(raw) if each is not None]
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {path}: {error.strerror}. Check the path."
        ) from error
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{path} is not UTF-8 text, at position {error.position}. Save it as UTF-8."
        ) from error
    except RecursionError as error:
        raise ConfigError(f"{path} is nested too deeply to be a config.") from error
    # PyYAML lets other errors out for a date that does not exist, or a value unlike its tag.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        problem = " ".join(str(error).replace('in "<byte string>",', "at").split())
        tabs = ". YAML is indented with spaces, never tabs." * bool(re.search(rb"\n *\0?\t", raw))
        raise ConfigError(f"{path} is not valid YAML or JSON: {problem}{tabs}") from error
    if not documents:
        raise ConfigError(f"The config {path} is empty. config/README.md shows what it may hold.")
    if documents[1:] or not isinstance(documents[0], dict):
        raise ConfigError(
            f"{path} must hold `key: value` pairs, in one document. config/README.md shows them."
        )
    return documents[0]


def _absolute(text: str, base: Path | None, place: str) -> str:
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):  # No file system can encode these.
        raise ConfigError(f"Config key {place}: {text!r} cannot be a path.")
    path = str(((base or Path()) / expand_user(text)).absolute())
    return path + "/" * (place == "output" and text.endswith("/"))  # The slash means a folder.


def _as_meant(text: str, option: Option) -> Any:
    """Takes ` FP16`, `half`, `"8"` and `"yes"` for what they stand for."""
    text = text.strip()
    if option.base_type is bool:
        return BOOLEANS.get(text.lower(), text)
    if option.base_type in (int, float) and NUMBER.fullmatch(text):
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    text = text.lower() if option.choices or option.any_case else text
    return MATH_ALIASES.get(text, text) if option.kind is Math else text


def _wrong_value(value: Any, option: Option, place: str) -> ConfigError:
    if option.base_type is str and isinstance(value, int | float):
        key = re.findall(r"[a-z_]+", place)[-1]
        return ConfigError(
            f"Config key {place}: it was read as {value!r}, and a name or a path is wanted. Put it "
            f"""in quotes: `{key}: "007"` in a file, or `--config '{key}=!!str 007'` for """
            "Snakemake."
        )
    if option.choices:
        wanted = f"one of {', '.join(option.choices)}"
    elif option.kind is option.base_type:
        wanted = "true or false" if option.kind is bool else "text"
    else:
        wanted = get_args(option.kind)[1].title
    return ConfigError(f"Config key {place}: {value!r} is not {wanted}.")


def _item(value: Any, option: Option, place: str, base: Path | None) -> Any:
    if is_dataclass(option.kind):
        lone_source = option.kind is ModelSettings and isinstance(value, str)
        return _entry({"source": value} if lone_source else value, option.kind, place, base)
    # A path comes from an importing workflow. A date can have been written only one way.
    if isinstance(value, os.PathLike) or type(value) is datetime.date:
        value = str(value)
    value = _as_meant(value, option) if isinstance(value, str) else value
    if isinstance(value, float) and not isfinite(value):
        raise _wrong_value(value, option, place)
    try:  # The lax mode takes 8.0 for 8 and 0 for false. It would take "inf" for a number too.
        value = msgspec.convert(value, option.kind, strict=isinstance(value, str))
    except ValueError as error:
        raise _wrong_value(value, option, place) from error
    is_a_path = option.path and IS_A_PATH[option.path](value)
    return _absolute(value, base, place) if is_a_path else value


def _items(value: Any, option: Option) -> list[Any]:
    """A lone value is a list, and so is `1, 8, 32`. What may be one number stays whole."""
    is_list = isinstance(value, list | tuple)
    # Flags come as lists, and `-p 8,192` means two prompts, as it does to llama-bench.
    one_number = r".*,0\d.*" if is_list else r"\s*\d{1,3}(,\d{3})+\s*"
    takes_commas = not (option.path or is_dataclass(option.kind))
    items: list[Any] = []
    for each in value if is_list else [value]:
        split = takes_commas and isinstance(each, str) and not re.fullmatch(one_number, each)
        items += each.split(",") if split else [each]
    return items


def _sizes(value: Any, place: str, kind: Any = Count) -> list[int]:
    size = replace(MODEL_OPTIONS["sequence_length"], kind=kind)
    sizes = [_item(each, size, place, None) for each in _items(value, size)]
    if not sizes:
        raise ConfigError(f"Config key {place}: the list is empty.")
    if twice := _repeated(list(map(str, sizes))):
        raise ConfigError(f"Config key {place}: {twice[0]} is listed twice. Keep one.")
    return sizes


def _dimensions(value: Any, place: str) -> list[dict[str, int]]:
    """Every combination of a mapping's sizes, or those of each mapping of a list."""
    combinations: list[dict[str, int]] = []
    for each in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(each, Mapping):
            raise ConfigError(f"Config key {place}: write it as {{height: 256}}, not {value!r}.")
        sizes = {str(name): _sizes(given, f"{place}.{name}", Size) for name, given in each.items()}
        JOBS.check_so_far(len(combinations) + prod(map(len, sizes.values())), "The run")
        combinations += [dict(zip(sizes, one, strict=True)) for one in product(*sizes.values())]
    return combinations


def _value(value: Any, option: Option, place: str, base: Path | None) -> Any:
    if option == MODEL_OPTIONS["dimensions"]:
        return _dimensions(value, place)
    if option in (MODEL_OPTIONS["sequence_length"], MODEL_OPTIONS["image_size"]):
        return _sizes(value, place)
    items = _items(value, option) if option.is_list else [value]
    if option.default == "auto" and {str(each).strip().lower() for each in items} == {"auto"}:
        return "auto"
    if not option.is_list:
        return _item(value, option, place, base)
    if not items and option.default != ():
        raise ConfigError(f"Config key {place}: the list is empty.")
    items = [_item(each, option, f"{place}[{n}]", base) for n, each in enumerate(items)]
    return items if is_dataclass(option.kind) else list(dict.fromkeys(items))


def _unknown_key(key: str, known: Collection[str], place: str) -> ConfigError:
    word = key.lower().replace("-", "_")
    if word not in known and word in (OPTIONS if place else MODEL_OPTIONS):
        hint = f"It belongs {'at the top level' if place else 'in an entry of `models`'}."
    elif close := difflib.get_close_matches(OTHER_TOOLS_KEYS.get(word, word), known, n=1):
        hint = f"Did you mean {close[0]!r}?"
    else:
        hint = "config/README.md lists the keys."
    return ConfigError(f"Unknown config key {key!r}{place and f' in {place}'}. {hint}")


def _section(
    raw: Mapping[Any, Any], options: Mapping[str, Option], place: str, base: Path | None
) -> Config:
    section = {}
    for key, value in raw.items():
        if not (option := options.get(key)):
            raise _unknown_key(str(key), options, place)
        if value is not None or option.default is MISSING:
            section[key] = _value(value, option, f"{place}.{key}".lstrip("."), base)
        elif option.default is None and not place:  # It takes back an earlier config's value.
            section[key] = None
    return section


def _entry(raw: Any, kind: Any, place: str, base: Path | None) -> Config:
    """One of the `models` or `targets`."""
    if not isinstance(raw, Mapping):
        raise ConfigError(f"Config key {place}: {raw!r} is not `key: value` pairs.")
    options = options_of(kind)
    entry = _section(raw, options, place, base)
    if lacking := [
        key for key, each in options.items() if each.default is MISSING and key not in entry
    ]:
        raise ConfigError(f"Config key {place}: {lacking[0]!r} is required.")
    return entry


def checked(raw: Mapping[str, Any], base: Path | None = None) -> Config:
    """`raw` in standard spelling, with absolute paths. `base` is the folder of its file."""
    return _section(config_of_suite(raw, base) if is_suite(raw) else raw, OPTIONS, "", base)


def read_config(path: Path) -> Config:
    path = expand_user(path).absolute()
    return checked(parse_file(path), path.parent)


def merged(*configs: Config) -> Config:
    """Checked configs, of which the last prevails."""
    result: Config = {}
    for config in configs:
        for rivals in RIVAL_KEYS:
            if any(config.get(key) not in (None, "") for key in rivals):
                result = {key: value for key, value in result.items() if key not in rivals}
        result |= config
    return result


def from_snakemake(
    config: Mapping[str, Any], files: Sequence[Path], flags: Collection[str]
) -> Config:
    """Snakemake's `config`, which it merged from `files` and then from the `--config` `flags`.

    A key's value is therefore that of the last file which sets it, unless a flag does.
    """
    rest, configs = dict(config), []
    for path in reversed(files):
        own = [key for key in parse_file(path) if key in rest and key not in flags]
        configs.append(checked({key: rest.pop(key) for key in own}, path.absolute().parent))
    return merged(*reversed(configs), checked(rest))


def _repeated(names: list[str]) -> list[str]:
    counts = Counter(name.lower() for name in names)  # Some file systems ignore case.
    return [name for name in names if counts[name.lower()] > 1]


def _models(config: Config) -> list[Config]:
    models: list[Config] = [] if config["models"] is MISSING else config["models"]
    if config["models_dir"]:
        folder = Path(config["models_dir"])
        if not (folder.is_dir() or config["skip_missing"]):
            raise ConfigError(f"There is no folder {folder}. Name that of the speaker models.")
        found = speaker_sources(folder)
        models += [
            {"id": n, "source": str(found[n]), "usual_math": SPEAKER_MODELS[n].math} for n in found
        ]
    for model in models:
        model["id_given"] = "id" in model
        model.setdefault("id", id_from(short_name(model["source"])))
        model["dimensions"] = [sorted(each.items()) for each in model.get("dimensions", ())]
        if model["id"] in SPEAKER_MODELS and config[f"{model['id']}_math"] != "auto":
            model["math"] = config[f"{model['id']}_math"]

    ids = [model["id"] for model in models]
    if twice := _repeated(ids):
        raise ConfigError(
            f"Two models have the id {twice[0]!r}, letter case aside. Give each its own `id` in a "
            "config file."
        )
    if unknown := [name for name in config["id"] if name not in ids]:
        raise ConfigError(f"No model has the id {unknown[0]!r}. Choose from {', '.join(ids)}.")
    return [model for model in models if model["id"] in (config["id"] or ids)]


def _driver_only(given: Config) -> bool:
    driver_only: bool = given.get("driver_only", given.get("include_library") is False)
    if driver_only == given.get("include_library"):
        raise ConfigError("driver_only and include_library contradict each other. Set only one.")
    lists = (each.get("backends", ()) for each in (given, *given.get("targets", ())))
    if driver_only and any("library" in backends for backends in lists):
        raise LibraryForbiddenError(
            "The library backend was asked for under driver-only, which forbids cuDNN and cuBLAS. "
            "Drop that backend, or pass --include-library."
        )
    return driver_only


def settings_from(raw: Mapping[str, Any], base: Path | None = None) -> Settings:
    """What `raw` leaves out comes from config/config.yaml, and then from the schema."""
    own = checked(raw, base)
    given = merged(read_config(workflow_folder() / "config/config.yaml"), own)
    config = {key: option.default for key, option in OPTIONS.items()} | given
    if twice := _repeated([target["name"] for target in config["targets"]]):
        raise ConfigError(f"Two targets have the name {twice[0]!r}. Give each its own.")
    if config["tier"] != "auto":
        parse_tier(config["tier"])
    plugins = list(dict.fromkeys([*config["plugins"], *installed_plugins()]))
    config |= {
        "plugins": plugins,
        "given_keys": sorted(key for key, value in own.items() if value not in (None, "auto")),
        "models": _models(config),
        "driver_only": _driver_only(given),
        "budget": {field.name: config[field.name] for field in fields(Budget)},
        "threads": usable_cores() if config["threads"] == "auto" else config["threads"],
        "results": str(Path(config["results"]).absolute()),
    }
    return msgspec.convert(config, Settings)
