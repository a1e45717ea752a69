"""What loads and what is refused, with files that the formats' own packages write and read."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import shutil
import struct
import tarfile

import gguf
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value
from safetensors.numpy import save, save_file
from support.command import digest, digests, loaded, noise

FIRST, SECOND = {"a.weight": noise(3, 5, seed=1)}, {"b.weight": noise(70, 9, seed=2)}
BOTH = FIRST | SECOND
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
TORCH_DTYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64
    float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2""".split()  # noqa: SIM905


@pytest.fixture
def load(cli):
    return lambda source, *flags: cli.json("load", source, "--device", "cpu", "--digest", *flags)


@pytest.fixture
def refusal(cli, tmp_path):
    """The message, without the folder's name, which holds the test's."""
    return lambda source, *flags: cli.error("inspect", source, *flags).replace(str(tmp_path), "")


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else save(content))
    return path


def write_index(folder, owners, encoding="utf-8", metadata=None):
    text = json.dumps({"metadata": metadata or {}, "weight_map": owners}, indent=2, ensure_ascii=False)
    return put(folder / INDEX, text.replace("\n", "\r\n").encode(encoding))


def write_shards(folder, first=FIRST, second=SECOND):
    put(folder / SHARDS[0], first)
    put(folder / SHARDS[1], second)
    return write_index(folder, {"a.weight": SHARDS[0], "b.weight": SHARDS[1]})


