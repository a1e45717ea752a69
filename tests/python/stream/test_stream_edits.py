"""A streamed model takes edits as an ordinary one does."""

import copy
import gc

import pytest
import safetensors.torch
import torch
from support.toy import BLOCK, BUDGET, WIDTH, Model, moved, report
from torch import nn
from torch.nn.utils import parametrize

import tensorlift


def swap_and_restore(model):
    old = model.mix.data
    model.mix.data = torch.zeros_like(old)
    model.mix.data = old


def grow_vocabulary(model):
    weight = model.embed.weight
    weight.data = torch.cat([weight.data[:1500], weight.data[:700] * 2])
    weight.data[3] = 1


def add_to_rows(model):
    model.mix.data[:3] += 1
    model.blocks[2].up.weight.T[5:9].data.mul_(3)
    model.mix[7] *= 2


def share(model):
    first, second, last = (model.blocks[number].up.weight for number in (0, 1, 7))
    first.data = last.data
    last.mul_(2)
    first.data[0] += 1
    old, second.data = second.data, last.data
    second.data = old


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


EDITS = {
    "cast": lambda model: model.double(),
    "cast that rounds": lambda model: model.bfloat16().float(),
    "cast of a layer": lambda model: model.blocks[2].up.half().float(),
    "edit, then cast": lambda model: (model.mix.add_(1), model.half().float()),
    "cast, then edit": lambda model: model.bfloat16().float().mix.mul_(3),
    "in place": lambda model: model.mix.add_(1).mul_(2),
    "through .data": lambda model: model.blocks[4].up.weight.data.zero_(),
    "through state_dict": lambda model: model.state_dict()["mix"].neg_(),
    "assign": lambda model: setattr(model.mix, "data", torch.ones_like(model.mix)),
    "assign another weight": lambda model: setattr(model.blocks[0].up.weight, "data", model.blocks[7].up.weight.data),
    "through a view": add_to_rows,
    "cast, then through a view": lambda model: add_to_rows(model.bfloat16().float()),
    "share, then edit": share,
    "swap and restore": swap_and_restore,
    "resize a tied weight": grow_vocabulary,
    "transpose": lambda model: model.mix.t_(),
    "out=": lambda model: torch.neg(model.mix, out=model.mix),
    "init": lambda model: nn.init.constant_(model.mix, 0.5),
    "foreach": lambda model: torch._foreach_mul_([model.mix, model.blocks[1].up.weight], 2),
    "aten": lambda model: torch.ops.aten._foreach_zero_.default([model.mix]),
    "inplace=True": lambda model: nn.functional.relu(model.mix, inplace=True),
    "load_state_dict": lambda model: model.load_state_dict({"mix": torch.eye(WIDTH)}, strict=False),
    "parametrize": lambda model: parametrize.register_parametrization(model.blocks[1].up, "weight", Doubled()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_gives_the_result_of_a_resident_model(pair, tokens, edit, mode):
    resident, model = pair(vram=2 * BUDGET)
    parameters = list(model.parameters())
    model(tokens)
    edit(resident)
    with mode():
        edit(model)
    assert all(torch.equal(model(tokens), resident(tokens)) for _ in range(3))
    assert {id(each) for each in model.parameters()} == {id(each) for each in parameters}
    wanted = resident.state_dict()
    assert all(torch.equal(each, wanted[name]) for name, each in model.state_dict().items())
    assert report(model)["used"]["vram"] <= report(model)["budget"]["vram"] <= 2 * BUDGET


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cast", [False, True])
def test_views_follow_their_weight_and_each_other(pair, tokens, device, mode, cast):
    def history(model):
        layer, views, seen = model.bfloat16().float().blocks[2].up if cast else model.blocks[2].up, [], []
        hook = layer.register_forward_pre_hook(lambda module, _: views.append(module.weight[2:4]))
        model(tokens)
        hook.remove()
        weight = layer.weight
        views += [weight[3], torch.transpose(weight, 0, 1).unfold(1, 2, 2), model.blocks[2].down.weight[1]]
        views += [weight.detach().numpy()] if device == "cpu" else []
        model(tokens)
        edits = [
            lambda: weight.mul_(2),
            lambda: weight.data.add_(1),
            lambda: views[1].neg_(),
            lambda: weight[2:4].mul_(3),
            lambda: layer.load_state_dict({"weight": torch.ones_like(weight)}, strict=False),
            lambda: setattr(weight, "data", torch.zeros_like(weight)),  # which leaves the views behind
            lambda: weight.add_(5),
        ]
        for edit in edits:
            edit()
            seen += [*(torch.as_tensor(view).clone() for view in views), model(tokens)]
        return seen

    resident, model = pair(vram=2 * BUDGET, ram="64MiB")
    expected = history(resident)
    with mode():
        assert all(torch.equal(*each) for each in zip(history(model), expected, strict=True))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_older_view_follows_any_write_to_an_edited_weight(pair, tokens, mode):
    def history(model):
        old, weight = model.mix[3], model.mix.mul_(2)
        writes = [
            lambda: torch.neg(weight[4], out=weight[3]),
            lambda: torch.add(weight, 1, out=weight.T.unfold(0, 1, 1)[..., 0].T),
            lambda: nn.functional.relu(weight, inplace=True),
            lambda: torch._foreach_add_([weight[3]], 1),
        ]
        return [each for write in writes for each in (write(), old.clone(), model(tokens))[1:]]

    resident, model = pair(vram=2 * BUDGET)
    expected = history(resident)
    with mode():
        assert all(torch.equal(*each) for each in zip(history(model), expected, strict=True))


def test_a_write_that_an_older_view_would_miss_is_refused(pair, tokens, device):
    _, model = pair(vram=2 * BUDGET)
    layer, seen = model.blocks[2].up, []
    old = layer.weight[3]
    layer.weight.mul_(2)
    layer.register_forward_pre_hook(lambda module, _: seen.append(module.weight[3]))
    model(tokens)
    torch.neg(old, out=seen[0])
    with pytest.raises(tensorlift.Error, match="missed that"):
        model(tokens)
    if device == "cpu":
        with pytest.raises(ValueError, match="read-only"):
            layer.weight.detach().numpy().fill(0)
        del old
        layer.weight.detach().numpy().fill(0)
        assert not layer.weight.any()


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("take", [lambda weight: weight[3], torch.Tensor.detach], ids=["view", "alias"])
def test_an_edit_after_a_transpose_is_refused_while_the_old_layout_is_held(pair, tokens, edited, take):
    resident, model = pair(vram=4 * BUDGET)
    held = [take(each.mix.add_(1) if edited else each.mix) for each in (resident, model)]
    for each in (resident, model):
        each.mix.t_().t_().t_()
    for edit in (lambda: model.mix.mul_(2), lambda: model.mix[0].mul_(2), lambda: held[1].mul_(2)):
        with pytest.raises(tensorlift.Error, match="PyTorch would also change"):
            edit()
    assert torch.equal(*held)
    held.clear()
    assert torch.equal(model.mix.mul_(2), resident.mix.mul_(2))
    assert torch.equal(model(tokens), resident(tokens))


@pytest.mark.parametrize("edited", [False, True])
def test_an_edit_is_refused_while_another_weight_is_a_view_of_it(pair, tokens, edited):
    resident, model = pair(vram=4 * BUDGET)
    for each in (resident, model):
        up, down = each.blocks[1].up.weight, each.blocks[2].down.weight
        down.data = (up.add_(1) if edited else up).T
    for weight in (up, down):
        with pytest.raises(tensorlift.Error, match="PyTorch would also change"):
            weight.mul_(2)
    model.load_state_dict(resident.state_dict())
    assert torch.equal(model(tokens), resident(tokens))
    for each in (resident, model):
        each.blocks[2].down.weight.data = each.blocks[2].down.weight.clone()
        each.blocks[1].up.weight.mul_(2)
    assert torch.equal(model(tokens), resident(tokens))


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("one_streamer", [False, True])
def test_an_edit_is_refused_while_another_model_shares_the_weight(pair, tokens, device, edited, one_streamer):
    options = {"streamer": tensorlift.Streamer(device, vram=4 * BUDGET)} if one_streamer else {"vram": 4 * BUDGET}
    (resident, model), (other_resident, other) = pair(**options), pair(**options)
    for taker, giver in ((resident, other_resident), (model, other)):
        taker.mix.data = (giver.mix.add_(1) if edited else giver.mix).data
    for edit in (lambda: model.mix.mul_(2), lambda: other.mix.mul_(2), lambda: other.mix[0].mul_(2)):
        with pytest.raises(tensorlift.Error, match="PyTorch would also change"):
            edit()
    assert torch.equal(other(tokens), other_resident(tokens))
    tensorlift.Streamer.of(other).remove(other)
    for each in (resident, model):
        each.mix.mul_(2)
    assert torch.equal(model(tokens), resident(tokens))


def test_an_edit_that_does_not_fit_leaves_the_views_too(pair, tokens):
    resident, model = pair(ram=0)
    views = [block.up.weight[0] for block in model.blocks]
    with pytest.raises(tensorlift.Error, match="do not fit"):
        model.load_state_dict({name: 2 * each for name, each in resident.state_dict().items() if "up.w" in name}, False)
    with pytest.raises(tensorlift.Error, match="do not fit"):  # noqa: PT012
        for view, block in zip(views, resident.blocks, strict=True):
            view.add_(1)
            block.up.weight[0].add_(1)
    assert all(torch.equal(view, block.up.weight[0]) for view, block in zip(views, resident.blocks, strict=True))
    assert torch.equal(model(tokens), resident(tokens))


def test_modules_keep_their_classes_and_copies_keep_nothing_of_the_streamer(pair):
    resident, model = pair()
    assert [type(each) for each in model.modules()] == [type(each) for each in resident.modules()]
    attributes = [vars(each).keys() for each in resident.modules()]
    assert [vars(each).keys() for each in copy.deepcopy(model).modules()] == attributes
    tensorlift.Streamer.of(model).remove(model)
    assert [vars(each).keys() for each in model.modules()] == attributes


def test_a_cast_reads_nothing_and_casting_back_returns_the_budget(pair):
    _, model = pair(vram=2 * BUDGET)
    assert model.double().mix.dtype == torch.float64
    assert report(model)["budget"]["vram"] < 2 * BUDGET
    model.float()
    assert (moved(model), report(model)["budget"]["vram"]) == (0, 2 * BUDGET)


def test_a_cast_that_does_not_fit_changes_nothing(pair, tokens):
    resident, model = pair(vram=3 * BLOCK)
    with pytest.raises(tensorlift.Error, match="no room"):
        model.double()
    assert torch.equal(model(tokens), resident(tokens))


def test_channels_last_is_replayed(pair, device):
    resident, model = pair(lambda: nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 1)))
    x = torch.randn(1, 32, 8, 8, device=device)
    for each in (resident, model):
        each.to(memory_format=torch.channels_last)
    assert moved(model) == 0
    assert [each.stride() for each in model.parameters()] == [each.stride() for each in resident.parameters()]
    assert torch.equal(model(x), resident(x))


