"""`safe_open`, its slices, and `SafetensorError`."""

import errno
import operator
import os
import re
from typing import Any

from .._core import indexing
from .._core.checkpoint import Checkpoint
from .._core.framework import FRAMEWORKS as FRAMEWORKS
from .._core.read import Reader, Request, read, read_plain
from .._core.types import Quantized
from .._native import Entry, Error

try:
    # The same class, so that it does not matter which of the two a program imports or catches.
    from safetensors import SafetensorError as SafetensorError
except ImportError:

    class SafetensorError(Exception):  # type: ignore[no-redef]
        """A safetensors file cannot be read or written."""


_DEVICE = re.compile(r"cpu|mps|(cuda|musa|npu|xpu|xla|mlu|hpu)(:[0-9]+)?")


class translated:
    """Raises the engine's failures, and `others`, as SafetensorError."""

    def __init__(self, *others: type[Exception]) -> None:
        self._others = others

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if error is not None and isinstance(error, (Error, *self._others)):
            raise SafetensorError(str(error)) from error


def load_file(filename: "str | os.PathLike[str]", framework: str, device: str | int, backend: str) -> dict[str, Any]:
    _check_backend(backend)
    device = _check_device(device, framework)
    path = path_of(filename)
    try:
        checkpoint = Checkpoint(path, single_file=True)
    except (Error, ValueError) as error:
        raise _open_error(path, error) from error
    with checkpoint:
        require_safetensors(checkpoint)
        return read_all(checkpoint, framework, device)


def path_of(filename: "str | os.PathLike[str]") -> str:
    path = os.fspath(filename)
    if not isinstance(path, str):
        raise TypeError("the file name is bytes. Give a str or a pathlib.Path.")
    return path


def require_safetensors(checkpoint: Checkpoint) -> None:
    if checkpoint.format != "safetensors":
        raise SafetensorError(f"{checkpoint.files[0]!r} is {checkpoint.format}, not safetensors. Use tensorlift.load.")


def read_all(
    checkpoint: Checkpoint, framework: str, device: str | int = "cpu", names: list[str] | None = None
) -> dict[str, Any]:
    tensors = checkpoint.tensors
    entries = list(tensors.values()) if names is None else [tensors[name] for name in names]
    try:
        if device == "cpu" and (plain := read_plain(checkpoint, entries, framework)) is not None:
            return plain
        names = [entry.name for entry in entries]
        results = read(checkpoint, [Request(name, device) for name in names], framework)
    except Error as error:
        raise SafetensorError(str(error)) from error
    return {name: _refuse_quantized(name, result) for name, result in zip(names, results, strict=True)}


def _refuse_quantized(name: str, result: Any) -> Any:
    if isinstance(result, Quantized):
        raise SafetensorError(
            f"{name!r} is {result.type}, a type that this framework lacks. tensorlift.load gives its raw bytes."
        )
    return result


def _check_device(device: object, framework: str) -> str | int:
    if device is None or (isinstance(device, str) and device == "cpu"):
        return "cpu"
    if not ((isinstance(device, int) and device >= 0) or (isinstance(device, str) and _DEVICE.fullmatch(device))):
        raise SafetensorError(f"device {device} is invalid. Give a name such as 'cpu' or 'cuda:0', or an index.")
    if framework == "np" and device != "cpu":
        raise SafetensorError(f"Device {device} is not supported for framework numpy. Use framework='pt'.")
    return "cuda:0" if device == "cuda" else device  # not the current device, as it would be in PyTorch


def _check_backend(backend: str) -> None:
    if backend not in ("mmap", "pread"):
        raise SafetensorError(f"backend {backend!r} is invalid. Choose 'mmap' or 'pread'.")


def _open_error(path: str, error: Exception) -> Exception:
    return IsADirectoryError(errno.EISDIR, str(error)) if os.path.isdir(path) else SafetensorError(str(error))


def _open_reader(path: str) -> Reader:
    try:
        reader = Reader(path)
    except (Error, ValueError) as error:
        raise _open_error(path, error) from error
    require_safetensors(reader.checkpoint)
    return reader


class _File:
    """What a handle shares with its slices, which outlive it."""

    def __init__(self, reader: Reader, framework: str, device: str | int, backend: str) -> None:
        self.reader, self.framework, self.device = reader, framework, device
        self.tensors = reader.checkpoint.tensors
        # That package leaves indexing to PyTorch where it maps the file, and has stricter rules of its own elsewhere.
        self.indexes_like_torch = framework == "pt" and backend == "mmap"

    def entry(self, name: str) -> Entry:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a str, not {type(name).__name__}")
        if (entry := self.tensors.get(name)) is None:
            raise SafetensorError(f"File does not contain tensor {name}")
        return entry

    def read_plain(self, entry: Entry, index: Any) -> Any:
        """None if it needs `read`."""
        try:
            return self.reader.read_plain(entry, index, self.framework) if self.device == "cpu" else None
        except Error as error:
            raise SafetensorError(str(error)) from error

    def read(self, name: str, index: Any = ..., device: str | int | None = None) -> Any:
        device = self.device if device is None else device
        if isinstance(device, str) and not device.startswith(("cpu", "cuda")):
            return self.read(name, index, "cpu").to(device)
        with translated():
            return _refuse_quantized(name, self.reader.read(Request(name, device, slice=index), self.framework))


