"""The interface of safetensors.numpy."""

import os
from typing import Any

from numpy.typing import NDArray

from .._io import save as _save
from . import _open
from ._open import path_of, read_all, safe_open, translated
from ._raw import TensorSpec, deserialize, open_bytes, serialize, serialize_file

__all__ = [
    "TensorSpec", "deserialize", "load", "load_file", "safe_open", "save", "save_file", "serialize", "serialize_file",
]  # fmt: skip


def load_file(filename: "str | os.PathLike[str]", *, backend: str = "mmap") -> dict[str, NDArray[Any]]:
    """Every array in a file."""
    return _open.load_file(filename, "np", "cpu", backend)


def load(data: bytes) -> dict[str, NDArray[Any]]:
    """Every array in a file's content."""
    with open_bytes(data) as checkpoint:
        return read_all(checkpoint, "np")


def save_file(
    tensor_dict: dict[str, NDArray[Any]], filename: "str | os.PathLike[str]", metadata: dict[str, str] | None = None
) -> None:
    """Writes a file, which appears whole and synced, or not at all."""
    with translated(OSError, ValueError):
        _save.save_file(tensor_dict, path_of(filename), metadata)


def save(tensor_dict: dict[str, NDArray[Any]], metadata: dict[str, str] | None = None) -> bytes:
    """The content of the file that `save_file` would write."""
    with translated(ValueError):
        return _save.save_bytes(tensor_dict, metadata)
