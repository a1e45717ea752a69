"""Warnings that point at the caller's line."""

import contextlib
import contextvars
import os
import sys
import warnings
from collections.abc import Iterator

# contextlib runs the package's `with` blocks.
_INTERNAL_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)

_logged: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("logged", default=None)


def log(message: str) -> None:
    """For a program that did not call Tensorlift, and whose filters may turn a warning into an exception."""
    import logging  # too slow for the start of every Python

    logging.getLogger("tensorlift").warning(message)


@contextlib.contextmanager
def logged(seen: set[str] | None = None) -> Iterator[None]:
    """Inside the block, this thread's `warn` is `log`, for a message that is not yet in `seen`."""
    token = _logged.set(set() if seen is None else seen)
    try:
        yield
    finally:
        _logged.reset(token)


def warn(message: str) -> None:
    if (seen := _logged.get()) is not None:
        if message not in seen:
            seen.add(message)
            log(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_INTERNAL_FILES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
