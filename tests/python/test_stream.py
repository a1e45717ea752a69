"""`stream` on any module: the output is the resident model's, bit for bit, within the budget."""

import copy
import gc
import os
import pickle
import re
import signal
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import tensorlift
from tensorlift._streaming import session

WIDTH = 128
BLOCK = 2 * 4 * WIDTH * WIDTH * 4  # the matrices of one block, in bytes
BUDGET = 5 * BLOCK


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(self.norm(x))))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(1024, WIDTH))

    def forward(self, length):
        return self.table[:length]


class Model(nn.Module):
    def __init__(self, blocks=12, vocabulary=2000):
        super().__init__()
        self.embed, self.positions = nn.Embedding(vocabulary, WIDTH), Positions()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.mix = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
        self.register_buffer("shift", torch.randn(WIDTH))
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, order=None):
        positions = self.positions(tokens.shape[1])  # a view of a weight, used long after its module has returned
        x = self.embed(tokens)
        for index in range(len(self.blocks)) if order is None else order:
            x = self.blocks[index](x)
        x = x @ self.mix + self.blocks[1].up.weight.T[:, :WIDTH].sum(0) + positions + self.shift
        return self.head(x.transpose(0, 1))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def pair(tmp_path, device):
    def make(build=Model, **options):
        resident, path = build().eval(), tmp_path / f"{len(os.listdir(tmp_path))}.safetensors"
        save_model(resident, path)
        with torch.device("meta"):
            empty = build().eval()
        if "streamer" not in options:
            options = {"device": device, "vram": BUDGET} | options
        return resident.to(device), tensorlift.stream(empty, path, **options)

    return make


@pytest.fixture
def tokens(device):
    return torch.randint(2000, (3, 5), device=device)


def report(model):
    return tensorlift.Streamer.of(model).stats()


def moved(model):
    return report(model)["bytes_from_storage"] + report(model)["bytes_from_ram"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_ties_buffers_views_and_a_parents_reads_give_the_resident_output(pair, tokens, mode):
    resident, model = pair()
    with mode():
        for _ in range(4):
            assert torch.equal(model(tokens), resident(tokens))
            assert report(model)["used"]["vram"] <= BUDGET
    assert model.head.weight is model.embed.weight
    with mode():
        _, other = pair()
    assert other(tokens).isfinite().all()
    assert torch.equal(model(tokens), resident(tokens))


def test_a_learnt_order_has_no_surprises_and_another_is_still_right(pair, tokens):
    resident, model = pair(vram=8 * BLOCK)
    order = [7, 3, 11, 0, 5, 9, 2, 10, 4, 8]
    for _ in range(9):
        model(tokens, order)
    before = report(model)
    for _ in range(3):
        model(tokens, order)
    assert (report(model)["surprises"], report(model)["bytes_unused"]) == (before["surprises"], before["bytes_unused"])
    for seed in range(8):
        order = torch.randint(12, (9,), generator=torch.Generator().manual_seed(seed)).tolist()
        assert torch.equal(model(tokens, order), resident(tokens, order))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, 8), nn.ModuleList(Block() for _ in range(8))

    def forward(self, x):
        return self.experts[int(self.gate(x).sum(0).argmax())](x)


def test_only_the_experts_that_run_are_waited_for(pair, device):
    resident, model = pair(lambda: nn.Sequential(Mixture(), Mixture()), vram=20 * BLOCK)
    x = torch.randn(2, WIDTH, device=device)
    assert torch.equal(model(x), resident(x))
    assert [block["uses"] for block in report(model)["blocks"] if "experts" in block["name"]].count(1) == 2


def test_attention_that_reads_its_childs_weights_is_exact(pair, device):
    layer = lambda: nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True)  # noqa: E731
    resident, model = pair(lambda: nn.Sequential(*(layer() for _ in range(6))), vram=3 * BLOCK)
    x = torch.randn(2, 7, WIDTH, device=device)
    assert torch.equal(model(x), resident(x))


def test_a_budget_that_cannot_work_names_the_least_that_does(pair, tokens):
    with pytest.raises(ValueError, match="The least that would work") as refusal:
        pair(lambda: Model(vocabulary=9000), vram=BLOCK)
    least = re.search(r'="(\w+)"', str(refusal.value))[1]
    assert least == "5MiB"
    resident, model = pair(lambda: Model(vocabulary=9000), vram=least)
    assert torch.equal(model(tokens), resident(tokens))


def test_a_model_that_fits_is_read_once_with_the_default_budget(pair, tokens):
    resident, model = pair(vram=None)
    for _ in range(3):
        assert torch.equal(model(tokens), resident(tokens))
    assert moved(model) == sum(block["bytes"] for block in report(model)["blocks"])
    assert "stay on" in str(tensorlift.Streamer.of(model))


