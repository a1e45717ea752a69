"""The native streamer, the lock around it, and the leases that keep blocks on the device.

Ctrl-C can raise when any Python function starts or any built-in returns, so it can interrupt a context manager written
in Python. The lock is therefore taken by its own `with`, and every release is idempotent. An acquisition is recorded by
`update` or `extend` over a `map`, so that no Python code, and no signal handler, runs between the call and the record.
"""

import contextlib
import functools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _native
from .._core import engine as _engine
from .._core import torch_framework as _torch
from .._core import torch_private as _private
from .._native import Error
from .converted import ConvertedWeights, Place
from .edits import Budget
from .slots import Allocator, SlotMemory, current_stream, is_capturing
from .writes import Backoff, Check, WriteDetector

Result = TypeVar("Result")

_leftovers = operator.attrgetter("retained", "has_dropped")
_state_of = operator.attrgetter("removed", "written", "poisoned", "_detectors")


def unobserved(work: Callable[..., Result], *args: Any) -> Result:
    """Hides work from dispatch modes. Selective checkpointing's expects a call's operations again, and ours vary."""
    if not _private.count_dispatch_modes():
        return work(*args)
    with _private.without_dispatch_modes():
        return work(*args)


class Runtime:
    """A `Streamer`'s state. It references no model, so dropping a model frees its memory at once."""

    def __init__(self, device: torch.device, vram: int, ram: int, io: str | None) -> None:
        if device.type not in _torch.APIS:
            raise ValueError(f"cannot stream to {device}. Choose the CPU, or a CUDA or ROCm device.")
        engine = _engine.engine()
        self.device = device
        self.converted = ConvertedWeights(device)
        self.allocator = Allocator(device, self.converted)
        self.budget = Budget(device, vram, ram, self.converted)
        self._lock = threading.RLock()
        self.try_lock, self.unlock = functools.partial(self._lock.acquire, False), self._lock.release
        self.retained: Lease | None = None
        """A block fetched outside its module's call, kept in case the next operation needs it too."""
        self._retained_stream = 0
        self._models: dict[int, Callable[[], object]] = {}  # by first block; each gives None once it is dropped
        self.has_dropped = False
        """Whether a model waits for `leave`."""
        self.is_tidy: Check = functools.partial(_leftovers, weakref.proxy(self)), (None, False)
        """Holds while `enter` and `leave` have nothing to do."""
        self.depth = 0
        """The nesting depth of locked sections. The caller of `enter` restores it."""
        self._process = os.getpid()
        self._native: _native.Streamer | None = _native.Streamer(
            engine, _torch.open_device(engine, device).handle, vram, ram, io, self.allocator
        )

    @property
    def native(self) -> _native.Streamer:
        if self._native is None:
            raise Error("the streamer is closed, and its models have no weights. Stream them again.")
        return self._native

    @property
    def lock(self) -> "threading.RLock":
        """Held while a block runs, so that threads cannot together need more than the budget."""
        if self._process != os.getpid():  # after a fork, a thread that no longer exists may own the lock
            raise Error("this streamer belongs to the process that forked this one. Stream the model again here.")
        return self._lock

    def enter(self, keep: "Lease | None" = None) -> None:
        self.depth += 1
        if self.retained and (self.retained is not keep or self._retained_stream != current_stream(self.device)):
            self.stop_retaining()

    def start_retaining(self, lease: "Lease") -> None:
        self.retained, self._retained_stream = lease, current_stream(self.device)

    def stop_retaining(self) -> None:
        """Releases it on the stream that read it, which may no longer be the current one."""
        if self.retained:
            self.retained.release(self, self._retained_stream)
            self.retained = None

    def leave(self) -> None:
        """At the end of the outermost section, removes the models that were dropped meanwhile."""
        if self.depth != 1 or not self._native:
            return
        self.has_dropped = False
        for first, alive in list(self._models.items()):
            if alive() is None:
                del self._models[first]
                try:
                    with contextlib.suppress(Error):
                        self._native.remove(first)
                        self.budget.release(self._native)
                except ValueError:  # one of its blocks is retained until the next section
                    self._models[first], self.has_dropped = alive, True

    def locked(self, work: Callable[[], Result], keep: "Lease | None" = None) -> Result:
        if _private.count_dispatch_modes():
            return unobserved(functools.partial(self.locked, work, keep))
        with self.lock:
            outer = self.depth
            try:
                self.enter(keep)
                return work()
            finally:
                try:
                    self.leave()
                finally:
                    self.depth = outer

    def add(self, owner: object, name: str, checkpoint: _native.Checkpoint, blocks: "list[_native._Block]") -> int:
        """Adds a model for as long as its owner lives, and returns the number of its first block."""
        self.converted.clear()
        alive = weakref.ref(owner, lambda _: self._remove_dropped())
        self._models.update(zip(map(self.native.add, [name], [checkpoint], [blocks]), [alive], strict=True))
        return next(reversed(self._models))

    def drop(self, owner: object) -> None:
        for first, alive in list(self._models.items()):
            if alive() is owner:
                self._models[first] = lambda: None
        self._remove_dropped()

    def _remove_dropped(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Now, or when the locked section ends: the garbage collector calls this, on any thread."""
        self.has_dropped = True
        if is_exiting() or self._process != os.getpid() or self.depth:  # at exit, this module's names may be gone
            return
        if self._lock._is_owned():  # type: ignore[attr-defined]
            return  # by a repeat, which may be in the native streamer, and looks at `has_dropped` as it ends
        taken: list[bool] = []
        try:
            taken.extend(map(self._lock.acquire, [False]))
            if taken[0]:
                self.locked(lambda: None)
        finally:
            if taken == [True]:
                self._lock.release()

    def close(self) -> None:
        self.locked(self._close)

    def _close(self) -> None:
        if self.depth > 1:
            raise Error("the streamer cannot be closed while one of its models runs.")
        if self._native:
            self._native.trim(0, 0)
        self._native = None
        self.converted.clear()
        self.allocator.flush()


class Lease:
    """Keeps one block on the device. Call its methods with the runtime's lock held."""

    def __init__(self, runtime: Runtime, number: int, name: str, size: int) -> None:
        self._runtime, self.number, self._name, self.size = runtime, number, name, size
        self.removed = False
        self.slot: SlotMemory | None = None
        self._holders: dict[object, int] = {}  # and the address that each was given
        self._detectors: list[WriteDetector] = []  # for its slot, its computed weights, and escaped views
        self.is_repeating = False
        """A repeated call holds it too."""
        self.uses, self._pointers = Backoff(), Backoff()
        self._compares_bytes = self._was_used = False
        self.kept: set[Place] = set()
        """Its weights whose converted values the runtime may have."""
        self.written = False
        """Stays set until the changed bytes are gone, even across Ctrl-C."""
        self.parts: tuple[int, ...] | None = None
        """While only these parts of a table are sure to be in the slot."""
        self.poisoned = False
        """A probe has overwritten the others, so the slot must not be used again."""
        self._viewed: Callable[[], SlotMemory | None] = lambda: None  # its slot, if that had views when last released

    def acquire(self, holder: object, parts: tuple[int, ...] | None = None) -> SlotMemory:
        if self.removed:
            raise Error(f"{self._name!r} has no weights, since its model was removed from the streamer. Add it again.")
        if is_capturing(self._runtime.device):
            raise Error(
                f"{self._name!r} is streamed, and a CUDA graph would go on reading the memory that it has left. "
                "Run the model without graphs, or load it with tensorlift.load_into."
            )
        first = not self._holders and not self.is_repeating
        if first:
            self.review()
        native = self._runtime.native
        if self.poisoned and first:
            native.evict(self.number)
            self.poisoned = False
        if self.slot and self.parts is not None:  # more of its parts are about to arrive
            self.slot.detector.drop_checksums()
        if parts is None:
            addresses = map(native.acquire, [self.number])
        else:
            self.parts = parts
            addresses = map(native.acquire_parts, [self.number], [parts], [current_stream(self._runtime.device)])
        self._holders.update(zip([holder], addresses, strict=True))
        self.parts = parts
        self.slot = self._runtime.allocator.slots[self._holders[holder]]
        if first:
            self._compares_bytes = parts is None and (self.uses.is_due() or not self._was_used)
            self._was_used = True
            self.slot.detector.restart()
            if not self.slot.views:
                self.slot.detector.size = self.size
            if self.slot.detector not in self._detectors:  # no view of it has been kept
                self.slot.detector.lent.clear()
        self.add_detector(self.slot.detector)
        return self.slot

    def replace(self, holder: object, final: SlotMemory) -> None:
        """Moves a claimed block to another slot."""
        runtime, address, size = self._runtime, final.bytes.data_ptr(), final.bytes.nbytes
        replace, converted = runtime.native.replace, runtime.converted
        self.skip_unseen_slot()
        self.add_detector(final.detector)
        converted.reserve(self.number)
        # No call, and so no Ctrl-C, comes between these.
        converted.replaced |= {self.number}
        runtime.allocator.slots[address], self._holders[holder], self.slot = final, address, final
        replace(self.number, address, final.stream, size)

    def skip_unseen_slot(self) -> None:
        """A module that gets only computed weights cannot write to their sources, so these need no comparison."""
        if self.slot and self.has_one_holder() and not self.slot.has_views():
            self.slot.detector.drop_checksums()

    def leave_viewed_slot(self) -> None:
        """So that the next slot may be overwritten. The block must not be held."""
        if (slot := self._viewed()) and slot.has_views():
            self._runtime.native.evict(self.number)

    def has_one_holder(self) -> bool:
        return len(self._holders) == 1 and not self.is_repeating

    def checks(self) -> list[Check]:
        """While these hold, a use has no write to refuse and no bytes to compare."""
        own = functools.partial(_state_of, self), (False, False, False, self._detectors.copy())
        return [own, *(each.check() for each in self._detectors)]

    def review(self) -> None:
        self._check_for_writes()
        self._refuse_writes()

    def is_in_call(self) -> bool:
        return self.is_repeating or any(holder is not self._runtime for holder in self._holders)

    def add_detector(self, detector: WriteDetector) -> None:
        detector.pointers = self._pointers
        if detector not in self._detectors:
            self._detectors.append(detector)
        if self._compares_bytes:
            detector.take_checksums()

    def has_views(self, values: "weakref.ref[Any]") -> bool:
        """Whether any memory that a weight has been in is still viewed."""
        alive = {each for each in self._detectors if values in each.lent and each.is_alive()}
        slots = self._runtime.allocator.slots.values()
        return bool(
            alive and alive - {slot.detector for slot in slots if slot.detector in alive and not slot.has_views()}
        )

    def give_to_views(self, values: "weakref.ref[Any]") -> list[WriteDetector]:
        """The memory in which views of a weight may still lie. The block leaves it, so that it can be written."""
        self._runtime.converted.drop(self.kept)
        if not self.has_views(values):
            return []
        self._runtime.stop_retaining()
        self.review()
        self._runtime.native.evict(self.number)
        return [each for each in self._detectors if values in each.lent]

    def _check_for_writes(self) -> None:
        for detector in self._detectors:
            self.written = self.written or detector.was_written()
            detector.restart()
        self._detectors = [detector for detector in self._detectors if detector.is_alive()]

    def _refuse_writes(self) -> None:
        if self.written:
            self._runtime.converted.clear_dependants()
            self._runtime.converted.drop(self.kept)
            self._runtime.native.trim(0, 0)  # a copy in RAM may have been taken from the changed slot
            self.written = False
            raise Error(
                f"{self._name!r} changed its weights during its own call or through a view, which streaming cannot "
                "keep. The change is undone. Edit the weight itself, between calls, or use tensorlift.load_into."
            )

    def release(self, holder: object, stream: int) -> None:
        if holder not in self._holders:
            return
        slot, native = self._runtime.allocator.slots[self._holders[holder]], self._runtime.native
        last = self.has_one_holder()
        # A module may return a view of its weight, as a table of positions does. That must never be overwritten.
        if retire := last and slot.has_views():
            self._viewed = weakref.ref(slot)
        if last:
            self._check_for_writes()
        if last and not retire:
            self._detectors = [detector for detector in self._detectors if detector is not slot.detector]
        del self._holders[holder]
        if last:
            self.slot = self.parts = None
        native.release(self.number, stream, retire)
        if last:
            self._refuse_writes()

    def retain(self, parts: tuple[int, ...] | None = None) -> SlotMemory:
        """Holds the block or its parts until another is needed. The locked section must have this lease as `keep`."""
        if self._runtime.retained is self:
            self._check_for_writes()
        elif self.slot:
            self.add_detector(self.slot.detector)
        is_enough = self.parts in (None, parts) and not self.poisoned
        if self.slot and is_enough and not (self.written and self._runtime.retained is self):
            return self.slot
        self._runtime.stop_retaining()
        self._runtime.start_retaining(self)
        return self.acquire(self._runtime, parts)
