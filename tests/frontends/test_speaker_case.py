"""The speaker models against outputs of pyannote's own modules.

TUNEBENCH_SPEAKER_CASE names a folder with inputs.safetensors, expected.safetensors and the same
weights in both layouts, under pyannote/ and speakrs/. tests/upstream needs no such folder.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import tunebench
from tunebench.frontends.speaker_folder import speaker_sources

CASE = os.environ.get("TUNEBENCH_SPEAKER_CASE")
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "library")]


@pytest.mark.skipif(not CASE, reason="needs TUNEBENCH_SPEAKER_CASE")
@pytest.mark.parametrize("backend", ["cpu", *ON_GPU])
@pytest.mark.parametrize("layout", ["pyannote", "speakrs"])
@pytest.mark.parametrize("name", ["segmentation", "embedding"])
def test_outputs_match_pyannote(name, layout, backend):
    inputs, expected = (load_file(Path(CASE, f"{f}.safetensors")) for f in ("inputs", "expected"))
    model = tunebench.load(speaker_sources(Path(CASE, layout))[name], backend=backend)
    output = model(**inputs) if name == "embedding" else model(inputs["waveform"])
    assert output.shape == expected[name].shape
    assert np.linalg.norm(output - expected[name]) / np.linalg.norm(expected[name]) < 1e-4
