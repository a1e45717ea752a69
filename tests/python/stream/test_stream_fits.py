"""A model that fits repeats its calls without the usual steps, and nothing that a program does then can show that."""

import gc
import sys
import threading
import weakref

import pytest
import torch
from support.toy import WIDTH, Block, moved, report
from torch import nn

import tensorlift
from tensorlift._stream import calls
from tensorlift._stream.writes import _detector_of

SETTLED = 9  # passes, after which the next 6 compare no bytes


class Layer(Block):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        return self.experts[1](super().forward(x))


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), Block(), Layer(), Block(), nn.Linear(WIDTH, WIDTH))
        self[4].weight = self[0].weight


@pytest.fixture
def x(device):
    return torch.randn(2, WIDTH, device=device)


@pytest.fixture
def usual(monkeypatch):
    """The modules whose calls were not repeated."""
    found, callee = [], calls._callee
    monkeypatch.setattr(calls, "_callee", lambda call: found.append(id(module := callee(call))) or module)
    return found


@pytest.fixture
def settled(pair, x):
    def make(mode=torch.no_grad, **options):
        resident, model = pair(Net, **options or {"vram": "16MiB"})
        with mode():
            for _ in range(SETTLED):
                model(x)
        return resident, model

    return make


def package_calls(work):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code))
    try:
        work()
    finally:
        sys.setprofile(None)
    return [each.co_name for each in names if "/tensorlift/_" in each.co_filename.replace("\\", "/")]


def test_a_settled_call_is_one_python_function_and_is_counted(settled, x):
    resident, model = settled()
    before = report(model)
    assert package_calls(lambda: model(x)) == ["_call"] * 6
    assert torch.equal(model(x), resident(x))
    after = report(model)
    uses = [now["uses"] - then["uses"] for now, then in zip(after["blocks"], before["blocks"], strict=True)]
    assert sorted(uses) == [0, 0, 0, 2, 2, 2, 2, 4]
    assert after["seconds"] > before["seconds"]


def test_a_listed_expert_settles_after_its_first_call(settled, x, usual):
    _, model = settled()
    usual.clear()
    for _ in range(4):
        model[2].experts[3](x)
    assert len(usual) == 1


def share(model):
    model[1].up.weight.data = model[3].up.weight.data


