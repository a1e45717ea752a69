"""`load_into` for a model that runs custom code in `load_state_dict`.

It visits the modules as `load_state_dict` does, and calls the same methods and hooks in the same order. Tensors that
no such code has asked for are queued, and filled in place just before the next of that code runs.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys
from torch.nn.parameter import is_lazy

from .._core import read as _read
from .._core import torch_framework as _torch
from .._core.read import Request
from .._core.types import Placement, Quantized
from .._native import Entry, Error
from . import dtensors, filling, matching
from . import hooks as _hooks
from .conversion import Converted
from .distributed import OpenSource
from .hooks import LazyState
from .matching import Match, Slot, Strictness, Weight


def load(
    model: torch.nn.Module, source: OpenSource, converted: Converted, strict: bool, device: Placement, io: str | None
) -> tuple[list[str], list[str]]:
    """Returns the missing and the unexpected names."""
    checkpoint, stored = source.checkpoint, converted.entries
    slots = matching.slots_of(model)
    # A hook on the model as a whole gets the names as they are, since adding a prefix may be its purpose.
    keeps_names = _hooks.overrides_load(model) or bool(_hooks.pre_hooks(model))
    names = {name: name for name in stored} if keeps_names else matching.with_base_prefix(model, stored, slots)
    entries = {new: stored[old] for old, new in names.items()}
    offered = {new: entries[old] for old, new in matching.with_wrapper_levels(model, entries).items()}
    groups = _tied_groups(model)
    values_hooked, names_hooked = _hook_coverage(model)
    _check(model, converted, offered, groups, Strictness(strict, strict), values_hooked, names_hooked)

    loader = _Loader(source, converted, io)

    def may_be_filled(slot: Slot) -> bool:
        return names_hooked(slot.name) or (slot.persistent and slot.name in offered)

    with filling.allocated(model, groups, device, may_be_filled):
        if source.comm:  # ranks whose models have no hooks compare their tied weights now
            matching.match_shared(source.comm, checkpoint, lambda same: Match([], [], []))
        state = LazyState.of(entries.items(), loader.read)
        if _hooks.overrides_load(model):
            loader.call_override(model, state, strict)
        else:
            loader.visit(model, state, "")
            loader.resolve_ties(model, groups)
        if loader.errors:
            raise Error(f"the checkpoint does not fit the model. {' '.join(loader.errors)}")
        missing, unexpected = matching.without_ignored(model, loader.missing, loader.unexpected)
        if not _hooks.overrides_load(model):
            Strictness(strict, strict).check(missing, unexpected)
        converted.refuse_unscaled(list(loader.used), _kept_in_stored_dtype(offered, slots))
        loader.finish()
    # Hooks may have made tensors of their own, or left some without values.
    filling.fill(model, [Weight(group, None) for group in _tied_groups(model)], device, lambda _: [])
    return missing, unexpected


def _tied_groups(model: torch.nn.Module) -> list[list[Slot]]:
    slots = matching.slots_of(model).items()
    return matching.tied_groups(model, {name: slot for name, slot in slots if not is_lazy(slot.tensor)})


def _hook_coverage(model: torch.nn.Module) -> tuple[Callable[[str], bool], Callable[[str], bool]]:
    """Two tests of a name: whether custom code may change its value, and whether it may allow it to be unmatched."""
    modules = dict(model.named_modules(remove_duplicate=False))
    values = {path for path, module in modules.items() if _hooks.sees_values(module)}
    values |= {""} if _hooks.overrides_load(model) else set()
    names = values | {path for path, module in modules.items() if _hooks.post_hooks(module)}

    def under(paths: set[str]) -> Callable[[str], bool]:
        return lambda name: "" in paths or not paths.isdisjoint(filling.prefixes(name))

    return under(values), under(names)


def _check(
    model: torch.nn.Module,
    converted: Converted,
    offered: dict[str, Entry],
    groups: list[list[Slot]],
    strictness: Strictness,
    values_hooked: Callable[[str], bool],
    names_hooked: Callable[[str], bool],
) -> None:
    """Refuses, before anything is written, what no hook can correct."""
    slots = {slot.name: slot for group in groups for slot in group if slot.persistent}
    unfilled = [group for group in groups if not any(s.name in offered or names_hooked(s.name) for s in group)]
    missing = [slot.name for group in unfilled for slot in group if slot.persistent]
    unexpected = [name for name in offered if name not in slots and not names_hooked(name)]
    strictness.check(*matching.without_ignored(model, missing, unexpected))
    matching.check_fit({n: entry for n, entry in offered.items() if n in slots and not values_hooked(n)}, slots)
    used = [entry for name, entry in offered.items() if name in slots or values_hooked(name)]
    converted.refuse_unscaled(used, _kept_in_stored_dtype(offered, slots))


def _kept_in_stored_dtype(offered: dict[str, Entry], slots: dict[str, Slot]) -> set[str]:
    dtypes = _torch.dtypes()
    pairs = ((entry, slots.get(name)) for name, entry in offered.items())
    return {entry.name for entry, slot in pairs if slot is None or slot.tensor.dtype == dtypes.get(entry.dtype)}


class _Loader:
    def __init__(self, source: OpenSource, converted: Converted, io: str | None) -> None:
        self._source, self._converted = source, converted
        self._read_alone = functools.partial(_read.read, source.checkpoint, io=io)
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.errors: list[str] = []
        self.used: set[Entry] = set()
        self._queue: dict[object, Request] = {}  # of tied tensors the last counts, as in PyTorch
        self._queued: dict[str, Entry] = {}
        self._deferred_hooks: list[tuple[Any, torch.nn.Module]] = []

    def read(self, entries: list[Entry]) -> list[torch.Tensor]:
        """On the CPU, and by this rank alone: the others' hooks may ask for something else."""
        self.used.update(entries)
        tensors = self._converted.read(self._read_alone, [Request(entry.name) for entry in entries])
        for entry, tensor in zip(entries, tensors, strict=True):
            if isinstance(tensor, Quantized):
                raise Error(f"{entry.name!r} is quantised as {entry.dtype}. Use an unquantised checkpoint.")
        return tensors

    def call_override(self, model: torch.nn.Module, state: LazyState, strict: bool) -> None:
        _distribute(state, {name: slot.tensor for name, slot in matching.slots_of(model).items()})
        missing, unexpected = _hooks.call_load(model, dict(state.items()), strict)
        self.missing += missing
        self.unexpected += unexpected

    def visit(self, module: torch.nn.Module, state: LazyState, prefix: str) -> None:
        inner = _hooks.inner_name(module)
        if inner and not _hooks.sees_values(module):
            names = matching.with_wrapper_levels(module, [key.removeprefix(prefix) for key in state], deep=False)
            state = LazyState.of(((prefix + new, state.raw(prefix + old)) for old, new in names.items()), self.read)
            if inner == "_orig_mod":  # a checkpoint wrapper's hook would add its level again, and it holds no tensor
                self._load_own(module, state, prefix)
        else:
            self._load_own(module, state, prefix)

        children: dict[str, list[tuple[str, Any]]] = {}
        for key in state:
            child, dot, _ = key[len(prefix) :].partition(".")
            if dot and key.startswith(prefix):
                children.setdefault(child, []).append((key, state.raw(key)))
        for name, each in module._modules.items():
            if each is not None:
                self.visit(each, LazyState.of(children.pop(name, ()), self.read), f"{prefix}{name}.")

        hooks = module._load_state_dict_post_hooks.values()
        if not _hooks.post_hooks(module):
            self._deferred_hooks += [(hook, module) for hook in hooks]
            return
        self._flush()
        for hook in list(hooks):
            if hook(module, _IncompatibleKeys(self.missing, self.unexpected)) is not None:
                raise AssertionError("a load_state_dict post-hook must return None, and change the keys in place")

    def _load_own(self, module: torch.nn.Module, state: LazyState, prefix: str) -> None:
        slots = [slot for slot in matching.own_slots(module, prefix) if slot.persistent and slot.name in state]
        if _hooks.sees_values(module) or not all(_engine_can_fill(state.raw(slot.name), slot.tensor) for slot in slots):
            self._flush()
            state.fetch(slot.name for slot in slots)
            _distribute(state, {slot.name: slot.tensor for slot in slots})
            mode = torch.is_inference_mode_enabled()
        else:
            for slot in slots:
                self._enqueue(slot, state.raw(slot.name))
                state[slot.name] = slot.tensor  # so that PyTorch copies nothing, and still accounts for the names
            mode = torch.is_inference_mode_enabled() or any(slot.tensor.is_inference() for slot in slots)
        with torch.inference_mode() if mode else contextlib.nullcontext():
            module._load_from_state_dict(state, prefix, {}, True, self.missing, self.unexpected, self.errors)

    def _enqueue(self, slot: Slot, entry: Entry) -> None:
        self.used.add(entry)
        self._queued[slot.name] = entry
        self._queue[matching.identity(slot.tensor)] = Request(entry.name, into=slot.tensor)

    def resolve_ties(self, model: torch.nn.Module, groups: list[list[Slot]]) -> None:
        """Any one name of a tied weight is enough, even where sharding has broken the tie."""
        slots, missing, resolved = matching.slots_of(model), set(self.missing), set()
        for group in groups:
            current = [slots[slot.name] for slot in group if slot.name in slots and slot.persistent]
            given = next((slot for slot in current if slot.name not in missing), None)
            if given is None:
                continue
            for slot in (slot for slot in current if slot.name in missing):
                if matching.identity(slot.tensor) != matching.identity(given.tensor):
                    if given.name not in self._queued:
                        continue
                    self._enqueue(slot, self._queued[given.name])
                resolved.add(slot.name)
        self.missing = [name for name in self.missing if name not in resolved]

    def _flush(self) -> None:
        if self._queue:
            requests, self._queue = self._queue.values(), {}
            parts = [part for request in requests for part in dtensors.split(request)]
            self._converted.read(self._source.read_step, parts)

    def finish(self) -> None:
        self._flush()
        self._source.serve_other_ranks()
        for hook, module in self._deferred_hooks:
            hook(module, _IncompatibleKeys(self.missing, self.unexpected))


def _engine_can_fill(value: object, tensor: torch.Tensor) -> bool:
    """Whether the engine can fill the tensor from an unread value."""
    if not isinstance(value, Entry) or tensor.is_meta or tensor.layout != torch.strided or value.dtype == "F4":
        return False
    if _torch.is_wrapper(dtensors.local(tensor)):
        return False
    return _read.shape_in(_torch, value.dtype, value.shape) == tuple(tensor.shape)


def _distribute(state: LazyState, tensors: dict[str, torch.Tensor]) -> None:
    """PyTorch copies into a DTensor only from another."""
    for name, tensor in tensors.items():
        if dtensors.is_sharded(tensor) and name in state and not dtensors.is_sharded(value := state[name]):
            state[name] = dtensors.shard_like(tensor, name, value) if value.shape == tensor.shape else value
