"""Each scheme's files give what its own library does, by the digests that support.quant_cases recorded."""

import json
import types

import pytest
import torch
from support.quant_cases import CASES, DIGESTS, DTYPES, digest
from support.rows import assert_rows_are_independent
from torch import nn

import tensorlift
from tensorlift._core.checkpoint import Checkpoint
from tensorlift._stream.transforms.stored import match_transforms

RECORDED = json.loads(DIGESTS.read_text())
ONE = torch.ones(1)

GPTQ = {"values": "qweight", "scales": "scales", "zeros": "qzeros", "groups": "g_idx"}
PLAIN = {"values": "weight", "scales": "weight_scale", "zeros": "weight_zero_point", "global_scale": "weight_scale_2"}
COMPRESSED = PLAIN | {"values": "weight_packed", "global_scale": "weight_global_scale"}
BITSANDBYTES = {"values": "weight", "scales": "weight.absmax", "levels": "weight.quant_map"}
BITSANDBYTES |= {"nested_levels": "weight.nested_quant_map", "nested_scales": "weight.nested_absmax"}
GPT_OSS = {"values": "down_proj_blocks", "scales": "down_proj_scales"}
COMFY = {"comfy nvfp4": "nvfp4", "comfy mxfp8": "mxfp8", "comfy int8": "int8_tensorwise"}


def as_bytes(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def saved(name):
    """A case's tensors as its library names them in a layer, and the quantization_config."""
    library, layout, parts, _ = CASES[name]
    names, more, settings = PLAIN, {}, {"quant_method": "modelopt"}
    if name == "gpt-oss":
        names, settings = GPT_OSS, {"quant_method": "mxfp4"}
    elif name in COMFY:
        more, settings = {"comfy_quant": as_bytes(format=COMFY[name]), "input_scale": ONE}, {}
    elif layout.scheme == "awq":
        names, settings = GPTQ, {"quant_method": "awq", "version": "GEMM", "group_size": 32}
    elif library == "auto-round":
        names, settings = GPTQ, {"quant_method": "gptq", "checkpoint_format": layout.scheme, "group_size": 32}
    elif library == "compressed-tensors":
        names = PLAIN if parts.values.shape == layout.shape else COMPRESSED
        more = {"weight_shape": torch.tensor(layout.shape)} if layout.bits else {"input_global_scale": ONE}
        weights = {"num_bits": layout.bits or 8, "symmetric": parts.zeros is None}
        settings = {"quant_method": library, "config_groups": {"group_0": {"weights": weights}}}
    elif library == "bitsandbytes":
        state = {"shape": layout.shape, "blocksize": 64, "dtype": str(layout.rounding or torch.float32)[6:]}
        state |= {"nested_blocksize": 256, "nested_offset": layout.nested_offset} if layout.nested_block else {}
        names, more, settings = BITSANDBYTES, {f"weight.quant_state.bitsandbytes__{name[:3]}": as_bytes(**state)}, {}
    return {names[role]: part for role, part in parts._asdict().items() if part is not None} | more, settings


def holder(name, settings, dtype=torch.float32):
    model = nn.ModuleDict({"a": nn.Module()})
    weight = torch.empty(CASES[name].layout.result_shape, dtype=dtype, device="meta")
    model.a.register_parameter("down_proj" if name == "gpt-oss" else "weight", nn.Parameter(weight))
    model.config = types.SimpleNamespace(quantization_config=settings)
    return model


def in_layer(tensors):
    return {f"a.{name}": tensor.clone() for name, tensor in tensors.items() if tensor is not None}


def streamed_weight(model, path, device="cpu", **arguments):
    return next(tensorlift.stream(model, path, device=device, **arguments).parameters()).detach().clone().cpu()


# FP8 with float scales is rounded once, whoever wrote it.
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(("fp8 blocks", "comfy e"))])
def test_a_file_gives_the_bits_that_its_library_does(name, write, device):
    tensors, settings = saved(name)
    path = write(in_layer(tensors))
    made = [digest(streamed_weight(holder(name, settings, dtype), path, device)) for dtype in DTYPES]
    assert made == RECORDED[name][1:]


def test_one_expert_of_gpt_oss_needs_only_its_own_blocks(write):
    tensors, settings = saved("gpt-oss")
    tensors["down_proj_scales"] = tensors["down_proj_scales"] // 2
    with Checkpoint(write(in_layer(tensors))) as checkpoint:
        (transform,) = match_transforms(holder("gpt-oss", settings), checkpoint, None, True).transforms
        assert_rows_are_independent(transform, checkpoint, transform.load(checkpoint, "cpu"))


