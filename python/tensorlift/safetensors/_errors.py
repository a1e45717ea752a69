"""The exception of the safetensors package."""

import contextlib
from collections.abc import Iterator

from .._native import Error

try:
    # The very same class, so that it does not matter which of the two a program imports or catches.
    from safetensors import SafetensorError
except ImportError:

    class SafetensorError(Exception):  # type: ignore[no-redef]
        """A safetensors file cannot be read or written."""


__all__ = ["SafetensorError", "translated"]


@contextlib.contextmanager
def translated(*others: type[Exception]) -> Iterator[None]:
    """Raises the engine's failures, and `others`, as SafetensorError."""
    caught: tuple[type[Exception], ...] = (Error, *others)
    try:
        yield
    except caught as error:
        raise SafetensorError(str(error)) from error
