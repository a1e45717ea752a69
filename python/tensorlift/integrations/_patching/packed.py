""".tlpack files for hosts, which can neither find nor read them. So no load of one falls back to the host."""

import os
from typing import Any

from ... import Error
from ..._internal import Checkpoint, Reader, weight_files
from ...safetensors import _open

EXTENSION = ".tlpack"


def is_packed(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and str(path).lower().endswith(EXTENSION)


def find(folder: Any, subfolder: str | None, stem: str, variant: str | None) -> str | None:
    """A .tlpack or its index in a local folder, unless that also has weights which the host reads."""
    for name in weight_files(stem, variant):
        if os.path.isfile(path := os.path.join(folder, subfolder or "", name)):
            return path if EXTENSION in name else None
    return None


def check_shards(index: Any) -> None:
    """A host opens them one by one. Opening their index refuses shards that come from different saves."""
    Checkpoint(index).close()


def require_state_dict(checkpoint: Checkpoint) -> None:
    if checkpoint.format != "safetensors":
        raise Error(
            f"{checkpoint.files[0]!r} holds a {checkpoint.format} file, and this loader takes a .tlpack only of "
            "safetensors. Restore the original with `tensorlift convert`."
        )


def refuse_torchao() -> None:
    raise Error("torchao needs the original safetensors files, not .tlpack. Restore them with `tensorlift convert`.")


def open_file(path: Any) -> Reader:
    reader = Reader(os.path.join(os.getcwd(), path))  # absolute, so that it is not taken for a URL
    require_state_dict(reader.checkpoint)
    return reader


def read(reader: Reader, device: Any = "cpu") -> dict[str, Any]:
    """In the order of safetensors' `keys`. On the meta device nothing is read."""
    import torch

    from ..._internal.torch import torch_framework

    entries, device = reader.checkpoint.tensors, torch.device(device)
    if device.type == "meta":
        types = torch_framework.dtypes()
        return {n: torch.empty(e.shape, dtype=types[e.dtype], device=device) for n, e in sorted(entries.items())}
    tensors = _open.read_all(reader.checkpoint, "pt", str(device) if device.type == "cuda" else "cpu", sorted(entries))
    return {name: tensors.pop(name).to(device) for name in sorted(entries)}