def write_gguf(path, tensors, prepare=lambda writer: None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def table(report):
    return {tensor["name"]: (tensor["dtype"], tensor["shape"], tensor["xxh3"]) for tensor in report["tensors"]}


def raw(tensor):
    return tensor.contiguous().view(torch.uint8).numpy()


def test_every_safetensors_dtype_reads_as_the_package_reads_it(load, tmp_path):
    tensors = {
        name: torch.from_numpy(noise(3, 8, seed=seed)).view(torch.uint8).view(getattr(torch, name))
        for seed, name in enumerate(TORCH_DTYPES)
    }
    content = safetensors.torch.save(tensors)
    wanted = {
        name: (entry["dtype"], entry["shape"], digest(np.frombuffer(entry["data"], np.uint8)))
        for name, entry in safetensors.deserialize(content)
    }
    assert len({dtype for dtype, _, _ in wanted.values()}) == len(TORCH_DTYPES)
    assert table(load(put(tmp_path / "all.safetensors", content))) == wanted


@pytest.mark.parametrize("dtype", ["F6_E2M3", "F6_E3M2"])
def test_six_bit_floats_have_the_size_that_the_package_demands(load, tmp_path, dtype):
    header = json.dumps({"w": {"dtype": dtype, "shape": [2, 6], "data_offsets": [0, 9]}}).encode()
    content = struct.pack("<Q", len(header)) + header + bytes(range(9))
    ((_, entry),) = safetensors.deserialize(content)
    assert loaded(load(put(tmp_path / "w", content))) == {"w": digest(np.frombuffer(entry["data"], np.uint8))}


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_every_ggml_type_reads_as_the_package_reads_it(load, tmp_path, alignment):
    def add_all(writer):
        writer.add_custom_alignment(alignment)
        # The package still gives Q8_1, which no published file holds, the size that ggml has since dropped.
        for kind in set(Type) - {Type.Q8_1}:
            row = 3 * gguf.GGML_QUANT_SIZES[kind][1]
            blocks = np.random.default_rng(kind).integers(0, 256, (2, 5, row), dtype=np.uint8)
            writer.add_tensor(kind.name, blocks, raw_dtype=kind)

    path = write_gguf(tmp_path / "all.gguf", {}, add_all)
    wanted = {
        tensor.name: (tensor.tensor_type.name, tensor.shape[::-1].tolist(), digest(tensor.data))
        for tensor in gguf.GGUFReader(path).tensors
    }
    report = load(path)
    assert (table(report), report["warnings"]) == (wanted, [])
    assert len(wanted) > 30


def test_gguf_metadata_keeps_each_type_alone_and_in_arrays(cli, tmp_path):
    values = {Value.FLOAT32: -1.5, Value.FLOAT64: 1e-300, Value.BOOL: True, Value.STRING: "模型\n"}
    for bits in (8, 16, 32, 64):
        values |= {Value[f"UINT{bits}"]: 2**bits - 1, Value[f"INT{bits}"]: -(2 ** (bits - 1))}

    def add_all(writer):
        for kind, value in values.items():
            writer.add_key_value(kind.name, value, kind)
            writer.add_key_value(f"{kind.name}s", [value] * 3, Value.ARRAY, kind)

    path = write_gguf(tmp_path / "m.gguf", FIRST, add_all)
    fields = gguf.GGUFReader(path).fields
    wanted = {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
    assert cli.json("inspect", path)["metadata"] == wanted


def test_a_big_endian_gguf_file_is_refused_by_name(refusal, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"w": noise(4)}, endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in refusal(path)


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "m.gguf", BOTH, split_max_tensors=1, small_first_shard=True)
    return sorted(tmp_path.glob("m-*-of-00003.gguf"))


def test_a_split_gguf_model_loads_from_any_part_or_its_folder(load, parts, tmp_path):
    for source in [*parts, tmp_path]:
        report = load(source)
        assert (loaded(report), report["warnings"]) == (digests(BOTH), [])
        assert (report["metadata"]["general.architecture"], report["metadata"]["split.no"]) == ("llama", 0)


def test_a_gguf_part_that_is_missing_renamed_or_foreign_is_refused(refusal, parts, tmp_path):
    assert "part 2 of a model in 3 parts" in refusal(shutil.copy(parts[1], tmp_path / "renamed.gguf"))
    parts[2].unlink()
    assert "m-00003-of-00003.gguf is missing" in refusal(parts[0])
    shutil.copy(parts[1], parts[2])
    assert "is not part 3 of 3" in refusal(parts[0])
    write_gguf(tmp_path / "other" / "m.gguf", {name: noise(2) for name in "xyz"}, split_max_tensors=1)
    shutil.copy(tmp_path / "other" / parts[2].name, parts[2])
    assert "belongs to another" in refusal(parts[0])


@pytest.mark.parametrize("to", ["F32", "F16", "BF16"])
def test_conversion_gives_the_bits_that_pytorch_gives(load, tmp_path, to):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    near_ties = (torch.arange(-(2**19), 2**19) * 4096 + torch.tensor([[-1], [0], [1]])).to(torch.int32)
    tensors = {"f16": halves.view(torch.half), "bf16": halves.view(torch.bfloat16), "f32": near_ties.view(torch.float)}
    tensors = {name: tensor[~tensor.isnan()] for name, tensor in tensors.items()}
    report = load(put(tmp_path / "m", safetensors.torch.save(tensors)), "--dtype", to)
    dtype = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[to]
    assert loaded(report) == {name: digest(raw(tensor.to(dtype))) for name, tensor in tensors.items()}


def test_a_dtype_leaves_fp8_and_its_scales_alone(load, tmp_path):
    tensors = {
        "l.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
        "l.scale_weight": torch.ones(1),
        "l.bias": torch.ones(2),
    }
    report = load(put(tmp_path / "m", safetensors.torch.save(tensors)), "--dtype", "BF16")
    assert loaded(report, "dtype") == {"l.weight": "F8_E4M3", "l.scale_weight": "F32", "l.bias": "BF16"}


@pytest.mark.parametrize(
    "name", ["MODEL.SAFETENSORS", "模型 (1) 100% #?.safetensors", "wrong.gguf", "model.bin", "download"]
)
def test_a_file_is_known_by_its_content_under_any_name(load, tmp_path, name):
    path = put(tmp_path / "модель" / name, BOTH)
    path.chmod(0o444)
    path.parent.chmod(0o555)
    assert loaded(load(path)) == loaded(load(path.parent)) == digests(BOTH)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_an_index_from_a_windows_editor_loads(load, tmp_path, encoding):
    put(tmp_path / "größe" / "模型😀.safetensors", FIRST)
    put(tmp_path / "second.safetensors", SECOND)
    write_index(tmp_path, {"a.weight": "größe\\模型😀.safetensors", "b.weight": ".\\Second.SafeTensors"}, encoding)
    report = load(tmp_path)
    assert loaded(report) == digests(BOTH)
    assert "another letter case" in report["warnings"][0]


def test_the_index_says_which_shard_owns_a_tensor(load, tmp_path):
    extra = {"unlisted": noise(2)}
    index = write_shards(tmp_path, FIRST | {"b.weight": noise(4)}, SECOND | {"a.weight": noise(4)} | extra)
    report = load(index)
    assert loaded(report) == digests(BOTH | extra)
    assert ["another shard" in warning for warning in report["warnings"]] == [True, True, False]


def test_shards_load_without_their_index_only_if_all_are_there(load, refusal, tmp_path):
    write_shards(tmp_path).unlink()
    whole, one = load(tmp_path), load(tmp_path / SHARDS[1])
    assert (loaded(whole), loaded(one)) == (digests(BOTH), digests(SECOND))
    assert "has no index" in whole["warnings"][0]
    assert "one shard of several" in one["warnings"][0]
    put(tmp_path / SHARDS[0], BOTH)
    assert '"b.weight" is in both' in refusal(tmp_path)
    (tmp_path / SHARDS[0]).rename(tmp_path / f"{SHARDS[0]}.part")
    assert f"{SHARDS[0]} is missing" in refusal(tmp_path)


def write_stamped(folder, stamps, index=None):
    """A shard for each table of metadata."""
    owners = {f"w{i}": f"model-{i + 1:05}-of-{len(stamps):05}.safetensors" for i in range(len(stamps))}
    for (name, file), stamp in zip(owners.items(), stamps, strict=True):
        save_file({name: noise(4)}, folder / file, stamp)
    return write_index(folder, owners, metadata=index)


OURS, OTHERS = {"tensorlift.save_id": "a" * 32}, {"tensorlift.save_id": "b" * 32}


def test_shards_load_together_only_under_one_save_id(load, refusal, tmp_path):
    for first, second, index in [(OURS, OTHERS, OURS), (OURS, OURS, OTHERS), (OURS, None, OURS), (None, None, OURS)]:
        assert "different saves" in refusal(write_stamped(tmp_path, [first, second], index))
    write_stamped(tmp_path, [OURS, OTHERS]).unlink()
    assert "save IDs differ" in refusal(tmp_path)
    write_stamped(tmp_path, [OURS | {"k": "v"}] * 2, OURS)
    assert load(tmp_path)["metadata"] == load(tmp_path / SHARDS[1])["metadata"] == {"k": "v"}


@pytest.mark.parametrize(("key", "values"), [("step", "12"), ("global_step_count", "123"), ("run", "aab"), ("x", "ab")])
def test_shards_whose_metadata_disagrees_are_refused(refusal, tmp_path, key, values):
    assert f'disagrees on "{key}"' in refusal(write_stamped(tmp_path, [{key: value} for value in values]))


@pytest.mark.parametrize(
    "stamps",
    [
        [{"shard": "1", "sha256": "ab"}, {"shard": "2", "sha256": "cd"}],
        [{"format": "pt", "step": "1"}, {"format": "mlx"}],
        [{"quantized": '["w0"]'}, {"quantized": '["w1"]'}],
        [{"x": "a"}, {"x": "b"}, {"x": "c"}],
    ],
)
def test_metadata_that_describes_each_shard_may_differ(load, tmp_path, stamps):
    assert len(loaded(load(write_stamped(tmp_path, stamps)))) == len(stamps)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_shards_from_pytorchs_distributed_checkpoint_load(load, tmp_path):
    from torch.distributed import checkpoint

    writer = checkpoint.HuggingFaceStorageWriter(str(tmp_path), {"a.weight": 1, "b.weight": 2})
    checkpoint.save(
        {name: torch.from_numpy(array) for name, array in BOTH.items()}, storage_writer=writer, no_dist=True
    )
    assert (tmp_path / SHARDS[1]).exists()
    assert loaded(load(tmp_path)) == digests(BOTH)


def test_a_wrong_total_size_counts_only_with_a_second_sign(load, refusal, tmp_path):
    owners, total = {"a.weight": SHARDS[0], "b.weight": SHARDS[1]}, sum(array.nbytes for array in BOTH.values())
    write_shards(tmp_path)
    for wrong in 2 * total, total - 0.5, str(total), None, -1, 10**30:
        assert loaded(load(write_index(tmp_path, owners, metadata={"total_size": wrong}))) == digests(BOTH)

    write_index(tmp_path, owners, metadata={"total_size": total})
    put(tmp_path / SHARDS[0], {"a.weight": np.ones((3, 5), np.float16)})
    assert "32-bit and 16-bit" in refusal(tmp_path)
    put(tmp_path / SHARDS[0], BOTH)
    assert 'holds tensor "b.weight"' in refusal(tmp_path)


def test_an_overlay_replaces_a_tensor_that_its_shard_still_holds(load, tmp_path):
    newer = {"b.weight": noise(70, 9, seed=3)}
    put(tmp_path / SHARDS[0], BOTH)
    put(tmp_path / "overlay.safetensors", newer)
    write_index(tmp_path, {"a.weight": SHARDS[0], "b.weight": "overlay.safetensors"}, metadata={"total_size": 2580})
    assert loaded(load(tmp_path)) == digests(FIRST | newer)


def test_a_configuration_may_name_the_weights(load, refusal, tmp_path):
    put(tmp_path / "model.safetensors", FIRST)
    put(tmp_path / "tuned" / "best.safetensors", SECOND)
    for config, wanted in [(b'{"transformers_weights": "tuned/best.safetensors"}', SECOND), (b"{not JSON", FIRST)]:
        put(tmp_path / "config.json", config)
        assert loaded(load(tmp_path)) == digests(wanted)
    put(tmp_path / "config.json", b'{"transformers_weights": "absent.safetensors"}')
    assert "absent.safetensors" in refusal(tmp_path)
    put(tmp_path / "tuned" / "config.json", b'{"transformers_weights": "../model.safetensors"}')
    assert "no file inside its folder" in refusal(tmp_path / "tuned")


def test_a_projector_is_known_under_any_name_and_loads_only_when_named(load, refusal, tmp_path):
    path = write_gguf(tmp_path / "vision.gguf", FIRST, lambda writer: writer.add_type(gguf.GGUFType.MMPROJ))
    assert "is a projector" in refusal(tmp_path)
    assert loaded(load(path)) == loaded(load(tmp_path, "--variant", "vision")) == digests(FIRST)


def test_a_single_file_hides_shards_of_the_same_name_with_a_warning(load, tmp_path):
    write_shards(tmp_path)
    put(tmp_path / "model.safetensors", FIRST)
    report = load(tmp_path)
    assert loaded(report) == digests(FIRST)
    assert "which are ignored" in report["warnings"][0]


def test_a_hub_cache_folder_gives_its_main_revision_through_the_links(load, refusal, tmp_path):
    root = tmp_path / "models--org--name"
    write_shards(root / "snapshots" / "bbb")
    (root / "blobs").mkdir()
    for number, path in enumerate(list((root / "snapshots" / "bbb").iterdir())):
        path.rename(root / "blobs" / str(number))
        path.symlink_to(f"../../blobs/{number}")
    assert loaded(load(root)) == loaded(load(root / "snapshots" / "bbb" / INDEX)) == digests(BOTH)

    put(root / "snapshots" / "aaa" / "model.safetensors", FIRST)
    assert "2 revisions" in refusal(root)
    put(root / "refs" / "main", b"bbb\n")
    assert loaded(load(root)) == digests(BOTH)
    (root / "snapshots" / "bbb" / SHARDS[1]).resolve().unlink()
    assert f"{SHARDS[1]} is missing" in refusal(root)
    shutil.rmtree(root / "snapshots" / "bbb")
    assert "lacks the revision that main names" in refusal(root)


def test_a_quantisation_is_chosen_by_name_even_in_a_folder_of_its_own(load, refusal, tmp_path):
    write_gguf(tmp_path / "m-Q4_K_M.gguf", FIRST)
    write_gguf(tmp_path / "m-Q8_0.gguf", SECOND)
    write_gguf(tmp_path / "BF16" / "m-BF16.gguf", BOTH, split_max_tensors=1)
    assert "m-Q4_K_M.gguf, m-Q8_0.gguf" in refusal(tmp_path)
    assert loaded(load(tmp_path, "--variant", "q8_0")) == digests(SECOND)
    assert loaded(load(tmp_path, "--variant", "BF16")) == digests(BOTH)


@pytest.fixture(scope="module")
def saved_pipeline(tmp_path_factory):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        block_out_channels=[8], norm_num_groups=4, down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"]
    )
    vqvae = diffusers.VQModel(block_out_channels=[8], norm_num_groups=4)
    folder = tmp_path_factory.mktemp("pipeline")
    diffusers.LDMPipeline(vqvae, unet, diffusers.DDIMScheduler()).save_pretrained(folder, max_shard_size="20KB")
    half = {name: tensor.half() for name, tensor in unet.state_dict().items()}
    unet.save_pretrained(folder / "unet", variant="fp16", max_shard_size="20KB")
    for path in (folder / "unet").glob("*fp16*.safetensors"):
        safetensors.torch.save_file({name: half[name] for name in safetensors.torch.load_file(path)}, path)
    return folder, {"unet": unet.state_dict(), "vqvae": vqvae.state_dict()}, half


