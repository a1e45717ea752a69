"""A checkpoint shaped like Stable Diffusion XL: as a diffusers folder, and as one file with the original names."""

import json
import re
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

import checkpoints

ABSENT = dict.fromkeys(["tokenizer", "tokenizer_2", "image_encoder", "feature_extractor"])

_RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
_RESNET |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
_UNET: dict[str, Any] = {
    r"(resnets\.\d\.)(\w+)": lambda m: m[1] + _RESNET[m[2]],
    r"^time_embedding.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
    r"^add_embedding.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"^down_blocks.(\d).downsamplers.0.conv": lambda m: f"input_blocks.{3 * int(m[1]) + 3}.0.op",
    r"^down_blocks.(\d).(\w+).(\d)": lambda m: f"input_blocks.{3 * int(m[1]) + int(m[3]) + 1}.{int(m[2] != 'resnets')}",
    r"^up_blocks.(\d).upsamplers.0": lambda m: f"output_blocks.{3 * int(m[1]) + 2}.2",
    r"^up_blocks.(\d).(\w+).(\d)": lambda m: f"output_blocks.{3 * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}",
    r"^mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    r"^mid_block.attentions.0": "middle_block.1",
    r"^": "model.diffusion_model.",
}
_VAE: dict[str, Any] = {
    r"down_blocks.(\d).resnets": r"down.\1.block",
    r"down_blocks.(\d).downsamplers.0": r"down.\1.downsample",
    r"up_blocks.(\d).resnets": lambda m: f"up.{3 - int(m[1])}.block",
    r"up_blocks.(\d).upsamplers.0": lambda m: f"up.{3 - int(m[1])}.upsample",
    r"mid_block.resnets.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
    r"mid_block.attentions.0": "mid.attn_1",
    r"group_norm": "norm",
    r"to_out.0": "proj_out",
    r"to_([qkv])": r"\1",
    r"conv_shortcut": "nin_shortcut",
    r"conv_norm_out": "norm_out",
    r"^": "first_stage_model.",
}
_CLIP: dict[str, Any] = {r"^(text_model\.)?": "conditioner.embedders.0.transformer.text_model."}
_OPEN_CLIP: dict[str, Any] = {
    r"^text_model\.": "",
    r"embeddings.position_embedding.weight": "positional_embedding",
    r"embeddings.token_embedding": "token_embedding",
    r"final_layer_norm": "ln_final",
    r"text_projection.weight": "text_projection",
    r"encoder.layers": "transformer.resblocks",
    r"layer_norm": "ln_",
    r"self_attn.[qkv]_proj.": "attn.in_proj_",
    r"self_attn": "attn",
    r"fc1": "c_fc",
    r"fc2": "c_proj",
    r"^": "conditioner.embedders.1.model.",
}
_ORIGINAL_NAMES = {"text_encoder": _CLIP, "text_encoder_2": _OPEN_CLIP, "vae": _VAE, "unet": _UNET}


def _models(depth: float) -> dict[str, Any]:
    """With `depth` of the real number of transformer layers: 1 makes 6.9 GB."""

    def layers(count: int) -> int:
        return max(1, round(count * depth))

    def text(width: int, count: int) -> transformers.CLIPTextConfig:
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
        return transformers.CLIPTextConfig(**sizes, num_attention_heads=width // 64, num_hidden_layers=layers(count))

    with torch.device("meta"):
        return {
            "text_encoder": transformers.CLIPTextModel(text(768, 12)),
            "text_encoder_2": transformers.CLIPTextModelWithProjection(text(1280, 32)),
            "vae": diffusers.AutoencoderKL(
                down_block_types=["DownEncoderBlock2D"] * 4,
                up_block_types=["UpDecoderBlock2D"] * 4,
                block_out_channels=[128, 256, 512, 512],
                layers_per_block=2,
            ),
            "unet": diffusers.UNet2DConditionModel(
                sample_size=128,
                down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
                up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
                block_out_channels=[320, 640, 1280],
                transformer_layers_per_block=[1, layers(2), layers(10)],
                attention_head_dim=[5, 10, 20],
                cross_attention_dim=2048,
                use_linear_projection=True,
                addition_embed_type="text_time",
                addition_time_embed_dim=256,
                projection_class_embeddings_input_dim=2816,
            ),
        }


def _as_original(part: str, shapes: checkpoints.Shapes) -> checkpoints.Shapes:
    renamed = {}
    for name, shape in shapes.items():
        for pattern, replacement in _ORIGINAL_NAMES[part].items():
            name = re.sub(pattern, replacement, name, count=1)
        if "in_proj_" in name:  # three projections in one tensor
            shape = (3 * shape[0], *shape[1:])
        renamed[name] = (*shape, 1, 1) if part == "vae" and len(shape) == 2 else shape
    return renamed


def single_file_shapes(depth: float) -> checkpoints.Shapes:
    original: checkpoints.Shapes = {}
    for part, model in _models(depth).items():
        original |= _as_original(part, {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()})
    return dict(sorted(original.items()))


def write(folder: Path, file: Path | None, depth: float) -> int:
    """Writes both forms in float16, and returns the bytes of the weights."""
    index: dict[str, Any] = {name: [None, None] for name in ABSENT}
    index |= {"_class_name": "StableDiffusionXLPipeline", "scheduler": ["diffusers", "EulerDiscreteScheduler"]}
    for part, model in _models(depth).items():
        shapes = {name: tuple(tensor.shape) for name, tensor in sorted(model.state_dict().items())}
        is_text = part.startswith("text")
        weights = "model.safetensors" if is_text else "diffusion_pytorch_model.safetensors"
        checkpoints.write(folder / part / weights, shapes, torch.float16)
        (model.config.save_pretrained if is_text else model.save_config)(folder / part)
        index[part] = ["transformers" if is_text else "diffusers", type(model).__name__]
    diffusers.EulerDiscreteScheduler().save_config(folder / "scheduler")
    (folder / "model_index.json").write_text(json.dumps(index))
    original = single_file_shapes(depth)
    if file:
        checkpoints.write(file, original, torch.float16)
    return checkpoints.bytes_in(original, torch.float16)
