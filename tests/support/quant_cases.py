"""Quantised weights of several tensors, and how each scheme's own library dequantises them.

The libraries are too large for every test run, so quant_digests.json holds the SHA-256 of their results. With
compressed-tensors, nvidia-modelopt, comfy-kitchen, bitsandbytes, auto-round and autoawq installed,
`python -m support.quant_cases` records them again. ModelOpt needs a PyTorch that still has `torch.jit.script`.
"""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from tensorlift._io.transforms.dequantize import Layout, Parts

DIGESTS = Path(__file__).with_name("quant_digests.json")
F32, F16, BF16 = DTYPES = (torch.float32, torch.float16, torch.bfloat16)
E4M3, E5M2, I8, U8, I32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8, torch.int32


class Case(NamedTuple):
    library: str
    layout: Layout
    parts: Parts
    reference: Callable[[Layout, Parts, torch.dtype], torch.Tensor]


def raw(dtype, *shape):
    """Bytes that no library's version changes."""
    data = hashlib.shake_128(repr((dtype, shape)).encode()).digest(math.prod(shape) * dtype.itemsize)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


def factors(dtype, *shape):
    return (((raw(I32, *shape) >> 8).double() + 0.5) / (3 << 25)).float().to(dtype)


def exponents(*shape):
    return raw(U8, *shape).clamp(max=254)


