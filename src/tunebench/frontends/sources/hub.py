"""Models on the Hugging Face Hub. Once fetched, one needs no network."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebench.errors import SourceError, SourceMissingError, TunebenchError, WeightsFileError
from tunebench.files import (
    cache_folder,
    can_write_in,
    expand_user,
    read_cached,
    write_atomically,
    write_cached,
)
from tunebench.frontends.sources.companions import NEIGHBOURS, parts_of, read_json_object
from tunebench.frontends.sources.folders import (
    USUAL_FILE,
    USUAL_INDEX,
    choose_weights,
    entry_for,
    names_in,
)
from tunebench.frontends.sources.formats import (
    PICKLE_ADVICE,
    PICKLES,
    SUFFIXES,
    source_format,
    suffix_of,
)
from tunebench.frontends.sources.sentence_folder import sentence_files

HUB = "hf://"
_PATIENCE_S, _UPDATE_PATIENCE_S = 30, 5
_WORD = r"\w[\w.-]*"
_ENDINGS = "|".join(re.escape(suffix) for suffix in (*SUFFIXES, *PICKLES))
_FILE = rf"(?:/(?P<file>(?:[^/@.][^/@]*/)*[^/@]+(?i:{_ENDINGS})))"
_REPOSITORY = rf"(?P<repository>{_WORD}(?:/{_WORD})?)"
_REVISION = rf"(?:@(?P<revision>refs/\w+/{_WORD}|{_WORD}(?:/{_WORD})*?))"
_SPELLINGS = (f"{_REPOSITORY}{_REVISION}?{_FILE}?/?", f"{_REPOSITORY}{_FILE}{_REVISION}")


def _find_a_home() -> None:
    """Before the client is imported. A container's user may have none that can be written."""
    usual = expand_user(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "huggingface"
    usable = usual.is_absolute() and (os.access(usual, os.R_OK) or can_write_in(usual))
    if not usable and "HF_HOME" not in os.environ:
        os.environ["HF_HOME"] = str(cache_folder() / "huggingface")


@dataclass(frozen=True)
class HubSource:
    repository: str
    revision: str | None
    file: str | None

    @classmethod
    def parse(cls, source: str) -> "HubSource":
        for spelling in _SPELLINGS:
            if match := re.fullmatch(spelling, source.removeprefix(HUB)):
                return cls(**match.groupdict())
        raise SourceError(
            f"{source} is not a Hub name. Write {HUB}owner/name, or {HUB}owner/name/path/to/file "
            "for one .safetensors, .onnx or .gguf file."
        )

    def __str__(self) -> str:
        return HUB + self.repository + (f"@{self.revision}" if self.revision else "")

    @property
    def snapshot(self) -> Path:
        """Read off the cache's layout, since the Hub's client takes 0.3 s to import."""
        _find_a_home()
        from huggingface_hub import constants

        cache = Path(constants.HF_HUB_CACHE, f"models--{self.repository.replace('/', '--')}")
        commit = self.revision or "main"
        with suppress(OSError):  # A commit has no file there.
            commit = (cache / "refs" / commit).read_text().strip()
        return cache / "snapshots" / commit

    def weights_among(self, names: Collection[str]) -> str:
        return entry_for(self.file) if self.file else choose_weights(str(self), names)


def from_hub(source: str, download: bool) -> Path:
    place = HubSource.parse(source)
    if place.file and not suffix_of(place.file):
        raise WeightsFileError(f"{source} is {PICKLE_ADVICE}.")
    # Only the Hub can say whether another tool left out an adapter, so it is asked where it may be.
    if (cached := _cached(place)) and (not download or _is_complete(place)):
        return cached
    if not download:
        raise SourceMissingError(f"{source} has not been downloaded yet.")
    try:
        with _explained(source):
            return _download(place, *_ask(place, _UPDATE_PATIENCE_S if cached else _PATIENCE_S))
    except SourceMissingError as error:
        if cached:
            return cached
        # Another tool may have filled the cache, and what it holds is all there is to go by.
        if isinstance(error, _UnreachableError) and not _listing(place.snapshot):
            with suppress(SourceError):
                weights = place.snapshot / place.weights_among(names_in(place.snapshot))
                if _is_whole(weights):
                    return weights
        raise


def update_from_hub(source: str) -> None:
    """A model that was never downloaded is left to `from_hub`, and so is explaining a failure."""
    place = HubSource.parse(source)
    if not place.snapshot.is_dir() or (place.snapshot.name == place.revision and _cached(place)):
        return
    with suppress(SourceMissingError), _explained(source):
        commit, listing = _ask(place, _UPDATE_PATIENCE_S)
        if commit != place.snapshot.name or (_cached(place) and not _is_complete(place)):
            _download(place, commit, listing)


def config_on_the_hub(source: str) -> dict[str, Any]:
    """The config.json of safetensors weights, without the weights. Empty if there is none."""
    from huggingface_hub import hf_hub_download

    # Whatever goes wrong here, the download meets it again and explains it.
    with suppress(SourceError), _explained(source):
        place = HubSource.parse(source)
        commit, listing = _ask(place, _UPDATE_PATIENCE_S)
        for name in filter(listing.__contains__, _neighbours(place.weights_among(listing))[:1]):
            return read_json_object(Path(hf_hub_download(place.repository, name, revision=commit)))
    return {}


def _listing_name(snapshot: Path) -> str:
    """Where we note a commit's files. The Hub's cache shows only those that were downloaded."""
    return f"hub/{snapshot.parents[1].name}/{snapshot.name}"


def _listing(snapshot: Path) -> list[str]:
    """Empty where it is not known."""
    return list(json.loads(read_cached(_listing_name(snapshot)) or "[]"))


def _neighbours(name: str) -> list[str]:
    """The files that say what these weights compute, where the repository has them."""
    if source_format(Path(name)) != "safetensors":
        return []
    return [Path(name).with_name(each).as_posix() for each in NEIGHBOURS]


def _is_complete(place: HubSource) -> bool:
    """Whether a cached model is known to have the files of every task, and not only to run."""
    if not (listing := _listing(snapshot := place.snapshot)):
        return False
    wanted = _of_modules(snapshot, place.weights_among(listing), listing)
    return all((snapshot / each).is_file() for each in wanted)


def _of_modules(snapshot: Path, name: str, listing: list[str]) -> Iterator[str]:
    return filter(listing.__contains__, sentence_files(snapshot, name) if _neighbours(name) else ())


def _is_whole(weights: Path) -> bool:
    return weights.is_file() and all(part.is_file() for part in parts_of(weights))


def _cached(place: HubSource) -> Path | None:
    snapshot = place.snapshot
    listing = _listing(snapshot)
    # Without a listing, only these are sure to be preferred to whatever else the Hub has.
    names = listing or [name for name in (USUAL_FILE, USUAL_INDEX) if (snapshot / name).is_file()]
    if not (names or place.file):
        return None
    name = place.weights_among(names)
    needed = [each for each in _neighbours(name) if each in listing]
    if not listing:
        absent = snapshot.parents[1] / ".no_exist" / snapshot.name
        needed = [config for config in _neighbours(name)[:1] if not (absent / config).exists()]
    whole = _is_whole(snapshot / name) and all((snapshot / each).is_file() for each in needed)
    return snapshot / name if whole else None


def _ask(place: HubSource, patience_s: float) -> tuple[str | None, list[str]]:
    """The commit that the revision stands for now, and its files."""
    from huggingface_hub import model_info

    # Unlike the client's calls that list files, this one gives up at once with no network.
    info = model_info(place.repository, revision=place.revision, timeout=patience_s)
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _download(place: HubSource, commit: str | None, listing: list[str]) -> Path:
    from huggingface_hub import hf_hub_download

    name = place.weights_among(listing)
    if name not in listing:
        others = ", ".join([each for each in listing if suffix_of(each)][:12]) or "none"
        raise SourceMissingError(f"{place} has no {name}. Its weights files are: {others}.")
    weights = Path(hf_hub_download(place.repository, name, revision=commit or place.revision))
    snapshot = weights.parents[name.count("/")]
    parts = [part.relative_to(snapshot).as_posix() for part in parts_of(weights)]
    if absent := [part for part in parts if part not in listing]:
        raise SourceMissingError(f"{place} has no {absent[0]}, which {name} needs.")
    for other in filter(listing.__contains__, [*parts, *_neighbours(name)]):
        hf_hub_download(place.repository, other, revision=snapshot.name)
    for other in _of_modules(snapshot, name, listing):
        hf_hub_download(place.repository, other, revision=snapshot.name)
    write_cached(_listing_name(snapshot), json.dumps(listing).encode())
    if snapshot != place.snapshot:
        # The branch moves last, so that a download that breaks off leaves the old commit in use.
        ref = snapshot.parents[1] / "refs" / (place.revision or "main")
        write_atomically(ref, snapshot.name.encode())
    return weights


class _UnreachableError(SourceMissingError):
    """The Hub gave no answer."""


@contextmanager
def _explained(source: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except TunebenchError:
        raise
    except errors.HFValidationError as error:
        raise SourceError(f"{source} is not a Hub name. Write {HUB}owner/name.") from error
    except errors.GatedRepoError as error:
        raise SourceMissingError(
            f"{source} is gated. Accept its terms on the Hub, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise SourceMissingError(
            f"The Hub has no {source}. Check the name; a private model needs `hf auth login`."
        ) from error
    # The client's network errors differ by version and transport, and share no base class.
    except Exception as error:
        raise _UnreachableError(
            f"Cannot download {source} ({type(error).__name__}). Without a network, point "
            "`source` at a local copy, or tune seeded weights: `tunebench tune builtin://resnet18` "
            "or `./run tune --configfile config/offline.yaml`."
        ) from error
