"""Quantised models by name. Tests that a scheme's own library writes for are skipped where it is not installed."""

import json

import pytest
import safetensors.torch
import torch
from support.streamed import assert_alike

import tensorlift

transformers = pytest.importorskip("transformers")

Auto, BF16 = transformers.AutoModelForCausalLM, torch.bfloat16
SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
KINDS = {
    "llama": SIZES,
    "qwen3_moe": SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": SIZES | {"num_local_experts": 4, "intermediate_size": 64, "intermediate_size_mlp": 64},
    "mixtral": SIZES | {"num_local_experts": 4},
    "gpt2": {"vocab_size": 64, "n_embd": 128, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2},
}


def logits(model):
    return model(torch.arange(3, 15, device=model.device)[None]).logits


def made(folder, kind, dtype=BF16):
    torch.manual_seed(0)
    Auto.from_config(transformers.AutoConfig.for_model(kind, **KINDS[kind]), dtype=dtype).save_pretrained(folder)
    return safetensors.torch.load_file(folder / "model.safetensors")


def rewrite(folder, tensors, **settings):
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_gpt_oss_computes_as_transformers_does_with_its_experts_dequantised(tmp_path, device):
    tensors = made(tmp_path, "gpt_oss")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 122, (experts, outputs, inputs // 32), dtype=torch.uint8)
    rewrite(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"})
    resident = Auto.from_pretrained(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert_alike(logits, streamed := tensorlift.stream(tmp_path, device=device), resident.to(device))
    experts = resident.model.layers[0].mlp.experts  # a budget holds one layer's, both as stored and dequantised
    values = experts.gate_up_proj.numel() + experts.down_proj.numel()
    assert tensorlift.Streamer.of(streamed).stats()["least_vram"] >= values * 2 + values * 17 // 32


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt2"])
def test_gptq_layers_become_merged_experts_and_conv1d_weights(kind, tmp_path, device):
    tensors, packed = made(tmp_path, kind, torch.float16), {}
    for name in [name for name in tensors if name.endswith(("proj.weight", "c_attn.weight", "c_fc.weight"))]:
        by_input = tensors[name] if kind == "gpt2" else tensors[name].T
        levels, scales = torch.randint(16, by_input.shape), torch.rand(len(by_input) // 32, by_input.shape[1]) / 64
        by_input.copy_((levels - 8) * scales.half().repeat_interleave(32, 0))
        words = sum(levels[at::8] << 4 * at for at in range(8)).int()
        zeros = torch.full((len(scales), scales.shape[1] // 8), 0x77777777, dtype=torch.int32)  # each 8, less 1
        packed[name] = {"qweight": words, "scales": scales.half(), "qzeros": zeros}
    rewrite(tmp_path, tensors)
    resident = Auto.from_pretrained(tmp_path).to(device)
    stored = {name: tensor for name, tensor in tensors.items() if name not in packed}
    stored |= {name.removesuffix("weight") + part: each for name in packed for part, each in packed[name].items()}
    rewrite(tmp_path, stored, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    assert_alike(logits, tensorlift.stream(tmp_path, device=device), resident)
    with torch.device("meta"):
        module = Auto.from_config(resident.config).eval()
    if kind == "gpt2":  # the other has buffers that no checkpoint holds
        assert_alike(logits, tensorlift.stream(module, tmp_path, device=device), resident)


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "mixtral"])
def test_experts_that_llm_compressor_saves_as_linear_layers_are_merged(kind, tmp_path, device):
    tensors = made(tmp_path, kind)
    resident = Auto.from_pretrained(tmp_path)
    tensors = {name: each for name, each in tensors.items() if ".experts." not in name}
    for name, merged in [(name, each.data) for name, each in resident.named_parameters() if ".experts." in name]:
        prefix, _, last = name.replace(".mlp.", ".block_sparse_moe." if kind == "mixtral" else ".mlp.").rpartition(".")
        levels = torch.randint(-127, 128, merged.shape, dtype=torch.int8)
        merged.copy_(levels / 1024)
        for number, expert in enumerate(merged if merged.dim() == 2 else levels if kind == "mixtral" else levels.mT):
            halves = (expert[::2], expert[1::2]) if kind == "gpt_oss" else expert.chunk(2)
            for part, each in zip(("gate", "up"), halves, strict=True) if "gate" in last else [("down", expert)]:
                scale = {"weight_scale": torch.full((len(each), 1), 1 / 1024)}
                for role, stored in ({"bias": each} if merged.dim() == 2 else {"weight": each} | scale).items():
                    tensors[f"{prefix}.{number}.{part}_proj.{role}"] = stored.clone()
    rewrite(tmp_path, tensors, quantization_config={"quant_method": "compressed-tensors", "format": "int-quantized"})
    assert_alike(logits, tensorlift.stream(tmp_path, device=device), resident.to(device))
    del tensors[f"{prefix}.3.up_proj.weight"], tensors[f"{prefix}.3.up_proj.weight_scale"]
    rewrite(tmp_path, tensors)
    with pytest.raises(tensorlift.Error, match=r"lacks '.*experts\.3\.up_proj\.weight', a part of an expert"):
        tensorlift.stream(tmp_path, device=device)


@pytest.mark.full
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "NVFP4A16", "MXFP4A16", "MXFP8A16"])
def test_what_compressed_tensors_saves(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    made(tmp_path, "llama")
    model = Auto.from_pretrained(tmp_path)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for layer in [each for each in model.modules() if hasattr(each, "weight_scale")]:
        groups, factor = layer.weight.detach().view(*layer.weight_scale.shape, -1), None
        if hasattr(layer, "weight_global_scale"):
            factor = layer.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), layer.quantization_scheme.weights, factor)
        layer.weight_scale.data.copy_(scale)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data.copy_(zero)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "packed")
    compressor.update_config(tmp_path / "packed")
    compressor.decompress_model(model)
    resident = Auto.from_pretrained(tmp_path)
    assert not resident.load_state_dict(model.state_dict(), strict=False).missing_keys
    assert_alike(logits, tensorlift.stream(tmp_path / "packed", device="cpu"), resident)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"},
        {"load_in_8bit": True},
    ],
)
def test_what_bitsandbytes_saves(kind, settings, tmp_path):
    pytest.importorskip("bitsandbytes")
    made(tmp_path, kind)
    quantised = transformers.BitsAndBytesConfig(**settings)
    model = Auto.from_pretrained(tmp_path, quantization_config=quantised, device_map="cpu")
    model.save_pretrained(tmp_path / "packed")
    resident, values = Auto.from_pretrained(tmp_path), model.dequantize(BF16).state_dict()
    is_turned = lambda name: kind == "gpt2" and ".c_" in name and name.endswith("weight")  # noqa: E731
    resident.load_state_dict({name: each.T if is_turned(name) else each for name, each in values.items()})
    assert_alike(logits, tensorlift.stream(tmp_path / "packed", device="cpu"), resident)
