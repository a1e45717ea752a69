"""A patched load ends as the unpatched one does, whatever Tensorlift thinks of the file or its own circumstances."""

import json
import os
import shutil
import warnings

import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from support.tensors import assert_same, every_dtype

import tensorlift
from tensorlift._core import transfer as _transfer
from tensorlift.integrations._patching.fallback import fallbacks

transformers = pytest.importorskip("transformers")
diffusers = pytest.importorskip("diffusers")


def edited(edit, more=b""):
    """Changes a file's header, and adds to its data."""

    def change(path):
        raw = path.read_bytes()
        end = 8 + int.from_bytes(raw[:8], "little")
        header = json.loads(raw[8:end])
        header.pop("__metadata__", None)
        text = edit(json.dumps(header).encode(), len(raw) - end)
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text + raw[end:] + more)

    return change


def starting_with(text):
    return edited(lambda header, _: b"{" + text + b"," + header[1:])


def with_tensor(name, dtype, count, size, gap=0):
    def edit(header, end):
        entry = {"dtype": dtype, "shape": [count], "data_offsets": [end + gap, end + gap + size]}
        return json.dumps(json.loads(header) | {name: entry}).encode()

    return edited(edit, bytes(gap + size))


def to_folder(path):
    path.unlink()
    path.mkdir()


CHANGES = {
    "sound": lambda path: None,
    "number in metadata": starting_with(b'"__metadata__":{"epoch":3}'),
    "metadata key twice": starting_with(b'"__metadata__":{"a":"1","a":"2"}'),
    "name twice": edited(lambda header, _: header[: header.index(b"}") + 1] + b"," + header[1:]),
    "byte order mark": edited(lambda header, _: b"\xef\xbb\xbf" + header),
    "surplus bytes": edited(lambda header, _: header, bytes(64)),
    "gap": with_tensor("odd", "U8", 1, 1, gap=8),
    "zero byte in a name": with_tensor("o\0dd", "U8", 1, 1),
    "F4": with_tensor("odd", "F4", 4, 2),
    "F6": with_tensor("odd", "F6_E2M3", 4, 3),
    "E8M0": with_tensor("odd", "F8_E8M0", 2, 2),
    "GGUF": lambda path: path.write_bytes(b"GGUF\3\0\0\0" + bytes(24)),
    "aria2 beside": lambda path: path.with_name(f"{path.name}.aria2").touch(),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "folder": to_folder,
}


@pytest.fixture(autouse=True)
def through_the_engine(monkeypatch):
    monkeypatch.setenv("TENSORLIFT_DISABLE_MMAP", "1")
    fallbacks.clear()


@pytest.fixture(scope="module", params=["safetensors", "transformers", "diffusers"])
def saved(request, tmp_path_factory):
    """A folder with one safetensors file, and the host's ways to load it."""
    folder = tmp_path_factory.mktemp("model")
    if request.param == "diffusers":
        model = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    else:
        sizes = {"vocab_size": 8, "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}
        model = transformers.BertModel(transformers.BertConfig(**sizes))
    model.save_pretrained(folder)
    if request.param == "safetensors":
        return folder, [
            safetensors.torch.load_file,
            lambda path: safetensors.numpy.load_file(path, backend="pread"),
            sliced,
        ]
    return folder, [
        lambda path: type(model).from_pretrained(path.parent).state_dict(),
        lambda path: type(model).from_pretrained(path.parent, disable_mmap=True).state_dict(),
    ]


@pytest.fixture
def path(saved, tmp_path):
    return next(shutil.copytree(saved[0], tmp_path / "copy").glob("*.safetensors"))


def sliced(path):
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_slice(name)[1:] for name in file.offset_keys()}


def outcome(load, path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            tensors = load(path)
        except Exception as error:
            return type(error)
    raw = {name: torch.as_tensor(each).reshape(-1).view(torch.uint8).tolist() for name, each in tensors.items()}
    return [(name, each.dtype, each.shape, raw[name]) for name, each in tensors.items()]


def assert_alike(loads, path):
    expected = [outcome(load, path) for load in loads]
    tensorlift.patch()
    assert [outcome(load, path) for load in loads] == expected
    return expected


@pytest.mark.parametrize("change", CHANGES)
def test_any_file_loads_or_fails_as_it_does_unpatched(saved, path, change):
    CHANGES[change](path)
    expected = assert_alike(saved[1], path)
    if change == "sound":
        assert all(isinstance(each, list) for each in expected)
        assert tensorlift.stats()["bytes"]
        assert not fallbacks


@pytest.mark.parametrize("failure", [tensorlift.Error, TimeoutError, MemoryError])
def test_the_host_takes_over_where_a_read_fails(saved, path, monkeypatch, caplog, failure):
    def fail(*_):
        raise failure("out of order")

    monkeypatch.setattr(_transfer.Transfer, "finish", fail)
    monkeypatch.setattr(tensorlift._native, "read_plain", fail)
    assert all(isinstance(each, list) for each in assert_alike(saved[1], path))
    assert "own loader: out of order" in caplog.text


def test_a_wrong_variable_changes_nothing(saved, path, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_IO", "fastest")
    assert all(isinstance(each, list) for each in assert_alike(saved[1], path))


def test_every_supported_type_goes_through_the_engine(write):
    stored = {name: each for name, each in every_dtype().items() if "float4" not in str(each.dtype)}
    path = write(stored)
    tensorlift.patch()
    assert_same(safetensors.torch.load_file(path), stored)
    assert tensorlift.stats()["bytes"] == sum(each.nbytes for each in stored.values())


def test_a_url_is_a_path():
    assert assert_alike([safetensors.torch.load_file], "http://127.0.0.1:1/model.safetensors") == [FileNotFoundError]


def test_a_touched_file_still_loads_and_a_shrunk_one_kills_nobody(write):
    tensorlift.patch()
    path = write({"w": torch.ones(100_000)})
    with safetensors.safe_open(path, "pt") as file:
        os.utime(path, (1e9, 1e9))
        assert file.get_tensor("w").sum() == 100_000
    with safetensors.safe_open(path, "pt") as file:
        os.truncate(path, 100)
        with pytest.raises(safetensors.SafetensorError):
            file.get_tensor("w")


def test_limits_forks_and_numpy_are_as_they_were(tmp_path, python):
    script = """
        import os, resource, sys, numpy, tensorlift
        from safetensors import safe_open
        from safetensors.numpy import save_file
        path = sys.argv[1]
        save_file({"w": numpy.ones(4)}, path)
        tensorlift.patch()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        files = [safe_open(path, "np") for _ in range(300)]
        assert all(file.get_tensor("w").sum() == 4 for file in files)
        del files[1:]
        assert tensorlift.stats()["bytes"]
        assert "ml_dtypes" not in sys.modules

        os.rename(path, path + ".moved")
        if not os.fork():
            os._exit(int(files[0].get_tensor("w").sum()))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 4

        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (8 << 20), resource.RLIM_INFINITY))
        assert safe_open(path + ".moved", "np").get_tensor("w").sum() == 4
    """
    python(script, tmp_path / "model")