def groups(count, size):
    return (raw(I32, count).argsort(stable=True) // size).int()


def digest(values):
    same_nans = values.masked_fill(values.isnan(), math.nan).contiguous()
    return hashlib.sha256(repr(list(values.shape)).encode() + same_nans.view(U8).numpy().tobytes()).hexdigest()[:16]


def gpt_oss(layout, parts, dtype):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(parts.values, parts.scales, dtype=dtype)


def transformers_fp8(layout, parts, dtype):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(parts.values, parts.scales, dtype)


def modelopt_nvfp4(layout, parts, dtype):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    weight = NVFP4QTensor(torch.Size(layout.shape), dtype, parts.values)
    return weight.dequantize(scale=parts.scales, double_scale=parts.global_scale, block_sizes={-1: 16})


def modelopt_mxfp8(layout, parts, dtype):
    from modelopt.torch.quantization.qtensor import MXFP8QTensor

    return MXFP8QTensor(torch.Size(layout.shape), dtype, parts.values).dequantize(scale=parts.scales)


def comfy(layout, parts, dtype):
    from comfy_kitchen.backends.eager import quantization as eager

    if layout.scheme == "comfy_nvfp4":
        return eager.dequantize_nvfp4(parts.values, parts.global_scale, parts.scales, dtype)
    if layout.scheme == "comfy_mxfp8":
        return eager.dequantize_mxfp8(parts.values, parts.scales, dtype)
    if layout.scheme == "comfy_fp8":
        return eager.dequantize_per_tensor_fp8(parts.values, parts.scales, dtype)
    return eager.dequantize_int8_simple(parts.values, parts.scales).to(dtype)


def compressed(format, layout, parts, dtype, **arguments):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    weights = QuantizationArgs(symmetric=parts.zeros is None, **arguments)
    state = {
        "weight" if parts.values.shape == layout.shape and not layout.bits else "weight_packed": parts.values,
        "weight_scale": parts.scales,
        "weight_zero_point": parts.zeros,
        "weight_global_scale": parts.global_scale,
        "weight_shape": torch.tensor(layout.shape),
    }
    state = {name: tensor for name, tensor in state.items() if tensor is not None}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return BaseCompressor.get_value_from_registry(format).decompress(state, scheme)["weight"].to(dtype)


def auto_round(layout, parts, dtype):
    """Its layers dequantise only inside `forward`, so this catches the weights on their way into the product."""
    name = "qlinear_torch_zp" if layout.scheme == "gptq" else "qlinear_torch"
    module = importlib.import_module(f"auto_round_extension.torch.{name}")
    layer = module.QuantLinear(layout.bits, layout.block[0], *layout.shape, False)
    layer.qweight, layer.qzeros, layer.scales = parts.values, parts.zeros, parts.scales
    if parts.groups is not None:
        layer.g_idx = parts.groups

    class Weights(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            return arguments[1] if function is torch.matmul else function(*arguments, **keywords or {})

    with Weights():
        return layer(torch.empty(layout.shape[0], layout.shape[0], dtype=dtype)).T


def autoawq(layout, parts, dtype):
    """Loaded alone, since the package needs an older transformers."""
    path = Path(importlib.util.find_spec("awq").origin).parent / "utils" / "packing_utils.py"
    spec = importlib.util.spec_from_file_location("packing_utils", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.dequantize_gemm(parts.values, parts.zeros, parts.scales, 4, layout.block[0]).T.to(dtype)


def bitsandbytes(kind, layout, parts, dtype):
    from bitsandbytes.backends.default import ops
    from bitsandbytes.functional import dequantize_blockwise, get_4bit_type

    assert torch.equal(parts.levels, get_4bit_type(kind, "cpu"))
    scales = parts.scales
    if parts.nested_scales is not None:
        scales = dequantize_blockwise(scales, absmax=parts.nested_scales, code=parts.nested_levels, blocksize=256)
        scales += layout.nested_offset
    stored = layout.rounding or dtype
    values = ops._dequantize_4bit_compute(parts.values, scales, parts.levels, layout.block[1], layout.shape, stored)
    return values.to(dtype)


def compressed_cases():
    shape = (40, 96)
    fp8, int8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
    grouped, blocks = {"strategy": "group", "group_size": 32}, {"strategy": "block", "block_structure": [16, 64]}
    channel, fp4 = {"strategy": "channel"}, {"type": "float", "num_bits": 4}

    def case(format, layout, parts, arguments):
        return Case("compressed-tensors", layout, parts, functools.partial(compressed, format, **arguments))

    for scale in DTYPES:
        rows, name = Layout("compressed", shape, (1, 0)), str(scale).removeprefix("torch.")
        parts = Parts(raw(I8, *shape), factors(scale, 40, 1))
        yield f"w8a8 {name}", case("int-quantized", rows, parts, int8 | channel)
        yield f"w8a8 zeros {name}", case("int-quantized", rows, parts._replace(zeros=raw(I8, 40, 1)), int8 | channel)
        parts = Parts(raw(E4M3, *shape), factors(scale, 3, 2))
        yield f"fp8 blocks {name}", case("float-quantized", rows._replace(block=(16, 64)), parts, fp8 | blocks)
    for bits, scale in ((2, F32), (3, F16), (4, BF16), (4, F16), (6, BF16), (8, BF16)):
        layout, name = Layout("compressed_packed", shape, (1, 32), bits), str(scale).removeprefix("torch.")
        parts, arguments = Parts(raw(I32, 40, 3 * bits), factors(scale, 40, 3)), {"num_bits": bits} | grouped
        yield f"w{bits}a16 {name}", case("pack-quantized", layout, parts, arguments)
        parts = parts._replace(zeros=raw(I32, -(-40 * bits // 32), 3))
        yield f"w{bits}a16 zeros {name}", case("pack-quantized", layout, parts, arguments)
    layout, parts = Layout("compressed_packed", (5, 21), (1, 0), 4), Parts(raw(I32, 5, 3), factors(BF16, 5, 1))
    yield "w4a16 ragged", case("pack-quantized", layout, parts, {"num_bits": 4} | channel)
    layout, parts = Layout("compressed", shape, (1, 32)), Parts(raw(E4M3, *shape), exponents(40, 3))
    yield "compressed mxfp8", case("mxfp8-quantized", layout, parts, fp8 | grouped)
    parts = Parts(raw(U8, 40, 48), exponents(40, 3))
    yield "compressed mxfp4", case("mxfp4-pack-quantized", Layout("mxfp4", shape), parts, fp4 | grouped)
    parts = Parts(raw(U8, 40, 48), raw(E4M3, 40, 6), global_scale=factors(F32, 1) * 4096)
    arguments = fp4 | {"strategy": "tensor_group", "group_size": 16}
    yield "compressed nvfp4", case("nvfp4-pack-quantized", Layout("compressed_nvfp4", shape), parts, arguments)


def integer_cases():
    for bits in (2, 3, 4, 8):
        layout = Layout("gptq_v2", (96, 64), (32, 0), bits, transposed=True)
        parts = Parts(raw(I32, 3 * bits, 64), factors(F16, 3, 64), raw(I32, 3, 2 * bits))
        yield f"gptq v2 {bits}", Case("auto-round", layout, parts, auto_round)
        # Libraries differ on a stored zero with every bit set, so there is none.
        cleared = sum(1 << bit for bit in range(0, 96, bits))
        mask = torch.frombuffer(bytearray((~cleared).to_bytes(13, "little", signed=True)[:12]), dtype=I32)
        parts = parts._replace(zeros=parts.zeros & mask.repeat(6)[: 2 * bits], groups=groups(96, 32))
        yield f"gptq g_idx {bits}", Case("auto-round", layout._replace(scheme="gptq"), parts, auto_round)
    for scale in (F16, BF16):
        layout = Layout("awq", (96, 72), (32, 0), 4, transposed=True)
        parts = Parts(raw(I32, 96, 9), factors(scale, 3, 72), raw(I32, 3, 9))
        yield f"awq {str(scale).removeprefix('torch.')}", Case("autoawq", layout, parts, autoawq)


def bitsandbytes_cases():
    nf4 = [-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0]
    nf4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0]
    fp4 = [0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3]
    for kind, levels in (("nf4", torch.tensor(nf4)), ("fp4", torch.tensor(fp4) / 12)):
        reference = functools.partial(bitsandbytes, kind)
        layout = Layout("bitsandbytes", (7, 45), (0, 64))
        parts = Parts(raw(U8, 158), factors(F32, 5), levels=levels)
        yield f"{kind} ragged", Case("bitsandbytes", layout, parts, reference)
        layout = Layout("bitsandbytes", (200, 96), (0, 64), nested_block=256, nested_offset=0.0625, rounding=BF16)
        parts = Parts(raw(U8, 9600), raw(U8, 300), None, None, None, levels, factors(F32, 256), factors(F32, 2))
        yield f"{kind} nested", Case("bitsandbytes", layout, parts, reference)
        yield f"{kind} nested unrounded", Case("bitsandbytes", layout._replace(rounding=None), parts, reference)


def float_cases():
    parts = Parts(raw(U8, 3, 70, 3, 16), exponents(3, 70, 3))
    yield "gpt-oss", Case("transformers", Layout("mxfp4", (3, 70, 96), transposed=True), parts, gpt_oss)
    parts = Parts(raw(E4M3, 64, 96), factors(F32, 2, 3))
    yield "fp8 blocks", Case("transformers", Layout("scaled", (64, 96), (32, 32)), parts, transformers_fp8)
    parts = Parts(raw(U8, 40, 48), raw(E4M3, 40, 6), global_scale=factors(F32, 1)[0])
    yield "modelopt nvfp4", Case("nvidia-modelopt", Layout("nvfp4", (40, 96)), parts, modelopt_nvfp4)
    parts = Parts(raw(E4M3, 40, 96), exponents(40, 3))
    yield "modelopt mxfp8", Case("nvidia-modelopt", Layout("scaled", (40, 96), (1, 32)), parts, modelopt_mxfp8)
    parts = Parts(raw(U8, 144, 48), raw(E4M3, 256, 8), global_scale=factors(F32, 1)[0])
    yield "comfy nvfp4", Case("comfy-kitchen", Layout("comfy_nvfp4", (144, 96)), parts, comfy)
    parts = Parts(raw(E4M3, 160, 160), raw(U8, 256, 8))
    yield "comfy mxfp8", Case("comfy-kitchen", Layout("comfy_mxfp8", (160, 160)), parts, comfy)
    for name, stored in (("e4m3", E4M3), ("e5m2", E5M2)):
        parts = Parts(raw(stored, 40, 99), factors(F32, 1)[0])
        yield f"comfy {name}", Case("comfy-kitchen", Layout("comfy_fp8", (40, 99)), parts, comfy)
    parts = Parts(raw(I8, 40, 99), factors(F32, 40, 1))
    yield "comfy int8", Case("comfy-kitchen", Layout("scaled", (40, 99), (1, 0)), parts, comfy)


CASES = dict([*float_cases(), *compressed_cases(), *integer_cases(), *bitsandbytes_cases()])

if __name__ == "__main__":
    recorded = {
        name: [f"{case.library} {importlib.metadata.version(case.library)}"]
        + [digest(case.reference(case.layout, case.parts, dtype)) for dtype in DTYPES]
        for name, case in CASES.items()
    }
    DIGESTS.write_text("{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in recorded.items()) + "\n}\n")
