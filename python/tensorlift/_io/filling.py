"""Gives each of a model's tensors its values and its device."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._core import dtypes
from .._core import torch_framework as _torch
from .._core.read import Request
from .._core.types import Placement
from .._native import Entry, Error
from . import dtensors
from .matching import Slot, Weight, format_names, is_boxed_scalar, slots_of


def fill(
    model: torch.nn.Module, weights: list[Weight], device: Placement, read: Callable[[list[Request]], list[Any]]
) -> None:
    """Tensors that need new memory get it only once everything has arrived."""
    placed, computed = _plan(model, weights, device)
    stored = [(weight, _request(weight, weight.entry, target)) for weight, target in placed if weight.entry]
    parts = [dtensors.split(request) for _, request in stored]
    tensors = iter(read([part for each in parts for part in each]))
    for (weight, request), each in zip(stored, parts, strict=True):
        arrived = [next(tensors) for _ in each]
        _install(weight, arrived[0] if request.into is None else request.into)
    for weight, target in placed:
        first = weight.slots[0]
        if not weight.entry and first.tensor.device != target:
            _install(weight, computed.get(id(first.tensor), first.tensor).detach().to(target))


@contextlib.contextmanager
def allocated(
    model: torch.nn.Module, groups: list[list[Slot]], device: Placement, may_be_filled: Callable[[Slot], bool]
) -> Iterator[None]:
    """Puts each tensor on its device, for a block that writes to them.

    Meta tensors get memory for that. If the block fails, or skips one, they are all meta tensors again.
    """
    wanted = {id(slot.tensor) for group in groups if any(map(may_be_filled, group)) for slot in group}
    weights = [Weight(group, None) for group in groups]
    placed, computed = _plan(model, weights, device, slots_of(model), wanted, may_be_filled)
    buffers: list[tuple[Weight, torch.Tensor, tuple[int, int]]] = []
    try:
        for weight, target in placed:
            _, module, attribute, tensor = weight.slots[0]
            if id(tensor) in computed or not tensor.is_meta:
                if tensor.device != target:
                    _install(weight, computed.get(id(tensor), tensor).detach().to(target))
                continue
            with torch.inference_mode(False):  # where writes are counted
                _install(weight, torch.empty_like(tensor, device=target))
            buffer = getattr(module, attribute)
            buffers.append((weight, buffer, _write_state(buffer)))
        yield
        _refuse_empty(
            [
                slot.name
                for weight, buffer, state in buffers
                if _write_state(buffer) == state
                for slot in _slots_holding(weight, buffer)
            ]
        )
    except BaseException:
        for weight, buffer, _ in buffers:
            for slot in _slots_holding(weight, buffer):
                slot.put(slot.tensor)
        raise


def _slots_holding(weight: Weight, tensor: torch.Tensor) -> list[Slot]:
    return [slot for slot in weight.slots if getattr(slot.module, slot.attribute, None) is tensor]


def _write_state(tensor: torch.Tensor) -> tuple[int, int]:
    """Changes when the tensor is written to, or gets other memory."""
    return tensor._version, 0 if _torch.is_wrapper(tensor) else tensor.data_ptr()


def _untie_dtensors(weights: list[Weight]) -> list[Weight]:
    """Each DTensor as a weight of its own. Sharding unties weights, and may give them different placements."""
    result: list[Weight] = []
    owners: dict[int, Weight] = {}
    for weight in weights:
        groups: dict[int, list[Slot]] = {}
        for slot in weight.slots:
            key = id(slot.tensor) if dtensors.is_sharded(slot.tensor) else 0
            if key and owners.setdefault(key, weight) is not weight:
                raise Error(
                    f"the model ties {slot.name!r} to {owners[key].slots[0].name!r}, and the checkpoint gives them "
                    "different values. Untie them before sharding the model, or leave one out with rename=."
                )
            groups.setdefault(key, []).append(slot)
        result += [Weight(slots, weight.entry, weight.untied and not key) for key, slots in groups.items()]
    return result


def _target_devices(weights: list[Weight], device: Placement, names: Iterable[str]) -> list[torch.device]:
    """The device that each weight ends up on: that of its longest prefix, or the one that it is on.

    A prefix must fit some weight, or one of `names`.
    """
    if device is None:
        return [weight.slots[0].tensor.device for weight in weights]
    given = device if isinstance(device, Mapping) else {"": device}
    resolved = {each: _torch.resolve(each) for each in set(given.values())}
    by_prefix = {prefix.removesuffix("."): resolved[each] for prefix, each in given.items()}
    devices, unused = [], by_prefix.keys() - {"", *(prefix for name in names for prefix in prefixes(name))}
    for weight in weights:
        found = [prefix for slot in weight.slots for prefix in prefixes(slot.name) if prefix in by_prefix]
        unused.difference_update(found)
        chosen = next(iter(found), "")
        devices.append(by_prefix.get(chosen, weight.slots[0].tensor.device))
    if unused:
        raise ValueError(f"no tensor of the model is under {format_names(sorted(unused))}. Use the model's own names.")
    return devices


def prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _compute_buffers(model: torch.nn.Module, weights: list[Weight]) -> dict[int, torch.Tensor]:
    """Values for meta tensors that no checkpoint holds, such as Llama's inv_freq, by the id of the meta tensor.

    A transformers model computes them again when it initialises their module, or one above. It is left as it was.
    """
    pending: dict[str, list[Slot]] = {}
    computed = {}
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()  # such as Marian's sinusoids
    for slot in (weight.slots[0] for weight in weights if not weight.entry and weight.slots[0].tensor.is_meta):
        if slot.attribute == "num_batches_tracked":  # as BatchNorm's own loading does
            computed[id(slot.tensor)] = torch.zeros_like(slot.tensor, device="cpu")
        elif not slot.persistent or (slot.name in unsaved and not dtensors.is_sharded(slot.tensor)):
            pending.setdefault(slot.name.rpartition(".")[0], []).append(slot)
    while pending:
        level, pending = pending, {}
        for path, slots in level.items():
            computed |= _initialise(model, path, slots)
            if path and (rest := [slot for slot in slots if id(slot.tensor) not in computed]):
                pending.setdefault(path.rpartition(".")[0], []).extend(rest)
    return computed


def _initialise(model: torch.nn.Module, path: str, slots: list[Slot]) -> dict[int, torch.Tensor]:
    module = model.get_submodule(path)
    ancestors = (model.get_submodule(each) for each in (*prefixes(path), ""))
    initialise = next((each._init_weights for each in ancestors if hasattr(each, "_init_weights")), None)
    if not callable(initialise):
        return {}
    before = slots_of(module).values()
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
            for slot in before:  # or initialising would overwrite the real ones
                slot.put(torch.empty(slot.tensor.shape, dtype=slot.tensor.dtype, device="meta"))
            blanks = [slot.put(torch.empty_like(slot.tensor, device="cpu")).tensor for slot in slots]
            versions = [blank._version for blank in blanks]
            initialise(module)
        written = zip(slots, blanks, versions, strict=True)
        return {id(slot.tensor): blank for slot, blank, version in written if blank._version > version}
    finally:
        for slot in before:
            slot.put(slot.tensor)


def _plan(
    model: torch.nn.Module,
    weights: list[Weight],
    device: Placement,
    names: Iterable[str] = (),
    wanted: Collection[int] = (),
    may_be_filled: Callable[[Slot], bool] = lambda _: False,
) -> tuple[list[tuple[Weight, torch.device]], dict[int, torch.Tensor]]:
    """Each weight with its device, and the computed buffers. Refuses what would stay meta, and moving a DTensor."""
    weights = _untie_dtensors(weights)
    placed = list(zip(weights, _target_devices(weights, device, names), strict=True))
    computed = _compute_buffers(model, weights)
    if unplaced := [weight.slots[0].name for weight, target in placed if target.type == "meta"]:
        raise Error(f"{format_names(unplaced)} would stay on the meta device. Say where they go with device=.")
    slots, covered = [weight.slots[0] for weight in weights if not weight.entry], {*computed, *wanted}
    empty = [slot.name for slot in slots if slot.tensor.is_meta and id(slot.tensor) not in covered]
    for path, module in model.named_modules():
        plain = _plain_tensors(module)
        others = (Slot(f"{path}.{name}".lstrip("."), module, name, value) for name, value in plain.items())
        empty += [
            each.name for each in others if each.tensor.is_meta and not (each.tensor.grad_fn or may_be_filled(each))
        ]
    _refuse_empty(empty)
    for weight, target in placed:
        name, _, _, tensor = weight.slots[0]
        if dtensors.is_sharded(tensor) and not tensor.is_meta and tensor.device != target:
            raise ValueError(
                f"{name!r} is a DTensor on {tensor.device}, and cannot move to {target}. Leave device= out."
            )
    return placed, computed


def _plain_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The tensor attributes, other than parameters and buffers, whose values the module needs."""
    norms = (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm | SpectralNorm))
    recomputed = {hook.name for hook in norms}
    plain = {name: each for name, each in vars(module).items() if isinstance(each, torch.Tensor)}
    if type(module).__module__.startswith("transformers."):  # from_pretrained too leaves Mimi's unused paddings empty
        plain = {name: each for name, each in plain.items() if each.dim() or each.is_floating_point()}
    return {name: each for name, each in plain.items() if name not in recomputed}


