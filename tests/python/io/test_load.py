import pickle
import sys
import warnings

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from support.tensors import assert_same, bits, every_dtype, noise, write_raw

import tensorlift

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def test_every_dtype_loads_as_the_safetensors_package_reads_it(write, device):
    path = write({**every_dtype(), "scalar": torch.tensor(3.5), "empty": torch.zeros(0, 4), "名前": noise((7,))})
    assert_same(tensorlift.load(path, device), safetensors.torch.load_file(path), device)


def test_each_tensor_owns_exactly_its_memory(write, device):
    path = write({f"t{i}": noise((i + 1, 3), seed=i) for i in range(20)})
    loaded = tensorlift.load(path, device)
    path.write_bytes(b"")
    for name, tensor in loaded.items():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert_same({name: tensor}, {name: noise(tensor.shape, seed=int(name[1:]))}, device)


def test_thousands_of_small_tensors_among_large_ones(write, device):
    tensors = {f"t{i}": noise((5_000_001,) if i % 1000 == 7 else (i % 67,), torch.float16, i) for i in range(3000)}
    loaded = tensorlift.load(write(tensors), device)
    assert torch.equal(bits(torch.cat([loaded[name] for name in tensors])), bits(torch.cat(list(tensors.values()))))


def test_tensors_come_in_file_order(write):
    path = write({"z": noise((2,), torch.int64), "a": noise((2,), torch.uint8), "m": noise((2,))})
    with safetensors.safe_open(path, "pt") as reference:
        assert list(tensorlift.load(path)) == reference.offset_keys()


def test_numpy_arrays_equal_the_safetensors_packages(tmp_path):
    types = ["?", "u1", "i1", "i2", "u2", "f2", "i4", "u4", "f4", "c8", "f8", "i8", "u8"]
    arrays = {code: np.arange(24).reshape(2, 3, 4).astype(code) for code in types} | {"scalar": np.array(2.5)}
    safetensors.numpy.save_file(arrays, tmp_path / "a")
    loaded = tensorlift.load(tmp_path / "a", framework="np")
    assert loaded.keys() == arrays.keys()
    for name, array in safetensors.numpy.load_file(tmp_path / "a").items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)
        assert loaded[name].flags.owndata
        assert loaded[name].flags.writeable


def test_numpy_takes_bfloat16_and_fp8_from_ml_dtypes(write):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    values = torch.tensor([0.5, -2.0, 3.0])
    loaded = tensorlift.load(write({"b": values.bfloat16(), "e": values.to(torch.float8_e4m3fn)}), framework="np")
    assert (loaded["b"].dtype, loaded["e"].dtype) == (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)
    assert loaded["b"].astype("f4").tolist() == loaded["e"].astype("f4").tolist() == values.tolist()


def test_numpy_alone_gives_bfloat16_as_raw_bytes(write, python):
    script = """
        import sys
        sys.modules["ml_dtypes"] = sys.modules["torch"] = None
        import tensorlift
        data, kind, shape = tensorlift.load(sys.argv[1], framework="np")["b"]
        print(data.tolist(), kind, shape)
        try:
            tensorlift.load(sys.argv[1])
        except ImportError as error:
            print(error)
    """
    lines = python(script, write({"b": torch.tensor([1.0, -2.0]).bfloat16()})).stdout.splitlines()
    assert lines[0] == "[128, 63, 0, 192] BF16 (2,)"
    assert "framework='np'" in lines[1]


def test_types_that_pytorch_lacks_keep_their_bytes(tmp_path, device):
    stored = {"six": ("F6_E2M3", [2, 8], bytes(range(12))), "odd": ("F4", [2, 3], b"abc")}
    loaded = tensorlift.load(write_raw(tmp_path / "a", stored), device)
    assert [(each.type, each.shape, each.data.shape) for each in loaded.values()] == [
        ("F6_E2M3", (2, 8), (2, 6)),
        ("F4", (2, 3), (3,)),
    ]
    assert [bytes(each.data.flatten().tolist()) for each in loaded.values()] == [bytes(range(12)), b"abc"]


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


