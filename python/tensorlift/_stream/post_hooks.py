"""Runs a model's `load_state_dict` post-hooks once it is streamed. What they do to a weight is an ordinary edit."""

import contextlib
from collections.abc import Iterator

import torch

from .._core.torch_private import IncompatibleKeys
from .._io import hooks, matching
from .._io.matching import Slot


def _steps(module: torch.nn.Module, path: str = "") -> Iterator[Slot | tuple[str, torch.nn.Module]]:
    """In `load_state_dict`'s order: each slot that it loads, and each module whose post-hooks it runs."""
    prefix = f"{path}.".lstrip(".")
    yield from (slot for slot in matching.own_slots(module, prefix) if slot.persistent)
    for name, child in module._modules.items():
        if child is not None:
            yield from _steps(child, prefix + name)
    if hooks.post_hooks(module):
        yield path, module


def run(model: torch.nn.Module, missing: list[str], unexpected: list[str]) -> None:
    """The hooks may change both lists."""
    steps = list(_steps(model))
    for position, step in enumerate(steps):
        if isinstance(step, Slot):
            continue
        path, module = step
        later = {id(each.tensor) for each in steps[position:] if isinstance(each, Slot)}
        if any(id(slot.tensor) in later for slot in matching.slots_of(module).values()):
            raise hooks.not_streamable(path, "a load_state_dict post-hook, and a weight that is tied to a later one")
        with _not_yet_loaded(path, [each for each in steps if isinstance(each, Slot) and id(each.tensor) in later]):
            for hook in hooks.post_hooks(module):
                if hook(module, IncompatibleKeys(missing, unexpected)) is not None:
                    raise AssertionError("a load_state_dict post-hook must return None, and change the keys in place")


@contextlib.contextmanager
def _not_yet_loaded(path: str, slots: list[Slot]) -> Iterator[None]:
    """Puts meta tensors in the slots, since `load_state_dict` would overwrite what a hook writes to them."""
    empty = [torch.empty(slot.tensor.shape, dtype=slot.tensor.dtype, device="meta") for slot in slots]
    try:
        for slot, tensor in zip(slots, empty, strict=True):
            slot.put(tensor)
        yield
        if any(getattr(slot.module, slot.attribute) is not tensor for slot, tensor in zip(slots, empty, strict=True)):
            raise hooks.not_streamable(path, "a load_state_dict post-hook that replaces a weight before it is loaded")
    finally:
        for slot in slots:
            slot.put(slot.tensor)