def _refuse_empty(empty: list[str]) -> None:
    if empty:
        raise Error(
            f"{format_names(empty)} would stay on the meta device, since the checkpoint has no values for them. Give "
            "them real values first; building the model under accelerate.init_empty_weights() keeps its buffers real."
        )


def _request(weight: Weight, entry: Entry, target: torch.device) -> Request:
    tensor = weight.slots[0].tensor
    if is_boxed_scalar(entry, tensor):
        in_place = tensor.device == target and not weight.untied
        return Request(entry.name, slice=0, into=tensor if in_place else torch.empty_like(tensor, device=target))
    if tensor.device == target and not weight.untied:
        return Request(entry.name, into=tensor)
    plain = tensor.is_contiguous() and not dtensors.is_sharded(tensor)
    if plain and tensor.dtype == _torch.dtypes()[entry.dtype]:
        return Request(entry.name, target)
    if plain and entry.dtype in dtypes.CONVERTIBLE and tensor.dtype in _torch.CONVERTIBLE:
        return Request(entry.name, target, _torch.CONVERTIBLE[tensor.dtype])
    # This alone is allocated before the reads start.
    return Request(entry.name, into=torch.empty_like(tensor, device=target))


def _install(weight: Weight, values: torch.Tensor) -> None:
    first = weight.slots[0].tensor
    if values is first:
        for slot in weight.slots[1:]:
            _torch.writable(slot.tensor)  # another object over the same memory has a version of its own
        return
    replacement = values
    if isinstance(first, torch.nn.Parameter):
        if dtensors.is_sharded(first):  # FSDP adopts the new one at its first use, as after load_state_dict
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
