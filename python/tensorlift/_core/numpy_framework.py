"""NumPy as a `Framework`."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.ma  # NumPy would import it on first use, which fails if another thread imports ml_dtypes meanwhile
from numpy.typing import NDArray

from .. import _native
from . import dtypes as _dtypes
from .framework import HostAllocator, OpenDevice


class _Dtypes(Mapping[str, np.dtype[Any]]):
    """Imports ml_dtypes only for a type that needs it, since that changes what other packages can load."""

    def __getitem__(self, name: str) -> np.dtype[Any]:
        return _available(name not in _available(False))[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_available(True))

    def __len__(self) -> int:
        return len(_available(True))


def dtypes() -> Mapping[str, np.dtype[Any]]:
    return _Dtypes()


@functools.cache
def _available(extended: bool) -> dict[str, np.dtype[Any]]:
    if extended:
        with contextlib.suppress(ImportError):
            import ml_dtypes  # noqa: F401 - it teaches NumPy the names of bfloat16 and the FP8 types
    available = {}
    for name, native in _dtypes.FRAMEWORK_NAMES.items():
        with contextlib.suppress(TypeError):
            available[name] = np.dtype(native)
    return available


@functools.cache
def _names(extended: bool) -> Mapping[np.dtype[Any], str]:
    return {dtype: name for name, dtype in _available(extended).items()}


def host_allocator(engine: _native.Engine) -> HostAllocator:
    return _plain_dtypes(), np.empty, address, engine.host


@functools.cache
def _plain_dtypes() -> dict[str, np.dtype[Any]]:
    return {name: dtype for name, dtype in _available(False).items() if name != "F4"}


def open_device(engine: _native.Engine, device: object) -> OpenDevice:
    if str(device) not in ("cpu", "auto"):
        raise ValueError(f"NumPy has no arrays on the device {device!r}. Use device='cpu', or framework='pt'.")
    return OpenDevice("cpu", engine.host, 0)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], device: object) -> NDArray[Any]:
    return np.empty(shape, dtype)


def should_reserve(device: object) -> bool:
    return False


def device_of(tensor: NDArray[Any]) -> str:
    return "cpu"


def dtype_of(name: str, tensor: NDArray[Any]) -> str | None:
    if isinstance(tensor, np.ma.MaskedArray):
        raise ValueError(f"{name!r} is a masked array, and a checkpoint holds no mask. Use its filled() values.")
    dtype = tensor.dtype
    return _names(False).get(dtype) or _names(True).get(dtype if dtype.isnative else dtype.newbyteorder())


def is_packed(tensor: NDArray[Any]) -> bool:
    return isinstance(tensor, np.ndarray) and tensor.flags.c_contiguous and tensor.dtype.isnative


address = _native.array_address


def memory_of(name: str, tensor: NDArray[Any]) -> tuple[NDArray[Any], tuple[int, ...]]:
    if not isinstance(tensor, np.ndarray) or isinstance(tensor, np.ma.MaskedArray) or tensor.dtype.hasobject:
        raise ValueError(f"{name!r} is a scalar, is masked or holds objects. Use a plain array of numbers.")
    return tensor.view(), tensor.strides


def pack(tensor: NDArray[Any], to_host: bool) -> NDArray[Any]:
    return np.ascontiguousarray(tensor, tensor.dtype if tensor.dtype.isnative else tensor.dtype.newbyteorder())


def writable(tensor: NDArray[Any]) -> NDArray[Any]:
    if not tensor.flags.writeable:
        raise ValueError("cannot load into a read-only array. Give a copy of it.")
    return tensor


def from_bytes(data: bytearray, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(data, dtype)


def assign(target: NDArray[Any], values: NDArray[Any]) -> None:
    target[...] = values
