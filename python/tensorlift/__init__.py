"""Moves tensors between storage and GPUs as fast as the hardware allows.

Importing it imports no framework and touches no GPU.
"""

from . import _native
from ._allocator import configure_allocator
from ._cache import cached_path
from ._engine import devices, stats
from ._kv import KVStore
from ._kv_blocks import KVPages
from ._kv_job import KVJob
from ._load import load, metadata
from ._load_into import load_into
from ._native import Error
from ._patch import patch, unpatch
from ._save import save
from ._stream import Streamer, stream
from ._types import Quantized

__all__ = [
    "Error",
    "KVJob",
    "KVPages",
    "KVStore",
    "Quantized",
    "Streamer",
    "cached_path",
    "configure_allocator",
    "devices",
    "load",
    "load_into",
    "metadata",
    "patch",
    "save",
    "stats",
    "stream",
    "unpatch",
]
__version__ = _native.version

Quantized.__module__ = __name__  # a pickle outlives the package's private layout