def test_edits_count_in_the_budget_until_their_model_goes(pair, tokens, device):
    streamer = tensorlift.Streamer(device, vram=BUDGET, ram=2 * BLOCK)
    resident, model = pair(streamer=streamer)
    with pytest.raises(tensorlift.Error, match="do not fit in the streamer's budget"):  # noqa: PT012
        for ours, theirs in zip(model.blocks, resident.blocks, strict=True):
            ours.up.weight.mul_(2)
            theirs.up.weight.mul_(2)
    assert torch.equal(model(tokens), resident(tokens))
    assert streamer.stats()["budget"]["vram"] < BUDGET
    streamer.remove(model)
    gc.collect()
    assert streamer.stats()["budget"]["vram"] == BUDGET


def test_loading_the_same_weights_needs_no_memory(pair):
    resident, model = pair()
    model.load_state_dict(resident.state_dict())
    assert report(model)["budget"]["vram"] == BUDGET


@pytest.mark.parametrize("edit", ["cast", "in place"])
def test_gradients_pass_through_edited_weights(pair, device, edit):
    gradients = []
    for model in pair(vram=2 * BUDGET):
        model.blocks[0].up.weight.mul_(2) if edit == "in place" else model.blocks[0].half().float()
        x = torch.ones(3, WIDTH, device=device).cumsum(1).requires_grad_()
        with torch.enable_grad():
            gradients += torch.autograd.grad(model.requires_grad_(False).blocks[0](x).square().sum(), x)
    assert torch.equal(*gradients)


