"""Run by ComfyUI's Python, in its checkout: FOLDER CASE... Loads small models with the stock nodes and with ours.

ComfyUI knows a text encoder by its width, so those keep their width and lose most layers and tokens.
"""

import base64
import contextlib
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

BASE, CASES = Path(sys.argv[1]), sys.argv[2:]
sys.path = [os.getcwd(), *sys.path, *json.loads(os.environ["TEST_PATH"])]
sys.argv = ["main.py", "--cpu", "--base-directory", str(BASE)]
__import__("comfy.options").options.enable_args_parsing()

import comfy.model_detection  # noqa: E402
import comfy.sd  # noqa: E402
import gguf  # noqa: E402
import nodes  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
from comfy.text_encoders import llama, qwen_vl  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from support.comfyui import random_weights, wan, write_gguf  # noqa: E402
from support.gguf_tokenizers import add_gemma_tokenizer, add_tekken_tokenizer  # noqa: E402

import tensorlift  # noqa: E402
from tensorlift._core.checkpoint import Checkpoint  # noqa: E402
from tensorlift.integrations.comfyui import _budget, _layouts, _lazy, _nodes  # noqa: E402

MODELS, ENCODERS = BASE / "models/diffusion_models", BASE / "models/text_encoders"

# By kind: the class in diffusers, and its sizes.
TRANSFORMERS = {
    "flux": ("Flux", {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 6, "guidance_embeds": True}),
    "sd3": (
        "SD3",
        {"num_layers": 2, "num_attention_heads": 2, "caption_projection_dim": 128, "pos_embed_max_size": 16},
    ),
    "pixart": ("PixArt", {"num_layers": 1, "caption_channels": 64}),
    "auraflow": ("AuraFlow", {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "num_attention_heads": 1}),
    "z_image": ("ZImage", {"dim": 256, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}),
}


def save_transformer(kind):
    import diffusers

    name, sizes = TRANSFORMERS[kind]
    with torch.device("meta"):
        model = getattr(diffusers, f"{name}Transformer2DModel")(**sizes)
    weights = random_weights({name: each.shape for name, each in model.state_dict().items()})
    save_file(weights, MODELS / f"{kind}.safetensors")
    return weights


def layout(kind):
    weights, convert = save_transformer(kind), comfy.model_detection.convert_diffusers_mmdit
    expected = convert({name: each.clone() for name, each in weights.items()})
    for dynamic_vram in (False, True):
        with mock.patch.object(_lazy, "_MIN_ELEMENTS", 1):
            stored = _lazy.state_dict(Checkpoint(MODELS / f"{kind}.safetensors"), {})
        before = tensorlift.stats()["bytes"]
        with mock.patch("comfy.memory_management.aimdo_enabled", dynamic_vram):
            converted = _layouts.convert(convert, stored)
        assert tensorlift.stats()["bytes"] == before
        torch.testing.assert_close({name: each + 0 for name, each in converted.items()}, expected, rtol=0, atol=0)


def sampled(kind, *weight_dtypes):
    save_transformer(kind)
    prompt = [[torch.randn(1, 8, 4096), {"pooled_output": torch.randn(1, 768 if kind == "flux" else 2048)}]]
    seen = []
    for weight_dtype in weight_dtypes:
        ours = _nodes.TensorliftDiffusionModelLoader().run(f"{kind}.safetensors", "default", weight_dtype)[0]
        stock = nodes.UNETLoader().load_unet(f"{kind}.safetensors", weight_dtype)[0]
        assert ours.model.model_config.optimizations == stock.model.model_config.optimizations
        assert kind != "flux" or "diffusion_model.single_blocks.0.linear1.weight" in ours.weights.originals
        latent = {"samples": torch.zeros(1, 16, 4, 4)}
        got, expected = (
            nodes.common_ksampler(model, 1, 1, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]
            for model in (ours, stock)
        )
        assert torch.equal(got, expected), weight_dtype
        seen.append(got)
    assert not any(torch.equal(seen[0], other) for other in seen[1:])


def missing_part():
    weights = save_transformer("sd3")
    del weights["transformer_blocks.0.attn.to_k.weight"]
    save_file(weights, MODELS / "damaged.safetensors")
    with pytest.raises(tensorlift.Error, match=r"lacks a part of 'joint_blocks\.0\.x_block\.attn\.qkv\.weight'"):
        _nodes.TensorliftDiffusionModelLoader().run("damaged.safetensors", "default")


def assert_same_weights(ours, stock):
    got, expected = (each.model.diffusion_model.state_dict() for each in (ours, stock))
    if hasattr(ours, "weights"):
        got = ours.model_state_dict_for_saving(ours.model.diffusion_model, "diffusion_model.")
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def streamed(name, weight_dtype="default"):
    return _nodes.TensorliftDiffusionModelLoader().run(name, "default", weight_dtype)[0]


def by_stock_loader(name):
    return nodes.UNETLoader().load_unet(name, "default")[0]