def prefixed(components):
    return {
        f"{part}.{name}": digest(tensor) for part, tensors in components.items() for name, tensor in tensors.items()
    }


def test_a_pipeline_loads_each_component_under_its_name(load, saved_pipeline, tmp_path):
    original, components, half = saved_pipeline
    folder = shutil.copytree(original, tmp_path / "pipeline")
    put(folder / "all_in_one.safetensors", FIRST)
    put(folder / "unlisted_vae" / "diffusion_pytorch_model.safetensors", FIRST)
    plain, mixed = load(folder), load(folder, "--variant", "fp16")
    assert (loaded(plain), plain["warnings"]) == (prefixed(components), [])
    assert loaded(mixed) == prefixed(components | {"unet": half})
    assert 'has no variant "fp16"' in mixed["warnings"][0]
    assert loaded(load(folder / "unet", "--variant", "fp16")) == digests(half)


def test_a_pipeline_with_something_missing_says_what(load, refusal, saved_pipeline, tmp_path):
    folder = shutil.copytree(saved_pipeline[0], tmp_path / "pipeline")
    assert 'the variant "int8"' in refusal(folder, "--variant", "int8")
    for path in (folder / "vqvae").glob("diffusion_pytorch_model*"):
        path.unlink()
    assert "vqvae/ holds no safetensors" in refusal(folder)
    torch.save({"w": torch.ones(2)}, folder / "vqvae" / "diffusion_pytorch_model.bin")
    assert "vqvae.w" in loaded(load(folder))
    shutil.rmtree(folder / "vqvae")
    assert "lacks the folder of its component vqvae" in refusal(folder)
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"vqvae": [None, None]}))
    shutil.rmtree(folder / "scheduler")
    assert loaded(load(folder)) == prefixed({"unet": saved_pipeline[1]["unet"]})