@pytest.fixture
def gguf_file(gguf, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_int64("signed", -(2**40))
    writer.add_uint64("unsigned", 2**64 - 1)
    writer.add_float32("real", 0.25)
    writer.add_bool("flag", True)
    writer.add_array("words", ["a", "", "é"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_tensor("norm", np.arange(6, dtype="f4").reshape(2, 3))
    for kind, (elements, size) in gguf.GGML_QUANT_SIZES.items():
        if elements > 1 and kind.name != "Q8_1":  # the package and ggml disagree on its size, and no file holds it
            writer.add_tensor(kind.name, noise((3, 2 * size), torch.uint8, kind.value).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "model.gguf"


def test_every_ggml_type_keeps_its_blocks_type_and_shape(gguf, gguf_file, device):
    loaded = tensorlift.load(gguf_file, device, dtype="bf16")
    assert loaded.pop("norm").dtype == torch.bfloat16
    expected = {tensor.name: tensor for tensor in gguf.GGUFReader(gguf_file).tensors if tensor.name != "norm"}
    assert loaded.keys() == expected.keys()
    for name, (data, kind, shape) in loaded.items():
        assert (kind, shape) == (expected[name].tensor_type.name, tuple(expected[name].shape[::-1]))
        np.testing.assert_array_equal(data.cpu().numpy(), expected[name].data, strict=True)


def test_quantised_tensor_is_sliced_by_whole_blocks(gguf, gguf_file):
    whole = next(tensor.data for tensor in gguf.GGUFReader(gguf_file).tensors if tensor.name == "Q8_0")
    part = tensorlift.load(gguf_file, slices={"Q8_0": np.s_[1:, 32:]}, framework="np")["Q8_0"]
    assert part.shape == (2, 32)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(part)).data, whole[1:, 34:])
    with pytest.raises(ValueError, match="block"):
        tensorlift.load(gguf_file, slices={"Q8_0": np.s_[:, 5:]})


def test_metadata_keeps_its_types(gguf_file, write):
    found = tensorlift.metadata(gguf_file)
    assert found == {
        "general.architecture": "llama",
        "signed": -(2**40),
        "unsigned": 2**64 - 1,
        "real": 0.25,
        "flag": True,
        "words": ["a", "", "é"],
        "nested": [[1, 2], [3]],
    }
    assert found["flag"] is True
    assert tensorlift.metadata(write({"w": noise((1,))}, {"step": "9"})) == {"step": "9"}
    assert tensorlift.metadata(write({"w": noise((1,))})) == {}


def assert_converted(found, source, dtype):
    expected, found = source.to(dtype), found.cpu()
    assert torch.equal(found.isnan(), expected.isnan())
    assert_same({"w": found.masked_fill(found.isnan(), 0)}, {"w": expected.masked_fill(expected.isnan(), 0)})


@pytest.mark.parametrize("wanted", FLOATS, ids=str)
def test_conversion_gives_pytorchs_bits(write, device, wanted):
    tensors = {str(dtype): noise((300_001,), dtype) for dtype in FLOATS}
    for name, tensor in tensorlift.load(write(tensors), device, dtype=wanted).items():
        assert_converted(tensor, tensors[name], wanted)


@pytest.mark.parametrize("spelling", ["F16", "float16", "half", torch.float16, np.float16, np.dtype("f2")], ids=repr)
def test_dtype_is_understood_in_each_spelling(write, spelling):
    assert tensorlift.load(write({"w": torch.ones(2)}), dtype=spelling)["w"].dtype == torch.float16


def test_dtype_leaves_integers_fp8_and_scales_alone(write):
    kept = {"a.weight": noise((4, 4), torch.float8_e4m3fn), "a.weight_scale": torch.ones(1), "ids": torch.arange(3)}
    loaded = tensorlift.load(write({**kept, "b.weight": torch.ones(4)}), dtype=torch.bfloat16)
    assert_same(loaded, {**kept, "b.weight": torch.ones(4).bfloat16()})


@st.composite
def shapes_and_indexes(draw):
    shape = draw(st_numpy.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9))
    index = draw(st_numpy.basic_indices(shape, allow_newaxis=True))
    forwards = [
        slice(item.stop, item.start, -item.step) if isinstance(item, slice) and (item.step or 1) < 0 else item
        for item in (index if isinstance(index, tuple) else [index])
    ]
    return shape, tuple(forwards)


@settings(max_examples=150)
@given(shapes_and_indexes(), st.sampled_from(FLOATS), st.sampled_from(FLOATS))
def test_any_slice_and_dtype_equal_pytorchs(write, device, case, stored, wanted):
    shape, index = case
    tensor = noise(shape, stored)
    loaded = tensorlift.load(write({"w": tensor}), device, dtype=wanted, slices={"w": index})["w"]
    assert_converted(loaded, tensor[index], wanted)


def test_columns_of_a_large_tensor(write, device):
    tensor = noise((3000, 2048))
    loaded = tensorlift.load(write({"w": tensor}), device, slices={"w": np.s_[1::2, 512:1025]})
    assert_same(loaded, {"w": tensor[1::2, 512:1025]}, device)


@pytest.fixture
def parts():
    names = ["text_encoder.a", "text_encoder_2.a", "unet.in.weight", "unet.out.weight", "vae"]
    return {name: noise((4,), seed=seed) for seed, name in enumerate(names)}


def test_only_takes_names_and_patterns(write, parts):
    path = write(parts)
    assert list(tensorlift.load(path, only="unet.*")) == ["unet.in.weight", "unet.out.weight"]
    assert list(tensorlift.load(path, only=("vae", "*_?.a"))) == ["text_encoder_2.a", "vae"]
    assert tensorlift.load(path, only=[]) == {}


def test_rename_replaces_the_longest_prefix(write, parts):
    loaded = tensorlift.load(write(parts), rename={"text_encoder": "te", "unet.": "", "unet.out": "head", "vae": "v"})
    assert_same(
        loaded, dict(zip(["te.a", "text_encoder_2.a", "in.weight", "head.weight", "v"], parts.values(), strict=True))
    )


def test_rename_function_can_leave_tensors_out(write, parts):
    loaded = tensorlift.load(write(parts), rename=lambda name: name.upper() if name == "vae" else None)
    assert_same(loaded, {"VAE": parts["vae"]})


def test_mapping_places_each_part(write, parts, device):
    loaded = tensorlift.load(write(parts), {"": device, "text_encoder": "cpu", "unet.out": torch.device("cpu")})
    assert [tensor.device.type for tensor in loaded.values()] == ["cpu", device, device, "cpu", device]
    assert_same({name: tensor.cpu() for name, tensor in loaded.items()}, parts)


def test_auto_takes_a_gpu_only_if_pytorch_has_one(write, parts):
    assert_same(tensorlift.load(write(parts), "auto"), parts, "cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"only": "nothing*"}, ValueError, "nothing"),
        ({"only": [1]}, TypeError, "string"),
        ({"dtype": torch.int8}, ValueError, "bfloat16"),
        ({"rename": lambda name: "same"}, ValueError, "both"),
        ({"rename": {"clip": "x"}}, ValueError, "clip"),
        ({"slices": {"absent": 0}}, ValueError, "absent"),
        ({"slices": {"vae": 4}}, IndexError, "vae"),
        ({"slices": {"vae": (0, 0)}}, IndexError, "too many"),
        ({"slices": {"vae": np.s_[::-1]}}, ValueError, "negative step"),
        ({"slices": {"vae": [0, 1]}}, TypeError, "list"),
        ({"device": {"clip": "cpu"}}, ValueError, "clip"),
        ({"device": "meta"}, ValueError, "meta"),
        ({"device": "no such card"}, ValueError, "no such card"),
        ({"device": "cuda:99"}, (ValueError, tensorlift.Error), "(?i)cuda"),
        ({"device": 1.5}, TypeError, "device"),
        ({"device": "cuda", "framework": "np"}, ValueError, "NumPy"),
        ({"framework": "jax"}, ValueError, "jax"),
        ({"io": "fast"}, ValueError, "buffered"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_argument_is_named(write, parts, arguments, kind, words):
    with pytest.raises(kind, match=words):
        tensorlift.load(write(parts), **arguments)


def test_variant_chooses_among_a_folders_files(tmp_path):
    for name, value in (("model.safetensors", 1.0), ("model.fp16.safetensors", 2.0)):
        safetensors.torch.save_file({"w": torch.tensor(value)}, tmp_path / name)
    assert tensorlift.load(tmp_path)["w"] == 1
    assert tensorlift.load(bytes(tmp_path), variant="fp16")["w"] == 2


def test_pytorchs_global_modes_do_not_change_the_result(write, device):
    tensors = every_dtype() | {"large": noise((3_000_000,))}
    path = write(tensors)
    torch._C._set_deterministic_algorithms(True)  # the public switch spends seconds importing the compiler
    try:
        with torch.device("meta"), torch.inference_mode():
            loaded = tensorlift.load(path, device)
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert_same(loaded, tensors, device)


def test_other_devices_are_filled_through_host_buffers(write, device, through_host):
    tensors = every_dtype() | {"large": noise((1001, 3001)), "scalar": torch.tensor(1.5), "empty": torch.ones(0)}
    assert_same(tensorlift.load(write(tensors), device), tensors, device)
    part = tensorlift.load(write(tensors), device, dtype="bf16", slices={"large": np.s_[3:, ::2]})["large"]
    assert_converted(part, tensors["large"][3:, ::2], torch.bfloat16)


def test_progress_function_sees_the_bytes_add_up(write):
    seen = []
    tensorlift.load(write({"w": noise((1000,))}), progress=lambda done, total: seen.append((done, total)))
    assert seen == sorted(seen)
    assert seen[-1] == (4000, 4000)


def test_bar_is_shown_only_when_asked_for(write, capsys):
    path = write({"w": noise((1000,))})
    tensorlift.load(path)
    assert capsys.readouterr() == ("", "")
    tensorlift.load(path, progress=True)
    assert "100%" in capsys.readouterr().err


def test_slow_load_shows_a_bar_on_a_terminal(write, capsys, monkeypatch):
    monkeypatch.setattr("tensorlift._core.transfer._QUIET_SECONDS", 0)
    monkeypatch.setattr("tensorlift._io.load._QUICK_BYTES", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    tensorlift.load(write({"w": noise((1000,))}))
    assert "Loading" in capsys.readouterr().err


def test_harmless_flaw_warns_at_the_callers_line(write):
    path = write({"w": torch.ones(2)})
    path = path.rename(path.with_name("model-00001-of-00002.safetensors"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(tensorlift.load(path), {"w": torch.ones(2)})
    assert [(each.filename, path.name in str(each.message)) for each in caught] == [(__file__, True)]


def test_stats_count_bytes_by_path(write):
    path = write({"w": noise((1000,))})
    tensorlift.load(path, io="buffered")
    tensorlift.load(path, io="buffered", slices={"w": np.s_[:10]})
    stats = tensorlift.stats()
    assert (stats["transfers"], stats["bytes"]) == (2, 4040)
    assert [(path["io"], path["bytes"], path["written"]) for path in stats["paths"]] == [("buffered", 4040, False)]
