"""Turns a model into a streamed one, and back."""

import collections
import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._core.checkpoint import Checkpoint
from .._core.read import read
from .._io import filling as _filling
from .._io import matching as _matching
from .._native import Error
from . import calls
from .block import Block, Weight, lay_out
from .edits import Values
from .overrides import Override
from .partition import Group, Partition
from .placeholder import Placeholder, convert
from .routing import Probes, Visits, homes
from .runtime import Runtime
from .tables import find_tables
from .transforms import WeightTransform
from .writes import Backoff

# Biases, norms and running statistics stay resident: they add up to little, and some buffers change.
_SMALL_PARAMETER = 16 << 10
_SMALL_BUFFER = 1 << 20

_converted = contextvars.ContextVar[frozenset[int]]("converted", default=frozenset())


def refuse_streamed(model: torch.nn.Module) -> None:
    for name, slot in _matching.slots_of(model).items():
        if isinstance(slot.tensor, Placeholder):
            raise Error(f"{name!r} is streamed already. Remove its model from the streamer first.")


def _is_streamed(transform: WeightTransform) -> bool:
    slot = transform.slots[0]
    if isinstance(slot.module, torch.nn.RNNBase):  # it keeps its weights between calls, and cuDNN repacks them
        return False
    if any(getattr(each.module, "max_norm", None) is not None for each in transform.slots):  # it rescales its rows
        return False
    if not slot.is_parameter:
        return transform.slot_bytes() >= _SMALL_BUFFER
    if transform.compute and not transform.is_edited:
        return True
    return slot.tensor.numel() > 0 and (slot.tensor.dim() > 1 or transform.slot_bytes() >= _SMALL_PARAMETER)


def _load_resident(
    model: torch.nn.Module, checkpoint: Checkpoint, transforms: list[WeightTransform], device: torch.device
) -> "list[weakref.ref[torch.Tensor]]":
    """Loads what is not streamed. Returns the parameters that it froze so that the model records no graph."""
    covered = {(slot.module, slot.attribute) for transform in transforms for slot in transform.slots}
    others: dict[int, list[_matching.Slot]] = {}
    for slot in _matching.slots_of(model).values():
        if (slot.module, slot.attribute) not in covered:
            others.setdefault(id(slot.tensor), []).append(slot)
    small = [each for each in transforms if not _is_streamed(each)]
    weights = [_matching.Weight(each.slots, each.sources[0].entry, untied=True) for each in small if not each.compute]
    weights += [_matching.Weight(slots, None) for slots in others.values()]
    with torch.inference_mode(False):
        computed = [(each.slots, each.load(checkpoint, device).clone()) for each in small if each.compute]
        _filling.fill(model, weights, device, functools.partial(read, checkpoint))
        for slots, values in computed:
            tensor = torch.nn.Parameter(values, slots[0].tensor.requires_grad) if slots[0].is_parameter else values
            for slot in slots:
                slot.put(tensor)
    loaded = (getattr(slot.module, slot.attribute) for each in small for slot in each.slots)
    return [weakref.ref(tensor.requires_grad_(False)) for tensor in loaded if tensor.requires_grad]


def _put(weight: Weight, tensor: torch.Tensor, instead_of: type) -> None:
    for table, attribute, _ in weight.tables():
        if isinstance(table.get(attribute), instead_of):
            table[attribute] = tensor


def _converted_alike(module: torch.nn.Module, recurse: bool) -> Iterator[torch.nn.Module]:
    """Stops at a class with its own `_apply`, which may convert otherwise, as to stay in float32."""
    if type(module)._apply is torch.nn.Module._apply:
        yield module
        for child in module.children() if recurse else ():
            yield from _converted_alike(child, recurse)


