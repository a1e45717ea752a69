"""Under `patch()`, `Module.to` leaves a model exactly as PyTorch does. Without a GPU, the CPU stands in for it."""

import contextlib
import os
import sys
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn

import tensorlift
from tensorlift._core.transfer import Transfer
from tensorlift.integrations import _torch
from tensorlift.integrations._patching import host, upload

MIB = 1 << 20


@pytest.fixture
def to(device, monkeypatch):
    """A device to which even the smallest module goes through the engine, in many batches."""
    monkeypatch.setattr(_torch, "DEVICE_TYPE", device)
    monkeypatch.setattr(_torch, "MIN_BYTES", 1)
    monkeypatch.setattr(upload, "MIN_FIRST_BYTES", 0)
    monkeypatch.setattr(upload, "_FIRST_BATCH_BYTES", 1)
    return device


def describe(model):
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    tensors |= {f"{name}.grad": each.grad for name, each in model.named_parameters() if each.grad is not None}
    first, described = {}, {}
    for name, each in tensors.items():
        described[name] = [type(each), each.device, each.dtype, each.shape, each.requires_grad, each.is_leaf]
        if isinstance(each, nn.Parameter):
            described[name].append(first.setdefault(id(each), name))
        if each.is_meta:
            continue
        dense = each.detach().to_dense().resolve_conj()
        described[name] += [dense.stride(), dense.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()]
        if each.is_cuda and not each.is_sparse and each.numel():
            storage = each.untyped_storage()
            described[name] += [first.setdefault(storage.data_ptr(), name), storage.nbytes(), each._version]
    return described


def same(build, move):
    """Checks that a move ends alike with and without the patch, and returns the engine's bytes."""

    def outcome():
        torch.manual_seed(0)
        model, error = build(), None
        try:
            assert move(model) is model
        except (RuntimeError, NotImplementedError) as raised:
            error = type(raised), str(raised)[:18]
        return describe(model), error

    expected, before = outcome(), tensorlift.stats()["bytes"]
    tensorlift.patch()
    assert outcome() == expected
    tensorlift.unpatch()
    return tensorlift.stats()["bytes"] - before


class Marked(nn.Parameter):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs) + 1


def menagerie():
    model = nn.Sequential(nn.Linear(300, 200), nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.LSTM(6, 7), nn.Linear(4, 4))
    model.append(nn.Linear(300, 200)).append(model[2]).append(nn.utils.parametrizations.weight_norm(nn.Linear(5, 5)))
    model.append(nn.Conv2d(4, 6, 1).to(memory_format=torch.channels_last)).append(nn.Conv2d(4, 6, 3))
    model[-1].to(memory_format=torch.channels_last)
    model[5].weight = model[0].weight
    model[0].weight.grad = torch.randn(200, 300)
    model[1].bias.requires_grad_(False)
    bits = torch.randint(-(2**31), 2**31, (70_001,), dtype=torch.int32)  # NaNs of every kind, and subnormals
    whole = torch.randn(8, 9)
    buffers = {"bits": bits.view(torch.float32), "halves": bits.view(torch.float16), "whole": whole, "again": whole}
    buffers |= {"rows": whole[2:5], "columns": whole[:, 1:4], "turned": whole.t(), "spread": whole[0].expand(3, 9)}
    buffers |= {"scalar": torch.tensor(1.5), "none": torch.empty(0, 3), "flags": whole > 0, "absent": None}
    buffers |= {"sparse": whole.to_sparse(), "tracked": torch.ones(3, requires_grad=True) * 2}
    buffers |= {"fp8": whole.to(torch.float8_e4m3fn)}
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


MOVES = {
    "plain": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "non_blocking": {"non_blocking": True},
    "non_blocking cast": {"non_blocking": True, "dtype": torch.bfloat16},
    "channels_last": {"memory_format": torch.channels_last},
}


@pytest.mark.parametrize("options", MOVES.values(), ids=MOVES)
def test_every_kind_of_tensor_ends_as_pytorch_leaves_it(to, options):
    assert same(menagerie, lambda model: model.to(to, **options)) > 0


