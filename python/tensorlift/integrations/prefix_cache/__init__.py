"""A prefix cache for transformers' `generate`."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache

from ..._internal import Path, warn
from ..._internal.kv import KVJob, KVPages, KVStore, LoadPolicy, chunk_keys, digest
from ._identity import Identity, UnreadableWeightsError
from ._layout import Layout, Pairs
from ._model import (
    CACHE_ARGUMENT,
    IMAGE_INPUTS,
    Request,
    UnsupportedError,
    check_model,
    forget_image_positions,
    parse_request,
)
from ._recording import Recorder, can_continue, prefill, state_key

__all__ = ["PrefixCache"]

_CHUNK_TOKENS = (256, 128, 64, 32, 16)
_CHUNK_BYTES = 32 << 20


class PrefixCache:
    """Keeps the state of prompts and answers in a `KVStore`, so that any process computes a shared start only once.

    Args:
        model: A decoder of transformers 5, with or without PEFT adapters. One that cannot be cached is refused.
        folders: Where the state is kept. Models may share them.
        chunk_tokens: Tokens in an entry. By default 256, or fewer where that would be over 32 MiB.
        weights_id: Identifies the weights that cannot be read, such as meta tensors. All others are hashed.
        skip_if_slower: Recompute while that is measured to be faster than loading. Otherwise it is only a warning.
        options: For `KVStore`: capacity=, ram= and so on.
    """

    def __init__(
        self,
        model: Any,
        folders: Path | Iterable[Path],
        *,
        chunk_tokens: int | None = None,
        weights_id: str | None = None,
        skip_if_slower: bool = False,
        **options: Any,
    ) -> None:
        if chunk_tokens is not None and (not isinstance(chunk_tokens, int) or chunk_tokens < 1):
            raise ValueError(f"chunk_tokens is {chunk_tokens!r}. Give a number of tokens, such as 256.")
        check_model(model)
        self._model, self._chunk = model, chunk_tokens
        self._identity = Identity(model, weights_id)
        try:
            identity = self._identity.compute()
        except UnreadableWeightsError as error:
            raise ValueError(
                "some of the model's weights cannot be read, and so cannot be hashed. Give weights_id=, a name that "
                "changes whenever they do."
            ) from error
        except UnsupportedError:  # such as hooks, which may be gone by the first call
            identity = None
        self._probed = identity, Layout(model)
        self._policy = LoadPolicy(warn, skip=skip_if_slower)
        self._puts: list[KVJob] = []
        self._warned: set[str] = set()
        self.store = KVStore(folders, namespace=f"transformers {transformers.__version__}", **options)
        self.restored_tokens = 0
        """Of all prompts so far, the tokens that did not have to be computed."""

    def __enter__(self) -> "PrefixCache":
        return self

    def __exit__(self, kind: object, error: object, frames: object) -> None:
        self.store.__exit__(kind, error, frames)

    def close(self) -> None:
        """Waits until the prompts so far are stored."""
        self.store.close()

    def flush(self) -> None:
        """Waits until the prompts so far are stored, and frees their state's memory."""
        for job in self._puts:
            job.wait()

    def generate(self, inputs: torch.Tensor | None = None, *, salt: str | bytes | None = None, **arguments: Any) -> Any:
        """The model's `generate`. The new state of the prompt and the answer is stored in the background afterwards.

        Only calls with the same `salt` share entries. A call that the cache cannot serve, such as a batch, runs without
        it, and the first of its kind is a warning.
        """
        given = {name: value for name, value in arguments.items() if value is not None}
        if inputs is not None:
            if "input_ids" in given:
                raise TypeError("the prompt is given twice, as inputs and as input_ids. Drop one.")
            given["input_ids"] = arguments["input_ids"] = inputs
        try:
            request = parse_request(self._model, given)
            identity = self._identity.compute()
            layout = self._layout(identity)
            if request.media and layout.state:
                raise UnsupportedError("images in a recurrent model")
        except UnsupportedError as reason:
            if str(reason) not in self._warned:
                self._warned.add(str(reason))
                warn(f"generate runs without the prefix cache, which does not serve {reason}.")
            return self._model.generate(**arguments)
        return self._generate(request, identity, layout, salt, arguments)

    def _generate(
        self, request: Request, identity: bytes, layout: Layout, salt: str | bytes | None, arguments: dict[str, Any]
    ) -> Any:
        self._puts = [job for job in self._puts if not job.done()]
        chunk = max(self._chunk or _choose_chunk_tokens(layout), layout.min_pass)
        root, began = digest(identity, layout.describe()), time.perf_counter()
        keys = chunk_keys(request.tokens, chunk, root=root, salt=salt, media=request.media)
        cache, restored, stored = self._restore(request, layout, keys, chunk)
        loaded = time.perf_counter()

        self.restored_tokens += restored
        if any(image.start < restored for image in request.media):
            arguments = {name: value for name, value in arguments.items() if name not in IMAGE_INPUTS}
        if arguments.get("attention_mask") is None:  # its length tells generate that the prompt is whole
            arguments["attention_mask"] = torch.ones_like(arguments["input_ids"])
        forget_image_positions(self._model)
        recorder = Recorder(layout, cache, chunk, request)
        held = prefill(recorder, arguments["input_ids"], restored, stored) if layout.state else restored
        if held and request.copies > 1:
            cache.reorder_cache(torch.zeros(request.copies, dtype=torch.long))  # type: ignore[arg-type]
        processors = transformers.LogitsProcessorList([recorder, *(arguments.get("logits_processor") or ())])
        output = self._model.generate(**arguments | {"logits_processor": processors, CACHE_ARGUMENT: cache})

        if restored:  # single steps are part of what a hit costs
            self._policy.record_load(restored, (recorder.first_token_at if layout.stepwise else loaded) - began)
        if len(request.tokens) - restored >= chunk and not (restored and layout.stepwise):
            self._policy.record_prefill(len(request.tokens) - restored, recorder.first_token_at - loaded)
        keys = chunk_keys(recorder.tokens(), chunk, root=root, salt=salt, media=request.media, known=keys)
        new_pairs = layout.tokens and stored < len(keys)
        if not (new_pairs or recorder.states) or not self._has_identity(identity):
            return output
        if new_pairs:
            pairs = _slice_tokens(layout.pairs_of(cache), stored * chunk, len(keys) * chunk)
            if not isinstance(output, torch.Tensor):  # the caller gets the cache, and may change it during the put
                pairs = [(each[0].clone(), each[1].clone()) for each in pairs]
            parent = keys[stored - 1] if stored else None
            self._puts.append(self.store.put(keys[stored:], _blocks(pairs, chunk), parent=parent))
        for count, state in recorder.states.items():  # each alone, so that eviction takes it before its chunk
            parent = keys[count - 1] if layout.tokens else None
            self._puts.append(self.store.put([state_key(keys[count - 1])], [_state_block(state)], parent=parent))
        return output

    def _has_identity(self, identity: bytes) -> bool:
        """The call or another thread may have changed the model while the state was computed."""
        with contextlib.suppress(UnsupportedError):
            return self._identity.compute() == identity
        return False

    def _layout(self, identity: bytes) -> Layout:
        if identity != self._probed[0]:
            check_model(self._model)
            self._probed = identity, Layout(self._model)
        return self._probed[1]

    def _restore(
        self, request: Request, layout: Layout, keys: list[bytes], chunk: int
    ) -> tuple[DynamicCache, int, int]:
        """The cache to start from, its tokens, and how many chunks of keys and values need no put."""
        stored = self.store.longest_prefix(keys) if layout.tokens else len(keys)
        counts = [stored] if _usable_tokens(request, stored * chunk) else []  # of chunks that may be restored, rising
        if layout.state:
            counts = [count for count in range(1, stored + 1) if can_continue(layout, request, count * chunk, chunk)]
            found = self.store.lookup([state_key(keys[count - 1]) for count in counts])
            counts = list(itertools.compress(counts, found))
        if not counts or not self._policy.should_load():
            return layout.new_cache(), 0, stored
        pairs, state = layout.empty_pairs(counts[-1] * chunk), layout.empty_state()
        if pairs and not all(hits := self.store.get(keys[: counts[-1]], _blocks(pairs, chunk)).wait()):
            stored = hits.index(False)
            counts = [count for count in counts if count <= stored] if state else [stored]
        for count in reversed(counts):
            usable = _usable_tokens(request, count * chunk)
            if usable and (
                not state or all(self.store.get([state_key(keys[count - 1])], [_state_block(state)]).wait())
            ):
                return layout.cache_of(_slice_tokens(pairs, 0, usable), state), usable, stored
        return layout.new_cache(), 0, stored


