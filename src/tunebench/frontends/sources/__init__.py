"""Resolves a source (a built-in name, a path or a Hub id) to its weights file."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunebench.errors import SourceError, SourceMissingError
from tunebench.files import expand_user
from tunebench.frontends.sources.folders import choose_weights, entry_for, names_in
from tunebench.frontends.sources.formats import SUFFIXES, Format, source_format, suffix_of
from tunebench.frontends.sources.hub import HUB, HubSource, from_hub, update_from_hub

BUILTIN = "builtin://"


@dataclass(frozen=True)
class Source:
    """What `resolve` found. It is passed down, so that every reader sees the same file."""

    name: str
    """As the user wrote it."""
    file: str | None = None
    format: Format | None = None
    """Of the file, or going by the name while there is no file."""
    missing: str | None = None
    """Why there is no file, unless the model is built in."""
    awaits_download: bool = False

    @property
    def path(self) -> Path:
        if self.file is None:
            raise SourceMissingError(self.missing or f"{self.name} has no file.")
        return Path(self.file)

    @property
    def suffix(self) -> str:
        return Path(self.file or self.name).suffix.lower()

    @property
    def builtin(self) -> str | None:
        return self.name.removeprefix(BUILTIN) if self.name.startswith(BUILTIN) else None

    @property
    def public_name(self) -> str:
        """As results may show it: a local path loses its folders."""
        return Path(self.name).name if is_path(self.name) else self.name


def resolve(name: str, *, download: bool = True) -> Source:
    """Absent files are no error yet, since a run may download or skip them."""
    if name.startswith(BUILTIN):
        return Source(name)
    try:
        path = locate(name, download=download)
        return Source(name, str(path), source_format(path))
    except SourceMissingError as error:
        by_name = SUFFIXES.get(suffix_of(name) or "")
        return Source(name, None, by_name, str(error), name.startswith(HUB) and not download)


def is_path(source: str) -> bool:
    return "://" not in source


def short_name(source: str) -> str:
    """What to call a model. A file that is just "model" takes the name of what holds it."""
    path = Path(source.rpartition("://")[2])
    if source.startswith(HUB):
        with suppress(SourceError):  # Which is raised when the model is opened.
            place = HubSource.parse(source)
            path = Path(place.repository, place.file or "")
    if suffix := suffix_of(name := entry_for(path.name)):
        if (stem := name[: -len(suffix)]) != "model":
            return stem
        path = path.parent.parent if path.parent.name == "onnx" else path.parent
    return path.name


def refresh(source: str) -> None:
    """Bring a downloaded Hub model up to its branch's newest commit, if the Hub answers."""
    if source.startswith(HUB):
        update_from_hub(source)


def locate(source: str, *, download: bool) -> Path:
    """A .safetensors file or the index of several, an .onnx file, or a (first) .gguf file."""
    if not source.strip():  # As a path, it would be the working folder.
        raise SourceError(f"The source is empty. Name a path, {HUB}repo or {BUILTIN}name.")
    if source.startswith(HUB):
        return from_hub(source, download)
    if not is_path(source):
        page = re.match(r"https?://(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)", source)
        raise SourceError(
            f"Cannot read {source}. A source is a path, {HUB}repo or {BUILTIN}name."
            + (_as_on_the_hub(page[1]) if page else "")
        )
    path = expand_user(source)
    try:
        return _on_disk(path)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _as_on_the_hub(repository: str) -> str:
    return f" For a Hub model write {HUB}{repository}."


def _looks_like_a_repository(path: Path) -> bool:
    """Whether it ends in an `owner/name` of which neither is there. It may be absolute by now."""
    owner = path.parent
    return not (suffix_of(path.name) or owner.exists()) and owner.parent.exists()


def _on_disk(path: Path) -> Path:
    if (path / "refs/main").is_file():  # A repository's folder in the Hub's cache.
        path = path / "snapshots" / (path / "refs/main").read_text().strip()
    if path.is_dir():
        path = path / choose_weights(str(path), names_in(path))
    elif not (path.exists() or path.is_symlink()):
        hint = _as_on_the_hub("/".join(path.parts[-2:])) * _looks_like_a_repository(path)
        raise SourceMissingError(f"{path} does not exist. Check the path.{hint}")
    path = path.with_name(entry_for(path.name))
    if path.is_symlink() and not path.exists():
        raise SourceMissingError(
            f"{path} is a link to {path.readlink()}, which does not exist. Download the model "
            "again, or copy it with its links followed (`cp -L`)."
        )
    if not path.exists():
        raise SourceMissingError(
            f"{path} does not exist, and the parts beside it need it. Fetch or export it again."
        )
    return path
