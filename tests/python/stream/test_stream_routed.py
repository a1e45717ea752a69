"""Experts and embedding rows are fetched as they are chosen, and the others never reach the result."""

import weakref

import pytest
import torch
from support.toy import moved, report
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tensorlift
from tensorlift._stream.converted import ConvertedWeights

WIDTH, EXPERTS, PICKS, LAYERS = 64, 16, 2, 4
EXPERT = 2 * WIDTH * WIDTH * 4  # in bytes
TABLE = EXPERTS * EXPERT


class Merged(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 8) for _ in range(2))
        self.bias = nn.Parameter(torch.randn(EXPERTS, WIDTH))
        self.is_dense = False

    def forward(self, x, chosen, weights):
        if self.is_dense:
            every = torch.zeros(len(x), EXPERTS, device=x.device).scatter(1, chosen, weights)
            return ((torch.tanh(x @ self.up) @ self.down + self.bias[:, None]) * every.T[..., None]).sum(0)
        hidden = torch.tanh(torch.einsum("ti,tkio->tko", x, self.up[chosen]))
        outputs = torch.einsum("tki,tkio->tko", hidden, self.down[chosen]) + self.bias[chosen]
        return (outputs * weights[..., None]).sum(1)


class Listed(nn.ModuleList):
    def __init__(self):
        linear = lambda: nn.Linear(WIDTH, WIDTH, bias=False)  # noqa: E731
        super().__init__(nn.Sequential(linear(), nn.Tanh(), linear()) for _ in range(EXPERTS))


class Layer(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), experts()

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(PICKS)
        if not isinstance(self.experts, Listed):
            return x + self.experts(x, chosen, weights)
        result = x.clone()
        for number in chosen.unique().tolist():
            tokens, places = torch.where(chosen == number)
            result[tokens] += self.experts[number](x[tokens]) * weights[tokens, places, None]
        return result


@pytest.fixture
def mixture(pair):
    def make(experts=Merged, vram=2 * TABLE):
        torch.manual_seed(0)
        return pair(lambda: nn.Sequential(*(Layer(experts) for _ in range(LAYERS))), vram=vram)

    return make


def step(resident, model, tokens=1):
    """The bytes that it moved."""
    x, before = torch.randn(tokens, WIDTH).to(next(resident.parameters())), moved(model)
    assert torch.equal(model(x), resident(x))
    return moved(model) - before


@pytest.mark.parametrize("experts", [Merged, Listed])
def test_a_token_moves_only_its_experts_within_the_budget(mixture, experts):
    resident, model = mixture(experts)
    steps = [step(resident, model) for _ in range(12)]
    assert max(steps[3:]) <= LAYERS * PICKS * EXPERT
    assert step(resident, model, tokens=3) <= 3 * LAYERS * PICKS * EXPERT
    step(resident, model, tokens=200)
    step(resident, model)
    assert report(model)["used"]["vram"] <= 2 * TABLE
    assert all(
        each["planned"] == ("routed" if each["bytes"] >= EXPERT else "device") for each in report(model)["blocks"]
    )


