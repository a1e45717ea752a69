"""Which loads go through the engine, which stay with the host, and the report of both.

A patched load must end as it would have without the patch. So the host opens and validates each file too, and
any load that Tensorlift fails falls back to the host.
"""

import atexit
import collections
import concurrent.futures
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ... import _native
from ..._internal import FRAMEWORKS, Reader
from ..._internal import engine as _engine
from ..._internal import warnings as _warnings
from ..._native import Entry
from .probe import Probe, in_self_test

T = TypeVar("T")

ONLY_MAPPED = "a local file for the CPU is memory-mapped, not read (--disable-mmap reads it)"
_OPEN_THREADS = 16

# `tensorlift run` learns which files to read ahead next time from the engine's opens.
_UNDER_RUN = "TENSORLIFT_PREFETCH_PIPE" in os.environ
_MIN_PREFETCH_BYTES = 1 << 20

_DESCRIPTORS_PER_FILE = 2  # one of them for direct reads

fallbacks: collections.Counter[str] = collections.Counter()
"""How many loads were left to a host's own loader, by reason."""


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def mapping_is_disabled() -> bool:
    return _is_on("TENSORLIFT_DISABLE_MMAP") and not in_self_test()  # which covers both ways


def with_fallback(patched: Callable[[], T], original: Callable[[], T], reader: Reader | None = None) -> T:
    """Calls `patched`, whose warnings are only logged. If that fails, calls `original`."""
    try:
        with _warnings.logged():
            return patched()
    except Exception as error:
        if reader and reader.has_shrunk():  # the host would read its mapping, and die of SIGBUS
            raise
        cause = str(error)
    result = original()
    if in_self_test():
        return result
    if not fallbacks[cause]:
        _warnings.log(f"Tensorlift left a load to the program's own loader: {cause}")
    fallbacks[cause] += 1
    return result


def passes(probe: Probe) -> bool:
    """Call it just before serving a load, so that a program with no such load runs no self-test."""
    if probe.passes():
        return True
    if probe.failure and not in_self_test():
        fallbacks[probe.failure] += 1
    return False


def fits_limits(files: int) -> bool:
    """Whether the process's limits let the engine open so many more files, and leave the host all that it needs."""
    if sys.platform == "win32":
        return True
    import resource

    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        fallbacks["a process with a limit on its address space (ulimit -v)"] += files
        return False
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
    if limit != resource.RLIM_INFINITY and lowest_free + files * _DESCRIPTORS_PER_FILE > limit * 3 // 4:
        fallbacks["a process that is short of file descriptors (ulimit -n)"] += files
        return False
    return True


def open_file(path: object) -> Reader | None:
    """None if the host must read the file itself, or raise its own error."""
    readers = open_files([path])
    return readers[0] if readers else None


def open_files(paths: Sequence[object], packed: bool = False) -> list[Reader] | None:
    """All of them or none. Unless `packed`, a .tlpack under another name is the host's to refuse."""

    def patched() -> list[Reader] | None:
        names = [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]
        files = [name for name in names if isinstance(name, str) and os.path.isfile(name)]
        if len(files) < len(paths) or not fits_limits(len(files)):
            return None
        # Absolute, so that no path is taken for a URL.
        readers = open_readers([os.path.join(os.getcwd(), name) if "://" in name else name for name in files])
        others = [reader.checkpoint.format for reader in readers if reader.checkpoint.format != "safetensors"]
        others += [".tlpack" for reader in readers if reader.checkpoint.compressed and not packed]
        fallbacks.update(f"a {other} file" for other in others)
        return None if others else readers

    return with_fallback(patched, lambda: None)


def open_readers(paths: Sequence[str]) -> list[Reader]:
    """On a network volume each takes a few round trips, so many are opened at once."""

    def open_one(path: str) -> Reader:
        with _warnings.logged():
            return Reader(path)

    if len(paths) == 1:
        return [open_one(paths[0])]
    with concurrent.futures.ThreadPoolExecutor(_OPEN_THREADS) as pool:
        return list(pool.map(open_one, paths))


def reads_for_cpu(reader: Reader) -> bool:
    """Mapping a local file costs nothing and shares the page cache; mapping a remote one fetches it fault by fault."""
    checkpoint = reader.checkpoint
    return checkpoint.remote or checkpoint.compressed or mapping_is_disabled() or in_self_test()


