"""Which stored tensors make each weight, and what values come out."""

import json
import types

import pytest
import torch
from support.quantised import gguf_values, random_blocks, write_gguf
from support.tensors import assert_same
from torch import nn

import tensorlift
from tensorlift._core.checkpoint import Checkpoint
from tensorlift._stream.transforms.stored import match_transforms

FP8 = torch.float8_e4m3fn


def layer(rows=192, columns=256, dtype=torch.bfloat16):
    return nn.ModuleDict({"a": nn.Linear(columns, rows, bias=False, dtype=dtype, device="meta")})


def configured(model, **settings):
    model.config = types.SimpleNamespace(quantization_config=settings)
    return model


def fp8(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(FP8)


def transformed(model, path, rename=None, strict=True):
    """Carries out each transform as a streamer does, and gives the values by the name of each slot."""
    values = {}
    with Checkpoint(path) as checkpoint:
        for transform in match_transforms(model, checkpoint, rename, strict).transforms:
            values |= dict.fromkeys((slot.name for slot in transform.slots), transform.load(checkpoint, "cpu"))
    return values


def test_a_plain_weight_needs_no_work_on_the_device_even_in_another_dtype(write):
    weight = torch.randn(192, 256)
    path = write({"a.weight": weight})
    with Checkpoint(path) as checkpoint:
        for dtype, converted in ((torch.float32, None), (torch.bfloat16, "BF16")):
            (transform,) = match_transforms(layer(dtype=dtype), checkpoint, None, True).transforms
            assert (transform.compute, [each.dtype for each in transform.sources]) == (None, [converted])
    assert_same(transformed(layer(), path), {"a.weight": weight.bfloat16()})
    assert_same(transformed(layer(dtype=torch.float64), path), {"a.weight": weight.double()})


def test_tied_weights_share_a_transform_unless_their_blocks_differ(tmp_path):
    model = nn.ModuleDict({"a": nn.Linear(32, 4, bias=False), "b": nn.Linear(32, 4, bias=False)})
    model.b.weight = model.a.weight
    one, other = (random_blocks("Q8_0", (4, 32), seed=seed) for seed in (0, 1))
    for stored in ({"a.weight": (one, "Q8_0")}, {"a.weight": (one, "Q8_0"), "b.weight": (one, "Q8_0")}):
        values = transformed(model, write_gguf(tmp_path / "tied.gguf", stored))
        assert values["a.weight"] is values["b.weight"]
    path = write_gguf(tmp_path / "untied.gguf", {"a.weight": (one, "Q8_0"), "b.weight": (other, "Q8_0")})
    with pytest.warns(match="each gets its own"):
        values = transformed(model, path)
    assert_same(values, {"a.weight": gguf_values(one, "Q8_0"), "b.weight": gguf_values(other, "Q8_0")})


def test_gguf_tensors_take_the_shape_that_comfyui_recorded(tmp_path):
    blocks, plain = random_blocks("Q4_K", (3, 256)), torch.randn(3, 256)
    model = nn.ModuleDict({name: nn.Conv2d(4, 48, 2, bias=False, device="meta") for name in "ab"})
    shapes = dict.fromkeys(("x.a.weight", "x.b.weight"), (48, 4, 2, 2))
    path = write_gguf(tmp_path / "a.gguf", {"x.a.weight": (blocks, "Q4_K"), "x.b.weight": plain}, shapes)
    expected = {"a.weight": gguf_values(blocks, "Q4_K").view(48, 4, 2, 2), "b.weight": plain.view(48, 4, 2, 2)}
    assert_same(transformed(model, path, {"x": ""}), expected)


def test_a_recorded_shape_of_another_size_is_refused(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"a.weight": torch.zeros(3, 256)}, {"a.weight": (192, 256)})
    with pytest.raises(tensorlift.Error, match=r"stored as \[3, 256\].*\[192, 256\]"):
        transformed(layer(), path)


def test_a_type_that_only_c_knows_is_dequantised(tmp_path):
    blocks = random_blocks("IQ2_XXS", (192, 256))
    path = write_gguf(tmp_path / "a.gguf", {"a.weight": (blocks, "IQ2_XXS")})
    assert_same(transformed(layer(), path), {"a.weight": gguf_values(blocks, "IQ2_XXS").bfloat16()})


def test_plain_fp8_is_widened(write):
    assert_same(transformed(layer(), write({"a.weight": fp8(192, 256)})), {"a.weight": fp8(192, 256).bfloat16()})


