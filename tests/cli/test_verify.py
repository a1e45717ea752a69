"""`tensorlift verify` on local files."""

import hashlib
import json
import os
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.command import noise

NOTHING = "nothing to check its bytes against"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def flip(path, at=-100):
    """The lowest bit of a float32, by default."""
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def damage(cli, *words):
    report = json.loads(cli("verify", *words, "--json", status=1).stdout)
    assert not report["ok"]
    return report["damage"]


def counts(cli, path):
    return {entry["tensor"]: (entry["nans"], entry["infinities"]) for entry in damage(cli, path)}


def checks(cli, *words):
    report = cli.json("verify", *words)
    assert report["ok"]
    return [check for file in report["files"] for check in file["checks"]]


def write_raw(path, tensors, header_bytes=0):
    """Each tensor is its dtype, its count of elements and its bytes."""
    header, end = {}, 0
    for name, (dtype, count, content) in tensors.items():
        header[name] = {"dtype": dtype, "shape": [count], "data_offsets": [end, end + len(content)]}
        end += len(content)
    text = json.dumps(header).encode().ljust(header_bytes)
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(content for *_, content in tensors.values()))
    return path


@pytest.fixture
def path(tmp_path):
    save_file({"w": noise(1000)}, tmp_path / "my model.safetensors")
    return tmp_path / "my model.safetensors"


def test_it_says_when_there_is_nothing_to_check_against(cli, path):
    assert NOTHING in cli("verify", path).stdout
    report = cli.json("verify", path)
    assert report["files"] == [{"name": str(path), "bytes": path.stat().st_size, "checks": [], "damaged": False}]
    assert "no hash to check" in report["warnings"][0]


def test_a_missing_source_is_an_error_and_not_damage(cli, tmp_path):
    assert "damaged" not in cli.error("verify", tmp_path / "none.safetensors", "--json")
    cli.error("verify", status=2)


OTHER = "0" * 64
SUM_FILES = {
    "sha256sum": "{hex}  {name}\n",
    "binary": "{hex} *{name}\n",
    "stdin": "{hex}  -\n",
    "renamed": "{hex}  earlier name.safetensors\n",
    "escaped": "\\{hex}  a\\\\b/{name}\n",
    "bsd": "SHA256 ({name}) = {hex}\n",
    "openssl": "SHA2-256({name})= {hex}\n",
    "bare": "{hex}",
    "upper": "  {HEX} \n\n",
    "prefixed": "sha256:{hex}\n",
    "lfs": "version https://git-lfs.github.com/spec/v1\noid sha256:{hex}\nsize 4080\n",
    "list": "# " + OTHER + "\n" + OTHER + "  not {name}\n" + OTHER + "  old/{name}\n{hex}  ./{name}\n",
    "certutil": "SHA256 hash of {name}:\n{hex}\nCertUtil: -hashfile command completed successfully.\n",
    "old certutil": "SHA256 hash of file {name}:\n{spaced}\nCertUtil: -hashfile command completed successfully.\n",
    "table": "\nAlgorithm  Hash   Path\n---------  ----   ----\nSHA256     {HEX}   C:\\Us...\n",
    "format-list": "\nAlgorithm : SHA256\nHash      : {HEX}\nPath      : C:\\models (new)\\{name}\n",
    "csv": '"Algorithm","Hash","Path"\n"SHA256","' + OTHER + '","C:\\a.pt"\n"SHA256","{HEX}","C:\\{name}"\n',
}


@pytest.mark.parametrize("form", SUM_FILES)
def test_a_sum_file_is_read_as_its_tool_writes_it(cli, path, form):
    digits, record = sha256(path), path.with_name(path.name + ".sha256")
    text = SUM_FILES[form].format(hex=digits, HEX=digits.upper(), name=path.name, spaced=bytes.fromhex(digits).hex(" "))
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        record.write_text(text, encoding=encoding, newline=newline)
        assert checks(cli, path) == [f"the SHA-256 in {record}"]
    flip(path)
    (found,) = damage(cli, path)
    assert digits in found["message"]
    assert sha256(path) in found["message"]


@pytest.mark.parametrize(
    "name", ["my model.sha256", "my model.safetensors.SHA256", "my model.safetensors.sha256sum", "SHA256SUMS"]
)
def test_sum_files_of_other_names_are_found(cli, path, name):
    if not shutil.which("sha256sum"):
        pytest.skip("sha256sum is not installed")
    path.with_name(name).write_bytes(subprocess.check_output(["sha256sum", path.name], cwd=path.parent))
    assert len(checks(cli, path)) == 1
    flip(path)
    assert name in damage(cli, path)[0]["message"]


