"""Finds the weights of which a call may need only a part: merged experts, and an embedding's rows."""

import inspect
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._io.transforms import Plan, Source
from .transforms import WeightTransform

MIN_EXPERTS = 4
_MIN_EMBEDDING = 8 << 20  # a smaller one arrives in less time than a lookup's round trip

# As in stream.h.
CUT, SHARED = 2**64 - 1, 2**64 - 2


class Table(NamedTuple):
    """Weights of one module, whose first axis counts their parts."""

    module: torch.nn.Module
    transforms: list[WeightTransform]
    parts: int
    owners: dict[Source, int]
    """Each source's part, or CUT, or SHARED."""
    plans: list[list[Plan] | None]
    """For each weight that is computed: how each of its parts is."""
    is_lookup: bool = False


def find_tables(transforms: list[WeightTransform]) -> list[Table]:
    by_module: dict[torch.nn.Module, list[WeightTransform]] = {}
    for each in transforms:
        if len({(slot.module, slot.attribute) for slot in each.slots}) == 1 and not each.is_edited:
            by_module.setdefault(each.slots[0].module, []).append(each)
    found = (_embedding(module, own) or _experts(module, own) for module, own in by_module.items())
    return [each for each in found if each]


def _embedding(module: torch.nn.Module, transforms: list[WeightTransform]) -> Table | None:
    for each in transforms if isinstance(module, torch.nn.Embedding) else ():
        slot, source = each.slots[0], each.sources[0]
        has_rows = len(each.sources) == 1 and source.entry.shape == slot.tensor.shape and slot.tensor.dim() == 2
        is_large = slot.attribute == "weight" and slot.tensor.nbytes >= _MIN_EMBEDDING
        if has_rows and is_large and (each.compute is None or each.decode_rows):
            return Table(module, [each], len(slot.tensor), {source: CUT}, [None], is_lookup=True)
    return None


def _could_be_routed(module: torch.nn.Module) -> bool:
    """A convolution's weight has as many axes, but its call has one argument. So has that of some experts."""
    has_arguments = len(inspect.signature(module.forward).parameters) > 1
    return not hasattr(module, "kernel_size") and (has_arguments or "Expert" in type(module).__name__)


def _experts(module: torch.nn.Module, transforms: list[WeightTransform]) -> Table | None:
    """Only a candidate: `routing` finds out whether a call really reads few parts."""
    stacks = [each for each in transforms if each.slots[0].tensor.dim() > 2 and each.slots[0].tensor.is_contiguous()]
    if not stacks or not _could_be_routed(module):
        return None
    parts = len(max(stacks, key=WeightTransform.slot_bytes).slots[0].tensor)
    stacks = [each for each in stacks if len(each.slots[0].tensor) == parts]
    everything = sum(each.numel() for each in module.parameters())
    if parts < MIN_EXPERTS or 2 * sum(each.slots[0].tensor.numel() for each in stacks) <= everything:
        return None
    plans = [None if each.compute is None or each.is_joined else each.split() or [] for each in stacks]
    users: dict[Source, set[int]] = {}
    for transform, split in zip(stacks, plans, strict=True):
        for source, part in _uses(transform, split, parts):
            users.setdefault(source, set()).add(part)
    owners = {source: _owner(source, found, parts) for source, found in users.items()}
    sizes = [0] * parts
    for source, owner in owners.items():
        if 0 <= owner < parts:
            sizes[owner] += source.size()
    is_cut = all(owners.get(source, -1) >= 0 for each in stacks for source in each.sources)
    return Table(module, stacks, parts, owners, plans) if is_cut and len(set(sizes)) == 1 else None


def _uses(transform: WeightTransform, split: list[Plan] | None, parts: int) -> Iterator[tuple[Source, int]]:
    """Each whole source with a part that needs it, or CUT if a part needs its own index; -1 if neither is so."""
    if transform.compute is None:
        yield transform.sources[0], CUT
    elif split is None:
        offset, part_bytes = 0, transform.slots[0].tensor.nbytes // parts
        for source in transform.sources:
            part, offset = offset // part_bytes, offset + source.size()
            yield source, part if offset <= (part + 1) * part_bytes else -1
    else:
        for part, (sources, _) in enumerate(split):
            for source in sources:
                yield source._replace(at=None), part if source.at is None else CUT if source.at == part else -1


def _owner(source: Source, users: set[int], parts: int) -> int:
    if -1 in users or (CUT in users and (len(users) > 1 or source.entry.shape[0] != parts)):
        return -1
    return next(iter(users)) if len(users) == 1 else SHARED