def test_models_share_a_budget_and_an_idle_one_yields(pair, tokens, device):
    streamer = tensorlift.Streamer(device, vram=16 * BLOCK)
    pairs = [pair(streamer=streamer) for _ in range(2)]
    for resident, model in pairs * 2:
        for _ in range(5):
            before = moved(model)
            assert torch.equal(model(tokens), resident(tokens))
            assert streamer.stats()["used"]["vram"] <= 16 * BLOCK
        assert moved(model) == before  # it has the whole budget, in which it fits


def test_memory_goes_back_when_asked_and_when_the_model_is_dropped(pair, tokens):
    resident, model = pair(vram=16 * BLOCK)
    streamer = tensorlift.Streamer.of(model)
    model(tokens)
    streamer.trim()
    assert streamer.stats()["used"]["vram"] == 0
    streamer.resize(vram=BUDGET)
    assert torch.equal(model(tokens), resident(tokens))
    assert 0 < streamer.stats()["used"]["vram"] <= BUDGET
    model.mix.sum()
    gc.disable()
    try:
        del model
        assert (streamer.stats()["used"], streamer.stats()["blocks"]) == ({"vram": 0, "ram": 0}, [])
    finally:
        gc.enable()


def test_a_removed_model_is_a_meta_model_again(pair, tokens, tmp_path, device):
    resident, model = pair()
    with pytest.raises(tensorlift.Error, match="streamed already"):
        tensorlift.stream(model, tmp_path / "0.safetensors", device=device)
    weight = model.mix
    tensorlift.Streamer.of(model).close()
    assert model.mix.is_meta
    assert type(model.blocks[0]) is Block
    assert all(parameter.requires_grad for parameter in model.parameters())
    with pytest.raises(tensorlift.Error, match="removed"):
        weight.sum()
    tensorlift.load_into(model, tmp_path / "0.safetensors", device=device)
    assert torch.equal(model(tokens), resident(tokens))


def test_weights_can_be_inspected_read_and_copied_outside_a_call(pair, tokens, device):
    resident, model = pair()
    assert {(each.device.type, each.dtype) for each in model.parameters()} == {(device, torch.float32)}
    assert model.to(device).float() is model
    assert isinstance(model.mix, nn.Parameter)
    assert "'mix'" in repr(model.mix)
    assert torch.zeros_like(model.mix).shape == tokens.to(model.mix).new_ones(WIDTH, WIDTH).shape
    assert moved(model) == 0
    views = {name: tensor[:1] for name, tensor in model.state_dict().items()}
    assert all(torch.equal(views[name], tensor[:1]) for name, tensor in resident.state_dict().items())
    twin = copy.deepcopy(model)
    assert torch.equal(twin.requires_grad_()(tokens), resident(tokens))
    assert twin.half().mix.dtype == torch.float16


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.half(),
        lambda model: model.blocks[0].up.to("meta"),
        lambda model: model.mix.add_(1),
        lambda model: model.mix.data.zero_(),
        lambda model: setattr(model.mix, "data", torch.zeros(WIDTH, WIDTH)),
        lambda model: torch.neg(model.mix, out=model.mix),
        lambda model: model.mix.data_ptr(),
        lambda model: nn.init.normal_(model.mix),
        lambda model: torch._foreach_zero_([model.mix, model.head.weight]),
        lambda model: nn.functional.relu(model.mix, inplace=True),
    ],
)
def test_changing_a_streamed_weight_is_refused_and_changes_nothing(pair, tokens, change):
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
def test_a_write_to_a_weight_that_is_expanded_at_each_use_is_an_error_too(write, device, mode):
    stored = {"weight": torch.ones(4, 4).to(torch.float8_e4m3fn)}
    model = tensorlift.stream(nn.Linear(4, 4, bias=False), write(stored), device=device)
    x = torch.ones(4, device=device)
    with mode():
        model.weight[0].zero_()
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


def test_recurrent_layers_are_loaded_since_they_keep_their_weights(pair, device):
    resident, model = pair(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LSTM(WIDTH, WIDTH)))
    x = torch.randn(3, WIDTH, device=device)
    for _ in range(2):
        assert torch.equal(model(x)[0], resident(x)[0])
    assert [block["name"] for block in report(model)["blocks"]] == ["0"]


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
    monkeypatch.setattr(session, "current_stream", lambda _: current[0])
    release = session.Hold.release
    monkeypatch.setattr(session.Hold, "release", lambda hold, stream: (released.append(stream), release(hold, 0)))
    for current[0], weight in ((1, model.mix), (1, model.mix), (2, model.mix), (3, model.head.weight)):
        weight.sum()
    assert released == [1, 2]
    tensorlift.Streamer.of(model).close()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_cuda_graph_is_refused_even_while_every_weight_is_on_the_gpu(write):
    model = tensorlift.stream(nn.Linear(8, 8), write(nn.Linear(8, 8).state_dict()), device="cuda")
    x = torch.ones(8, device="cuda")
    wanted = model(x)
    with pytest.raises(tensorlift.Error, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(x)
    assert torch.equal(model(x), wanted)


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


def test_parts_that_were_added_to_a_streamed_model_can_be_loaded(pair, write):
    _, model = pair()
    model.adapter = nn.Linear(2, 2, bias=False)
    tensorlift.load_into(model, write({"adapter.weight": torch.eye(2)}), strict=False)
    assert torch.equal(model.adapter.weight, torch.eye(2))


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
    allocator = tensorlift.Streamer.of(model)._session.allocator
    with torch.enable_grad():
        losses = [each(x).square().sum() for each in (model, resident)]
        assert not any(slot.has_views() for slot in allocator.slots.values())
        assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in losses))


