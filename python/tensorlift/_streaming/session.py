"""The native streamer, and the turns that threads take at it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from .. import _engine, _native, _torch
from .._native import Error
from .slots import Allocator

if TYPE_CHECKING:
    from .block import Block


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
        self.lingering: Block | None = None
        """Fetched for an operation outside its module's call, and held in case the next operation needs it too."""
        self._dropped: list[int] = []
        self._turns = 0
        self._native: _native.Streamer | None = _native.Streamer(
            engine, _torch.place(engine, device).handle, vram, ram, io, self.allocator
        )

    @property
    def native(self) -> _native.Streamer:
        if self._native is None:
            raise Error("the streamer is closed, and its models have no weights. Stream them again.")
        return self._native

    def begin_turn(self, keep: "Block | None" = None) -> None:
        self.lock.acquire()
        self._turns += 1
        try:
            if self.lingering and self.lingering is not keep:
                block, self.lingering = self.lingering, None
                block.release()
        except BaseException:
            self.end_turn()
            raise

    def end_turn(self) -> None:
        try:
            while self._turns == 1 and self._dropped and self._native:
                with contextlib.suppress(Error):  # in a forked child
                    self._native.remove(self._dropped.pop())
        finally:
            self._turns -= 1
            self.lock.release()

    @contextlib.contextmanager
    def turn(self, keep: "Block | None" = None) -> Iterator[None]:
        self.begin_turn(keep)
        try:
            yield
        finally:
            self.end_turn()

    def drop(self, first: int) -> None:
        """Removes a model now or at the end of the turn: the garbage collector calls this, on any thread."""
        self._dropped.append(first)
        if self.lock.acquire(blocking=False):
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
