"""One rank's side: it starts the gets and puts that the scheduler asks for, and never waits for one."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import torch

from ..._internal.kv import KVJob, KVPages, KVStore
from . import log
from ._types import Entry, Load, OpResult, SchedulerMetadata, WorkerMetadata, stored_key

_WARN_EVERY_SECONDS = 60


class GroupPages:
    """A group's pages, found from shapes and strides alone. `layers` has each layer's tensor and page size.

    Every attention back end gets a layer as [pages, heads, tokens, content], with the axes in any order in memory, and
    some split each of the `count` pages along the first. The inside of a page is opaque, and is copied as it is. An
    extensible cache may show more pages than `count`, which have no memory behind them.
    """

    def __init__(self, layers: Mapping[str, tuple[torch.Tensor, int]], count: int) -> None:
        views: dict[int, torch.Tensor] = {}
        self.layout: list[str] = []  # for the namespace, so it must not depend on `count`
        for name, (tensor, page_bytes) in layers.items():
            view, order = _in_memory_order(name, tensor, count, page_bytes)
            first = views.setdefault(view.data_ptr(), view)  # some layers read another's cache
            if (first.shape, first.stride()) != (view.shape, view.stride()):
                _refuse(name, tensor, "overlaps another layer")
            self.layout.append(f"{name} {tensor.dtype} {list(tensor.shape[1:])} {order} {first is view}")
        self._views = [view.view(torch.uint8) for view in views.values()]
        self.page_bytes = sum(view[0].numel() for view in self._views)
        # In their own dtypes, by which the store compresses them. Recurrent states come as int8, and are mixed.
        self.blocks = KVPages([v.view(torch.uint8) if v.dtype == torch.int8 else v for v in views.values()])

    def clear(self, pages: Sequence[int]) -> None:
        """What a failed get leaves may read as NaN, which some kernels let through their masks."""
        index = torch.tensor(pages, device=self._views[0].device)
        for view in self._views:
            view.index_fill_(0, index, 0)


def _in_memory_order(name: str, tensor: torch.Tensor, count: int, page_bytes: int) -> tuple[torch.Tensor, list[int]]:
    """A view with pages first and the other axes by falling stride, so that a page has the fewest segments."""
    if not isinstance(tensor, torch.Tensor) or tensor.dim() != 4 or tensor.stride(3) != 1:
        _refuse(name, tensor, "is not pages of [heads, tokens, content]")
    cuts, rest = divmod(page_bytes, tensor[0].nbytes)
    if rest or len(tensor) < count * cuts:
        _refuse(name, tensor, f"does not show {count} pages of {page_bytes} bytes")
    view = torch.unflatten(tensor[: count * cuts], 0, (count, cuts))
    axes = [*sorted(range(1, 4), key=view.stride, reverse=True), 4]
    return view.permute(0, *axes), [axis for axis in axes if view.shape[axis] > 1]


def _refuse(name: str, tensor: object, why: str) -> NoReturn:
    shown = f"{list(tensor.shape)}, strides {tensor.stride()}" if isinstance(tensor, torch.Tensor) else type(tensor)
    raise ValueError(
        f"the KV cache of {name} ({shown}) {why}, so Tensorlift cannot store it. "
        "Choose another attention back end, or run without the connector."
    )


class _Running(NamedTuple):
    jobs: list[tuple[KVJob, list[Entry]]]
    load: Load | None


@dataclass
class Finished:
    """The results to report to vLLM in this step."""

    metadata: WorkerMetadata = field(default_factory=WorkerMetadata)
    loaded_requests: set[str] = field(default_factory=set)  # with or without success
    failed_requests: set[str] = field(default_factory=set)
    failed_pages: set[int] = field(default_factory=set)


class Worker:
    """`groups` omits those without a layer on this rank. Of the ranks that share a shard, only one `writes`."""

    def __init__(self, store: KVStore, groups: dict[int, GroupPages], shard: int, writes: bool) -> None:
        self._store, self._groups, self._shard, self._writes = store, groups, shard, writes
        self._running: dict[int, _Running] = {}
        self._timers: list[OpResult] = []
        self._busy_seconds = 0.0
        self._last_warning = -math.inf
        self._epoch, self._stale_epoch = 0, -1

    def mark_stale(self) -> None:
        """Nothing is loaded or saved from now on, until the scheduler has made new keys."""
        self._stale_epoch = self._epoch

    def stop(self) -> None:
        """Also waits until no job touches the cache. The next poll reports those that it cut short."""
        self.mark_stale()
        jobs = [job for each in self._running.values() for job, _ in each.jobs]
        for job in jobs:
            job.cancel()
        for job in jobs:
            job.wait()

    def start_loads(self, metadata: SchedulerMetadata) -> None:
        self._epoch = metadata.epoch
        for requested in metadata.loads:
            load = requested._replace(feasible=False) if self._stale else requested
            by_group = ([entry for entry in load.entries if entry.group == group] for group in self._groups)
            jobs = [(self._get(entries), entries) for entries in by_group if entries and load.feasible]
            self._running[load.op_id] = _Running(jobs, load)
        for op_id in self._running.keys() & metadata.cancel:
            for job, _ in self._running[op_id].jobs:
                job.cancel()
        if metadata.timer is not None:
            self._timers.append(OpResult(metadata.timer))

    def start_saves(self, metadata: SchedulerMetadata) -> None:
        """Call it once the step's work is on the stream."""
        for op_id, entry, parent in metadata.saves:
            mine = self._writes and not self._stale and entry.group in self._groups
            self._running[op_id] = _Running([(self._put(entry, parent), [entry])] if mine else [], None)

    def poll(self) -> Finished:
        finished, self._timers = Finished(WorkerMetadata(self._timers, self._epoch if self._stale else -1)), []
        done = {op_id: each for op_id, each in self._running.items() if all(job.done() for job, _ in each.jobs)}
        seconds = self._seconds_per_load(sum(each.load is not None for each in done.values()))
        for op_id, (jobs, load) in done.items():
            del self._running[op_id]
            results = [pair for job, entries in jobs for pair in zip(entries, job.results(), strict=True)]
            causes = {result for _, result in results}
            missed = [entry for entry, result in results if result != "ok"]
            if causes & {"full", "failed", "timeout"}:
                self._warn_of_error("load" if load else "save")
            if load:
                missed = missed if load.feasible else load.entries
                self._finish_load(load, missed, finished)
            first_miss = min((entry.chunk for entry in missed), default=None)
            finished.metadata.results.append(OpResult(op_id, first_miss, "timeout" in causes, seconds))
        return finished

    @property
    def _stale(self) -> bool:
        return self._epoch <= self._stale_epoch

    def _get(self, entries: Sequence[Entry]) -> KVJob:
        keys = [stored_key(entry.key, entry.group, self._shard) for entry in entries]
        return self._store.get(keys, [self._groups[entry.group].blocks[entry.pages] for entry in entries])

    def _put(self, entry: Entry, parent: bytes | None) -> KVJob:
        key, block = stored_key(entry.key, entry.group, self._shard), self._groups[entry.group].blocks[entry.pages]
        return self._store.put([key], [block], parent=parent and stored_key(parent, entry.group, self._shard))

    def _finish_load(self, load: Load, missed: Sequence[Entry], finished: Finished) -> None:
        finished.loaded_requests.add(load.request)
        for index, group in self._groups.items():
            if pages := [page for entry in missed if entry.group == index for page in entry.pages]:
                group.clear(pages)
        if load.keeps_prefix:
            finished.failed_pages.update(page for entry in missed for page in entry.pages)
        elif missed or not load.feasible:
            finished.failed_requests.add(load.request)

    def _seconds_per_load(self, loads: int) -> float:
        """From the store's busy time, since polls come only once a step, and loads overlap."""
        if not loads:
            return 0
        before, self._busy_seconds = self._busy_seconds, self._store.stats()["gets"]["busy_seconds"]
        return (self._busy_seconds - before) / loads

    def _warn_of_error(self, verb: str) -> None:
        if time.monotonic() - self._last_warning > _WARN_EVERY_SECONDS:
            self._last_warning = time.monotonic()
            log.warning("Tensorlift could not %s attention state: %s", verb, self._store.stats()["last_error"])