@pytest.mark.parametrize(
    ("name", "shape", "extras"),
    [
        ("a.scale_weight", (), {"scaled_fp8": fp8(2), "a.scale_input": torch.ones(())}),
        ("a.weight_scale", (1,), {"a.comfy_quant": torch.zeros(9, dtype=torch.uint8), "a.input_scale": torch.ones(1)}),
        ("a.weight_scale", (192, 1), {"k_scale": torch.ones(()), "v_scale": torch.ones(())}),
        ("a.weight_scale_inv", (2, 2), {"a.activation_scale": torch.ones(())}),
    ],
)
def test_fp8_scales_are_applied_and_their_companions_accepted(name, shape, extras, write):
    weight, scale = fp8(192, 256), torch.rand(shape)
    factors = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192] if shape == (2, 2) else scale
    path = write({"a.weight": weight, name: scale, **extras})
    expected = {"a.weight": (weight.float() * factors).bfloat16()}
    model = configured(layer(), weight_block_size=[128, 128])
    assert_same(transformed(model, path), expected)
    assert_same(transformed(model, path, lambda each: each if each == "a.weight" else None), expected)


def in_blocks(shape, block, module="a", scale="weight_scale_inv"):
    """The stored tensors, and the values that they stand for."""
    weight, scales = fp8(*shape), torch.rand([-(-size // side) for size, side in zip(shape, block, strict=True)])
    values = weight.float() * torch.kron(scales, torch.ones(block))[: shape[0], : shape[1]]
    return {f"{module}.weight": weight, f"{module}.{scale}": scales}, {f"{module}.weight": values.bfloat16()}


def group(**weights):
    activations = {"strategy": "group", "group_size": 128}
    return {"config_groups": {"group_0": {"weights": weights, "input_activations": activations}}}


def marker(**fields):
    return {"a.comfy_quant": torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)}


@pytest.mark.parametrize("where", ["folder", "model"])
@pytest.mark.parametrize(
    ("block", "settings"),
    [
        ((96, 96), {"weight_block_size": [96, 96]}),
        ((128, 128), {"weight_block_size": [128, 128]}),
        ((100, 150), {"weight_block_size": [100, 150]}),
        ((96, 128), group(strategy="block", block_structure=[96, 128])),
        ((128, 96), group(strategy="block", block_structure="128x96")),
        ((1, 96), group(strategy="group", group_size=96)),
        ((128, 128), {"quant_algo": "FP8_PB_WO"}),
    ],
)
def test_the_configured_block_size_is_used(block, settings, where, write):
    stored, expected = in_blocks((192, 192), block)
    path, model = write(stored), configured(layer(192, 192), **settings)
    if where == "folder":
        path.with_name("config.json").write_text(json.dumps({"text_config": {"quantization_config": settings}}))
        configured(model, weight_block_size=[110, 110])
    assert_same(transformed(model, path), expected)


def test_modelopts_own_file_and_comfyuis_marker_state_a_block_size(write):
    stored, expected = in_blocks((192, 192), (96, 96), scale="weight_scale")
    assert_same(transformed(layer(192, 192), write(stored | marker(format="float8_e4m3fn", group_size=96))), expected)
    stored, expected = in_blocks((192, 192), (128, 128), scale="weight_scale")
    path = write(stored)
    path.with_name("hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8_PB_WO"}}))
    assert_same(transformed(layer(192, 192), path), expected)


@pytest.mark.parametrize("side", [96, 128])
def test_an_unstated_block_size_needs_shapes_that_allow_only_one(side, write):
    stored, expected = in_blocks((192, 192), (side, side))
    with pytest.raises(tensorlift.Error, match="a side of 96 or 128, and nothing states the block size"):
        transformed(layer(192, 192), write(stored))
    telling, _ = in_blocks((384, 384), (side, side), "b")
    assert_same(transformed(layer(192, 192), write(stored | telling), strict=False), expected)


BLOCKS, ROWS = in_blocks((192, 256), (64, 64))[0], in_blocks((192, 256), (1, 256), scale="weight_scale")[0]


