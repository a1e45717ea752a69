"""Streams a model that is loaded already. A weight that differs from the checkpoint's counts as an edit."""

import collections
import contextlib
from typing import TYPE_CHECKING

import torch

from ..._core.checkpoint import Checkpoint
from ..._io import matching as _matching
from ..._io.transforms import mode_independent
from ..._native import Error
from ..placeholder import Placeholder
from ..transforms import WeightTransform, lazy

if TYPE_CHECKING:
    from ..streamer import Streamer

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


def main_dtype(model: torch.nn.Module) -> torch.dtype | None:
    """The one that it was loaded in: some layers may be kept in float32, or stored in FP8."""
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for each in model.parameters():
        if each.is_floating_point() and each.element_size() > 1:
            sizes[each.dtype] += each.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def match_weights(name: str, model: torch.nn.Module, stored: torch.nn.Module) -> list[WeightTransform]:
    """`stored` is the model as its checkpoint gives it, around lazy tensors. They are read one at a time."""
    theirs = _matching.slots_of(stored)
    groups: dict[int, list[_matching.Slot]] = {}
    for slot in _matching.slots_of(model).values():
        groups.setdefault(id(slot.tensor), []).append(slot)
    transforms = []
    for slots in groups.values():
        own, other = slots[0].tensor, theirs.get(slots[0].name.replace(".base_layer.", "."))  # PEFT's wrapper
        if other and (tensor := _like(own, other.tensor)) is not None and (own.is_meta or _same(own, tensor.read())):
            sources, compute = tensor.plan(repr(slots[0].name))
            transforms.append(WeightTransform(slots, sources, compute and mode_independent(compute), is_fixed=True))
        elif other and _is_plain(own) and not own.is_meta and isinstance(other.tensor, lazy.LazyTensor):
            transforms.append(WeightTransform(slots, other.tensor.plan(repr(slots[0].name))[0], is_edited=True))
    if not any(each.slots[0].tensor.dim() > 1 and not each.is_edited for each in transforms):
        raise Error(
            f"{name!r} shares no weight with its checkpoint. Give the one that it was loaded from in source=, "
            f"with its variant=, or keep it in memory with source={{{name!r}: None}}."
        )
    return transforms


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _like(own: torch.Tensor, stored: torch.Tensor) -> lazy.LazyTensor | None:
    if not _is_plain(own) or not isinstance(stored, lazy.LazyTensor) or stored.shape != own.shape:
        return None
    layout = torch.contiguous_format if own.is_contiguous() else _LAYOUTS.get(own.dim(), torch.contiguous_format)
    result = stored.detach().to(own.dtype).contiguous(memory_format=layout)
    return result if own.is_contiguous(memory_format=layout) and isinstance(result, lazy.LazyTensor) else None


def _same(own: torch.Tensor, stored: torch.Tensor) -> bool:
    one, other = (each.detach().cpu().contiguous().view(-1).view(torch.uint8) for each in (own, stored))
    return torch.equal(one, other)


def add(
    streamer: "Streamer",
    name: str,
    model: torch.nn.Module,
    checkpoint: Checkpoint,
    transforms: list[WeightTransform],
    undo: contextlib.ExitStack,
) -> None:
    """`undo` gives the model its own tensors back."""
    for slot in _matching.slots_of(model).values():
        undo.callback(slot.put, slot.tensor)
    streamer._add(model, checkpoint, transforms, name)
    undo.callback(streamer.remove, model)
    for slot in (each.slots[0] for each in transforms if each.is_edited):
        if isinstance(placeholder := getattr(slot.module, slot.attribute), Placeholder):
            placeholder.data = slot.tensor.detach().to(streamer.device)