def trimmed(kind):
    """As stable-diffusion.cpp writes it, without leading axes of size 1."""
    weights = wan() if kind == "wan" else comfy.model_detection.convert_diffusers_mmdit(save_transformer(kind))
    save_file(weights, MODELS / "whole.safetensors")
    assert any(each.dim() > 1 and len(each) == 1 for each in weights.values())
    writer = gguf.GGUFWriter(MODELS / "trimmed.gguf", kind)
    for name, weight in weights.items():
        writer.add_tensor(name, (weight[0] if len(weight) == 1 and weight.dim() > 1 else weight).float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_same_weights(streamed("trimmed.gguf"), by_stock_loader("whole.safetensors"))


def packed_pickle(wrapper):
    weights = wan()
    others = {"step": 3, "optimizer": {"lr": torch.ones(1)}} if wrapper == "state_dict" else {}
    torch.save(weights if wrapper == "none" else {wrapper: weights} | others, MODELS / "wan.ckpt")
    tensorlift.convert(MODELS / "wan.ckpt", MODELS / "wan.tlpack")
    stock = by_stock_loader("wan.ckpt")
    (MODELS / "wan.ckpt").rename(MODELS / "misnamed.safetensors")
    for name in ("wan.tlpack", "misnamed.safetensors"):
        assert_same_weights(streamed(name), stock)
    with patched():
        assert_same_weights(by_stock_loader("wan.tlpack"), stock)


def packed_gguf():
    write_gguf(MODELS / "wan.gguf", wan(), "wan", str)
    tensorlift.convert(MODELS / "wan.gguf", MODELS / "wan.tlpack")
    assert_same_weights(streamed("wan.tlpack", "fp8_e4m3fn"), by_stock_loader("wan-expanded.safetensors"))
    with patched(), pytest.raises(tensorlift.Error, match="Use one of Tensorlift's Stream nodes"):
        by_stock_loader("wan.tlpack")


def weight_over_half_of_the_gpu():
    save_file(wan(inner=8192), MODELS / "wan.safetensors")
    device = torch.device("cpu")
    with mock.patch.dict(_budget.Budget.by_device, clear=True):
        budget = _budget.Budget.of(device)
        budget._on_cpu, largest = False, 256 * 8192 * (2 + 4)  # as stored, and as float32
        with mock.patch("comfy.model_management.get_total_memory", return_value=largest * 3 // 2):
            model = streamed("wan.safetensors")
        assert model.weights.blocks
        assert largest * 3 // 4 < budget.streamer.stats()["least_vram"] <= budget.streamer.stats()["budget"]["vram"]


@contextlib.contextmanager
def patched():
    tensorlift.patch()
    try:
        yield
    finally:
        tensorlift.unpatch()


@contextlib.contextmanager
def shortened():
    language, vision = llama.Llama2_.__init__, qwen_vl.Qwen2VLVisionTransformer.__init__

    def short_language(self, config, *arguments, **options):
        config.num_hidden_layers, config.intermediate_size, config.vocab_size = 1, 64, 512
        language(self, config, *arguments, **options)

    def short_vision(self, **options):
        vision(self, **options, num_layers=1, intermediate_size=64)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(llama.Llama2_, "__init__", short_language))
        stack.enter_context(mock.patch.object(qwen_vl.Qwen2VLVisionTransformer, "__init__", short_vision))
        if qwen3vl := getattr(comfy.text_encoders, "qwen3vl", None):
            sizes = {"depth": 2, "intermediate_size": 64, "deepstack_visual_indexes": [1]}
            stack.enter_context(mock.patch.dict(qwen3vl.QWEN3VL_VISION["qwen3vl_4b"], sizes))
        yield


# By GGUF's architecture: ComfyUI's class, and the loader's type.
LANGUAGE_MODELS = {
    "qwen2vl": ("llama.Qwen25_7BVLI", "qwen_image"),
    "qwen3": ("llama.Qwen3_06B", "stable_diffusion"),
    "qwen3vl": ("qwen3vl.Qwen3VL", "stable_diffusion"),
    "gemma2": ("llama.Gemma2_2B", "lumina2"),
    "gemma3": ("llama.Gemma3_4B", "lumina2"),
    "mistral3": ("llama.Ministral3_3B", "flux2"),
}


def as_llama_cpp(architecture, name, weight):
    """What convert_hf_to_gguf.py makes of a tensor. The names come from its own tables."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH["MMPROJ" if "visual" in name else architecture.upper()], 3)
    stem, kind = name.rsplit(".", 1)
    if name == "visual.patch_embed.proj.weight":
        return {"v.patch_embd.weight": weight[:, :, 0], "v.patch_embd.weight.1": weight[:, :, 1]}
    if "deepstack" in name:
        return {f"v.deepstack.1.{stem.split('.')[-1].removeprefix('linear_')}.{kind}": weight}
    if architecture == "qwen3vl" and "merger" in name:
        new = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}[stem.split(".")[-1]]
        return {f"{new}.{kind}": weight}
    if architecture == "qwen2vl" and "qkv" in name:
        parts = zip("qkv", weight.chunk(3), strict=True)
        return {f"{names.get_name(stem.replace('qkv', part))}.{kind}": rows for part, rows in parts}
    if architecture.startswith("gemma") and name.endswith("norm.weight"):
        weight = weight + 1
    if architecture == "mistral3" and (heads := {"q_proj": 32, "k_proj": 8}.get(stem.split(".")[-1])):
        weight = weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    return {f"{names.get_name(stem)}.{kind}": weight}


def save_encoder(architecture):
    """As Q8_0, and its dequantised values as safetensors."""
    module, name = LANGUAGE_MODELS[architecture][0].split(".")
    kind = getattr(getattr(comfy.text_encoders, module), name)
    if architecture == "qwen3vl":
        kind = type(name, (kind,), {"model_type": "qwen3vl_4b"})
    shapes = {name: each.shape for name, each in kind({}, None, "meta", comfy.ops.manual_cast).state_dict().items()}
    if architecture == "qwen2vl":
        shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
    text = gguf.GGUFWriter(ENCODERS / f"{architecture}-Q8_0.gguf", architecture)
    mmproj = gguf.GGUFWriter(ENCODERS / f"mmproj-{architecture.upper()}-F16.gguf", "clip")
    text.add_head_count(32)
    text.add_head_count_kv(8)
    plain, q8 = {}, gguf.GGMLQuantizationType.Q8_0
    if architecture.startswith("gemma"):
        plain["spiece_model"] = torch.tensor(list(add_gemma_tokenizer(text)), dtype=torch.uint8)
    if architecture == "mistral3":
        specials, ranked = add_tekken_tokenizer(text)
        tekken = {
            "config": {"default_vocab_size": len(specials + ranked), "default_num_special_tokens": len(specials)},
            "special_tokens": [{"rank": rank, "token_str": each} for rank, each in enumerate(specials)],
            "vocab": [
                {"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(ranked)
            ],
        }
        plain["tekken_model"] = torch.tensor(list(json.dumps(tekken).encode()), dtype=torch.uint8)
    for name, weight in random_weights(shapes).items():
        weight, quantised = weight.float(), weight.ndim == 2 and "visual" not in name
        for new, part in as_llama_cpp(architecture, name, weight).items():
            values = gguf.quants.quantize(part.numpy(), q8) if quantised else part.contiguous().numpy()
            (mmproj if "visual" in name else text).add_tensor(new, values, raw_dtype=q8 if quantised else None)
        if quantised:
            weight = torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(weight.numpy(), q8), q8))
        plain[f"model.{name}" if architecture == "qwen3vl" and "visual" in name else name] = weight
    for writer in (text, mmproj) if architecture.endswith("vl") else (text,):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    save_file(plain, ENCODERS / f"{architecture}.safetensors")
    return mmproj.path


def encoded(clip, *tokens):
    clip.load_model()
    (encoder,) = clip.cond_stage_model.children()
    encoder.set_clip_options({"layer": -1, "execution_device": torch.device("cpu")})
    return type(encoder).__name__, encoder([[5, 300, *tokens, 7, 5]])[0]


@shortened()
def encoder(architecture):
    mmproj, kind = save_encoder(architecture), LANGUAGE_MODELS[architecture][1]
    stock = nodes.CLIPLoader().load_clip(f"{architecture}.safetensors", kind)[0]

    def load():
        return _nodes.TensorliftTextEncoderLoader().run(f"{architecture}-Q8_0.gguf", kind, "default")[0]

    def compare(ours, *tokens):
        (name, got), (expected_name, expected) = encoded(ours, *tokens), encoded(stock, *tokens)
        assert name == expected_name
        assert expected.std() > 0.1
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)

    ours, text = load(), "<start_of_turn>[INST]a  stored tensor,\n\n   in the 雪 🦊"
    assert ours.patcher.weights.streamed_bytes
    assert ours.tokenize(text) == stock.tokenize(text)
    compare(ours)
    if architecture.endswith("vl"):
        image = {"type": "image", "data": torch.rand(1, 64, 64, 3), "original_type": "image"}
        compare(ours, image)
        mmproj.unlink()
        blind = load()
        compare(blind)
        with pytest.raises(tensorlift.Error, match=f"named {architecture}-mmproj.gguf"):
            encoded(blind, image)


results = {}
for case in CASES:
    for folder in (MODELS, ENCODERS):
        folder.mkdir(parents=True, exist_ok=True)
    function, *arguments = case.split()
    try:
        with torch.inference_mode():
            results[case] = globals()[function](*arguments)
    except Exception:
        results[case] = traceback.format_exc()
    for path in BASE.glob("models/*/*"):
        path.unlink()
(BASE / "results.json").write_text(json.dumps(results))
