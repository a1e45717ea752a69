"""The results of `Module.to`'s conversion function, made ahead by the engine.

A result is whole when it is handed over. So after an error or Ctrl-C a model is half moved, as PyTorch would leave it.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch

from ..._internal import Transfer
from ..._internal import engine as _engine
from ..._internal.torch import torch_framework as _framework
from .. import _torch
from . import fallback as _fallback
from .probe import Probe, in_self_test

# The first move to a device also starts the workers and pins their buffers.
MIN_FIRST_BYTES = 256 << 20

_FIRST_BATCH_BYTES = 8 << 20
_MAX_BATCH_BYTES = 256 << 20
_BYTES_PER_ALLOCATION = 128 << 10  # what PCIe moves during one small allocation
_BATCHES_AHEAD = 4
_MAX_CAST_BYTES = 64 << 20  # no cast begins while earlier ones hold this much RAM
_POOLED_BYTES = 1 << 20  # PyTorch's allocator pools smaller tensors

_started: set[torch.device] = set()

_Tensors = collections.deque[torch.Tensor]


class _Batch(NamedTuple):
    number: int
    results: _Tensors
    owners: list[object]  # of the memory at both ends
    cast_bytes: int


class Upload:
    """For modules that `_apply` is about to convert one after another, with no other code between them."""

    def __init__(
        self,
        modules: list[Any],
        original: Callable[[torch.Tensor], torch.Tensor],
        options: dict[str, Any],
        probe: Callable[[str], Probe],
    ) -> None:
        self._original, self._options, self._probe = original, options, probe
        self._waiting = collections.deque({id(tensor): tensor for tensor in _tensors_of(modules)}.values())
        if _fallback.with_fallback(_is_intercepted, lambda: True):
            self._waiting.clear()
        buffers = (buffer for module in modules for buffer in module._buffers.values())
        self._buffers = set(map(id, buffers))
        self._left = 0  # of the current run: tensors that follow each other, and take the same path
        self._results: Generator[torch.Tensor, None, None] | None = None

    def __enter__(self) -> "Upload":
        return self

    def __exit__(self, *exception: object) -> None:
        self._end_run()
        self._waiting.clear()

    def convert(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._waiting or tensor is not self._waiting[0]:  # a tied tensor, for the second time
            return self._original(tensor)
        if not self._left:
            self._begin_run()
        self._waiting.popleft()
        self._left -= 1
        if (results := self._results) is None:
            return self._original(tensor)
        result = _fallback.with_fallback(lambda: next(results, None), lambda: self._original(tensor))
        if not self._left:
            self._end_run()
        return self._original(tensor) if result is None else result

    def _begin_run(self) -> None:
        """Nothing is allocated beyond a tensor that PyTorch converts, since that may take or free GPU memory."""
        run = collections.deque(itertools.takewhile(self._is_plain, self._waiting))
        self._left = max(len(run), 1)
        size = sum(tensor.nbytes for tensor in run)
        if run and (size >= _torch.MIN_BYTES or in_self_test()):
            self._results = self._upload(run, size)

    def _end_run(self) -> None:
        if self._results is not None:
            self._results.close()
        self._results = None

    def _dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        asked: torch.dtype | None = self._options.get("dtype")
        return asked if asked is not None and (tensor.is_floating_point() or tensor.is_complex()) else tensor.dtype

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        """Whether its result is its bytes, or those of its cast on the CPU, under the same strides."""
        if type(tensor) not in (torch.nn.Parameter, torch.Tensor) or not tensor.is_cpu or not _is_dense(tensor):
            return False
        if self._options.get("convert_to_format") is not None and tensor.dim() in (4, 5):
            return False
        if self._options.get("non_blocking") and self._dtype_of(tensor) != tensor.dtype:  # PyTorch casts on the GPU
            return False
        if tensor.requires_grad and id(tensor) in self._buffers:  # autograd records its copy
            return False
        return not tensor.is_pinned()  # which PyTorch copies at PCIe's speed

    def _upload(self, run: _Tensors, size: int) -> Generator[torch.Tensor, None, None]:
        """Gives the run's results in order. If it ends early, PyTorch converts the rest."""
        device = self._original(torch.empty(0, device="cpu")).device
        if device not in _started and size < MIN_FIRST_BYTES and not in_self_test():
            return
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        if not _fallback.fits_limits(1) or not _fallback.passes(self._probe(str(device))):
            return
        engine = _engine.engine()
        _, handle, stream = _framework.open_device(engine, device)
        if not in_self_test():
            _started.add(device)
        reserves = _framework.should_reserve(device)
        batches: collections.deque[_Batch] = collections.deque()

        def submit(number: int) -> None:
            members = self._next_members(run, number)
            if reserves:
                self._reserve(members, device)
            results, copies, cast_bytes = _Tensors(), [], 0
            owners: list[object] = []
            for tensor in members:
                dtype = self._dtype_of(tensor)
                try:
                    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device)
                except RuntimeError:  # out of memory, which PyTorch raises when it gets to this tensor
                    run.clear()
                    break
                if dtype != tensor.dtype:
                    tensor = tensor.detach().to(dtype)
                    cast_bytes += tensor.nbytes
                results.append(result)
                owners += (tensor.untyped_storage(), result)
                copies.append((tensor.data_ptr(), tensor.nbytes, handle, stream, result.data_ptr()))
            transfer.handle.upload(copies, owners)
            batches.append(_Batch(number, results, owners, cast_bytes))

        numbers = itertools.count()
        with Transfer(engine, size, io=None, progress=False) as transfer:
            while run or batches:
                while run and len(batches) < _BATCHES_AHEAD and sum(b.cast_bytes for b in batches) < _MAX_CAST_BYTES:
                    submit(next(numbers))
                batch = batches.popleft()
                transfer.wait_batch(batch.number)
                batch.owners.clear()
                while batch.results:
                    yield batch.results.popleft()

    def _next_members(self, run: _Tensors, number: int) -> list[torch.Tensor]:
        """Copies start after the first few allocations, and batches then double."""
        members, left = [], min(_FIRST_BATCH_BYTES << min(number, 8), _MAX_BATCH_BYTES)
        while run and left > 0:
            members.append(tensor := run.popleft())
            weight = 1 if self._dtype_of(tensor) == tensor.dtype else _MAX_BATCH_BYTES // _MAX_CAST_BYTES * 2
            left -= weight * tensor.nbytes + _BYTES_PER_ALLOCATION
        return members

    def _reserve(self, members: list[torch.Tensor], device: torch.device) -> None:
        """Has the allocator cache one block for them all, since each call of the driver stalls every copy."""
        sizes = (tensor.numel() * self._dtype_of(tensor).itemsize for tensor in members)
        large = [size + -size % 512 for size in sizes if size > _POOLED_BYTES]
        if len(large) > 1:
            with contextlib.suppress(RuntimeError):
                torch.empty(sum(large), dtype=torch.uint8, device=device)


