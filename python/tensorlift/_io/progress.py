"""`progress=` for a native call that blocks, and learns its total on the way."""

import contextlib
from collections.abc import Callable, Iterator

from .._core.transfer import ProgressMeter
from .._core.types import Progress


@contextlib.contextmanager
def reporting(progress: Progress, label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yields the callback to give to the call."""
    meters: list[ProgressMeter] = []

    def report(done: int, total: int) -> None:
        if not meters:
            meters.append(ProgressMeter(total, progress, label))
        meters[0].report(lambda: done)

    try:
        yield None if progress is False else report
    finally:
        for meter in meters:
            meter.close()
