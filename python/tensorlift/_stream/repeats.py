"""Repeats a module's call, with the same tensors, while all its weights stay on the device in their final form.

Those tensors point into memory that is never refilled, so they are right until a weight is edited. A repeat is dropped
then, and when the streamer wants the memory back. Whatever else could matter is compared before each call, and any
difference leaves the call to the usual path. The extension does the steps: in Python they cost a tenth of a GPU's time
for a token.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._core import torch_private as _private
from .block import Block
from .placeholder import Placeholder
from .runtime import Runtime
from .slots import SlotMemory, current_stream, eager, is_capturing
from .writes import Check, TrackedTensor

if TYPE_CHECKING:
    from .._native import Streamer

Swap = tuple[dict[str, Any], str, Placeholder, torch.Tensor, torch.Tensor]
"""A module's dict, an attribute, its placeholder, the tensor that takes its place, and the values under that."""


class Repeat(NamedTuple):
    """`Streamer.repeat` reads the fields in this order. No check runs Python code that torch.compile could trace."""

    try_lock: Callable[[], bool]
    unlock: Callable[[], None]
    valid: list[bool]
    """Emptied when it is dropped, as another thread may be about to use it."""
    before: tuple[Check, ...]
    blocks: tuple[tuple[int, int, bool], ...]
    """Each one's number and address, and whether it must be planned to stay, or else would be fetched by parts."""
    stream: int
    swaps: tuple[tuple[dict[str, Any], str, object, object], ...]
    """A dict, a key, its value between calls, and its value during one."""
    clean_up: Callable[[], None]
    after: tuple[Check, ...]
    review: Callable[[], None]
    """Called if one of `after` has changed."""

    native: "Streamer"
    forward: object
    """The module's own attribute of that name, which may be a compiled function."""
    compiled: Any
    """Its compiled call, if it has one."""


def lasting_slots(blocks: Sequence[Block], swaps: Sequence[Swap]) -> list[SlotMemory]:
    """Of a call that has its weights. Empty unless the next could be given the same."""
    slots = []
    for block in blocks:
        lease = block.lease
        if not lease.slot or lease.parts is not None or not block.runtime.native.stays(lease.number):
            return []
        slots.append(lease.slot)
    is_complete = len(swaps) == sum(1 for block in blocks for weight in block.weights for _ in weight.tables())
    lasts = (isinstance(table, dict) and found.streamed.lasts_in(values) for table, _, found, _, values in swaps)
    return slots if is_complete and all(lasts) else []


def note_assignments(swaps: Sequence[Swap]) -> None:
    """After a call whose placeholders are back, but for those that the module has replaced."""
    for table, attribute, placeholder, given, values in swaps:
        if table.get(attribute) is placeholder and given is not values and not given.is_set_to(values):  # by .data
            placeholder.streamed.block.lease.written = True


@eager
def _review(runtime: Runtime, blocks: Sequence[Block], swaps: Sequence[Swap]) -> None:
    note_assignments(swaps)
    for block in blocks:
        runtime.locked(block.lease.review)


@functools.lru_cache(64)
def _mode_checks(device: torch.device, stream: int, is_inference: bool) -> list[Check]:
    """Shared, since most of a repeat's time goes to bringing its objects into the CPU's cache."""
    checks: list[Check] = [(torch.is_grad_enabled, False), (torch.is_inference_mode_enabled, is_inference)]
    if device.type == "cuda":
        checks.append((functools.partial(_private.raw_stream, device.index), stream))
    if stream:  # the default stream cannot be captured
        checks.append((functools.partial(eager(is_capturing), device), False))
    return checks


@eager
def _follow_budget(runtime: Runtime, model: int) -> None:
    runtime.converted.follow_budget(runtime.native, model)


def record(
    module: torch.nn.Module,
    blocks: Sequence[Block],
    slots: Sequence[SlotMemory],
    swaps: Sequence[Swap],
    valid: list[bool],
    under_compile: object,
    compiled: Any,
) -> Repeat:
    """As a call without gradients ends, when its blocks have been released."""
    runtime, partial = blocks[0].runtime, functools.partial
    stream = current_stream(runtime.device)
    watched = [runtime.is_tidy, *(check for block in blocks for check in block.lease.checks())]
    before = [
        *_mode_checks(runtime.device, stream, torch.is_inference_mode_enabled()),
        (_private.compiler_callback, under_compile),
    ]
    for _, _, found, _, _ in swaps:  # torch.utils.swap_tensors makes it another tensor, and leaves it in its place
        before.append((partial(getattr, found, "streamed", None), found.streamed))
    if runtime.converted.bytes:
        before.append((partial(_follow_budget, runtime, id(blocks[0].membership)), None))
    before += [*watched, *(block.lease.uses.skip for block in blocks)]

    after = watched + [
        (partial(given.is_set_to, values), True)
        for _, _, found, given, values in swaps
        if type(given) is not TrackedTensor or found.streamed.edited is not None  # else a detector counts assignments
    ]
    changes: list[Any] = [(vars(runtime), "depth", runtime.depth - 1, runtime.depth), *(each[:4] for each in swaps)]
    held = []
    for block, slot in zip(blocks, slots, strict=True):
        changes += [(vars(block.lease), "slot", None, slot), (vars(block.lease), "is_repeating", False, True)]
        held.append((block.lease.number, slot.bytes.data_ptr(), bool(block.parts or block.is_sparse)))
    return Repeat(
        runtime.try_lock,
        runtime.unlock,
        valid,
        tuple(before),
        tuple(held),
        stream,
        tuple(changes),
        torch.clear_autocast_cache,
        tuple(after),
        partial(_review, runtime, blocks, swaps),
        runtime.native,
        vars(module).get("forward"),
        compiled,
    )