class PySafeSlice:
    """A tensor that is not loaded yet. Indexing it reads just that part."""

    def __init__(self, file: _File, entry: Entry) -> None:
        self._file, self._entry = file, entry

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        return self._entry.dtype

    def __getitem__(self, index: Any) -> Any:
        file, entry = self._file, self._entry
        if (tensor := file.read_plain(entry, index)) is not None:
            return tensor
        if not file.indexes_like_torch:
            with translated(ValueError):
                return file.read(entry.name, _strict_index(entry, index))
        try:
            indexing.resolve(entry.name, entry.shape, index)
        except (IndexError, TypeError, ValueError):
            # Lists, masks and mistakes: PyTorch knows what each means, or what to raise.
            return file.read(entry.name, device="cpu")[index].to(file.device)
        return file.read(entry.name, index)


def _strict_index(entry: Entry, index: Any) -> tuple[int | slice, ...]:
    """An index of integers and forward slices that lie within the tensor."""
    items = (
        list(index) if isinstance(index, tuple) else [slice(0, 0) if isinstance(index, list) and not index else index]
    )
    ellipses = [i for i, item in enumerate(items) if item is ...]
    if len(ellipses) > 1 or len(items) - len(ellipses) > len(entry.shape):
        raise SafetensorError(f"too many indices for {entry.name!r}, whose shape is {list(entry.shape)}: {index!r}")
    for i in ellipses:
        items[i : i + 1] = [slice(None)] * (len(entry.shape) - len(items) + 1)
    checked = [_strict_item(entry, item, size) for item, size in zip(items, entry.shape, strict=False)]
    if not all(inside for _, inside in checked):
        raise SafetensorError(f"{index!r} is out of bounds for {entry.name!r}, whose shape is {list(entry.shape)}")
    return tuple(item for item, _ in checked)


def _strict_item(entry: Entry, item: Any, size: int) -> tuple[int | slice, bool]:
    """The item, and whether it lies within a dimension of this size."""
    if isinstance(item, slice):
        start, stop = item.start or 0, size if item.stop is None else item.stop
        if start < 0 or stop < 0:
            raise OverflowError(f"the slice of {entry.name!r} has a negative bound. Count from the front.")
        return item, start < size and stop <= size
    if not hasattr(item, "__index__"):
        raise SafetensorError(f"cannot index {entry.name!r} with {item!r}. Use integers, slices or an ellipsis.")
    i = operator.index(item)
    return i, -size <= i < size


class safe_open:
    """Opens a safetensors file, and reads tensors as they are asked for, each into memory of its own.

    Args:
        filename: A path, or an http(s)://, s3:// or hf:// URL.
        framework: "pt" or "np".
        device: Where PyTorch tensors go: "cpu", "cuda:1", an index...
        backend: "mmap" or "pread". It only decides the rules for slices: the file is never mapped.
    """

    def __init__(
        self,
        filename: "str | os.PathLike[str] | Reader",
        framework: str,
        device: str | int | None = "cpu",
        *,
        backend: str = "mmap",
    ) -> None:
        if framework not in FRAMEWORKS:
            raise SafetensorError(f"framework {framework} is invalid. Choose 'pt' for PyTorch or 'np' for NumPy.")
        _check_backend(backend)
        framework = FRAMEWORKS[framework]
        device = _check_device(device, framework)
        reader = filename if isinstance(filename, Reader) else _open_reader(path_of(filename))
        self._file: _File | None = _File(reader, framework, device, backend)

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, _exc_type: object, _exc_value: object, _traceback: object) -> None:
        self._file = None

    @property
    def _opened(self) -> _File:
        file = self._file
        if file is None:
            raise SafetensorError("File is closed")
        return file

    @property
    def _checkpoint(self) -> Checkpoint:
        with translated():
            return self._opened.reader.checkpoint

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._opened.tensors)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in file order."""
        return list(self._opened.tensors)

    def metadata(self) -> dict[str, str] | None:
        return self._checkpoint.metadata()

    def get_tensor(self, name: str) -> Any:
        file = self._file or self._opened
        tensor = file.read_plain(file.tensors.get(name) or file.entry(name), ...)
        return file.read(name) if tensor is None else tensor

    def get_tensors(self) -> dict[str, Any]:
        """Every tensor, in one transfer: faster than one at a time."""
        return self._get_tensors(None)

    def _get_tensors(self, names: list[str] | None) -> dict[str, Any]:
        return read_all(self._checkpoint, self._opened.framework, self._opened.device, names)

    def get_slice(self, name: str) -> PySafeSlice:
        file = self._file or self._opened
        return PySafeSlice(file, file.tensors.get(name) or file.entry(name))
