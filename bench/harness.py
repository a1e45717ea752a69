"""What the benchmarks share: fresh processes, the page cache, peak bandwidths, a simulated volume and the results.

Rates are in bytes per second. A ceiling is the bandwidth of raw reads or copies, with no loader.
The parent process never starts CUDA, so that it can fork a fresh child for each trial.
"""

import contextlib
import json
import mmap
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
MIB = 1 << 20
BUILD = Path(os.environ.get("TENSORLIFT_BUILD", Path(__file__).parent.parent / "build"))


class TrialError(Exception):
    """A trial's process failed, or did not finish."""


def in_child(
    function: Callable[..., T], *arguments: Any, env: Mapping[str, str] | None = None, limit: float = 300
) -> T:
    """Calls a function in a forked child, which has this process's imports but no GPU context and no engine."""

    def child() -> None:
        os.environ.update(env or {})
        try:
            sender.send((True, function(*arguments)))
        except BaseException:
            sender.send((False, traceback.format_exc(limit=-3)))
        os._exit(0)

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        succeeded, result = receiver.recv() if receiver.poll(limit) else (False, f"no result in {limit} s")
    except EOFError:
        succeeded, result = False, "its process died"
    process.kill()
    process.join()
    if not succeeded:
        raise TrialError(result)
    return result  # type: ignore[no-any-return]


def files_of(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def drop_cache(path: Path) -> None:
    """Takes a file, or a folder's files, out of the page cache."""
    for file in files_of(path):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def buffers(count: int, size: int) -> list[mmap.mmap]:
    """Aligned for direct reads, and already faulted in."""
    made = [mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) for _ in range(count)]
    for buffer in made:
        with contextlib.suppress(OSError):
            buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(bytes(size))
    return made


def read_rate(path: Path, threads: int, size: int, *, direct: bool, advice: int = os.POSIX_FADV_NORMAL) -> float:
    """Reads a whole file with raw `pread`s, which the threads interleave."""
    handle = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))
    os.posix_fadvise(handle, 0, 0, advice)
    length = os.fstat(handle).st_size
    offsets = iter(range(0, length, size))

    def read(buffer: mmap.mmap) -> None:
        for offset in offsets:
            os.preadv(handle, [buffer], offset)

    ready, began = buffers(threads, size), time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, ready))
    seconds = time.perf_counter() - began
    os.close(handle)
    return length / seconds


WRITE_SETTINGS = [(4, 16), (16, 4), (32, 1)]  # threads, and MiB in a request


def write_rate(path: Path, length: int, threads: int, size: int) -> float:
    """Writes a new file with raw direct `pwrite`s, which the threads interleave, and syncs it."""
    offsets = iter(range(0, length, size))

    def write(buffer: mmap.mmap) -> int:
        return sum(os.pwrite(handle, buffer, offset) for offset in offsets)

    buffers = [mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) for _ in range(threads)]
    for buffer in buffers:
        with contextlib.suppress(OSError):
            buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(size))
    began = time.perf_counter()
    handle = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_DIRECT)
    os.posix_fallocate(handle, 0, length + size)
    with ThreadPoolExecutor(threads) as pool:
        written = sum(pool.map(write, buffers))
    os.fsync(handle)
    seconds = time.perf_counter() - began
    os.close(handle)
    discard(path)
    return written / seconds


def discard(path: Path) -> None:
    """Commits the removal too, so that the next trial does not pay for it."""
    path.unlink()
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def warm(path: Path) -> None:
    """Brings a file, or a folder's files, into the page cache."""
    for file in files_of(path):
        read_rate(file, 8, 16 * MIB, direct=False)


def pcie_rates(repeats: int = 5) -> list[float]:
    """PyTorch's own copies of 1 GiB from pinned memory to the GPU. Call it through `in_child`."""
    import torch

    host = torch.ones(1 << 30, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    rates = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(4):
            device.copy_(host, non_blocking=True)
        torch.cuda.synchronize()
        rates.append(4 * host.numel() / (time.perf_counter() - began))
    return rates


class HostMemory:
    """The peak growth of this process's resident memory since the object was made."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self._before = self._field("VmRSS")

    @staticmethod
    def _field(name: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024

    def added(self) -> int:
        return self._field("VmHWM") - self._before


@contextlib.contextmanager
def volume(
    folder: Path, round_trip_ms: float = 2, stream_mb: float = 200, link_mb: float = 1000, max_background: int = 0
) -> Iterator[Path]:
    """Mounts a folder as a simulated network volume (slowfs.c), and yields the mount point."""
    point = Path(tempfile.mkdtemp(prefix="volume-"))
    settings = map(str, (round_trip_ms, stream_mb, link_mb, "slowfs", max_background))
    server = subprocess.Popen([BUILD / "bench" / "slowfs", folder, point, *settings], stderr=subprocess.PIPE, text=True)
    try:
        while f" {point} " not in Path("/proc/self/mounts").read_text():
            if server.poll() is not None:
                raise OSError(f"cannot mount a FUSE file system: {server.communicate()[1].strip()}")
            time.sleep(0.01)
        yield point
    finally:
        (folder / ".stall").unlink(missing_ok=True)
        if server.poll() is None:
            server.terminate()
            server.communicate()
        point.rmdir()


@dataclass
class Report:
    """Prints each figure as it comes, with its median, its spread and its share of the ceiling."""

    output: Path | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)

    def add(
        self,
        case: str,
        subject: str,
        values: Sequence[float],
        *,
        ceiling: float | None = None,
        unit: str = "GB/s",
        note: str = "",
    ) -> float:
        """Records values, which for "GB/s" and "MiB" are in bytes, and returns their median."""
        median, scale = statistics.median(values), {"GB/s": 1e9, "MiB": MIB}.get(unit, 1)
        share = median / ceiling if ceiling else None
        scaled = [value / scale for value in values]
        self.rows.append(
            {"case": case, "subject": subject, "unit": unit, "median": median / scale, "values": scaled}
            | {"share": share, "note": note}
        )
        spread = f"({min(scaled):.3g} to {max(scaled):.3g}, n={len(values)})"
        of_ceiling = f"{share:.1%}" if share else ""
        print(f"{case:14} {subject:22} {median / scale:7.3f} {unit:4} {spread:24} {of_ceiling:6} {note}", flush=True)
        if self.output:
            self.output.write_text("[\n" + ",\n".join(map(json.dumps, self.rows)) + "\n]\n")
        return median
