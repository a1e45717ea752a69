"""The interface of safetensors.torch."""

import collections
import os
from collections.abc import Collection, Iterator, Mapping

import torch

from .._io import save as _save
from . import _open
from ._open import path_of, read_all, safe_open, translated
from ._raw import TensorSpec, deserialize, open_bytes, serialize, serialize_file

__all__ = [
    "TensorSpec", "deserialize", "load", "load_file", "load_model", "safe_open", "save", "save_file", "save_model",
    "serialize", "serialize_file", "storage_ptr", "storage_size",
]  # fmt: skip


def load_file(
    filename: "str | os.PathLike[str]", device: str | int = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """Every tensor in a file, straight on `device`."""
    return _open.load_file(filename, "pt", device, backend)


def load(data: bytes) -> dict[str, torch.Tensor]:
    """Every tensor in a file's content."""
    with open_bytes(data) as checkpoint:
        return read_all(checkpoint, "pt")


def save_file(
    tensors: dict[str, torch.Tensor], filename: "str | os.PathLike[str]", metadata: dict[str, str] | None = None
) -> None:
    """Writes dense, contiguous tensors that share no memory. The file appears whole and synced, or not at all."""
    _check_savable(tensors)
    with translated(OSError, ValueError):
        _save.save_file(tensors, path_of(filename), metadata)


def save(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The content of the file that `save_file` would write."""
    _check_savable(tensors)
    with translated(ValueError):
        return _save.save_bytes(tensors, metadata)


def save_model(
    model: torch.nn.Module, filename: str, metadata: dict[str, str] | None = None, force_contiguous: bool = True
) -> None:
    """Writes a model's state with one name for each set of tied tensors. The metadata records the others."""
    state = model.state_dict()
    aliases = _aliases(state, preferred=())
    kept = {
        name: each.contiguous() if force_contiguous else each for name, each in state.items() if name not in aliases
    }
    save_file(kept, filename, {**aliases, **(metadata or {})} if aliases else metadata)


def load_model(
    model: torch.nn.Module,
    filename: "str | os.PathLike[str]",
    strict: bool = True,
    device: str | int = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Loads what `save_model` wrote, and returns the missing and the unexpected names."""
    state = load_file(filename, device, backend=backend)
    aliases = _aliases(model.state_dict(), preferred=state)
    absent, extra = model.load_state_dict(state, strict=False)
    missing = set(absent) - aliases.keys()
    unexpected = [*extra, *(name for name in aliases if name not in absent)]
    if strict and (missing or unexpected):
        lines = [f"Error(s) in loading state_dict for {type(model).__name__}:"]
        for kind, names in (("Missing", missing), ("Unexpected", unexpected)):
            if names:
                lines.append(f"    {kind} key(s) in state_dict: " + ", ".join(f'"{name}"' for name in sorted(names)))
        raise RuntimeError("\n".join(lines))
    return missing, unexpected


def storage_ptr(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def storage_size(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def _check_savable(tensors: object) -> None:
    """Refuses what that package refuses, though `tensorlift.save` takes most of it."""
    if not isinstance(tensors, dict):
        raise ValueError(f"cannot save a {type(tensors).__name__}. Give a dict of tensors by name.")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name!r} is a {type(tensor).__name__}. Give a torch.Tensor.")
        if tensor.layout != torch.strided:
            raise ValueError(f"{name!r} is sparse. Call to_dense() on it first.")
    if shared := [names for names in _overlapping(tensors) if len(names) > 1]:
        raise RuntimeError(f"Some tensors share memory, and would not once loaded: {shared}. Use save_model.")
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ValueError(f"{name!r} is a non contiguous tensor. Call contiguous() on it, or use tensorlift.save.")


def _overlapping(tensors: Mapping[str, torch.Tensor]) -> Iterator[list[str]]:
    """The names in groups: those of one group overlap in memory."""
    by_storage = collections.defaultdict(list)
    for name, tensor in tensors.items():
        if not tensor.is_meta and storage_ptr(tensor) and storage_size(tensor):
            by_storage[tensor.device, storage_ptr(tensor)].append((tensor.data_ptr(), _end(tensor), name))
    for extents in by_storage.values():
        groups: list[list[str]] = []
        reached = 0
        for start, end, name in sorted(extents):
            if start >= reached:
                groups.append([])
            groups[-1].append(name)
            reached = max(reached, end)
        yield from groups


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + ((last + 1) * tensor.element_size() if tensor.numel() else 0)


def _aliases(state: Mapping[str, torch.Tensor], preferred: Collection[str]) -> dict[str, str]:
    """For each name that need not be stored, the name that holds its values."""
    aliases = {}
    for names in _overlapping(state):
        whole = [name for name in names if state[name].nbytes == storage_size(state[name])]
        if not whole:
            raise RuntimeError(
                f"found no suitable name to keep among {names}: none covers the whole of their memory. "
                "Give each its own with clone(), or use tensorlift.save."
            )
        kept = min([name for name in whole if name in preferred] or whole)
        aliases.update({name: kept for name in sorted(names) if name != kept})
    return aliases
