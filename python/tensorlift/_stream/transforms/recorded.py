"""Derives the transforms of a model that overrides its loading, by running `load_state_dict` on lazy tensors."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from ..._io import hooks, matching
from ..._io.matching import Slot
from ..._io.transforms import Plan
from ..._io.transforms.lazy import LazyTensor, meta_like

_UNLOADED = "a value that it has not loaded"
_CONSTANT = "a default"
_ATEN = torch.ops.aten


@dataclasses.dataclass
class _Record:
    """What has been done to one of the model's tensors."""

    aliases: "list[_Target]"  # such as its `.data`
    unloaded: object  # the node that it started with
    earlier: list[tuple[Any, str | None]] = dataclasses.field(default_factory=list)
    """The storages that views from before each copy still share, and the taint that each had then."""
    constant: torch.Tensor | None = None
    constant_node: object = None


class _Target(LazyTensor):
    """Stands for one of the model's tensors, and takes on whatever is copied to the whole of it."""

    history: _Record | None = None  # None for a part of it, or a result

    @classmethod
    def for_slot(cls, slot: Slot) -> "_Target":
        self = cls.unknown(slot.tensor, _UNLOADED)
        self.history, self._is_param = _Record([self], self.node), slot.is_parameter
        self.requires_grad_(slot.tensor.requires_grad)
        return self

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self, name = args[0], operation.overloadpacket.__name__
        if isinstance(self, _Target) and (name.endswith("_like") or name.startswith("new_")):
            return operation(
                torch.empty((), dtype=self.dtype, device="cpu").expand(self.shape), *args[1:], **kwargs or {}
            )
        record = getattr(self, "history", None)
        if record and operation is _ATEN.copy_.default:
            self._take_on(record, args[1] if args[1].shape == self.shape else args[1].expand(self.shape))
            return self
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        if record and operation in (_ATEN.detach.default, _ATEN.alias.default):
            result.history = record
            record.aliases.append(result)
        return result

    def _take_on(self, record: _Record, source: torch.Tensor) -> None:
        if isinstance(source, LazyTensor):
            if source.shared is self.shared and source.node is self.node:
                return
            new = source.cast(self.dtype)
        else:
            new, record.constant = LazyTensor.unknown(self, _CONSTANT), source.to(self.dtype, copy=True)
            record.constant_node = new.node
        record.earlier.append((self.shared, self.shared.tainted_by))
        for each in [each for each in record.aliases if each.shared is self.shared]:
            each.node, each.shared = new.node, new.shared


@contextlib.contextmanager
def _without_post_hooks(model: torch.nn.Module) -> Iterator[None]:
    saved = [(module, module._load_state_dict_post_hooks.copy()) for module in model.modules()]
    try:
        for module, _ in saved:
            module._load_state_dict_post_hooks.clear()
        yield
    finally:
        for module, own in saved:
            module._load_state_dict_post_hooks.update(own)


def record_load(
    model: torch.nn.Module, state: dict[str, torch.Tensor], strict: bool
) -> tuple[list[tuple[list[Slot], Plan]], list[str], list[str]]:
    """The plan of each group of tied slots, and the missing and the unexpected names. Post-hooks are left for later."""
    before = matching.slots_of(model)
    if not hooks.overrides_load(model) and not hooks.pre_hooks(model):  # whose purpose may be to add a prefix
        state = {new: state[old] for old, new in matching.model_names(model, state, before).items()}
    for name, value in state.items():
        if name.endswith("_extra_state") and isinstance(value, LazyTensor):
            state[name] = value.read()
    originals: dict[int, torch.Tensor] = {}  # by the id of the target
    groups = [group for group in matching.tied_groups(model, before) if any(slot.persistent for slot in group)]
    targets = [_Target.for_slot(group[0]) for group in groups]
    try:
        for group, target in zip(groups, targets, strict=True):
            originals[id(target)] = group[0].tensor
            for slot in group:
                slot.put(target)
        with _without_post_hooks(model):
            missing, unexpected = hooks.call_load(model, state, strict and hooks.overrides_load(model))
        hooks.refuse_kept_tensors(model, LazyTensor)
        after: dict[int, list[Slot]] = {}
        for slot in matching.slots_of(model).values():
            if isinstance(slot.tensor, LazyTensor):
                after.setdefault(id(slot.tensor), []).append(slot)
        taken = [(group, *_take(group[0], originals.get(key))) for key, group in after.items()]
    except BaseException:
        for slot in before.values():
            slot.put(slot.tensor)
        raise
    placed = [([slot.put(tensor) for slot in group], plan) for group, tensor, plan in taken]
    filled = {slot.name for group, plan in placed if plan for slot in group}  # any one name of a tied weight is enough
    missing, unexpected = matching.without_ignored(model, [name for name in missing if name not in filled], unexpected)
    return [(group, plan) for group, plan in placed if plan], missing, unexpected


def _take(slot: Slot, original: torch.Tensor | None) -> tuple[torch.Tensor, Plan | None]:
    """What the slot should hold now, and how to compute its values if they come from the checkpoint."""
    lazy: Any = slot.tensor

    def as_slot(tensor: torch.Tensor) -> torch.Tensor:
        return torch.nn.Parameter(tensor, lazy.requires_grad) if slot.is_parameter else tensor

    if original is not None:
        record = lazy.history
        if causes := [shared.tainted_by for shared, then in record.earlier if shared.tainted_by != then]:
            lazy.shared.tainted_by = causes[0]
        if lazy.shared.tainted_by == _UNLOADED and lazy.node is record.unloaded:
            return original, None
        if lazy.shared.tainted_by == _CONSTANT and record.constant is not None and lazy.node is record.constant_node:
            return as_slot(record.constant), None
    fits = original is not None and (original.shape, original.dtype) == (lazy.shape, lazy.dtype)
    tensor = original if original is not None and fits else as_slot(meta_like(lazy))
    return tensor, lazy.plan(repr(slot.name))