@pytest.mark.parametrize(
    ("stored", "settings", "message"),
    [
        (BLOCKS, {"weight_block_size": [128, 128]}, r"fits none of the block sizes .* \[\[128, 128\]\]"),
        (BLOCKS, {"weight_block_size": [64, 64]} | group(block_structure=[70, 70]), "fits several"),
        (BLOCKS, {"weight_block_size": [0, 64]}, "two positive integers"),
        ({"a.weight": fp8(192, 256)}, {"weight_block_size": [64, 64]}, "has no scale"),
        (ROWS, {"transform_config": {"config_groups": {}}}, "a rotation"),
        (ROWS | marker(format="mxfp8"), {}, "'mxfp8'"),
        (ROWS | {"a.weight": torch.ones(192, 256)}, group(strategy="channel"), "has yet to compress"),
        (ROWS | {"a.weight_g_idx": torch.zeros(256, dtype=torch.int32)}, {}, "weight_g_idx"),
        (ROWS | {"a.weight_scale": torch.ones(3)}, {}, "gives no scale"),
    ],
)
def test_scales_that_may_mean_something_else_are_refused(stored, settings, message, write):
    with pytest.raises(tensorlift.Error, match=message):
        transformed(configured(layer(), **settings), write(stored), strict=False)


def test_a_model_with_its_own_quantised_layers_gets_the_tensors_as_stored(write):
    stored = {"weight": fp8(4, 4), "weight_scale": torch.rand(1), "qweight": torch.ones(2, dtype=torch.int32)}
    model = nn.ModuleDict({"a": nn.Module()})
    for name, tensor in stored.items():
        model.a.register_buffer(name, torch.empty_like(tensor, device="meta"))
    stored = {f"a.{name}": tensor for name, tensor in stored.items()}
    assert_same(transformed(model, write(stored)), stored)


def test_a_channels_last_weight_keeps_its_layout(write):
    model, weight = nn.Conv2d(3, 4, 2, bias=False).to(memory_format=torch.channels_last), torch.randn(4, 3, 2, 2)
    made = transformed(model, write({"weight": weight}))["weight"]
    assert made.stride() == model.weight.stride()
    assert torch.equal(made, weight)


U8, I32 = torch.zeros(192, 128, dtype=torch.uint8), torch.zeros(32, 192, dtype=torch.int32)
I8, ONE = torch.zeros(192, 256, dtype=torch.int8), torch.ones(1)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"a.qweight": I32, "a.g_idx": I32, "a.scales": ONE}, "AWQ or GPTQ"),
        ({"a.qweight": I32, "a.qzeros": I32, "a.scales": ONE}, "AWQ"),
        ({"a.weight": U8, "a.weight.absmax": ONE, "a.weight.quant_state.bitsandbytes__nf4": U8}, "bitsandbytes"),
        ({"a.weight": I8, "a.SCB": ONE}, r"'a\.SCB' is F32 \[1\], which fits no layout"),
        ({"a.weight": U8, "a.weight_scale": fp8(192, 16), "a.weight_scale_2": ONE}, "NVFP4"),
        ({"a.down_proj_blocks": U8, "a.down_proj_scales": U8}, "fits no layout"),
        ({"a.weight": U8, "a.weight_scale": U8}, "MXFP4"),
        ({"a.weight": fp8(192, 256), "a.weight_scale": U8[:, :8]}, "MXFP8"),
        ({"a.weight": I8, "a.scale_weight": ONE}, "scaled I8"),
        ({"a.weight": fp8(192, 256), "a.weight_scale": torch.ones(7)}, r"is \[7\], which gives no scale"),
        ({"a.weight": fp8(192, 256), "a.qscale_weight": ONE}, r"wrong without 'a\.qscale_weight'"),
        ({"a.weight": fp8(192, 256), "scales.a.weight": ONE}, r"wrong without 'scales\.a\.weight'"),
        ({"a.weight": fp8(192, 256), "a.weight_scale": ONE, "a.pre_quant_scale": ONE}, "pre_quant_scale"),
    ],
)
def test_other_schemes_are_refused_by_name_even_without_strict(stored, message, write):
    with pytest.raises(tensorlift.Error, match=message):
        transformed(layer(), write(stored), strict=False)


def test_a_scale_is_not_lost_in_a_model_that_holds_fp8_without_one(write):
    with pytest.raises(tensorlift.Error, match=r"cannot be dequantised to torch\.float8_e4m3fn"):
        transformed(layer().to(FP8), write({"a.weight": fp8(192, 256), "a.weight_scale": ONE}))


def test_wrong_names_and_shapes_are_refused(write):
    with pytest.raises(tensorlift.Error, match=r"lacks 'a\.weight'.*no place for 'b\.weight'"):
        transformed(layer(), write({"b.weight": fp8(192, 256), "b.scale_weight": ONE}))
    with pytest.raises(tensorlift.Error, match=r"\[4, 4\] in the checkpoint and \[192, 256\] in the model"):
        transformed(layer(), write({"a.weight": fp8(4, 4)}))