class _Apply(Override):
    """Behind .to(), .half() and so on. It converts all of the module's placeholders or none, and reads no weight."""

    name = "_apply"

    def __call__(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        module = self.module()
        done = _converted.get()
        if id(module) not in done:  # else a parent has done it
            modules = list(_converted_alike(module, recurse))
            tensors = {id(each): each for one in modules for each in (*one.parameters(False), *one.buffers(False))}
            convert([each for each in tensors.values() if isinstance(each, Placeholder)], function)
            done = frozenset(map(id, modules))
        token = _converted.set(done)
        try:
            return self.original()(function) if recurse else self.original()(function, recurse)
        finally:
            _converted.reset(token)


class _LoadStateDict(Override):
    """Tries the streamed weights first, so as to refuse before anything has changed."""

    name = "load_state_dict"

    def __call__(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        assign = args[1] if len(args) > 1 else kwargs.get("assign")
        with contextlib.ExitStack() as trial:
            for name, slot in _matching.slots_of(self.module()).items():
                ours, new = slot.tensor, state_dict.get(name)
                if assign or not isinstance(ours, Placeholder) or ours.streamed.edited is not None:
                    continue
                if isinstance(new, torch.Tensor) and new.shape == ours.shape:
                    trial.callback(ours.streamed.revert, ours.streamed.dtypes)
                    ours.copy_(new.detach())
        return self.original()(state_dict, *args, **kwargs)


class _SaveToStateDict(Override):
    name = "_save_to_state_dict"

    def __call__(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.original()(destination, prefix, keep_vars)
        module = self.module()
        for name in () if keep_vars else (*module._parameters, *module._buffers):
            if isinstance(entry := destination.get(prefix + name), Placeholder):
                entry.in_state_dict = True


class StreamedModel:
    """A model's blocks. They leave the streamer when the last of them is dropped."""

    def __init__(
        self,
        runtime: Runtime,
        model: torch.nn.Module,
        checkpoint: Checkpoint,
        transforms: list[WeightTransform],
        name: str,
    ) -> None:
        """Changes nothing if it fails."""
        refuse_streamed(model)
        self.blocks: list[Block] = []
        self._runtime, self._membership = runtime, _Membership()
        streamed = [each for each in transforms if _is_streamed(each)]
        transforms = [each for each in transforms if not each.is_edited or _is_streamed(each)]
        try:
            groups = runtime.locked(lambda: self._register(model, checkpoint, streamed, name) if streamed else [])
            self._frozen = _load_resident(model, checkpoint, transforms, runtime.device)
        except BaseException:
            self._unregister()
            raise
        for group, block in zip(groups, self.blocks, strict=True):
            _install(group, block)
        _LoadStateDict.install(model)
        for module in model.modules():
            _Apply.install(module)

    def _register(
        self, model: torch.nn.Module, checkpoint: Checkpoint, transforms: list[WeightTransform], name: str
    ) -> list[Group]:
        tables = find_tables(transforms)
        for budget in (self._runtime.native.describe()["budget"]["vram"], 0):  # 0 gives the smallest blocks
            groups = Partition(model, transforms, tables, budget).groups()
            layouts = [lay_out(group) for group in groups]
            try:
                first = self._runtime.add(self._membership, name, checkpoint.handle, [each for _, each in layouts])
                break
            except ValueError:
                if not budget:
                    raise
        probes, visits = Probes(), collections.defaultdict[type, Visits](Visits)
        places = homes(model, {each.module for each in tables if not each.is_lookup}) if tables else {}
        uses = collections.defaultdict[object, Backoff](Backoff)
        for number, (group, (weights, _)) in enumerate(zip(groups, layouts, strict=True), first):
            self.blocks.append(block := Block(self._runtime, number, group.name, weights, self._membership))
            if group.table:
                block.parts, block.is_lookup, block.probes = group.table.parts, group.table.is_lookup, probes
                block.home = places.get(group.table.module)
            elif group.member:
                block.lease.uses = uses[group.member[0]]  # or thousands of experts would take long to settle
                block.is_sparse = functools.partial(visits[type(group.owners[0])].is_sparse, *group.member)
        return groups

    def _unregister(self) -> None:
        for block in self.blocks:
            block.lease.removed = True
        self._runtime.drop(self._membership)

    def detach(self, model: torch.nn.Module) -> None:
        """Puts the streamed weights back on the meta device."""
        self._unregister()
        for reference in self._frozen:
            if (parameter := reference()) is not None:
                parameter.requires_grad_()
        on_meta: dict[Values, torch.Tensor] = {}
        for module in model.modules():
            calls.detach(module)
            tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
            for table in tables:
                for attribute, found in list(table.items()):
                    if isinstance(found, Placeholder) and found.streamed.block.membership is self._membership:
                        table[attribute] = on_meta.setdefault(found.streamed, _on_meta(found))
                        _put(found.weight, table[attribute], Placeholder)


class _Membership:
    """A model stays in the streamer while this object is referenced."""


def _on_meta(placeholder: Placeholder) -> torch.Tensor:
    tensor = torch.empty_strided(placeholder.shape, placeholder.stride(), dtype=placeholder.dtype, device="meta")
    trainable = placeholder.weight.trainable
    return torch.nn.Parameter(tensor, trainable) if isinstance(placeholder, torch.nn.Parameter) else tensor


def _install(group: Group, block: Block) -> None:
    for index, transform in enumerate(group.transforms):
        like = transform.slots[0].tensor
        placeholder = Placeholder(Values(block, index, like))
        vars(placeholder).update(vars(like) | vars(placeholder))
        placeholder._is_param = isinstance(like, torch.nn.Parameter)
        _put(block.weights[index], placeholder, torch.Tensor)
        for slot in transform.slots:
            _SaveToStateDict.install(slot.module)
    for module in group.owners:
        calls.attach(module, block)
