"""How a request is cut into chunks, their keys, and which entries a hit needs.

vLLM's own block hashes cannot be the keys: they can differ between processes, and name a LoRA by its path.
"""

import math
import os
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from ..._internal.kv import Media, chunk_keys, digest, fingerprint_tensors
from . import log

_DEFAULT_CHUNK_TOKENS = 256
_MIN_ENTRY_BYTES, _MAX_ENTRY_BYTES = 2 << 20, 32 << 20


class Group(NamedTuple):
    """Layers that share a block table."""

    page_tokens: int
    window: int | None = None  # how many earlier tokens a token attends to, if not all
    recurrent: bool = False  # a page is the state after its last token, and so the window is 1

    def pages(self, chunk: int, chunk_tokens: int) -> range:
        """An entry's indexes in the block table. It omits pages that are outside the window at the chunk's end."""
        held = min(chunk_tokens, self.window or chunk_tokens)
        end = (chunk + 1) * chunk_tokens
        return range((end - held) // self.page_tokens, end // self.page_tokens)

    def needed(self, computed: int, chunks: int, chunk_tokens: int) -> range:
        """The entries that take a request from `computed` tokens to the end of `chunks` chunks."""
        first = computed if self.window is None else max(computed, chunks * chunk_tokens - self.window)
        return range(first // chunk_tokens, chunks)


def choose_chunk_tokens(groups: Sequence[Group], page_bytes: Sequence[int], wanted: int | None) -> int:
    """The tokens in a chunk, such that the largest entry has 2 to 32 MiB wherever whole pages allow it."""
    unit = math.lcm(*(group.page_tokens for group in groups))
    if wanted is not None:
        if wanted % unit:
            raise ValueError(
                f"chunk_tokens is {wanted}, and vLLM's blocks have {unit} tokens. Give a multiple of that."
            )
        return wanted
    sizes = zip(groups, page_bytes, strict=True)
    unit_bytes = max((size * unit // group.page_tokens for group, size in sizes if not group.recurrent), default=0)
    if not unit_bytes:  # a recurrent state has one size, whatever the chunk
        return unit * math.ceil(_DEFAULT_CHUNK_TOKENS / unit)
    units = max(_DEFAULT_CHUNK_TOKENS // unit, math.ceil(_MIN_ENTRY_BYTES / unit_bytes))
    return unit * max(1, min(units, _MAX_ENTRY_BYTES // unit_bytes))


def shared_chunks(
    groups: Sequence[Group], stored: Sequence[Container[int]], computed: int, max_chunks: int, chunk_tokens: int
) -> int:
    """How many chunks, up to `max_chunks`, the groups with full attention have."""
    full = [present for group, present in zip(groups, stored, strict=True) if not group.window]
    wanted = range(computed // chunk_tokens, max_chunks)
    return next((chunk for chunk in wanted if not all(chunk in present for present in full)), max_chunks)


def longest_hit(
    groups: Sequence[Group],
    stored: Sequence[Container[int]],
    computed: int,
    max_chunks: int,
    chunk_tokens: int,
    unsplittable: Sequence[range] = (),
) -> int:
    """How many chunks, up to `max_chunks`, the `computed` tokens and each group's stored entries cover; or 0.

    The hit does not end within any of the `unsplittable` ranges of tokens.
    """
    chunks = shared_chunks(groups, stored, computed, max_chunks, chunk_tokens)
    while chunks * chunk_tokens > computed:
        gaps = [
            chunk
            for group, present in zip(groups, stored, strict=True)
            if group.window
            for chunk in group.needed(computed, chunks, chunk_tokens)
            if chunk not in present
        ]
        gaps += [run.start // chunk_tokens for run in unsplittable if run.start < chunks * chunk_tokens < run.stop]
        if not gaps:
            return chunks
        chunks = min(gaps)  # any longer hit has the same gap
    return 0


class RequestKeys:
    """With a LoRA, there are no keys until `adapter` has resolved to its hash. It may resolve to None."""

    def __init__(self, request: Any, root: bytes, chunk_tokens: int, adapter: "Future[bytes | None] | None") -> None:
        self._media = [
            Media(each.mm_position.offset, each.mm_position.length, _media_hash(each)) for each in request.mm_features
        ]
        self._request, self._root, self._chunk_tokens, self._adapter = request, root, chunk_tokens, adapter
        self._keys: list[bytes] = []

    @property
    def ready(self) -> bool:
        return self._adapter is None or self._adapter.done()

    def first(self, count: int) -> list[bytes]:
        adapter = self._adapter.result() if self._adapter and self.ready else None
        if len(self._keys) < count and (adapter or not self._adapter):
            request = self._request
            self._keys = chunk_keys(
                request.all_token_ids[: count * self._chunk_tokens],
                self._chunk_tokens,
                root=digest(self._root, adapter),
                salt=request.cache_salt,
                media=self._media,
                known=self._keys,
            )
        return self._keys[:count]


def _media_hash(feature: Any) -> bytes:
    """vLLM's identifier may be a client's UUID, which another client or a later run can give to other media."""

    def hash_of(data: Any) -> bytes:
        if isinstance(data, list | tuple):
            return digest(*map(hash_of, data))
        return fingerprint_tensors([data])[0] if hasattr(data, "dtype") else digest(repr(data))

    fields = sorted(feature.data.items())
    return digest(feature.identifier, *(part for name, field in fields for part in (name, hash_of(field.data))))


def _has_content(feature: Any) -> bool:
    """With the processor's cache in shared memory, the scheduler gets only an address."""
    return feature.data is not None and "monotonic_id" not in feature.data


class KeyFactory:
    """Args:
    fingerprint: Hashes an adapter's folder, or gives None if vLLM may hold other weights than those. It may block.
    media_hashed: Whether vLLM names images by their content, rather than by a counter that restarts with vLLM.
    """

    def __init__(self, chunk_tokens: int, fingerprint: Callable[[str], bytes | None], media_hashed: bool) -> None:
        self._chunk_tokens, self._fingerprint, self._media_hashed = chunk_tokens, fingerprint, media_hashed
        self._root = b""
        self._thread = ThreadPoolExecutor(1, "tensorlift-adapters")
        self._checks: dict[tuple[int, str, bool], Future[bytes | None]] = {}
        self._adapters: dict[int, bytes | None] = {}  # by LoRA ID; None is permanent

    def keys(self, request: Any) -> RequestKeys | None:
        """None for a request whose state depends on something that keys do not cover."""
        if request.prompt_embeds is not None or request.resumable or (request.mm_features and not self._media_hashed):
            return None
        if "prefix_lm_len" in (request.sampling_params.extra_args or ()):  # its tokens attend to later ones
            return None
        lora = request.lora_request
        if lora and lora.load_inplace:
            self._adapters[lora.lora_int_id] = None
            return None
        if not all(map(_has_content, request.mm_features)):
            return None
        adapter = lora and self._check((lora.lora_int_id, lora.lora_path, lora.is_3d_lora_weight))
        return RequestKeys(request, self._root, self._chunk_tokens, adapter)

    def invalidate(self) -> None:
        """Later keys match none that any process has made."""
        self._root = os.urandom(16)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _check(self, lora: tuple[int, str, bool]) -> "Future[bytes | None]":
        """Repeated for each request, since vLLM rereads an adapter that it has evicted."""
        if lora not in self._checks or self._checks[lora].done():
            self._checks[lora] = self._thread.submit(self._identify, *lora)
        return self._checks[lora]

    def _identify(self, lora_id: int, path: str, fused: bool) -> bytes | None:
        if lora_id in self._adapters and self._adapters[lora_id] is None:
            return None
        try:
            files = self._fingerprint(path)
            why = "it has changed since vLLM started"
        except (OSError, ValueError) as error:
            files, why = None, str(error)
        found = files and digest(files, fused)
        # vLLM caches adapters by ID, so once two have shared an ID, it may hold either.
        if not found or self._adapters.setdefault(lora_id, found) != found:
            log.warning("Tensorlift neither loads nor saves state for the adapter %r: %s", path, why)
            self._adapters[lora_id] = None
        return self._adapters[lora_id]
