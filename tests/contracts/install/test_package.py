"""The least that the package must do wherever it is installed. cibuildwheel runs this on each wheel."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.command import digests, loaded, noise

TENSORS = {"weight": noise(1500, 1001), "bias": noise(7, seed=1).astype(np.float16)}


def same(tensors):
    return digests(tensors) == digests(TENSORS)


@pytest.fixture
def path(tmp_path):
    save_file(TENSORS, tmp_path / "modèle.safetensors")
    return tmp_path / "modèle.safetensors"


def test_it_loads_what_safetensors_saved(path):
    import tensorlift

    assert same(tensorlift.load(path, framework="np"))


def test_safetensors_loads_what_it_saved_over_a_file(path):
    import tensorlift

    tensorlift.save({}, path)
    tensorlift.save(TENSORS, path)
    assert same(load_file(path))
    assert list(path.parent.iterdir()) == [path]


def test_a_compressed_copy_loads_as_its_original(path):
    import tensorlift

    tensorlift.convert(path, path.with_suffix(".tlpack"))
    assert same(tensorlift.load(path.with_suffix(".tlpack"), framework="np"))


def test_the_command_comes_with_it(path):
    words = [sys.executable, "-m", "tensorlift", "load", path, "--device", "cpu", "--digest", "--json"]
    assert loaded(json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)) == digests(TENSORS)
