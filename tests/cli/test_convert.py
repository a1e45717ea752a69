"""`tensorlift convert`. Expected bytes come from NumPy and the safetensors and gguf packages."""

import json
import os
import signal
import sys
import time

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save, save_file
from support.command import noise, write_hollow

posix = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and mounts")


@pytest.fixture
def tight(cli):
    """With buffers so small that most tensors are cut."""
    return cli.having(TENSORLIFT_STAGING="2MiB", TENSORLIFT_CHUNK_SIZE="1MiB")


@pytest.fixture
def folder(tmp_path, model):
    path = tmp_path / "source"
    path.mkdir()
    (path / "model.safetensors").write_bytes(model.path.read_bytes())
    (path / "config.json").write_text('{"dtype": "float32"}')
    return path


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def halved(tensors):
    return {name: array.astype(np.float16) if array.dtype.kind == "f" else array for name, array in tensors.items()}


def test_a_cast_gives_the_file_that_the_package_would_write(tight, model, tmp_path):
    report = tight.json("convert", model.path, tmp_path / "out.safetensors", "--dtype", "fp16")
    assert (tmp_path / "out.safetensors").read_bytes() == save(halved(model.tensors), {"format": "pt"})
    assert report.pop("seconds") > 0
    assert report == {
        "tensors": len(model.tensors),
        "bytes": sum(array.nbytes for array in halved(model.tensors).values()),
        "source_bytes": model.bytes,
        "stored_bytes": (tmp_path / "out.safetensors").stat().st_size,
        "files": [str(tmp_path / "out.safetensors")],
        "warnings": [],
    }


def test_tensors_of_any_shape_are_cut_and_joined_again(tight, tmp_path):
    shapes = [(300_007,), (3, 100_003), (100_003, 3), (7, 11, 13, 17, 19), (1, 2, 1, 99_991, 1), (2,) * 18, (0, 9), ()]
    tensors = {f"t{i}": noise(*shape, seed=i) for i, shape in enumerate(shapes)}
    tensors |= {"bytes": (noise(333, 1001) * 50).astype(np.int8)} | {f"tiny{i}": noise(1, seed=i) for i in range(2500)}
    save_file(tensors, tmp_path / "in.safetensors")
    tight("convert", tmp_path / "in.safetensors", tmp_path / "out.safetensors", "--dtype", "F16")
    assert (tmp_path / "out.safetensors").read_bytes() == save(halved(tensors), {"format": "pt"})


