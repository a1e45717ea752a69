"""Saving to a real network file system, which has no unnamed files and gives each hard link an inode of its own."""

import numpy as np
import pytest
import safetensors.numpy
from support.command import wait_for

tensorlift = pytest.importorskip("tensorlift", exc_type=ImportError)


def test_each_save_replaces_the_last_and_leaves_nothing_else(sshfs, export):
    for version, shards in enumerate([None, None, 3, 3, 2, 1]):
        tensors = {f"t{i}": np.full(100_000, version, "u1") for i in range(6)}
        tensorlift.save(tensors, sshfs / "model.safetensors", shard_size=shards and 600_000 // shards)
        files = list(export.glob("model*.safetensors"))
        found = {name: array for file in files for name, array in safetensors.numpy.load_file(file).items()}
        assert found.keys() == tensors.keys()
        assert all(np.array_equal(found[name], tensors[name]) for name in tensors)
        assert len(files) == (shards or 1)
        wait_for(lambda: not list(export.glob(".fuse_hidden*")))  # FUSE closes files in the background
        assert {file.name for file in export.iterdir() if file not in files} <= {"model.safetensors.index.json"}
        assert [array.max() for array in tensorlift.load(sshfs, framework="np").values()] == [version] * 6