@pytest.mark.parametrize("mode", ["swap", "overwrite"])
def test_pytorchs_other_ways_to_replace_parameters(to, mode):
    switch = getattr(torch.__future__, f"set_{mode}_module_params_on_conversion")
    switch(True)
    try:
        assert same(menagerie, lambda model: model.to(to, torch.float64)) > 0
    finally:
        switch(False)


def layers(count=6, width=64):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.device("meta")])
def test_each_byte_goes_through_the_engine_once(to, context):
    def move(model):
        with context():
            return model.to(to)

    assert same(layers, move) == 6 * 64 * 64 * 4


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_and_a_conjugate_view(to):
    def build():
        model = nn.Sequential(getattr(torch.jit, "script", nn.Sequential)(layers()))  # new releases lack it
        model.register_buffer("conjugate", torch.randn(5, dtype=torch.complex64).conj())
        return model

    assert same(build, lambda model: model.to(to)) == 6 * 64 * 64 * 4


def test_an_override_sees_finished_weights_and_its_edits_arrive(to):
    def build():
        class Meddler(nn.Linear):
            def _apply(self, fn):
                assert fn.__name__ == "convert"
                model[4].weight.data.add_(1)
                super()._apply(fn)
                self.register_buffer("total", self.weight.detach() + model[0].weight.detach())
                return self

        model = layers()
        model[2] = Meddler(64, 64, bias=False)
        model[3].weight = Marked(model[3].weight.data)
        return model

    assert same(build, lambda model: model.to(to)) == 5 * 64 * 64 * 4


def test_an_error_leaves_the_same_half_moved_model(to):
    def build():
        return layers().insert(3, nn.Linear(2, 2, device="meta"))

    assert same(build, lambda model: model.to(to, torch.float16)) == 3 * 64 * 64 * 2


def fail_at(monkeypatch, owner, name, call, error):
    original, calls = getattr(owner, name), []

    def failing(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(Transfer, "wait_batch", tensorlift.Error("broken")), (torch, "empty_strided", torch.OutOfMemoryError())],
)
def test_pytorch_finishes_what_the_engine_cannot(to, monkeypatch, owner, name, error):
    fail_at(monkeypatch, owner, name, 3, error)
    assert 0 < same(lambda: layers(12), lambda model: model.to(to, torch.float16)) < 12 * 64 * 64 * 2


def test_ctrl_c_leaves_each_weight_whole(to, monkeypatch):
    model = layers()
    expected = [each.detach().clone() for each in model.parameters()]
    fail_at(monkeypatch, Transfer, "wait_batch", 3, KeyboardInterrupt())
    tensorlift.patch()
    with pytest.raises(KeyboardInterrupt):
        model.to(to, torch.float64)
    assert [each.dtype for each in model.parameters()] == [torch.float64] * 2 + [torch.float32] * 4
    assert all(torch.equal(each.cpu().float(), old) for each, old in zip(model.parameters(), expected, strict=True))


def test_host_memory_is_released_as_the_move_goes(to, monkeypatch):
    model, wait, alive = layers(12), Transfer.wait_batch, []
    storages = [weakref.ref(each.untyped_storage()) for each in model.parameters()]

    def counting(*args):
        alive.append(sum(storage() is not None for storage in storages))
        wait(*args)

    monkeypatch.setattr(Transfer, "wait_batch", counting)
    tensorlift.patch()
    model.to(to)
    assert alive == list(range(12, 0, -1))


def test_a_mode_that_watches_each_call_still_sees_them(to):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result * 2 if func is torch.Tensor.to else result

    def move(model):
        with Doubling():
            return model.to(to)

    assert same(layers, move) == 0


def test_a_small_module_is_left_to_pytorch(device, monkeypatch):
    monkeypatch.setattr(_torch, "DEVICE_TYPE", device)
    assert same(menagerie, lambda model: model.to(device, torch.float16)) == 0


def test_unpatch_restores_the_method():
    original = nn.Module._apply
    tensorlift.patch()
    assert nn.Module._apply is not original
    tensorlift.unpatch()
    assert nn.Module._apply is original


