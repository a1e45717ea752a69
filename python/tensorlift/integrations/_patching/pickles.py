"""Finds where in a PyTorch checkpoint the tensors lie that a host's own `torch.load` has mapped."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..._internal import Checkpoint, Reader
from ..._internal.torch import torch_framework as _torch
from . import fallback as _fallback
from .fallback import FallbackQueue
from .probe import in_self_test


def _local_path(path: Any) -> str | None:
    """Absolute, so that it is not taken for a URL. None if the engine must not open it."""
    return os.path.join(os.getcwd(), path) if os.path.isfile(path) and _fallback.fits_limits(1) else None


def open_raw(path: Any) -> Checkpoint | None:
    def patched() -> Checkpoint | None:
        name = _local_path(path)
        return Checkpoint(name, raw=True) if name else None

    return _fallback.with_fallback(patched, lambda: None)


def is_remote(path: Any) -> bool:
    checkpoint = open_raw(path)
    return bool(checkpoint and checkpoint.remote)


def reads_for_cpu(path: Any) -> bool:
    """As for safetensors, but known before the file is parsed."""
    return _fallback.mapping_is_disabled() or in_self_test() or is_remote(path)


def open_file(path: Any) -> Reader | None:
    """Call it before the host opens the file, so that `origins` notices one that was replaced meanwhile."""

    def patched() -> Reader | None:
        with open(path, "rb") as file:
            is_zip = file.read(4) == b"PK\3\4"  # PyTorch cannot map the older form
        name = is_zip and _local_path(path)
        return Reader(name) if name else None

    return _fallback.with_fallback(patched, lambda: None) if os.path.isfile(path) else None


@dataclasses.dataclass(eq=False)
class Origin:
    """A mapped tensor, and its place in the file."""

    tensor: torch.Tensor
    reader: Reader
    name: str
    reads_for_cpu: bool
    twins: "list[Callable[[], torch.Tensor]] | None" = None
    """If other tensors are the same view of its storage: a list that they share, for the one copy of them all."""
    overlaps: bool = False
    """Whether a different view shares its storage."""

    def __post_init__(self) -> None:
        self._version = self._count_writes()

    def mapped(self) -> torch.Tensor:
        return self.tensor

    def _count_writes(self) -> int:
        return 0 if self.tensor.is_inference() else self.tensor._version

    def enqueue(self, queue: FallbackQueue, device: Any, dtype: Any, original: Callable[[], Any]) -> Any:
        """As `FallbackQueue.add`. Tensors that the host would leave sharing memory still do."""
        is_copied = str(device).partition(":")[0] not in ("cpu", "disk", "None") or dtype not in (
            None,
            self.tensor.dtype,
        )
        if self._count_writes() != self._version or (self.overlaps and not is_copied):
            return None
        add = functools.partial(queue.add, self.reader, self.name, device, dtype, original, self.reads_for_cpu)
        twins = self.twins
        if is_copied or twins is None:
            return add()
        if not twins and (take := add()):
            twins.append(functools.cache(take))
        return (lambda: twins[0]().detach()) if twins else None


def origins(reader: Reader, state: object, reads_for_cpu: bool) -> dict[int, Origin]:
    """By the id of each tensor that is exactly what the engine would read. The others stay mapped."""
    return _fallback.with_fallback(lambda: _find_origins(reader, state, reads_for_cpu), dict)


def _find_origins(reader: Reader, state: object, reads_for_cpu: bool) -> dict[int, Origin]:
    reader.check_unchanged()
    named = [(name, each) for name, each in _tensors(state, "") if each.layout == torch.strided and each.is_cpu]
    views = collections.defaultdict(list)
    for _, tensor in named:
        views[tensor.untyped_storage().data_ptr()].append(
            (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        )
    twins: dict[int, list[Any]] = {key: [] for key, each in views.items() if len(each) > 1}
    overlapping = {key for key in twins if len(set(views[key])) > 1}
    found, bases = {}, set()
    for name, tensor in named:
        entry, key = reader.checkpoint.tensors.get(name), tensor.untyped_storage().data_ptr()
        if entry and entry.bytes and not entry.strides and _is_plain(tensor, entry.dtype, entry.shape):
            found[id(tensor)] = Origin(tensor, reader, name, reads_for_cpu, twins.get(key), key in overlapping)
            bases.add(tensor.data_ptr() - entry.offset)
    return found if len(bases) == 1 else {}  # so both parsers put every tensor in the same place of one mapping


def _tensors(value: object, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _tensors(each, f"{name}.{key}" if name else str(key))


def _is_plain(tensor: torch.Tensor, dtype: str, shape: tuple[int, ...]) -> bool:
    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or vars(tensor):
        return False
    packed = torch.empty(shape, device="meta").stride()
    return (tensor.dtype, tensor.shape, tensor.stride()) == (_torch.dtypes().get(dtype), shape, packed)
