"""tensorlift.safetensors beside the package whose interface it has."""

import concurrent.futures
import inspect
import json
import os
import struct

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlift
import tensorlift.safetensors as ours
import tensorlift.safetensors.numpy
import tensorlift.safetensors.torch

NUMPY_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMPY_TYPES += ["bool", "float16", "float32", "float64", "complex64"]
TORCH_TYPES = [*NUMPY_TYPES, "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]


def tensors_of(types):
    generator = torch.Generator().manual_seed(1)
    made = {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3), "block": torch.arange(120.0).reshape(4, 5, 6)}
    for name in types:
        raw = torch.randint(2 if name == "bool" else 256, (3, 16), dtype=torch.uint8, generator=generator)
        made[f"層.{name}"] = raw.view(getattr(torch, name))
    return made


def plain(value):
    """Something that == compares bit for bit."""
    if isinstance(value, torch.Tensor):
        copyable = value.view(torch.uint8) if value.itemsize == 1 else value
        raw = copyable.cpu().flatten().clone(memory_format=torch.contiguous_format)
        return value.dtype, value.shape, value.device, raw.view(torch.uint8).numpy().tobytes() if raw.numel() else b""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return {name: plain(each) for name, each in value.items()} if isinstance(value, dict) else value


def outcome(action, package):
    try:
        return plain(action(package))
    except Exception as error:
        return type(error)


def assert_same(action):
    expected = outcome(action, safetensors)
    assert outcome(action, ours) == expected
    return expected


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("safetensors") / "model.safetensors"
    safetensors.torch.save_file(tensors_of(NUMPY_TYPES), path, {"step": "9"})
    return path


@pytest.mark.parametrize("part", ["", "torch", "numpy"])
def test_every_public_name_is_there_with_the_same_parameters(part):
    theirs, mine = (getattr(package, part) if part else package for package in (safetensors, ours))
    names = [
        name
        for name, value in vars(theirs).items()
        if callable(value) and name[0] != "_" and value.__module__.startswith(("safetensors", "builtins"))
    ]
    assert len(names) >= 6
    for name in set(names) - {"SafetensorError"}:
        expected, found = (inspect.signature(getattr(each, name)).parameters.values() for each in (theirs, mine))
        assert [(p.name, p.kind) for p in found] == [(p.name, p.kind) for p in expected], name
    assert {name for name in dir(safetensors.safe_open) if name[0] != "_"} <= set(dir(ours.safe_open))


def test_every_dtype_loads_as_it_does_there(tmp_path, device):
    path = tmp_path / "all.safetensors"
    safetensors.torch.save_file(tensors_of([*TORCH_TYPES, "float4_e2m1fn_x2", "float8_e8m0fnu"]), path)
    loaded = assert_same(lambda package: package.torch.load_file(path, device))
    assert len(loaded) == len(TORCH_TYPES) + 5
    assert list(ours.torch.load_file(path)) == list(safetensors.torch.load_file(path))
    for name in loaded:
        assert_same(lambda package, name=name: package.safe_open(path, "pt", device).get_tensor(name))


@pytest.mark.parametrize(
    "action",
    [
        lambda package, file: package.numpy.load_file(file),
        lambda package, file: package.numpy.load(file.read_bytes()),
        lambda package, file: package.torch.load(file.read_bytes()),
        lambda package, file: package.torch.load_file(str(file), backend="pread"),
        lambda package, file: dict(package.deserialize(file.read_bytes())),
        lambda package, file: package.safe_open(file, "np").keys(),
        lambda package, file: package.safe_open(file, "numpy").offset_keys(),
        lambda package, file: package.safe_open(file, "torch", None).metadata(),
        lambda package, file: package.safe_open(file, "pt").get_slice("block").get_shape(),
        lambda package, file: package.safe_open(file, "pt").get_slice("層.uint16").get_dtype(),
        lambda package, file: package.safe_open(file, "np").get_slice("scalar")[...],
        lambda package, file: package.safe_open(file, "np").get_slice("block")[[]],
        lambda package, file: package.safe_open(file, "pt").get_slice("block")[[3, 0], 1:],
        lambda package, file: package.safe_open(file, "pt").get_slice("block")[torch.tensor([True, False] * 2)],
        lambda package, file: package.safe_open(file, "pt").get_slice("block")[0, torch.tensor(True)],
        lambda package, file: package.safe_open(file, "pt").get_slice("block")[torch.tensor(1, dtype=torch.uint8)],
        lambda package, file: package.safe_open(file, "pt").get_slice("block")[np.uint8(1)],
    ],
)
def test_results_are_the_same(file, action):
    assert not isinstance(assert_same(lambda package: action(package, file)), type)


def closed(package, file):
    with package.safe_open(file, "pt") as handle:
        return handle


