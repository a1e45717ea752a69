"""Writing .tlpack, and getting the original back."""

import hashlib
import itertools
import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from support.tensors import assert_same, every_dtype

import tensorlift
import tensorlift.safetensors.torch

FRAME = 256 << 10


def weights(*shape, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.02).bfloat16()


MODEL = {
    "large": weights(1000, 3001),
    "columns": weights(700, 900, seed=1).t(),
    "wide": weights(300, 301).float(),
    **{f"small.{i}": weights(3001, seed=i) for i in range(60)},
}
PACKED = {name: tensor.contiguous() for name, tensor in MODEL.items()}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def frame_starts(path):
    """As docs/stored-formats.md says."""
    data = path.read_bytes()
    (count,) = struct.unpack_from("<Q", data, 24)
    return set(itertools.accumulate((size for size, _ in struct.iter_unpack("<II", data[-16 - 8 * count : -16]))))


def test_a_save_holds_the_file_that_safetensors_writes(tmp_path):
    tensors = MODEL | every_dtype()
    tensorlift.save(tensors, tmp_path / "m.tlpack", {"step": "9"})
    assert_same(tensorlift.load(tmp_path / "m.tlpack"), tensors)
    tensorlift.convert(tmp_path / "m.tlpack", tmp_path / "m.safetensors")
    original = safetensors.torch.save(PACKED | every_dtype(), {"step": "9"})
    assert (tmp_path / "m.safetensors").read_bytes() == original
    assert len(original) / (tmp_path / "m.tlpack").stat().st_size > 1.47


def test_frames_start_at_each_large_tensor_and_at_even_steps_in_it(tmp_path):
    tensorlift.save(MODEL, tmp_path / "m.tlpack")
    original, starts = safetensors.torch.save(PACKED), frame_starts(tmp_path / "m.tlpack")
    data = 8 + struct.unpack_from("<Q", original)[0]
    for name in ("large", "columns", "wide"):
        begin, end = (data + at for at in json.loads(original[8:data])[name]["data_offsets"])
        assert {at for at in starts if begin <= at < end} == set(range(begin, end, FRAME))
    assert len(starts) < 40


