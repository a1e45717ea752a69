"""A model larger than the RAM that its container allows, in a real control group below this process's own."""

import os
from pathlib import Path

import pytest
import torch

import tensorlift

LIMIT, LAYERS, WIDTH = 768 << 20, 24, 4096  # 1.6 GB of weights

STREAMS = """
    import os, sys, torch, tensorlift

    path, group, layers = sys.argv[1:]
    weight = tensorlift.load(path, only="0.weight")["0.weight"]
    expected = given = torch.ones(1, len(weight))
    for _ in range(int(layers)):
        expected = torch.nn.functional.linear(expected, weight)
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(*weight.shape, bias=False) for _ in range(int(layers))))

    with open(f"{group}/cgroup.procs", "w") as members:
        members.write(str(os.getpid()))
    model = tensorlift.stream(model.requires_grad_(False), path, device="cpu")
    assert all(torch.equal(model(given), expected) for _ in range(3))
    print(tensorlift.Streamer.of(model).stats()["budget"]["vram"])
"""


@pytest.fixture
def group(linux_build):
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent, setting = (
        (f"memory{own['memory']}", "memory.limit_in_bytes") if "memory" in own else (own[""], "memory.max")
    )
    folder = Path(f"/sys/fs/cgroup/{parent}/tensorlift-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a control group: {error}")
    try:
        if not (folder / setting).exists():
            pytest.skip("a control group here cannot limit memory")
        (folder / setting).write_text(str(LIMIT))
        yield folder
    finally:
        folder.rmdir()


@pytest.mark.full
def test_the_default_budget_keeps_within_the_limit(group, python, tmp_path):
    path, weight = tmp_path / "model.safetensors", torch.randn(WIDTH, WIDTH) / WIDTH**0.5
    tensorlift.save({f"{number}.weight": weight for number in range(LAYERS)}, path)
    try:
        assert weight.nbytes <= int(python(STREAMS, path, group, LAYERS).stdout) <= LIMIT // 2
    finally:
        path.unlink()