@pytest.mark.parametrize(
    "action",
    [
        lambda package, file: package.safe_open(file.with_name("absent"), "pt"),
        lambda package, file: package.safe_open(__file__, "pt"),
        lambda package, file: package.safe_open(os.fsencode(file), "pt"),
        lambda package, file: package.safe_open(file, "caffe"),
        lambda package, file: package.safe_open(file, "pt", "meta"),
        lambda package, file: package.safe_open(file, "pt", torch.device("cpu")),
        lambda package, file: package.safe_open(file, "np", "cuda"),
        lambda package, file: package.safe_open(file, "pt", backend="uring"),
        lambda package, file: package.safe_open(file, "pt").get_tensor("absent"),
        lambda package, file: package.safe_open(file, "pt").get_slice("absent"),
        lambda package, file: package.safe_open(file, "pt").get_tensor(1),
        lambda package, file: closed(package, file).keys(),
        lambda package, file: closed(package, file).get_tensor("block"),
        lambda package, file: package.torch.load(file.read_bytes()[:-1]),
        lambda package, file: package.deserialize(b""),
        lambda package, file: package.deserialize(bytearray(file.read_bytes())),
        lambda package, file: package.TensorSpec(dtype="F32", shape=[1], data_ptr=0, data_len=4),
        lambda package, file: package.serialize({"a": 1}),
        lambda package, file: package.serialize(
            {"a": package.TensorSpec(dtype="int8", shape=[2], data_ptr=1, data_len=1)}
        ),
        lambda package, file: package.torch.save([torch.ones(1)]),
        lambda package, file: package.torch.save({"a": np.ones(1)}),
        lambda package, file: package.torch.save({"a": torch.ones(2, 2).to_sparse()}),
        lambda package, file: package.torch.save({"a": torch.ones(2, 3).T}),
        lambda package, file: package.torch.save(dict.fromkeys("ab", torch.ones(2))),
        lambda package, file: package.torch.save({"a": torch.ones(1)}, {"step": 9}),
        lambda package, file: package.torch.save_file({"a": torch.ones(1)}, file.parent / "absent" / "a"),
        lambda package, file: package.numpy.save({"a": np.array(["text"])}),
    ],
)
def test_exceptions_are_the_same(file, action):
    assert issubclass(assert_same(lambda package: action(package, file)), Exception)


def test_a_folder_and_a_gguf_file_are_refused(file, tmp_path):
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 0) + bytes(8))
    with pytest.raises(safetensors.SafetensorError, match="gguf"):
        ours.safe_open(tmp_path / "a.gguf", "pt")
    with pytest.raises(IsADirectoryError):
        ours.safe_open(file.parent, "pt")


BOUNDS = st.none() | st.integers(-2, 7)
ITEMS = st.integers(-7, 7) | st.builds(slice, BOUNDS, BOUNDS, st.none() | st.integers(1, 3)) | st.just(...)


@pytest.mark.parametrize(("framework", "backend"), [("pt", "mmap"), ("pt", "pread"), ("np", "mmap")])
def test_slices_are_the_same(file, framework, backend):
    slices = {each: each.safe_open(file, framework, backend=backend).get_slice("block") for each in (safetensors, ours)}

    @settings(max_examples=400, deadline=None, database=None, derandomize=True)
    @given(ITEMS | st.none() | st.lists(ITEMS, max_size=4).map(tuple) | st.just(slice(None, None, -1)))
    def check(index):
        bounded = [each for each in np.index_exp[index] if isinstance(each, slice) and each.stop is not None]
        if (framework, backend) != ("pt", "mmap") and any((each.start or 0) > each.stop >= 0 for each in bounded):
            return  # that package's own arithmetic overflows on [3:1]
        expected, found = (outcome(lambda package: slices[package][index], each) for each in (safetensors, ours))
        refusals = (OverflowError, safetensors.SafetensorError)  # of an index with two faults, either may be named
        assert found == expected or (found in refusals and expected in refusals and isinstance(index, tuple))

    check()


@pytest.mark.parametrize("framework", ["pt", "np"])
@pytest.mark.parametrize("index", [np.s_[1:3], np.s_[:, 2:], np.s_[3:4, :5, 1:2], (), np.s_[:5], np.s_[: 2**63 - 1]])
def test_slices_at_the_edge_of_the_tensor_are_the_same(file, framework, index):
    assert_same(lambda package: package.safe_open(file, framework).get_slice("block")[index])


def test_tensors_stay_on_the_cpu_whatever_the_default_device(file):
    with torch.device("meta"):
        found = [ours.torch.load_file(file)["block"], ours.safe_open(file, "pt").get_tensor("block")]
    assert [each[3, 4, 5].item() for each in found] == [119, 119]


def test_a_slice_outlives_its_handle(file):
    with ours.safe_open(file, "pt") as handle:
        block = handle.get_slice("block")
    assert block[1, 2].tolist() == [42, 43, 44, 45, 46, 47]


