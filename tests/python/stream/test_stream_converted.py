"""A weight is converted once if the budget can spare its final form, and the result is the same either way."""

import gc
import weakref

import pytest
import torch
from support.quantised import gguf_values, random_blocks, write_gguf
from torch import nn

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

    def counted(*arguments, **keywords):
        made.append(weakref.ref((result := from_blocks(*arguments, **keywords)).untyped_storage()))
        return result

    def run(model):
        before, own = len(made), inputs.to(resident[0].weight.dtype)
        assert torch.equal(model(own), resident(own))
        return len(made) - before

    monkeypatch.setattr(dequantize, "from_blocks", counted)
    run.alive = lambda: sum(each() is not None for each in made)
    return run


def test_with_room_each_weight_is_converted_once_and_counted(file, conversions, device):
    model = tensorlift.stream(layers(), file, device=device, vram=ROOMY)
    assert [conversions(model) for _ in range(3)] == [LAYERS, 0, 0]
    assert tensorlift.Streamer.of(model).stats()["used"]["vram"] >= LAYERS * (FINAL + STORED)
    assert "are kept in their converted form" in str(tensorlift.Streamer.of(model))


def test_only_what_the_budget_spares_is_kept(file, conversions, device):
    model = tensorlift.stream(layers(), file, device=device, vram=ROOMY)
    streamer = tensorlift.Streamer.of(model)
    conversions(model)
    for spare in (3, 0):
        streamer.resize(vram=(budget := streamer.stats()["least_vram"] + LAYERS * STORED + spare * FINAL))
        assert conversions.alive() == 0
        assert [conversions(model) for _ in range(3)] == [LAYERS, LAYERS - spare, LAYERS - spare]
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
    assert conversions(model) == 1


@torch.enable_grad()
def test_backward_uses_what_was_kept(file, conversions, resident, device):
    model = tensorlift.stream(layers(), file, device=device, vram=ROOMY)
    inputs = torch.randn(2, SIDE, device=device, requires_grad=True)
    ours, theirs = (torch.autograd.grad(each(inputs).sum(), inputs)[0] for each in (model, resident))
    assert torch.equal(ours, theirs)
    assert conversions.alive() == LAYERS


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
