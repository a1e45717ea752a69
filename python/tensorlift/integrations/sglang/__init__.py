"""SGLang's `TensorliftStorage`: HiCache's pages kept in a `KVStore`. docs/serving.md describes it."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache import hicache_storage as hicache

from ..._internal.kv import KVStore, as_block, digest, parse_settings
from . import _identity
from ._pools import Pool

__all__ = ["TensorliftStorage"]

log = logging.getLogger("sglang.tensorlift")

_WHERE = "--hicache-storage-backend-extra-config"
_KV = "kv"
_MIN_PAGE_TOKENS = 16


class _Settings(NamedTuple):
    """SGLang has settings of its own in the same JSON."""

    folders: str | list[str] = ""
    capacity: str | int | None = None
    min_free: str | int | None = None
    io: str | None = None
    share: bool = False
    timeout: int | float = 30
    lookup_timeout: int | float = 2
    namespace: str | None = None
    weights_id: str | None = None


class TensorliftStorage(hicache.HiCacheStorage):  # type: ignore[misc]
    """An entry holds one page of one host pool. SGLang calls from several threads, which wait for the store."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _options: Any = None) -> None:
        settings = parse_settings(_Settings, storage_config.extra_config or {}, _WHERE)
        if not settings.folders:
            raise ValueError(f'{_WHERE} names no folder for the KV store. Add "folders": "/mnt/kv".')
        if not settings.lookup_timeout > 0:
            raise ValueError(f"lookup_timeout in {_WHERE} is {settings.lookup_timeout}. Give seconds above 0.")
        try:
            namespace = digest("sglang 1", settings.namespace, _identity.of_server(storage_config, settings.weights_id))
        except (ImportError, AttributeError) as error:
            raise ValueError(
                f"Tensorlift does not work with this SGLang, whose interface has changed: {error}. Upgrade "
                "Tensorlift, or use SGLang 1.0."
            ) from None
        self._config, self._lookup_seconds = storage_config, settings.lookup_timeout
        self._pools: dict[str, Pool] = {}
        options = {name: getattr(settings, name) for name in ("capacity", "min_free", "io", "share", "timeout")}
        self._store = KVStore(settings.folders, namespace=namespace, **options)
        storage_config.extra_config["interface_v1"] = 1  # SGLang then names its pages, and does not copy them

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._pools[_KV] = Pool(_KV, mem_pool_host, self._config)
        if (tokens := mem_pool_host.page_size) < _MIN_PAGE_TOKENS:
            log.warning("Tensorlift writes a file for every %d tokens, which is slow. Set --page-size 64.", tokens)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        self._pools[str(host_pool_name)] = Pool(str(host_pool_name), host_pool, self._config)

    def close(self) -> None:
        self._store.close()

    def clear(self) -> None:
        """Other servers may share the folders, so their entries stay."""
        _identity.start_afresh()
        log.warning("Tensorlift now loads only what it saves from here on. To free the disk, run tensorlift kv trim.")

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        return _leading(self._lookup(_KV, keys, prefix=True))

    def batch_exists_v2(self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        """A prefix can be restored if each pool has all its pages, or for a window or a recurrent state its last."""
        pages = self.batch_exists(keys)
        hits, restorable = {_KV: pages}, set(range(1, pages + 1))
        for transfer in pool_transfers or ():
            trailing = transfer.hit_policy == hicache.PoolHitPolicy.TRAILING_PAGES
            if not trailing and transfer.hit_policy != hicache.PoolHitPolicy.ALL_PAGES:
                raise ValueError(f"Tensorlift cannot look up {transfer.name} pages by {transfer.hit_policy}.")
            needed = len(transfer.keys or [None]) if trailing else pages
            found = self._lookup(transfer.name, keys[:pages], prefix=not trailing)
            runs = itertools.accumulate(found, lambda run, hit: run + 1 if hit else 0, initial=0)
            ends = {end for end, run in enumerate(runs) if run >= min(needed, end)}
            hits[transfer.name] = max(ends)
            restorable &= ends
        hits = {name: count for name, count in hits.items() if count}
        return hicache.PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    def batch_get_v1(self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._get(_KV, keys, host_indices)

    def batch_set_v1(self, keys: Sequence[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._put(_KV, keys, host_indices, extra_info)

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return {each.name: self._get(each.name, each.keys or [], each.host_indices) for each in transfers}

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return {each.name: self._put(each.name, each.keys or [], each.host_indices, extra_info) for each in transfers}

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        return self.batch_set([key], [value])

    def batch_get(self, keys: Sequence[str], target_locations: Any = None, target_sizes: Any = None) -> list[Any]:
        hits = self._store.get(self._keys(_KV, keys), [as_block([each]) for each in target_locations]).wait()
        return [target if hit else None for target, hit in zip(target_locations, hits, strict=True)]

    def batch_set(
        self, keys: Sequence[str], values: Any = None, target_locations: Any = None, target_sizes: Any = None
    ) -> bool:
        return all(self._store.put(self._keys(_KV, keys), [as_block([each]) for each in values]).wait())

    def _keys(self, pool: str, keys: Sequence[str]) -> list[bytes]:
        """SGLang's keys cover the tokens, media, salt and LoRA's ID."""
        root = digest(_identity.generation(), self._pools[pool].identity)
        return [digest(root, key) for key in keys]

    def _lookup(self, pool: str, keys: Sequence[str], prefix: bool) -> list[bool]:
        return self._store.start_lookup(self._keys(pool, keys), prefix=prefix, timeout=self._lookup_seconds).wait()

    def _get(self, name: str, keys: Sequence[str], indices: torch.Tensor | None) -> list[bool]:
        if (pages := self._pages(name, keys, indices)) is None:
            return [False] * len(keys)
        return self._pools[name].get(self._store, self._keys(name, keys), pages)

    def _put(self, name: str, keys: Sequence[str], indices: torch.Tensor | None, extra_info: Any) -> list[bool]:
        if (pages := self._pages(name, keys, indices)) is None:
            return [False] * len(keys)
        before = self._keys(name, (getattr(extra_info, "prefix_keys", None) or [])[-1:])
        return self._pools[name].put(self._store, self._keys(name, keys), pages, before[0] if before else None)

    def _pages(self, name: str, keys: Sequence[str], indices: torch.Tensor | None) -> Sequence[torch.Tensor] | None:
        """An exception would end SGLang's thread."""
        slots, span = 0 if indices is None else len(indices), self._pools[name].span
        if slots != len(keys) * span:
            log.error("SGLang gave Tensorlift %d slots for %d %s pages of %d.", slots, len(keys), name, span)
            return None
        return torch.split(indices, span) if indices is not None and keys else []


def _leading(found: list[bool]) -> int:
    return [*found, False].index(False)
