"""Checking a checkpoint for damage."""

import os
from typing import Any

from .. import _native
from .._core.engine import engine
from .._core.types import Path, Progress
from .._core.warnings import warn
from .progress import reporting

_MAX_LINES = 10


def verify(source: Path, *, variant: str | None = None, progress: Progress = None) -> dict[str, Any]:
    """Reads every byte of a checkpoint, and checks it against every known hash, and for NaNs and infinities.

    Returns the report of `tensorlift verify --json`, and warns if a file had no hash. Damage raises `Error`, whose
    `report` lists all of it.
    """
    with reporting(progress, "Verifying") as callback:
        report = _native.verify(engine(), os.fsencode(source), variant, callback)
    if report["ok"]:
        for message in report["warnings"]:
            warn(message)
        return report
    lines = [damage["message"] for damage in report["damage"]]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"... and {len(lines) - _MAX_LINES} more, in this error's `report`."]
    error = _native.Error("\n".join(lines))
    vars(error)["report"] = report
    raise error
