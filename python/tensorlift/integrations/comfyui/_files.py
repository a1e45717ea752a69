"""Speeds up the files that ComfyUI's own loader opens, with the local cache and the page cache."""

import collections
import functools
import inspect
import logging
import os
import sys
import threading
import weakref
from typing import Any

import comfy.sd

from ... import Error, _native, cached_path
from ..._internal import Checkpoint, Reader
from ..._internal import dtypes as _dtypes
from .._patching import fallback as _fallback
from .._patching import packed as _packed
from .._patching import pickles as _pickles
from .._patching.fallback import fallbacks
from .._patching.host import Host, bypass_safe_open

PICKLES = (".ckpt", ".pt", ".pth", ".bin")
EXTENSIONS = (".safetensors", ".sft", ".gguf", _packed.EXTENSION, *PICKLES)

loads: collections.Counter[str] = collections.Counter()
"""How often each file has been loaded."""

opened_ahead: dict[str, tuple[object, Checkpoint]] = {}
"""Prefetched files and their stamps, for a streaming loader: on many mounts, opening a file drops its cached pages."""

read_whole: set[str] = set()
"""What ComfyUI's loader has read since the last prompt was queued."""

_prefetching: set[str] = set()
_streaming: weakref.WeakValueDictionary[str, Checkpoint] = weakref.WeakValueDictionary()
_stamps: dict[str, object] = {}  # of the files that have been streamed
_changes: collections.Counter[str] = collections.Counter()
_POLL_SECONDS = 0.05


def install(host: Host) -> None:
    original = comfy.utils.load_torch_file
    if folders := sys.modules.get("folder_paths"):
        folders.supported_pt_extensions.add(_packed.EXTENSION)  # its lists of models all share this set

    @functools.wraps(original)
    def load_torch_file(ckpt: Any, *arguments: Any, **options: Any) -> Any:
        if not host.active or not isinstance(ckpt, str) or not os.path.isfile(ckpt):
            return original(ckpt, *arguments, **options)
        loads[ckpt] += 1
        opened_ahead.pop(ckpt, None)
        if _packed.is_packed(ckpt):
            read_whole.add(ckpt)
            return _load_packed(ckpt, inspect.signature(original).bind(ckpt, *arguments, **options).arguments)
        if _is_read_whole(ckpt):  # through safe_open or torch.load, which are patched
            read_whole.add(ckpt)
            return original(ckpt, *arguments, **options)
        path, token = cached_path(ckpt), bypass_safe_open.set(True)
        try:
            result = original(path, *arguments, **options)
        finally:
            bypass_safe_open.reset(token)
        _serve_lazy_reads(path)
        return result

    host.replace_everywhere(original, load_torch_file)


def _load_packed(path: str, given: dict[str, Any]) -> Any:
    reader = Reader(os.path.abspath(path))
    file = reader.checkpoint
    if file.format == "gguf":
        raise Error(f"{path!r} holds GGUF, which ComfyUI's loaders cannot read. Use one of Tensorlift's Stream nodes.")
    stored = _packed.read(reader, given.get("device") or "cpu")
    tensors = {name: stored[old] for name, old in sorted(file.of_model(None).items())}
    metadata = file.metadata() if file.format == "safetensors" else None
    return (tensors, metadata) if given.get("return_metadata") else tensors


def is_streamable(path: str) -> bool:
    """For a stock loader."""
    return is_safetensors(path) or _packed.is_packed(path) or path.lower().endswith(PICKLES)


def loaded_size(path: str) -> int:
    return Checkpoint(path).bytes if _packed.is_packed(path) else os.path.getsize(path)


def _is_read_whole(path: str) -> bool:
    """ComfyUI copies the tensors of a safetensors file, so RAM must hold it twice."""
    if is_safetensors(path):
        return not comfy.memory_management.aimdo_enabled and os.path.getsize(path) <= total_ram() / 3
    return not getattr(comfy.utils, "MMAP_TORCH_FILES", False)


