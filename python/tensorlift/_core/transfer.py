"""`Future`, through which Python waits for all native work, and `Transfer`, the future of a read or a write."""

import abc
import math
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, TypeVar

from .. import _native
from .types import Progress
from .warnings import warn

T = TypeVar("T")

# Python runs its signal handlers between waits, so this is how long Ctrl-C may take.
_WAIT_SECONDS = 0.05

# By default a shorter transfer shows no progress bar, and so never pays for importing tqdm.
_QUIET_SECONDS = 1.0


class Future(abc.ABC, Generic[T]):
    """Native work that is in flight."""

    @abc.abstractmethod
    def _poll(self, seconds: float, stage: int | None) -> T | None:
        """Waits up to `seconds` for a stage (a batch or a layer), or for the end. Returns None if it is not reached."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """Drops the work that has not begun."""

    def done(self) -> bool:
        """Whether the work has ended, and nothing touches its tensors."""
        return self._poll(0, None) is not None

    def wait(self, timeout: float | None = None) -> T:
        """The result. After `timeout` seconds it raises TimeoutError, and the work goes on."""
        return self._wait_for(None, timeout)

    def _wait_for(self, stage: int | None, timeout: float | None = None) -> T:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            left = max(0.0, deadline - time.monotonic())
            if (result := self._poll(min(left, _WAIT_SECONDS), stage)) is not None:
                return result
            if not left:
                raise TimeoutError(f"the job is still running after {timeout} s. Wait again, or cancel it and wait.")


class Transfer(Future[bool]):
    """Submit batches through `handle`, then call `finish`. Leaving a `with` block in any way calls `cancel`."""

    def __init__(
        self, engine: _native.Engine, total: int, *, io: str | None, progress: Progress, saving: bool = False
    ) -> None:
        self.handle = _native.Transfer(engine, io, total, saving)
        self._meter = ProgressMeter(total, progress, "Saving" if saving else "Loading")

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, kind: object, error: object, frames: TracebackType | None) -> None:
        self.cancel()
        if frames:
            traceback.clear_frames(frames)  # their locals would keep the tensors alive as long as the exception

    def _poll(self, seconds: float, stage: int | None) -> bool | None:
        reached = self.handle.wait(seconds, stage)
        self._meter.report(lambda: self.handle.stats()["bytes"])
        return reached or None

    def cancel(self) -> None:
        """Also waits until no copy is in flight, and releases the tensors. It is the last call on a transfer."""
        del self.handle
        self._meter.close()

    def wait_batch(self, batch: int) -> None:
        self._wait_for(batch)

    def finish(self) -> None:
        """Waits for the end, and issues the engine's warnings."""
        if self._meter.progress is not False or not self.handle.wait(0, None):
            self.wait()
        for message in self.handle.warnings():
            warn(message)


class ProgressMeter:
    """Implements `progress=`: a callback, a bar, or nothing."""

    def __init__(self, total: int, progress: Progress, label: str) -> None:
        self._total, self.progress, self._label = total, progress, label
        self._started = time.monotonic()
        self._bar: Any = None

    def report(self, done: Callable[[], int]) -> None:
        if callable(self.progress):
            self.progress(done(), self._total)
            return
        if self._bar is None and self._wants_bar():
            from tqdm.auto import tqdm

            self._bar = tqdm(desc=self._label, total=self._total, unit="B", unit_scale=True)
        if self._bar is not None:
            self._bar.update(done() - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _wants_bar(self) -> bool:
        if self.progress is not None:
            return bool(self.progress)
        slow = time.monotonic() - self._started > _QUIET_SECONDS
        return slow and hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
