"""Turns requests into tensors. Every load goes through here."""

import contextlib
import functools
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native
from .._native import Entry
from . import dtypes, indexing
from . import framework as _framework
from .checkpoint import Checkpoint
from .framework import Framework, HostAllocator
from .transfer import Transfer
from .types import Device, Progress, Quantized
from .warnings import warn

if TYPE_CHECKING:
    from .._native import _Target

# Reads start after the first few allocations, and the rest overlap them. Batches then double, since each costs a
# call and a fence, up to a size that still takes less time to allocate than the one before it takes to arrive.
_FIRST_BATCH_BYTES = 8 << 20
_MAX_BATCH_BYTES = 256 << 20
_BYTES_PER_ALLOCATION = 128 << 10  # what PCIe moves during one small allocation

# Each allocation in the driver stalls every copy for 0.1 ms, so neighbours share one. PyTorch pools small ones itself.
_RESERVED_BYTES = 256 << 20
_POOLED_BYTES = 1 << 20


class Request(NamedTuple):
    name: str
    device: Device = "cpu"
    dtype: str | None = None
    """F32, F16 or BF16, for a tensor that is stored as one of them."""
    slice: Any = ...
    """Integers, slices, None and an ellipsis, as in tensor[slice]."""
    into: Any = None
    """A tensor to fill in place of a new one. Its own device and dtype count, and it may have any strides."""


def read(
    checkpoint: Checkpoint,
    requests: Sequence[Request],
    framework: str = "pt",
    *,
    io: str | None = None,
    progress: Progress = False,
) -> list[Any]:
    """A tensor or a `Quantized` for each request, ready for any stream. An unknown name is a KeyError."""
    entries = [checkpoint.tensors[request.name] for request in requests]
    total = sum(bytes_as(entry.dtype, entry, request) for entry, request in zip(entries, requests, strict=True))
    targets = Targets(_framework.by_name(framework), checkpoint)

    def run() -> list[Any]:  # a frame of its own, which the transfer can clear of its tensors after a failure
        results = submit(transfer, targets, requests, ramp_up=True)
        transfer.finish()
        return results

    with Transfer(checkpoint.engine, total, io=io, progress=progress) as transfer:
        return run()


def read_plain(checkpoint: Checkpoint, entries: list[Entry], framework: str) -> dict[str, Any] | None:
    """Whole tensors on the CPU, with no progress report and no Python for each. None if one needs `read`."""
    allocator = _framework.by_name(framework).host_allocator(checkpoint.engine)
    if (done := _native.read_plain(checkpoint.handle, allocator, entries)) is None:
        return None
    for message in done[1]:
        warn(message)
    return done[0]


def submit(transfer: Transfer, targets: "Targets", requests: Sequence[Request], ramp_up: bool = False) -> list[Any]:
    """Allocates a result for each request, and starts to fill it.

    With `ramp_up` it submits batches as it allocates, for a transfer that has no earlier one to overlap with.
    """
    entries = [targets.checkpoint.tensors[request.name] for request in requests]
    results: list[Any] = [None] * len(requests)
    numbers = [entry.number for entry in entries]
    source = targets.checkpoint.handle  # held, since another thread may close the checkpoint
    batch: list[_Target] = []
    cost, limit = 0, _FIRST_BATCH_BYTES if ramp_up else math.inf
    order = sorted(range(len(requests)), key=numbers.__getitem__)
    reservations = _plan_reservations(entries, requests, order) if ramp_up else {}
    for i in order:
        if i in reservations:
            targets.reserve(reservations[i], requests[i].device)
        results[i], target = targets.make(entries[i], requests[i])
        batch.append(target)
        cost += target[3] + _BYTES_PER_ALLOCATION
        if cost >= limit:
            transfer.handle.load(source, batch, results)
            batch, cost, limit = [], 0, min(2 * limit, _MAX_BATCH_BYTES)
    if batch:
        transfer.handle.load(source, batch, results)
    return results


