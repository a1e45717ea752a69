"""Dequantising, against the gguf package, the other schemes' libraries and plain arithmetic."""

import json
import warnings

import gguf
import pytest
import torch
from support.quant_cases import CASES, DIGESTS, digest, raw
from support.quantised import GGUF_TYPES, gguf_values, random_blocks

import tensorlift
from tensorlift._core.checkpoint import Checkpoint
from tensorlift._io.transforms import dequantize, scaling, torch_forms

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
EVERY_GGUF_TYPE = [kind.name for kind in gguf.quants._type_traits if kind.name != "BF16"]


@pytest.fixture(params=["native", "torch"])
def forms(request, monkeypatch):
    """PyTorch's operations serve while a kernel loads."""
    if request.param == "torch":
        monkeypatch.setattr(tensorlift._native, "dequantize", lambda *arguments: False)
        monkeypatch.setattr(torch_forms, "_CPU_CHUNK", 768)
        monkeypatch.setattr(torch_forms, "_GPU_CHUNK", 768)
    else:
        native = tensorlift._native.dequantize
        monkeypatch.setattr(tensorlift._native, "dequantize", lambda *arguments: native(*arguments[:-1], -1))


def same_bits(one, other):
    return one.dtype == other.dtype and torch.equal(one.cpu().view(torch.uint8), other.view(torch.uint8))


@pytest.mark.parametrize(
    ("forms", "kind"),
    [*(("native", kind) for kind in EVERY_GGUF_TYPE), *(("torch", kind) for kind in GGUF_TYPES)],
    indirect=["forms"],
)
def test_blocks_dequantise_from_any_address_to_the_gguf_packages_values_rounded_once(forms, kind, device):
    blocks = random_blocks(kind, (37, 512))
    for skipped, dtype in zip((0, 1, 2, 4), (*DTYPES, torch.float64), strict=True):
        data = torch.cat((torch.zeros(skipped, dtype=torch.uint8), blocks.flatten())).to(device)[skipped:]
        wanted = gguf_values(blocks, kind).to(dtype).view(74, 4, 64)
        assert same_bits(dequantize.from_blocks(data, kind, wanted.shape, dtype), wanted)
        stack = torch.zeros(3, *wanted.shape, dtype=dtype, device=device)
        dequantize.from_blocks(data, kind, wanted.shape, dtype, stack[1])
        assert same_bits(stack[1], wanted)
        assert not stack[::2].any()
        assert torch.equal(data.cpu(), blocks.flatten())


@pytest.mark.parametrize("kind", EVERY_GGUF_TYPE)
def test_any_bytes_give_the_gguf_packages_infinities_and_nans(kind, device):
    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = raw(torch.uint8, 2048, size)
    for dtype in DTYPES:
        values = dequantize.from_blocks(blocks.to(device), kind, (2048, elements), dtype)
        assert digest(values.cpu()) == digest(gguf_values(blocks, kind).to(dtype))