def test_an_edit_between_forward_and_backward_is_an_error(pair, device):
    _, model = pair(vram=2 * BUDGET)
    model.blocks[0].half().float()
    with torch.enable_grad():
        loss = model.blocks[0](torch.randn(3, WIDTH, device=device, requires_grad=True)).sum()
    model.blocks[0].up.weight.mul_(2)
    with pytest.raises(tensorlift.Error, match="modified by an in-place"):
        loss.backward()


def test_safetensors_saves_the_edited_model_with_its_ties(pair, tmp_path, tokens, device):
    resident, model = pair()
    for each in (resident, model):
        each.mix.add_(1)
    safetensors.torch.save_model(model, tmp_path / "saved.safetensors")
    safetensors.torch.load_model(loaded := Model().to(device), tmp_path / "saved.safetensors")
    assert torch.equal(loaded(tokens), resident(tokens))
    assert len(safetensors.torch.load_file(tmp_path / "saved.safetensors")) == len(model.state_dict()) - 1


@pytest.mark.parametrize("before_streaming", [False, True])
def test_an_edit_through_an_alias_survives_channels_last(pair, before_streaming):
    def build():
        model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3))
        return model.to(memory_format=torch.channels_last) if before_streaming and model[0].weight.is_meta else model

    models = pair(build)
    for model in models:
        for layer in model if before_streaming else model.to(memory_format=torch.channels_last):
            layer.weight.data.mul_(2)
    assert all(torch.equal(ours.weight, theirs.weight) for ours, theirs in zip(*models, strict=True))


