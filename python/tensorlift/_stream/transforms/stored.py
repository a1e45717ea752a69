"""Derives any module's transforms by matching names."""

import functools
from typing import NamedTuple

import torch

from ..._core.checkpoint import Checkpoint
from ..._core.types import Rename
from ..._io import conversion, hooks, matching
from ..._io.matching import Slot
from ..._io.transforms import Compute, Plan, mode_independent
from ..._io.transforms.lazy import LazyTensor, Record
from ..._io.transforms.stored import StoredWeight, for_conv1d, stored_weights
from ..._native import Entry, Error
from . import WeightTransform
from .recorded import record_load


class Matched(NamedTuple):
    transforms: list[WeightTransform]
    """One for each group of tied slots that the checkpoint has, in the model's order."""
    missing: list[str]
    unexpected: list[str]


def match_transforms(model: torch.nn.Module, checkpoint: Checkpoint, rename: Rename, strict: bool) -> Matched:
    """Only hooks and overrides change the model."""
    names = checkpoint.of_model(rename, matching.slots_of(model) if checkpoint.wrapper else ())
    offered = stored_weights(
        checkpoint, names, [getattr(model, "config", None)], matching.names_with_slots(model, names)
    )
    hooks.refuse_for_streaming(model)
    offered |= for_conv1d(model, offered)
    matched = (_by_own_loader if hooks.has_overrides(model) else _by_name)(model, checkpoint, offered, strict)
    matching.refuse_unscaled(checkpoint, (each.entry for one in matched.transforms for each in one.sources))
    return matched


def _by_own_loader(
    model: torch.nn.Module, checkpoint: Checkpoint, offered: dict[str, StoredWeight], strict: bool
) -> Matched:
    state: dict[str, torch.Tensor] = {name: LazyTensor.of(checkpoint, weight) for name, weight in offered.items()}
    plans, missing, unexpected = record_load(model, state, strict)
    if not hooks.overrides_load(model):
        matching.Strictness(strict, strict).check(missing, unexpected)
    return Matched([_transform(slots, plan, any_layout=True) for slots, plan in plans], missing, unexpected)


def _by_name(model: torch.nn.Module, checkpoint: Checkpoint, offered: dict[str, StoredWeight], strict: bool) -> Matched:
    weights = {weight.entry.name: weight for weight in offered.values()}
    converted = conversion.convert(model, checkpoint, offered, streaming=True)

    def shape_of(entry: Entry) -> tuple[int, ...]:
        return entry.shape if entry.name in converted.derived else weights[entry.name].shape

    def transform(entry: Entry, slots: list[Slot]) -> WeightTransform:
        slot, tensor = slots[0], converted.derived.get(entry.name)
        if tensor is None:
            if slot.tensor.dim() < 3 and not weights[entry.name].is_blocks:
                return _transform(slots, weights[entry.name].plan(slot.tensor.dtype))
            tensor = LazyTensor.of(checkpoint, weights[entry.name])
        if not isinstance(tensor, LazyTensor):
            raise Error(f"the model's loader makes up {slot.name!r}, which streaming would pass over. Use load_into.")
        cast = tensor.cast(slot.tensor.dtype)
        made = _transform(slots, cast.plan(repr(slot.name)), any_layout=not tensor.is_contiguous())
        return made._replace(record=Record(cast.node))

    match = matching.match(model, checkpoint, converted, strict, shape_of)
    result = [transform(each.entry, each.slots) for each in match.weights if each.entry]
    return Matched(result, match.missing, match.unexpected)


def _transform(slots: list[Slot], plan: Plan, any_layout: bool = False) -> WeightTransform:
    tensor = slots[0].tensor
    sources, compute = plan
    if not tensor.is_contiguous() or (any_layout and compute):  # a kernel is chosen by the layout
        compute = functools.partial(_strided, tensor.stride(), compute)
    return WeightTransform(slots, sources, compute and mode_independent(compute), is_fixed=True)


def _strided(strides: tuple[int, ...], compute: Compute | None, *data: torch.Tensor) -> torch.Tensor:
    values = compute(*data) if compute else data[0]
    return values if values.stride() == strides else values.new_empty_strided(values.shape, strides).copy_(values)
