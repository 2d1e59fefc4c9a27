"""The layout of a folder that sentence-transformers saved: a transformer, and modules after it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tunebench.errors import SourceError
from tunebench.frontends.sources.companions import CONFIG, read_json

MODULES, MODEL_CONFIG = "modules.json", "config_sentence_transformers.json"
MODULE_WEIGHTS = "model.safetensors"
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""The first that is there counts."""


def listed_modules(path: Path) -> list[tuple[str, str]]:
    """The class and the folder of each module in a modules.json."""
    match read_json(path):
        case [_, *_] as entries if all(isinstance(each, dict) for each in entries):
            modules = [(each.get("type"), each.get("path")) for each in entries]
            if all(isinstance(part, str) for module in modules for part in module):
                return modules
    raise SourceError(f"{path} is not a list of modules with a type and a path. Fetch it again.")


def sentence_files(root: Path, weights: str) -> Iterator[str]:
    """Those under `root` that may say how the `weights` there give a sentence's vector.

    Each modules.json is read only once its name has been taken, so it can be fetched meanwhile.
    """
    own = PurePosixPath(weights).parent
    for folder in dict.fromkeys((own, own.parent)):
        yield str(folder / MODULES)
        with suppress(SourceError):  # It is raised where the embedding is asked for.
            _, *later = listed_modules(root / folder / MODULES)
            yield str(folder / MODEL_CONFIG)
            yield from (str(own / name) for name in TRANSFORMER_CONFIGS)
            for _, path in later:
                yield from (str(folder / path / name) for name in (CONFIG, MODULE_WEIGHTS))