class KeepsItsPrecision(nn.Sequential):
    def _apply(self, function, recurse=True):
        return super()._apply(lambda tensor: tensor.to(function(tensor).device), recurse)


def test_a_cast_spares_a_module_that_opts_out(pair):
    models = pair(lambda: nn.Sequential(nn.Linear(64, 64), KeepsItsPrecision(nn.Linear(64, 64))))
    for theirs, ours in zip(*(model.bfloat16().parameters() for model in models), strict=True):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours, theirs)


def test_an_edit_shows_in_the_version_that_caches_watch(pair):
    _, model = pair()
    versions = [model.mix._version, model.mix.add_(1)._version, model.mix.add_(1)._version]
    assert len(set(versions)) == 3


def test_removing_a_model_reaches_a_parametrized_weight(pair):
    _, model = pair()
    EDITS["parametrize"](model)
    tensorlift.Streamer.of(model).remove(model)
    assert model.blocks[1].up.parametrizations.weight.original.is_meta
    assert model.head.weight is model.embed.weight


def test_a_copy_of_a_modules_attributes_runs_its_own_children(pair, tokens):
    results = []
    for model in pair():
        twin = object.__new__(type(model))
        vars(twin).update(vars(model), _modules=model._modules | {"blocks": model.blocks[:3]})
        results.append(twin(tokens))
    assert torch.equal(*results)
