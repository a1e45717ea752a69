"""PyTorch checkpoints, compared with what torch.load gives."""

import argparse
import collections
import hashlib
import io
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tensorlift

forms = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
DTYPES = [
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.bool),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8),
]
NEWER_DTYPES = [
    *(torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2),
]


@pytest.fixture
def save(tmp_path):
    def save(content, zipped=True, name="model.pt", **options):
        torch.save(content, tmp_path / name, _use_new_zipfile_serialization=zipped, **options)
        return tmp_path / name

    return save


def flattened(value, name=""):
    if isinstance(value, torch.Tensor):
        return {name[1:] or "tensor": value}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {path: tensor for key, item in items for path, tensor in flattened(item, f"{name}.{key}").items()}


def raw(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1).view(torch.uint8)


def assert_same(loaded, expected):
    assert loaded.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(raw(loaded[name]), raw(tensor)), name


def refusal(path):
    with pytest.raises(tensorlift.Error) as caught:
        tensorlift.load(path)
    return str(caught.value)


def rezipped(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED, zip64=False):
    """`change` returns a member's new bytes, or None to drop it."""
    out = path.with_name("again.pt")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(out, "w", compression) as new:
        for name in reversed(old.namelist()):
            if (data := change(name.partition("/")[2], old.read(name))) is not None:
                with new.open(name, "w", force_zip64=zip64) as member:
                    member.write(data)
    return out


def with_pickle(path, change):
    return rezipped(path, lambda name, data: change(data) if name == "data.pkl" else data)


@st.composite
def views(draw, storage):
    """Any shape, strides and offset that fit: permuted, stepped, expanded or overlapping."""
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    strides = [draw(st.sampled_from([0, 1, 1, 2, 3, 5, 6, 25, 30])) for _ in shape]
    return storage.as_strided(shape, strides, draw(st.integers(0, 100)))


@st.composite
def checkpoints(draw):
    dtypes = draw(st.lists(st.sampled_from(DTYPES), min_size=1, max_size=3))
    storages = [(torch.arange(600) % (2 if dtype == torch.bool else 127)).to(dtype) for dtype in dtypes]
    leaves = st.sampled_from(storages).flatmap(views) | st.none() | st.integers() | st.floats() | st.text(max_size=3)
    keys = st.text("abé 模", min_size=1, max_size=3) | st.integers(-(2**63), 2**63 - 1)

    def containers(items):
        dicts, lists = st.dictionaries(keys, items, max_size=4), st.lists(items, max_size=4)
        return dicts | dicts.map(collections.OrderedDict) | lists | lists.map(tuple)

    return draw(st.recursive(leaves, containers, max_leaves=8))


