"""Version 0.1.0 wrote kv-1/ with `write`. Every later version must open it whole, so never write it again."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tensorlift import KVStore

KEYS = [b"start", b"middle", b"end"]

# Two entries without padding, and one with it, whose second layer is longer than one checksum covers.
LAYER_SIZES = [(300, 5), (1,), (512, 66_000)]
BLOCKS = [[(np.arange(size) * 7 % 251 + len(sizes)).astype(np.uint8) for size in sizes] for sizes in LAYER_SIZES]


def write(folder):
    with KVStore([folder / "a", folder / "b"], namespace="stored") as store:
        assert all(store.put(KEYS, BLOCKS).wait())


@pytest.fixture
def folders(tmp_path):
    copy = shutil.copytree(Path(__file__).with_name("kv-1"), tmp_path / "kv")
    return [copy / "a", copy / "b"]


def test_every_entry_is_found_in_its_folder_and_served(folders):
    rooms = [[np.zeros_like(layer) for layer in block] for block in BLOCKS]
    with KVStore(folders, namespace="stored") as store:
        assert store.lookup(KEYS) == store.get(KEYS, rooms).wait() == [True] * 3
    assert [list(map(bytes, room)) for room in rooms] == [list(map(bytes, block)) for block in BLOCKS]


def test_the_entries_verify_and_still_form_a_prefix(folders, command):
    def kv(*words):
        return json.loads(subprocess.check_output([command, "kv", *words, *folders, "--json"]))

    verified = kv("verify")
    assert (verified["entries"], verified["damaged_entries"], verified["foreign_entries"]) == (3, 0, 0)
    assert kv("trim", "--capacity", str(verified["bytes"] - 1))["removed_entries"] == 1
    with KVStore(folders, namespace="stored") as store:
        assert store.lookup(KEYS) == [True, True, False]


# kv-2/ holds one compressed entry, whose first layer takes two frames. `write_compressed` made it, once.
HALVES = np.split((1 + (np.arange(143_001) * 7 % 13 > 10)).astype(np.float16), [140_000])


def write_compressed(folder):
    with KVStore(folder, namespace="stored") as store:
        assert all(store.put([b"compressed"], [HALVES]).wait())


def test_a_compressed_entry_is_served(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("kv-2"), tmp_path / "kv")
    room = [np.zeros_like(layer) for layer in HALVES]
    with KVStore(folder, namespace="stored") as store:
        assert store.get([b"compressed"], [room]).wait() == [True]
    assert list(map(bytes, room)) == list(map(bytes, HALVES))
