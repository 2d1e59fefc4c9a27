"""Finds the weights file that a source names."""

import re
from contextlib import suppress
from pathlib import Path

from tunebench.errors import SourceError, SourceMissingError, WeightsFileError

BUILTIN = "builtin://"
HUB = "hf://"
USUAL_FILE = "model.safetensors"
PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def is_path(source: str) -> bool:
    return "://" not in source


def public_name(source: str) -> str:
    """The source as results may show it: a local path loses its folders."""
    return Path(source).name if is_path(source) else source


def locate(source: str, *, download: bool) -> Path:
    if source.startswith(HUB):
        return _from_hub(source, download)
    if not is_path(source):
        raise SourceError(f"Cannot read {source}. A source is a path, {HUB}repo or {BUILTIN}name.")
    path = Path(source).expanduser()
    if path.is_dir():
        return _in_folder(path)
    if not path.exists():
        hint = f" For a Hub model write {HUB}{source}." if source.count("/") == 1 else ""
        raise SourceMissingError(f"{path} does not exist. Check the path.{hint}")
    return path


def _in_folder(folder: Path) -> Path:
    if (folder / USUAL_FILE).exists():
        return folder / USUAL_FILE
    found = sorted(folder.glob("*.safetensors"))
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise SourceError(f"{folder} holds several weights files ({names}). Name one of them.")
    if found:
        return found[0]
    if pickles := [path.name for path in folder.iterdir() if path.suffix in PICKLES]:
        raise WeightsFileError(
            f"{folder} holds only {pickles[0]}, a pickle, which can run code when it is read. "
            "Convert it to safetensors."
        )
    raise SourceMissingError(f"{folder} holds no .safetensors file. Put the weights there.")


def _in_hub_cache(repository: str, revision: str) -> Path | None:
    """The usual case, read off the cache's layout: the Hub's client takes 0.3 s to import."""
    from huggingface_hub import constants

    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]* \w[\w.-]*", f"{repository} {revision}"):
        return None
    cache = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    with suppress(OSError):  # A commit has no file there.
        revision = (cache / "refs" / revision).read_text().strip()
    weights = cache / "snapshots" / revision / USUAL_FILE
    return weights if weights.is_file() and weights.with_name("config.json").is_file() else None


def _from_hub(source: str, download: bool) -> Path:
    """Prefers the local Hub cache, so that a model is fetched once and then needs no network."""
    repository, _, revision = source.removeprefix(HUB).partition("@")
    if cached := _in_hub_cache(repository, revision or "main"):
        return cached
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        weights, config = (
            try_to_load_from_cache(repository, name, revision=revision or None)
            for name in (USUAL_FILE, "config.json")
        )
    except errors.HFValidationError as error:
        raise SourceError(f"{source} is not a Hub name. Write {HUB}owner/name.") from error
    # None means unknown; a config that is known to be absent is a marker object.
    if isinstance(weights, str) and config is not None:
        return Path(weights)
    if not download:
        raise SourceMissingError(f"{source} has not been downloaded yet.")
    return _download(source, repository, revision or None)


def _download(source: str, repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        weights = Path(hf_hub_download(repository, USUAL_FILE, revision=revision))
        try:
            hf_hub_download(repository, "config.json", revision=revision)
        except errors.RemoteEntryNotFoundError:
            return weights  # Convolutional networks are recognised from their tensors alone.
    except errors.GatedRepoError as error:
        raise SourceMissingError(
            f"{source} is gated. Accept its terms on the Hub, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise SourceMissingError(
            f"The Hub has no {source}. Check the name; a private model needs `hf auth login`."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise SourceMissingError(
            f"{source} has no {USUAL_FILE}. Download its weights and name the file instead."
        ) from error
    # The client's network errors differ by version and transport, and share no base class.
    except Exception as error:
        raise SourceMissingError(
            f"Cannot download {source} ({type(error).__name__}). Without a network, point "
            f"`source` at a local copy, or tune seeded weights: `tunebench tune {BUILTIN}resnet18` "
            "or `./run tune --configfile config/offline.yaml`."
        ) from error
    return weights