def test_autogptqs_own_file_states_the_layout_and_rename_keeps_the_parts(write):
    tensors, _ = saved("gptq g_idx 4")
    path = write({f"net.{name}": tensor for name, tensor in in_layer(tensors).items()})
    with pytest.raises(tensorlift.Error, match=r"AWQ or GPTQ.*quantize_config\.json"):
        streamed_weight(holder("gptq g_idx 4", {}), path, rename={"net": ""})
    path.with_name("quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": True}))
    assert digest(streamed_weight(holder("gptq g_idx 4", {}), path, rename={"net": ""})) == RECORDED["gptq g_idx 4"][1]


def test_transformers_mxfp8_keeps_its_exponents_in_bytes(write):
    parts = CASES["modelopt mxfp8"].parts
    path = write(in_layer({"weight": parts.values, "weight_scale_inv": parts.scales}))
    model = holder("modelopt mxfp8", {"quant_method": "mxfp8", "weight_block_size": [1, 32]})
    assert digest(streamed_weight(model, path)) == RECORDED["modelopt mxfp8"][1]


def test_llm_int8_rows_are_scaled_by_their_largest_value(write):
    values, largest = CASES["comfy int8"].parts.values, torch.rand(40)
    path = write(in_layer({"weight": values, "SCB": largest, "weight_format": torch.tensor(0, dtype=torch.uint8)}))
    assert torch.equal(
        streamed_weight(holder("comfy int8", {}), path), values * largest[:, None] * 7.874015718698502e-3
    )


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "message"),
    [
        ("gptq g_idx 4", {}, {"checkpoint_format": "marlin"}, "in the layout 'marlin'"),
        ("gptq g_idx 4", {"g_idx": None}, {"desc_act": True}, r"lacks 'a\.g_idx'"),
        ("gptq g_idx 4", {"qzeros": None}, {}, r"lacks 'a\.qzeros'"),
        ("gptq g_idx 4", {"g_idx": torch.zeros(5, dtype=torch.int32)}, {}, "`groups` has 20 bytes"),
        ("gptq g_idx 4", {}, {"rotation": "hadamard"}, "a rotation"),
        ("gptq g_idx 4", {}, {"adapter": {"name": "lora"}}, "a low-rank correction"),
        ("gptq g_idx 4", {}, {"quant_method": "awq", "checkpoint_format": None}, "fits no layout"),
        ("gptq g_idx 4", {"wscales": ONE}, {}, "SVDQuant"),
        ("awq float16", {}, {"version": "gemv"}, "in the layout 'gemv'"),
        ("awq float16", {"act.scales": ONE}, {}, r"wrong without 'a\.act\.scales'"),
        ("w4a16 bfloat16", {}, {"transform_config": {"config_groups": {}}}, "a rotation"),
        ("w4a16 bfloat16", {}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        ("w4a16 bfloat16", {}, {"format": "marlin-24"}, "'marlin-24'"),
        ("w4a16 bfloat16", {"weight_shape": torch.tensor([40, 48])}, {}, "fits no layout"),
        ("w4a16 zeros bfloat16", {"weight_zero_point": None}, {}, r"lacks 'a\.weight_zero_point'"),
        ("modelopt nvfp4", {"pre_quant_scale": ONE}, {}, r"wrong without 'a\.pre_quant_scale'"),
        ("modelopt nvfp4", {"svdquant_lora_a": ONE}, {}, r"wrong without 'a\.svdquant_lora_a'"),
        ("modelopt nvfp4", {}, {"quant_method": None}, "NVFP4 in a layout that no config"),
        ("comfy int8", {"comfy_quant": as_bytes(format="int8_tensorwise", params={"convrot": True})}, {}, "a rotation"),
        ("nf4 ragged", {"weight.quant_state.bitsandbytes__nf4": as_bytes(shape=[7, -45])}, {}, "describes no matrix"),
        ("nf4 ragged", {"weight.absmax": ONE}, {}, "`scales` has 4 bytes"),
    ],
)
def test_what_would_not_be_exact_is_refused_even_without_strict(name, tensors, settings, message, write):
    own, stated = saved(name)
    with pytest.raises(tensorlift.Error, match=message):
        streamed_weight(holder(name, stated | settings), write(in_layer(own | tensors)), strict=False)
