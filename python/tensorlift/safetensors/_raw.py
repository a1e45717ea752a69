"""Reading and writing with no framework: bytes and addresses."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from .. import _native
from .._core import dtypes
from .._core.checkpoint import Checkpoint
from .._core.engine import engine
from .._core.transfer import Transfer
from .._io.save import flatten_metadata
from ._open import SafetensorError, path_of, require_safetensors, translated

_FORMAT_NAMES = {native: name for name, native in dtypes.FRAMEWORK_NAMES.items()}


@dataclasses.dataclass(init=False)
class TensorSpec:
    """A packed tensor in host memory, which the caller keeps alive while it is serialized.

    It takes a framework's dtype ("float32") and shape, and shows those of the file's header ("F32").
    """

    dtype: str
    shape: list[int]
    data_ptr: int
    data_len: int

    def __init__(self, *, dtype: str, shape: Sequence[int], data_ptr: int, data_len: int) -> None:
        if dtype not in _FORMAT_NAMES:
            raise SafetensorError(f"Unknown dtype {dtype!r}. Supported dtypes: {', '.join(_FORMAT_NAMES)}")
        self.dtype, self.shape, self.data_ptr, self.data_len = _FORMAT_NAMES[dtype], list(shape), data_ptr, data_len
        if self.dtype == "F4" and self.shape:  # two values in each element
            self.shape[-1] *= 2


def open_bytes(data: bytes) -> Checkpoint:
    if not isinstance(data, bytes):
        raise TypeError(f"a file's content is bytes, not {type(data).__name__}")
    with translated(ValueError):
        checkpoint = Checkpoint(data, in_memory=True)
    require_safetensors(checkpoint)
    return checkpoint


def deserialize(bytes: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Each tensor of a file's content, as (name, {"dtype": "F32", "shape": [2, 3], "data": bytearray})."""
    content = memoryview(bytes)
    with open_bytes(bytes) as checkpoint:
        if checkpoint.compressed:
            raise SafetensorError("these bytes are a compressed .tlpack file. Use a framework's `load`.")
        return [
            (
                name,
                {
                    "dtype": entry.dtype,
                    "shape": list(entry.shape),
                    "data": bytearray(content[entry.offset :][: entry.bytes]),
                },
            )
            for name, entry in checkpoint.tensors.items()
        ]


def serialize(tensor_dict: dict[str, TensorSpec], metadata: dict[str, str] | None = None) -> bytes:
    """The content of a file that holds these tensors."""
    return _write(tensor_dict, None, metadata)


def serialize_file(
    tensor_dict: dict[str, TensorSpec], filename: "str | os.PathLike[str]", metadata: dict[str, str] | None = None
) -> None:
    """Writes a file, which appears whole and synced, or not at all."""
    _write(tensor_dict, os.fsencode(path_of(filename)), metadata)


def _write(specs: dict[str, TensorSpec], path: bytes | None, metadata: dict[str, str] | None) -> bytes:
    for name, spec in specs.items():
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"{name!r} is a {type(spec).__name__}. Give a TensorSpec.")
        if spec.data_len != dtypes.describe(spec.dtype).bytes_in(tuple(spec.shape)):
            raise SafetensorError(f"{name!r} has {spec.data_len} bytes, which do not fit {spec.dtype} {spec.shape}")
    current = engine()
    host = current.host
    layouts = [(dtypes.describe(spec.dtype).code, tuple(spec.shape)) for spec in specs.values()]
    sources = [(number, 0, spec.data_len, host, 0, spec.data_ptr) for number, spec in enumerate(specs.values())]
    total = sum(spec.data_len for spec in specs.values())
    with translated(OSError, ValueError), Transfer(current, total, io=None, progress=False, saving=True) as transfer:
        writer = _native.Writer(current, path, list(specs), layouts, flatten_metadata(metadata), 0, True)
        transfer.handle.save(writer, sources, specs)
        transfer.finish()
        return writer.commit()