@pytest.mark.parametrize(
    ("kind", "head", "bits", "levels"),
    [("Q1_0", 2, 1, [-1, 1]), ("Q2_0", 2, 2, [-1, 0, 1, 2]), ("Q8_1", 4, 8, None), ("Q8_K", 4, 8, None)],
)
def test_types_that_the_gguf_package_lacks_follow_ggmls_source(kind, head, bits, levels, device):
    _, _, elements, size = tensorlift._native.parse_dtype(kind)
    blocks = raw(torch.uint8, 64, size)
    scales = blocks[:, :4].clone().view(torch.float32) if kind == "Q8_K" else blocks[:, :2].clone().view(torch.float16)
    packed = blocks[:, head : head + elements * bits // 8]
    fields = (packed[..., None] >> torch.arange(0, 8, bits)).flatten(1) % (1 << bits)
    wanted = (torch.tensor(levels)[fields] if levels else packed.view(torch.int8)) * scales.float()
    assert digest(dequantize.from_blocks(blocks.to(device), kind, wanted.shape, torch.float32).cpu()) == digest(wanted)


def test_the_cpu_serves_a_gpu_whose_kernel_fails_to_load(device, monkeypatch):
    answers, native = ["the driver said no", False, False], tensorlift._native.dequantize
    monkeypatch.setattr(tensorlift._native, "dequantize", lambda *given: answers.pop() if answers else native(*given))
    blocks = random_blocks("IQ2_S", (3, 256))
    with pytest.warns(Warning, match="dequantising is slow, because the driver said no"):
        values = dequantize.from_blocks(blocks.to(device), "IQ2_S", (3, 256), torch.float32)
    assert same_bits(values, gguf_values(blocks, "IQ2_S"))


def moved(parts, device):
    return dequantize.Parts(*(part if part is None else part.to(device) for part in parts))


@pytest.mark.parametrize("name", CASES)
def test_each_scheme_gives_the_bits_that_its_library_gave(name, device):
    _, layout, parts, _ = CASES[name]
    dequantize.check(name, layout, parts)
    results = [dequantize.from_parts(layout, moved(parts, device), dtype).cpu() for dtype in DTYPES]
    assert list(map(digest, results)) == json.loads(DIGESTS.read_text())[name][1:]


@pytest.mark.full
@pytest.mark.parametrize("name", CASES)
def test_each_scheme_gives_the_bits_of_the_installed_library(name):
    _, layout, parts, reference = CASES[name]
    for dtype in DTYPES:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                wanted = reference(layout, parts, dtype)
            except ModuleNotFoundError as error:
                pytest.skip(f"{error.name} is not installed")
        values = dequantize.from_parts(layout, parts, dtype)
        torch.testing.assert_close(values, wanted, rtol=0, atol=0, equal_nan=True)
        assert digest(values) == digest(wanted)


@pytest.mark.parametrize("name", ["gptq g_idx 3", "w6a16 zeros bfloat16", "comfy nvfp4", "nf4 ragged", "comfy int8"])
def test_a_stack_or_a_transpose_has_the_values_of_each_matrix(name, device):
    _, layout, parts, _ = CASES[name]
    other = dequantize.Parts(
        *(
            part if part is None else part.flatten().view(torch.uint8).flip(0).view(part.dtype).view(part.shape)
            for part in parts
        )
    )
    other = other._replace(levels=parts.levels, groups=parts.groups)
    each = torch.stack([dequantize.from_parts(layout, one, torch.float32) for one in (parts, other)])
    both = [one if one is two else torch.stack((one, two)) for one, two in zip(parts, other, strict=True)]
    layout = layout._replace(shape=(2, *layout.shape), transposed=not layout.transposed)
    out = torch.empty(each.mT.shape, device=device)
    assert dequantize.from_parts(layout, moved(both, device), torch.float32, out) is out
    assert digest(out.cpu()) == digest(each.mT)


def test_gptq_wraps_a_stored_zero_with_every_bit_set(device):
    layout = dequantize.Layout("gptq", (8, 8), bits=4)
    ones = torch.full((1, 8), 0x11111111, dtype=torch.int32)
    parts = dequantize.Parts(ones, torch.ones(1, 8), torch.tensor([[0x7F]], dtype=torch.int32))
    assert dequantize.from_parts(layout, moved(parts, device), torch.float32).tolist() == [[1, -7] + [0] * 6] * 8


def test_a_false_g_idx_gives_nans_in_gptq(device):
    layout = dequantize.Layout("gptq_v2", (8, 8), (4, 0), 4)
    ones, scales = torch.full((1, 8), 0x11111111, dtype=torch.int32), torch.tensor([[2.0] * 8, [3.0] * 8])
    groups = torch.tensor([1, 0, 1, 0, 2, -1, 1 << 30, 1], dtype=torch.int32)
    parts = dequantize.Parts(ones, scales, torch.zeros(2, 1, dtype=torch.int32), groups=groups)
    values = dequantize.from_parts(layout, moved(parts, device), torch.float32)
    assert values.T.nan_to_num(-1).tolist() == [[3, 2, 3, 2, -1, -1, -1, 3]] * 8


def test_g_idx_chooses_compressed_tensors_group_and_a_false_one_gives_nans(device):
    groups = torch.tensor([1, 0, 1, 0, 2, -1, 1 << 30, 1], dtype=torch.int32)
    parts = dequantize.Parts(
        torch.tensor([[-0x66666667]], dtype=torch.int32), torch.tensor([[2.0, 3.0]]), groups=groups
    )
    layout = dequantize.Layout("compressed_packed", (1, 8), (1, 4), 4)
    values = dequantize.from_parts(layout, moved(parts, device), torch.float32)
    assert values.nan_to_num(-1).tolist() == [[3, 2, 3, 2, -1, -1, -1, 3]]


def test_parts_that_do_not_fit_are_refused_from_their_entries(tmp_path):
    _, layout, parts, _ = CASES["awq float16"]
    tensorlift.save(dict(zip("abc", parts, strict=False)), tmp_path / "awq.safetensors")
    entries = dequantize.Parts(*map(Checkpoint(tmp_path / "awq.safetensors").tensors.get, "abc"))
    dequantize.check("layer", layout, entries)
    with pytest.raises(tensorlift.Error, match=r"'layer' is no awq weight: `scales` has 432 bytes, but .* need 288"):
        dequantize.check("layer", layout._replace(block=(64, 0)), entries)
    with pytest.raises(ValueError, match="`out` must be"):
        dequantize.from_parts(layout, parts, torch.float32, torch.empty(layout.shape))


@pytest.mark.gpu
def test_a_cuda_graph_can_capture_dequantising():
    _, layout, parts, _ = CASES["gpt-oss"]
    on_gpu, graph = moved(parts, "cuda"), torch.cuda.CUDAGraph()
    dequantize.from_parts(layout, on_gpu, torch.float32)
    on_gpu.values.zero_()
    with torch.cuda.graph(graph):
        values = dequantize.from_parts(layout, on_gpu, torch.float32)
    on_gpu.values.copy_(parts.values)
    graph.replay()
    assert digest(values.cpu()) == json.loads(DIGESTS.read_text())["gpt-oss"][1]


def test_no_blocks_dequantise_to_an_empty_tensor():
    assert dequantize.from_blocks(torch.empty(0, 144, dtype=torch.uint8), "Q4_K", (0, 256), torch.float16).shape == (
        0,
        256,
    )


def test_a_type_without_scales_is_refused_by_name():
    with pytest.raises(tensorlift.Error, match=r"F4 with no scales, which Tensorlift cannot dequantise"):
        dequantize.from_blocks(torch.zeros(128, dtype=torch.uint8), "F4", (256,), torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_dequantising_never_waits_for_the_gpu_and_needs_little_memory(kind):
    shape = (16384, 8192)
    data = random_blocks(kind, (1, shape[1])).cuda().repeat(shape[0], 1)
    dequantize.from_blocks(data[:1], kind, shape[1:], torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        dequantised = dequantize.from_blocks(data, kind, shape, torch.bfloat16)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 192 << 20
    assert same_bits(dequantised[-1:], gguf_values(data[:1].cpu(), kind).bfloat16())


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.int8])
@pytest.mark.parametrize(
    ("shape", "scale_shape", "tile"),
    [
        ((6, 10), (), (6, 10)),
        ((6, 10), (1,), (6, 10)),
        ((6, 6), (6,), (1, 6)),
        ((6, 10), (6, 1), (1, 10)),
        ((6, 10), (1, 10), (6, 1)),
        ((10,), (), (10,)),
        ((4, 3, 2, 2), (4, 1, 1, 1), (1, 3, 2, 2)),
        ((256, 384), (2, 3), (128, 128)),
        ((192, 300), (2, 3), (128, 128)),
        ((3, 64, 40), (3, 2, 2), (1, 32, 32)),
        ((2, 960), (2, 10), (1, 96)),
    ],
)
def test_fp8_is_multiplied_by_the_scale_of_its_tile(forms, stored, shape, scale_shape, tile, device):
    generator = torch.Generator().manual_seed(0)
    data, scale = (torch.randn(shape, generator=generator) * 9).to(stored), torch.rand(scale_shape, generator=generator)
    assert scaling.counts(shape, scale_shape) == tuple(-(-size // side) for size, side in zip(shape, tile, strict=True))
    grid = scale.reshape([-(-size // extent) for size, extent in zip(shape, tile, strict=True)])
    places = torch.meshgrid([torch.arange(n) // extent for n, extent in zip(shape, tile, strict=True)], indexing="ij")
    for dtype in DTYPES:
        dequantised = dequantize.from_fp8(data.to(device), scale.to(device), tile, dtype)
        assert same_bits(dequantised, (data.float() * grid[places]).to(dtype))


@pytest.mark.parametrize("scale_shape", [(7,), (3,), (7, 10), (6, 10, 2), (0,)])
def test_scales_that_fit_no_tile_are_recognised(scale_shape):
    assert scaling.counts((6, 10), scale_shape) is None
