"""patch() on the safetensors package."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors
import safetensors.numpy
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tensorlift
from tensorlift.integrations._patching import fallback
from tensorlift.integrations._patching.fallback import fallbacks
from tensorlift.integrations._patching.host import bypass_safe_open

WEIGHT = torch.arange(1000.0)


@pytest.fixture
def file(tmp_path):
    save_file({"weight": WEIGHT}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_names_that_were_bound_before_the_patch_use_the_engine(file, target):
    tensorlift.patch()
    with safe_open(file, framework="pt", device=target) as handle:
        assert isinstance(handle, safe_open)
        assert (handle.keys(), handle.metadata()) == (["weight"], None)
        assert torch.equal(handle.get_tensor("weight"), WEIGHT.to(target))
    assert torch.equal(load_file(file, target)["weight"], WEIGHT.to(target))
    assert tensorlift.stats()["bytes"] == 8000


def test_a_local_file_for_the_cpu_stays_mapped(file):
    tensorlift.patch()
    assert isinstance(safe_open(file, "pt"), safe_open)
    assert torch.equal(load_file(file)["weight"], WEIGHT)
    assert tensorlift.stats()["bytes"] == 0
    assert safetensors.numpy.load_file(file, backend="pread")["weight"][999] == 999
    assert tensorlift.stats()["bytes"] == 4000


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tell without opening it")
def test_a_file_that_stays_mapped_is_opened_only_by_the_host(file, monkeypatch):
    opened = []
    monkeypatch.setattr(fallback, "open_files", opened.append)
    tensorlift.patch()
    before = fallback.fallbacks[fallback.ONLY_MAPPED]
    assert torch.equal(load_file(file)["weight"], WEIGHT)
    assert (opened, fallback.fallbacks[fallback.ONLY_MAPPED]) == ([], before + 1)


def test_one_threads_bypass_leaves_other_threads_patched(file, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_DISABLE_MMAP", "1")
    tensorlift.patch()
    with ThreadPoolExecutor(1) as other:
        other.submit(bypass_safe_open.set, True).result()
        assert torch.equal(other.submit(load_file, file).result()["weight"], WEIGHT)
        assert tensorlift.stats()["bytes"] == 0
        assert torch.equal(load_file(file)["weight"], WEIGHT)
        assert tensorlift.stats()["bytes"] == WEIGHT.nbytes


def test_a_lazy_reader_on_a_network_volume_gets_read_ahead(tmp_path_factory, volume):
    folder = tmp_path_factory.mktemp("export")
    save_file({f"{at:02}": WEIGHT + at for at in range(40)}, folder / "model")
    tensorlift.patch()
    with safe_open(volume(folder) / "model", "pt") as handle:
        assert all(torch.equal(handle.get_tensor(f"{at:02}"), WEIGHT + at) for at in range(20))
        assert tensorlift.stats()["bytes_queued"] > 30 * WEIGHT.nbytes


def test_unpatch_restores_every_name(file, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_DISABLE_MMAP", "1")
    original = safe_open
    tensorlift.patch()
    tensorlift.patch()
    held, handle = safe_open, safe_open(file, "pt")
    tensorlift.unpatch()
    assert safe_open is safetensors.safe_open is safetensors.torch.safe_open is original
    assert type(held(file, "pt")) is original
    assert torch.equal(handle.get_tensor("weight"), WEIGHT)


@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_what_cannot_be_read_fails_as_it_did(tmp_path, monkeypatch, content):
    monkeypatch.setenv("TENSORLIFT_DISABLE_MMAP", "1")
    if content is not None:
        (tmp_path / "bad").write_bytes(content)
    with pytest.raises((FileNotFoundError, safetensors.SafetensorError)) as before:
        load_file(tmp_path / "bad")
    tensorlift.patch()
    with pytest.raises(before.type) as after:
        load_file(tmp_path / "bad")
    assert str(after.value) == str(before.value)


def test_a_wrong_setting_is_logged_and_the_host_loads(file, monkeypatch, caplog):
    monkeypatch.setenv("TENSORLIFT_IO", "fastest")
    tensorlift.patch()
    fallbacks.clear()
    assert torch.equal(load_file(file)["weight"], WEIGHT)
    assert "TENSORLIFT_IO" in caplog.text
