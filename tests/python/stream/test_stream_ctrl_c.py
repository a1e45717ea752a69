"""Ctrl-C at each point where Python takes a signal: as a function starts, and as a built-in one returns."""

import gc
import itertools
import sys
import threading
import weakref

import pytest
import torch
from support.toy import WIDTH, Block, report
from torch import nn

import tensorlift


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        return self.blocks[0](x) @ self.blocks[1].up.weight.T


@pytest.fixture(autouse=True)
def finalizers_drop_ctrl_c(monkeypatch):
    """Python only prints one that comes in a finalizer."""
    hook = sys.unraisablehook
    monkeypatch.setattr(sys, "unraisablehook", lambda found: found.exc_type is KeyboardInterrupt or hook(found))


def interrupted(work, point, files):
    """Whether the work got as far as that point, counting those in the files."""
    points, reached = itertools.count(), []

    def take_signal(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.endswith(files) and next(points) == point:
            reached.append(point)
            raise KeyboardInterrupt

    sys.setprofile(take_signal)
    try:
        work()
    except KeyboardInterrupt:
        assert reached
    finally:
        sys.setprofile(None)
    return bool(reached)


def in_another_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(60)
    assert results, "it failed, or waits for a turn that has not ended"
    return results[0]


def test_a_call_leaves_nothing_held(pair, device):
    resident, model = pair(Small, vram="1200KiB")
    streamer, x = tensorlift.Streamer.of(model), torch.randn(2, WIDTH, device=device)
    files = ("calls.py", "runtime.py", "block.py", "placeholder.py")
    weights = [id(each) for each in model.parameters()]
    with torch.enable_grad():
        expected = resident.requires_grad_(False)(x)
        for point in itertools.count():
            if not interrupted(lambda: model(x), point, files):
                break
            with torch.autograd.graph.disable_saved_tensors_hooks("hooks were left behind"):
                assert [id(each) for each in model.parameters()] == weights
            assert torch.equal(in_another_thread(lambda: model(x)), expected)
            streamer.trim(0, 0)
            assert report(model)["used"]["vram"] == 0
    assert point > 100
    streamer.close()


def test_a_repeated_call_leaves_nothing_held(pair, device):
    resident, model = pair(Block, vram="16MiB")
    streamer, x = tensorlift.Streamer.of(model), torch.randn(2, WIDTH, device=device)
    weights = [id(each) for each in model.parameters()]
    for point in itertools.count():  # through a call that is recorded, and its repeat
        if not interrupted(lambda: (model(x), model(x)), point, ("calls.py", "repeats.py", "linear.py")):
            break
        assert [id(each) for each in model.parameters()] == weights
        assert torch.equal(in_another_thread(torch.no_grad()(lambda: model(x))), resident(x))
        streamer.trim()
        assert report(model)["used"]["vram"] == 0
    assert point > 50


def test_a_block_that_is_being_dequantised_leaves_nothing_held(write, device):
    path, x = write({"weight": torch.ones(4, 4).to(torch.float8_e4m3fn)}), torch.ones(4, device=device)
    model = tensorlift.stream(nn.Linear(4, 4, bias=False), path, device=device, vram="1MiB")
    streamer = tensorlift.Streamer.of(model)
    for point in itertools.count():
        if not interrupted(lambda: model(x), point, ("block.py", "runtime.py")):
            break
        assert model(x).tolist() == [4] * 4
        streamer.trim()
        assert (report(model)["used"]["vram"], streamer._runtime.allocator.slots) == (0, {})
    assert point > 50


@pytest.mark.parametrize("shared", [False, True])
def test_a_dropped_model_is_still_removed(pair, device, shared):
    for point in itertools.count():
        streamer = tensorlift.Streamer(device, vram="4MiB")
        runtime, models = weakref.ref(streamer._runtime), [pair(Small, streamer=streamer)[1]]
        reached = interrupted(models.clear, point, ("weakref.py", "runtime.py", "model.py"))
        gc.collect()
        if shared:
            in_another_thread(streamer.trim)
            assert streamer.stats()["blocks"] == []
        else:
            del streamer
            gc.collect()
            assert runtime() is None
        if not reached:
            break
    assert point > 3


def test_a_model_that_was_not_added_does_not_stay(pair, device):
    with tensorlift.Streamer(device, vram="4MiB") as streamer:
        for point in itertools.count():
            if not interrupted(lambda: pair(Small, streamer=streamer), point, ("runtime.py",)):
                break
            gc.collect()
            in_another_thread(streamer.trim)
            assert streamer.stats()["blocks"] == []
    assert point > 5
