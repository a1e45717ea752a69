"""Dequantises weights with the C library: one kernel on the current CUDA stream, or threads on the CPU.

Other devices, and CUDA while a kernel loads, use PyTorch's operations where `torch_forms` has them. For the other
types CUDA waits for the kernel, and other devices borrow the CPU. All give the same bits.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _native
from ..._core import dtypes as _dtypes
from ..._core import torch_framework as _torch
from ..._core.engine import engine
from ..._core.warnings import warn
from ..._native import Entry, Error
from . import torch_forms

# In the order of tl_scheme, whose comments say what each stores and computes.
SCHEMES = (
    "ggml",
    "scaled",
    "comfy_fp8",
    "comfy_mxfp8",
    "compressed",
    "compressed_packed",
    "mxfp4",
    "nvfp4",
    "compressed_nvfp4",
    "comfy_nvfp4",
    "gptq",
    "gptq_v2",
    "awq",
    "bitsandbytes",
)

_CODES = {dtype: _dtypes.describe(name).code for name, dtype in _torch.dtypes().items()}
_SCALED_VALUES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
_INTERRUPT_SECONDS = 0.05

_Numbers = tuple[int | float, ...]
_Part = tuple[int, int, int] | None


class Layout(NamedTuple):
    """What a weight's tensors do not say, as in tl_quantized."""

    scheme: str
    shape: tuple[int, ...]
    """In values, the way round that they are stored. Axes before the last two make a stack."""
    block: tuple[int, int] = (0, 0)
    bits: int = 0
    transposed: bool = False
    """Whether the result has the last two axes swapped."""
    nested_block: int = 0
    nested_offset: float = 0.0
    rounding: torch.dtype | None = None

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape


class Parts(NamedTuple):
    """A weight's tensors, as in tl_quantized: on one device, or for `check` a checkpoint's entries."""

    values: Tensor | Entry
    scales: Tensor | Entry | None = None
    zeros: Tensor | Entry | None = None
    global_scale: Tensor | Entry | None = None
    groups: Tensor | Entry | None = None
    levels: Tensor | Entry | None = None
    nested_levels: Tensor | Entry | None = None
    nested_scales: Tensor | Entry | None = None


def check(name: str, layout: Layout, parts: Parts) -> None:
    """Refuses parts whose types or sizes do not fit the layout, before any is read."""
    described = tuple(
        (0, part.bytes, _dtypes.describe(part.dtype).code) if isinstance(part, Entry) else _describe(part)
        for part in parts
    )
    try:
        _native.check_quantized(_numbers(layout), described)
    except ValueError as error:
        raise Error(f"{name!r} is no {layout.scheme} weight: {error}.") from None


def check_type(name: str, type: str) -> None:
    if type in _dtypes.FRAMEWORK_NAMES or type.startswith("F6"):
        raise Error(f"{name!r} is {type} with no scales, which Tensorlift cannot dequantise. Use another checkpoint.")


