"""Derives the transforms of a model that a library's own loader has built around lazy tensors."""

from typing import Any

import torch

from ..._core.checkpoint import Checkpoint
from ..._io import matching as _matching
from ..._io.matching import Slot, refuse_unscaled
from ..._io.transforms import mode_independent
from ..._io.transforms.lazy import LazyTensor as LazyTensor
from ..._io.transforms.lazy import Record, meta_like
from ..._io.transforms.lazy import state_dict as state_dict
from . import WeightTransform

_OWN_ATTRIBUTES = ("node", "shared", "_is_param")


def take_transforms(model: torch.nn.Module, checkpoint: Checkpoint) -> list[WeightTransform]:
    """Replaces each lazy tensor in the model with a meta tensor, and returns their transforms."""
    groups: dict[int, list[Slot]] = {}
    for slot in _matching.slots_of(model).values():
        if isinstance(slot.tensor, LazyTensor):
            groups.setdefault(id(slot.tensor), []).append(slot)
    transforms = [_take(slots) for slots in groups.values()]
    refuse_unscaled(checkpoint, (each.entry for transform in transforms for each in transform.sources))
    return transforms


def _take(slots: list[Slot]) -> WeightTransform:
    tensor: Any = slots[0].tensor
    sources, compute = tensor.plan(repr(slots[0].name))
    meta = meta_like(tensor)
    if isinstance(tensor, torch.nn.Parameter):
        meta = torch.nn.Parameter(meta, tensor.requires_grad)
    vars(meta).update({key: value for key, value in vars(tensor).items() if key not in _OWN_ATTRIBUTES})
    placed = [slot.put(meta) for slot in slots]
    return WeightTransform(
        placed, sources, compute and mode_independent(compute), record=Record(tensor.node), is_fixed=True
    )