def _plan_reservations(entries: list[Entry], requests: Sequence[Request], order: list[int]) -> dict[int, int]:
    """For the first of each run of large new tensors on one device, the bytes of the whole run."""
    runs: list[tuple[int, list[int]]] = []
    for i in order:
        entry, request = entries[i], requests[i]
        if entry.bytes <= _POOLED_BYTES or request.into is not None:
            continue
        size = bytes_as(request.dtype or entry.dtype, entry, request)
        if size > _POOLED_BYTES:
            if not runs or sum(runs[-1][1]) >= _RESERVED_BYTES or requests[runs[-1][0]].device != request.device:
                runs.append((i, []))
            runs[-1][1].append(size + -size % 512)
    return {first: sum(sizes) for first, sizes in runs if len(sizes) > 1}


def bytes_as(dtype: str, entry: Entry, request: Request) -> int:
    if request.slice is ... and dtype == entry.dtype:
        return entry.bytes
    return dtypes.describe(dtype).bytes_in(entry.shape if request.slice is ... else _resolve_slice(entry, request)[1])


def _resolve_slice(entry: Entry, request: Request) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return indexing.resolve(entry.name, entry.shape, request.slice)


def shape_in(framework: Framework, dtype: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of the framework's own tensor for these values, or None if it has no such tensor."""
    if dtype not in framework.dtypes():
        return None
    if dtype != "F4":
        return shape
    return (*shape[:-1], shape[-1] // 2) if shape and shape[-1] % 2 == 0 else None


class Targets:
    """Allocates the result of a request, and describes its memory to the engine."""

    def __init__(self, framework: Framework, checkpoint: Checkpoint) -> None:
        self._framework, self.checkpoint = framework, checkpoint
        self._dtypes = framework.dtypes()
        self._devices = _framework.OpenDevices(framework, checkpoint.engine)
        self._reserves: dict[Any, bool] = {}

    def reserve(self, size: int, device: Device) -> None:
        """Has the allocator cache a block for the next tensors. If memory is short, their own allocation raises."""
        opened = self._devices[device]
        if opened.device not in self._reserves:
            self._reserves[opened.device] = self._framework.should_reserve(opened.device)
        if self._reserves[opened.device]:
            with contextlib.suppress(RuntimeError):
                self._framework.empty((size,), self._dtypes["U8"], opened.device)

    def delivered_dtype(self, entry: Entry, request: Request) -> str:
        """The type in which the engine delivers a request."""
        if request.into is None:
            return request.dtype or entry.dtype
        return self._check_into(entry, _resolve_slice(entry, request)[1], request.into)[0].name

    def make(self, entry: Entry, request: Request) -> "tuple[Any, _Target]":
        """The result and its target. This runs for each tensor, so the common case makes few calls."""
        _, device, converted, index, into = request
        ranges, shape = (None, entry.shape) if index is ... else _resolve_slice(entry, request)
        if into is None:
            name, code, _, _ = dtype = dtypes.describe(converted or entry.dtype)
            device, handle, stream = self._devices[device]
            if name != "F4" and name in self._dtypes:  # one value to an element
                result = tensor = self._framework.empty(shape, self._dtypes[name], device)
            else:
                result, tensor = self._allocate_blocks(dtype, shape, device)
        else:
            dtype, packed = self._check_into(entry, shape, into)
            name, code, _, _ = dtype
            _, handle, stream = self._devices[self._framework.device_of(into)]
            result, tensor, handle = into, self._framework.writable(into), handle if packed else 0
        size = entry.bytes if index is ... and name == entry.dtype else dtype.bytes_in(shape)
        if handle:
            return result, (entry.number, ranges, code, size, handle, stream, self._framework.address(tensor))
        delivered_dtype = tensor.dtype if into is None else self._dtypes[name]
        receiver = functools.partial(_receive, self._framework, tensor, delivered_dtype)
        return result, (entry.number, ranges, code, size, 0, 0, receiver)

    def _allocate_blocks(self, dtype: dtypes.Dtype, shape: tuple[int, ...], device: Any) -> tuple[Any, Any]:
        """The result, and the tensor that holds its bytes."""
        native_shape = shape_in(self._framework, dtype.name, shape)
        if native_shape is None:
            data = self._framework.empty(dtype.raw_shape(shape), self._dtypes["U8"], device)
            return Quantized(data, dtype.name, shape), data
        tensor = self._framework.empty(native_shape, self._dtypes[dtype.name], device)
        return tensor, tensor

    def _check_into(self, entry: Entry, shape: tuple[int, ...], into: Any) -> tuple[dtypes.Dtype, bool]:
        """The type that the engine should deliver, and whether it can write straight into `into`."""
        if shape_in(self._framework, entry.dtype, shape) != tuple(into.shape):
            raise ValueError(f"{entry.name!r} is {entry.dtype} {list(shape)}, which cannot fill {list(into.shape)}")
        wanted = self._framework.dtype_of(entry.name, into)
        converts = wanted in dtypes.CONVERTIBLE and entry.dtype in dtypes.CONVERTIBLE
        dtype = dtypes.describe(wanted if converts else entry.dtype)
        return dtype, dtype.name == wanted and self._framework.is_packed(into)


def _receive(framework: Framework, tensor: Any, dtype: Any, offset: int, segment: bytearray) -> None:
    """Copies a segment through the framework, for the devices, strides and casts that the engine lacks."""
    values = framework.from_bytes(segment, dtype)
    start, done = offset // dtype.itemsize, 0
    for box in indexing.boxes(tuple(tensor.shape), start, start + len(values)):
        view = tensor[box]
        count = math.prod(view.shape)
        framework.assign(view, values[done : done + count].reshape(view.shape))
        done += count


class Reader:
    """One file, read a tensor at a time. It closes with its last reference. Threads and forked children may use it."""

    def __init__(self, source: str) -> None:
        self.source = source if "://" in source or os.path.isabs(source) else os.path.join(os.getcwd(), source)
        self._version = self._current_version()  # first, so that a file that is replaced meanwhile counts as changed
        self._open()

    def _open(self) -> None:
        self._checkpoint = Checkpoint(self.source, single_file=True)
        self._handle: _native.Reader | None = None
        self._allocators: dict[str, HostAllocator] = {}
        self._process = os.getpid()

    def _current_version(self) -> tuple[int, int, int] | None:
        try:
            status = os.stat(self.source)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Raises unless opening the path again would give the same version of the file."""
        if self._current_version() != self._version:
            raise _native.Error(f"{self.source!r} has changed since it was opened. Open it again.")

    def has_shrunk(self) -> bool:
        before, now = self._version, self._current_version()
        return before is not None and now is not None and now[0] == before[0] and now[1] < before[1]

    @property
    def checkpoint(self) -> Checkpoint:
        if self._process != os.getpid():  # a data loader's worker inherits the handles of its parent
            self.check_unchanged()
            self._open()
        return self._checkpoint

    def read(self, request: Request, framework: str) -> Any:
        """One tensor, on a device that the engine supports. The likely next tensors are prefetched."""
        checkpoint = self.checkpoint
        targets = Targets(_framework.by_name(framework), checkpoint)
        result, target = targets.make(checkpoint.tensors[request.name], request)
        if self._handle is None:
            self._handle = _native.Reader(checkpoint.handle)
        self._handle.read([target])
        return result

    def read_plain(self, entry: Entry, index: Any, framework: str) -> Any:
        """The same on the CPU, with less Python. None if the dtype or the index needs `read`."""
        if self._process != os.getpid() or (handle := self._handle) is None:
            handle = self._handle = _native.Reader(self.checkpoint.handle)
        if (allocator := self._allocators.get(framework)) is None:
            allocator = _framework.by_name(framework).host_allocator(self._checkpoint.engine)
            self._allocators[framework] = allocator
        return handle.read_plain(allocator, entry, index)
