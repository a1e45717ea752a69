"""patch() on torch.load: the object and the errors are PyTorch's own, and the engine reads the bytes."""

import argparse
import io
import pickle
import zipfile

import pytest
import torch

import tensorlift

OLDER = {"_use_new_zipfile_serialization": False}
BYTES = 4 * 5_000_000  # more than one block of the older form


def checkpoint():
    large = torch.arange(BYTES // 4, dtype=torch.int32)
    state = {f"small.{number}": torch.full((number, 3), number / 7, dtype=torch.bfloat16) for number in range(13)}
    state |= {"large": large, "tied": large.detach(), "view": large.view(-1, 50).T[3:9, ::1000]}
    return {"state_dict": state, "step": 7, "list": [torch.nn.Parameter(torch.ones(2)), "text"]}


def describe(value, storages):
    if isinstance(value, dict):
        return type(value), [(name, describe(each, storages)) for name, each in value.items()]
    if isinstance(value, list):
        return [describe(each, storages) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    shared = storages.setdefault(storage.data_ptr(), len(storages)), storage.nbytes(), storage.resizable()
    data = None if value.is_meta else value.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()
    return type(value), value.dtype, value.device, value.shape, value.stride(), value.storage_offset(), shared, data


def engine_bytes(load):
    """Checks that `load` ends the same way with and without the patch."""

    def outcome():
        try:
            return describe(load(), {})
        except Exception as error:
            return type(error), str(error)

    expected, before = outcome(), tensorlift.stats()["bytes"]
    tensorlift.patch()
    same = outcome() == expected
    tensorlift.unpatch()
    assert same
    return tensorlift.stats()["bytes"] - before


@pytest.fixture
def export(tmp_path):
    (tmp_path / "export").mkdir()
    torch.save(checkpoint(), tmp_path / "export/zip.ckpt")
    torch.save(checkpoint(), tmp_path / "export/older.ckpt", **OLDER)
    return tmp_path / "export"


@pytest.mark.parametrize("name", ["zip.ckpt", "older.ckpt"])
def test_a_file_on_a_volume_is_read_once_by_the_engine(export, volume, name, device):
    path = volume(export) / name
    for place in (device, None, lambda storage, _: storage):
        assert BYTES < engine_bytes(lambda place=place: torch.load(path, place, weights_only=False)) < 1.01 * BYTES


@pytest.mark.parametrize("options", [{"mmap": True}, {"map_location": "meta"}])
def test_a_load_that_reads_no_values_still_reads_none(export, volume, options):
    path = volume(export) / "zip.ckpt"
    assert engine_bytes(lambda: torch.load(path, **options)) < 1000


def test_only_a_large_local_file_is_read_by_the_engine(export):
    torch.save([torch.ones(16 << 20), torch.zeros(3)], export / "large.pt")
    assert engine_bytes(lambda: torch.load(export / "large.pt")) > 64 << 20
    assert engine_bytes(lambda: torch.load(export / "zip.ckpt")) == 0
    assert engine_bytes(lambda: torch.load(io.BytesIO((export / "zip.ckpt").read_bytes()))) == 0


def test_objects_that_follow_each_other_in_a_file(export, volume):
    with (export / "older.ckpt").open("ab") as file:
        torch.save(torch.ones(3), file, **OLDER)
    path = volume(export) / "older.ckpt"

    def load():
        with path.open("rb") as file:
            return [torch.load(file, weights_only=False) for _ in range(2)]

    assert engine_bytes(load) > BYTES


def repacked(source, target, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression, compresslevel=1) as new:
        for name in sorted(old.namelist()):  # as older releases order them
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)


def test_odd_and_damaged_files_end_as_they_do_without_the_patch(export, volume):
    source = export / "zip.ckpt"
    repacked(source, export / "sorted", lambda _, data: data)
    repacked(source, export / "deflated", lambda _, data: data, zipfile.ZIP_DEFLATED)
    repacked(source, export / "lacking", lambda name, data: None if name.endswith("data/5") else data)
    repacked(source, export / "long", lambda name, data: data + b"more" if name.endswith("data/5") else data)
    repacked(source, export / "swapped", lambda name, data: b"big" if name.endswith("byteorder") else data)
    for name in ("zip.ckpt", "older.ckpt"):
        (export / f"cut {name}").write_bytes((export / name).read_bytes()[:-5000])
    point = volume(export)
    read = {
        path.name: engine_bytes(lambda path=path: torch.load(path, "cpu", weights_only=False))
        for path in point.iterdir()
    }
    assert read["sorted"] > BYTES


def test_weights_only_is_still_pytorchs_to_enforce(export, volume):
    torch.save([checkpoint(), argparse.Namespace()], export / "object.ckpt")
    path = volume(export) / "object.ckpt"
    tensorlift.patch()
    with pytest.raises(pickle.UnpicklingError, match=r"argparse\.Namespace"):
        torch.load(path, weights_only=True)
    assert torch.load(path, weights_only=False)[1] == argparse.Namespace()


@pytest.mark.parametrize("name", ["zip.ckpt", "older.ckpt"])
def test_pytorch_reads_on_where_the_engine_fails(export, volume, name, monkeypatch):
    from tensorlift._core.transfer import Transfer

    finish, calls = Transfer.finish, []

    def fail_later(transfer):
        calls.append(transfer)
        if len(calls) > 1:
            raise tensorlift.Error("the engine failed")
        finish(transfer)

    path = volume(export) / name
    monkeypatch.setattr(Transfer, "finish", fail_later)
    engine_bytes(lambda: torch.load(path, "cpu", weights_only=False))
    assert len(calls) == 2


def test_a_warning_is_logged_once_for_all_batches(export, volume, monkeypatch, caplog):
    from tensorlift._core.transfer import Transfer
    from tensorlift._core.warnings import warn

    path, finish = volume(export) / "older.ckpt", Transfer.finish
    monkeypatch.setattr(Transfer, "finish", lambda transfer: (finish(transfer), warn("the cache is slow")))
    assert engine_bytes(lambda: torch.load(path, weights_only=False)) > BYTES
    assert caplog.messages == ["the cache is slow"]


def test_an_unknown_release_is_served_after_its_self_test(export, volume, monkeypatch):
    path = volume(export) / "zip.ckpt"
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    assert engine_bytes(lambda: torch.load(path)) > BYTES