def from_parts(layout: Layout, parts: Parts, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """The weight's values, in `out` if that is given. It must be contiguous, and on the parts' device."""
    assert isinstance(parts.values, Tensor)
    others = [part.contiguous() if isinstance(part, Tensor) else None for part in parts[1:]]
    return _dequantize(layout, parts.values.contiguous(), _CODES.get(parts.values.dtype, -1), others, dtype, out)


def from_blocks(data: Tensor, type: str, shape: Sequence[int], dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """The values of the ggml blocks in the uint8 `data`."""
    check_type("a tensor", type)
    info, data = _dtypes.describe(type), data.contiguous()
    if data.storage_offset() % 2 > info.block_bytes % 2:
        data = data.clone()
    fallback = functools.partial(torch_forms.from_blocks, data, type) if type in torch_forms.UNPACKERS else None
    return _dequantize(Layout("ggml", tuple(shape)), data, info.code, (), dtype, out, fallback)


def from_fp8(data: Tensor, scale: Tensor, tile: Sequence[int], dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """The values in `data`, each times the scale of its `tile`."""
    out = _result(data.shape, dtype, data.device, out)
    layout = _tiled(tuple(data.shape), tuple(tile))
    fallback = functools.partial(torch_forms.from_fp8, data, scale, tile)
    if layout and data.dtype in _SCALED_VALUES and dtype in _torch.CONVERTIBLE:
        values, scales, matrices = data.contiguous(), [scale.contiguous()], out.view(layout.shape)
        _dequantize(layout, values, _CODES[data.dtype], scales, dtype, matrices, lambda _: fallback(out))
    else:
        fallback(out)
    return out


@functools.lru_cache(1024)
def _tiled(shape: tuple[int, ...], tile: tuple[int, ...]) -> Layout | None:
    """The same tiles over matrices, if there are such."""
    if not shape or not all(shape):
        return None
    if all(side >= size for size, side in zip(shape[1:], tile[1:], strict=True)):
        return Layout("scaled", (shape[0], math.prod(shape[1:])), (tile[0], 0)) if shape[1:] else None
    return Layout("scaled", shape, (tile[-2], tile[-1])) if all(side == 1 for side in tile[:-2]) else None


def _result(shape: Sequence[int], dtype: torch.dtype, device: torch.device, out: Tensor | None) -> Tensor:
    if out is None:
        return torch.empty(shape, dtype=dtype, device=device)
    if (out.shape, out.dtype, out.device) != (shape, dtype, device) or not out.is_contiguous():
        raise ValueError(f"`out` must be a contiguous {dtype} tensor of {list(shape)} on {device}.")
    return out


def _dequantize(
    layout: Layout,
    values: Tensor,
    code: int,
    others: Sequence[Tensor | None],
    dtype: torch.dtype,
    out: Tensor | None,
    fallback: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """`code` is the tl_dtype of the values. `fallback` fills the result with PyTorch's operations."""
    device = values.device
    out = _result(layout.result_shape, dtype, device, out)
    if dtype not in _torch.CONVERTIBLE:
        return out.copy_(_dequantize(layout, values, code, others, torch.float32, None, fallback))
    if any(part is not None and part.device != device for part in others):
        raise ValueError(f"a quantised weight's tensors must all be on {device}.")
    if _torch.APIS.get(device.type) in ("cpu", "cuda"):
        parts = ((values.data_ptr(), values.nbytes, code), *map(_describe, others))
        if _run(layout, parts, out, waits=fallback is None):
            return out
    if fallback:
        fallback(out)
        return out
    others = [part if part is None else part.cpu() for part in others]
    return out.copy_(_dequantize(layout, values.cpu(), code, others, dtype, None))


def _run(layout: Layout, parts: tuple[_Part, ...], out: Tensor, waits: bool) -> bool:
    """False if the GPU has no kernel for it, or none yet."""
    owner = engine()
    if out.is_cpu:
        handle, stream = owner.host, 0
    else:
        handle, stream = _gpu(owner, out.device), torch.cuda.current_stream(out.device).cuda_stream
    call = (_numbers(layout), parts, _CODES[out.dtype], handle, stream, out.data_ptr(), torch.get_num_threads())
    result = _native.dequantize(*call, 0)
    while waits and result is False:
        result = _native.dequantize(*call, _INTERRUPT_SECONDS)
    if isinstance(result, str):
        warn(f"dequantising is slow, because {result}")
    return result is True


@functools.lru_cache(16)
def _gpu(owner: _native.Engine, device: torch.device) -> int:
    return _torch.open_device(owner, device).handle


def _describe(part: Tensor | None) -> _Part:
    return None if part is None else (part.data_ptr(), part.nbytes, _CODES.get(part.dtype, -1))


@functools.lru_cache(1024)
def _numbers(layout: Layout) -> _Numbers:
    *stack, rows, columns = (1, 1, *layout.shape)
    matrices = math.prod(stack)
    return (
        SCHEMES.index(layout.scheme),
        matrices,
        rows if matrices else 0,
        columns,
        *layout.block,
        layout.bits,
        layout.nested_block,
        layout.nested_offset,
        _CODES[layout.rounding] if layout.rounding else 0,
        layout.transposed,
    )