def test_a_slice_reads_only_its_part(file):
    ours.safe_open(file, "pt").get_slice("block")[1, 2]
    assert tensorlift.stats()["bytes"] == 24


def test_saved_bytes_are_the_same(tmp_path, device):
    tensors = {name: each.to(device) for name, each in tensors_of(TORCH_TYPES).items()}
    arrays = {name: each.numpy() for name, each in tensors_of(NUMPY_TYPES).items()} | {"big": np.arange(4, dtype=">i4")}
    expected = assert_same(lambda package: package.torch.save(tensors, {"a": "b"}))
    ours.torch.save_file(tensors, tmp_path / "torch", {"a": "b"})
    assert (tmp_path / "torch").read_bytes() == expected
    expected = assert_same(lambda package: package.numpy.save(arrays))
    ours.numpy.save_file(arrays, tmp_path / "numpy")
    assert (tmp_path / "numpy").read_bytes() == expected


def test_raw_memory_is_serialized_the_same(tmp_path):
    values = np.arange(8, dtype=np.uint8)

    def specs(package):
        return {
            "a": package.TensorSpec(dtype="float4_e2m1fn_x2", shape=[2, 4], data_ptr=values.ctypes.data, data_len=8)
        }

    expected = assert_same(lambda package: package.serialize(specs(package), {"a": "b"}))
    ours.serialize_file(specs(ours), tmp_path / "raw", {"a": "b"})
    assert (tmp_path / "raw").read_bytes() == expected
    assert_same(lambda package: repr(specs(package)["a"]).split("data_ptr")[0])


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(4, 3), torch.nn.Linear(3, 4), torch.nn.Linear(3, 4))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_are_saved_once_and_restored(tmp_path):
    model, restored = tied_model(), tied_model()
    ours.torch.save_model(model, tmp_path / "ours")
    safetensors.torch.save_model(model, tmp_path / "theirs")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    assert ours.torch.load_model(restored, tmp_path / "ours") == (set(), [])
    assert plain(restored.state_dict()) == plain(model.state_dict())


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_that_does_not_match_is_reported_the_same(tmp_path, strict):
    state = {name: each.clone() for name, each in tied_model().state_dict().items() if name != "2.bias"}
    safetensors.torch.save_file(state | {"extra": torch.ones(1)}, tmp_path / "model")
    expected = assert_same(lambda package: package.torch.load_model(tied_model(), tmp_path / "model", strict))
    assert expected == (RuntimeError if strict else ({"2.bias"}, ["extra", "1.weight"]))


@pytest.fixture
def layers(tmp_path):
    tensors = {f"layers.{at}.weight": torch.full((64, 64), float(at)) for at in range(100)}
    safetensors.torch.save_file(tensors, tmp_path / "layers")
    return tmp_path / "layers", tensors


def test_threads_that_take_one_tensor_at_a_time_get_read_ahead(layers, monkeypatch, device):
    path, tensors = layers
    monkeypatch.setenv("TENSORLIFT_READ_AHEAD", "512KiB")
    with ours.safe_open(path, "pt", device) as handle, concurrent.futures.ThreadPoolExecutor(4) as pool:
        loaded = dict(zip(list(tensors)[:50], pool.map(handle.get_tensor, list(tensors)[:50]), strict=True))
        assert tensorlift.stats()["bytes_queued"] > 50 * 64 * 64 * 4
    assert all(torch.equal(each.cpu(), tensors[name]) for name, each in loaded.items())


@pytest.mark.usefixtures("forks")
def test_a_forked_worker_can_use_its_parents_handle(layers, python):
    script = """
        import os, sys
        from tensorlift.safetensors import safe_open
        handle = safe_open(sys.argv[1], "np")
        assert handle.get_tensor("layers.1.weight")[0, 0] == 1
        if os.fork() == 0:
            os._exit(int(handle.get_tensor("layers.7.weight")[0, 0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(script, layers[0]).stdout == "7\n"


def test_a_file_that_changes_under_a_handle_is_an_error(layers):
    with ours.safe_open(layers[0], "pt") as handle:
        os.truncate(layers[0], 20000)
        with pytest.raises(safetensors.SafetensorError):
            handle.get_tensor("layers.9.weight")


def test_it_works_without_that_package(file, python):
    script = """
        import json, sys
        sys.modules["safetensors"] = None
        from tensorlift.safetensors import SafetensorError, safe_open
        from tensorlift.safetensors.numpy import load_file
        try:
            safe_open(sys.argv[1], "np").get_tensor("absent")
        except SafetensorError:
            print(json.dumps([load_file(sys.argv[1])["scalar"].item(), "torch" in sys.modules]))
    """
    assert json.loads(python(script, file).stdout) == [2.5, False]