def _usable_tokens(request: Request, tokens: int) -> int:
    """The last token must be computed, for its logits; and images cannot be computed in part."""
    tokens = min(tokens, max(len(request.tokens) - 1, 0))
    return min([tokens, *(image.start for image in request.media if tokens < image.start + image.length)])


def _choose_chunk_tokens(layout: Layout) -> int:
    """Single steps are slow, so a model that needs them gets the shortest chunks."""
    token_bytes = sum(math.prod(spec.shape) * spec.dtype.itemsize for each in layout.tokens for spec in each)
    fitting = (tokens for tokens in _CHUNK_TOKENS if tokens * token_bytes <= _CHUNK_BYTES and not layout.stepwise)
    return next(fitting, _CHUNK_TOKENS[-1])


def _slice_tokens(pairs: Pairs, start: int, stop: int) -> Pairs:
    return [(keys[:1, :, start:stop], values[:1, :, start:stop]) for keys, values in pairs]


def _blocks(pairs: Pairs, chunk: int) -> list[Any]:
    def paged(tensor: torch.Tensor) -> torch.Tensor:
        _, heads, tokens, width = tensor.shape
        if tensor.stride()[2:] != (width, 1):  # never one that a get fills
            tensor = tensor.contiguous()
        return tensor.view(heads, tokens // chunk, chunk, width).transpose(0, 1)

    pages = KVPages([[paged(tensor) for tensor in each] for each in pairs])
    return [pages[page] for page in range(len(pages))]


def _state_block(state: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.view(-1) for tensor in state if tensor.numel()]
