"""The scheduler's side: it decides what is loaded and saved, and never waits for storage."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ..._internal.kv import KVJob, KVStore, LoadPolicy
from . import log
from ._keys import Group, KeyFactory, RequestKeys, longest_hit, shared_chunks
from ._types import Entry, Load, OpResult, RankInfo, Save, SchedulerMetadata, Settings, WorkerMetadata, stored_key

_Callback = Callable[[list[OpResult]], None]

_MAX_IN_FLIGHT_BYTES = 1 << 30  # for each rank: enough to keep a disk busy through a long step
_POOL_DIVISOR = 4  # and no more than a quarter of the pages, which cannot be reclaimed in flight


class _Query(NamedTuple):
    group: int
    store: KVStore
    shards: list[int]


class Lookup:
    def __init__(self, keys: Sequence[bytes], groups: int, jobs: list[tuple[_Query, KVJob]]) -> None:
        self.keys = keys
        self.stored: list[set[int]] = [set() for _ in range(groups)]  # each group's chunks, once it is done
        self.done = self.timed_out = False
        self._jobs = jobs

    def poll(self) -> None:
        if self.done or not all(job.done() for _, job in self._jobs):
            return
        self.stored = [set(range(len(self.keys))) for _ in self.stored]
        for query, job in self._jobs:
            results = job.results()
            missed = (at // len(query.shards) for at, result in enumerate(results) if result != "ok")
            self.stored[query.group].difference_update(missed)
            self.timed_out |= "timeout" in results
        self.done, self._jobs = True, []


class Lookups:
    """Finds the entries that every rank has stored. While storage is unresponsive, no request waits for it."""

    def __init__(self, settings: Settings, groups: Sequence[Group], ranks: Sequence[RankInfo]) -> None:
        namespaces = {rank.namespace for rank in ranks}  # the stages of a pipeline differ
        self.stores = {name: KVStore(namespace=name, **settings.common_store_options()) for name in namespaces}
        self._queries = [
            _Query(group, store, sorted(shards))
            for group in range(len(groups))
            for name, store in self.stores.items()
            if (shards := {rank.shard for rank in ranks if rank.namespace == name and rank.page_bytes[group]})
        ]
        self._settings, self._groups = settings, groups
        self._unfinished: list[Lookup] = []  # dropping one would wait for it
        self._probe: Lookup | None = None

    @property
    def responsive(self) -> bool:
        return self._probe is None

    def start(self, keys: Sequence[bytes]) -> Lookup:
        lookup = self._start(keys if self.responsive else [], self._settings.lookup_timeout)
        self._unfinished.append(lookup)
        return lookup

    def note_timeout(self, keys: Sequence[bytes]) -> None:
        """Storage is unresponsive until it answers for these same keys: only one of several folders may be down."""
        if self.responsive:
            log.warning("Tensorlift's KV store does not answer in time. Prompts are computed, and not saved.")
            self._probe = self._start(keys, self._settings.timeout)

    def poll(self) -> None:
        for lookup in self._unfinished:
            lookup.poll()
            if lookup.timed_out:
                self.note_timeout(lookup.keys)
        self._unfinished = [lookup for lookup in self._unfinished if not lookup.done]
        if self._probe:
            self._probe.poll()
            if self._probe.timed_out:
                self._probe = self._start(self._probe.keys, self._settings.timeout)
            elif self._probe.done:
                log.info("Tensorlift's KV store answers again.")
                self._probe = None

    def _start(self, keys: Sequence[bytes], timeout: float) -> Lookup:
        def ask(group: int, store: KVStore, shards: list[int]) -> KVJob:
            asked = [stored_key(key, group, shard) for key in keys for shard in shards]
            return store.start_lookup(asked, prefix=self._groups[group].window is None, timeout=timeout)

        return Lookup(keys, len(self._groups), [(each, ask(*each)) for each in self._queries if keys])


class PendingSave(NamedTuple):
    entry: Entry
    parent: bytes | None
    blocks: list[Any]


class SaveQueue:
    """Each save holds its pages in vLLM's BlockPool, and so outlives its request's preemption or end."""

    def __init__(self, pool: Any, page_bytes: int) -> None:
        self._pool = pool
        self._max_in_flight_pages = min(_MAX_IN_FLIGHT_BYTES // page_bytes, pool.num_gpu_blocks // _POOL_DIVISOR)
        self._queued: dict[tuple[int, bytes], PendingSave] = {}  # oldest first
        self._in_flight: dict[tuple[int, bytes], PendingSave] = {}
        self._in_flight_pages = 0
        self.dropped = 0

    def __bool__(self) -> bool:
        return bool(self._queued or self._in_flight)

    def add(self, save: PendingSave) -> None:
        name = save.entry.group, save.entry.key
        if name not in self._queued and name not in self._in_flight:
            self._pool.touch(save.blocks)
            self._queued[name] = save

    def take(self) -> PendingSave | None:
        """The next save to start, if the limit allows one. `release` it when every rank has finished it."""
        if not self._queued or (self._in_flight and self._in_flight_pages >= self._max_in_flight_pages):
            return None
        name = next(iter(self._queued))
        save = self._in_flight[name] = self._queued.pop(name)
        self._in_flight_pages += len(save.blocks)
        return save

    def release(self, save: PendingSave) -> None:
        del self._in_flight[save.entry.group, save.entry.key]
        self._in_flight_pages -= len(save.blocks)
        self._pool.free_blocks(reversed(save.blocks))

    def reclaim(self, wanted: int) -> bool:
        """Frees pages up to `wanted` by dropping queued saves that alone hold theirs, newest first. True if any."""
        before = self.dropped
        if self._pool.get_num_free_blocks() < wanted:
            for name in [name for name, save in reversed(self._queued.items()) if save.blocks[-1].ref_cnt == 1]:
                self._drop(name)
                if self._pool.get_num_free_blocks() >= wanted:
                    break
        return self.dropped > before

    def drop_queued(self) -> None:
        for name in list(self._queued):
            self._drop(name)

    def _drop(self, name: tuple[int, bytes]) -> None:
        self._pool.free_blocks(reversed(self._queued.pop(name).blocks))
        self.dropped += 1


@dataclass
class _RequestState:
    """Reset when the request is preempted."""

    request: Any
    keys: RequestKeys
    reads: bool
    max_chunks: int  # that it may load
    since: float = field(default_factory=time.monotonic)
    lookup: Lookup | None = None
    worth_loading: bool | None = None
    computed: int = 0  # tokens that vLLM had when it last asked
    saved: int = 0  # chunks
    stops: list[int] = field(default_factory=list)  # tokens after which a step should end, for their recurrent state
    ended: set[int] = field(default_factory=set)  # chunks with which a step ended


class Scheduler:
    """`manager` is vLLM's KVCacheManager. With `whole_media`, an image's tokens attend to its later ones.

    A hit leaves `tail` tokens to compute. It needs each recurrent group's state at its very end, which exists only
    where a step ended, or where vLLM had a kernel write it out.
    """

    def __init__(
        self,
        settings: Settings,
        manager: Any,
        groups: Sequence[Group],
        ranks: Sequence[RankInfo],
        chunk_tokens: int,
        key_factory: KeyFactory,
        *,
        loads: bool,
        saves: bool,
        whole_media: bool,
        speculates: bool,
        tail: int,
    ) -> None:
        self._settings, self._manager, self._groups, self._ranks = settings, manager, groups, len(ranks)
        self._chunk_tokens, self._key_factory, self._may_load, self._may_save = chunk_tokens, key_factory, loads, saves
        self._whole_media, self._speculates, self._tail = whole_media, speculates, tail
        self._saves_states = saves and any(group.recurrent for group in groups)
        self.lookups = Lookups(settings, groups, ranks)
        self.saves = SaveQueue(manager.block_pool, max(max(rank.page_bytes) for rank in ranks))
        self._policy = LoadPolicy(partial(log.warning, "Tensorlift: %s"), skip=settings.skip_if_slower)
        self._requests: dict[str, _RequestState] = {}
        self._metadata = SchedulerMetadata()
        self._op_ids = itertools.count()
        self._pending_ops: dict[int, tuple[_Callback, list[OpResult]]] = {}
        self._loading: dict[str, int] = {}
        self._saving: set[int] = set()
        self._step_ended = 0.0
        self._epoch = 0

    def add(self, request: Any, reads: bool) -> None:
        if (lora := request.lora_request) and lora.load_inplace:  # it replaces the adapter of running requests too
            for name, state in list(self._requests.items()):
                if (other := state.request.lora_request) and other.lora_int_id == lora.lora_int_id:
                    del self._requests[name]
        if keys := self._key_factory.keys(request):
            self._begin(request, keys, reads)

    def remove(self, request: Any) -> None:
        self._requests.pop(request.request_id, None)
        if request.request_id in self._loading:
            self._metadata.cancel.append(self._loading[request.request_id])

    def matched_tokens(self, request: Any, computed: int) -> int | None:
        """How many tokens can be loaded after those that vLLM has; None if that is not known yet."""
        self.saves.reclaim(sum((request.num_tokens - computed) // group.page_tokens + 1 for group in self._groups))
        state = self._requests.get(request.request_id)
        if state is None:
            return 0
        tokens = self._match(state, computed)
        if self._saves_states and tokens is not None:
            self._plan_stops(state, computed, computed + tokens)
        return tokens

    def _match(self, state: _RequestState, computed: int) -> int | None:
        if not self._is_long_enough(state.max_chunks, computed) or not self.lookups.responsive:
            return 0
        lookup = self._look_up(state)
        if lookup is None or not lookup.done:
            return None if time.monotonic() - state.since < self._settings.lookup_timeout else 0
        unsplittable = self._unsplittable(state.request)
        chunks = longest_hit(self._groups, lookup.stored, computed, state.max_chunks, self._chunk_tokens, unsplittable)
        if not self._is_long_enough(chunks, computed):
            return 0
        if state.worth_loading is None:
            state.worth_loading = self._policy.should_load()
        state.computed = computed
        return chunks * self._chunk_tokens - computed if state.worth_loading else 0

    def load(self, request: Any, tables: Sequence[Sequence[Any]], tokens: int) -> None:
        """vLLM has accepted the match, and has allocated its pages in each group's block table."""
        state, pool = self._requests[request.request_id], self._manager.block_pool
        chunks, cut = divmod(state.computed + tokens, self._chunk_tokens)
        if cut:  # vLLM shortened the match to within an entry
            state.max_chunks = 0
        plan = [] if cut else list(self._entry_pages(state, tables, chunks))
        # An entry is read whole. Its pages that vLLM has already, or does not need, go to borrowed ones.
        unwanted = sum(pages.count(None) for *_, pages in plan)
        self.saves.reclaim(unwanted)
        feasible = not cut and unwanted <= pool.get_num_free_blocks()
        borrowed = pool.get_new_blocks(unwanted) if feasible and unwanted else []
        spare = (block.block_id for block in borrowed)
        entries = [
            Entry(group, chunk, key, [*itertools.islice(spare, pages.count(None)), *filter(None, pages)])
            for group, chunk, key, pages in plan
        ]
        op_id = self._loading[request.request_id] = self._new_op(partial(self._on_load_done, state, tokens, borrowed))
        keeps_prefix = [group.window for group in self._groups] == [None] and not (cut or self._unsplittable(request))
        self._metadata.loads.append(Load(op_id, request.request_id, entries, keeps_prefix, feasible))

    def step(
        self, scheduled: dict[str, int], preempted: Iterable[str], states: Mapping[str, list[tuple[int, int, int]]]
    ) -> SchedulerMetadata:
        """The workers' operations for the next step. `scheduled` has its tokens for each request.

        `states` has the recurrent states that vLLM offers: their group, their page, and the tokens that they follow.
        """
        self.lookups.poll()
        for state in filter(None, map(self._requests.get, preempted)):
            self._begin(state.request, state.keys, state.reads)
        if not self.lookups.responsive:
            self.saves.drop_queued()
            self._metadata.cancel += self._saving
            self._saving.clear()
        elif self._may_save:
            for name in filter(self._requests.__contains__, scheduled):
                if self._saves_states:
                    self._note_step_end(self._requests[name], scheduled[name])
                self._queue_saves(self._requests[name], scheduled[name])
            for name in filter(self._requests.__contains__, states):
                self._queue_offered(self._requests[name], states[name])
        while save := self.saves.take():
            op_id = self._new_op(partial(self._on_save_done, save))
            self._saving.add(op_id)
            self._metadata.saves.append(Save(op_id, save.entry, save.parent))
        if max(scheduled.values(), default=0) >= self._chunk_tokens:
            self._metadata.timer = self._new_op(partial(self._on_step_done, sum(scheduled.values()), time.monotonic()))
        metadata, self._metadata = self._metadata, SchedulerMetadata()
        metadata.epoch = self._epoch
        return metadata

    def update(self, metadata: WorkerMetadata) -> None:
        if metadata.stale_epoch == self._epoch:
            self.invalidate()
        for result in metadata.results:
            callback, received = self._pending_ops[result.op_id]
            received.append(result)
            if len(received) == self._ranks:
                del self._pending_ops[result.op_id]
                callback(received)

    def invalidate(self) -> None:
        """The weights may have changed, so nothing that is stored or under way is used again."""
        log.info("vLLM's weights may have changed, so Tensorlift loads only what it saves from now on.")
        self._epoch += 1
        self._key_factory.invalidate()
        self._requests.clear()
        self.saves.drop_queued()

    def close(self) -> None:
        self._key_factory.close()
        for store in self.lookups.stores.values():
            store.close()

    def _begin(self, request: Any, keys: RequestKeys, reads: bool) -> None:
        chunks = max(0, request.num_tokens - self._tail) // self._chunk_tokens if self._may_load and reads else 0
        state = self._requests[request.request_id] = _RequestState(request, keys, reads, chunks)
        self._look_up(state)

    def _look_up(self, state: _RequestState) -> Lookup | None:
        if state.lookup is None and state.keys.ready:
            state.lookup = self.lookups.start(state.keys.first(state.max_chunks))
        if state.lookup:
            state.lookup.poll()
        return state.lookup

    def _is_long_enough(self, chunks: int, computed: int) -> bool:
        """Reading a whole entry for a few of its tokens is slower than computing them."""
        return 2 * (chunks * self._chunk_tokens - computed) >= self._chunk_tokens

    def _unsplittable(self, request: Any) -> list[range]:
        """vLLM computes an image in one step only if it begins before that image."""
        positions = (feature.mm_position for feature in request.mm_features if self._whole_media)
        return [range(position.offset, position.offset + position.length) for position in positions]

    def _entry_pages(
        self, state: _RequestState, tables: Sequence[Sequence[Any]], chunks: int
    ) -> Iterable[tuple[int, int, bytes, list[int | None]]]:
        """Each needed entry's pages. Those that must not be written are None, and come first."""
        keys = state.keys.first(chunks)
        for index, (group, table) in enumerate(zip(self._groups, tables, strict=True)):
            shared = state.computed // group.page_tokens
            for chunk in group.needed(state.computed, chunks, self._chunk_tokens):
                positions = group.pages(chunk, self._chunk_tokens)
                pages = [None if at < shared or table[at].is_null else table[at].block_id for at in positions]
                yield index, chunk, keys[chunk], pages

    def _queue_saves(self, state: _RequestState, scheduled: int) -> None:
        """Queues the chunks that this step completes, before a sliding window frees their pages."""
        request = state.request
        # Tokens beyond `num_tokens` are drafts, or are still being sampled.
        chunks = min(request.num_computed_tokens + scheduled, request.num_tokens) // self._chunk_tokens
        if chunks <= state.saved or not (keys := state.keys.first(chunks)):
            return
        tables = self._manager.get_blocks(request.request_id).blocks
        for chunk in range(state.saved, chunks):
            for index, (group, table) in enumerate(zip(self._groups, tables, strict=True)):
                if not group.recurrent or chunk in state.ended:
                    self._queue(state, index, chunk, keys, [table[at] for at in group.pages(chunk, self._chunk_tokens)])
        state.saved = chunks

    def _queue(self, state: _RequestState, group: int, chunk: int, keys: list[bytes], blocks: list[Any]) -> None:
        stored = state.lookup and chunk in state.lookup.stored[group]
        if not stored and not any(block.is_null for block in blocks):
            parent = keys[chunk - 1] if chunk and not self._groups[group].recurrent else None
            entry = Entry(group, chunk, keys[chunk], [block.block_id for block in blocks])
            self.saves.add(PendingSave(entry, parent, blocks))

    def _queue_offered(self, state: _RequestState, offered: list[tuple[int, int, int]]) -> None:
        """Some kernels write a state from within a step, to a page outside the block table."""
        for group, page, tokens in offered:
            if (chunks := self._whole_chunks(state.request, tokens)) and (keys := state.keys.first(chunks)):
                self._queue(state, group, chunks - 1, keys, [self._manager.block_pool.blocks[page]])

    def _whole_chunks(self, request: Any, tokens: int) -> int:
        """The chunks that a recurrent state after `tokens` ends, or 0. Past the prompt, it might include drafts."""
        chunks, rest = divmod(tokens, self._chunk_tokens)
        return 0 if rest or (self._speculates and tokens >= request.num_prompt_tokens) else chunks

    def _plan_stops(self, state: _RequestState, computed: int, start: int) -> None:
        """Later prompts resume where this one leaves those that are stored, and at its last chunk."""
        request, size = state.request, self._chunk_tokens
        stops = {request.shared_prefix_boundary}  # vLLM's own, which it has just set
        if state.lookup and state.lookup.done and not all(group.window for group in self._groups):
            stops.add(size * shared_chunks(self._groups, state.lookup.stored, computed, state.max_chunks, size))
        if any(group.page_tokens < size for group in self._groups):  # vLLM sees to the last page itself
            stops.add((request.num_tokens - self._tail) // size * size)
        state.stops = sorted(stops)
        self._stop_after(state, start)

    def _stop_after(self, state: _RequestState, tokens: int) -> None:
        """vLLM ends a step at this boundary. Its own offloading sets it for the same purpose."""
        if stop := next((stop for stop in state.stops if stop > tokens), 0):
            state.request.shared_prefix_boundary = stop

    def _note_step_end(self, state: _RequestState, scheduled: int) -> None:
        """After a step that fills a recurrent group's page, the state moves on to a copy, and that page stays."""
        end = state.request.num_computed_tokens + scheduled
        if chunks := self._whole_chunks(state.request, end):
            state.ended.add(chunks - 1)
        self._stop_after(state, end)

    def _new_op(self, callback: _Callback) -> int:
        """Returns its ID. `callback` gets every rank's result."""
        op_id = next(self._op_ids)
        self._pending_ops[op_id] = callback, []
        return op_id

    def _on_load_done(self, state: _RequestState, tokens: int, borrowed: list[Any], results: list[OpResult]) -> None:
        del self._loading[state.request.request_id]
        self._manager.block_pool.free_blocks(borrowed)
        misses = [result.first_miss for result in results if result.first_miss is not None]
        if not misses:
            self._policy.record_load(tokens, max(result.seconds for result in results))
            return
        # vLLM may ask again. Each match is shorter than the last, so the retries end. The rest is saved again.
        state.max_chunks = min(misses)
        for stored in state.lookup.stored if state.lookup else ():
            stored.intersection_update(range(state.max_chunks))
        if any(result.timed_out for result in results):
            self.lookups.note_timeout(state.keys.first(state.max_chunks + 1))

    def _on_save_done(self, save: PendingSave, results: list[OpResult]) -> None:
        self._saving.discard(results[0].op_id)
        self.saves.release(save)
        if any(result.timed_out for result in results):
            self.lookups.note_timeout([save.entry.key])

    def _on_step_done(self, tokens: int, scheduled_at: float, _: list[OpResult]) -> None:
        began, self._step_ended = max(scheduled_at, self._step_ended), time.monotonic()  # steps can queue
        self._policy.record_prefill(tokens, self._step_ended - began)
