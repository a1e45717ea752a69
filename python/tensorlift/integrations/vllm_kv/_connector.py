"""vLLM's `TensorliftConnector` and its metrics. docs/serving.md describes it."""

import contextlib
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from ..._internal.kv import KVStore
from . import _identity as identity
from . import _probing, log
from . import _support as support
from ._keys import KeyFactory, choose_chunk_tokens
from ._scheduler import Scheduler
from ._types import RankInfo, SchedulerMetadata, Settings, WorkerMetadata
from ._worker import Finished, GroupPages, Worker

base.KVConnectorMetadata.register(SchedulerMetadata)
base.KVConnectorWorkerMetadata.register(WorkerMetadata)
base.KVConnectorHandshakeMetadata.register(RankInfo)


# Samples are named "metric" or "metric label...", since they travel as a flat dictionary.
_COUNTERS = {
    "entries": ("Entries by what became of them.", ["operation", "result"]),
    "bytes": ("Bytes moved.", ["operation"]),
    "jobs": ("Jobs that have ended.", ["operation"]),
    "seconds": ("Time from start to end, summed over the jobs.", ["operation"]),
    "busy_seconds": ("Time during which any job was under way.", ["operation"]),
    "ram_hits": ("Entries that a get found in RAM.", []),
    "evicted_bytes": ("Bytes removed to make room.", []),
    "dropped_saves": ("Saves given up before they began, for want of free pages or of storage that answers.", []),
}
_GAUGE = "stored_bytes"


class Stats(KVConnectorStats):  # type: ignore[misc]
    """How much each counter has grown, and the gauge's value."""

    data: dict[str, float]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        for name, value in other.data.items():
            self.data[name] = value if name == _GAUGE else self.data.get(name, 0) + value
        return self

    def reduce(self) -> dict[str, float]:
        return {name.replace(" ", "_"): round(value, 3) for name, value in sorted(self.data.items())}

    def is_empty(self) -> bool:
        return not self.data


class StatsReader:
    def __init__(self, stores: Iterable[KVStore]) -> None:
        self._stores = list(stores)
        self._before: Counter[str] = Counter()

    def read(self, dropped_saves: int = 0) -> Stats | None:
        """The change since the last call."""
        now: Counter[str] = Counter(dropped_saves=dropped_saves)
        stored = 0
        for store in self._stores:
            stats: Any = store.stats()
            now.update({name: stats[name] for name in ("ram_hits", "evicted_bytes")})
            for operation in ("put", "get", "lookup"):
                counts = stats[operation + "s"]
                now.update({f"entries {operation} {result}": count for result, count in counts.pop("results").items()})
                now.update({f"{name} {operation}": counts[name] for name in counts.keys() & _COUNTERS})
            stored = stats[_GAUGE]
        grown, self._before = now - self._before, now
        gauge = {_GAUGE: stored} if grown.keys() & {"jobs put", "jobs get"} else {}  # the scheduler's value is stale
        return Stats({**grown, **gauge}) if grown else None