@given(content=checkpoints(), zipped=st.booleans(), protocol=st.integers(2, 5))
def test_any_nesting_of_any_views_loads_as_with_torch(tmp_path_factory, content, zipped, protocol):
    path = tmp_path_factory.getbasetemp() / "property.pt"
    torch.save(content, path, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    assert_same(tensorlift.load(path), flattened(torch.load(path, weights_only=False)))


@given(data=st.data(), dtype=st.sampled_from([None, torch.bfloat16]))
def test_any_slice_of_any_view_is_cast_as_by_torch(tmp_path_factory, data, dtype):
    view = data.draw(views(torch.arange(600.0)))
    ends = st.none() | st.integers(0, 5)
    index = tuple(slice(data.draw(ends), data.draw(ends), data.draw(st.integers(1, 3))) for _ in view.shape)
    path = tmp_path_factory.getbasetemp() / "slice.pt"
    torch.save({"w": view}, path)
    assert_same(tensorlift.load(path, dtype=dtype, slices={"w": index}), {"w": view[index].to(dtype or view.dtype)})


def test_views_larger_than_a_request_reach_any_device(save, device):
    base = torch.arange(3 << 20, dtype=torch.float32)
    tensors = {
        "transposed": base.view(1536, 2048).t(),
        "tall": base.view(3, -1).t(),
        "channels_last": base.view(96, 32, 32, 32).permute(0, 3, 1, 2),
        "reversed_axes": base.view(96, 128, 256).permute(2, 1, 0),
        "expanded": base[5:1005].expand(3000, 1000),
        "column": base.view(48, -1)[:, 7],
        "windows": base[: 1 << 20].unfold(0, 3, 1),
    }
    path = save(tensors)
    assert_same(tensorlift.load(path, device), tensors)
    sliced = tensorlift.load(path, device, dtype=torch.bfloat16, slices={"transposed": np.s_[3:2000:3, 9:]})
    tensors["transposed"] = tensors["transposed"][3:2000:3, 9:]
    assert_same(sliced, {name: tensor.bfloat16() for name, tensor in tensors.items()})


@pytest.mark.full
def test_a_transposed_tensor_of_several_bands_loads(save):
    tensor = torch.arange(7001 * 6007, dtype=torch.int32).view(7001, 6007).t()
    assert torch.equal(tensorlift.load(save(tensor))["tensor"], tensor)


def test_every_dtype_keeps_its_bits(save):
    bits = torch.arange(96, dtype=torch.uint8).reshape(2, 48)
    tensors = {str(kind): (bits % 2 if kind == torch.bool else bits).clone().view(kind)[1:] for kind in DTYPES}
    tensors |= {str(kind): bits.clone().view(kind)[1:] for kind in NEWER_DTYPES}
    loaded = tensorlift.load(save(tensors))
    for name, tensor in tensors.items():
        assert loaded[name].dtype == tensor.dtype
        assert torch.equal(loaded[name].view(torch.uint8), tensor.view(torch.uint8))


@forms
def test_tied_tensors_stay_tied_and_other_views_get_their_own_memory(save, zipped):
    weight = torch.randn(4, 4)
    tensors = {"embed": weight, "flipped": weight.t(), "flat": weight.view(-1), "head": weight.detach()}
    path = save(tensors, zipped)
    loaded = tensorlift.load(path)
    assert_same(loaded, tensors)
    assert loaded["embed"] is loaded["head"]
    assert len({tensor.data_ptr() for tensor in loaded.values()}) == 3
    assert_same(tensorlift.load(path, only="head"), {"head": weight})
    assert_same(tensorlift.load(path, slices={"embed": 1}), tensors | {"embed": weight[1]})


class Marked(torch.Tensor):
    pass


@forms
def test_parameters_buffers_and_tensors_with_attributes_load(save, zipped):
    noted, parameter = torch.randn(3), nn.Parameter(torch.randn(2, 3).t())
    noted.note = parameter.note = "text"
    tensors = {"plain": nn.Parameter(torch.randn(2)), "noted": noted, "both": parameter, "b": nn.Buffer(torch.ones(2))}
    assert_same(tensorlift.load(save(tensors, zipped)), tensors)
    with pytest.warns(UserWarning, match="Marked .* load as plain tensors"):
        assert_same(tensorlift.load(save({"w": noted.as_subclass(Marked)}, zipped)), {"w": noted})


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@forms
@pytest.mark.parametrize("protocol", [2, 4])
def test_unknown_objects_are_reported_and_never_run(save, tmp_path, zipped, protocol):
    weight, score = torch.randn(3), torch.tensor(0.5)
    content = {
        "epoch": 3,
        "loss": 0.25,
        "version": "1.4.2",
        "done": False,
        "state_dict": {"w": weight},
        "callbacks": {Trap: {"score": score, "hook": Trap(tmp_path / "ran")}},
        "best": np.float64(2),
        "args": argparse.Namespace(sizes={1, 2}, raw=b"\xff"),
    }
    path = save(content, zipped, pickle_protocol=protocol)
    with pytest.warns(UserWarning, match=r"skipped and never run: .*mkdir, numpy.*scalar, argparse\.Namespace"):
        assert_same(tensorlift.load(path), {"state_dict.w": weight, f"callbacks.{__name__}.Trap.score": score})
    with pytest.warns(UserWarning, match="skipped"):
        assert tensorlift.metadata(path) == {"epoch": 3, "loss": 0.25, "version": "1.4.2", "done": False}
    assert not (tmp_path / "ran").exists()


def test_python_2s_ordered_dict_loads(save):
    class Old:
        def __reduce__(self):
            return collections.OrderedDict, ([["a", torch.ones(2)], ["b", torch.zeros(3)]],)

    path = save(Old(), zipped=False)
    assert_same(tensorlift.load(path), torch.load(path, weights_only=False))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Linear(2, 2), "inside an object of torch.nn.modules.linear.Linear"),
        (lambda: {"w": torch.ones(1), "a": argparse.Namespace(t=torch.ones(1))}, "object of argparse.Namespace"),
        (lambda: {"model": nn.Linear(2, 2), "net": {"w": torch.ones(1)}}, "inside an object"),
        (lambda: {"ema": (part := nn.Linear(2, 2)), "model": {"w": torch.ones(1), "p": part}}, "inside an object"),
        (lambda: {"ema": (odd := torch.eye(2).to_sparse()), "model": {"w": torch.ones(1), "o": odd}}, "a sparse"),
        (lambda: {"params": [torch.ones(1)], "other": torch.eye(2).to_sparse()}, "a sparse"),
        (lambda: argparse.Namespace(rate=1), "holds no tensors"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "a sparse tensor"),
        (lambda: {"w": torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8)}, "a quantised tensor"),
        (lambda: {"w": torch.ones(2, device="meta")}, "a meta tensor"),
        (lambda: {"w": torch.ones(2, dtype=torch.complex64).conj()}, "conjugated or negated"),
        (lambda: {"w": torch._neg_view(torch.ones(2))}, "conjugated or negated"),
        (lambda: {"w": torch.ones(2, dtype=torch.complex128)}, "ComplexDoubleStorage"),
        (lambda: {"w": torch.ones(2).untyped_storage()}, "a bare storage"),
        (lambda: {(1, 2): torch.ones(2)}, "neither text nor a number"),
        (lambda: {"a\0b": torch.ones(2)}, "neither text nor a number"),
        (lambda: {"a.b": torch.ones(2), "a": {"b": torch.ones(2)}}, 'both named "a.b"'),
        (lambda: {"w": torch.ones(1).expand(1 << 20, 1 << 20)}, "limit on expanded size"),
    ],
)
@forms
def test_what_cannot_be_accounted_for_is_refused(save, zipped, make, cause):
    assert cause in refusal(save(make(), zipped))


