"""Turns a model into a streamed one, and back."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _filling, _matching
from .._checkpoint import Checkpoint
from .._native import Error
from .._read import read
from .._recipes import Recipe
from . import calls
from .block import Block, Weight, lay_out
from .partition import Group, partition
from .placeholder import Placeholder
from .session import Session
from .sizes import slot_bytes

# Biases, norms and running statistics are simply loaded: they add up to little, and some buffers change.
_SMALL_PARAMETER = 16 << 10
_SMALL_BUFFER = 1 << 20


def refuse_streamed(model: torch.nn.Module) -> None:
    for name, slot in _matching.slots_of(model).items():
        if isinstance(slot.tensor, Placeholder):
            raise Error(f"{name!r} is streamed already. Remove its model from the streamer first.")


def _is_streamed(recipe: Recipe) -> bool:
    slot = recipe.slots[0]
    if recipe.make:
        return True
    if slot.attribute in slot.module._parameters:
        return slot.tensor.numel() > 0 and (slot.tensor.dim() > 1 or slot_bytes(recipe) >= _SMALL_PARAMETER)
    return slot_bytes(recipe) >= _SMALL_BUFFER


def _load_the_rest(model: torch.nn.Module, checkpoint: Checkpoint, recipes: list[Recipe], device: torch.device) -> None:
    covered = {(slot.module, slot.attribute) for recipe in recipes for slot in recipe.slots}
    others: dict[int, list[_matching.Slot]] = {}
    for slot in _matching.slots_of(model).values():
        if (slot.module, slot.attribute) not in covered:
            others.setdefault(id(slot.tensor), []).append(slot)
    small = [each for each in recipes if not _is_streamed(each)]
    weights = [_matching.Weight(each.slots, each.ingredients[0].entry, untied=True) for each in small]
    weights += [_matching.Weight(slots, None) for slots in others.values()]
    with torch.inference_mode(False):
        _filling.fill(model, weights, device, functools.partial(read, checkpoint))
    for slot in (slot for each in small for slot in each.slots):
        getattr(slot.module, slot.attribute).requires_grad_(False)


def _put(weight: Weight, tensor: torch.Tensor, instead_of: type) -> None:
    for reference, attribute, is_parameter in weight.places:
        module = reference()
        table: dict[str, Any] = {} if module is None else module._parameters if is_parameter else module._buffers
        if isinstance(table.get(attribute), instead_of):
            table[attribute] = tensor


class _MoveGuard:
    """Stands for a model's `_apply`, to refuse `.to()` and its like before they have moved any tensor."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)

    def __call__(self, function: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        model = self._model()
        assert model is not None
        kinds = {each.dtype: each for each in model.parameters() if isinstance(each, Placeholder)}
        for placeholder in kinds.values():
            probe = torch.empty(0, dtype=placeholder.dtype, device=placeholder.device)
            moved = function(probe)
            if (moved.dtype, moved.device) != (probe.dtype, probe.device):
                placeholder._refuse("move or convert")
        return type(model)._apply(model, function, *args, **kwargs)  # type: ignore[no-untyped-call]

    def __reduce__(self) -> tuple[Any, ...]:
        return _MoveGuard, (self._model(),)


class StreamedModel:
    """A model's blocks. They leave the streamer when the last of them is dropped."""

    def __init__(
        self,
        session: Session,
        model: torch.nn.Module,
        checkpoint: Checkpoint,
        recipes: list[Recipe],
        name: str,
        budget: int,
    ) -> None:
        """Changes nothing if it fails."""
        refuse_streamed(model)
        self.blocks: list[Block] = []
        self._membership: _Membership | None = None
        streamed = [each for each in recipes if _is_streamed(each)]
        with session.turn():
            groups = self._join(session, model, checkpoint, streamed, name, budget) if streamed else []
        try:
            _load_the_rest(model, checkpoint, recipes, session.device)
        except BaseException:
            self._leave()
            raise
        for group, block in zip(groups, self.blocks, strict=True):
            _install(group, block)
        vars(model)["_apply"] = _MoveGuard(model)

    def _join(
        self,
        session: Session,
        model: torch.nn.Module,
        checkpoint: Checkpoint,
        recipes: list[Recipe],
        name: str,
        budget: int,
    ) -> list[Group]:
        groups = partition(model, recipes, budget)
        layouts = [lay_out(group) for group in groups]
        try:
            first = session.native.add(name, checkpoint.handle, [description for _, description in layouts])
        except ValueError:
            if not budget:
                raise
            return self._join(session, model, checkpoint, recipes, name, 0)  # the finest cut needs the least
        self._membership = _Membership(session, first)
        for number, (group, (weights, _)) in enumerate(zip(groups, layouts, strict=True), first):
            self.blocks.append(Block(session, number, group.name, weights, self._membership))
        return groups

    def _leave(self) -> None:
        for block in self.blocks:
            block.hold.removed = True
        if self._membership:
            self._membership.end()

    def detach(self, model: torch.nn.Module) -> None:
        """Puts the streamed weights back on the meta device."""
        self._leave()
        vars(model).pop("_apply", None)
        for module in model.modules():
            calls.unhost(module)
            for table in (module._parameters, module._buffers):
                for found in list(table.values()):
                    if isinstance(found, Placeholder) and found.block.membership is self._membership:
                        _put(found.block.weights[found.place], _on_meta(found), Placeholder)


class _Membership:
    def __init__(self, session: Session, first: int) -> None:
        self.end = weakref.finalize(self, session.drop, first)
        self.end.atexit = False


def _on_meta(placeholder: Placeholder) -> torch.Tensor:
    tensor = torch.empty_strided(placeholder.shape, placeholder.stride(), dtype=placeholder.dtype, device="meta")
    trainable = placeholder.block.weights[placeholder.place].trainable
    return torch.nn.Parameter(tensor, trainable) if isinstance(placeholder, torch.nn.Parameter) else tensor


def _install(group: Group, block: Block) -> None:
    for index, recipe in enumerate(group.recipes):
        like = recipe.slots[0].tensor
        placeholder = Placeholder(block, index, like)
        vars(placeholder).update(vars(like) | vars(placeholder))
        placeholder._is_param = isinstance(like, torch.nn.Parameter)
        _put(block.weights[index], placeholder, torch.Tensor)
    for module in group.hosts:
        calls.host(module, block)
