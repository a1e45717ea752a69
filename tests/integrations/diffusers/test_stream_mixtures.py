"""diffusers' mixtures of experts. An image's tokens use nearly every expert."""

import pytest
import torch

import tensorlift

diffusers = pytest.importorskip("diffusers")

SIZES = {"patch_size": 2, "attention_head_dim": 16, "num_attention_heads": 4, "axes_dims_rope": (8, 4, 4)}


def hidream(side):
    settings = {"in_channels": 4, "num_layers": 1, "num_single_layers": 2, "caption_channels": [16, 16]}
    settings |= {"text_emb_dim": 16, "llama_layers": [0, 1, 1], "max_resolution": (8, 8), "num_routed_experts": 8}
    inputs = {"hidden_states": torch.randn(1, 4, side, side), "timesteps": torch.tensor([500])}
    inputs |= {"encoder_hidden_states_t5": torch.randn(1, 1, 16), "pooled_embeds": torch.randn(1, 16)}
    inputs |= {"encoder_hidden_states_llama3": torch.randn(2, 1, 1, 16)}
    return "HiDreamImageTransformer2DModel", settings, inputs


def nucleus(side):
    settings = {"in_channels": 16, "num_layers": 6, "joint_attention_dim": 16, "num_experts": 8}
    settings |= {"moe_intermediate_dim": 256, "capacity_factors": 2.0}
    inputs = {"hidden_states": torch.randn(1, side * side, 16), "timestep": torch.tensor([0.5])}
    inputs |= {"encoder_hidden_states": torch.randn(1, 3, 16), "img_shapes": [(1, side, side)]}
    return "NucleusMoEImageTransformer2DModel", settings, inputs


@pytest.mark.full
@pytest.mark.parametrize("describe", [hidream, nucleus])
@torch.no_grad()
def test_listed_and_merged_experts_give_the_resident_image(describe, tmp_path, device):
    name, settings, _ = describe(2)
    if not hasattr(diffusers, name):
        pytest.skip(f"this diffusers has no {name}")
    resident = getattr(diffusers, name)(**SIZES, **settings).eval()
    for each in resident.parameters():
        each.normal_(0, 0.05)
    resident.save_pretrained(tmp_path)
    streamed, resident = tensorlift.stream(tmp_path, device=device, vram="2MiB"), resident.to(device)
    for side in (8, 8, 2, 2, 2, 8):
        inputs = {key: each.to(device) if torch.is_tensor(each) else each for key, each in describe(side)[2].items()}
        assert torch.equal(streamed(**inputs).sample, resident(**inputs).sample)
    stats = tensorlift.Streamer.of(streamed).stats()
    assert any(".experts" in block["name"] for block in stats["blocks"])
    assert stats["used"]["vram"] <= 2 << 20
