"""Tests that every rank of a job runs together: test_jobs.py starts pytest on this file under torchrun.

The ranks share one file, unless a test asks for copies.
"""

import datetime
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from support.tensors import assert_same, descriptors_under, every_dtype, noise, write_raw
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import tensorlift
from tensorlift._core.checkpoint import Checkpoint
from tensorlift._core.read import Request
from tensorlift._io.distributed import exchange, open_source, shares

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LAST = RANKS - 1


@pytest.fixture(scope="session")
def group():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    yield dist.group.WORLD
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def line(group):
    return init_device_mesh("cpu", (RANKS,))


@pytest.fixture(scope="session")
def grid(group):
    return init_device_mesh("cpu", (RANKS // 2, 2), mesh_dim_names=("dp", "tp"))


@pytest.fixture
def write(write, group):
    """Every rank calls it. Those that name one `owner` get that rank's file."""

    def write_file(tensors, metadata=None, owner=0):
        return path_of(owner, write(tensors, metadata))

    yield write_file
    dist.barrier()


def path_of(owner, path):
    paths = [None] * RANKS
    dist.all_gather_object(paths, path)
    return paths[owner]


@pytest.fixture
def small_rounds(monkeypatch):
    """So that small tensors take many rounds, are cut between ranks, and are read by their owners."""
    monkeypatch.setattr(exchange, "_HOST_ROUND_BYTES", 0)
    monkeypatch.setattr(exchange, "_MIN_SHARE_BYTES", 1000)
    monkeypatch.setattr(shares, "MIN_OWN_BYTES", 400)


@pytest.fixture(params=["all-to-all", "all-gather"])
def either_way(request, monkeypatch):
    """The second is the way that GPUs take."""
    if request.param == "all-gather":
        monkeypatch.setattr(exchange, "_SLOW_TO_GATHER", ())


def test_the_views_of_a_pytorch_checkpoint_are_shared(group, tmp_path, small_rounds):
    base = torch.arange(6000.0)
    tensors = {"a": base.view(60, 100), "tied": base.view(60, 100), "t": base.view(60, 100).t(), "part": base[7:4000:3]}
    torch.save(tensors, tmp_path / "model.pt")
    loaded = tensorlift.load(path_of(0, tmp_path / "model.pt"), group=group)
    dist.barrier()
    assert_same(loaded, {name: tensor.contiguous() for name, tensor in tensors.items()})
    assert loaded["a"] is loaded["tied"]


def test_ranks_share_a_tlpack(group, tmp_path, small_rounds):
    tensors = {"a": (torch.arange(300_000.0) % 97).bfloat16(), "b": torch.arange(7)}
    tensorlift.save(tensors, tmp_path / "model.tlpack")
    loaded = tensorlift.load(path_of(0, tmp_path / "model.tlpack"), group=group)
    dist.barrier()
    assert_same(loaded, tensors)


def read_by_all(action):
    """By the kernel's count, which leaves out sockets."""

    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    action()
    counts = [None] * RANKS
    dist.all_gather_object(counts, so_far() - before)
    return counts


class Net(nn.Module):
    """No size divides by 2 or by 4, and one is less than the number of ranks."""

    def __init__(self, width=13, inner=37, tied=False):
        super().__init__()
        self.embed = nn.Embedding(31, width)
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)
        self.gain = nn.Parameter(torch.randn(1))
        self.head = nn.Linear(width, 31, bias=False)
        self.register_buffer("steps", torch.randint(1000, ()))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embed(tokens)).relu()) * self.gain)


def trained(**sizes):
    torch.manual_seed(1)
    net = Net(**sizes)
    torch.manual_seed(2)
    return net


def sharded(net, how, line, grid):
    if "tp" in how:
        mesh = line if how == "tp" else grid["tp"]
        parallelize_module(net, mesh, {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()})
    if how != "tp":
        fully_shard(net, mesh={"fsdp": line, "hsdp": grid, "fsdp+tp": grid["dp"]}[how])
    return net


def gathered(model):
    return {
        name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in model.state_dict().items()
    }


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def test_every_rank_gets_every_type_bit_for_bit(group, write, small_rounds, either_way):
    stored = every_dtype() | {"scalar": noise(()), "empty": noise((0, 4)), "long": noise((1, 2, 3001), torch.int16)}
    path = write(stored)
    loaded = tensorlift.load(path, group=group)
    assert_same(loaded, stored)
    assert list(loaded) == list(tensorlift.load(path))
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in loaded.values())


