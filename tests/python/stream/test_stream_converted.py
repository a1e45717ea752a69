"""A weight is converted once if the budget can spare its final form, and the result is the same either way."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
from support.quantised import gguf_values, random_blocks, write_gguf
from support.toy import moved
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tensorlift
from tensorlift._io.transforms import dequantize

LAYERS, SIDE = 8, 128
BLOCKS = [random_blocks("Q4_0", (SIDE, SIDE), largest=0.2, seed=seed) for seed in range(LAYERS)]
FINAL, STORED = 4 * SIDE * SIDE, BLOCKS[0].numel()
ROOMY = "8MiB"


def layers():
    return nn.Sequential(*(nn.Linear(SIDE, SIDE, bias=False) for _ in BLOCKS))


@pytest.fixture
def file(tmp_path):
    return write_gguf(tmp_path / "a.gguf", {f"{at}.weight": (blocks, "Q4_0") for at, blocks in enumerate(BLOCKS)})


@pytest.fixture
def resident(device):
    model = layers().requires_grad_(False)
    model.load_state_dict({f"{at}.weight": gguf_values(blocks, "Q4_0") for at, blocks in enumerate(BLOCKS)})
    return model.to(device)


@pytest.fixture
def conversions(monkeypatch, resident, device):
    """Runs a model, checks its output, and gives the number of weights that were dequantised for it."""
    made, from_blocks, inputs = [], dequantize.from_blocks, torch.randn(2, SIDE, device=device)
    storages = weakref.WeakSet()

    def watch(layer, *_):
        storages.add(layer.weight.untyped_storage())

    def run(model):
        before, own = len(made), inputs.to(resident[0].weight.dtype)
        with contextlib.ExitStack() as hooks:
            for layer in model:
                hooks.enter_context(layer.register_forward_hook(watch))
            result = model(own)
        assert torch.equal(result, resident(own))
        return len(made) - before

    monkeypatch.setattr(dequantize, "from_blocks", lambda *given, **more: made.append(1) or from_blocks(*given, **more))
    run.alive = lambda: len(storages)
    return run


def test_with_room_each_weight_is_converted_once_and_counted(file, conversions, device):
    model = tensorlift.stream(layers(), file, device=device, vram=ROOMY)
    assert [conversions(model) for _ in range(3)] == [LAYERS, 0, 0]
    assert tensorlift.Streamer.of(model).stats()["used"]["vram"] == LAYERS * FINAL
    assert "are kept in their converted form" in str(tensorlift.Streamer.of(model))


def test_only_what_the_budget_spares_is_kept(file, conversions, device):
    model = tensorlift.stream(layers(), file, device=device, vram=ROOMY)
    streamer = tensorlift.Streamer.of(model)
    conversions(model)
    for spare in (3, 0, LAYERS):
        budget = streamer.stats()["least_vram"] + (LAYERS - spare) * STORED + spare * FINAL
        streamer.resize(vram=budget)
        assert conversions.alive() * FINAL <= budget - FINAL
        conversions(model), conversions(model)
        before = moved(model)
        assert [conversions(model) for _ in range(2)] == [LAYERS - spare] * 2
        assert moved(model) == before
        assert streamer.stats()["used"]["vram"] + FINAL <= budget


def test_trimming_and_dropping_a_model_free_what_was_kept(file, conversions, device):
    streamer = tensorlift.Streamer(device)
    model = tensorlift.stream(layers(), file, streamer=streamer)
    assert (conversions(model), conversions.alive()) == (LAYERS, LAYERS)
    streamer.trim()
    assert (conversions.alive(), conversions(model), conversions(model)) == (0, LAYERS, 0)
    del model
    gc.collect()
    assert conversions.alive() == 0


def test_an_idle_model_gives_way(file, conversions, device):
    streamer = tensorlift.Streamer(device, vram=2 * LAYERS * STORED + (LAYERS + 2) * FINAL)
    one, other = (tensorlift.stream(layers(), file, streamer=streamer) for _ in range(2))
    assert [conversions(model) for model in (one, one, other, other)] == [LAYERS, 0, LAYERS, 0]
    assert conversions.alive() == LAYERS


def test_models_that_fit_together_both_keep_only_their_final_form(file, conversions, device):
    streamer = tensorlift.Streamer(device, vram=(2 * LAYERS + 2) * FINAL)
    one, other = (tensorlift.stream(layers(), file, streamer=streamer) for _ in range(2))
    assert [conversions(model) for model in (one, other) * 3] == [LAYERS, LAYERS, 0, 0, 0, 0]


def test_a_budget_that_falls_as_a_plain_model_starts_frees_what_was_kept(file, conversions, write, device):
    streamer = tensorlift.Streamer(device, vram=ROOMY)
    model = tensorlift.stream(layers(), file, streamer=streamer)
    plain = tensorlift.stream(layers(), write(layers().state_dict()), streamer=streamer)
    assert (conversions(model), conversions.alive()) == (LAYERS, LAYERS)
    streamer._runtime.native.resize(LAYERS * FINAL, 0)  # as a GPU's default does, for the newcomer's activations
    plain(torch.ones(SIDE, device=device))
    assert conversions.alive() == 0


def test_edits_and_casts_replace_what_was_kept(file, conversions, resident, device):
    model = tensorlift.stream(layers(), file, device=device, vram=ROOMY)
    for change in (
        lambda each: each[1].weight.data.mul_(2),
        lambda each: each[2].weight.data[:3].add_(1),
        lambda each: each.to(torch.bfloat16),
        lambda each: each.float(),
    ):
        conversions(model)
        change(model), change(resident)
        conversions(model)
        assert conversions(model) == 0


def test_a_write_during_a_call_does_not_stay_in_what_was_kept(file, conversions, device):
    model = tensorlift.stream(layers(), file, device=device, vram=ROOMY)
    conversions(model)
    hook = model[3].register_forward_pre_hook(lambda layer, _: (layer.weight.data.zero_(), None)[1])
    with pytest.raises(tensorlift.Error, match="The change is undone"):
        conversions(model)
    hook.remove()
    assert [conversions(model) for _ in range(2)] == [LAYERS, 0]


@torch.enable_grad()
def test_backward_uses_what_was_kept(file, conversions, resident, device):
    model = tensorlift.stream(layers(), file, device=device, vram=ROOMY)
    inputs = torch.randn(2, SIDE, device=device, requires_grad=True)
    ours, theirs = (torch.autograd.grad(each(inputs).sum(), inputs)[0] for each in (model, resident))
    assert torch.equal(ours, theirs)
    assert conversions(model) == 0


@torch.enable_grad()
@pytest.mark.parametrize("has_room", [False, True])
def test_selective_checkpointing_sees_only_the_models_operations(file, resident, device, has_room):
    model = tensorlift.stream(layers(), file, device=device, vram=ROOMY if has_room else 3 * FINAL)
    inputs = torch.randn(2, SIDE, device=device, requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def gradient(own):
        forward = lambda x: own(x @ own[3].weight).tanh()  # noqa: E731
        return torch.autograd.grad(checkpoint(forward, inputs, use_reentrant=False, context_fn=contexts).sum(), inputs)

    for _ in range(2):
        assert torch.equal(*gradient(model), *gradient(resident))


class Mixed(nn.Module):
    """Its weights lie elsewhere in its final form, and it saves views of them for backward."""

    def __init__(self):
        super().__init__()
        self.first, self.plain, self.last = (nn.Parameter(torch.empty(SIDE, SIDE), False) for _ in range(3))

    def forward(self, x):
        return (x @ self.first.T @ self.plain[:, 5:].contiguous() @ self.plain[5:])[:, 3:] @ self.last[3:]


@torch.enable_grad()
@pytest.mark.parametrize("is_replaced", [False, True])
def test_backward_finds_a_weight_whose_block_has_changed_form(tmp_path, device, is_replaced):
    stored = {"first": (BLOCKS[0], "Q4_0"), "plain": torch.randn(SIDE, SIDE), "last": (BLOCKS[1], "Q4_0")}
    resident, inputs = Mixed(), torch.randn(2, SIDE, device=device, requires_grad=True)
    resident.load_state_dict(stored | {name: gguf_values(*stored[name]) for name in ("first", "last")})
    model = tensorlift.stream(Mixed(), write_gguf(tmp_path / "a.gguf", stored), device=device, vram=ROOMY)
    streamer, losses = tensorlift.Streamer.of(model), []
    for has_room in (is_replaced, not is_replaced):
        streamer.resize(vram=ROOMY if has_room else streamer.stats()["least_vram"])
        losses.append(model(inputs).square().sum())
        assert streamer.stats()["used"]["vram"] == (3 * FINAL if has_room else FINAL + 2 * STORED)
    wanted = torch.autograd.grad(resident.to(device)(inputs).square().sum(), inputs)[0]
    assert all(torch.equal(torch.autograd.grad(loss, inputs)[0], wanted) for loss in losses)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.outer, self.experts = layers()[0], nn.ModuleList(layers()[:4])

    def forward(self, x):
        return self.experts[2](self.outer(x))


def test_the_least_budget_works_around_a_block_that_was_replaced(tmp_path, resident, device):
    names = ["0.outer", *(f"0.experts.{at}" for at in range(4))]
    stored = {f"{name}.weight": (blocks, "Q4_0") for name, blocks in zip(names, BLOCKS, strict=False)}
    file, inputs = write_gguf(tmp_path / "a.gguf", stored), torch.randn(2, SIDE, device=device)
    model = tensorlift.stream(nn.Sequential(Nested()), file, device=device, vram=ROOMY)
    streamer = tensorlift.Streamer.of(model)
    with model[0].outer.register_forward_hook(lambda *_: streamer.resize(vram=streamer.stats()["least_vram"])):
        assert torch.equal(model(inputs), resident[3](resident[0](inputs)))
    assert torch.equal(model(inputs), resident[3](resident[0](inputs)))


def test_views_from_both_forms_follow_an_edit(file, conversions, resident, device):
    model = tensorlift.stream(layers(), file, device=device, vram=ROOMY)
    views = [model[2].weight[1]]
    conversions(model)
    views.append(model[2].weight[1])
    for each in (model, resident):
        each[2].weight.mul_(2)
    assert all(torch.equal(view, resident[2].weight[1]) for view in views)
    conversions(model)


def test_a_table_that_stays_but_cannot_be_kept_converts_only_the_rows_in_use(tmp_path, monkeypatch, device):
    blocks, rows, from_blocks = random_blocks("Q4_0", (8192, 1024), largest=1e4), [], dequantize.from_blocks
    monkeypatch.setattr(
        dequantize, "from_blocks", lambda data, *rest: rows.append(len(data)) or from_blocks(data, *rest)
    )
    file, indexes = write_gguf(tmp_path / "a.gguf", {"0.weight": (blocks, "Q4_0")}), torch.tensor([7, 8000, 7])
    for budget, expected in (("48MiB", [2, 2]), ("96MiB", [8192])):
        rows.clear()
        model = tensorlift.stream(
            nn.Sequential(nn.Embedding(8192, 1024, device="meta")), file, device=device, vram=budget
        )
        for _ in range(2):
            assert torch.equal(model(indexes.to(device)).cpu(), gguf_values(blocks[indexes], "Q4_0"))
        assert rows == expected