CHANGES = {
    "in place": lambda model: model[1].up.weight.mul_(2),
    "through a view": lambda model: model[2].experts[1].up.weight[3].neg_(),
    "tied": lambda model: model[4].weight.data.add_(1),
    "assign": lambda model: setattr(model[1].up.weight, "data", torch.ones_like(model[1].up.weight)),
    "share": share,
    "cast": lambda model: model.bfloat16().float(),
    "load_state_dict": lambda model: model[3].up.load_state_dict({"weight": model[1].up.weight * 2}, strict=False),
    "hook": lambda model: model[1].register_forward_hook(lambda block, _, result: result + block.up.weight[0]),
    "forward": lambda model: setattr(model[1], "forward", model[3].forward),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect_at_once_and_the_model_settles_again(settled, x, usual, change, mode):
    resident, model = settled(mode)
    for _ in range(2):
        change(resident), change(model)
        with mode():
            assert torch.equal(model(x), resident(x))
            usual.clear()
            assert torch.equal(model(x), resident(x))
        assert not usual or change is CHANGES["forward"]  # which reads another block's placeholders


def test_a_replaced_parameter_takes_effect_and_can_be_put_back(settled, x):
    models = settled()
    old = [each[1].up.weight for each in models]
    for new in ([nn.Parameter(2 * each) for each in old], old):
        for each, weight in zip(models, new, strict=True):
            each[1].up.weight = weight
        assert all(torch.equal(*(each(x) for each in models)) for _ in range(2))


def test_tensors_that_are_swapped_in_place_take_effect(settled, x):
    models = settled()
    for each in models:
        torch.utils.swap_tensors(each[1].up.weight, each[2].up.weight)
        torch.utils.swap_tensors(each[3].up.weight, nn.Parameter(2 * each[3].up.weight))
    assert all(torch.equal(*(each(x) for each in models)) for _ in range(2))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_blocks_that_do_not_fit_take_turns_in_slots(pair, x, mode):
    model, seen = pair(lambda: nn.Sequential(*(Block() for _ in range(12))))[1], set()
    model(x), model(x)
    for block in model:
        block.register_forward_hook(lambda block, *_: seen.add(_detector_of(block.up.weight)))  # one for each slot
    with mode():
        model(x.requires_grad_())
    assert 1 < len(seen) < len(model)


def test_a_write_before_an_exception_or_between_calls_is_refused_before_it_is_used(settled, x):
    resident, model = settled()
    row, seen = model[3].up.weight[0], []
    model(x), model(x)
    torch.neg(x[0], out=row)
    with model[3].register_forward_hook(lambda *_: seen.append(1)), pytest.raises(tensorlift.Error, match="changed"):
        model(x)
    model(x), model(x)
    hook = model[3].up.register_forward_pre_hook(lambda up, _: (up.weight.data.zero_(), 1 // 0))
    with hook, pytest.raises(ZeroDivisionError):
        model(x)
    with pytest.raises(tensorlift.Error, match="changed its weights"):
        model(x)
    assert not seen
    assert torch.equal(model(x), resident(x))


def test_a_running_block_keeps_its_memory_and_refuses_edits(settled, x):
    resident, model = settled()
    weight, streamer, used = model[3].up.weight, tensorlift.Streamer.of(model), []

    def interfere(*_):
        with pytest.raises(tensorlift.Error, match="while its block runs"):
            weight.mul_(2)
        streamer.trim()
        used.append(streamer.stats()["used"]["vram"])
        assert torch.equal(weight, resident[3].up.weight)

    with model[3].down.register_forward_pre_hook(interfere):
        assert torch.equal(model(x), resident(x))
    assert used == [2 * weight.nbytes]
    assert torch.equal(model(x), resident(x))


@pytest.mark.parametrize("how", ["trim", "resize", "another model", "drop", "drop during a call"])
def test_memory_goes_back(settled, pair, x, device, how):
    streamer = tensorlift.Streamer(device, vram="5MiB")
    (resident, model), storages = settled(streamer=streamer), []
    for layer in (each for each in model.modules() if isinstance(each, nn.Linear)):
        layer.register_forward_hook(lambda layer, *_: storages.append(weakref.ref(layer.weight.untyped_storage())))
    model(x)
    del layer
    gc.disable()
    try:
        if how == "trim":
            streamer.trim()
        elif how == "resize":
            streamer.resize(vram=streamer.stats()["least_vram"])
        elif how == "another model":
            other = pair(lambda: nn.Sequential(*(Block() for _ in range(10))), streamer=streamer)[1]
            other(x)
        elif how == "drop":
            del model
        else:
            other, last = pair(lambda: nn.Linear(WIDTH, WIDTH), streamer=streamer)[1], [model]
            del model
            other(x), other(x)
            with other.register_forward_hook(lambda *_: last.clear()):
                other(x)
        alive = {each() for each in storages} - {None}
    finally:
        gc.enable()
    assert sum(each.nbytes() for each in alive) <= (streamer.stats()["budget"]["vram"] if how == "resize" else 0)
    if "drop" not in how:
        before = moved(model)
        assert torch.equal(model(x), resident(x))
        assert moved(model) > before


def test_a_model_that_is_dropped_while_a_repeat_calls_the_allocator_leaves(settled, pair, x, device, monkeypatch):
    streamer = tensorlift.Streamer(device, vram="16MiB")
    others, runtime = [pair(Block, streamer=streamer)[1]], streamer._runtime
    (resident, model), allocate = settled(streamer=streamer), runtime.allocator.allocate
    runtime.native.evict(model[3].up.weight.streamed.block.lease.number)
    monkeypatch.setattr(runtime.allocator, "allocate", lambda size: others.clear() or allocate(size))  # as gc may
    assert torch.equal(model(x), resident(x))
    assert {each["model"] for each in streamer.stats()["blocks"]} == {"Net"}


def test_gradients_after_settling_hold_no_weights(settled, x):
    resident, model = settled()
    with torch.enable_grad():
        losses = [each(x.requires_grad_()).square().sum() for each in (model, resident)]
        tensorlift.Streamer.of(model).trim()
        before = moved(model)
        assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in losses))
    assert moved(model) > before


def test_autocast_keeps_no_cast_of_a_weight(settled, x, device):
    resident, model = settled()
    with torch.autocast(device):
        model(x)
        for each in (resident, model):
            each[1].up.weight.mul_(2)
        for _ in range(2):
            model(x)
            for each in (resident, model):
                each[1].up.weight.mul_(2)  # in place now, so a cached cast would be stale
        assert torch.equal(model(x), resident(x))


def test_threads_see_each_edit_whole(settled, x):
    resident, model = settled()
    wanted, results, weight = [resident(x)], [], model[3].up.weight  # taken while no call has swapped it
    resident[3].up.weight.neg_()
    wanted.append(resident(x))
    run = torch.no_grad()(lambda: results.extend(model(x) for _ in range(20)))
    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    weight.data = -weight
    assert torch.equal(model(x), wanted[1])
    for thread in threads:
        thread.join()
    assert [any(torch.equal(each, one) for one in wanted) for each in results] == [True] * 40


def test_a_copy_of_a_blocks_attributes_runs_its_own_children(settled, x):
    results = []
    for model in settled():
        twin = object.__new__(Block)
        vars(twin).update(vars(model[1]), _modules=model[1]._modules | {"norm": nn.Identity()})
        results.append(torch.cat([twin(x), model[1](x), twin(x)]))
    assert torch.equal(*results)


def test_a_block_that_is_compiled_later_gets_plain_tensors_and_settles(settled, x, usual):
    (resident, model), inputs = settled(), []
    torch.compiler.reset()
    model[1].compile(backend=lambda graph, examples: inputs.extend(examples) or graph, fullgraph=True)
    for _ in range(2):
        usual.clear()
        assert torch.equal(model(x), resident(x))
    assert {type(each) for each in inputs} == {torch.Tensor, nn.Parameter}
    assert not usual


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_other_streams_work_and_a_graph_on_the_settled_one_is_refused(write):
    resident = nn.Linear(8, 8)
    model = tensorlift.stream(nn.Linear(8, 8), write(resident.state_dict()), device="cuda")
    x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    wanted = resident.cuda()(x)
    torch.cuda.synchronize()
    for stream in [torch.cuda.default_stream()] * 6 + [side] * 4:
        with torch.cuda.stream(stream):
            assert torch.equal(model(x), wanted)
    with pytest.raises(tensorlift.Error, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
        model(x)
    assert torch.equal(model(x), wanted)
