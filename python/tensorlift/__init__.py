"""Moves tensors between storage and GPUs as fast as the hardware allows.

Importing it imports no framework and touches no GPU.
"""

from . import _native
from ._core.engine import cached_path, configure_allocator, devices, stats
from ._core.types import Quantized
from ._io.convert import convert
from ._io.load import load, load_into, metadata
from ._io.save import save
from ._io.verify import verify
from ._kv.pages import KVPages
from ._kv.store import KVJob, KVStore
from ._native import Error
from ._stream.streamer import Streamer, stream
from .integrations._patching.patch import patch, unpatch

__all__ = [
    "Error",
    "KVJob",
    "KVPages",
    "KVStore",
    "Quantized",
    "Streamer",
    "cached_path",
    "configure_allocator",
    "convert",
    "devices",
    "load",
    "load_into",
    "metadata",
    "patch",
    "save",
    "stats",
    "stream",
    "unpatch",
    "verify",
]
__version__ = _native.version

Quantized.__module__ = __name__  # a pickle outlives the package's private layout
