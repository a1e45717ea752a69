"""UCM's `TensorliftStore`: its blocks kept in a `KVStore`. docs/serving.md describes it."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from ucm.store.pipeline.errors import StoreNotFoundError, StoreUnhealthyError
from ucm.store.ucmstore_v1 import Task, UcmKVStoreBaseV1

from ..._internal.kv import (
    KVJob,
    KVStore,
    as_block,
    as_text,
    at_addresses,
    caller_with,
    digest,
    fingerprint_cache,
    fingerprint_files,
    parse_settings,
)

__all__ = ["TensorliftStore"]

log = logging.getLogger("ucm.tensorlift")  # under UCM's logger, for its handler and level

_REMEDY = "In ucm_connector_config, set weights to the model's folder, or namespace to a name that changes with it."
_MISSES = {"absent", "damaged", "foreign", "vanished"}
_BACKOFF_SECONDS = 10


class _Settings(NamedTuple):
    """`ucm_connector_config`. UCM adds many more, for its own stores."""

    storage_backends: str | list[str] = ""
    useDirect: bool = False
    io_direct: bool = False
    posix_capacity_gb: int | float = 0
    timeout_ms: int | float = 0
    lookup_timeout_ms: int | float = 1000
    device_id: int = -1
    namespace: str | None = None
    weights: str | None = None
    min_free: str | int | None = None
    ram: str | int | None = None
    trust_gds: bool = False
    share: bool = False


class _Task(Task):  # type: ignore[misc]
    def __init__(self, verb: str, job: KVJob) -> None:
        self.verb, self.job = verb, job


class TensorliftStore(UcmKVStoreBaseV1):  # type: ignore[misc]
    """Each shard of a block is an entry. A lookup asks for the last, as UCM's own stores commit a block with that."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        settings = parse_settings(_Settings, config, "ucm_connector_config")
        self._device = _device(config, settings.device_id)
        self._sizes = [int(size) for size in config.get("tensor_size_list") or ()]
        self._size = int(config.get("tensor_size") or 0)
        self._last_shard = config["block_size"] // config["shard_size"] - 1 if config.get("shard_size") else 0
        self._lookup_seconds = settings.lookup_timeout_ms / 1000
        self._backoff_until = -math.inf
        options = _store_options(settings, self._device)
        self._model = _ServedModel(settings, is_worker=self._device is not None)
        self._store = KVStore(namespace=self._model.namespace, **options)

    def cc_store(self) -> int:
        """There is no C++ object behind this store, and so none for UCM's sparse attention to call."""
        return 0

    def lookup(self, block_ids: Sequence[bytes]) -> list[bool]:
        return self._lookup(block_ids, prefix=False)

    def lookup_on_prefix(self, block_ids: Sequence[bytes]) -> int:
        return [*self._lookup(block_ids, prefix=True), False].index(False) - 1

    def lookup_on_reverse(self, block_ids: Sequence[bytes]) -> int:
        return max((at for at, found in enumerate(self.lookup(block_ids)) if found), default=-1)

    def prefetch(self, block_ids: Sequence[bytes]) -> None:
        """Does nothing: the hint goes to the scheduler's store, which cannot fill the workers' RAM."""

    def load(self, block_ids: Sequence[bytes], shard_index: Sequence[int], dst_tensor: Sequence[Any]) -> Task:
        return _Task("load", self._store.get(self._keys(block_ids, shard_index), self._from_tensors(dst_tensor)))

    def dump(self, block_ids: Sequence[bytes], shard_index: Sequence[int], src_tensor: Sequence[Any]) -> Task:
        return _Task("dump", self._store.put(self._keys(block_ids, shard_index), self._from_tensors(src_tensor)))

    def load_data(self, block_ids: Sequence[bytes], shard_index: Sequence[int], dst_addr: Any) -> Task:
        return _Task("load", self._store.get(self._keys(block_ids, shard_index), self._from_addresses(dst_addr)))

    def dump_data(
        self, block_ids: Sequence[bytes], shard_index: Sequence[int], src_addr: Any, prerequisite_handle: int = 0
    ) -> Task:
        """The put follows the current stream, on which UCM has just recorded that event."""
        return _Task("dump", self._store.put(self._keys(block_ids, shard_index), self._from_addresses(src_addr)))

    def check(self, task: _Task) -> bool:
        return task.job.done()

    def wait(self, task: _Task) -> None:
        if all(task.job.wait()):
            return
        results = task.job.results()
        causes = sorted(set(results) - {"ok"})
        counted = ", ".join(f"{results.count(cause)} {cause}" for cause in causes)
        message = f"Tensorlift could not {task.verb} all of {len(results)} blocks: {counted}."
        if _MISSES.issuperset(causes):
            raise StoreNotFoundError(message)
        message = f"{message} {self._store.stats()['last_error']}".strip()
        log.warning("%s", message)  # UCM is silent about a dump that fails in this way
        raise StoreUnhealthyError(message)

    def _lookup(self, block_ids: Sequence[bytes], prefix: bool) -> list[bool]:
        """UCM's scheduler waits for the answer, so after a timeout storage is skipped for a while."""
        if time.monotonic() < self._backoff_until:
            return [False] * len(block_ids)
        job = self._store.start_lookup(block_ids, prefix=prefix, timeout=self._lookup_seconds)
        found = job.wait()
        if "timeout" in job.results():
            log.warning(
                "Tensorlift's KV store does not answer in time. For %d s every block is a miss.", _BACKOFF_SECONDS
            )
            self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
        return found

    def _keys(self, block_ids: Sequence[bytes], shards: Sequence[int]) -> list[bytes]:
        """The last shard's key is the bare ID, since the scheduler's store is not told how many there are."""
        if len(block_ids) != len(shards):
            raise ValueError(f"there are {len(block_ids)} blocks and {len(shards)} shard indexes. Give one for each.")
        pairs = zip(block_ids, shards, strict=True)
        return [block if shard == self._last_shard else b"%b/%d" % (block, shard) for block, shard in pairs]

    def _from_tensors(self, rows: Sequence[Any]) -> list[Any]:
        return [as_block([list(row)], self._model.tag) for row in rows]

    def _from_addresses(self, addresses: Any) -> list[Any]:
        if self._device is None:
            raise ValueError("this store has no device_id, and so can only look up. Give it that of the memory.")
        rows = addresses.tolist() if hasattr(addresses, "tolist") else addresses
        return at_addresses([[self._segments(row)] for row in rows], self._device, self._model.tag)

    def _segments(self, row: Sequence[int]) -> list[tuple[int, int]]:
        sizes = self._sizes or ([self._size] * len(row) if self._size else [])
        if len(sizes) != len(row):
            raise ValueError(
                f"a block has {len(row)} addresses, and tensor_size_list {len(sizes)} sizes. Give one each."
            )
        # Where layers differ, UCM pads their rows with null addresses.
        return [(address, size) for address, size in zip(row, sizes, strict=True) if address and size]


