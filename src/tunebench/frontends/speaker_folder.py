"""Finds the two speaker models in a folder."""

from dataclasses import dataclass
from pathlib import Path

from tunebench.errors import SourceError, WeightsFileError
from tunebench.frontends import recognise
from tunebench.frontends.checkpoints.checkpoint import read_checkpoint
from tunebench.ir.precision import Math


@dataclass(frozen=True)
class SpeakerModel:
    file: str
    """Its name in a speakrs models folder."""
    math: Math


# speakrs reports that tf32 segmentation cost one recording 4.5 points of diarization error.
SPEAKER_MODELS = {
    "segmentation": SpeakerModel("segmentation-3.0.safetensors", "fp32"),
    "embedding": SpeakerModel("wespeaker-multimask-tail.safetensors", "tf32"),
}


def speaker_sources(folder: Path) -> dict[str, Path]:
    """By the usual name, or else by the tensors. An absent model keeps its usual name."""
    sources = {name: folder / model.file for name, model in SPEAKER_MODELS.items()}
    unreadable = []
    for path in sorted(folder.glob("*.safetensors")):
        try:
            found = recognise(read_checkpoint(path))
        except WeightsFileError as error:
            unreadable.append(error)
        except SourceError:
            continue  # Some other model.
        else:
            if found and found.name in sources and not sources[found.name].exists():
                sources[found.name] = path
    if unreadable and not all(path.exists() for path in sources.values()):
        raise unreadable[0]
    return sources
