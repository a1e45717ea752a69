"""`load_into` beside `load_state_dict`, on models that run code of their own in it."""

import copy

import pytest
import safetensors.torch
import torch
import transformers
from support.tensors import assert_same, noise
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations
from torch.testing._internal.two_tensor import TwoTensor

import tensorlift
from tensorlift._io import hooked_load as _hooked_load

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")


def net(middle=None):
    return nn.Sequential(nn.Linear(4, 4), middle or nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def stored_for(model):
    return {name: torch.rand(each.shape).to(each.dtype) for name, each in model.state_dict().items()}


def state_of(model):
    loose = {name: each for name, each in vars(model[1]).items() if name == "derived"}
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers()) | loose


def pre_hooked(hook, at=1):
    model = net()
    (model if at is None else model[at]).register_load_state_dict_pre_hook(lambda _, *given: hook(*given[:2]))
    return model


def post_hooked(hook):
    model = net()
    model[1].register_load_state_dict_post_hook(lambda module, keys: hook(model, module, keys))
    return model


def derive(model, module, _):
    module.derived = module.weight.detach() + model[0].weight.detach()


def forgive(_, __, keys):
    keys.unexpected_keys.remove("1.old")


def rename_old(state, prefix):
    state[prefix + "weight"] = state.pop(prefix + "old").t()


def rebuild(state, _):
    doubled = {name: 2 * value for name, value in copy.deepcopy(state).items()}
    state.clear()
    state.update(doubled)


def rewrite_through_copies(state, prefix):
    state[prefix + "weight"] = dict(state)[prefix + "old"] + {**state}[prefix + "old"] + state.copy()[prefix + "old"]
    del state[prefix + "old"]


