"""What a loader does to lazy tensors must be what it would do to real ones."""

import pytest
import torch
from support.quantised import gguf_values, random_blocks, write_gguf
from support.tensors import assert_same

import tensorlift
from tensorlift._core.checkpoint import Checkpoint
from tensorlift._io.transforms import dequantize
from tensorlift._stream.transforms import lazy

BLOCKS = random_blocks("Q4_K", (12, 256), largest=100)
VALUES = {"q": gguf_values(BLOCKS, "Q4_K"), "h": torch.randn(12, 256).half(), "v": torch.randn(12)}


@pytest.fixture
def checkpoint(tmp_path):
    with Checkpoint(write_gguf(tmp_path / "a.gguf", VALUES | {"q": (BLOCKS, "Q4_K")})) as opened:
        yield opened


def made(checkpoint, convert, device="cpu"):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(convert(**lazy.state_dict(checkpoint, None)))
    (transform,) = lazy.take_transforms(model, checkpoint)
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        result = transform.load(checkpoint, device)
    assert (model.weight.is_meta, model.weight.shape, model.weight.dtype) == (True, result.shape, result.dtype)
    return result


@pytest.mark.parametrize(
    "convert",
    [
        lambda q, h, v: q[...].to("cpu", torch.bfloat16),
        lambda q, h, v: q.bfloat16().half(),
        lambda q, h, v: h.float().bfloat16(),
        lambda q, h, v: torch.cat(q.chunk(2)[::-1]).half(),
        lambda q, h, v: h.split([3, 9])[1][2:].bfloat16(),
        lambda q, h, v: q[:, 32:64].T.contiguous().half(),
        lambda q, h, v: q.view(2, 3, 2, 256).swapaxes(1, 2).reshape(12, 256).bfloat16(),
        lambda q, h, v: torch.stack([q, q]).half(),
        lambda q, h, v: torch.cat([q, h]).bfloat16(),
        lambda q, h, v: (v - 1).bfloat16(),
        lambda q, h, v: v[3:5],
        lambda q, h, v: torch.cat([h, h]),
        lambda q, h, v: ((q * 2).normal_(), torch.empty_like(q).uniform_().log_(), q)[-1],
        lambda q, h, v: (copy := v.clone(), setattr(copy, "data", h * 2))[0],
        lambda q, h, v: h * torch.empty(12, 1, dtype=h.dtype).copy_(v[:, None]),
        lambda q, h, v: q[torch.tensor([3, 1])],
        lambda q, h, v: q if torch.all(v == 0) or v[0].item() != VALUES["v"][0] else h,
    ],
)
def test_recorded_operations_give_the_same_bits(convert, checkpoint, device):
    assert_same({"": made(checkpoint, convert, device)}, {"": convert(**VALUES)}, device)


def test_a_part_of_a_fused_matrix_is_dequantised_alone_and_straight_to_its_dtype(checkpoint, monkeypatch):
    calls, expand = [], dequantize.from_blocks
    monkeypatch.setattr(
        dequantize, "from_blocks", lambda *arguments: calls.append(arguments[2:4]) or expand(*arguments)
    )
    made(checkpoint, lambda q, h, v: torch.cat([q.chunk(3)[1]]).half())
    assert calls == [((4, 256), torch.float16)]


def test_a_fused_matrix_is_transferred_once(checkpoint, device):
    model = torch.nn.Sequential(torch.nn.Linear(256, 6, bias=False), torch.nn.Linear(256, 6, bias=False))
    model.forward = lambda values: torch.cat([layer(values) for layer in model], dim=1)
    outer = torch.nn.Sequential(model)
    for layer, part in zip(model, lazy.state_dict(checkpoint, None)["h"].chunk(2), strict=True):
        layer.weight = torch.nn.Parameter(part.float())
    with tensorlift.Streamer(device) as streamer, torch.no_grad():
        streamer._add(outer, checkpoint, lazy.take_transforms(outer, checkpoint), "fused")
        assert torch.equal(outer(torch.eye(256, device=device)).cpu(), VALUES["h"].float().T)
        assert [block["bytes"] for block in streamer.stats()["blocks"]] == [12 * 256 * 4]


@pytest.mark.parametrize(
    "convert",
    [
        lambda q, h, v: v.mul_(2),
        lambda q, h, v: (q[1].zero_(), q.half())[1],
        lambda q, h, v: (q.T, q.data.zero_())[0],
        lambda q, h, v: torch.neg(v, out=v.clone()) + 1,
        lambda q, h, v: (setattr(v, "data", torch.ones(12)), v)[1],
        lambda q, h, v: h if v.neg_()[0] > 0 else q,
        lambda q, h, v: h.t_(),
        lambda q, h, v: torch.randn_like(v),
    ],
)
def test_a_change_that_cannot_be_repeated_is_refused(checkpoint, convert):
    with pytest.raises(tensorlift.Error, match="the model's loader changes"):
        made(checkpoint, convert)
