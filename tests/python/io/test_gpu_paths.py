"""The paths that only a real GPU has: DMA from the page cache, and frames that its kernels decode."""

import os

import pytest
import torch
from safetensors.torch import save_file
from support.tensors import assert_same, noise

import tensorlift

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def weights():
    generator = torch.Generator().manual_seed(0)
    large = {f"w{i}": (torch.randn(4099, 4097, generator=generator) / 50).bfloat16() for i in range(12)}
    return large | {f"w{i}.tiny": noise((i + 1,), torch.bfloat16, i) for i in range(40)} | {"bits": noise((3 << 20,))}


LOAD_ON_ONE_CORE = """
import sys, torch, tensorlift
from safetensors.torch import load_file
found, expected = tensorlift.load(sys.argv[1], "cuda"), load_file(sys.argv[2])
assert all(torch.equal(found[name].view(torch.uint8).cpu(), each.view(torch.uint8)) for name, each in expected.items())
assert sum(path["bytes"] for path in tensorlift.stats()["paths"] if path["io"] == "zero-copy") > 100e6
assert sys.argv[1] not in open("/proc/self/maps").read()
"""


@pytest.mark.parametrize("name", ["model.safetensors", "model.tlpack"])
def test_one_core_loads_by_dma_and_leaves_nothing_mapped(weights, tmp_path, python, name):
    save_file(weights, tmp_path / "expected.safetensors")
    tensorlift.save(weights, tmp_path / name)
    (tmp_path / name).read_bytes()
    python(
        LOAD_ON_ONE_CORE,
        tmp_path / name,
        tmp_path / "expected.safetensors",
        env=os.environ | {"TENSORLIFT_THREADS": "1"},
    )


def test_the_gpu_decodes_a_tlpack_and_finds_its_damage(weights, tmp_path):
    tensorlift.save(weights, path := tmp_path / "model.tlpack")
    assert_same(tensorlift.load(path, "cuda"), weights, "cuda")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        flipped = bytes([file.read(1)[0] ^ 4])
        file.seek(-1, os.SEEK_CUR)
        file.write(flipped)
    with pytest.raises(tensorlift.Error, match="is damaged: frame"):
        tensorlift.load(path, "cuda")


def test_a_streamed_model_that_waits_is_compressed_and_exact(tmp_path):
    def build():
        layers = [torch.nn.Linear(4096, 4096, dtype=torch.bfloat16) for _ in range(48)]
        return torch.nn.Sequential(*layers)

    with torch.device("cuda"):
        resident, inputs = build(), torch.randn(2, 4096, dtype=torch.bfloat16)
    tensorlift.save(resident.state_dict(), path := tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = build()
    model = tensorlift.stream(model, path, device="cuda", vram="700MiB", ram="2GiB")
    with torch.no_grad():
        expected = resident(inputs)
        for _ in range(200):
            assert torch.equal(model(inputs), expected)
            tiers = {block["current"] for block in tensorlift.Streamer.of(model).stats()["blocks"]}
            if "compressed" in tiers and "storage" not in tiers:
                break
        assert torch.equal(model(inputs), expected)
    assert {"compressed", "ram"} <= tiers
