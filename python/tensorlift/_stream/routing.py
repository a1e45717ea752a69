"""Decides which experts a call needs, with no knowledge of architectures.

A module of merged experts is called with the router's choice as its one integer tensor, or with rows of zeros for the
other experts. That is only a guess, and some implementations multiply every expert by a weight of zero. So each kind
of call is first run with the other experts poisoned, and gets the whole table unless its results and gradients stay
the same.
"""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._core import torch_private as _private
from .writes import _detector_of, bytes_of

_INDEX_TYPES = (torch.int64, torch.int32)
_SIMPLE = frozenset({bool, int, float, str, type(None)})

_PICKS_FOR_WHOLE = 4  # with so many picks for each expert, nearly all are in use, and are better fetched ahead
_PROBES = 2  # that a kind of call must pass, since one choice of experts may pass by luck
_NAN, _SMALL = 0xFF, 0x3C  # bytes that, repeated, are this in every float type
_MAX_KINDS = 4096


class Home(NamedTuple):
    """Where a module of merged experts was when it was streamed."""

    parent: "weakref.ref[torch.nn.Module]"
    name: str
    experts: "weakref.ref[torch.nn.Module]"


def homes(model: torch.nn.Module, experts: set[torch.nn.Module]) -> dict[torch.nn.Module, Home]:
    found = ((parent, name, child) for parent in model.modules() for name, child in parent.named_children())
    return {
        child: Home(weakref.ref(parent), name, weakref.ref(child)) for parent, name, child in found if child in experts
    }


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


class Choice(NamedTuple):
    """What a call's arguments say of the experts that it needs."""

    tensor: torch.Tensor
    """The router's indexes; or else the only tensor, with as many rows for each expert, all 0 unless it was chosen."""
    kind: object
    """All that may decide how the module uses it."""
    has_gradients: bool

    @property
    def is_rows(self) -> bool:
        """If so, every expert is multiplied, and the others are made 0."""
        return self.tensor.dtype not in _INDEX_TYPES

    def parts(self, count: int) -> tuple[int, ...]:
        """Empty if that is unknown. This waits for the device."""
        if self.is_rows:
            return tuple(at for at, used in enumerate(self.tensor.reshape(count, -1).any(1).tolist()) if used)
        chosen = sorted(set(self.tensor.reshape(-1).tolist()))
        return tuple(chosen) if chosen[0] >= 0 and chosen[-1] < count else ()


def find_choice(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], parts: int) -> Choice | None:
    tensors, kind = [], list[object](kwargs)
    for each in (*args, *kwargs.values()):
        if type(each) in _SIMPLE:
            kind.append(each)
            continue
        if type(each) is not torch.Tensor or not _private.has_storage(each):  # a probe could change any other object
            return None
        kind.append((each.shape, each.dtype, each.requires_grad))
        tensors.append(each)
    has_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in (*tensors, *module.parameters()))
    if _private.caches_parametrizations():  # which would keep a probe's results
        return None
    if (found := _routers_tensor(tensors, parts)) is None or (has_gradients and found.dtype not in _INDEX_TYPES):
        return None
    for inner in module.modules():
        if _private.has_forward_hooks(inner):  # which could change the choice, or read the weights
            return None
        if has_gradients and _private.has_backward_hooks(inner):  # which would get a probe's gradients
            return None
        own = vars(inner)
        forward = own.get("forward") or type(inner).forward
        kind += getattr(forward, "__code__", id(forward)), type(inner)
        kind.append(getattr(own.get("config"), "_experts_implementation", None))
        kind += [each for each in own.values() if type(each) in _SIMPLE]
    return Choice(found, (has_gradients, *kind), has_gradients)


def _routers_tensor(tensors: list[torch.Tensor], parts: int) -> torch.Tensor | None:
    indexes = [each for each in tensors if each.dtype in _INDEX_TYPES]
    if len(indexes) == 1:
        is_counts = indexes[0].shape in ((parts,), (parts + 1,))  # of tokens, or their offsets
        return indexes[0] if 0 < indexes[0].numel() < _PICKS_FOR_WHOLE * parts and not is_counts else None
    if len(tensors) != 1 or tensors[0].dim() != 2:
        return None
    tokens, rest = divmod(len(tensors[0]), parts)
    return tensors[0] if 0 < tokens < _PICKS_FOR_WHOLE * parts and not rest else None


