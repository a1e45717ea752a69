"""The commonest quantised types in PyTorch's operations, for devices that have no kernel. None synchronises.

Each value is computed in float32 and rounded once, so it equals ggml's own. A strided kernel costs the same for an
element of any width, so bits are unpacked in words of up to eight bytes, and only the last step visits single values.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import dtypes as _dtypes

# Values per chunk, with at most 5 bytes of temporaries each on a GPU. There a chunk must take longer than its kernel
# launches; on a CPU it must fit in the cache.
_GPU_CHUNK = 32 << 20
_CPU_CHUNK = 512 << 10

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_EACH_BYTE = 0x0101010101010101
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class _Unpacked(NamedTuple):
    """Blocks whose values are `levels * scales + offsets`, where each scale serves an equal run of its row's levels."""

    levels: Tensor
    scales: Tensor
    offsets: Tensor | None = None


def from_blocks(data: Tensor, type: str, result: Tensor) -> None:
    """Fills `result` with the values of the ggml blocks in the uint8 `data`."""
    layout = _dtypes.describe(type)
    blocks = data.reshape(-1, layout.block_bytes)
    result = result.view(len(blocks), layout.block_elements)
    for rows in _chunks(result):
        levels, scales, offsets = UNPACKERS[type](blocks[rows])
        levels, out = levels.view(*scales.shape, -1), result[rows].view(*scales.shape, -1)
        if offsets is None:
            torch.mul(levels, scales[..., None], out=out)
        else:  # the product is exact, so a fused multiply-add changes nothing
            torch.addcmul(offsets[..., None], levels, scales[..., None], out=out)


