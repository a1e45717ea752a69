"""Copies many small tensors to a device through the engine."""

from collections.abc import Iterable, Iterator

import torch

from ..._internal import Transfer
from ..._internal import engine as _engine
from ..._internal.torch import torch_framework as _framework

_BATCH_BYTES = 32 << 20


def uploaded(tensors: Iterable[torch.Tensor], device: torch.device) -> Iterator[torch.Tensor]:
    """New contiguous copies. One batch is in flight while the caller uses the one before.

    ComfyUI maps a LoRA's file. The engine reads the file instead, so its pages never count as the process's RAM.
    """
    engine = _engine.engine()
    device, handle, stream = _framework.open_device(engine, device)
    ready: list[torch.Tensor] = []
    for batch in _batches(tensors):
        results, copies = [], []
        for tensor in batch:
            if _is_plain(tensor):
                results.append(torch.empty_like(tensor, device=device))
                copies.append((tensor.data_ptr(), tensor.nbytes, handle, stream, results[-1].data_ptr()))
            else:
                results.append(tensor.to(device, copy=True).contiguous())
        with Transfer(engine, sum(copy[1] for copy in copies), io=None, progress=False) as transfer:
            transfer.handle.upload(copies, [*batch, *results])
            yield from ready
            transfer.finish()
        ready = results
    yield from ready


def _batches(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    batch, size = [], 0
    for tensor in tensors:
        batch.append(tensor)
        if (size := size + tensor.nbytes) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are the bytes at its address."""
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_neg()
    return is_ordinary and tensor.is_cpu and tensor.is_contiguous() and tensor.numel() > 0
