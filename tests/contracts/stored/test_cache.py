"""cache-1 stands for the caches on users' disks: every later version must serve it, so it is never written again."""

import os
import shutil
from pathlib import Path

import pytest
import xxhash
from support.command import Command, loaded

REPOSITORY = "hf://org/repo@0123456789abcdef0123456789abcdef01234567"
TENSORS = {"up": bytes(range(256)), "down": bytes(reversed(range(200)))}


@pytest.fixture
def offline(command, tmp_path):
    shutil.copytree(Path(__file__).with_name("cache-1"), tmp_path / "cache")
    return Command(command, dict(os.environ)).having(
        TENSORLIFT_CACHE=tmp_path / "cache", HF_HUB_CACHE=tmp_path / "empty", HF_HUB_OFFLINE=1
    )


def test_its_entry_is_listed_as_whole(offline):
    (entry,) = offline.json("cache", "list")["entries"]
    assert (entry["source"], entry["size"], entry["bytes"]) == (f"{REPOSITORY}/model.safetensors", 584, 584)


def test_its_folder_may_be_named_from_the_home_folder(offline, tmp_path):
    assert len(offline.having(HOME=tmp_path, TENSORLIFT_CACHE="~/cache").json("cache", "list")["entries"]) == 1


@pytest.mark.parametrize("rest", ["", "/model.safetensors"])
def test_its_commit_loads_with_no_network(offline, rest):
    report = offline.json("load", REPOSITORY + rest, "--device", "cpu", "--digest")
    assert loaded(report) == {name: xxhash.xxh3_64_hexdigest(content) for name, content in TENSORS.items()}
    assert ([path["io"] for path in report["paths"]], report["warnings"]) == (["cache"], [])
