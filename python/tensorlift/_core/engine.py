"""The process's engine, and the public functions that need no checkpoint."""

import contextvars
import os
import sys
import threading
from typing import NamedTuple

from .. import _native
from .types import DeviceInfo, Path, Stats
from .warnings import warn

_ALLOCATOR_MODES = {None: 0, "auto": 1, "force": 2, "off": 3}  # tl_allocator_mode

_lock = threading.Lock()
_current: _native.Engine | None = None

override: contextvars.ContextVar[_native.Engine | None] = contextvars.ContextVar("override", default=None)
"""An engine for work that must not show in the process's statistics."""


def engine() -> _native.Engine:
    """The engine, which reads the TENSORLIFT_* variables when it is first needed."""
    global _current
    if (known := override.get() or _current) is not None:
        return known
    with _lock:
        if _current is None:
            _current = _native.Engine()
        return _current


def started() -> bool:
    return _current is not None


def reset() -> None:
    """Makes the next use start a new engine. The old one ends with the last handle that uses it."""
    global _current, _lock
    _lock = threading.Lock()  # another thread may have held the old one at a fork
    _current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=reset)


def stats() -> Stats:
    """What this process has loaded and saved: bytes and time, by the path that they took and the reason for it."""
    return engine().stats()


def devices() -> list[DeviceInfo]:
    """Each visible GPU once, best first, with its stable ID and its index under each API. It creates no context."""
    found, warnings = _native.devices()
    for message in warnings:
        warn(message)
    return found


def cached_path(source: Path, cache: Path | None = None) -> str:
    """The path of a whole, verified local copy of a remote file, for a program that reads the file itself.

    Open it soon, since it may be evicted like any other copy, and for reading only. A path comes back as it is when the
    file is local or there is no cache, and with a warning when the cache cannot take it.

    Args:
        source: A file in any format: on a network volume, or an http(s)://, s3:// or hf:// URL.
        cache: The cache's folder, in place of TENSORLIFT_CACHE.
    """
    path, warning = _native.cached_path(engine(), os.fsencode(source), None if cache is None else os.fsencode(cache))
    if warning:
        warn(warning)
    return os.fsdecode(path)


class Allocator(NamedTuple):
    enabled: bool
    """Whether PyTorch will use backend:cudaMallocAsync."""
    reason: str

    def __bool__(self) -> bool:
        return self.enabled


def configure_allocator(mode: str | None = None) -> Allocator:
    """Turns on CUDA's stream-ordered allocator for PyTorch, unless a GPU or a setting conflicts.

    Call it before importing torch, in a program that uses no CUDA graphs of torch.compile. It keeps the user's own
    settings, and leaves the process free to fork.

    Args:
        mode: "auto", "force" or "off". The default is TENSORLIFT_ALLOCATOR, then "auto".
    """
    if mode not in _ALLOCATOR_MODES:
        raise ValueError(f"there is no allocator mode {mode!r}. Choose 'auto', 'force' or 'off'.")
    enabled, reason, variable, value, warning = _native.advise_allocator(_ALLOCATOR_MODES[mode], "torch" in sys.modules)
    if warning:
        warn(warning)
    if variable:
        os.environ[variable] = value
    return Allocator(enabled, reason)
