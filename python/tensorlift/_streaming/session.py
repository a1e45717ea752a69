"""The native streamer, and the turns that threads take at it."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

from .. import _engine, _native, _torch
from .._native import Error
from .slots import Allocator, SlotMemory, Watch, current_stream, is_capturing


class Session:
    """It refers to no model, so that dropping one frees its memory at once."""

    def __init__(self, device: torch.device, vram: int, ram: int, io: str | None) -> None:
        if device.type not in _torch.APIS:
            raise ValueError(f"cannot stream to {device}. Choose the CPU, or a CUDA or ROCm device.")
        engine = _engine.engine()
        self.device = device
        self.allocator = Allocator(device)
        self.lock = threading.RLock()
        """Held while a block runs, so that threads cannot together need more than the budget."""
        self.lingering: Hold | None = None
        """Fetched for an operation outside its module's call, and held in case the next operation needs it too."""
        self._read_on = 0
        self._dropped: list[int] = []
        self._turns = 0
        self._process = os.getpid()
        self._native: _native.Streamer | None = _native.Streamer(
            engine, _torch.place(engine, device).handle, vram, ram, io, self.allocator
        )

    @property
    def native(self) -> _native.Streamer:
        if self._native is None:
            raise Error("the streamer is closed, and its models have no weights. Stream them again.")
        return self._native

    def begin_turn(self, keep: "Hold | None" = None) -> None:
        if self._process != os.getpid():  # where the lock may belong to a thread that is not there
            raise Error("this streamer belongs to the process that forked this one. Stream the model again here.")
        self.lock.acquire()
        self._turns += 1
        try:
            if self.lingering and (self.lingering is not keep or self._read_on != current_stream(self.device)):
                self.stop_lingering()
        except BaseException:
            self.end_turn()
            raise

    def start_lingering(self, hold: "Hold") -> None:
        self.lingering, self._read_on = hold, current_stream(self.device)

    def stop_lingering(self) -> None:
        """The stream that is current by now may not be the one that read the block."""
        hold, self.lingering = self.lingering, None
        if hold:
            hold.release(self._read_on)

    def end_turn(self) -> None:
        try:
            while self._turns == 1 and self._dropped and self._native:
                with contextlib.suppress(Error):  # Ctrl-C may have left a block held
                    self._native.remove(self._dropped.pop())
        finally:
            self._turns -= 1
            self.lock.release()

    @contextlib.contextmanager
    def turn(self, keep: "Hold | None" = None) -> Iterator[None]:
        self.begin_turn(keep)
        try:
            yield
        finally:
            self.end_turn()

    def drop(self, first: int) -> None:
        """Removes a model now or at the end of the turn: the garbage collector calls this, on any thread."""
        self._dropped.append(first)
        if self._process == os.getpid() and self.lock.acquire(blocking=False):
            try:
                if not self._turns:
                    with self.turn():
                        pass
            finally:
                self.lock.release()

    def close(self) -> None:
        with self.turn():
            if self._turns > 1:
                raise Error("the streamer cannot be closed while one of its models runs.")
            if self._native:
                self._native.trim(0, 0)
            self._native = None
            self.allocator.flush()


class Hold:
    """Keeps one block on the device. Its methods are for the thread whose turn it is."""

    def __init__(self, session: Session, number: int, name: str) -> None:
        self._session, self.number, self._name = session, number, name
        self.removed = False
        self.slot: SlotMemory | None = None
        self._count = 0
        self._made: dict[int, Watch] = {}
        self._written = False

    def acquire(self) -> SlotMemory:
        if self.removed:
            raise Error(f"{self._name!r} has no weights, since its model was removed from the streamer. Add it again.")
        if is_capturing(self._session.device):
            raise Error(
                f"{self._name!r} is streamed, and a CUDA graph would go on reading the memory that it has left. "
                "Run the model without graphs, or load it with tensorlift.load_into."
            )
        self.slot = self._session.allocator.slots[self._session.native.acquire(self.number)]
        self._count += 1
        return self.slot

    def watch(self, index: int, made: torch.Tensor) -> None:
        """A write to a weight that was made from the slot would be lost just as one to the slot would."""
        self._written |= index in self._made and self._made[index].was_written()
        self._made[index] = Watch(made)

    def release(self, stream: int) -> None:
        slot, native = self.slot, self._session.native
        assert slot is not None
        self._count -= 1
        if not self._count:
            self.slot = None
        # A module may return a view of its weight, as a table of positions does. That must never be overwritten.
        native.release(self.number, stream, not self._count and slot.has_views())
        if self._count:
            return
        writes = [self._written, *(watch.was_written() for watch in (slot.watch, *self._made.values()))]
        self._written, self._made = False, {}
        if any(writes):
            native.trim(0, 0)
            raise Error(
                f"{self._name!r} changed its weights in place, and streamed weights are read-only: they come from the "
                "checkpoint again at each use. Load this model with tensorlift.load_into."
            )

    def linger(self) -> SlotMemory:
        """Acquires it until some other block is needed. The turn must have begun with `keep` set to this."""
        if self.slot:
            return self.slot
        slot = self.acquire()
        self._session.start_lingering(self)
        return slot