def test_shards_merge_into_the_original(cli, model, tmp_path):
    cli("convert", model.path, tmp_path / "shards", "--shard-size", "1MB")
    index = json.loads((tmp_path / "shards/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) == 3
    for name, shard in index.items():
        assert load_file(tmp_path / "shards" / shard)[name].tobytes() == model.tensors[name].tobytes()
    cli("convert", tmp_path / "shards", tmp_path / "merged.safetensors")
    assert (tmp_path / "merged.safetensors").read_bytes() == model.path.read_bytes()


def test_only_keeps_what_matches(cli, model, tmp_path):
    cli("convert", model.path, tmp_path / "out.safetensors", "--only", "unet.down.*", "--only", "vae.scale")
    assert load_file(tmp_path / "out.safetensors").keys() == {"unet.down.weight", "unet.down.bias", "vae.scale"}
    assert 'no tensor matches "unet"' in cli.error("convert", model.path, tmp_path / "none", "--only", "unet")


def test_metadata_carries_over_except_digests_of_the_old_bytes(cli, tmp_path):
    save_file({"a": noise(3)}, tmp_path / "in.safetensors", {"note": 'é"\n', "modelspec.hash_sha256": "0x12"})
    cli("convert", tmp_path / "in.safetensors", tmp_path / "out.safetensors", "--dtype", "F16")
    with safe_open(tmp_path / "out.safetensors", "np") as file:
        assert file.metadata() == {"note": 'é"\n', "format": "pt"}


def write_gguf(path, quantised):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(2)
    writer.add_token_list(["a", "b"])
    writer.add_tensor("plain", noise(4, 64))
    if quantised:
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor("packed", gguf.quantize(noise(4, 64), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_gguf_converts_if_its_types_are_plain(cli, tmp_path):
    done = cli("convert", write_gguf(tmp_path / "plain.gguf", False), tmp_path / "out.safetensors")
    assert "tokenizer.ggml.tokens" in done.stderr
    with safe_open(tmp_path / "out.safetensors", "np") as file:
        assert np.array_equal(file.get_tensor("plain"), noise(4, 64))
        assert file.metadata() == {"format": "pt", "general.architecture": "llama", "llama.block_count": "2"}
    assert '"packed" is Q8_0' in cli.error("convert", write_gguf(tmp_path / "q.gguf", True), tmp_path / "q")
    assert not (tmp_path / "q").exists()


def test_a_folder_carries_what_the_model_needs_and_no_other_weights(cli, folder, tmp_path):
    needed = ["tokenizer.model.v3", "merges.txt", "LICENSE", "modules.json", "2_Dense/model.safetensors"]
    others = ["pytorch_model.bin", "model.fp16.safetensors", "onnx/config.json", "optimizer.pt", "holiday.mp4"]
    for name in [*needed, *others, ".git/config", "pytorch_model.bin.index.json"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (folder / "__init__.py").touch()
    (folder / "tokenizer.json").write_bytes(noise(4_500_000).tobytes())
    report = cli.json("convert", folder, tmp_path / "out")
    kept = [*needed, "__init__.py", "tokenizer.json", "config.json", "model.safetensors"]
    assert contents(tmp_path / "out") == {name: (folder / name).read_bytes() for name in kept}
    assert report["files"] == sorted(f"{tmp_path / 'out'}/{name}" for name in kept)
    assert all(name.split("/")[0] in report["warnings"][0] for name in others)


def test_the_config_follows_a_cast_and_keeps_every_other_byte(cli, folder, tmp_path):
    config = """{ "note": "\\"dtype\\": \\"float32\\" {", "limit": [0.0, Infinity], "torch_dtype" :\r\n"%s",
      "quantization_config": {"inner": {}, "dtype": "float32"}, "text_config": {"dtype": "%s"}, "x": {"dtype": "int8"},
      "transformers_weights": %s}"""
    (folder / "config.json").write_text(config.replace("Infinity", "1") % ("float32", "float16", '"w.safetensors"'))
    (folder / "model.safetensors").rename(folder / "w.safetensors")
    cli("convert", folder, tmp_path / "named", "--dtype", "BF16")
    expected = config % ("bfloat16", "bfloat16", "null")
    assert (tmp_path / "named/config.json").read_bytes() == expected.replace("Infinity", "1").encode()

    unnamed = expected.replace("transformers_weights", "other")
    (tmp_path / "named/config.json").write_bytes(unnamed.encode())
    cli("convert", tmp_path / "named", tmp_path / "half", "--dtype", "F16")
    assert (tmp_path / "half/config.json").read_bytes() == unnamed.replace("bfloat16", "float16").encode()


def test_a_snapshot_of_the_hubs_cache_becomes_plain_files(cli, folder, tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots/abc"
    snapshot.mkdir(parents=True)
    folder.rename(snapshot.parents[1] / "blobs")
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    assert "tokenizer.json" in cli("convert", snapshot.parents[1], tmp_path / "out").stderr
    assert contents(tmp_path / "out") == contents(snapshot.parents[1] / "blobs")
    assert not (tmp_path / "out/config.json").is_symlink()


@pytest.mark.parametrize(
    "name", ["source", "source/model.safetensors", "source/config.json/", ".", "link", "old.safetensors"]
)
def test_nothing_is_replaced(cli, folder, tmp_path, name):
    (tmp_path / "link").symlink_to("nowhere")
    (tmp_path / "old.safetensors.index.json").write_text("{}")
    before = contents(tmp_path)
    assert "exists" in cli.error("convert", folder, f"{tmp_path}/{name}", "--dtype", "F16")
    assert contents(tmp_path) == before
    assert sorted(os.listdir(tmp_path)) == ["link", "old.safetensors.index.json", "source"]


@pytest.mark.parametrize("exists", [False, True])
def test_the_destination_may_be_inside_the_source(cli, folder, exists):
    before = contents(folder)
    if exists:
        (folder / "copy").mkdir()
    cli("convert", "..", ".", cwd=folder / "copy") if exists else cli("convert", ".", "copy/", cwd=folder)
    assert contents(folder) == before | {f"copy/{name}": data for name, data in before.items()}
    assert sorted(os.listdir(folder / "copy")) == sorted(before)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["out.gguf"], 1, "another format's extension"),
        (["missing/out"], 1, "its folder does not exist"),
        (["s3://bucket/out"], 1, "cannot save to a URL"),
        (["out", "--dtype", "F8_E4M3"], 2, "F32, F16 or BF16"),
        (["out", "--shard-size", "5"], 2, "with its unit"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(cli, model, tmp_path, words, status, message):
    assert message in cli("convert", model.path, *words, status=status, cwd=tmp_path).stderr
    assert os.listdir(tmp_path) == []


@posix
@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_full_disk_names_the_destination_and_leaves_nothing(cli, folder, tmp_path, name):
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f'mount -t tmpfs -o size=1m none {disk} && {{ "$@"; code=$?; ls -A {disk}; exit $code; }}'
    message = cli.inside("unshare", "-rm", "sh", "-c", script, "sh").error("convert", folder, disk / name)
    assert "No space left" in message
    assert str(disk / name) in message


def start_writing(command, tmp_path, name):
    """A conversion that has begun to write, and is paused."""
    source = write_hollow(tmp_path / "in.safetensors", {"large": 1 << 30})
    process = command.start("convert", source, tmp_path / name)
    while process.poll() is None:
        with open(f"/proc/{process.pid}/io") as counts:
            if int(counts.read().split()[3]) > 1 << 20:
                process.send_signal(signal.SIGSTOP)
                return process
        time.sleep(0.001)
    raise AssertionError(process.communicate())


@posix
@pytest.mark.parametrize("name", ["out", "out.safetensors"])
@pytest.mark.parametrize("number", [signal.SIGINT, 9])
def test_a_stopped_conversion_leaves_no_result_and_can_be_repeated(tight, model, tmp_path, name, number):
    with start_writing(tight, tmp_path, name) as process:
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
    assert process.returncode == -number
    assert not (tmp_path / name).exists()
    tight("convert", model.path, tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["in.safetensors", name]


@posix
def test_one_large_tensor_takes_bounded_memory(cli, tmp_path, sanitizers):
    if sanitizers:
        pytest.skip("a sanitizer's memory would count")
    source = write_hollow(tmp_path / "in.safetensors", {"large": 400 << 20})
    script = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    measured = type(cli)(cli.path, cli.environment, (sys.executable, "-c", script))
    peak = int(measured("convert", source, tmp_path / "out.safetensors").stdout.split()[-1]) << 10
    assert (tmp_path / "out.safetensors").stat().st_size > 400 << 20
    (tmp_path / "out.safetensors").unlink()
    assert peak < 256 << 20


def test_a_tlpack_loads_onto_a_gpu_as_its_original(gpu, model, tmp_path):
    gpu("convert", model.path, tmp_path / "m.tlpack")
    reports = [gpu.json("load", path, "--device", "cuda:0", "--digest") for path in (model.path, tmp_path / "m.tlpack")]
    assert reports[0]["tensors"] == reports[1]["tensors"]
    assert gpu.json("inspect", tmp_path / "m.tlpack")["original_bytes"] == model.path.stat().st_size
