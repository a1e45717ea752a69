"""`convert`."""

import os
from collections.abc import Iterable

from .. import _native
from .._core import dtypes
from .._core.engine import engine
from .._core.types import Path, Progress
from .._core.warnings import warn
from .progress import reporting
from .save import parse_shard_size


def convert(
    source: Path,
    destination: Path,
    *,
    dtype: object = None,
    only: str | Iterable[str] | None = None,
    shard_size: int | str | None = None,
    compress: bool = False,
    variant: str | None = None,
    progress: Progress = None,
) -> list[str]:
    """Rewrites a checkpoint as safetensors or .tlpack, whole or not at all, in bounded memory and with no framework.

    The other arguments are those of `load` and `save`.

    Args:
        destination: A new file that ends in ".safetensors" or ".tlpack"; or a new or empty folder, which also gets the
            configuration and the tokenizer of a source that is a folder. Nothing is ever replaced.
        compress: Whether a folder gets ".tlpack" files. Those convert back to their originals, byte for byte.

    Returns:
        The paths of the files that were written.
    """
    patterns = [] if only is None else [only] if isinstance(only, str) else list(only)
    if only is not None and not patterns:
        raise ValueError("only is empty. Give names or patterns, or None for the whole model.")
    code = 0 if dtype is None else dtypes.describe(dtypes.conversion_target(dtype)).code
    shard_bytes = parse_shard_size(shard_size)
    paths = os.fsencode(source), os.fsencode(destination)
    with reporting(progress, "Converting") as callback:
        files, warnings = _native.convert(engine(), *paths, code, patterns, shard_bytes, compress, variant, callback)
    for message in warnings:
        warn(message)
    return files
