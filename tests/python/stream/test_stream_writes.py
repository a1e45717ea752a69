"""A write to a streamed weight takes effect or is refused, however it is made."""

import copy
import ctypes
import pickle

import numpy as np
import pytest
import torch
from support.toy import BLOCK, WIDTH, report
from torch import nn

import tensorlift
from tensorlift._stream import writes

MODES = [torch.no_grad, torch.inference_mode]


def past_the_counter(weight):
    """As a kernel of an extension does, on any device."""
    torch.empty(0, dtype=weight.dtype, device=weight.device).set_(weight.untyped_storage())[
        weight.storage_offset() + 5
    ].neg_()


WRITES = {
    "data": lambda weight: weight.data.mul_(2),
    "data assigned": lambda weight: setattr(weight, "data", weight * 2),
    "data by index": lambda weight: weight.data.__setitem__(0, 1),
    "data of a view": lambda weight: weight.T[1:].view(-1, weight.shape[0]).data.zero_(),
    "data of a part": lambda weight: weight.chunk(2)[1].data.zero_(),
    "detach": lambda weight: weight.detach().zero_(),
    "out": lambda weight: torch.neg(weight, out=weight.data),
    "init": lambda weight: nn.init.normal_(weight.data),
}
ON_THE_CPU = {
    "numpy": lambda weight: weight.detach().numpy().fill(0),
    "numpy of a row": lambda weight: np.asarray(weight.data[3]).fill(0),
    "pointer": lambda weight: ctypes.memset(weight[0].data_ptr(), 0, 4),
}


def ways(device):
    return (WRITES | ON_THE_CPU if device == "cpu" else WRITES).items()


def writing(layer, write):
    return layer.register_forward_pre_hook(lambda module, _: (write(module.weight), None)[1])


# Between calls the other ways are edits, which are kept.
THROUGH_A_VIEW = set(ON_THE_CPU)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("inside", [True, False])
def test_a_write_at_any_step_is_refused_and_undone(pair, tokens, device, mode, inside):
    for name, write in ways(device):
        if not inside and name not in THROUGH_A_VIEW:
            continue
        resident, model = pair(ram="64MiB")
        layer, expected = model.blocks[7].up, resident(tokens)
        with mode():
            for _ in range(4):  # the 5th use is not one whose bytes are compared anyway
                model(tokens)
            with pytest.raises(tensorlift.Error, match=r"'blocks\.7.*(changed its weights|is streamed)"):  # noqa: PT012
                hook = writing(layer, write) if inside else None
                if not inside:
                    write(layer.weight)
                model(tokens)
                pytest.fail(name)
            if hook:
                hook.remove()
            assert all(torch.equal(model(tokens), expected) for _ in range(3)), name


def test_a_write_in_a_model_that_fits_is_refused_by_that_call_and_undone(pair, device):
    x = torch.ones(WIDTH, device=device)
    for name, write in ways(device):
        resident, model = pair(lambda: nn.Linear(WIDTH, WIDTH))
        for _ in range(5):
            model(x)
        with writing(model, write), pytest.raises(tensorlift.Error, match="changed its weights"):  # noqa: PT012
            model(x)
            pytest.fail(name)
        assert all(torch.equal(model(x), resident(x)) for _ in range(3)), name


@pytest.mark.parametrize("mode", MODES)
def test_a_write_to_a_dequantised_weight_is_refused(write, device, mode):
    path, x = write({"weight": torch.ones(4, 4).to(torch.float8_e4m3fn)}), torch.ones(4, device=device)
    for name, change in (*ways(device), ("kernel", past_the_counter)):
        model = tensorlift.stream(nn.Linear(4, 4, bias=False), path, device=device)
        hook = writing(model, change)
        with mode():
            with pytest.raises(tensorlift.Error, match="changed its weights"):
                model(x)
            hook.remove()
            assert model(x).tolist() == [4] * 4, name


@pytest.mark.parametrize("write", [past_the_counter, lambda weight: torch.Tensor.t(weight).data.neg_()])
def test_a_write_that_only_the_bytes_show_is_refused(pair, tokens, write):
    resident, model = pair(ram="64MiB")
    model(tokens)
    hook = writing(model.blocks[7].down, write)
    with pytest.raises(tensorlift.Error, match=r"'blocks\.7' changed its weights"):
        model(tokens)
    hook.remove()
    assert report(model)["used"] == {"vram": 0, "ram": 0}
    assert torch.equal(model(tokens), resident(tokens))


def test_bytes_are_compared_ever_more_rarely(pair, device, monkeypatch):
    _, model = pair(lambda: nn.Linear(WIDTH, WIDTH))
    writing(model, lambda weight: (weight.data_ptr(), weight.data.sum()))
    compared, checksums = [], writes._checksums
    monkeypatch.setattr(writes, "_checksums", lambda *given: (compared.append(step), checksums(*given))[1])
    for step in range(1, 40):  # noqa: B007
        model(torch.ones(WIDTH, device=device))
    assert sorted(set(compared)) == [1, 2, 4, 8, 16, 32]


