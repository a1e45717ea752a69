"""`torch.load`: PyTorch parses the file and builds the object as usual, while the engine reads ahead of it."""

import contextlib
import functools
import inspect
import io
import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ._patching.host import Host
from ._patching.probe import Probe, in_self_test

# PyTorch reads a smaller file as fast by itself.
_MIN_REMOTE_BYTES = 1 << 20
_MIN_LOCAL_BYTES = 64 << 20

_is_remote: dict[int, bool] = {}  # by device number, so that a program's many small local files cost one open


def install(host: Host, module: ModuleType) -> None:
    hooks = {"_open_zipfile_reader": "name_or_buffer", "_load": "zip_file map_location", "_legacy_load": "f"}
    if host.has_hooks("torch.load", {f"{module.__name__}:{name}": each for name, each in hooks.items()}):
        probe = Probe(host, "torch.load", "torch_load")
        host.replace(module, "_open_zipfile_reader", _patch_opener(module._open_zipfile_reader))
        host.replace(module, "_load", _patch_load(probe, module._load))
        host.replace(module, "_legacy_load", _patch_legacy_load(probe, module._legacy_load))


_files: dict[int, Any] = {}  # by the id of the zip reader that is open on each


def _patch_opener(opener: Any) -> type:
    class _open_zipfile_reader(opener):  # type: ignore[misc]
        def __init__(self, name_or_buffer: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(name_or_buffer, *args, **kwargs)
            self._source = name_or_buffer

        def __enter__(self) -> Any:
            reader = super().__enter__()
            self._key = id(reader)
            _files[self._key] = self._source
            return reader

        def __exit__(self, *exception: object) -> Any:
            del _files[self._key]
            return super().__exit__(*exception)

    return _open_zipfile_reader


def _open(probe: Probe, file: Any, reads_whole: bool) -> Any:
    """The same file as a raw checkpoint, or None to leave it to PyTorch."""
    if type(file) is not io.BufferedReader or not isinstance(getattr(file, "name", None), str | os.PathLike):
        return None
    status = os.fstat(file.fileno())

    def is_worth_it() -> bool:
        if _is_remote.get(status.st_dev, True):
            return status.st_size >= _MIN_REMOTE_BYTES or in_self_test()
        return (reads_whole and status.st_size >= _MIN_LOCAL_BYTES) or in_self_test()

    if not is_worth_it():
        return None
    from ._patching import fallback, pickles

    checkpoint = pickles.open_raw(file.name)
    with contextlib.suppress(OSError):
        if checkpoint and os.path.samestat(status, os.stat(file.name)):
            _is_remote[status.st_dev] = checkpoint.remote
            return checkpoint if is_worth_it() and fallback.passes(probe) else None
    return None


def _patch_load(probe: Probe, load: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(load)

    @functools.wraps(load)
    def _load(zip_file: Any, *args: Any, **kwargs: Any) -> Any:
        file = _files.get(id(zip_file))
        checkpoint = _open(probe, file, reads_whole=kwargs.get("overall_storage") is None)
        if checkpoint is None:
            return load(zip_file, *args, **kwargs)
        from .._internal.torch import PREFETCH_BYTES
        from ._patching.pickle_readers import ZipReader

        keeps_all = str(signature.bind(zip_file, *args, **kwargs).arguments["map_location"]) == "cpu"
        with ZipReader(zip_file, file, checkpoint, math.inf if keeps_all else PREFETCH_BYTES) as reader:
            return load(reader, *args, **kwargs)

    return _load


def _patch_legacy_load(probe: Probe, load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def _legacy_load(f: Any, *args: Any, **kwargs: Any) -> Any:
        # The oldest form is a tar, which PyTorch reads only from a real file. A local file would be copied twice.
        is_pickle = type(f) is io.BufferedReader and f.seekable() and not f.tell() and f.peek(1).startswith(b"\x80")
        checkpoint = _open(probe, f, reads_whole=False) if is_pickle else None
        if checkpoint is None:
            return load(f, *args, **kwargs)
        from ._patching.pickle_readers import SequentialFile

        with io.BufferedReader(SequentialFile(f, checkpoint)) as ahead:
            result = load(ahead, *args, **kwargs)
            f.seek(ahead.tell())  # another object may follow
        return result

    return _legacy_load
