"""What a program may do with a streamed weight: reading, copying, writing and gradients."""

import copy
import pickle

import pytest
import torch
from support.toy import BLOCK, WIDTH, Block, moved
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import tensorlift
from tensorlift._stream import runtime


def test_weights_can_be_inspected_read_and_copied_outside_a_call(pair, tokens, device):
    resident, model = pair()
    assert {(each.device.type, each.dtype) for each in model.parameters()} == {(device, torch.float32)}
    assert model.to(device).float() is model
    assert isinstance(model.mix, nn.Parameter)
    assert "'mix'" in repr(model.mix)
    assert torch.zeros_like(model.mix).shape == tokens.to(model.mix).new_ones(WIDTH, WIDTH).shape
    assert model.head.weight.data_ptr() == model.embed.weight.data.data_ptr() != model.mix.data_ptr()
    assert moved(model) == 0
    views = {name: tensor[:1] for name, tensor in model.state_dict().items()}
    assert all(torch.equal(views[name], tensor[:1]) for name, tensor in resident.state_dict().items())
    twin = copy.deepcopy(model)
    assert torch.equal(twin.requires_grad_()(tokens), resident(tokens))
    assert twin.half().mix.dtype == torch.float16


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.to("meta"),
        lambda model: model.blocks[0].up.to("meta"),
        lambda model: setattr(model.mix, "data", torch.zeros(WIDTH, WIDTH, device="meta")),
        lambda model: int(model.mix.data_ptr()),
        lambda model: model.mix.data.data_ptr() + 4,
    ],
)
def test_moving_a_streamed_weight_or_taking_its_address_is_refused_and_changes_nothing(pair, tokens, change):
    resident, model = pair()
    with pytest.raises(tensorlift.Error, match="is streamed"):
        change(model)
    assert torch.equal(model(tokens), resident(tokens))


def test_a_module_that_writes_to_its_weights_is_an_error_and_leaves_no_trace(pair, tokens):
    resident, model = pair(vram=16 * BLOCK)
    hook = model.blocks[3].up.register_forward_pre_hook(lambda module, _: module.weight.mul_(2) is None or None)
    with pytest.raises(tensorlift.Error, match=r"'blocks\.3' changed its weights"):
        model(tokens)
    hook.remove()
    assert torch.equal(model(tokens), resident(tokens))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_weight_that_is_dequantised_at_each_use_is_an_error_too(write, device, mode):
    stored = {"weight": torch.ones(4, 4).to(torch.float8_e4m3fn)}
    model = tensorlift.stream(nn.Linear(4, 4, bias=False), write(stored), device=device)
    x = torch.ones(4, device=device)
    with mode():
        torch.neg(x, out=model.weight[0])
        with pytest.raises(tensorlift.Error, match="changed its weights"):
            model(x)
        assert model(x).tolist() == [4] * 4
        model.register_forward_pre_hook(lambda module, _: module.weight.mul_(2) is None or None)
        with pytest.raises(tensorlift.Error, match="changed its weights"):
            model(x)


def test_small_buffers_in_another_dtype_keep_what_is_written_to_them(write, device):
    resident, x = nn.BatchNorm1d(3), torch.randn(5, 3, dtype=torch.float64, device=device)
    model = tensorlift.stream(nn.BatchNorm1d(3).double(), write(resident.state_dict()), device=device)
    for each in (model, resident.to(x)) * 2:
        each(x)
    assert torch.equal(model.running_mean, resident.running_mean)


def test_autocast_is_exact_and_keeps_no_cast_of_a_weight(pair, tokens, device):
    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if operation is torch.ops.aten._to_copy.default and result.dim() == 2:
                casts.append(StorageWeakRef(result.untyped_storage()))
            return result

    (resident, model), casts = pair(), []
    with torch.autocast(device):
        with Casts():
            result = model(tokens)
            result[..., :WIDTH] @ model.mix
        assert len(casts) > 24
        assert all(cast.expired() for cast in casts)
        assert torch.equal(result, resident(tokens))


def test_a_weight_that_a_parent_read_is_released_on_the_stream_that_read_it(pair, monkeypatch):
    _, model = pair()
    current, released = [0], []
    monkeypatch.setattr(runtime, "current_stream", lambda _: current[0])
    release = runtime.Lease.release
    monkeypatch.setattr(runtime.Lease, "release", lambda hold, by, on: (released.append(on), release(hold, by, 0)))
    for current[0], weight in ((1, model.mix), (1, model.mix), (2, model.mix), (3, model.head.weight)):
        weight.sum()
    assert released == [1, 2]
    tensorlift.Streamer.of(model).close()


def test_parametrized_layers_run_and_can_be_copied(pair, device):
    layer = lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))  # noqa: E731
    resident, model = pair(lambda: nn.Sequential(layer(), layer()))
    x = torch.randn(3, WIDTH, device=device)
    assert torch.equal(model(x), resident(x))
    assert torch.equal(copy.deepcopy(model)(x), resident(x))


def test_a_pickle_holds_an_ordinary_model_that_needs_no_tensorlift(pair, device):
    resident, model = pair(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)))
    pickled, x = pickle.dumps(model), torch.randn(3, WIDTH, device=device)
    assert b"tensorlift" not in pickled
    assert torch.equal(pickle.loads(pickled).double()(x.double()), resident.double()(x.double()))


def test_a_module_may_replace_a_streamed_buffer(pair):
    def build():
        module = nn.Identity()
        module.register_buffer("table", torch.randn(1 << 18))
        module.register_forward_hook(lambda self, *_: setattr(self, "table", self.table + 1))
        return module

    resident, model = pair(build)
    for each in (resident, model) * 2:
        each(None)
    assert torch.equal(model.table, resident.table)


def test_gradients_of_streamed_weights_are_a_clear_error(pair):
    _, model = pair()
    with torch.enable_grad():
        loss = torch.ones(1, requires_grad=True).sum()
        for ask in (model.requires_grad_, lambda: torch.autograd.grad(loss, [model.mix])):
            with pytest.raises(tensorlift.Error, match="cannot have gradients"):
                ask()


def test_gradients_of_inputs_are_exact_and_hold_no_weights(pair, device):
    resident, model = pair(lambda: nn.Sequential(*(Block() for _ in range(12))))
    x = torch.randn(4, WIDTH, device=device, requires_grad=True)
    allocator = tensorlift.Streamer.of(model)._runtime.allocator
    with torch.enable_grad():
        losses = [each(x).square().sum() for each in (model, resident)]
        assert not any(slot.has_views() for slot in allocator.slots.values())
        assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in losses))