@pytest.mark.filterwarnings("ignore:.*also holds Python objects", "ignore:Sparse")
@pytest.mark.parametrize(
    "make",
    [
        lambda model: model,
        lambda model: torch.optim.SGD(model.parameters()),
        lambda model: argparse.Namespace(class_weights=torch.ones(3)),
        lambda model: {"momentum": torch.eye(2).to_sparse()},
        lambda model: {model.weight: torch.ones(1), 0.5: torch.ones(1)},
        lambda model: torch.ones(1, device="meta"),
    ],
)
@forms
def test_what_cannot_be_read_beside_the_model_is_skipped_and_reported(save, zipped, make):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    path = save({"x": make(saved), "state_dict": saved.state_dict()}, zipped)
    with pytest.warns(Warning, match='skipped the tensors outside "state_dict." that cannot be read'):
        tensorlift.load_into(model, path)
    assert_same(model.state_dict(), saved.state_dict())


def test_verify_does_not_call_a_sound_file_damaged(save):
    path = save({"model": {"w": torch.ones(1)}, "loss": torch.tensor(float("nan"))})
    with pytest.warns(Warning, match='"loss", a number outside the model'):
        assert tensorlift.verify(path)["ok"]
    save(nn.Linear(2, 2))
    with pytest.raises(tensorlift.Error, match=r"cannot verify .* inside an object"):
        tensorlift.verify(path)
    path.with_name("model.pt.sha256").write_text(hashlib.sha256(path.read_bytes()).hexdigest())
    with pytest.warns(Warning, match="only a hash was checked"):
        assert tensorlift.verify(path)["ok"]
    save(nn.Linear(2, 2))
    with pytest.raises(tensorlift.Error, match="is damaged: its SHA-256"):
        tensorlift.verify(path)


def test_cycles_and_repeats_end_at_once(save):
    weight = torch.ones(2)
    cycle = {"w": weight}
    cycle["again"] = cycle
    assert_same(tensorlift.load(save(cycle)), {"w": weight})
    empty, full, deep = [0], [weight], weight
    for _ in range(100):
        empty, full, deep = [empty, empty], [full, full], [[deep]]
    assert_same(tensorlift.load(save({"w": weight, "bomb": empty})), {"w": weight})
    assert "repeats itself" in refusal(save(full))
    assert "128 levels of nesting" in refusal(save(deep))


@forms
def test_a_header_longer_than_the_first_read_loads(save, zipped):
    tensors = {f"layers.{i}.{'n' * 30}": torch.full((i % 7,), i) for i in range(4000)}
    assert_same(tensorlift.load(save(tensors, zipped)), tensors)


@pytest.mark.parametrize("zip64", [False, True])
def test_another_programs_stored_zip_loads(save, zip64):
    tensors = {str(i): torch.randn(20_000 + i) for i in range(9)}
    assert_same(tensorlift.load(rezipped(save(tensors), zip64=zip64)), tensors)


@pytest.mark.parametrize("setting", [{"save.storage_alignment": 4096}, {"save.compute_crc32": False}])
def test_torchs_settings_for_saving_are_followed(save, setting):
    from torch.utils.serialization import config

    tensors = {str(i): torch.randn(20_000 + i) for i in range(70)}
    with config.patch(setting):
        assert_same(tensorlift.load(save(tensors)), tensors)


