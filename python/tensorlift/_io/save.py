"""`save`."""

import collections
import errno
import math
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from .. import _native
from .._core import dtypes, indexing
from .._core import framework as _framework
from .._core.engine import engine
from .._core.framework import Framework, OpenDevice
from .._core.transfer import Transfer
from .._core.types import Path, Progress, Quantized

if TYPE_CHECKING:
    from .._native import _Source

# What the engine cannot read in place is packed a part at a time, so that a save needs no second copy of a tensor.
_PART_BYTES = 16 << 20
_PARTS_IN_FLIGHT = 4


# Its framework, values, dtype, shape as the file declares it, and device. A named tuple takes too long to make.
_Tensor: TypeAlias = tuple[Framework, Any, dtypes.Dtype, tuple[int, ...], OpenDevice]


def save(
    tensors: Mapping[str, Any],
    path: Path,
    metadata: Mapping[str, str] | None = None,
    shard_size: int | str | None = None,
    *,
    io: str | None = None,
    progress: Progress = None,
) -> None:
    """Writes a safetensors checkpoint, which appears whole and synced, or not at all.

    Args:
        tensors: PyTorch tensors on any device, or NumPy arrays, with any strides. Tensors that share memory are each
            written in full.
        path: The file. It may replace an older safetensors checkpoint of that name, sharded or not, even the one that
            the tensors were loaded from. Another format's file or extension is a ValueError. A name that ends in
            ".tlpack" is compressed.
        metadata: Strings for the header.
        shard_size: The maximum size of a file, such as "5GB". Where one is not enough, "model.safetensors" becomes
            "model-00001-of-00003.safetensors"... and "model.safetensors.index.json".
        io: "auto", "buffered", "direct", "gds" or "cufile".
        progress: As for `load`.
    """
    shard_bytes = parse_shard_size(shard_size)
    try:
        _write(tensors, os.fsencode(path), metadata, shard_bytes, io, progress)
    except (ValueError, _native.Error) as error:
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, str(error)) from None
        raise


def parse_shard_size(shard_size: int | str | None) -> int:
    shard_bytes = 0 if shard_size is None else _native.parse_size(str(shard_size))
    if shard_size is not None and not shard_bytes:
        raise ValueError("shard_size is 0. Give a size such as '5GB', or None for one file.")
    return shard_bytes


def save_file(tensors: Mapping[str, Any], path: Path, metadata: Mapping[str, str] | None) -> None:
    """As the safetensors package does: under any extension, and touching no other file."""
    _write(tensors, os.fsencode(path), metadata, 0, None, False, file_only=True)


def save_bytes(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> bytes:
    """The file that `save` would write."""
    return _write(tensors, None, metadata, 0, None, False)


def _write(
    tensors: Mapping[str, Any],
    path: bytes | None,
    metadata: Mapping[str, str] | None,
    shard_bytes: int,
    io: str | None,
    progress: Progress,
    file_only: bool = False,
) -> bytes:
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"cannot save a {type(tensors).__name__}. Give tensors by name, such as a model's state_dict()."
        )
    current = engine()
    declared = list(_declare(current, tensors))
    layouts = [(dtype.code, shape) for _, _, dtype, shape, _ in declared]
    total = sum([values.nbytes for _, values, _, _, _ in declared])
    with Transfer(current, total, io=io, progress=progress, saving=True) as transfer:
        # Only the callee's frame holds the writer, so that a failure deletes the temp file at once.
        return _submit_and_commit(
            transfer,
            _native.Writer(current, path, list(tensors), layouts, flatten_metadata(metadata), shard_bytes, file_only),
            declared,
            OpenDevice(None, current.host, 0),
        )


def flatten_metadata(metadata: Mapping[str, str] | None) -> list[str] | None:
    if metadata is None:
        return None
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"safetensors metadata holds only strings, not {key!r}: {value!r}. Convert it with str().")
    return [text for pair in metadata.items() for text in pair]


def _declare(current: _native.Engine, tensors: Mapping[str, Any]) -> Iterator[_Tensor]:
    by_type: dict[type, tuple[Framework, _framework.OpenDevices]] = {}
    for name, given in tensors.items():
        values = given.data if isinstance(given, Quantized) else given
        if type(values) not in by_type:
            framework = _framework.of_tensor(name, values)
            by_type[type(values)] = framework, _framework.OpenDevices(framework, current)
        framework, devices = by_type[type(values)]
        dtype, shape = _layout(name, given, framework.dtype_of(name, values))
        yield framework, values, dtype, shape, devices[framework.device_of(values)]


def _layout(name: str, given: Any, data_dtype: str | None) -> tuple[dtypes.Dtype, tuple[int, ...]]:
    shape = tuple(given.shape)
    if isinstance(given, Quantized):
        dtype = dtypes.describe(given.type)
        if data_dtype != "U8" or math.prod(given.data.shape) != dtype.bytes_in(shape):
            raise ValueError(
                f"{name!r} is {dtype.name} {list(shape)}, so its data must be {dtype.bytes_in(shape)} uint8."
            )
        return dtype, shape
    if data_dtype is None:
        raise ValueError(f"{name!r} is {given.dtype}, which safetensors cannot hold. Convert it first.")
    if data_dtype == "F4":  # two values in each element
        shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
    return dtypes.describe(data_dtype), shape


def _submit_and_commit(transfer: Transfer, writer: _native.Writer, tensors: list[_Tensor], host: OpenDevice) -> bytes:
    in_place: list[_Source] = []
    to_pack = []
    for number, (framework, values, _, _, device) in enumerate(tensors):
        if device.handle and framework.is_packed(values):
            in_place.append((number, 0, values.nbytes, device.handle, device.stream, framework.address(values)))
        else:
            to_pack.append(number)
    transfer.handle.save(writer, in_place, tensors)
    if to_pack:
        _submit_parts(transfer, writer, (part for number in to_pack for part in _parts(number, tensors[number], host)))
    transfer.finish()
    return writer.commit()


def _submit_parts(
    transfer: Transfer, writer: _native.Writer, parts: "Iterator[tuple[list[_Source], list[Any]]]"
) -> None:
    in_flight: collections.deque[tuple[int, list[Any]]] = collections.deque()
    for batch, (sources, copies) in enumerate(parts, start=1):
        transfer.handle.save(writer, sources, copies)
        in_flight.append((batch, copies))
        if len(in_flight) == _PARTS_IN_FLIGHT:
            oldest, written = in_flight.popleft()
            transfer.wait_batch(oldest)
            written.clear()


def _parts(number: int, tensor: _Tensor, host: OpenDevice) -> "Iterator[tuple[list[_Source], list[Any]]]":
    """A tensor's bytes in order, each part with the packed copies that hold it."""
    framework, values, _, _, own = tensor
    device = own if own.handle else host
    count, step, offset = math.prod(values.shape), _PART_BYTES // values.dtype.itemsize, 0
    for start in range(0, count, step):
        boxes = indexing.boxes(tuple(values.shape), start, min(start + step, count))
        copies = [framework.pack(values[box], device is host) for box in boxes]
        sources = []
        for copy in copies:
            sources.append((number, offset, copy.nbytes, device.handle, device.stream, framework.address(copy)))
            offset += copy.nbytes
        yield sources, copies