class Clamping(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.weight.data.clamp_(max=0.5)


class Remembering(nn.Linear):
    def get_extra_state(self):
        return torch.zeros(3)

    def set_extra_state(self, state):
        self.derived = state


class Negating(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({name: -value for name, value in state.items()}, strict)


class Halving(nn.Parameter):
    def copy_(self, values):
        return super().copy_(values / 2)


def halving():
    model = net()
    model[1].weight = Halving(model[1].weight.data)
    return model


def tied():
    def double(model, *_):
        model[0].weight.data.mul_(2)

    model = post_hooked(double)
    model[3].weight = model[0].weight
    return model


def with_old_name(state):
    state["1.old"] = state.pop("1.weight")


def with_old_weight_norm(state):
    for old, new in ("weight_g", "original0"), ("weight_v", "original1"):
        state[f"1.{old}"] = state.pop(f"1.parametrizations.weight.{new}")


MODELS = {
    "post-hook": (lambda: post_hooked(derive), None),
    "post-hook that forgives": (lambda: post_hooked(forgive), lambda state: state.update({"1.old": torch.ones(1)})),
    "post-hook on a tied weight": (tied, None),
    "pre-hook that renames": (lambda: pre_hooked(rename_old), with_old_name),
    "pre-hook that copies": (lambda: pre_hooked(rewrite_through_copies), with_old_name),
    "pre-hook that writes": (lambda: pre_hooked(lambda state, _: state.get("3.bias").mul_(3), None), None),
    "pre-hook that rebuilds": (lambda: pre_hooked(rebuild, None), None),
    "_load_from_state_dict": (lambda: net(Clamping(4, 4)), None),
    "load_state_dict": (lambda: Negating(*net()), None),
    "extra state": (lambda: net(Remembering(4, 4)), None),
    "subclass": (halving, None),
    "checkpoint wrapper": (lambda: net(checkpoint_wrapper(nn.Linear(4, 4))), None),
    "checkpoint wrapper around a hook": (lambda: net(checkpoint_wrapper(Clamping(4, 4))), None),
    "weight_norm": (lambda: net(parametrizations.weight_norm(nn.Linear(4, 4))), None),
    "weight_norm from old names": (lambda: net(parametrizations.weight_norm(nn.Linear(4, 4))), with_old_weight_norm),
    "old weight_norm": (lambda: net(nn.utils.weight_norm(nn.Linear(4, 4))), None),
    "no count of batches": (lambda: net(Clamping(4, 4)), lambda state: state.pop("2.num_batches_tracked")),
}


@pytest.mark.parametrize("start", ["real", "meta"])
@pytest.mark.parametrize("name", MODELS)
def test_the_result_is_that_of_load_state_dict(write, device, name, start):
    make, change = MODELS[name]
    expected = make().to(device)
    stored = stored_for(expected)
    if change:
        change(stored)
    path = write(stored)
    expected.load_state_dict(safetensors.torch.load_file(path))
    with torch.device("meta" if start == "meta" else "cpu"):
        model = make()
    assert tensorlift.load_into(model, path, device=device) == ([], [])
    found, wanted = state_of(model), state_of(expected)
    assert {name: (type(each), each.device) for name, each in found.items()} == {
        name: (type(each), each.device) for name, each in wanted.items()
    }
    assert_same(*({name: each.data.cpu() for name, each in state.items()} for state in (found, wanted)))


def test_only_what_a_hook_asks_for_passes_through_host_memory(write, monkeypatch):
    read, asked = _hooked_load._Loader.read, []
    monkeypatch.setattr(
        _hooked_load._Loader, "read", lambda self, entries: asked.extend(entries) or read(self, entries)
    )
    model = pre_hooked(lambda state, _: rename_old(state, "1."), None)
    stored = stored_for(model)
    with_old_name(stored)
    tensorlift.load_into(model, write(stored))
    assert sorted(entry.name for entry in asked) == ["1.bias", "1.old"]
    assert torch.equal(model[3].weight, stored["3.weight"])


def test_a_lazy_module_takes_its_shape(write, device):
    stored, model = stored_for(net()), net(nn.LazyLinear(4))
    tensorlift.load_into(model, write(stored), device={"": device, "1": device})
    assert_same(model.state_dict(), stored, device)


def test_a_wrapper_subclass_copies_for_itself(write):
    model = nn.Module()
    model.register_buffer("pair", TwoTensor(torch.zeros(3), torch.zeros(3)))
    tensorlift.load_into(model, write({"pair": torch.arange(3.0)}))
    assert model.pair.a.tolist() == model.pair.b.tolist() == [0, 1, 2]


@pytest.mark.parametrize("middle", [nn.Linear, Clamping])
def test_a_compiled_model_takes_names_with_and_without_its_level(write, middle):
    expected = net(middle(4, 4))
    stored = stored_for(expected)
    expected.load_state_dict(stored)
    for prefix in "", "_orig_mod.":
        model = net(middle(4, 4))
        tensorlift.load_into(torch.compile(model), write({prefix + name: each for name, each in stored.items()}))
        assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("middle", [nn.Linear, Clamping])
def test_a_non_persistent_buffer_is_never_filled(write, middle):
    def make():
        model = net(middle(4, 4))
        model[0].register_buffer("mask", torch.ones(2), persistent=False)
        return model

    model = make()
    path = write(stored_for(model) | {"0.mask": torch.zeros(2)})
    with pytest.raises(tensorlift.Error, match=r"no place for '0\.mask'"):
        tensorlift.load_into(model, path)
    assert tensorlift.load_into(model, path, strict=False) == ([], ["0.mask"])
    assert model[0].mask.tolist() == [1, 1]
    with torch.device("meta"):
        model = make()
    with pytest.raises(tensorlift.Error, match=r"'0\.mask' would stay on the meta device"):
        tensorlift.load_into(model, path, device="cpu", strict=False)
    assert all(each.is_meta for each in model.parameters())


def test_a_meta_tensor_that_no_hook_fills_is_never_left_uninitialised(write):
    with torch.device("meta"):
        model = net(Clamping(4, 4))
        model[1].register_buffer("mask", torch.ones(2), persistent=False)
    with pytest.raises(tensorlift.Error, match=r"'1\.mask' would stay on the meta device"):
        tensorlift.load_into(model, write(stored_for(net())), device="cpu")
    assert all(each.is_meta for each in (*model.parameters(), model[1].mask))


@pytest.mark.parametrize(
    ("change", "words"),
    [({"3.bias": None}, "lacks '3.bias'"), ({"x": noise((1,))}, "no place for 'x'"), ({"3.bias": noise((5,))}, "5")],
)
def test_what_no_hook_can_correct_is_refused_before_anything_is_written(write, change, words):
    model = net(Clamping(4, 4))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(tensorlift.Error, match=words):
        tensorlift.load_into(model, write({k: v for k, v in (stored_for(model) | change).items() if v is not None}))
    assert_same(model.state_dict(), before)


def test_the_keys_of_a_hooked_module_are_those_of_load_state_dict(write):
    stored = stored_for(net()) | {"1.x": torch.ones(1), "y": torch.ones(1)}
    del stored["1.bias"], stored["3.bias"]
    expected = net(Remembering(4, 4)).load_state_dict(stored, strict=False)
    assert tensorlift.load_into(net(Remembering(4, 4)), write(stored), strict=False) == tuple(expected)
    with pytest.raises(tensorlift.Error, match=r"lacks '1\._extra_state'"):
        tensorlift.load_into(net(Remembering(4, 4)), write(stored_for(net())))
    with pytest.raises(tensorlift.Error, match=r"size mismatch for 1\.bias"):
        tensorlift.load_into(net(Clamping(4, 4)), write(stored_for(net()) | {"1.bias": torch.ones(5)}))


def test_a_scalar_is_filled_from_a_vector_of_one(write):
    model = nn.ParameterDict({"gain": torch.zeros(())})
    tensorlift.load_into(model, write({"gain": torch.full((1,), 7.0)}))
    assert model.gain.tolist() == 7


def test_mamba_renames_its_old_embedding_and_stays_tied(write):
    config = transformers.MambaConfig(vocab_size=20, hidden_size=8, state_size=2, num_hidden_layers=1)
    expected = transformers.MambaForCausalLM(config).state_dict()
    stored = {name.replace("embeddings.", "embedding."): each for name, each in expected.items() if "head" not in name}
    with torch.device("meta"):
        model = transformers.MambaForCausalLM(config)
    tensorlift.load_into(model, write(stored), device="cpu")
    assert_same(model.state_dict(), expected)
    assert model.lm_head.weight is model.backbone.embeddings.weight


class Upgrading(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *arguments):
        rename_old(state, prefix)
        state.setdefault(prefix + "bias", torch.full((4,), 0.25, dtype=torch.float64))
        super()._load_from_state_dict(state, prefix, *arguments)


class Resizing(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *arguments):
        self.weight = nn.Parameter(self.weight.new_empty(state[prefix + "weight"].shape))
        super()._load_from_state_dict(state, prefix, *arguments)


class Copying(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.data.copy_(state[prefix + "weight"].flip(0))
        self.bias.data.copy_(torch.ones_like(self.bias))


class KeepingARow(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        row = self.weight.data[0]
        super()._load_from_state_dict(*arguments)
        row.zero_()


class Unwrapping(nn.Sequential):
    def load_state_dict(self, state):
        super().load_state_dict({name.removeprefix("module."): value for name, value in state.items()})


class Deriving(nn.Sequential):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.derived = [2 * self[0].weight]


def without_bias(state):
    with_old_name(state)
    del state["1.bias"]


def wrapped(state):
    for name in list(state):
        state[f"module.{name}"] = state.pop(name)


STREAMED = MODELS | {
    "post-hook that edits": (
        lambda: post_hooked(lambda _, layer, __: layer.weight.data.clamp_(max=0.5) is None or None),
        None,
    ),
    "override that upgrades": (lambda: net(Upgrading(4, 4)), without_bias),
    "override that resizes": (lambda: net(Resizing(2, 4)), lambda state: state.update({"1.weight": torch.rand(4, 4)})),
    "override that copies": (lambda: net(Copying(4, 4)), None),
    "override that writes to a view": (lambda: net(KeepingARow(4, 4)), None),
    "override that renames": (lambda: Unwrapping(*net()), wrapped),
    "override that derives": (lambda: Deriving(*net()), None),
}
REFUSED = {"_load_from_state_dict": "cannot be repeated", "subclass": "pass over", "override that derives": "keeps a"}
REFUSED["override that writes to a view"] = "cannot be repeated"


@pytest.mark.parametrize("start", ["cpu", "meta"])
@pytest.mark.parametrize(
    "name", [name for name in STREAMED if name.startswith(("post", "over", "load", "extra", "_load", "subclass"))]
)
def test_streaming_gives_the_result_of_load_state_dict_or_refuses(write, name, start):
    make, change = STREAMED[name]
    expected, inputs = make().eval(), torch.rand(2, 4)
    stored = stored_for(expected)
    if change:
        change(stored)
    path = write(stored)
    with torch.device(start):
        model = make().eval()
    if name == "post-hook on a tied weight":
        stored["0.weight"] = stored["3.weight"].clone()
        path = write(stored)
    if name in REFUSED:
        parameters = list(map(id, model.parameters()))
        with pytest.raises(tensorlift.Error, match=REFUSED[name]):
            tensorlift.stream(model, path, device="cpu")
        assert list(map(id, model.parameters())) == parameters
        return
    expected.load_state_dict(safetensors.torch.load_file(path))
    tensorlift.stream(model, path, device="cpu")
    assert "streamed" in repr(model[3].weight)
    with torch.no_grad():
        assert_same(*({name: each.clone() for name, each in state_of(one).items()} for one in (model, expected)))
        assert torch.equal(*(one.eval()(inputs.abs()).nan_to_num() for one in (model, expected)))


def test_streaming_is_strict_about_what_no_hook_excuses(write):
    for make in (MODELS["post-hook"][0], MODELS["extra state"][0]):
        model = make()
        with pytest.raises(tensorlift.Error, match="no place for 'other'"):
            tensorlift.stream(model, write(stored_for(model) | {"other": torch.ones(1)}), device="cpu")
        assert "streamed" not in repr(model[3].weight)


@pytest.mark.parametrize("name", ["pre-hook that renames", "weight_norm from old names"])
def test_streaming_repeats_what_a_pre_hook_does(write, name):
    make, change = MODELS[name]
    expected, model, inputs = make().eval(), make().eval(), torch.rand(2, 4)
    stored = {key: tensor.clone() for key, tensor in make().state_dict().items()}
    change(stored)
    tensorlift.stream(model, write(stored), device="cpu")
    expected.load_state_dict(stored)
    with torch.no_grad():
        assert torch.equal(model(inputs), expected(inputs))


def test_streaming_refuses_a_pre_hook_that_it_cannot_repeat(write):
    def keep(module, state, prefix, *_):
        module.kept = state[prefix + "weight"]

    with pytest.raises(tensorlift.Error, match="cannot be repeated"):
        tensorlift.stream(MODELS["pre-hook that writes"][0](), write(stored_for(net())), device="cpu")
    model = net()
    model[3].register_load_state_dict_pre_hook(keep)
    with pytest.raises(tensorlift.Error, match="keeps a stored tensor"):
        tensorlift.stream(model, write(stored_for(net())), device="cpu")


@pytest.mark.parametrize("name", ["checkpoint wrapper", "weight_norm"])
def test_streaming_takes_a_hook_that_changes_nothing(write, name):
    expected, model, inputs = MODELS[name][0]().eval(), MODELS[name][0]().eval(), torch.rand(2, 4)
    tensorlift.stream(model, write(expected.state_dict()), device="cpu")
    with torch.no_grad():
        assert torch.equal(model(inputs), expected(inputs))