def fill_others(weights: Sequence[torch.Tensor], chosen: Sequence[int], byte: int = 0) -> None:
    for each in weights:
        if detector := _detector_of(each):
            detector.drop_checksums()  # taken if the last run asked for a pointer, as Triton does
        parts = each.data.view(len(each), -1).view(torch.uint8)
        for before, after in itertools.pairwise((-1, *chosen, len(each))):
            parts[before + 1 : after].fill_(byte)


def ignores_others(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    weights: Sequence[torch.Tensor],
    choice: Choice,
    chosen: Sequence[int],
) -> bool | None:
    """Overwrites the other parts of the module's `weights`, twice, and runs it. None if that shows nothing."""
    if len(chosen) == len(weights[0]):
        return None
    results = []
    for byte in (0 if choice.is_rows else _NAN, _SMALL):
        fill_others(weights, chosen, byte)
        try:
            with _without_trace(module, weights[0].device), torch.set_grad_enabled(choice.has_gradients):
                stacks = _stacks(module)
                results.append(_run_on_copies(module, args, kwargs))
                if _stacks(module).keys() != stacks.keys():  # it keeps something that it made of the weights
                    return False
        except Exception:  # the call itself will raise it, if the poison is not the cause
            return None
    if not results[1] or any(each.isnan().any() for each in results[1]):
        return None
    return len(results[0]) == len(results[1]) and all(map(torch.equal, *(map(bytes_of, each) for each in results)))


def _stacks(module: torch.nn.Module) -> dict[int, torch.Tensor]:
    found = (value for each in module.modules() for value in (*vars(each).values(), *each._buffers.values()))
    return {id(each): each for each in found if isinstance(each, torch.Tensor) and each.dim() > 2}


def _run_on_copies(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Its results, and their gradients if it records any. Hooks of its own keep it out of a checkpoint's record."""
    sources: list[torch.Tensor] = [
        each for each in module.parameters() if torch.is_grad_enabled() and each.requires_grad
    ]

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor.clone()
        sources.append(tensor.detach().requires_grad_())
        return sources[-1].clone()

    args, kwargs = _private.tree_map_only(torch.Tensor, copy, (args, kwargs))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
        leaves = _private.tree_flatten(module.forward(*args, **kwargs))[0]
    results = [each if isinstance(each, torch.Tensor) else torch.tensor(each) for each in leaves if each is not None]
    if sources and (ends := [each for each in results if each.requires_grad]):
        with torch.autograd.set_multithreading_enabled(False):  # this thread has the streamer's lock
            gradients = torch.autograd.grad(ends, sources, list(map(torch.ones_like, ends)), allow_unused=True)
        results += [each for each in gradients if each is not None]
    return [each.detach().clone() for each in results]


@contextlib.contextmanager
def _without_trace(module: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Restores the random generators, and the modules' attributes and buffers, such as counts of their experts' use."""
    tables = [(table, dict(table)) for each in module.modules() for table in (vars(each), each._buffers)]
    buffers = [(each, each.clone()) for each in module.buffers() if type(each) is torch.Tensor]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            yield
        finally:
            torch.clear_autocast_cache()
            for table, before in tables:
                table.update(before)
                for name in table.keys() - before.keys():
                    del table[name]
            for buffer, values in buffers:
                if not torch.equal(buffer, values):
                    buffer.detach().copy_(values)


def wrapper_of(home: Home | None) -> torch.nn.Module | None:
    """The module that has taken the experts' place and holds them, as PEFT's for `target_parameters` does."""
    if home is None or (parent := home.parent()) is None:
        return None
    found, experts = parent._modules.get(home.name), home.experts()
    if found is None or found is experts:
        return None
    return found if any(each is experts for each in found.modules()) else None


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
