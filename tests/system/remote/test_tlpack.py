""".tlpack from servers and volumes, and onto mounts."""

import numpy as np
import pytest
from support.command import Command
from system.remote.models import MIB, digest
from system.remote.test_hash_checks import HashingHub
from system.remote.test_s3 import KEYS, Bucket

import tensorlift

TENSORS = {f"t{i}": np.random.default_rng(i).normal(size=MIB + i).astype(np.float16) for i in range(6)}
DIGESTS = {name: digest(array) for name, array in TENSORS.items()}


@pytest.fixture
def saved(tmp_path):
    def save(shard_size=None):
        (tmp_path / "saved").mkdir()
        tensorlift.save(TENSORS, tmp_path / "saved/model.tlpack", shard_size=shard_size)
        return {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()}

    return save


def test_opening_takes_three_requests(user, server, saved):
    server.files = {"/m.tlpack": saved()["model.tlpack"]}
    Command(user.command, user.variables)("inspect", f"{server.url}/m.tlpack")
    assert len(server.requests) <= 3


@pytest.mark.parametrize("ranges", [True, False])
def test_a_web_server_serves_a_folder(user, server, saved, ranges):
    server.files = {f"/m/{name}": content for name, content in saved("5MB").items()}
    server.script = lambda request: server.serve(request, ranges=ranges)
    user.loads(DIGESTS, f"{server.url}/m/")


def test_s3_serves_shards(user, server, saved):
    Bucket(server, {f"m/{name}": content for name, content in saved("5MB").items()})
    user.loads(DIGESTS, "s3://bucket/m", AWS_ENDPOINT_URL=server.url, **KEYS)


def test_the_local_cache_keeps_the_stored_bytes(user, server, saved, tmp_path):
    server.files = {"/m.tlpack": saved()["model.tlpack"]}
    cli = Command(user.command, user.variables | {"TENSORLIFT_CACHE": str(tmp_path / "cache")})
    cli("cache", "add", f"{server.url}/m.tlpack")
    assert next((tmp_path / "cache").glob("v1/*/m.tlpack")).read_bytes() == server.files["/m.tlpack"]
    user.loads(DIGESTS, f"{server.url}/m.tlpack", TENSORLIFT_CACHE=str(tmp_path / "cache"))


def test_a_load_from_the_hub_fills_its_cache(user, server, other, saved):
    user.variables["HF_ENDPOINT"] = server.url
    files = saved()
    HashingHub(server, other, files)
    user.loads(DIGESTS, "hf://org/repo")
    user.loads(DIGESTS, "hf://org/repo", HF_HUB_OFFLINE="1")
    assert "the hub's SHA-256" in Command(user.command, user.variables)("verify", "hf://org/repo").stdout


def test_it_is_written_to_a_mount_and_read_from_there(user, sshfs, tmp_path):
    tensorlift.save(TENSORS, tmp_path / "m.safetensors")
    done = Command(user.command, user.variables)("convert", tmp_path / "m.safetensors", sshfs / "out", "--compress")
    assert "compressed to" in done.stdout
    user.loads(DIGESTS, sshfs / "out")
