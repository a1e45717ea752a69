"""Saving to mounts that lack some of what a disk has."""

import errno
import os

import numpy as np
import pytest
import safetensors.numpy
from support.command import wait_for

tensorlift = pytest.importorskip("tensorlift", exc_type=ImportError)


def test_each_save_replaces_the_last_and_leaves_nothing_else(sshfs, export):
    """sshfs has no unnamed files, and gives each hard link an inode of its own."""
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


MOUNTS = {
    "mountpoint": ("mountpoint-s3", "delete overwrite"),
    "mountpoint-no-overwrite": ("mountpoint-s3", "delete"),
    "hdfs": ("fuse_dfs", "delete rename ignore-resize"),
    "rclone": ("rclone", "delete rename replace xattr-error"),
    "in-order-no-rename": ("slowfs", "delete"),
    "no-rename": ("slowfs", "delete overwrite any-order"),
    "no-links": ("slowfs", "delete rename replace any-order"),
}


@pytest.fixture
def mount(volume, export, tmp_path, monkeypatch):
    spool = tmp_path / "spool"
    spool.mkdir()
    monkeypatch.setenv("TMPDIR", str(spool))

    def start(kind, rules):
        (export / ".writes").write_text(rules)
        return volume(0, 5000, 5000, kind)

    yield start
    wait_for(lambda: not list(spool.iterdir()))


def weights(version, size=1000):
    """Neither their types nor their strides let them be written in the order of the file."""
    grid = np.arange(size * 4).reshape(4, size) + version
    return {"z": grid.astype("u2"), "a": grid.astype("i4").T, "m": grid.astype("f8"), "b": grid.astype("u1")}


def assert_holds(files, tensors):
    found = {name: array for file in files for name, array in safetensors.numpy.load_file(file).items()}
    np.testing.assert_equal(found, tensors)


def names_in(export):
    return {file.name for file in export.iterdir()} - {".writes", ".full"}


@pytest.mark.parametrize("kind", MOUNTS)
def test_saves_replace_each_other_without_truncate_rename_or_links(mount, export, kind):
    point = mount(*MOUNTS[kind])
    forms = [(None, 1), (None, 1), (1, 4), (1, 4), (35_000, 3), (None, 1)]
    for version, (shard_size, count) in enumerate(forms):
        tensors = weights(version, 1000 if version else 100_000)
        tensorlift.save(tensors, point / "model.safetensors", shard_size=shard_size)
        shards = {f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)}
        expected = shards | {"model.safetensors.index.json"} if shard_size else {"model.safetensors"}
        wait_for(lambda expected=expected: names_in(export) == expected)
        assert_holds(export.glob("*.safetensors"), tensors)
        np.testing.assert_equal(tensorlift.load(export, framework="np"), tensors)


def test_a_bucket_that_forbids_deleting_takes_new_files_and_keeps_old_ones(mount, export):
    point = mount("mountpoint-s3", "")
    tensorlift.save(weights(1), point / "model.safetensors")
    tensorlift.save(weights(1), point / "many.safetensors", shard_size=1)
    assert len(names_in(export)) == 1 + 5
    with pytest.raises(PermissionError, match="cannot replace"):
        tensorlift.save(weights(2), point / "model.safetensors")
    assert_holds([export / "model.safetensors"], weights(1))


def test_an_upload_that_fails_over_the_old_file_leaves_the_new_one_whole(mount, export):
    path = mount(*MOUNTS["mountpoint"]) / "model.safetensors"
    tensorlift.save(weights(1), path)
    (export / ".full").write_text(path.name)
    with pytest.raises(OSError, match="The new file is whole as") as raised:
        tensorlift.save(weights(2), path)
    (spare,) = names_in(export) - {path.name}
    assert (raised.value.errno, spare in str(raised.value)) == (errno.ENOSPC, True)
    assert_holds([export / spare], weights(2))

    (export / ".full").unlink()
    tensorlift.save(weights(3), path)
    assert names_in(export) == {path.name}


def test_a_shard_that_cannot_be_uploaded_leaves_a_whole_checkpoint(mount, export):
    path = mount(*MOUNTS["mountpoint"]) / "model.safetensors"
    tensorlift.save(weights(1), path, shard_size=35_000)
    before = names_in(export)
    (export / ".full").write_text("model-00003-of-00004.safetensors")
    with pytest.raises(OSError, match="No space"):
        tensorlift.save(weights(2), path, shard_size=1)
    assert names_in(export) == before
    np.testing.assert_equal(tensorlift.load(export, framework="np"), weights(1))

    (export / ".full").write_text("model-00002-of-00003.safetensors")
    with pytest.raises(OSError, match="No space"):
        tensorlift.save(weights(3), path, shard_size=35_000)
    np.testing.assert_equal(tensorlift.load(export, framework="np"), weights(3))


@pytest.mark.parametrize("kind", ["mountpoint", "no-rename", "no-links"])
def test_more_shards_than_descriptors_replace_their_namesakes(mount, export, python, kind):
    script = """
        import resource, sys, numpy, tensorlift
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for version in (1, 2):
            tensorlift.save({str(i): numpy.full(9, i * version) for i in range(70)}, sys.argv[1], shard_size=1)
    """
    python(script, mount(*MOUNTS[kind]) / "model.safetensors")
    assert len(names_in(export)) == 71
    assert_holds(export.glob("*.safetensors"), {str(i): np.full(9, 2 * i) for i in range(70)})


@pytest.mark.full
def test_rclone_is_left_no_probe(rclone, export, tmp_path):
    for name in "abcdefgh":
        tensorlift.save(weights(1), rclone / f"{name}.safetensors")
    assert names_in(export) == {f"{name}.safetensors" for name in "abcdefgh"}
    assert_holds([export / "h.safetensors"], weights(1))
    assert "delaying rename" not in (tmp_path / "rclone.log").read_text().lower()


@pytest.mark.full
def test_a_kv_store_on_a_mount_that_only_appends_names_the_way_out(rclone, export):
    with (
        pytest.warns(UserWarning, match="cannot resize a file.*--vfs-cache-mode writes"),
        tensorlift.KVStore(rclone / "kv", namespace="model") as store,
    ):
        assert store.put([b"key"], [[np.zeros(1000)]]).wait() == [False]
    wait_for(lambda: not any(files for _, _, files in os.walk(export / "kv")))