@pytest.mark.parametrize("experts", [Merged, Listed])
def test_experts_that_are_chosen_again_stay_cached_through_a_long_prompt(mixture, device, experts):
    _, model = mixture(experts, vram=5 * TABLE // 2)
    x = torch.randn(1, WIDTH).to(device)
    for tokens in (x, x, x, torch.randn(200, WIDTH).to(device), x):
        model(tokens)
    before = report(model)["routed"]
    model(x)
    assert report(model)["routed"] == before | {
        "from_device": before["from_device"] + LAYERS * PICKS,
        "passes": before["passes"] + 1,
    }
    assert "% were cached on" in str(tensorlift.Streamer.of(model))


class Swallows(Merged):
    """Every expert counts, but a NaN would not show."""

    def forward(self, x, chosen, weights):
        return super().forward(x, chosen, weights) + self.up.nan_to_num(0).clamp(-1, 1).sum(0)[0]


class Neighbours(Merged):
    def forward(self, x, chosen, weights):
        return super().forward(x, (chosen + 1) % EXPERTS, weights)


class Counts(Merged):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("load", torch.zeros(EXPERTS))

    def forward(self, x, chosen, weights):
        self.calls += 1
        self.load[chosen] += 1
        return super().forward(x, chosen, weights) * self.calls + self.load.sum() + torch.rand((), device=x.device)


@pytest.mark.parametrize("experts", [Swallows, Neighbours])
def test_a_module_that_reads_other_experts_gets_them_all(mixture, experts):
    resident, model = mixture(experts)
    for _ in range(6):
        step(resident, model)


class ExpertsByRows(Merged):
    """As Llama 4's: each expert has a row for every token, which is 0 unless the token chose it."""

    def forward(self, rows):
        return (torch.tanh(rows.view(EXPERTS, -1, WIDTH) @ self.up + self.is_dense) @ self.down).sum(0)


def test_experts_with_only_rows_of_zeros_stay_behind_unless_they_add_something(pair):
    class Zeroing(Layer):
        def forward(self, x):
            weights, chosen = self.router(x).softmax(-1).topk(PICKS)
            every = x.new_zeros(len(x), EXPERTS).scatter(1, chosen, weights)
            return x + self.experts((every.T[..., None] * x).flatten(0, 1))

    resident, model = pair(lambda: nn.Sequential(*(Zeroing(ExpertsByRows) for _ in range(LAYERS))), vram=2 * TABLE)
    for is_dense in (False, True, False):
        for layer in (*resident, *model):
            layer.experts.is_dense = is_dense
        step(resident, model, tokens=200)
        assert ([step(resident, model) for _ in range(4)][-1] > LAYERS * PICKS * EXPERT) == is_dense
    backward_step(resident, model)


def test_a_change_to_multiplying_every_expert_by_zero_is_noticed(mixture):
    resident, model = mixture()
    for is_dense in (False, True, False):
        for layer in (*resident, *model):
            layer.experts.is_dense = is_dense
        assert ([step(resident, model) for _ in range(4)][-1] > TABLE) == is_dense


def test_probing_leaves_no_trace(mixture, device):
    resident, model = mixture(Counts)
    x, results = torch.randn(1, WIDTH).to(device), []
    for each in (resident, model):
        torch.manual_seed(1)
        results.append(torch.cat([each(x), each(x)]))
    assert torch.equal(*results)
    assert report(model)["routed"]["passes"]


def test_a_probe_leaves_a_view_of_the_experts_alone(mixture):
    resident, model = mixture()
    for _ in range(2):
        step(resident, model, tokens=200)
    view, x = model[-1].experts.up[:], torch.randn(1, WIDTH).to(resident[0].experts.up)
    assert torch.equal(model[-1](x), resident[-1](x))
    assert torch.equal(view, resident[-1].experts.up)


def test_a_dispatch_mode_counts_no_probe(mixture, device):
    x, counts = torch.randn(1, WIDTH, device=device), []
    for each in mixture():
        with FlopCounterMode(display=False) as counter:
            each(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


class Points(Merged):
    """As a Triton kernel's launch does."""

    def forward(self, x, chosen, weights):
        assert self.up.data_ptr() % 16 == 0
        return super().forward(x, chosen, weights)


def test_poison_is_not_mistaken_for_a_write_through_a_pointer(mixture):
    resident, model = mixture(Points)
    assert [step(resident, model) for _ in range(4)][-1] <= LAYERS * PICKS * EXPERT


def test_a_hook_may_change_the_choice_or_read_the_weights(mixture):
    resident, model = mixture()
    step(resident, model)
    for each in (resident, model):
        each[1].experts.register_forward_pre_hook(lambda _, args: (args[0], (args[1] + 1) % EXPERTS, args[2]))
        each[2].experts.register_forward_hook(lambda module, _, result: result + module.up.sum())
    step(resident, model)


@pytest.mark.parametrize("kind", [Merged, Points])
def test_a_weight_that_is_read_through_another_reference_is_whole(mixture, kind):
    resident, model = mixture(kind)
    for _ in range(2):
        step(resident, model)
    for each in (resident, model):
        experts = each[3].experts
        inner, up = experts.forward, experts.up
        experts.forward = lambda *args, inner=inner, up=up: inner(*args) + up.sum()
    for _ in range(3):
        step(resident, model)


def test_edits_and_casts_apply_to_routed_experts(mixture):
    resident, model = mixture(vram=3 * TABLE)
    step(resident, model)
    for each in (resident, model):
        each[0].experts.up.mul_(2)
    step(resident, model)
    resident.bfloat16(), model.bfloat16()
    for _ in range(3):
        step(resident, model)


def test_a_cast_of_some_experts_is_never_kept_as_the_whole(mixture, monkeypatch):
    resident, model = mixture(vram=3 * TABLE)
    resident.bfloat16(), model.bfloat16()
    monkeypatch.setattr(ConvertedWeights, "make_room", lambda *_: True)  # as just after a default budget has shrunk
    for _ in range(4):
        step(resident, model)


class Looped(Merged):
    """Its graph holds views of the weights themselves."""

    def forward(self, x, chosen, weights):
        outputs = [torch.tanh(x @ self.up[each]) @ self.down[each] for each in chosen[0].tolist()]
        return (torch.stack(outputs, 1) * weights[..., None]).sum(1)


class LeaksBackward(Looped):
    """Only its gradient reads the other experts."""

    def forward(self, x, chosen, weights):
        x, everything = x.clone(), self.up.sum(0)
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient @ everything)
        return super().forward(x, chosen, weights)


def backward_step(resident, model, call=lambda model, x: model(x)):
    """The bytes that it moved."""
    x, before = torch.randn(1, WIDTH).to(next(resident.parameters())).requires_grad_(), moved(model)
    with torch.enable_grad():
        assert torch.equal(*(torch.autograd.grad(call(each, x).sum(), x)[0] for each in (resident, model)))
    return moved(model) - before


@pytest.mark.parametrize("experts", [Looped, Listed, LeaksBackward])
def test_gradients_move_only_the_chosen_experts_if_they_read_no_others(mixture, experts):
    resident, model = mixture(experts)
    for _ in range(3):
        step(resident, model)
    last = [backward_step(resident, model) for _ in range(4)][-1]
    assert (last <= 2 * LAYERS * PICKS * EXPERT) == (experts is not LeaksBackward)


def test_a_probe_stays_out_of_a_gradient_checkpoint(mixture):
    resident, model = mixture(Looped)
    recomputed = lambda model, x: checkpoint(model, x, use_reentrant=False)  # noqa: E731
    assert [backward_step(resident, model, recomputed) for _ in range(4)][-1] <= 2 * LAYERS * PICKS * EXPERT


class Gated(Looped):
    def __init__(self):
        super().__init__()
        self.gate = nn.LayerNorm(WIDTH)

    def forward(self, x, chosen, weights):
        return self.gate(super().forward(x, chosen, weights))


def test_backward_hooks_get_no_gradients_from_a_probe(mixture):
    models, seen = mixture(Gated), []
    for each in models:
        each[0].experts.gate.bias.requires_grad_().register_hook(lambda _: seen.append("parameter"))
        each[1].experts.gate.register_full_backward_hook(lambda *_: seen.append("module"))
    backward_step(*models)
    assert seen == ["module"] * 2


class Remembers(Merged):
    def forward(self, x, chosen, weights):
        self.doubled = getattr(self, "doubled", 2 * self.up)
        return super().forward(x, chosen, weights) + self.doubled[chosen].sum((1, 2))


def test_a_module_that_keeps_a_copy_of_its_experts_gets_them_all(mixture):
    resident, model = mixture(Remembers)
    for _ in range(6):
        step(resident, model)


def test_experts_that_fit_stay_whole_until_the_budget_shrinks(mixture):
    resident, model = mixture(vram=5 * TABLE)
    assert [step(resident, model) for _ in range(20)][-1] == 0
    assert {each["planned"] for each in report(model)["blocks"]} == {"device"}
    tensorlift.Streamer.of(model).resize(vram=2 * TABLE)
    assert 0 < [step(resident, model) for _ in range(4)][-1] <= LAYERS * PICKS * EXPERT


def test_the_least_budget_is_one_table_and_its_biases(mixture):
    resident, model = mixture(vram=TABLE + 2 * EXPERTS * WIDTH * 4)
    for tokens in (1, 200, 1, 1):
        step(resident, model, tokens)


@pytest.mark.parametrize("experts", [Merged, Listed])
def test_any_budget_that_is_accepted_serves_nothing_but_long_prompts(pair, experts):
    class Attending(Layer):
        def __init__(self):
            super().__init__(experts)
            self.attention = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))

        def forward(self, x):
            return super().forward(self.attention(x))

    for vram in (10 * TABLE // 8, 14 * TABLE // 8):
        resident, model = pair(lambda: nn.Sequential(*(Attending() for _ in range(LAYERS))), vram=vram)
        for _ in range(5):
            step(resident, model, tokens=200)


class Scaled(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 3


@pytest.mark.parametrize("kind", [nn.Embedding, Scaled])
def test_a_large_embedding_moves_only_the_rows_in_use(pair, device, kind):
    rows, width = 8192, 256
    build = lambda: nn.Sequential(kind(rows, width, padding_idx=3), nn.Linear(width, rows // 2))  # noqa: E731
    resident, model = pair(build, vram=rows * width * 4)
    model(torch.tensor([0], device=device))
    for tokens in (torch.tensor(7), torch.tensor([[rows - 1, 3, 3], [7, 0, 9]]).int(), torch.randint(rows, (2, 400))):
        before = moved(model)
        assert torch.equal(model(tokens.to(device)), resident(tokens.to(device)))
        assert 0 < moved(model) - before <= len(tokens.unique()) * width * 4
    assert torch.equal(model[0].weight.sum(0), resident[0].weight.sum(0))
    if torch.device(device).type == "cpu":
        with pytest.raises(IndexError):
            model(torch.tensor([rows]))


def test_a_block_that_stays_reuses_its_tensors_until_it_changes_or_leaves(mixture):
    resident, model = mixture(vram=6 * TABLE)
    seen = []
    model[0].router.register_forward_hook(lambda module, *_: seen.append(weakref.ref(module.weight)))
    for _ in range(3):
        step(resident, model)
    assert seen[1]() is seen[2]() is not None
    for each in (resident, model):
        each[1].router.weight.neg_()
        each[2].router.weight = nn.Parameter(resident[0].router.weight.clone())
    step(resident, model)
    assert seen[-1]() is not None
    tensorlift.Streamer.of(model).trim()
    assert all(each() is None for each in seen)
    step(resident, model)