def _tensors_of(modules: list[Any]) -> Iterator[torch.Tensor]:
    """In the order in which `_apply` converts them."""
    for module in modules:
        for parameter in module._parameters.values():
            if parameter is not None:
                yield parameter
                if type(parameter) is torch.nn.Parameter and parameter.grad is not None:
                    yield parameter.grad
        yield from (buffer for buffer in module._buffers.values() if buffer is not None)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values fill one range of memory, in any order of its axes."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    if any(getattr(tensor, "names", ())):
        return False
    try:
        held = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    except RuntimeError:  # a wrapper of torch.func's
        return False
    if tensor.numel() and held < tensor.storage_offset() * tensor.itemsize + tensor.nbytes:  # freed, or expanded
        return False
    if tensor.is_contiguous():
        return True
    return tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _is_intercepted() -> bool:
    """Whether other code expects to see or to change each tensor's `to`. A default device does neither."""
    private: Any = torch
    modes = private.overrides._get_current_function_mode_stack()
    return bool(
        any(type(mode).__name__ != "DeviceContext" for mode in modes)
        or private._C._len_torch_dispatch_stack()
        or private.jit.is_tracing()
        or private.autograd.forward_ad._current_level >= 0
        or any(getattr(torch.Tensor, name) is not getattr(private._C.TensorBase, name) for name in ("to", "cuda"))
    )