def test_a_download_that_was_resumed_from_the_start_is_refused(refusal, tmp_path):
    for whole in save(BOTH), write_gguf(tmp_path / "m.gguf", BOTH).read_bytes():
        assert "starts over" in refusal(put(tmp_path / "m", whole[:1001] + whole))


def test_surplus_bytes_are_refused_wherever_they_were_added(refusal, tmp_path):
    for whole in save(BOTH), write_gguf(tmp_path / "m.gguf", BOTH).read_bytes():
        for longer in whole + b"\n", whole + bytes(32), whole + whole, whole[:1500] + whole[1400:]:
            message = refusal(put(tmp_path / "m", longer))
            assert f"{len(longer) - len(whole)} surplus bytes" in message
            assert f"truncate it to {len(whole)} bytes" in message


def test_gguf_may_pad_its_last_tensor_or_not(load, tmp_path):
    whole = write_gguf(tmp_path / "m.gguf", BOTH).read_bytes()
    padding = -SECOND["b.weight"].nbytes % 32
    assert padding
    assert loaded(load(tmp_path / "m.gguf")) == loaded(load(put(tmp_path / "m", whole[:-padding]))) == digests(BOTH)


def test_two_values_for_one_gguf_key_are_refused(load, refusal, tmp_path):
    def add_both(writer):
        writer.add_uint32("key.a", 0x41414141)
        writer.add_uint32("key.b", 0x42424242)

    twice = write_gguf(tmp_path / "m.gguf", FIRST, add_both).read_bytes().replace(b"key.b", b"key.a")
    assert 'two values for metadata "key.a"' in refusal(put(tmp_path / "m", twice))
    assert load(put(tmp_path / "m", twice.replace(b"BBBB", b"AAAA")))["metadata"]["key.a"] == 0x41414141


