"""`tensorlift verify` at URLs, and on what huggingface_hub has downloaded from a hub on loopback."""

import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from system.remote.models import model
from system.remote.scripted import Response, file_response
from system.remote.test_hub_cache import NAME, SOURCE, cache, client_download, hub, huggingface_hub  # noqa: F401
from system.remote.test_published_hashes import OBJECT, Object, damaged

HUBS = ["the hub's SHA-256"]


def verify(user, source):
    environment = {name: str(value) for name, value in user.variables.items()}
    done = subprocess.run([user.command, "verify", source, "--json"], env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == bool(report["damage"])
    return report


def checks(user, source):
    report = verify(user, source)
    assert not report["damage"]
    return report["files"][0]["checks"]


def messages(user, source):
    return [entry["message"] for entry in verify(user, source)["damage"]]


def test_a_read_error_is_a_finding_and_the_other_files_are_still_checked(user, volume, export):
    shards = [export / f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    save_file({"a": np.ones(2 << 20, np.float32)}, shards[0])
    save_file({"b": np.full(9, np.nan, np.float32)}, shards[1])
    (export / "SHA256SUMS").write_text(
        "".join(f"{hashlib.sha256(each.read_bytes()).hexdigest()}  {each.name}\n" for each in shards)
    )
    (export / ".bad-sector").touch()
    unread, values = messages(user, volume(0, 5000, 5000))
    assert shards[0].name in unread
    assert "Input/output error" in unread
    assert '"b" has 9 NaNs' in values


def check_before_and_after_damage(user, path, *sources):
    for source in (path, *sources):
        assert checks(user, source) == HUBS
    Path(path).chmod(0o644)
    Path(path).write_bytes(damaged(Path(path).read_bytes()))
    for source in (path, *sources):
        assert "and the hub has" in messages(user, source)[0]


@pytest.mark.parametrize("size", [1000, 2_000_000])
@pytest.mark.parametrize(("algorithm", "parts"), [("crc32", ()), ("sha256", ()), ("sha256", (4000,))])
def test_s3s_checksum_and_a_sum_file_are_both_checked(user, server, size, algorithm, parts):
    content = model(size=size).content
    stored = Object(user, server, content, algorithm, [len(content) // 2 + 1] if parts else ())
    record = hashlib.sha256(content).hexdigest().encode("utf-16")
    server.script = lambda asked: file_response(asked, record) if asked.path.endswith("256") else stored.serve(asked)
    assert len(checks(user, OBJECT)) == 2
    stored.sent = damaged(content)
    found = messages(user, OBJECT)
    assert sorted("server publishes" in message for message in found) == [False, True]


@pytest.mark.parametrize("answer", [Response(404), Response(403), Response(200, b"<html>Not found</html>")])
def test_a_server_without_a_sum_file_leaves_nothing_to_check_against(user, server, answer):
    server.script = lambda request: answer if request.path.endswith("256") else server.serve(request)
    report = verify(user, server.model + "?token=secret")
    assert (report["ok"], report["files"][0]["checks"]) == (True, [])
    assert "secret" not in json.dumps(report)


def test_a_zips_crcs_are_checked_at_a_url(user, server, tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({f"w{i}": torch.ones(100_000) for i in range(9)}, tmp_path / "m.pt")
    content = server.files["/m.pt"] = (tmp_path / "m.pt").read_bytes()
    assert checks(user, f"{server.url}/m.pt") == ["its own CRC-32s"]
    server.files["/m.pt"] = damaged(content[:1_000_000]) + content[1_000_000:]
    assert [entry["tensor"] for entry in verify(user, f"{server.url}/m.pt")["damage"]] == ["w2"]


def test_a_server_that_ignores_ranges_is_read_as_one_stream(user, server, single):
    server.files["/model.safetensors.sha256"] = hashlib.sha256(single.content).hexdigest().encode()
    server.script = lambda request: server.serve(request, ranges=False)
    assert len(checks(user, server.model)) == 1


def test_the_hubs_copy_is_checked_and_not_kept(user, hub, cache):  # noqa: F811
    assert checks(user, SOURCE) == HUBS
    assert not cache.exists()


def test_a_blob_is_checked_through_every_link_and_offline(user, hub, cache):  # noqa: F811
    path = client_download(hub, cache)
    (user.home / NAME).symlink_to(path)
    user.variables["HF_HUB_OFFLINE"] = "1"
    check_before_and_after_damage(user, path, SOURCE, cache / "models--org--repo", user.home / NAME)


def test_a_blob_that_repositories_share_is_not_checked_against_its_xet_hash(user, hub, cache):  # noqa: F811
    shared = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    path = Path(client_download(hub, cache))
    size = path.stat().st_size
    shared.publish_blob_to_shared_store(
        blob_path=str(path.resolve()), xet_hash="ab" * 32, cache_dir=cache, expected_size=size, replace_existing=False
    )
    assert path.resolve().name == "ab" * 32
    check_before_and_after_damage(user, path)


def test_a_snapshot_without_symlinks_is_checked_against_its_listing(user, cache, single):  # noqa: F811
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    repository, commit = cache / "models--org--repo", "1" * 40
    single.write(repository / "snapshots" / commit / "unet")
    entry = trees.TreeCacheEntry(len(single.content), "2" * 40, hashlib.sha256(single.content).hexdigest(), 1)
    trees.write_tree_cache(str(repository), commit, {f"unet/{NAME}": entry})
    check_before_and_after_damage(user, repository / "snapshots" / commit / "unet" / NAME)


def test_a_download_to_a_folder_is_checked_against_its_metadata(user, hub, cache, sharded):  # noqa: F811
    paths = [client_download(hub, cache, f"in/parts/{name}", local_dir=user.home / "a") for name in sharded.files]
    check_before_and_after_damage(user, paths[0], user.home / "a/in/parts")