class Prometheus(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._counters = {
            name: self._counter_cls(
                name=f"vllm:tensorlift_{name}", documentation=text, labelnames=self._labelnames + own
            )
            for name, (text, own) in _COUNTERS.items()
        }
        self._gauge = self._gauge_cls(
            name=f"vllm:tensorlift_{_GAUGE}",
            documentation="Bytes in the store's folders, as a worker last knew.",
            labelnames=self._labelnames,
            multiprocess_mode="mostrecent",
        )

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for sample, value in transfer_stats_data.items():
            name, *labels = sample.split()
            if name == _GAUGE:
                self._gauge.labels(*engine).set(value)
            else:
                self._counters[name].labels(*engine, *labels).inc(value)


class TensorliftConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """vLLM makes one in its scheduler and one in each worker, and calls half of the methods on each."""

    _cache_hit_source = CacheHitSource.DISK
    requires_kv_delivery = False  # a save that is lost is a later miss

    @_probing()
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        support.check_supported(vllm_config, kv_cache_config)
        self._kv_transfer_config.kv_load_failure_policy = "recompute"  # by default a miss would fail its request
        self._opened = contextlib.ExitStack()
        self._finished = Finished()

    def shutdown(self) -> None:
        self._opened.close()

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role == base.KVConnectorRole.SCHEDULER:
            return self._stats_reader.read(self._scheduler.saves.dropped)
        return self._stats_reader.read() if self._finished.metadata else None

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        """Pages come back whole, in the layout in which vLLM wrote them, so its kernels can keep their fast paths."""
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> Prometheus:
        return Prometheus(*args)

    # In a worker.

    @_probing()
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """An extensible cache has its final size and addresses by now."""
        cache, settings = self._kv_cache_config, self._settings
        groups = _worker_pages(cache, kv_caches)
        model = identity.running_model()
        namespace = identity.namespace(self._vllm_config, model, cache, settings, groups)
        store = KVStore(
            namespace=namespace,
            ram=settings.ram,
            io=settings.io,
            device=next((tensor.device for tensor in kv_caches.values()), None),
            trust_gds=settings.trust_gds,
            **settings.common_store_options(),
        )
        self._opened.callback(store.close)
        shard, replica = divmod(get_tensor_model_parallel_rank(), cache.kv_tp_replicas)
        sizes = [groups[number].page_bytes if number in groups else 0 for number in range(len(cache.kv_cache_groups))]
        self._rank = RankInfo(namespace, shard, sizes)
        self._worker = Worker(store, groups, shard, writes=replica == 0)
        self._opened.enter_context(identity.watch_worker(model, self._worker.mark_stale))
        self._stats_reader = StatsReader([store])

    def unregister_kv_caches(self) -> None:
        """vLLM is about to unmap the cache, to sleep or to lend its memory. It comes back empty, at the same place."""
        self._worker.stop()

    def get_handshake_metadata(self) -> RankInfo:
        return self._rank

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once it is loaded, so that CUDA graphs stay whole and other requests never wait."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """An entry has all of a group's layers, and so is saved after the last."""

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        finished = self._finished = self._worker.poll()
        return base.KVConnectorTransferResults(
            finished_recving=finished.loaded_requests, failed_recving=finished.failed_requests
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._finished.failed_pages

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self._finished.metadata or None

    # In the scheduler.

    @_probing()
    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], RankInfo]) -> None:
        config, role = self._vllm_config, self._kv_transfer_config
        cache, ranks = self._kv_cache_config, list(metadata.values())
        groups = support.scheduler_groups(cache, self._kv_cache_manager.coordinator.single_type_managers)
        page_bytes = [max(sizes) for sizes in zip(*(rank.page_bytes for rank in ranks), strict=True)]
        tokens = choose_chunk_tokens(groups, page_bytes, self._settings.chunk_tokens)
        self._scheduler = Scheduler(
            self._settings,
            self._kv_cache_manager,
            groups,
            ranks,
            tokens,
            KeyFactory(tokens, partial(identity.adapter_fingerprint, config), identity.media_hashed(config)),
            loads=role.is_kv_consumer,
            saves=role.is_kv_producer,
            whole_media=config.model_config.is_mm_prefix_lm,
            speculates=config.speculative_config is not None,
            tail=support.computed_tail(config, cache),
        )
        self._opened.callback(self._scheduler.close)
        self._opened.callback(identity.watch_scheduler().restore)
        self._stats_reader = StatsReader(self._scheduler.lookups.stores.values())
        log.info("Tensorlift keeps attention state in %r, in chunks of %d tokens.", self._settings.folders, tokens)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request, reads=not support.skips_reading(request))

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.matched_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._scheduler.load(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> SchedulerMetadata:
        states = scheduler_output.kv_connector_block_state.boundary_state_offloads
        preempted = scheduler_output.preempted_req_ids or ()
        return self._scheduler.step(scheduler_output.num_scheduled_tokens, preempted, states)

    def update_connector_output(self, connector_output: Any) -> None:
        if metadata := connector_output.kv_connector_worker_meta:
            self._scheduler.update(metadata)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.remove(request)
        return False, None

    request_finished = request_finished_all_groups

    def has_pending_block_frees(self) -> bool:
        """vLLM asks when a running request lacks a page, before it preempts one."""
        return self._scheduler.saves.reclaim(self._kv_cache_manager.block_pool.get_num_free_blocks() + 1)

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler.saves)

    def reset_cache(self) -> bool:
        self._scheduler.invalidate()
        return True


def _worker_pages(cache: Any, tensors: dict[str, torch.Tensor]) -> dict[int, GroupPages]:
    """The pages of each group that has a layer on this rank."""
    found = {}
    for number, group in enumerate(cache.kv_cache_groups):
        if layers := {name: (tensors[name], support.page_bytes(s)) for name, s in support.layer_specs(group).items()}:
            found[number] = GroupPages(layers, cache.num_blocks)
    return found
