"""tensorlift.stream on a whole Stable Diffusion checkpoint, in its authors' naming."""

import re

import pytest
import torch
from support.streamed import assert_alike, assert_same_layout

import tensorlift

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

Pipeline = diffusers.StableDiffusionPipeline
UNET = {
    r"^time_embedding.linear_1": "time_embed.0",
    r"^time_embedding.linear_2": "time_embed.2",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"(resnets.\d).norm1": r"\1.in_layers.0",
    r"(resnets.\d).conv1": r"\1.in_layers.2",
    r"(resnets.\d).norm2": r"\1.out_layers.0",
    r"(resnets.\d).conv2": r"\1.out_layers.3",
    r"time_emb_proj": "emb_layers.1",
    r"conv_shortcut": "skip_connection",
    r"down_blocks.0.resnets.0": "input_blocks.1.0",
    r"down_blocks.0.attentions.0": "input_blocks.1.1",
    r"mid_block.resnets.0": "middle_block.0",
    r"mid_block.attentions.0": "middle_block.1",
    r"mid_block.resnets.1": "middle_block.2",
    r"up_blocks.0.resnets.(\d)": r"output_blocks.\1.0",
    r"up_blocks.0.attentions.(\d)": r"output_blocks.\1.1",
}
VAE = {
    r"(down|up)_blocks.0.resnets": r"\1.0.block",
    r"mid_block.resnets.0": "mid.block_1",
    r"mid_block.resnets.1": "mid.block_2",
    r"mid_block.attentions.0": "mid.attn_1",
    r"group_norm": "norm",
    r"to_out.0": "proj_out",
    r"to_([qkv])": r"\1",
    r"conv_norm_out": "norm_out",
}


def renamed(model, prefix, rules):
    for name, weight in model.state_dict().items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        yield prefix + name, weight[..., None, None] if "attn_1" in name and weight.ndim == 2 else weight


@pytest.fixture
def file(tmp_path, write):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    text = transformers.CLIPTextConfig(
        vocab_size=384, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    pipeline = Pipeline(
        vae=diffusers.AutoencoderKL(),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.ByT5Tokenizer(model_max_length=16),
        unet=diffusers.UNet2DConditionModel(
            8, block_out_channels=[32], layers_per_block=1, cross_attention_dim=32, **blocks
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained(tmp_path / "config")
    for weights in (tmp_path / "config").rglob("*.safetensors"):
        weights.unlink()
    return write(
        dict(renamed(pipeline.unet, "model.diffusion_model.", UNET))
        | dict(renamed(pipeline.vae, "first_stage_model.", VAE))
        | dict(renamed(pipeline.text_encoder, "cond_stage_model.transformer.text_model.", {r"^text_model\.": ""}))
    )


def picture(pipeline):
    return pipeline("a cat", num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type="pt").images


def test_a_lightning_checkpoint_draws_as_from_single_file_does(file, tmp_path):
    content = {"global_step": 7, "state_dict": tensorlift.load(file), "optimizer_states": [{"m": torch.ones(2)}]}
    torch.save(content, path := tmp_path / "model.ckpt")
    resident = Pipeline.from_single_file(str(path), config=str(tmp_path / "config"))
    streamed = tensorlift.stream(path, model_class=Pipeline, config=tmp_path / "config", device="cpu")
    assert_alike(picture, streamed, resident)


@pytest.mark.parametrize("route", ["file", "file, patched", "pipeline"])
def test_a_checkpoint_draws_as_from_single_file_does(file, tmp_path, device, route):
    given = {"config": str(tmp_path / "config"), "dtype": torch.bfloat16}
    resident = Pipeline.from_single_file(str(file), **given).to(device)
    if route == "file, patched":
        tensorlift.patch()
    if route == "pipeline":
        loaded = Pipeline.from_single_file(str(file), **given)
        streamed = tensorlift.stream(loaded, file, device=device, config=given["config"])
    else:
        streamed = tensorlift.stream(file, device=device, **given)
    for name in ("unet", "vae", "text_encoder"):
        assert tensorlift.Streamer.of(getattr(streamed, name)) is tensorlift.Streamer.of(streamed)
        assert_same_layout(getattr(streamed, name), getattr(resident, name))
    assert_alike(picture, streamed, resident)
