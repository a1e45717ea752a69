"""Gives each of a model's tensors its values and its device."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import _dtensors, _dtypes, _torch
from ._matching import Slot, Weight, listed
from ._native import Entry, Error
from ._read import Request
from ._types import Device


def fill(
    model: torch.nn.Module,
    weights: list[Weight],
    device: "Device | Mapping[str, Device] | None",
    read: Callable[[list[Request]], list[Any]],
) -> None:
    """Tensors that need new memory get it only once everything has arrived."""
    weights = _shards_apart(weights)
    homes = _homes(weights, device)
    computed = _compute_buffers(model, weights)
    _refuse_meta(model, weights, homes, computed)
    _refuse_moving_shards(weights, homes)

    placed = list(zip(weights, homes, strict=True))
    stored = [(weight, _request(weight, weight.entry, home)) for weight, home in placed if weight.entry]
    parts = [_dtensors.split(request) for _, request in stored]
    tensors = iter(read([part for each in parts for part in each]))
    for (weight, request), each in zip(stored, parts, strict=True):
        arrived = [next(tensors) for _ in each]
        _install(weight, arrived[0] if request.into is None else request.into)
    for weight, home in placed:
        first = weight.slots[0]
        if not weight.entry and first.tensor.device != home:
            _install(weight, computed.get(id(first.tensor), first.tensor).detach().to(home))


def _shards_apart(weights: list[Weight]) -> list[Weight]:
    """Each DTensor as a weight of its own. Sharding unties weights, and may give them different placements."""
    apart: list[Weight] = []
    owners: dict[int, Weight] = {}
    for weight in weights:
        groups: dict[int, list[Slot]] = {}
        for slot in weight.slots:
            key = id(slot.tensor) if _dtensors.is_sharded(slot.tensor) else 0
            if key and owners.setdefault(key, weight) is not weight:
                raise Error(
                    f"the model ties {slot.name!r} to {owners[key].slots[0].name!r}, and the checkpoint gives them "
                    "different values. Untie them before sharding the model, or leave one out with rename=."
                )
            groups.setdefault(key, []).append(slot)
        apart += [Weight(slots, weight.entry, weight.untied and not key) for key, slots in groups.items()]
    return apart


def _homes(weights: list[Weight], device: "Device | Mapping[str, Device] | None") -> list[torch.device]:
    """The device that each weight ends up on: that of its longest prefix, or the one that it is on."""
    given = device if isinstance(device, Mapping) else {} if device is None else {"": device}
    resolved = {each: _torch.resolve(each) for each in set(given.values())}
    by_prefix = {prefix.removesuffix("."): resolved[each] for prefix, each in given.items()}
    homes, unused = [], by_prefix.keys() - {""}
    for weight in weights:
        prefixes = [prefix for slot in weight.slots for prefix in _prefixes(slot.name) if prefix in by_prefix]
        unused.difference_update(prefixes)
        chosen = next(iter(prefixes), "")
        homes.append(by_prefix.get(chosen, weight.slots[0].tensor.device))
    if unused:
        raise ValueError(f"no tensor of the model is under {listed(sorted(unused))}. Use the model's own names.")
    return homes


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _compute_buffers(model: torch.nn.Module, weights: list[Weight]) -> dict[int, torch.Tensor]:
    """Values for meta buffers that no checkpoint holds, such as Llama's inv_freq, by the id of the meta tensor.

    A transformers model can compute them again. The model is left as it was.
    """
    lacking: dict[torch.nn.Module, list[Slot]] = {}
    computed = {}
    for slot in (weight.slots[0] for weight in weights if not weight.entry and weight.slots[0].tensor.is_meta):
        if slot.attribute == "num_batches_tracked":  # as BatchNorm's own loading has it
            computed[id(slot.tensor)] = torch.zeros_like(slot.tensor, device="cpu")
        elif not slot.persistent:
            lacking.setdefault(slot.module, []).append(slot)
    for slots in lacking.values():
        computed |= _initialise(model, slots)
    return computed


def _initialise(model: torch.nn.Module, slots: list[Slot]) -> dict[int, torch.Tensor]:
    module = slots[0].module
    ancestors = (model.get_submodule(path) for path in (*_prefixes(slots[0].name)[1:], ""))
    initialise = next((each._init_weights for each in ancestors if hasattr(each, "_init_weights")), None)
    # Initialising would overwrite any real tensor beside the buffers.
    if not callable(initialise) or not all(each.is_meta for each in (*module.parameters(), *module.buffers())):
        return {}
    before = dict(module._buffers)
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
            blanks = {slot.attribute: torch.empty_like(slot.tensor, device="cpu") for slot in slots}
            versions = {attribute: blank._version for attribute, blank in blanks.items()}
            module._buffers.update(blanks)
            initialise(module)
        written = [slot for slot in slots if blanks[slot.attribute]._version > versions[slot.attribute]]
        return {id(slot.tensor): blanks[slot.attribute] for slot in written}
    finally:
        module._buffers.update(before)


def _refuse_meta(
    model: torch.nn.Module, weights: list[Weight], homes: list[torch.device], computed: dict[int, torch.Tensor]
) -> None:
    homeless = [weight.slots[0].name for weight, home in zip(weights, homes, strict=True) if home.type == "meta"]
    if homeless:
        raise Error(f"{listed(homeless)} would stay on the meta device. Say where they go with device=.")
    slots = [weight.slots[0] for weight in weights if not weight.entry]
    empty = [slot.name for slot in slots if slot.tensor.is_meta and id(slot.tensor) not in computed]
    for path, module in model.named_modules():
        loose = {name: value for name, value in vars(module).items() if isinstance(value, torch.Tensor)}
        empty += [f"{path}.{name}".lstrip(".") for name, value in loose.items() if value.is_meta and not value.grad_fn]
    if empty:
        raise Error(
            f"{listed(empty)} would stay on the meta device, since the checkpoint has no values for them. Give them "
            "real values first; building the model under accelerate.init_empty_weights() keeps its buffers real."
        )


def _refuse_moving_shards(weights: list[Weight], homes: list[torch.device]) -> None:
    for weight, home in zip(weights, homes, strict=True):
        name, _, _, tensor = weight.slots[0]
        if _dtensors.is_sharded(tensor) and not tensor.is_meta and tensor.device != home:
            raise ValueError(f"{name!r} is a DTensor on {tensor.device}, and cannot move to {home}. Leave device= out.")


def _request(weight: Weight, entry: Entry, home: torch.device) -> Request:
    tensor = weight.slots[0].tensor
    if tensor.device == home and not weight.untied:
        return Request(entry.name, into=tensor)
    plain = tensor.is_contiguous() and not _dtensors.is_sharded(tensor)
    if plain and tensor.dtype == _torch.dtypes()[entry.dtype]:
        return Request(entry.name, home)
    if plain and entry.dtype in _dtypes.CONVERTIBLE and tensor.dtype in _torch.CONVERTIBLE:
        return Request(entry.name, home, _torch.CONVERTIBLE[tensor.dtype])
    # This alone is allocated before the reads start.
    return Request(entry.name, into=torch.empty_like(tensor, device=home))


def _install(weight: Weight, values: torch.Tensor) -> None:
    first = weight.slots[0].tensor
    if values is first:
        for slot in weight.slots[1:]:
            _torch.writable(slot.tensor)  # another object over the same memory has a version of its own
        return
    replacement = values
    if isinstance(first, torch.nn.Parameter):
        if _dtensors.is_sharded(first):  # FSDP takes up the new one at its first use, as after load_state_dict
            replacement = torch.nn.Parameter(values, first.requires_grad)
        else:
            replacement = torch.Tensor._make_subclass(type(first), values, first.requires_grad)
        vars(replacement).update(vars(first))
    for slot in weight.slots:
        if weight.untied or not torch._has_compatible_shallow_copy_type(slot.tensor, values) or slot.tensor.is_meta:
            slot.put(replacement)
        else:
            slot.tensor.data = values  # as Module.to does, so that an optimiser still holds the right object
            slot.tensor.grad = None if slot.tensor.grad is None else slot.tensor.grad.to(values.device)