@pytest.mark.parametrize("how", ["in place", "wrapped", "whole"])
def test_compiled_blocks_share_one_graph_and_are_exact(pair, tokens, how):
    resident, model = pair()
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for index, block in enumerate(model.blocks):
        if how == "in place":
            block.compile(backend=backend, fullgraph=True)
        elif how == "wrapped":
            model.blocks[index] = torch.compile(block, backend=backend)
    run = torch.compile(model, backend=backend) if how == "whole" else model
    for _ in range(2):
        assert torch.equal(run(tokens), resident(tokens))
    assert len(graphs) == 1 or (how == "whole" and graphs)


def test_blocks_may_be_compiled_before_they_are_streamed(pair, tokens, tmp_path, device):
    resident, _ = pair()
    model = Model()
    model.blocks = nn.ModuleList(torch.compile(block, backend="eager", fullgraph=True) for block in model.blocks)
    tensorlift.stream(model, tmp_path / "0.safetensors", device=device, vram=BUDGET)
    assert torch.equal(model(tokens), resident(tokens))


@pytest.mark.full
def test_blocks_compiled_by_inductor_match_compiled_resident_ones(pair, tokens):
    resident, model = pair()
    torch.compiler.reset()
    for block in (*resident.blocks, *model.blocks):
        block.compile(fullgraph=True)
    for _ in range(3):
        assert torch.equal(model(tokens), resident(tokens))


def test_a_failure_inside_a_block_and_threads_leave_it_usable(pair, tokens):
    resident, model = pair()
    with pytest.raises(RuntimeError, match="shape"):
        model.blocks[4](tokens.float())
    wanted, results = resident(tokens), []
    run = torch.no_grad()(lambda: results.extend(torch.equal(model(tokens), wanted) for _ in range(5)))
    threads = [threading.Thread(target=run) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 15


def test_a_checkpoint_that_changes_is_an_error_and_never_a_wrong_weight(pair, tokens, tmp_path):
    _, model = pair(ram=0)
    model(tokens)
    os.truncate(tmp_path / "0.safetensors", 1000)
    with pytest.raises(tensorlift.Error, match=r"0\.safetensors"):
        model(tokens)


def test_wrong_arguments_say_what_to_do(pair, device):
    with pytest.raises(TypeError, match="needs a source"):
        tensorlift.stream(Block(), device=device)
    with pytest.raises(ValueError, match="is no size"):
        pair(vram=-1)
    with pytest.raises(ValueError, match="belong to the streamer"):
        pair(streamer=tensorlift.Streamer(device), vram=BUDGET)
    with pytest.raises(ValueError, match="not streamed"):
        tensorlift.Streamer.of(Block())


def test_a_process_exits_cleanly_with_blocks_on_their_way(tmp_path, device):
    program = f"""
import torch, tensorlift
build = lambda: torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(12)))
tensorlift.save(build().state_dict(), "model.safetensors")
model = tensorlift.stream(build(), "model.safetensors", device="{device}", vram="16MiB", ram="1GiB")
print(model(torch.ones(1024, device="{device}")).shape)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "torch.Size([1024])\n"), done.stderr


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.usefixtures("forks")
def test_a_child_forked_while_another_thread_runs_the_model_is_refused(pair):
    _, model = pair(Block, device="cpu")
    running, forked = threading.Event(), threading.Event()
    model.up.register_forward_pre_hook(lambda *_: (running.set(), forked.wait(), None)[-1])
    thread = threading.Thread(target=model, args=[torch.ones(WIDTH)])
    thread.start()
    running.wait()
    child = os.fork()
    if not child:
        signal.alarm(60)
        try:
            model(torch.ones(WIDTH))
        finally:
            os._exit("forked this one" not in str(sys.exc_info()[1]))
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.gpu
def test_a_slot_is_not_refilled_under_a_busy_stream_and_ram_takes_over(tmp_path):
    build = lambda: nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12)))  # noqa: E731
    resident = build()
    save_model(resident, tmp_path / "model.safetensors")
    model = tensorlift.stream(build(), tmp_path / "model.safetensors", device="cuda", vram="50MiB", ram="1GiB")
    for layer in model:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(10_000_000))
    x = torch.randn(8, 2048, device="cuda")
    wanted = resident.cuda()(x)
    for stream in [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()] * 2:
        stream.wait_stream(torch.cuda.default_stream())
        stored = report(model)["bytes_from_storage"]
        with torch.cuda.stream(stream):
            assert torch.equal(model(x), wanted)
    assert report(model)["bytes_from_storage"] == stored
    assert report(model)["used"]["ram"] == 12 * 2048 * 2048 * 4
