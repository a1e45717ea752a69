"""Decides which experts a call needs, with no knowledge of architectures.

A module of merged experts is called with the router's choice as its one integer tensor. That is only a guess, and some
implementations multiply every expert by a weight of zero. So each kind of call is first run with the other experts
poisoned, and gets the whole table unless its result stays the same.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from .._core import torch_private as _private
from .writes import _detector_of, bytes_of

_INDEX_TYPES = (torch.int64, torch.int32)
_SIMPLE = frozenset({bool, int, float, str, type(None)})

_PICKS_FOR_WHOLE = 4  # with so many picks for each expert, nearly all are in use, and are better fetched ahead
_PROBES = 2  # that a kind of call must pass, since one choice of experts may pass by luck
_NAN, _SMALL = 0xFF, 0x3C  # bytes that, repeated, are this in every float type
_MAX_KINDS = 4096


class Probes:
    """How often each kind of call in a model has passed; negative once it has failed."""

    def __init__(self) -> None:
        self._passed = Counter[object]()

    def has_failed(self, kind: object) -> bool:
        return self._passed[kind] < 0

    def is_due(self, kind: object) -> bool:
        return self._passed[kind] < _PROBES

    def record(self, kind: object, passed: bool | None) -> None:
        if len(self._passed) > _MAX_KINDS:
            self._passed.clear()
        if passed is not None:
            self._passed[kind] = self._passed[kind] + 1 if passed else -1


def find_choice(module: torch.nn.Module, arguments: Iterable[Any], parts: int) -> tuple[torch.Tensor, object] | None:
    """The tensor that may hold the router's choice, and all that may decide how the module uses it."""
    if _private.has_forward_hooks(module):  # which could change the choice, or read the weights
        return None
    indexes, kind = [], []
    for each in arguments:
        if type(each) in _SIMPLE:
            kind.append(each)
            continue
        # A probe could change any other object; and backward fetches whole tables anyway.
        if type(each) is not torch.Tensor or not _private.has_storage(each):
            return None
        if each.requires_grad and torch.is_grad_enabled():
            return None
        kind.append((each.shape, each.dtype))
        if each.dtype in _INDEX_TYPES:
            indexes.append(each)
    if len(indexes) != 1 or not 0 < indexes[0].numel() < _PICKS_FOR_WHOLE * parts:
        return None
    if indexes[0].shape in ((parts,), (parts + 1,)):  # counts of tokens, or offsets
        return None
    own = vars(module)
    settings = [each for each in own.values() if type(each) in _SIMPLE]
    implementation = getattr(own.get("config"), "_experts_implementation", None)
    forward = own.get("forward") or type(module).forward
    return indexes[0], (getattr(forward, "__code__", id(forward)), type(module), implementation, *settings, *kind)


def chosen_parts(indexes: torch.Tensor, parts: int) -> tuple[int, ...] | None:
    """This waits for the device."""
    chosen = sorted(set(indexes.reshape(-1).tolist()))
    return tuple(chosen) if chosen[0] >= 0 and chosen[-1] < parts else None


def ignores_others(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    weights: Sequence[torch.Tensor],
    chosen: Sequence[int],
) -> bool | None:
    """Overwrites the other parts of the module's `weights`, twice, and runs it. None if that shows nothing."""
    device = weights[0].device
    others = torch.tensor(sorted(set(range(len(weights[0]))).difference(chosen)), dtype=torch.int64, device=device)
    if not len(others):
        return None
    results = []
    for byte in (_NAN, _SMALL):
        for each in weights:
            if detector := _detector_of(each):
                detector.drop_checksums()  # taken if the last run asked for a pointer, as Triton does
            each.data.view(len(each), -1).view(torch.uint8).index_fill_(0, others, byte)
        try:
            results.append(_without_trace(module, device, lambda: _run_on_copies(module, args, kwargs)))
        except Exception:  # the call itself will raise it, if the poison is not the cause
            return None
    if not results[1] or any(each.isnan().any() for each in results[1]):
        return None
    return len(results[0]) == len(results[1]) and all(map(torch.equal, *(map(bytes_of, each) for each in results)))


def _run_on_copies(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    args, kwargs = _private.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    leaves = _private.tree_flatten(module.forward(*args, **kwargs))[0]
    return [
        each.clone() if isinstance(each, torch.Tensor) else torch.tensor(each) for each in leaves if each is not None
    ]


def _without_trace(
    module: torch.nn.Module, device: torch.device, run: Callable[[], list[torch.Tensor]]
) -> list[torch.Tensor]:
    """Restores the random generators, and the module's attributes and buffers, such as counts of its experts' use."""
    own = {name: value for name, value in vars(module).items() if type(value) in _SIMPLE}
    buffers = [
        (each._buffers, name, buffer, buffer.clone())
        for each in module.modules()
        for name, buffer in each._buffers.items()
        if type(buffer) is torch.Tensor
    ]
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            return run()
        finally:
            vars(module).update(own)
            for table, name, buffer, before in buffers:
                table[name] = buffer
                if not torch.equal(buffer, before):
                    buffer.copy_(before)


class Visits:
    """Tells a list of experts from a list of layers, and a token from a long prompt, by the last such list to run."""

    def __init__(self) -> None:
        self._list: object = None
        self._size = 0
        self._called: set[int] = set()
        self._is_sparse = False

    def is_sparse(self, members: object, size: int, index: int) -> bool:
        """Notes that a member is being called."""
        if members is not self._list or index in self._called:
            self._is_sparse = 0 < 4 * len(self._called) <= 3 * self._size
            self._list, self._size, self._called = members, size, set()
        self._called.add(index)
        return self._is_sparse