def _device(config: Mapping[str, Any], index: int) -> torch.device | None:
    """Where raw addresses point. Under SGLang, which alone sets `tensor_size`, they are the host's."""
    if index < 0:
        return None
    if "tensor_size_list" not in config:
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", index)
    if torch.accelerator.is_available():
        kind = torch.accelerator.current_accelerator()
        raise ValueError(f"TensorliftStore cannot reach memory on {kind}, only on CUDA and ROCm. Use a store of UCM's.")
    return torch.device("cpu")


def _store_options(settings: _Settings, device: torch.device | None) -> dict[str, Any]:
    listed, gibibytes = settings.storage_backends, settings.posix_capacity_gb
    folders = [folder for folder in (listed.split(":") if isinstance(listed, str) else listed) if folder]
    if not folders:
        raise ValueError("ucm_connector_config names no folder for the KV store. Add storage_backends: /mnt/kv.")
    if not 0 <= gibibytes < 2**33:
        raise ValueError(f"posix_capacity_gb in ucm_connector_config is {gibibytes}. Give GiB, or 0 for no limit.")
    options: dict[str, Any] = {"folders": folders, "capacity": math.ceil(gibibytes * 2**30)}
    options |= {"min_free": settings.min_free, "share": settings.share, "timeout": settings.timeout_ms / 1000 or None}
    if device is not None:  # the scheduler's store moves no bytes, and must start no GPU
        io = "gds" if settings.useDirect else "direct" if settings.io_direct else None
        options |= {"io": io, "device": device, "ram": settings.ram, "trust_gds": settings.trust_gds}
    return options


class _ServedModel:
    """Whose state the store holds. UCM's IDs cover the model's name, but neither its weights nor its cache's format.

    It finds the host on the stack, so it must be made while UCM's connector makes the store.
    """

    def __init__(self, settings: _Settings, is_worker: bool) -> None:
        weights = None if settings.weights is None else fingerprint_files(settings.weights, fingerprint_cache())
        self.namespace = digest("ucm 1", settings.namespace, weights)
        self.tag = b""  # what only a worker knows, and so is checked at each load and not part of the namespace
        self._watchers = contextlib.ExitStack()
        named = bool(weights or settings.namespace)
        if connector := caller_with("_vllm_config"):
            self._identify_in_vllm(connector, settings, named, is_worker)
        elif not named:
            raise ValueError(f"Tensorlift cannot tell which model's attention state this is. {_REMEDY}")
        elif backend := caller_with("storage_config"):  # SGLang's
            pool = getattr(backend, "mem_pool_host", None)
            self.tag = digest(
                *(str(getattr(each, "dtype", None)) for each in (pool, getattr(pool, "device_pool", None)))
            )

    def _identify_in_vllm(self, connector: Any, settings: _Settings, named: bool, is_worker: bool) -> None:
        from ..vllm_kv import _identity as identity

        config = connector._vllm_config
        try:
            weights = identity.weights(config, _REMEDY)
        except ValueError:
            if not named:
                raise
            weights = b""
        run = None
        # UCM's IDs know LoRAs and unhashed media by a name or a number, which may mean something else after a restart.
        media = config.model_config.multimodal_config and not identity.media_hashed(config)
        if (config.lora_config or media) and not settings.namespace:
            unhashed = "LoRAs" if config.lora_config else "media"
            log.warning("UCM does not hash %s, so Tensorlift shares this run's state with no other.", unhashed)
            run = config.instance_id
        self.namespace = digest(self.namespace, None if named else weights, type(connector).__name__, run)
        if is_worker:
            model = identity.running_model()
            outside = None if named else identity.outside_weights(config, model, _REMEDY)
            self.tag = digest(weights, outside, as_text(identity.engine_facts(config)))
            self._watchers.enter_context(identity.watch_worker(model, self._invalidate))
        else:
            # By default a failed load fails its request. UCM cannot recompute a cache of several groups.
            if len(getattr(getattr(connector, "_kv_cache_config", None), "kv_cache_groups", ())) <= 1:
                config.kv_transfer_config.kv_load_failure_policy = "recompute"
            identity.watch_scheduler()  # for good: UCM never closes a store

    def _invalidate(self) -> None:
        log.info("vLLM's weights may have changed, so Tensorlift loads only what it saves from now on.")
        self.tag = os.urandom(16)