def test_ranks_may_ask_for_different_tensors_slices_and_types(group, write, small_rounds):
    stored = {f"t{at}": torch.arange(6000.0).reshape(20, 30, 10) / (at + 3) for at in range(RANKS + 1)}
    index = [np.s_[:, 5:20], np.s_[1::3, None, :, 7], np.s_[4], np.s_[..., ::4]][RANK]
    dtype = [torch.float32, torch.bfloat16][RANK % 2]
    only = ["t0", f"t{RANK + 1}"]
    loaded = tensorlift.load(write(stored), only=only, slices={"t0": index}, dtype=dtype, group=group)
    assert_same(loaded, {"t0": stored["t0"][index].to(dtype), only[1]: stored[only[1]].to(dtype)})


def test_a_rank_that_wants_nothing_still_reads_its_share(group, write, small_rounds):
    stored = {"w": noise((64, 64))}
    loaded = tensorlift.load(write(stored), rename=lambda name: name if RANK else None, group=group)
    assert_same(loaded, stored if RANK else {})


def test_quantised_blocks_arrive_whole_and_by_columns(group, tmp_path, small_rounds, either_way):
    blocks = noise((50, 24 * RANKS), torch.uint8)  # four values in three bytes
    data = blocks.numpy().tobytes()
    stored = {"whole": ("F6_E2M3", [50, 32 * RANKS], data), "odd": ("F6_E2M3", [4, 3], data[:9])}
    path = path_of(0, write_raw(tmp_path / "f6.safetensors", stored | {"cut": stored["whole"]}))
    loaded = tensorlift.load(path, slices={"cut": np.s_[:, 32 * RANK : 32 * RANK + 32]}, group=group)
    assert loaded["cut"][1:] == ("F6_E2M3", (50, 32))
    expected = {"whole": blocks, "odd": blocks[0, :9], "cut": blocks[:, 24 * RANK : 24 * RANK + 24]}
    assert_same({name: each.data for name, each in loaded.items()}, expected)


def test_numpy_arrays_arrive_too(group, write, small_rounds):
    stored = {"w": noise((40, 50), torch.int32), "scalar": noise((), torch.int64)}
    loaded = tensorlift.load(write(stored), framework="np", group=group)
    assert_same({name: torch.from_numpy(array) for name, array in loaded.items()}, stored)


def test_a_plain_model_keeps_its_memory_strides_and_types(group, write, small_rounds, either_way):
    stored = {"turned": noise((30, 40)), "narrowed": torch.arange(900), "halved": torch.arange(999.0) / 7}
    held = {"turned": torch.zeros(40, 30).T, "narrowed": torch.zeros(900).int(), "halved": torch.zeros(999).half()}
    tensorlift.load_into(holding(**held), write(stored), group=group)
    assert_same(held, {name: tensor.to(held[name].dtype) for name, tensor in stored.items()})