def test_the_source_of_a_computed_weight_is_not_compared(write, device, monkeypatch):
    path = write({"weight": torch.ones(4, 4).to(torch.float8_e4m3fn)})
    model = tensorlift.stream(nn.Linear(4, 4, bias=False), path, device=device)
    compared, equal = [], torch.equal
    monkeypatch.setattr(torch, "equal", lambda *sums: (compared.append(sums[0].nbytes), equal(*sums))[1])
    with torch.no_grad():
        assert model(torch.ones(4, device=device)).tolist() == [4] * 4
    assert compared == [4 * 4 * 4]  # the float32 weight alone


@pytest.mark.parametrize("as_array", [False, True])
def test_a_write_to_a_view_that_has_outlived_its_slot_is_refused(pair, tokens, device, as_array):
    if as_array and device != "cpu":
        pytest.skip("NumPy reaches only the CPU's memory")
    resident, model = pair()
    row = model.blocks[2].up.weight.detach().numpy()[0] if as_array else model.blocks[2].up.weight[0]
    for _ in range(2):
        assert torch.equal(model(tokens), resident(tokens))
        tensorlift.Streamer.of(model).trim()
    row.fill(0) if as_array else torch.zeros(WIDTH, device=device, out=row)  # its own methods would be edits
    with pytest.raises(tensorlift.Error, match=r"'blocks\.2' changed its weights"):
        model(tokens)
    assert torch.equal(model(tokens), resident(tokens))


def test_a_write_in_a_compiled_block_is_refused(pair, device):
    class Decaying(nn.Linear):
        def forward(self, x):
            if x.ndim > 1:
                self.weight.data.mul_(0.5)
            return x @ self.weight.data.T

    resident, model = pair(lambda: Decaying(WIDTH, WIDTH))
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    x = torch.ones(WIDTH, device=device)
    assert all(torch.equal(model(x), resident(x)) for _ in range(4))
    with pytest.raises(tensorlift.Error, match="changed its weights"):
        model(x[None])
    assert torch.equal(model(x), resident(x))


def test_reading_by_the_same_ways_is_no_write(pair, tokens):
    def read(weight):
        weight.data = weight.data.to(weight.dtype)
        copies = [copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), nn.Parameter(weight).clone()]
        assert [type(each) for each in copies] == [nn.Parameter, nn.Parameter, torch.Tensor]
        assert isinstance(weight, nn.Parameter)
        assert not isinstance(weight.data, nn.Parameter)
        weight[[0, 1]].data.zero_()
        assert np.array_equal(weight.detach().cpu().numpy(), copies[0].zero_().add(weight).cpu().numpy())

    resident, model = pair()
    writing(model.blocks[7].up, read)
    assert all(torch.equal(model(tokens), resident(tokens)) for _ in range(3))


def test_results_that_have_no_storage_are_no_views(pair, tokens):
    class Table(nn.Embedding):
        def forward(self, tokens):
            return torch.vmap(lambda row: self.weight[row])(tokens)

    resident, model = pair(lambda: Table(2000, WIDTH))
    assert torch.equal(model(tokens), resident(tokens))
    assert torch.equal(model.weight.to_sparse().to_dense(), resident.weight)


def test_a_weight_that_is_replaced_takes_effect(pair, tokens, device):
    resident, model = pair()
    new = torch.randn(4 * WIDTH, WIDTH, device=device)
    for each in (resident, model):
        each.blocks[0].up.weight = nn.Parameter(new.clone())
        each.load_state_dict({"blocks.1.up.weight": new.clone()}, strict=False, assign=True)
        each.load_state_dict({"blocks.1.up.bias": new[:, 0]}, strict=False)
        each.blocks[2].up.register_forward_pre_hook(lambda up, _: setattr(up, "weight", nn.Parameter(up.weight / 2)))
    assert all(torch.equal(model(tokens), resident(tokens)) for _ in range(3))


def test_load_state_dict_beyond_the_budget_is_refused_before_it_changes_a_small_weight(pair, tokens):
    resident, model = pair(ram=0)
    with pytest.raises(tensorlift.Error, match=r"cannot change .* do not fit"):
        model.load_state_dict({name: each + 1 for name, each in resident.state_dict().items()})
    assert torch.equal(model(tokens), resident(tokens))


def test_an_embedding_with_max_norm_keeps_its_rescaled_rows(pair, tokens):
    resident, model = pair(
        lambda: nn.Sequential(nn.Embedding(2000, WIDTH, max_norm=1), nn.Linear(WIDTH, WIDTH)), vram=BLOCK
    )
    assert all(torch.equal(model(each), resident(each)) for each in (tokens, tokens // 2))
    assert torch.equal(model[0].weight, resident[0].weight)