def is_safetensors(path: str) -> bool:
    return path.lower().endswith((".safetensors", ".sft"))


def is_gguf(path: str) -> bool:
    """Only a .tlpack is opened: on many mounts, that drops a file's cached pages."""
    return Checkpoint(path).format == "gguf" if _packed.is_packed(path) else path.lower().endswith(".gguf")


def open_to_stream(path: str) -> Checkpoint:
    stamp = _stamp(path)
    _stamps.setdefault(path, stamp)
    then, checkpoint = opened_ahead.pop(path, (None, None))
    _streaming[path] = opened = checkpoint if checkpoint and then == stamp else Checkpoint(path)
    return opened


def changes(name: str) -> int:
    """How often a streamed file of this name has been found touched or replaced."""
    paths = [path for path in _stamps if os.path.normpath(path).endswith(os.sep + os.path.normpath(name))]
    for path in paths:
        if (stamp := _stamp(path)) != _stamps[path]:
            _stamps[path] = stamp
            _streaming.pop(path, None)
            _changes[path] += 1
    return sum(_changes[path] for path in paths)


def _stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def forget(folder: str) -> None:
    for table in (loads, _stamps):
        for path in [path for path in table if os.path.dirname(path) == folder]:
            del table[path]


def total_ram() -> int:
    """Within the container's limit, which ComfyUI does not see."""
    return _native.find_device("cpu")["memory"]


def _serve_lazy_reads(path: str) -> None:
    """ComfyUI has mapped the file, and would fetch it from a network volume one page fault at a time."""
    if is_safetensors(path):
        reader = _fallback.open_file(path)
        checkpoint = reader.checkpoint if reader else None
    else:
        checkpoint = _pickles.open_raw(path)
    if checkpoint and checkpoint.remote:
        prefetch(checkpoint)
    elif checkpoint:
        fallbacks["a local file that ComfyUI maps and reads as it goes"] += 1


def prefetch(checkpoint: Checkpoint) -> bool:
    """Starts to read a file into the page cache, which the kernel can reclaim. False if it would evict itself."""
    name = checkpoint.files[0]
    if checkpoint.bytes > total_ram() // 2:
        fallbacks["a file too large to fetch into the page cache"] += 1
        return False
    if name not in _prefetching:
        _prefetching.add(name)
        threading.Thread(target=_fill_page_cache, args=(checkpoint,), name="tensorlift prefetch", daemon=True).start()
    return True


def fetch_ahead(path: str) -> None:
    """Reads a file into the page cache, unless a loader has read it, and returns when that has ended."""
    if path in _prefetching or path in read_whole:
        return
    streamable, stamp = is_safetensors(path) or path.lower().endswith(".gguf"), _stamp(path)
    checkpoint = _streaming.get(path) if _stamps.get(path) == stamp else None
    if checkpoint is None:
        checkpoint = Checkpoint(path, raw=not streamable)
        if streamable:
            opened_ahead[path] = stamp, checkpoint
    _prefetching.add(checkpoint.files[0])
    _fill_page_cache(checkpoint, path)


def _fill_page_cache(checkpoint: Checkpoint, path: str = "") -> None:
    """At low priority. It stops if a loader reads `path` whole, or the bytes would cross the network twice."""
    targets: list[_native._Target] = [
        (entry.number, None, _dtypes.describe(entry.dtype).code, entry.bytes, 0, 0, None)
        for entry in checkpoint.tensors.values()
    ]
    try:
        transfer = _native.Transfer(checkpoint.engine, "buffered", checkpoint.bytes, True)
        transfer.load(checkpoint.handle, targets, None)
        while path not in read_whole and not transfer.wait(_POLL_SECONDS, None):
            pass
    except (_native.Error, OSError) as error:
        logging.warning(f"Tensorlift stopped prefetching: {error}")
    finally:
        _prefetching.discard(checkpoint.files[0])