@pytest.mark.full
def test_a_file_of_over_4_gib_loads(tmp_path):
    """skip_data leaves holes, and torch's own reader says where to write the small tensors."""
    path, small = tmp_path / "large.pt", torch.arange(100, dtype=torch.uint8)
    tensors = {"a": small.clone(), "large": torch.empty(4 << 30, dtype=torch.uint8)}
    with torch.serialization.skip_data():
        torch.save(tensors | {f"b{i}": small.clone() for i in range(70)}, path)
    offsets = {name: each.untyped_storage()._checkpoint_offset for name, each in torch.load(path, "meta").items()}
    with path.open("r+b") as file:
        for offset in offsets.values():
            os.pwrite(file.fileno(), small.numpy().tobytes(), offset)
        os.pwrite(file.fileno(), b"\1" * 100, offsets["large"] + (4 << 30) - 100)
    with pytest.raises(tensorlift.Error, match="a hole"):
        tensorlift.load(path)
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(100), offsets["large"])
        os.pwrite(file.fileno(), bytes(100), offsets["large"] + (4 << 30) - 100)
    assert_same(tensorlift.load(path, only=["a", "b*"]), dict.fromkeys(offsets.keys() - {"large"}, small))


def test_archives_that_cannot_be_read_say_why(save, tmp_path):
    path = save({"w": torch.ones(300)})
    assert "zip -0" in refusal(rezipped(path, compression=zipfile.ZIP_DEFLATED))
    assert "big-endian" in refusal(rezipped(path, lambda name, data: b"big" if name == "byteorder" else data))
    assert "lacks the storage" in refusal(rezipped(path, lambda name, data: None if name == "data/0" else data))
    assert "beyond its storage" in refusal(rezipped(path, lambda name, data: data[4:] if name == "data/0" else data))
    assert "no end" in refusal(with_pickle(path, lambda data: data[:-1]))
    wider = with_pickle(path, lambda data: data.replace(b"M" + struct.pack("<H", 300) + b"\x85", b"M\xff\xff\x85"))
    assert "beyond its storage" in refusal(wider)
    assert "protocol 2 to 5" in refusal(save({}, pickle_protocol=1))
    with zipfile.ZipFile(path, "a") as archive:  # by which torch.load also knows one
        archive.writestr("model/constants.pkl", pickle.dumps((), 2))
    assert "TorchScript" in refusal(path)
    path.write_bytes(pickle.dumps({"w": torch.ones(2)}))
    assert "not as torch.save writes" in refusal(path)


@forms
def test_bytes_that_were_lost_or_added_are_noticed(save, zipped):
    path = save({"a": torch.randn(3000), "b": torch.randn(3000)}, zipped)
    whole = path.read_bytes()
    for damaged, cause in [
        (whole[:-1], "cut short"),
        (whole[:9000], "cut short"),
        (whole[:200], "cut short"),
        (whole[:9000] + b"\0" + whole[9000:], "damaged"),
        (whole[:9000] + whole, "damaged"),
    ]:
        path.write_bytes(damaged)
        assert cause in refusal(path)


def test_a_changed_byte_in_the_pickle_is_noticed():
    buffer = io.BytesIO()
    torch.save({"weight": torch.ones(2)}, buffer)
    with pytest.raises(tensorlift.Error, match="CRC-32"):
        tensorlift._core.checkpoint.Checkpoint(buffer.getvalue().replace(b"weight", b"height"), in_memory=True)


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 8))
    model[3].weight = model[2].weight
    return model.eval()


@pytest.mark.parametrize("key", [None, "state_dict", "model", "params_ema", "model_state_dict", "module"])
def test_load_into_and_stream_take_the_model_out_of_its_wrapper(save, key):
    trained, x = network(0).to(memory_format=torch.channels_last), torch.randn(2, 3, 3, 3)
    others = {"epoch": 1, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}}
    path = save({**others, key: trained.state_dict()} if key else trained.state_dict())
    model = network(1)
    assert tensorlift.load_into(model, path) == ([], [])
    assert_same(model.state_dict(), trained.state_dict())
    assert model[3].weight is model[2].weight
    with torch.no_grad():
        assert torch.equal(tensorlift.stream(network(2), path, device="cpu")(x), model(x))


def test_rename_picks_among_wrappers(save):
    plain, averaged, model = network(0).state_dict(), network(1).state_dict(), network(2)
    path = save({"params": plain, "params_ema": averaged})
    for rename, expected in (None, averaged), ({"params": ""}, plain), ({"params_ema": ""}, averaged):
        tensorlift.load_into(model, path, rename=rename)
        assert_same(model.state_dict(), expected)


@pytest.mark.parametrize("nested", [False, True])
def test_a_module_that_is_named_like_a_wrapper_keeps_its_name(save, nested):
    trained, model = (nn.ModuleDict({"model": nn.Linear(2, 2), "head": nn.Linear(2, 1)}) for _ in range(2))
    path = save({name: each.state_dict() for name, each in trained.items()} if nested else trained.state_dict())
    tensorlift.load_into(model, path)
    assert_same(model.state_dict(), trained.state_dict())