@pytest.mark.parametrize("shard_size", [None, "9MB"])
def test_tensors_that_come_out_of_order_wait_on_the_disk(tmp_path, shard_size):
    script = """
import sys, numpy as np, tensorlift
rows = np.random.default_rng(0).normal(size=(24, 700, 701)).astype(np.float16)
tensors = {f"t{i:02}": each.T if i % 8 == 0 else each for i, each in enumerate(rows)}  # strided ones are written last
tensorlift.save(tensors, sys.argv[1], shard_size=sys.argv[2] or None)
loaded = tensorlift.load(sys.argv[1], framework="np")
assert all(np.array_equal(loaded[name], each) for name, each in tensors.items())
"""
    variables = os.environ | {"TENSORLIFT_STAGING": "4MiB", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.tlpack", shard_size or ""], env=variables, check=True)


def test_shards_replace_a_file_and_a_file_replaces_shards(tmp_path):
    tensorlift.save({"old": torch.ones(1)}, tmp_path / "model.tlpack")
    tensorlift.save(MODEL, tmp_path / "model.tlpack", shard_size="6.1MB")
    shards = ["model-00001-of-00002.tlpack", "model-00002-of-00002.tlpack"]
    assert sorted(os.listdir(tmp_path)) == [*shards, "model.tlpack.index.json"]
    assert_same(tensorlift.load(tmp_path), MODEL)
    tensorlift.save({}, tmp_path / "model.tlpack")
    assert (os.listdir(tmp_path), tensorlift.load(tmp_path)) == (["model.tlpack"], {})


def test_a_folder_gives_its_variant_and_prefers_what_other_programs_load(tmp_path):
    tensorlift.save({"packed": torch.ones(1)}, tmp_path / "model.tlpack")
    tensorlift.save({"a": torch.ones(9), "b": torch.ones(9)}, tmp_path / "model.fp16.tlpack", shard_size=40)
    assert (tmp_path / "model.tlpack.index.fp16.json").exists()
    assert [*tensorlift.load(tmp_path), *tensorlift.load(tmp_path, variant="fp16")] == ["packed", "a", "b"]
    tensorlift.save({"c": torch.ones(9), "d": torch.ones(9)}, tmp_path / "model.safetensors", shard_size=40)
    assert list(tensorlift.load(tmp_path)) == ["c", "d"]


def test_what_cannot_be_done_is_refused_and_nothing_is_lost(tmp_path):
    (tmp_path / "notes.tlpack").write_text("These are not weights.")
    with pytest.raises(ValueError, match=r"not a \.tlpack file"):
        tensorlift.save(MODEL, tmp_path / "notes.tlpack")
    with pytest.raises(tensorlift.Error, match="io=auto or io=buffered"):
        tensorlift.save(MODEL, tmp_path / "m.tlpack", io="direct")
    with pytest.raises(ValueError, match="cannot compress into"):
        tensorlift.convert(tmp_path, tmp_path / "m.safetensors", compress=True)
    assert contents(tmp_path) == {"notes.tlpack": b"These are not weights."}


def write_gguf(path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("plain", weights(300, 512).half().numpy())
    kind = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("blocks", gguf.quantize(weights(300, 512).float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_unpadded(path):
    header = b'{"w": {"dtype":"BF16","shape":[3001000],"data_offsets":[0,6002000]}} '
    path.write_bytes(struct.pack("<Q", len(header)) + header + MODEL["large"].view(torch.uint8).numpy().tobytes())


VIEWS = MODEL | {"tied": MODEL["large"], "part": MODEL["large"][400:, 7:]}
ORIGINALS = {
    "m.safetensors": write_unpadded,
    "m.gguf": write_gguf,
    "m.pt": lambda path: torch.save({"state_dict": VIEWS, "epoch": 3}, path),
    "m.ckpt": lambda path: torch.save(VIEWS, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("name", ORIGINALS)
def test_any_original_loads_compressed_and_comes_back_byte_for_byte(tmp_path, name):
    original, packed, back = tmp_path / name, tmp_path / "m.tlpack", tmp_path / f"back.{name}"
    ORIGINALS[name](original)
    assert tensorlift.convert(original, packed) == [str(packed)]
    assert original.stat().st_size / packed.stat().st_size > (1.05 if name == "m.gguf" else 1.47)
    found, expected = ({name: each.data for name, each in tensorlift.load(path).items()} for path in (packed, original))
    assert_same(found, expected)
    tensorlift.convert(packed, back)
    assert back.read_bytes() == original.read_bytes()


def test_an_original_of_another_format_is_converted_and_never_misnamed(tmp_path):
    torch.save(MODEL, tmp_path / "m.pt")
    tensorlift.convert(tmp_path / "m.pt", tmp_path / "m.tlpack")
    tensorlift.convert(tmp_path / "m.tlpack", tmp_path / "m.safetensors")
    assert_same(safetensors.torch.load_file(tmp_path / "m.safetensors"), MODEL)
    for name, options in {"m.gguf": {}, "cast.pt": {"dtype": "F16"}}.items():
        with pytest.raises(ValueError, match="another format's extension"):
            tensorlift.convert(tmp_path / "m.tlpack", tmp_path / name, **options)


def test_a_pipeline_goes_both_ways_with_its_shards_and_index(tmp_path):
    for folder in ("unet", "vae"):
        (tmp_path / "in" / folder).mkdir(parents=True)
        (tmp_path / "in" / folder / "config.json").write_text("{}")
    (tmp_path / "in/model_index.json").write_text('{"unet": ["diffusers", "U"], "vae": ["diffusers", "V"]}')
    odd = {"odd.safetensors": torch.ones(1)}
    tensorlift.save(MODEL | odd, tmp_path / "in/unet/diffusion_pytorch_model.safetensors", shard_size="2MB")
    safetensors.torch.save_file(PACKED, tmp_path / "in/vae/diffusion_pytorch_model.safetensors")
    tensorlift.convert(tmp_path / "in", tmp_path / "packed", compress=True)
    names = {name.replace(".safetensors", ".tlpack") for name in contents(tmp_path / "in")}
    assert contents(tmp_path / "packed").keys() == names
    assert_same(tensorlift.load(tmp_path / "packed"), tensorlift.load(tmp_path / "in"))
    tensorlift.convert(tmp_path / "packed", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(tmp_path / "in")


def test_a_cast_a_filter_and_a_shard_size_apply_on_the_way_in_and_out(write, tmp_path):
    tensorlift.convert(write(PACKED), tmp_path / "out", dtype="F16", only="[lc]*", shard_size="2MB", compress=True)
    assert (tmp_path / "out/model-00002-of-00002.tlpack").exists()
    tensorlift.convert(tmp_path / "out", tmp_path / "m.safetensors")
    expected = {name: MODEL[name].half() for name in ("large", "columns")}
    assert_same(safetensors.torch.load_file(tmp_path / "m.safetensors"), expected)


def test_other_programs_fail_to_open_it(tmp_path):
    torch.save(MODEL, tmp_path / "m.pt")
    tensorlift.convert(tmp_path / "m.pt", path := tmp_path / "m.tlpack")
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load_file(path)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=False)
    with pytest.raises((zipfile.BadZipFile, OSError)), zipfile.ZipFile(path) as archive:
        archive.read("m/data/0")


def test_the_drop_in_reads_it_but_for_raw_bytes(tmp_path):
    tensorlift.save(MODEL, path := tmp_path / "m.tlpack")
    with tensorlift.safetensors.safe_open(path, "pt") as file:
        assert torch.equal(file.get_slice("large")[333:900:2, 5:2000], MODEL["large"][333:900:2, 5:2000])
    assert_same(tensorlift.safetensors.torch.load(path.read_bytes()), MODEL)
    with pytest.raises(tensorlift.safetensors.SafetensorError, match="compressed"):
        tensorlift.safetensors.deserialize(path.read_bytes())


def test_verify_checks_frames_values_and_the_hash_of_the_stored_bytes(tmp_path):
    tensorlift.save({"w": np.tile(weights(1 << 20).float().numpy(), 16)}, path := tmp_path / "m.tlpack")
    assert tensorlift.verify(path)["files"][0]["checks"] == ["its own frame checksums"]
    data = bytearray(path.read_bytes())
    path.with_suffix(".sha256").write_text(hashlib.sha256(data).hexdigest())
    assert len(tensorlift.verify(path)["files"][0]["checks"]) == 2
    for at in (60, len(data) // 9, len(data) - 20):
        data[at] ^= 1
        path.write_bytes(data)
        data[at] ^= 1
        with pytest.raises(tensorlift.Error, match=r"is damaged: .*frame") as raised:
            tensorlift.verify(path)
        assert not raised.value.report["ok"]
    tensorlift.save({"w": np.array([np.nan])}, path)
    with pytest.raises(tensorlift.Error, match=r"(?s)its SHA-256 is.*1 NaN"):
        tensorlift.verify(path)
