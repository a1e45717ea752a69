"""`write` made tlpack-1/ in the format's version 1. Every later version must open it whole, so never write it again."""

from pathlib import Path

import numpy as np
import safetensors.numpy

import tensorlift

SAMPLE = Path(__file__).with_name("tlpack-1") / "model.tlpack"
STEPS = np.arange(70_000) * 7 % 13

# Coded, raw and zero planes, a tensor in two frames, and tensors that share one.
TENSORS = {
    "wide": (STEPS * (STEPS > 10)).astype(np.float32),
    "half": (np.sqrt(np.arange(9000)) / 7).astype(np.float16),
    "counts": STEPS[:9].astype(np.int16),
}


def write(path):
    tensorlift.save(TENSORS, path, {"format": "np"})


def test_it_loads_whole():
    loaded = tensorlift.load(SAMPLE, framework="np")
    assert {name: each.tobytes() for name, each in loaded.items()} == {n: t.tobytes() for n, t in TENSORS.items()}


def test_it_converts_back_to_its_original(tmp_path):
    tensorlift.convert(SAMPLE, tmp_path / "model.safetensors")
    assert (tmp_path / "model.safetensors").read_bytes() == safetensors.numpy.save(TENSORS, {"format": "np"})
