"""Preallocated downloads that did not finish are refused, and sparse copies of sound files load."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save
from support.command import digests, loaded

KIB, MIB = 1 << 10, 1 << 20


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def zeroed(array, part):
    array[part] = 0
    return array


@pytest.fixture(params=["disk", "ram"])
def path(request, tmp_path):
    if request.param == "ram" and not os.access("/dev/shm", os.W_OK):
        pytest.skip("there is no /dev/shm")
    with tempfile.TemporaryDirectory(dir=tmp_path if request.param == "disk" else "/dev/shm") as folder:
        path = Path(folder, "model.safetensors")
        path.touch()
        os.truncate(path, MIB)
        if path.stat().st_blocks:
            pytest.skip("the file system has no holes")
        yield path


def download(path, content, missing, reserve):
    path.unlink()
    with path.open("wb") as file:
        reserve(file.fileno(), len(content))
        file.write(content[: missing.start])
        file.seek(missing.stop)
        file.write(content[missing.stop :])
    return path


def allocate(file, size):
    os.posix_fallocate(file, 0, size)


@pytest.mark.parametrize("reserve", [os.ftruncate, allocate], ids=["sparse", "allocated"])
@pytest.mark.parametrize("shape", [(256 * KIB,), (256, KIB), (64, 256, 4, 4)])
def test_an_unfinished_download_is_refused(cli, path, reserve, shape):
    content = save({name: normal(*shape) for name in "abc"})
    end = len(content)
    for missing in range(end // 2, end), range(end - MIB - 150, end), range(64 * KIB, 128 * KIB), range(999, 2_000_001):
        assert "unfinished download" in cli.error("inspect", download(path, content, missing, reserve))


@pytest.mark.usefixtures("linux_build")  # it takes FIEMAP
@pytest.mark.parametrize("synced", [False, True])
def test_reserved_space_is_noticed_after_its_zeros_were_read(cli, path, synced):
    download(path, save({"w": normal(KIB, KIB)}), range(MIB + 77, 2 * MIB), allocate)
    with path.open("rb") as file:
        if synced:
            os.fsync(file.fileno())
        file.read()
    assert 'cuts through tensor "w"' in cli.error("inspect", path)


@pytest.mark.parametrize("reserve", [os.ftruncate, allocate], ids=["sparse", "allocated"])
def test_a_missing_piece_is_refused_though_its_ends_are_those_of_rows(cli, path, reserve):
    tensors = {"w": np.ones((5 * KIB, KIB), np.float32)}
    header = len(save(tensors, {"": ""})) - tensors["w"].nbytes
    content = save(tensors, {"": "x" * (4 * KIB - header)})
    assert len(content) % (4 * KIB) == 0
    assert "unfinished download" in cli.error("inspect", download(path, content, range(2 * MIB, 5 * MIB), reserve))


SOUND = {
    "zero tensors": {"a": np.zeros(9000), "b": normal(16, 512), "c": np.zeros((512, 16)), "d": np.zeros(5000)},
    "padded vocabulary": {"a": zeroed(normal(9000), np.s_[6900:]), "b": zeroed(normal(500, 96), np.s_[401:])},
    "rows in the middle": {"a": zeroed(normal(300, 257), np.s_[11:200]), "b": zeroed(normal(4096, 8), np.s_[999:3000])},
    "zero columns": {"a": zeroed(normal(9, 8192), np.s_[:, 3000:]), "b": zeroed(normal(9, 8192), np.s_[:, :5000])},
    "masks": {"a": np.tri(40, 4096)[None, None], "b": np.eye(40, 4096), "c": np.triu(np.ones((40, 4096)), 4000)},
    "sines": {"a": np.zeros(4096, np.float32), "b": zeroed(normal(50, 512), np.s_[0, :256])},
    "integers": {"a": np.arange(999), "b": np.zeros(4096, np.int64), "c": np.arange(999)},
}


@pytest.mark.parametrize("kind", SOUND)
def test_a_sparse_copy_of_a_sound_file_loads(cli, path, kind):
    original = path.with_name("original")
    original.write_bytes(save(SOUND[kind]))
    subprocess.run(["cp", "--sparse=always", original, path], check=True)
    with path.open("rb") as file:
        assert file.seek(0, os.SEEK_HOLE) < original.stat().st_size
    assert loaded(cli.json("load", path, "--device", "cpu", "--digest")) == digests(SOUND[kind])


def test_a_finished_download_loads_before_it_is_written_back(cli, path):
    tensors = {"w": zeroed(normal(256 * KIB), np.s_[1001:99999])}
    download(path, save(tensors), range(0), allocate)
    assert loaded(cli.json("load", path, "--device", "cpu", "--digest")) == digests(tensors)
