"""Fingerprints of weights, for a namespace. They cover every byte, and are equal on any host for equal weights."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .._core import framework as _framework
from .._core.checkpoint import Checkpoint
from .._core.engine import engine
from .._core.read import Request, read
from .._native import Error
from .keys import digest

_SUFFIXES = (".safetensors", ".gguf", ".tlpack", ".bin", ".pt", ".pth")
# These affect how the weights are used: quantisation, processors, which shards count, and the model's own code.
_CONFIGS = ("config.json", "params.json", ".index.json", ".py")
_OTHER_CONFIGS = ("generation_config.json", "tokenizer_config.json")
_THREADS = 16
_SEGMENT_BYTES = 8 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 4096

# A file system's clock can be this coarse, so a younger file could change again and keep its times.
_SETTLED_SECONDS = 2


def fingerprint_files(
    source: str | os.PathLike[str], cache: str | os.PathLike[str] | None = None, local_copies: bool = False
) -> bytes:
    """The hash of a local file, or of the weights and configuration in a model's or an adapter's folder.

    Each version of a file is read once, and its hash kept in the folder `cache`. Later calls make a few small reads.
    `local_copies` reads a volume's files through the local cache: for a caller whose weights came that way.
    """
    source = Path(source)
    if not source.is_dir():
        return _file_hash(source, cache, local_copies)
    files = _files_in(source)
    if not any(file.suffix in _SUFFIXES for file in files):
        raise FileNotFoundError(f"{str(source)!r} holds no weights. Name the folder that the model is loaded from.")
    return digest(*(field for file in files for field in (file.name, _file_hash(file, cache, local_copies))))


def change_times(source: str | os.PathLike[str]) -> list[int]:
    """The ctimes, in nanoseconds, of what `fingerprint_files` reads and of the symlinks that lead there."""
    source = Path(source).absolute()
    links = [folder for folder in source.parents if folder.is_symlink()]
    paths = [source, *(_files_in(source) if source.is_dir() else ())]
    return [status.st_ctime_ns for status in [*map(Path.lstat, links + paths), *map(Path.stat, paths)]]


def fingerprint_tensors(tensors: Sequence[Any]) -> list[bytes]:
    """A hash of each tensor's dtype, shape and values, as the work on the current stream leaves them."""
    current = engine()

    def fingerprint(tensor: Any, framework: _framework.Framework, place: _framework.OpenDevice) -> bytes:
        values = tensor
        if not (place.handle and framework.is_packed(tensor)):
            values, place = framework.pack(tensor, True), framework.open_device(current, "cpu")
        content = current.digest(place.handle, place.stream, framework.address(values), values.nbytes)
        return digest(str(tensor.dtype), *tensor.shape, content)

    frameworks = [_framework.of_tensor("a weight", tensor) for tensor in tensors]
    places = [
        each.open_device(current, each.device_of(tensor)) for each, tensor in zip(frameworks, tensors, strict=True)
    ]
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(fingerprint, tensors, frameworks, places))


def fingerprint_in_place(tensors: Sequence[Any]) -> bytes:
    """One hash of PyTorch tensors, taken on their GPU, and so fast enough for each request. It varies by device."""
    from . import gpu_hash

    by_gpu: dict[Any, list[Any]] = {}
    others: list[Any] = []
    for tensor in tensors:
        on_gpu = tensor.is_cuda and gpu_hash.is_supported(tensor.device)
        (by_gpu.setdefault(tensor.device, []) if on_gpu else others).append(tensor)
    layout = repr(
        [
            (tensor.dtype, tuple(tensor.shape), str(tensor.device) if len(by_gpu) > 1 else tensor.is_cuda)
            for tensor in tensors
        ]
    )
    return digest(layout, *map(gpu_hash.hash_tensors, by_gpu.values()), *fingerprint_tensors(others))


def _files_in(folder: Path) -> list[Path]:
    named = (file for file in folder.iterdir() if file.name.endswith(_SUFFIXES + _CONFIGS))
    return sorted(file for file in named if file.name not in _OTHER_CONFIGS and file.is_file())


def _hash(file: Path, offsets: Iterable[int], size: int, local_copies: bool = False) -> bytes:
    def hash_batch(batch: list[Request]) -> list[bytes]:
        return [hashlib.sha256(data).digest() for data in read(opened, batch, "np")]

    requests = [Request("data", slice=slice(offset, offset + size)) for offset in offsets]
    count = _SEGMENT_BYTES // size  # so that the samples share one transfer
    batches = (requests[at : at + count] for at in range(0, len(requests), count))
    try:
        with (
            Checkpoint(file, cache=None if local_copies else "", raw=True) as opened,
            ThreadPoolExecutor(_THREADS) as pool,
        ):
            return digest(*(each for hashes in pool.map(hash_batch, batches) for each in hashes))
    except Error as error:
        raise OSError(str(error)) from error


def _version(file: Path) -> bytes:
    """Samples of the content back up the times, since some mounts let their users set the ctime."""
    status = file.stat()
    samples = _hash(file, (status.st_size * i // _SAMPLES for i in range(_SAMPLES)), _SAMPLE_BYTES)
    return digest(str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, samples)


def _file_hash(file: Path, cache: str | os.PathLike[str] | None, local_copies: bool) -> bytes:
    version, status = _version(file), file.stat()
    # An image such as squashfs gives every version of a file the same times, in whole seconds.
    fixed_times = status.st_ctime_ns == status.st_mtime_ns and status.st_ctime_ns % 10**9 == 0
    record = None if cache is None or fixed_times else Path(cache, version.hex())
    with contextlib.suppress(OSError):
        if record and (recorded := record.read_bytes())[32:] == digest(version, recorded[:32]):
            return recorded[:32]
    settled = abs(time.time() - max(status.st_mtime, status.st_ctime)) > _SETTLED_SECONDS
    content = _hash(file, range(0, status.st_size, _SEGMENT_BYTES), _SEGMENT_BYTES, local_copies)
    if _version(file) != version:
        raise OSError(f"{str(file)!r} changed while it was read. Start again once it is whole.")
    if record and settled:
        with contextlib.suppress(OSError):  # without the record, the next start only takes longer
            _write_atomically(record, content + digest(version, content))
    return content


def _write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, temp = tempfile.mkstemp(dir=path.parent)
    with os.fdopen(handle, "wb") as opened:
        opened.write(data)
    os.replace(temp, path)
