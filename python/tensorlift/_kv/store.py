"""`KVStore` and `KVJob`."""

import functools
import operator
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from .. import _native
from .._core import framework as _framework
from .._core.engine import engine
from .._core.transfer import Future
from .._core.types import Device, KVStats, Path
from .._core.warnings import warn
from .pages import Layout, as_block

_STORAGE_ERRORS = ("full", "failed", "timeout")


@functools.cache
def _result_names() -> list[str]:
    return _native.kv_result_names()


class KVJob(Future[list[bool]]):
    """A put, a get or a lookup that is under way. Any thread may use it.

    `wait` tells whether each key was stored, found, or verified and put in place. A missed block's bytes are undefined.
    It keeps its tensors alive until it ends. Dropping it cancels a get or a lookup; a put goes on.
    """

    def __init__(self, handle: _native.KVJob, store: object) -> None:
        self._state: _native.KVJob | list[int] = handle  # the results alone, once the store has closed
        self._store = store  # which would close with its last reference

    def wait_layer(self, layer: int, timeout: float | None = None) -> list[bool]:
        """For a get: whether each block's layers up to this one are verified and in place. A later one can fail."""
        if operator.index(layer) < 0:
            raise ValueError(f"there is no layer {layer}: they count from 0.")
        return self._wait_for(layer, timeout)

    def done(self) -> bool:
        """Whether every key has its result, and nothing touches the tensors."""
        state = self._state
        return isinstance(state, list) or state.done()

    def results(self) -> list[str]:
        """What has become of each key so far: "ok", "pending", "absent", "damaged" and so on. It does not wait."""
        state, names = self._state, _result_names()
        return [names[result] for result in (state if isinstance(state, list) else state.wait(0)[1])]

    def cancel(self) -> None:
        """Drops the work that has not begun. Wait before reusing the tensors."""
        state = self._state
        if not isinstance(state, list):
            state.cancel()

    def fileno(self) -> int:
        """A descriptor that becomes readable at the end, and is valid while the job and its store are."""
        state = self._state
        if isinstance(state, list):
            raise ValueError("the job's store is closed, so it has ended and has no descriptor.")
        return state.descriptor()

    def _poll(self, seconds: float, stage: int | None) -> list[bool] | None:
        state, layer = self._state, -1 if stage is None else stage
        reached, results = (True, state) if isinstance(state, list) else state.wait(seconds, layer)
        return [not result for result in results] if reached else None

    def _detach(self) -> None:
        """Waits for the end, then releases the handle, which would keep the store's threads and RAM alive."""
        state = self._state
        if not isinstance(state, list):
            self.wait()
            self._state = state.wait(0)[1]


class _PendingPuts:
    """Holds the running puts, so that dropping a job does not cancel it."""

    def __init__(self, store: _native.KVStore) -> None:
        self._store = store
        self._jobs: set[_native.KVJob] = set()
        self._process = os.getpid()
        self._warned = False

    def add(self, job: _native.KVJob) -> None:
        self._jobs.add(job)

    def reap(self) -> None:
        """Releases the finished puts, and with them their tensors."""
        for job in self._jobs.copy():
            if job.done():
                self._jobs.discard(job)
                self._warn_of_errors(job.wait(0)[1])

    def cancel(self) -> None:
        for job in self._jobs.copy():
            job.cancel()

    def drain(self) -> None:
        if self._process != os.getpid():
            return
        try:
            for job in self._jobs.copy():
                KVJob(job, None).wait()
        finally:
            self.cancel()  # after Ctrl-C
        self.reap()

    def _warn_of_errors(self, results: list[int]) -> None:
        """Callers often ignore a put's results, so the first storage error is also a warning."""
        if not self._warned and any(_result_names()[result] in _STORAGE_ERRORS for result in set(results)):
            self._warned = True
            warn(f"the KV store could not keep a block (stats() counts the rest): {self._store.stats()['last_error']}")


