"""Which loads go through the engine, and which stay with the host."""

import concurrent.futures
import os
from collections.abc import Sequence
from typing import Any

from .._engine import engine
from .._native import Error
from .._read_ahead import Reader
from ._host import is_on, kept

ONLY_MAPPED = "a local file that is only mapped for the CPU (TENSORLIFT_DISABLE_MMAP=1 reads it)"
_FILES_OPENED_AT_ONCE = 16


def mapping_is_disabled() -> bool:
    return is_on("TENSORLIFT_DISABLE_MMAP")


def open_file(path: object) -> Reader | None:
    """None for what is no safetensors file: the host reads that, or raises the error that its users know."""
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or ("://" not in name and not os.path.isfile(name)):
        return None
    engine()  # a wrong setting is an error, and no fault of the file
    try:
        reader = Reader(name)
    except Error as error:
        if "://" in name:
            raise
        kept[str(error)] += 1
        return None
    if reader.checkpoint.format != "safetensors":
        kept[f"a {reader.checkpoint.format} file"] += 1
        return None
    return reader


def reads_for_cpu(reader: Reader) -> bool:
    """Mapping a local file costs nothing and shares the page cache; mapping a remote one fetches it fault by fault."""
    return reader.checkpoint.remote or mapping_is_disabled()


def open_files(paths: Sequence[object]) -> list[Reader] | None:
    """All of them or none. On a network volume each takes a few round trips, so many are opened at once."""
    if len(paths) == 1:
        opened = [open_file(paths[0])]
    else:
        with concurrent.futures.ThreadPoolExecutor(_FILES_OPENED_AT_ONCE) as pool:
            opened = list(pool.map(open_file, paths))
    readers = [reader for reader in opened if reader]
    return readers if len(readers) == len(paths) else None


def mapped(reader: Reader) -> Any:
    """The safetensors package's own handle on the same version of the file."""
    import safetensors

    handle = getattr(safetensors.safe_open, "__wrapped__", safetensors.safe_open)(reader.source, "pt")
    reader.check_unchanged()
    return handle