def test_a_file_that_was_copied_as_text_is_refused(refusal, tmp_path):
    assert "copied as text" in refusal(put(tmp_path / "m", save({"w": noise(100, 100)}).replace(b"\n", b"\r\n")))


def test_a_file_that_a_downloader_still_works_on_is_refused(load, refusal, tmp_path):
    path = put(tmp_path / "model.safetensors.part", BOTH)
    assert "unfinished download" in refusal(tmp_path)
    assert "unfinished download" in refusal(path)
    path = path.rename(tmp_path / "model.safetensors.tmp")
    assert loaded(load(path)) == digests(BOTH)
    path = path.rename(tmp_path / "model.safetensors")
    put(tmp_path / "model.safetensors.aria2", b"\0\1")
    assert "aria2" in refusal(path)


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def write_tar(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.safetensors"))


OTHER_FILES = {
    "gzip": lambda: gzip.compress(save(BOTH), mtime=0),
    "bzip2": lambda: bz2.compress(save(BOTH)),
    "xz": lambda: lzma.compress(save(BOTH)),
    "tar archive": lambda: written(write_tar),
    "Python pickle": lambda: pickle.dumps({"w": [1.0] * 9}),
    ".npy": lambda: written(lambda buffer: np.save(buffer, noise(9))),
    ".npz": lambda: written(lambda buffer: np.savez(buffer, w=noise(9))),
    "zeros": lambda: bytes(1 << 20),
    "later part": lambda: save(BOTH)[1000:],
    "is damaged": lambda: save(BOTH).decode("latin-1").encode("utf-8"),
}


@pytest.mark.parametrize("kind", OTHER_FILES)
def test_what_is_no_checkpoint_is_refused_with_its_kind(refusal, tmp_path, kind):
    assert kind in refusal(put(tmp_path / "model.safetensors", OTHER_FILES[kind]()))


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_is_never_run(refusal, tmp_path, protocol):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    put(tmp_path / "pytorch_model.bin", pickle.dumps(Marker(), protocol))
    assert "pickle" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_long_header_with_odd_names_reads_as_the_package_wrote_it(load, tmp_path):
    tensors = {f'{i}."\\\t\x7f é模😀': np.full(i % 3, i, np.int16) for i in range(5000)}
    metadata = {"": "", "notes": "x\0\n" * 100_000}
    save_file(tensors, tmp_path / "m", metadata)
    report = load(tmp_path / "m")
    assert (loaded(report), report["metadata"], report["warnings"]) == (digests(tensors), metadata, [])
