"""Dequantises weights with the C library: one kernel on the current CUDA stream, or threads on the CPU.

Other devices, and CUDA while a kernel loads, use PyTorch's operations where `torch_forms` has them. For the other
types CUDA waits for the kernel, and other devices borrow the CPU. All give the same bits.
"""

import functools
import math
from collections.abc import Sequence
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
    tensors = [part.contiguous() if isinstance(part, Tensor) else None for part in parts]
    return _dequantize(layout, tensors, dtype, out)


def from_blocks(data: Tensor, type: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A new tensor with the values of the ggml blocks in the uint8 `data`."""
    check_type("a tensor", type)
    info, data = _dtypes.describe(type), data.contiguous()
    if data.storage_offset() % 2 > info.block_bytes % 2:
        data = data.clone()
    layout = Layout("ggml", tuple(shape))
    if type not in torch_forms.UNPACKERS:
        return _dequantize(layout, [data], dtype, None, info.code)
    result = _attempt(layout, [data], dtype, info.code)
    return torch_forms.from_blocks(data, type, shape, dtype) if result is None else result


def from_fp8(data: Tensor, scale: Tensor, tile: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A new tensor with the values in `data`, each times the scale of its `tile`."""
    layout = _tiled(tuple(data.shape), tuple(tile)) if data.dtype in _SCALED_VALUES else None
    result = _attempt(layout, [data.contiguous(), scale.contiguous()], dtype) if layout else None
    return torch_forms.from_fp8(data, scale, tile, dtype) if result is None else result.view(data.shape)


@functools.lru_cache(1024)
def _tiled(shape: tuple[int, ...], tile: tuple[int, ...]) -> Layout | None:
    """The same tiles over matrices, if there are such."""
    if not shape or not all(shape):
        return None
    if all(side >= size for size, side in zip(shape[1:], tile[1:], strict=True)):
        return Layout("scaled", (shape[0], math.prod(shape[1:])), (tile[0], 0)) if shape[1:] else None
    return Layout("scaled", shape, (tile[-2], tile[-1])) if all(side == 1 for side in tile[:-2]) else None


def _attempt(layout: Layout, parts: Sequence[Tensor], dtype: torch.dtype, blocks: int = 0) -> Tensor | None:
    """None if C cannot do it on that device at once."""
    device = parts[0].device
    if dtype not in _torch.CONVERTIBLE or _torch.APIS.get(device.type) not in ("cpu", "cuda"):
        return None
    out = torch.empty(layout.shape, dtype=dtype, device=device)
    return out if _run(layout, parts, out, blocks, 0) else None


def _dequantize(
    layout: Layout, parts: Sequence[Tensor | None], dtype: torch.dtype, out: Tensor | None, blocks: int = 0
) -> Tensor:
    assert parts[0] is not None
    device, shape = parts[0].device, layout.result_shape
    if out is None:
        out = torch.empty(shape, dtype=dtype, device=device)
    elif (out.shape, out.dtype, out.device) != (shape, dtype, device) or not out.is_contiguous():
        raise ValueError(f"`out` must be a contiguous {dtype} tensor of {list(shape)} on {device}.")
    if dtype not in _torch.CONVERTIBLE:
        return out.copy_(_dequantize(layout, parts, torch.float32, None, blocks))
    if _torch.APIS.get(device.type) in ("cpu", "cuda"):
        while (done := _run(layout, parts, out, blocks, _INTERRUPT_SECONDS)) is False:
            pass
        if done:
            return out
    return out.copy_(_dequantize(layout, [part if part is None else part.cpu() for part in parts], dtype, None, blocks))


def _run(layout: Layout, parts: Sequence[Tensor | None], out: Tensor, blocks: int, timeout: float) -> bool | None:
    """False while the kernel loads, and None if it never will. `blocks` is ggml's type of the values."""
    device = out.device
    if any(part is not None and part.device != device for part in parts):
        raise ValueError(f"a quantised weight's tensors must all be on {device}.")
    described = ((parts[0].data_ptr(), parts[0].nbytes, blocks),) if blocks else tuple(map(_describe, parts))  # type: ignore[union-attr]
    owner = engine()
    if out.is_cpu:
        handle, stream = owner.host, 0
    else:
        handle, stream = _gpu(owner, device), torch.cuda.current_stream(device).cuda_stream
    threads = torch.get_num_threads()
    result = _native.dequantize(
        _numbers(layout), described, _CODES[out.dtype], handle, stream, out.data_ptr(), threads, timeout
    )
    if isinstance(result, str):
        warn(f"dequantising is slow, because {result}")
        return None
    return result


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