def test_another_files_hash_is_not_held_against_it(cli, path):
    path.with_name("SHA256SUMS").write_text(f"{OTHER}  other.safetensors\n{OTHER}  old/{path.name}\n")
    path.with_suffix(".sha256").write_text(f"{OTHER}  my model.ckpt\n")
    assert checks(cli, path) == []
    path.with_suffix(".sha256").write_text(OTHER)
    path.with_suffix(".ckpt").touch()
    assert "may be another file's" in cli("verify", path).stderr


@pytest.mark.parametrize("text", ["", "d41d8cd98f00b204e9800998ecf8427e", "a" * 63, f"{OTHER}  a\n{'1' * 64}  b\n"])
def test_a_sum_file_without_one_hash_for_it_does_not_pass(cli, path, text):
    path.with_name(path.name + ".sha256").write_text(text)
    assert "does not give one SHA-256" in damage(cli, path)[0]["message"]


@pytest.mark.parametrize(
    "settings", [(), ("--threads", 1, "--chunk-size", "1MiB", "--staging", "1MiB"), ("--threads", 8)]
)
def test_all_damage_in_all_shards_is_reported(cli, tmp_path, settings):
    shards = [tmp_path / f"{i}.safetensors" for i in range(6)]
    for i, shard in enumerate(shards):
        values = noise(5 << 20 if i < 2 else 1000, seed=i)
        values[[0, -1]] = np.nan if i == 1 else 0
        save_file({f"w{i}": values}, shard)
        shard.with_suffix(".sha256").write_text(sha256(shard))
    index = {"weight_map": {f"w{i}": shard.name for i, shard in enumerate(shards)}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    flip(shards[1])
    os.truncate(shards[2], 2000)
    shards[3].unlink()
    shards[4].write_bytes(b"")

    report = json.loads(cli("verify", tmp_path, "--json", *settings, status=1).stdout)
    assert [file["damaged"] for file in report["files"]] == [False, True, True, True, True, False]
    expected = [(1, "SHA-256"), (1, "2 NaNs"), (2, "cut short"), (2, "SHA-256"), (3, "missing"), (4, "empty")]
    for entry, (shard, words) in zip(report["damage"], expected, strict=True):
        assert entry["file"] == str(shards[shard])
        assert words in entry["message"]


def test_a_tensor_that_no_shard_holds_is_damage(cli, path):
    index = path.with_name("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"w": path.name, "lost": path.name}}))
    assert 'lacks tensor "lost"' in damage(cli, path.parent)[0]["message"]
    index.write_text('{"weight_map": {"w": ')
    assert damage(cli, path.parent)[0]["file"] == str(index)


def test_every_bit_pattern_is_judged_as_pytorch_judges_it(cli, tmp_path):
    torch = pytest.importorskip("torch")
    narrow = {"F8_E4M3": "e4m3fn", "F8_E5M2": "e5m2", "F8_E8M0": "e8m0fnu"}
    narrow |= {"F8_E4M3FNUZ": "e4m3fnuz", "F8_E5M2FNUZ": "e5m2fnuz"}
    dtypes = {name: getattr(torch, f"float8_{kind}") for name, kind in narrow.items()}
    dtypes |= {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
    tensors, expected = {}, {}
    for name, dtype in dtypes.items():
        bits = 8 * dtype.itemsize
        patterns = np.arange(1 << min(bits, 16), dtype=f"u{dtype.itemsize}") << max(bits - 16, 0)
        patterns = np.concatenate([patterns, patterns | 1])
        values = torch.from_numpy(patterns.view(np.uint8)).view(dtype).double().numpy()
        rare = patterns[~np.isfinite(values)]
        apart = np.zeros((len(rare), 601), patterns.dtype)  # so that the vector loop must notice each one
        apart[:, 300] = rare
        content = patterns[np.isfinite(values)].tobytes() + apart.tobytes()
        tensors[name] = name, len(content) // dtype.itemsize, content
        expected[name] = np.isnan(values).sum(), np.isinf(values).sum()
    tensors["C64"] = "C64", 2, np.array([0, np.nan, -np.inf, 0], np.float32).tobytes()
    tensors["I16"] = "I16", 1000, b"\xff" * 2000
    assert counts(cli, write_raw(tmp_path / "m.safetensors", tensors)) == expected | {"C64": (1, 1)}


@pytest.mark.parametrize("shift", [1, 2, 3])
def test_a_value_that_two_reads_share_counts_once(cli, tmp_path, shift):
    values = np.full(600_000, np.inf, np.float32)
    path = write_raw(tmp_path / "m.safetensors", {"w": ("F32", len(values), values.tobytes())}, 200 + shift)
    assert counts(cli.having(TENSORLIFT_CHUNK_SIZE="1MiB"), path) == {"w": (0, len(values))}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_quantised_block_is_damaged_where_ggufs_own_decoder_gives_no_number(cli, tmp_path):
    writer, expected = gguf.GGUFWriter(tmp_path / "m.gguf", "test"), {}
    for kind in gguf.quants._type_traits:
        size = gguf.GGML_QUANT_SIZES[kind][1]
        if kind.name in ("BF16", "IQ1_M", "MXFP4"):
            continue
        for at in range(size):
            block = np.zeros((1, size), np.uint8)
            block[0, at] = 0x7E
            writer.add_tensor(f"{kind.name}.{at}", block, raw_dtype=kind)
            if not np.isfinite(gguf.quants.dequantize(block, kind)).all():
                expected[f"{kind.name}.{at}"] = 1, 0
    writer.add_tensor("MXFP4", np.array([[255] + [0] * 16], np.uint8), raw_dtype=gguf.GGMLQuantizationType.MXFP4)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert len(expected) > 20
    assert counts(cli, tmp_path / "m.gguf") == expected | {"MXFP4": (1, 0)}


def test_masks_and_bounds_may_be_infinite_and_packed_weights_anything(cli, path):
    infinite, nan = np.array([0, -np.inf], np.float32), np.array([np.nan], np.float32)
    tensors = dict.fromkeys(["h.0.attn.causal_mask", "observer.max_val", "q.input_min", "best_loss"], infinite)
    tensors |= {"a.weight": nan, "a.weight.quant_state.bitsandbytes__nf4": np.zeros(1, np.uint8)}
    save_file({name: array.copy() for name, array in tensors.items()}, path)
    assert "usual for a mask" in cli("verify", path).stderr
    save_file({"mask": nan, "mask_decoder.weight": infinite, "amax": infinite.copy()}, path)
    assert counts(cli, path) == {"mask": (1, 0), "mask_decoder.weight": (0, 1), "amax": (0, 1)}


def test_a_nan_in_a_file_that_matches_its_hash_is_blamed_on_its_maker(cli, path):
    save_file({"w\x1b[2J": np.array([np.nan], np.float16)}, path)
    path.with_suffix(".sha256").write_text(sha256(path))
    printed = cli("verify", path, status=1).stdout
    assert "saved like that" in printed
    assert "\x1b" not in printed


def test_a_zip_is_checked_against_its_own_crcs_if_it_has_any(cli, tmp_path):
    torch = pytest.importorskip("torch")
    path, tensors = tmp_path / "m.pt", {"a": torch.ones(3_000_001), "b": torch.full((9,), 2.0), "c": torch.zeros(0)}
    torch.save(tensors, path)
    assert checks(cli, path) == ["its own CRC-32s"]
    flip(path, 9_000_000)
    flip(path, path.read_bytes().index(tensors["b"].numpy().tobytes()))
    assert [(entry["tensor"], "CRC-32" in entry["message"]) for entry in damage(cli, path)] == [
        ("a", True),
        ("b", True),
    ]

    torch.save(tensors, path, _use_new_zipfile_serialization=False)
    assert NOTHING in cli("verify", path).stdout
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensors, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert NOTHING in cli("verify", path).stdout


@pytest.mark.parametrize("zipped", [True, False])
def test_a_view_counts_only_its_own_values(cli, tmp_path, zipped):
    torch = pytest.importorskip("torch")
    whole = torch.zeros(1100, 1001)
    whole[:, 1::2] = torch.nan
    views = {"even": whole[:, ::2], "turned": whole.T, "rows": whole[5:900:3, 1:8], "spread": whole[0, 1].expand(4)}
    torch.save(views, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    expected = {name: (views[name].isnan().sum(), 0) for name in ("turned", "rows")}
    assert counts(cli, tmp_path / "m.pt") == expected | {"spread": (1, 0)}
