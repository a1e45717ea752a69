"""One of SGLang's host pools: what its pages are, and where their bytes lie."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from ..._internal.kv import KVStore, as_text, at_addresses, digest

# Each kind of pool has some of these.
_FORMAT = (
    *("layout", "page_size", "storage_format_tag", "size_per_token", "start_layer", "end_layer", "layer_num"),
    *("dtype", "head_num", "head_dim", "v_head_dim", "kv_cache_dim"),
    *("conv_dtype", "temporal_dtype", "conv_state_shapes", "temporal_state_shape"),
)


class Pool:
    def __init__(self, name: str, host: Any, config: Any) -> None:
        from sglang.srt.mem_cache.hicache_storage import l3_page_span
        from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

        if hasattr(host, "owned_storage_pages"):
            raise ValueError(
                "Tensorlift cannot store pages that are dealt out to ranks. Drop --enable-kv-cache-sharding."
            )
        self._host, self.span = host, l3_page_span(host)
        self._sizes = self._segment_sizes()
        dtype = getattr(host, "temporal_dtype", getattr(host, "dtype", torch.uint8))  # of most bytes, for compression
        self._dtype = None if any(size % dtype.itemsize for size in self._sizes) else dtype
        # Only the first rank writes MLA's pages, which all ranks have. These it has alone.
        own = name == "mamba" or isinstance(host, MHATokenToKVPoolHost) or not config.is_rank_replicated
        facts = {field: getattr(host, field, None) for field in _FORMAT}
        self.identity = digest(
            name, type(host).__name__, as_text(facts), repr(self._sizes), config.tp_rank if own else None
        )

    def put(self, store: KVStore, keys: list[bytes], pages: Sequence[Any], parent: bytes | None) -> list[bool]:
        if self._sizes:
            return store.put(keys, self._in_place(pages), parent=parent).wait()
        return store.put(keys, [_block(self._host.get_data_page(int(page[0]))) for page in pages], parent=parent).wait()

    def get(self, store: KVStore, keys: list[bytes], pages: Sequence[Any]) -> list[bool]:
        if self._sizes:
            return store.get(keys, self._in_place(pages)).wait()
        copies = [self._host.get_dummy_flat_data_page() for _ in pages]
        hits = store.get(keys, list(map(_block, copies))).wait()
        for page, copy, hit in zip(pages, copies, hits, strict=True):
            if hit:
                self._host.set_from_flat_data_page(int(page[0]), copy)
        return hits

    def _in_place(self, pages: Sequence[Any]) -> list[Any]:
        """The tag keeps these apart from flat pages, which may have the same bytes in another order."""
        layers = ([_segments(*self._host.get_page_buffer_meta(page))] for page in pages)
        return at_addresses(layers, torch.device("cpu"), b"segments", self._dtype)

    def _segment_sizes(self) -> list[int]:
        """Empty if the pool gives its pages only as copies."""
        with contextlib.suppress(NotImplementedError, ValueError):
            if found := self._host.get_page_buffer_meta(torch.arange(self.span)):
                return [size for _, size in _segments(*found)]
        return []


def _segments(addresses: Any, sizes: Any) -> list[tuple[int, int]]:
    """A pool with scales nests its lists."""
    if isinstance(addresses, list | tuple):
        return [segment for each in zip(addresses, sizes, strict=True) for segment in _segments(*each)]
    return [(addresses, int(sizes))] if sizes else []


def _block(page: torch.Tensor) -> list[torch.Tensor]:
    """DeepSeek V4's main pool has no bytes, and its entries only mark which pages exist."""
    return [page if page.numel() else torch.zeros(1, dtype=torch.uint8)]