def from_fp8(data: Tensor, scale: Tensor, tile: Sequence[int], result: Tensor) -> None:
    """Fills `result` with the FP8 values in `data`, each times the scale of its `tile`."""
    counts = [-(-size // extent) for size, extent in zip(data.shape, tile, strict=True)]
    scale = scale.float().reshape(counts)
    if data.ndim == 1:
        from_fp8(data[None], scale, (1, *tile), result[None])
        return
    for dim, (size, extent) in enumerate(zip(data.shape[:-1], tile, strict=False)):
        if 1 < extent < size:
            scale = scale.repeat_interleave(extent, dim).narrow(dim, 0, size)
    scale = scale.expand(*data.shape[:-1], -1)
    whole, rest = divmod(data.shape[-1], tile[-1])
    result.copy_(data)  # FP8 is exact in every wider type
    for rows in _chunks(result):
        values, factors = result[rows], scale[rows]
        torch.unflatten(values[..., : whole * tile[-1]], -1, (whole, tile[-1])).mul_(factors[..., :whole, None])
        if rest:
            values[..., -rest:].mul_(factors[..., whole:])


def _chunks(result: Tensor) -> list[slice]:
    step = max(1, (_CPU_CHUNK if result.is_cpu else _GPU_CHUNK) // max(1, math.prod(result.shape[1:])))
    return [slice(start, start + step) for start in range(0, len(result), step)]


@functools.cache
def _shifts(bits: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(range(0, 8, bits), dtype=dtype, device=device)[:, None]


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """A byte for each field of `bits`. Each `run` of bytes gives all its lowest fields, then its next, and so on."""
    width = math.gcd(8, run, packed.stride(0), packed.storage_offset())
    words = packed.view(_WORDS[width]).view(len(packed), -1, 1, run // width)
    fields = (words >> _shifts(bits, words.dtype, words.device)).flatten(1).view(torch.uint8)
    fields.view(torch.int64).bitwise_and_(((1 << bits) - 1) * _EACH_BYTE)
    return fields


def _joined(low: Tensor, high: Tensor, low_bits: int) -> Tensor:
    low.view(torch.int64).add_(high.view(torch.int64), alpha=1 << low_bits)
    return low


def _signed(levels: Tensor, zero: int) -> Tensor:
    return levels.view(torch.int8).sub_(zero)


def _half(packed: Tensor) -> Tensor:
    return packed.view(torch.float16).float()


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    """Here the high bits of neighbours share a byte. The product spreads four of them over a word."""
    spread = _fields(high, 4, 1).int().mul_(0x00204081).bitwise_and_(0x01010101)
    return _joined(_fields(low, 4, 16), spread, 4)


def _with_six_bit_scales(levels: Tensor, factors: Tensor, packed: Tensor) -> _Unpacked:
    """Eight scales and eight minimums. The last four of each keep their two high bits above the first four."""
    first = packed[:, :8].view(-1, 2, 4)
    last = _fields(packed[:, 8:], 4, 4).view(-1, 2, 4).add_(first >> 6, alpha=16)
    both = torch.cat((first & 63, last), dim=2) * _half(factors)[..., None]
    return _Unpacked(levels, both[:, 0], -both[:, 1])


@functools.cache
def _iq4_pairs(device: torch.device) -> Tensor:
    """The levels of two neighbouring bytes, by the 16-bit word that they form."""
    pairs = [(_IQ4_LEVELS[word & 15], _IQ4_LEVELS[word >> 8]) for word in range(16 << 8)]
    return torch.tensor(pairs, dtype=torch.int8, device=device).view(torch.int16).flatten()


def _iq4_levels(packed: Tensor) -> Tensor:
    words = _fields(packed, 4, 16).view(torch.int16).flatten().int()
    return _iq4_pairs(packed.device).index_select(0, words).view(torch.int8).view(len(packed), -1)


def _q8_0(blocks: Tensor) -> _Unpacked:
    scale, levels = blocks.split_with_sizes((2, 32), 1)
    return _Unpacked(levels.view(torch.int8), _half(scale))


def _q4_0(blocks: Tensor) -> _Unpacked:
    scale, low = blocks.split_with_sizes((2, 16), 1)
    return _Unpacked(_signed(_fields(low, 4, 16), 8), _half(scale))


def _q4_1(blocks: Tensor) -> _Unpacked:
    scale, offset, low = blocks.split_with_sizes((2, 2, 16), 1)
    return _Unpacked(_fields(low, 4, 16), _half(scale), _half(offset))


def _q5_0(blocks: Tensor) -> _Unpacked:
    scale, high, low = blocks.split_with_sizes((2, 4, 16), 1)
    return _Unpacked(_signed(_five_bits(high, low), 16), _half(scale))


def _q5_1(blocks: Tensor) -> _Unpacked:
    scale, offset, high, low = blocks.split_with_sizes((2, 2, 4, 16), 1)
    return _Unpacked(_five_bits(high, low), _half(scale), _half(offset))


def _q2_k(blocks: Tensor) -> _Unpacked:
    scales, low, factors = blocks.split_with_sizes((16, 64, 4), 1)
    both = _fields(scales, 4, 16).view(-1, 2, 16) * _half(factors)[..., None]
    return _Unpacked(_fields(low, 2, 32), both[:, 0], -both[:, 1])


def _q3_k(blocks: Tensor) -> _Unpacked:
    high, low, scales_low, scales_high, factor = blocks.split_with_sizes((32, 64, 8, 4, 2), 1)
    scales = _signed(_joined(_fields(scales_low, 4, 8), _fields(scales_high, 2, 4), 4), 32)
    return _Unpacked(_signed(_joined(_fields(low, 2, 32), _fields(high, 1, 32), 2), 4), scales * _half(factor))


def _q4_k(blocks: Tensor) -> _Unpacked:
    factors, scales, low = blocks.split_with_sizes((4, 12, 128), 1)
    return _with_six_bit_scales(_fields(low, 4, 32), factors, scales)


def _q5_k(blocks: Tensor) -> _Unpacked:
    factors, scales, high, low = blocks.split_with_sizes((4, 12, 32, 128), 1)
    return _with_six_bit_scales(_joined(_fields(low, 4, 32), _fields(high, 1, 32), 4), factors, scales)


def _q6_k(blocks: Tensor) -> _Unpacked:
    low, high, scales, factor = blocks.split_with_sizes((128, 64, 16, 2), 1)
    levels = _signed(_joined(_fields(low, 4, 64), _fields(high, 2, 32), 4), 32)
    return _Unpacked(levels, scales.view(torch.int8) * _half(factor))


def _iq4_nl(blocks: Tensor) -> _Unpacked:
    scale, low = blocks.split_with_sizes((2, 16), 1)
    return _Unpacked(_iq4_levels(low), _half(scale))


def _iq4_xs(blocks: Tensor) -> _Unpacked:
    factor, scales_high, scales_low, low = blocks.split_with_sizes((2, 2, 4, 128), 1)
    scales = _signed(_joined(_fields(scales_low, 4, 1), _fields(scales_high, 2, 1), 4), 32)
    return _Unpacked(_iq4_levels(low), scales * _half(factor))


UNPACKERS: dict[str, Callable[[Tensor], _Unpacked]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
}
