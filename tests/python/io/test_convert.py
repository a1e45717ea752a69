"""`convert`, with results that the real libraries load."""

import os

import pytest
import safetensors.torch
import torch
from support.tensors import assert_same, every_dtype, noise

import tensorlift


def test_every_dtype_is_copied_bit_for_bit(write, tmp_path):
    tensors = every_dtype()
    assert tensorlift.convert(write(tensors), tmp_path / "out") == [f"{tmp_path / 'out'}/model.safetensors"]
    assert_same(safetensors.torch.load_file(tmp_path / "out/model.safetensors"), tensors)


def test_a_cast_leaves_fp8_and_its_scales_alone(write, tmp_path):
    kept = {"a.weight": noise((4, 4), torch.float8_e4m3fn), "a.weight_scale": torch.tensor(0.1), "n": torch.arange(3)}
    bias = torch.randn(4)
    source = write(kept | {"a.bias": bias, "b.weight": bias * 2})
    tensorlift.convert(source, tmp_path / "out.safetensors", dtype=torch.bfloat16, only="[an]*")
    assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors"), kept | {"a.bias": bias.bfloat16()})


def test_progress_ends_at_the_total_and_its_exception_stops_the_work(write, tmp_path):
    source, seen = write({"a": torch.randn(1000)}), []
    tensorlift.convert(source, tmp_path / "whole", dtype="F16", progress=lambda *counts: seen.append(counts))
    assert seen[-1] == (2000, 2000)
    before = os.listdir(tmp_path)
    with pytest.raises(ZeroDivisionError):
        tensorlift.convert(source, tmp_path / "stopped", progress=lambda done, total: done / 0)
    assert os.listdir(tmp_path) == before


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_destination_that_appears_meanwhile_is_kept(write, tmp_path, name):
    theirs = safetensors.torch.save({"b": torch.ones(1)})
    with pytest.raises(ValueError, match="exists"):
        tensorlift.convert(
            write({"a": torch.ones(9)}), tmp_path / name, progress=lambda *_: (tmp_path / name).write_bytes(theirs)
        )
    assert (tmp_path / name).read_bytes() == theirs


def test_an_empty_selection_is_refused(write, tmp_path):
    with pytest.raises(ValueError, match="only is empty"):
        tensorlift.convert(write({"a": torch.ones(1)}), tmp_path / "out", only=[])


def test_a_pipeline_converts_to_one_that_diffusers_loads(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet = diffusers.UNet2DModel(sample_size=8, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "in", variant="ema")
    tensorlift.convert(tmp_path / "in", tmp_path / "out", dtype="F16", shard_size="200KB", variant="ema")
    loaded = diffusers.DiffusionPipeline.from_pretrained(
        tmp_path / "out",
    )
    assert_same(loaded.unet.half().state_dict(), unet.half().state_dict())
    assert (tmp_path / "out/unet/diffusion_pytorch_model.safetensors.index.json").exists()

    tensorlift.convert(tmp_path / "out", tmp_path / "one.safetensors")
    assert safetensors.torch.load_file(tmp_path / "one.safetensors").keys() == {f"unet.{n}" for n in unet.state_dict()}