def is_only_mapped(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `safe_open` with these arguments stays with the host. It opens nothing, which would take as long."""
    try:
        filename = args[0] if args else kwargs["filename"]
        return (
            (args[1] if len(args) > 1 else kwargs["framework"]) in FRAMEWORKS
            and (args[2] if len(args) > 2 else kwargs.get("device", "cpu")) == "cpu"
            and kwargs.get("backend", "mmap") == "mmap"
            and not (_native.has_variable(b"TENSORLIFT_DISABLE_MMAP") and mapping_is_disabled())
            and not in_self_test()
            and _engine.engine().is_local(filename)
            and (not _UNDER_RUN or os.path.getsize(filename) < _MIN_PREFETCH_BYTES)
        )
    except Exception:
        return False


def is_supported(entry: Entry, framework: str = "pt") -> bool:
    """Whether every release of safetensors gives the same tensor as the engine. It reads the others itself."""
    differing = ("F4", "F6_", "F8", "BF16") if framework in ("np", "numpy") else ("F4", "F6_")
    return entry.bytes > 0 and not entry.dtype.startswith(differing)


class FallbackQueue:
    """A `PrefetchQueue` for a patched host. After a failure it frees everything, and the host reads the tensors."""

    def __init__(self, *, bounded: bool) -> None:
        from ..._internal.torch import PREFETCH_BYTES, PrefetchQueue

        self._queue: PrefetchQueue | None = PrefetchQueue(PREFETCH_BYTES if bounded else math.inf)

    def __enter__(self) -> "FallbackQueue":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._queue is not None:
            self._queue.__exit__()
        self._queue = None

    def add(
        self, reader: Reader, name: str, device: object, dtype: Any, original: Callable[[], Any], for_cpu: bool
    ) -> Callable[[], Any] | None:
        """A function that gives the tensor, or None to leave it to the host. `device` is an entry of a device map."""

        def give_up() -> Callable[[], Any]:
            self.__exit__()
            return original

        def take() -> Any:
            return original() if self._queue is None else with_fallback(patched, lambda: give_up()(), reader)

        target, checkpoint = _resolve_device(device), reader.checkpoint
        if target is None or (target.type == "cpu" and not for_cpu) or not is_supported(checkpoint.tensors[name]):
            return None
        if (queue := self._queue) is None:
            return original
        patched = with_fallback(lambda: queue.add_tensor(checkpoint, name, target, dtype), give_up, reader)
        return take


def _resolve_device(device: Any) -> Any:
    import torch

    from ..._internal.torch import resolve

    try:
        return resolve(torch.device("cpu" if device in (None, "disk") else device))
    except Exception:  # the meta device, or a mistake that the host then raises in its own way
        return None


def report_at_exit() -> None:
    """For `tensorlift run --gds-stats`."""
    if _is_on("TENSORLIFT_STATS"):
        atexit.register(_print_report)


def _print_report() -> None:
    """Says nothing in a process that opened no checkpoint, since programs start many subprocesses."""
    if lines := report_lines():
        print(f"tensorlift (process {os.getpid()}): " + "\n  ".join(lines), file=sys.stderr)


def report_lines() -> list[str]:
    left = [f"the program's own loader did {_count(count, 'load')}: {why}" for why, count in fallbacks.items()]
    return _engine_lines() + left


def _engine_lines() -> list[str]:
    stats = _engine.stats() if _engine.started() else None
    if not stats or not stats["bytes"]:
        return []
    lines = [f"moved {_amount(stats['bytes'], stats['seconds'])}, in {_count(stats['transfers'], 'transfer')}"]
    for path in stats["paths"]:
        kind = f"{path['io']} {'writes' if path['written'] else 'reads'}"
        lines.append(f"{kind}: {_amount(path['bytes'], path['seconds'])} ({path['reason']})")
    return lines + [f"warning: {message}" for message in stats["warnings"]]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _amount(size: int, seconds: float) -> str:
    rate = f", {_native.format_size(int(size / seconds))}/s" if seconds else ""
    return f"{_native.format_size(size)} in {seconds:.2f} s{rate}"
