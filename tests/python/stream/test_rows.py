"""Computing some of a weight's first axis, as for routed experts, reads nothing of the other rows."""

import pytest
import torch
from support.quantised import gguf_values, random_blocks, write_gguf
from support.rows import assert_rows_are_independent

from tensorlift._core.checkpoint import Checkpoint
from tensorlift._stream.transforms import lazy

BLOCKS = {name: random_blocks("Q4_0", (4, 6, 32), largest=100, seed=seed) for seed, name in enumerate("gu")}
BLOCKS |= {f"q{seed}": random_blocks("Q4_0", (6, 32), largest=100, seed=seed) for seed in range(4)}
PLAIN = {f"p{number}": torch.randn(6, 32) for number in range(8)} | {"s": torch.randn(4, 6, 32)}
VALUES = {name: gguf_values(blocks, "Q4_0") for name, blocks in BLOCKS.items()} | PLAIN


def stacked(state, prefix, first=0):
    return torch.stack([state[f"{prefix}{first + number}"] for number in range(4)])


def transform_of(checkpoint, convert):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(convert(lazy.state_dict(checkpoint, None)))
    return lazy.take_transforms(model, checkpoint)[0]


@pytest.fixture
def checkpoint(tmp_path):
    stored = {name: (blocks, "Q4_0") for name, blocks in BLOCKS.items()} | PLAIN
    with Checkpoint(write_gguf(tmp_path / "a.gguf", stored)) as opened:
        yield opened


@pytest.mark.parametrize(
    "convert",
    [
        lambda state: state["g"].bfloat16(),
        lambda state: state["s"],
        lambda state: torch.cat([state["g"], state["u"]]),
        lambda state: torch.cat([stacked(state, "p"), stacked(state, "p", 4)], 1),
        lambda state: torch.cat([state["g"], state["u"]], 1).bfloat16(),
        lambda state: torch.stack([state["g"], state["u"]], 2).flatten(1, 2).transpose(1, 2).contiguous().half(),
        lambda state: torch.cat([stacked(state, "q"), stacked(state, "p")], 1).bfloat16(),
        lambda state: stacked(state, "p").permute(0, 2, 1).contiguous(),
        lambda state: state["s"].chunk(2, 1)[1][..., 3:].contiguous(),
    ],
)
def test_a_row_needs_only_its_own_part_of_the_sources(convert, checkpoint):
    assert_rows_are_independent(transform_of(checkpoint, convert), checkpoint, convert(VALUES))


def test_rows_that_are_only_joined_need_no_work(checkpoint):
    transform = transform_of(checkpoint, lambda state: torch.cat([stacked(state, "p"), stacked(state, "p", 4)], 1))
    assert [each.entry.name for each in transform.sources] == ["p0", "p4", "p1", "p5", "p2", "p6", "p3", "p7"]
    assert transform.is_joined
    assert not transform_of(checkpoint, lambda state: stacked(state, "q")).is_joined


def test_any_rows_of_a_quantised_table_are_decoded_alone(checkpoint):
    decode = transform_of(checkpoint, lambda state: state["q0"].half()).decode_rows
    assert torch.equal(decode(BLOCKS["q0"][[4, 1]]), VALUES["q0"][[4, 1]].half())
    assert transform_of(checkpoint, lambda state: state["q0"] + 1).decode_rows is None


@pytest.mark.parametrize(
    "convert",
    [
        lambda state: state["g"].transpose(0, 1).contiguous(),
        lambda state: state["g"].flip(0),
        lambda state: state["g"][1:].contiguous(),
    ],
)
def test_a_weight_whose_rows_are_mixed_is_not_cut(convert, checkpoint):
    assert transform_of(checkpoint, convert).split() is None


@pytest.mark.parametrize("scales", [(4, 2, 1), (4, 1, 1), (4,), ()])
def test_an_fp8_expert_needs_only_its_own_scales(scales, write):
    values, scale = torch.randn(4, 16, 32).to(torch.float8_e4m3fn), torch.rand(scales)
    factors = scale.repeat_interleave(8, 1) if scales == (4, 2, 1) else scale.view(-1, 1, 1)
    with Checkpoint(write({"w": values, "w_scale_inv": scale})) as opened:
        transform = transform_of(opened, lambda state: state["w"].bfloat16())
        assert_rows_are_independent(transform, opened, (values.float() * factors).bfloat16())