def test_pytorch_is_patched_in_the_middle_of_its_import(python):
    script = """
        import tensorlift
        tensorlift.patch()
        import torch
        print(hasattr(torch.nn.Module._apply, "__wrapped__"), torch.nn.Linear(2, 2).to(torch.half).weight.dtype)
    """
    result = python(script)
    assert (result.stdout, result.stderr) == ("True torch.float16\n", "")


@pytest.mark.parametrize("faithful", [True, False])
def test_a_later_pytorch_is_served_only_if_it_passes_the_self_test(to, monkeypatch, caplog, faithful):
    monkeypatch.setattr(torch, "__version__", "99.0.0")
    monkeypatch.setattr(host, "_reported", set())
    if not faithful:
        monkeypatch.setattr(torch, "empty_strided", lambda shape, _, **options: torch.empty(shape, **options))
    assert same(layers, lambda model: model.to(to)) == (6 * 64 * 64 * 4 if faithful else 0)
    assert ("self-test gave another result" in caplog.text) != faithful


def mapped(path):
    """A model whose 4 weights of 1 MiB are safetensors' private mapping of a file."""
    path.unlink(missing_ok=True)
    safetensors.torch.save_file(layers(4, 512).state_dict(), path)
    model = layers(4, 512)
    model.load_state_dict(safetensors.torch.load_file(path), assign=True)
    return model


def copied_from_memory():
    return sum(path["bytes"] for path in tensorlift.stats()["paths"] if path["io"] == "memory")


def test_a_mapped_weight_that_was_edited_arrives_edited_and_the_others_come_from_the_file(to, tmp_path):
    def build():
        model = mapped(tmp_path / "model.safetensors")
        model[1].weight.data[300, 7] = 42
        assert model[2].weight.sum().isfinite()  # reading a page does not make it the process's own
        return model

    before = copied_from_memory()
    assert same(build, lambda model: model.to(to)) == 4 * MIB
    if sys.platform != "linux" or not os.path.exists("/proc/self/pagemap"):
        return
    with open("/proc/self/mountinfo") as mounts:
        number = f" {os.major(tmp_path.stat().st_dev)}:{os.minor(tmp_path.stat().st_dev)} "
        if any(number in line and line.split(" - ")[1].startswith(("ext4", "xfs", "tmpfs")) for line in mounts):
            assert copied_from_memory() - before == MIB


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors (deleted)"])
def test_a_mapped_file_that_was_replaced_gives_the_old_weights(to, tmp_path, name):
    def build():
        model = mapped(path := tmp_path / "model.safetensors")
        size = path.stat().st_size
        path.unlink()
        (tmp_path / name).write_bytes(bytes(size))
        return model

    assert same(build, lambda model: model.to(to)) == 4 * MIB


def test_a_streamed_model_is_left_to_its_own_override(to, tmp_path):
    mapped(path := tmp_path / "model.safetensors")
    tensorlift.patch()
    with torch.device("meta"):
        model = layers(4, 512)
    tensorlift.stream(model, path, device=to, vram=3 * MIB)
    inputs, types = torch.randn(2, 512, device=to), [type(each) for each in model.parameters()]
    with torch.no_grad():
        expected = model(inputs)
        assert model.to(to) is model
        assert [type(each) for each in model.parameters()] == types
        assert torch.equal(model(inputs), expected)


@pytest.mark.gpu
def test_cuda_on_a_side_stream_and_the_peak_of_memory():
    peaks = []

    def move(model):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.cuda.stream(torch.cuda.Stream()):
            scratch = torch.empty(320 * MIB, dtype=torch.uint8, device="cuda")
            torch.cuda._sleep(100_000_000)
            scratch.fill_(7)  # still to run when its memory is used again
            del scratch
            model.cuda()
        torch.cuda.synchronize()
        peaks.append(torch.cuda.max_memory_allocated() - before)
        return model

    assert same(lambda: layers(20, 2048), move) == 320 * MIB
    assert peaks == [320 * MIB] * 2


@pytest.mark.gpu
def test_running_out_of_memory_stops_at_the_same_weight():
    def move(model):
        torch.cuda.empty_cache()
        room = torch.cuda.memory_reserved() + 200 * MIB
        with contextlib.ExitStack() as stack:
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
            torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
            return model.to("cuda")

    assert 0 < same(lambda: layers(20, 2048), move) < 320 * MIB
