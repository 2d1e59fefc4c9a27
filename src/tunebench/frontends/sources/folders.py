"""Chooses the model among the files of a folder, here or on the Hub."""

import re
from collections.abc import Collection
from pathlib import Path

from tunebench.errors import SourceError, SourceMissingError, WeightsFileError
from tunebench.frontends.sources.companions import GGUF_PART
from tunebench.frontends.sources.formats import INDEX, PICKLE_ADVICE, PICKLES, SUFFIXES, suffix_of

USUAL_FILE = "model.safetensors"
USUAL_INDEX = f"model{INDEX}"
USUAL_NAMES = (USUAL_FILE, USUAL_INDEX, "model.onnx", "onnx/model.onnx")
SHARD = re.compile(r"(.*?)(?:\.safetensors)?-\d{5}-of-(?!00001)\d{5}\.safetensors")
LATER_MODULE = re.compile(r"[1-9]\d*_(Dense|LayerNorm)/")
"""Of sentence-transformers, whose first module is the model."""
_MOST_SHOWN = 6


def names_in(folder: Path) -> list[str]:
    """As the Hub lists a repository, as far as models are sought."""
    paths = [*folder.glob("*"), *folder.glob("onnx/*"), *folder.glob("0_*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if not path.is_dir()]


def entry_for(name: str) -> str:
    """The file that stands for the whole model, given any of its parts."""
    if shard := SHARD.fullmatch(name):
        return shard[1] + INDEX
    split = GGUF_PART.fullmatch(name)
    return f"{split[1]}-00001-of-{split[3]}{split[4]}" if split else name


def choose_weights(place: str, names: Collection[str]) -> str:
    """The usual file of the preferred format, or else its only one. `place` is for messages."""
    # macOS leaves a hidden "._" twin beside each file that it copies to another file system.
    entries = {entry_for(name) for name in names if not Path(name).name.startswith(".")}
    entries = {name for name in entries if not LATER_MODULE.match(name)}
    if USUAL_FILE in entries:
        return USUAL_FILE
    for suffix in SUFFIXES:
        found = sorted(name for name in entries if suffix_of(name) == suffix)
        found = [name for name in USUAL_NAMES if name in found][:1] or found
        if len(found) > 1:
            shown = ", ".join(found[:_MOST_SHOWN]) + ", ..." * (len(found) > _MOST_SHOWN)
            raise SourceError(
                f"{place} holds several weights files ({shown}). Name one of them, as in "
                f"{place}/{found[0]}."
            )
        if found:
            return found[0]
    if pickles := sorted(name for name in entries if name.lower().endswith(PICKLES)):
        raise WeightsFileError(f"{place} holds only {pickles[0]}, {PICKLE_ADVICE}.")
    raise SourceMissingError(
        f"{place} holds no .safetensors, .onnx or .gguf file. Name the place of the weights."
    )