class KVStore:
    """Attention state in folders that many processes and hosts may share. Every byte that it returns is verified.

    A block is a list with an item for each layer: a tensor or view of any strides, or a list of them. `KVPages` makes
    blocks of a paged cache. Keys are bytes, in the order of their prefix. Any thread may use the store.

    Args:
        folders: One folder, or several to spread the entries over. They are made if absent.
        namespace: Identifies everything that changes the bytes behind a key: weights, dtype, layout and parallelism.
        capacity: The most that the folders may hold, over all namespaces, such as "500GiB". 0 or None is no limit.
        min_free: What to leave free on each file system.
        ram: Pinned RAM that keeps recent blocks.
        queue: Bytes of unfinished puts, beyond which a put is "busy".
        timeout: Seconds that a job may take.
        io: "auto", "buffered", "direct", "gds" or "cufile". Opening fails if a folder does not offer the last two.
        device: The GPU that "gds" and "cufile" are checked for.
        trust_gds: Do not read back and verify the uncompressed entries that GPUDirect Storage delivers.
        share: Let the folders' group read, add and evict entries. They reveal prompts, so by default it cannot.
    """

    def __init__(
        self,
        folders: Path | Iterable[Path],
        *,
        namespace: str | bytes,
        capacity: int | str | None = None,
        min_free: int | str | None = None,
        ram: int | str | None = None,
        queue: int | str | None = None,
        timeout: float | None = None,
        io: str | None = None,
        device: "Device | None" = None,
        trust_gds: bool = False,
        share: bool = False,
    ) -> None:
        if not isinstance(namespace, str | bytes):
            raise TypeError(f"the namespace is a {type(namespace).__name__}. Give a string or bytes.")
        listed = [folders] if isinstance(folders, str | bytes | os.PathLike) else folders
        self._engine = engine()
        handle = _native.KVStore(
            self._engine,
            [os.fsencode(folder).decode(errors="surrogateescape") for folder in listed],
            namespace.encode() if isinstance(namespace, str) else namespace,
            0 if capacity is None else _native.parse_size(str(capacity)),
            _size(min_free),
            0 if ram is None else _native.parse_size(str(ram)),
            _size(queue),
            _seconds(timeout),
            io,
            self._open_device("auto" if device is None and io in ("gds", "cufile") else device),
            trust_gds,
            share,
        )
        self._open: tuple[_native.KVStore, _PendingPuts] | None = handle, _PendingPuts(handle)
        self._jobs: weakref.WeakSet[KVJob] = weakref.WeakSet()
        self._lock = threading.RLock()  # so that `close` misses no job
        self._process = os.getpid()
        self._drain = weakref.finalize(self, self._open[1].drain)  # also when the interpreter exits

    def __enter__(self) -> "KVStore":
        return self

    def __exit__(self, kind: object, error: object, frames: object) -> None:
        if isinstance(error, KeyboardInterrupt) and self._open:
            self._open[1].cancel()
        self.close()

    def close(self) -> None:
        """Waits for the puts, and cancels the other jobs. Their results can still be read."""
        if self._process != os.getpid():
            return
        with self._lock:
            self._open, jobs = None, list(self._jobs)
        try:
            self._drain()
        finally:
            for job in jobs:
                job.cancel()
            for job in jobs:
                job._detach()

    def put(
        self,
        keys: Sequence[bytes],
        blocks: Sequence[Any],
        *,
        parent: bytes | None = None,
        timeout: float | None = None,
    ) -> KVJob:
        """Starts to store a block for each key, after the work that is on the current stream.

        Leave the tensors unchanged until the job has ended. `parent` is the key before the first, where the blocks
        continue a prefix: eviction drops a prefix's end before its start.
        """
        return self._start(True, keys, blocks, parent, timeout)

    def get(self, keys: Sequence[bytes], blocks: Sequence[Any], *, timeout: float | None = None) -> KVJob:
        """Starts to fill each block, after the work that is on the current stream. Sizes and dtypes are as put."""
        return self._start(False, keys, blocks, None, timeout)

    def start_lookup(self, keys: Sequence[bytes], *, prefix: bool = False, timeout: float | None = None) -> KVJob:
        """Starts to find out which keys are stored. With `prefix`, every key after the first miss is "skipped"."""
        handle, _ = self._check_open()
        return self._track(handle.lookup(_keys(keys), prefix, _seconds(timeout)), None)

    def lookup(self, keys: Sequence[bytes]) -> list[bool]:
        """Whether each key is stored. Only a get verifies its bytes, and it may be evicted before that."""
        return self.start_lookup(keys).wait()

    def longest_prefix(self, keys: Sequence[bytes]) -> int:
        """How many keys are stored before the first that is not."""
        return [*self.start_lookup(keys, prefix=True).wait(), False].index(False)

    def stats(self) -> KVStats:
        """This store's ended jobs: keys by result, bytes and time. It touches no storage."""
        stats = self._check_open()[0].stats()
        for kind in ("puts", "gets", "lookups"):
            counts = zip(_result_names(), stats[kind]["results"], strict=False)
            stats[kind]["results"] = {name: count for name, count in counts if name != "pending"}
        return stats  # type: ignore[return-value]

    def _open_device(self, device: "Device | None") -> int:
        if device is None:
            return 0
        if isinstance(device, str):
            return self._engine.open_device(device)
        return _framework.by_name("pt").open_device(self._engine, device).handle

    def _check_open(self) -> tuple[_native.KVStore, _PendingPuts]:
        if self._process != os.getpid():
            raise _native.Error("this KV store belongs to the process that forked this one. Open another here.")
        opened = self._open
        if opened is None:
            raise ValueError("the KV store is closed. Open it again.")
        opened[1].reap()
        return opened

    def _start(
        self, put: bool, keys: Sequence[bytes], blocks: Sequence[Any], parent: bytes | None, timeout: float | None
    ) -> KVJob:
        handle, puts = self._check_open()
        keys, blocks = _keys(keys), [as_block(block) for block in blocks]
        if len(keys) != len(blocks):
            raise ValueError(f"there are {len(keys)} keys and {len(blocks)} blocks. Give a block for each key.")
        numbers: dict[Layout, int] = {}
        indexed = tuple(
            (key, numbers.setdefault(layout, len(numbers)), pages)
            for key, (layout, pages) in zip(keys, blocks, strict=True)
        )
        places = ((layout.open_device(self._engine, not put), layout) for layout in numbers)
        layouts = tuple((place.handle, place.stream, layout.parts, layout.tag_hash) for place, layout in places)
        job = handle.move(put, layouts, indexed, parent, _seconds(timeout), numbers)
        return self._track(job, puts if put else None)

    def _track(self, handle: _native.KVJob, puts: _PendingPuts | None) -> KVJob:
        job = KVJob(handle, self)
        with self._lock:
            if self._open is None:
                raise ValueError("the KV store was closed while the job began. Open it again.")
            self._jobs.add(job)
            if puts:
                puts.add(handle)
        return job


def _keys(keys: Sequence[bytes]) -> tuple[bytes, ...]:
    if isinstance(keys, str | bytes):
        raise TypeError(f"{keys!r:.80} is one key. Give a list of them.")
    return tuple(keys)


def _size(size: int | str | None) -> int:
    """To the library 0 means the default, so an explicit 0 becomes 1 byte."""
    return 0 if size is None else max(1, _native.parse_size(str(size)))


def _seconds(timeout: float | None) -> float:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"the timeout is {timeout}. Give seconds above 0, or None for the default.")
    return timeout or 0
