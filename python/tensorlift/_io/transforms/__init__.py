"""How a weight is computed from stored tensors: `stored` decodes one, and `lazy` records what a loader does to them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..._core import dtypes as _dtypes
from ..._core import torch_framework as _torch
from ..._core.checkpoint import Checkpoint
from ..._core.read import Request, read, shape_in
from ..._native import Entry

Compute = Callable[..., torch.Tensor]


class Source(NamedTuple):
    """A stored tensor. If PyTorch lacks its type it arrives as uint8, with the shape of `Quantized.data`."""

    entry: Entry
    dtype: str | None = None
    """F32, F16 or BF16, to convert it during the transfer."""
    at: int | None = None
    """In the plan for a part of a weight, such as one expert: only this index of the first axis, which is dropped."""

    def request(self, device: torch.device | str) -> Request:
        return Request(self.entry.name, device, self.dtype, ... if self.at is None else self.at)

    def layout(self) -> tuple[torch.dtype, tuple[int, ...]]:
        """Its dtype and shape on the device."""
        dtype = _dtypes.describe(self.dtype or self.entry.dtype)
        stored = self.entry.shape if self.at is None else self.entry.shape[1:]
        shape = shape_in(_torch, dtype.name, stored)
        if shape is None:
            return torch.uint8, dtype.raw_shape(stored)
        return _torch.dtypes()[dtype.name], shape

    def size(self) -> int:
        dtype, shape = self.layout()
        return math.prod(shape) * dtype.itemsize


Plan = tuple[tuple[Source, ...], Compute | None]
"""A transform's `sources` and `compute`."""


def load_all(checkpoint: Checkpoint, plans: Sequence[Plan], device: torch.device | str = "cpu") -> list[torch.Tensor]:
    """Reads the sources in one transfer, and computes each weight."""
    requests = [each.request(device) for sources, _ in plans for each in sources]
    data = (each.data for each in read(checkpoint, requests))
    return [compute(*(next(data) for _ in sources)) if compute else next(data) for sources, compute in plans]


def mode_independent(compute: Compute) -> Compute:
    """Gives the same ordinary tensor under autocast, inference mode or autograd."""

    def run(*data: torch.Tensor, **out: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(data[0].device.type, enabled=False):
            return compute(*data, **out)

    return run