def test_groups_load_different_checkpoints_side_by_side(grid, write):
    stored = {"w": noise((100, 100), seed=RANK // 2)}
    assert_same(tensorlift.load(write(stored, owner=RANK - RANK % 2), group=grid["tp"].get_group()), stored)


def test_progress_rises_to_this_ranks_total(group, write, small_rounds):
    calls = []
    tensorlift.load(write({"w": noise((100, 100))}), progress=lambda *call: calls.append(call), group=group)
    assert len(calls) > 2
    assert calls == sorted(calls)
    assert calls[-1] == (40_000, 40_000)


@pytest.mark.parametrize("start", ["cpu", "meta"])
@pytest.mark.parametrize("how", ["tp", "fsdp", "hsdp", "fsdp+tp"])
def test_a_sharded_model_gets_the_checkpoint_and_computes_with_it(group, line, grid, write, small_rounds, how, start):
    original, tokens = trained(), torch.arange(8)
    with torch.device(start):
        net = Net()
    net = sharded(net, how, line, grid)
    assert tensorlift.load_into(net, write(original.state_dict()), device="cpu", group=group) == ([], [])
    assert isinstance(net.up.weight, DTensor)
    assert isinstance(net.up.weight, nn.Parameter)
    assert_same(gathered(net), original.state_dict())
    result = net(tokens)
    torch.testing.assert_close(result, original(tokens))
    result.sum().backward()
    original(tokens).sum().backward()
    torch.testing.assert_close(net.up.weight.grad.full_tensor(), original.up.weight.grad)


@pytest.mark.parametrize("together", [True, False])
def test_every_placement_gets_what_pytorch_would_give_it(group, grid, write, small_rounds, together):
    kinds = [Replicate(), Shard(0), Shard(1), Shard(2)]
    layouts = [[one, other] for one in kinds for other in kinds]
    layouts += [[_StridedShard(0, split_factor=2), Shard(0)], [Replicate(), _StridedShard(1, split_factor=3)]]
    stored = {f"t{at}": noise((11, 18, 3), torch.int32, at) for at in range(len(layouts))}
    pairs = zip(stored.items(), layouts, strict=True)
    expected = {name: distribute_tensor(tensor, grid, layout, src_data_rank=None) for (name, tensor), layout in pairs}
    held = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    tensorlift.load_into(holding(**held), write(stored), group=group if together else None)
    assert_same(*({name: tensor.to_local() for name, tensor in each.items()} for each in (held, expected)))


@pytest.mark.parametrize("start", ["cpu", "meta"])
@pytest.mark.parametrize("hooked", [False, True])
def test_fsdp_with_checkpointing_and_hooks(group, line, write, small_rounds, start, hooked):
    def double(module, state, prefix, *_):
        state[prefix + "weight"] = 2 * state[prefix + "weight"]

    original, tokens = trained(), torch.arange(8)
    path = write(original.state_dict())
    with torch.device(start):
        net = Net()
    if hooked:
        net.up.register_load_state_dict_pre_hook(double)
        original.up.weight.data *= 2
    net.up, net.down = checkpoint_wrapper(net.up), checkpoint_wrapper(net.down)
    fully_shard(net, mesh=line)
    assert tensorlift.load_into(net, path, device="cpu", group=group) == ([], [])
    assert_same(gathered(net), original.state_dict())
    torch.testing.assert_close(net(tokens), original(tokens))


def test_a_hook_on_one_rank_keeps_the_ranks_in_step(group, write, small_rounds):
    stored, net, seen = trained().state_dict(), Net(), []
    if RANK == LAST:
        net.up.register_load_state_dict_post_hook(lambda module, _: seen.append(module.bias.tolist()))
    tensorlift.load_into(net, write(stored), group=group)
    assert_same(net.state_dict(), stored)
    assert seen == [stored["up.bias"].tolist()] * (RANK == LAST)


def test_fsdp_that_has_run_takes_new_weights(group, line, write):
    original, tokens = trained(), torch.arange(8)
    net = fully_shard(Net(), mesh=line, reshard_after_forward=False)
    with torch.no_grad():
        net(tokens)
        tensorlift.load_into(net, write(original.state_dict()), group=group)
        net.reshard()
        torch.testing.assert_close(net(tokens), original(tokens))


@pytest.mark.parametrize("left_out", ["head.weight", "embed.weight", None])
def test_tied_weights_stay_tied_under_fsdp(group, line, write, left_out):
    original, tokens = trained(tied=True), torch.arange(8)
    with torch.device("meta"):
        net = Net(tied=True)
    fully_shard(net, mesh=line)
    path = write({name: tensor for name, tensor in original.state_dict().items() if name != left_out})
    tensorlift.load_into(net, path, device="cpu", group=group)
    assert net.head.weight is net.embed.weight
    torch.testing.assert_close(net(tokens), original(tokens))


@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_a_declared_tie_fills_both_sides_that_tensor_parallelism_has_split(group, line, write, start):
    original = trained(tied=True).state_dict()
    with torch.device(start):
        net = Net(tied=True)
    net.all_tied_weights_keys = {"head.weight": "embed.weight"}
    parallelize_module(net, line, {"embed": ColwiseParallel(), "head": ColwiseParallel()})
    path = write({name: tensor for name, tensor in original.items() if name != "head.weight"})
    tensorlift.load_into(net, path, device="cpu", group=group)
    assert (net.embed.weight.placements, net.head.weight.placements) == ((Shard(1),), (Shard(0),))
    assert_same(gathered(net), original)


def test_a_tie_that_the_checkpoint_breaks_in_one_value_is_undone_where_there_is_one(group, write):
    stored = {name: tensor.clone() for name, tensor in trained(tied=True).state_dict().items()}
    stored["head.weight"][-1, -1] += 1
    net = Net(tied=RANK == 0)
    if RANK == 0:
        net.all_tied_weights_keys = {}  # as a transformers model has
        with pytest.warns(UserWarning, match="each gets its own"):
            tensorlift.load_into(net, write(stored), group=group)
    else:
        tensorlift.load_into(net, write(stored), group=group)
    assert_same(net.state_dict(), stored)


@pytest.mark.filterwarnings("ignore:the model ties")
def test_a_sharded_tie_cannot_be_undone(group, line, write):
    with pytest.raises(tensorlift.Error, match="Untie them"):
        tensorlift.load_into(fully_shard(Net(tied=True), mesh=line), write(trained().state_dict()), group=group)


def test_dtensors_that_cannot_be_filled_are_refused(group, line, write):
    path = write({"w": noise((RANKS * 2,))})
    with pytest.raises(tensorlift.Error, match="'w' is placed as Partial"):
        tensorlift.load_into(
            holding(w=DTensor.from_local(torch.zeros(RANKS * 2), line, [Partial()])), path, group=group
        )
    size = [3, 1, 2, 2][RANK]
    irregular = DTensor.from_local(torch.zeros(size), line, [Shard(0)], shape=torch.Size([RANKS * 2]), stride=(1,))
    with pytest.raises(tensorlift.Error, match=r"shard of 'w' is \[[13]\], and its placements .* make it \[2\]"):
        tensorlift.load_into(holding(w=irregular), path, group=group)


@pytest.mark.parametrize("how", ["whole", "tp", "fsdp", "fsdp+tp"])
def test_all_ranks_together_read_the_checkpoint_once(group, line, grid, write, how):
    sizes = {"width": 1025, "inner": 3001}
    original = trained(**sizes).state_dict()
    path = write(original)
    net = Net(**sizes) if how == "whole" else sharded(Net(**sizes), how, line, grid)
    tensorlift.load_into(net, path, group=group)  # Python reads its modules
    counts = read_by_all(lambda: tensorlift.load_into(net, path, group=group))
    assert 0.99 < sum(counts) / path.stat().st_size <= 1.05
    assert max(counts) < 1.25 * min(counts)
    assert_same(gathered(net), original)


def test_a_missing_file_on_one_rank_is_named_on_all(group, write, tmp_path):
    stored = {"w": noise((9, 9))}
    expected = (
        (FileNotFoundError, "absent") if RANK == LAST else (tensorlift.Error, f"rank {LAST} on .* failed.*absent")
    )
    path = write(stored)
    with pytest.raises(expected[0], match=expected[1]):
        tensorlift.load(tmp_path / "absent.safetensors" if RANK == LAST else path, group=group)
    assert_same(tensorlift.load(write(stored), group=group), stored)


def test_a_model_that_does_not_fit_on_one_rank_leaves_all_untouched(group, write):
    path, net = write(trained().state_dict()), Net(inner=38 if RANK == LAST else 37)
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    with pytest.raises(tensorlift.Error, match=r"'(up|down)\.\w+' is .* in the checkpoint"):
        tensorlift.load_into(net, path, group=group)
    assert_same(net.state_dict(), before)


def test_a_file_that_shrinks_under_one_rank_fails_all_and_leaves_the_group_usable(group, write, tmp_path, small_rounds):
    stored = {f"w{at}": noise((10, 25)) for at in range(40)}
    path = write(stored, owner=RANK)
    with pytest.raises(tensorlift.Error, match="changed" if RANK == LAST else f"rank {LAST} on .* failed.*changed"):
        tensorlift.load(path, progress=lambda *_: RANK == LAST and os.truncate(path, 1000), group=group)
    assert not descriptors_under(tmp_path)
    assert_same(tensorlift.load(write(stored), group=group), stored)


def test_a_failure_after_the_last_exchange_still_reaches_all(group, write):
    def progress(done, total):
        if RANK == 0 and done == total:
            raise OSError("the terminal has gone")

    with pytest.raises(tensorlift.Error if RANK else OSError, match="the terminal has gone"):
        tensorlift.load(write({"w": noise((9, 9))}), progress=progress, group=group)


def test_a_host_that_stops_taking_tensors_on_one_rank_fails_the_others(group, write, small_rounds):
    """As when one of vLLM's layers refuses a tensor."""

    def tensors(path):
        with open_source(path, group, None, None, None, False) as (_, read, _):
            for name in "ab":
                yield read([Request(name)])

    taken = tensors(write({name: noise((100, 100)) for name in "ab"}))
    next(taken)
    if RANK == LAST:
        taken.close()
    else:
        with pytest.raises(tensorlift.Error, match=f"rank {LAST} on .* stopped taking tensors"):
            next(taken)


@pytest.mark.parametrize(
    ("change", "metadata"), [({"b": noise((70, 60))}, None), ({"d": noise((1,))}, None), ({}, {"step": "9"})]
)
def test_other_headers_are_refused_before_anything_is_written(group, write, change, metadata):
    stored = {name: noise((60, 70)) for name in "abc"}
    held = {name: torch.zeros(60, 70) for name in stored}
    path = write(stored | change, metadata, owner=1) if RANK == 1 else write(stored)
    with pytest.raises(
        tensorlift.Error, match=r"^rank 1 on .* sees a different checkpoint than rank 0 .*: the headers"
    ):
        tensorlift.load_into(holding(**held), path, group=group)
    assert not any(tensor.any() for tensor in held.values())


@pytest.mark.parametrize("owners", [(0, 1, 2, 3), (0, 1, 0, 1), (0, 0, 0, 3)], ids=str)
def test_copies_that_differ_in_a_few_values_are_never_mixed(group, write, small_rounds, either_way, owners):
    stored = {name: torch.zeros(100, 100) for name in "abc"}
    for tensor in stored.values():
        tensor[::7, 0] = owners[RANK] + 1
    path = write(stored, owner=owners[RANK])
    assert_same(tensorlift.load(path, group=group), stored)
    only = "abc" if owners[RANK] else "b"  # so that the sets of peers need different numbers of rounds
    assert_same(tensorlift.load(path, only=list(only), group=group), {name: stored[name] for name in only})


def test_each_copy_is_read_once(group, write):
    stored = {"w": noise((2000, 1000))}
    path = write(stored, owner=RANK % 2)
    tensorlift.load(path, group=group)  # Python reads its modules
    counts = read_by_all(lambda: tensorlift.load(path, group=group))
    assert 1.99 < sum(counts) / path.stat().st_size <= 2.1


def test_files_without_an_identity_are_not_shared(group, write, small_rounds, monkeypatch):
    monkeypatch.setattr(Checkpoint, "identities", lambda self: [None])
    stored = {"w": noise((100, 100), seed=RANK)}
    assert_same(tensorlift.load(write(stored, owner=RANK), group=group), stored)


@pytest.mark.filterwarnings("ignore:the model ties")
def test_a_tie_is_judged_by_each_ranks_own_copy(group, write):
    stored = {name: tensor.clone() for name, tensor in trained(tied=True).state_dict().items()}
    stored["head.weight"][0, 0] += RANK == LAST
    net = Net(tied=True)
    net.all_tied_weights_keys = {}  # as a transformers model has
    tensorlift.load_into(net, write(stored, owner=RANK), group=group)
    assert_same(net.state_dict(), stored)
    assert (net.head.weight is net.embed.weight) == (RANK != LAST)


@pytest.mark.full
def test_a_meta_llama_under_fsdp_and_tensor_parallelism_gives_the_same_logits(group, grid, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=1001, tie_word_embeddings=True, **sizes)
    torch.manual_seed(1)
    original = AutoModelForCausalLM.from_config(config)
    stored = {name: tensor for name, tensor in original.state_dict().items() if name != "lm_head.weight"}
    save_file(stored, tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for layer in model.model.layers:
        plan = {f"self_attn.{part}_proj": ColwiseParallel() for part in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
        plan |= {
            "mlp.gate_proj": ColwiseParallel(),
            "mlp.up_proj": ColwiseParallel(),
            "mlp.down_proj": RowwiseParallel(),
        }
        fully_shard(parallelize_module(layer, grid["tp"], plan), mesh=grid["dp"])
    fully_shard(model, mesh=grid["dp"])
    tensorlift.load_into(model, tmp_path, device="cpu", group=group)
    assert_same(gathered(model), original.state_dict())
    tokens = torch.arange(12)[None]
    torch.testing.assert_close(model(tokens).logits, original(tokens).logits)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_experts_are_merged_into_each_ranks_shard(group, line, tmp_path, dim):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 48, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=5, **sizes)
    torch.manual_seed(1)
    original = MixtralForCausalLM(config)
    original.save_pretrained(tmp_path)
    folders = [tmp_path]
    torch.distributed.broadcast_object_list(folders)  # transformers saves on the first rank alone
    with torch.device("meta"):
        model = MixtralForCausalLM(config)
    layer = fully_shard(model.model.layers[0], mesh=line, shard_placement_fn=lambda p: Shard(dim * (p.dim() == 3)))
    model.model.layers[0] = checkpoint_wrapper(layer)
    fully_shard(model, mesh=line)
    assert tensorlift.load_into(model, folders[0], device="cpu", group=group) == ([], [])
    assert_same(gathered(model), original.state_dict())
    torch.distributed.barrier()
