"""What a model keeps in its cache, found by running it: keys and values for each token, and state of a fixed size."""

import copy
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ._model import CACHE_ARGUMENT, refusal

Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # each attention layer's keys and values: batch, heads, tokens, width
_Path = tuple[Any, ...]  # from a cache to a value in it: attribute names, indexes and keys

_PROBE_TOKENS = 3
_NO_LIMIT = (0, math.inf)
# By name, since early releases of transformers 5 lack them. Other layers grow in steps that a short probe would miss.
_FIXED_LAYERS = ("DummyLayer", "LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer")


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Layout:
    """Raises ValueError for a model whose cache cannot be stored."""

    def __init__(self, model: Any) -> None:
        self._model = model
        base = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
        self._accepted = set(inspect.signature(base.forward).parameters)
        limits = (tuple(vars(module).get("time_step_limit") or _NO_LIMIT) for module in model.modules())
        self.min_pass = 2 if any(limit != _NO_LIMIT for limit in limits) else 1
        """The fewest tokens in a pass that computes as a prefill does. Mamba 2 skips its limits in a single step."""
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            self._probe()

    def new_cache(self) -> DynamicCache:
        """Its layers keep every token, also where attention has a window: the mask applies that."""
        cache = DynamicCache(config=self._model.config.get_text_config(decoder=True))
        if all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
            return DynamicCache()
        cache.layers = list(map(self._without_window, cache.layers))
        return cache

    def cache_of(self, pairs: Pairs, state: list[torch.Tensor]) -> DynamicCache:
        """A cache that holds these very tensors."""
        cache = copy.deepcopy(self._template)
        for number, (keys, values) in zip(self._attention, pairs, strict=True):
            vars(cache.layers[number]).update(keys=keys, values=values)
        for (path, spec), tensor in zip(self.state.items(), state, strict=True):
            _assign(cache, path, placed := tensor.to(spec.device))
            torch._dynamo.mark_static_address(placed)  # as the layers do, for CUDA graphs
        return cache

    def pairs_of(self, cache: Any) -> Pairs:
        return [(cache.layers[number].keys, cache.layers[number].values) for number in self._attention]

    def state_of(self, cache: Any) -> list[torch.Tensor]:
        """The first sequence's state, which the model overwrites at its next pass."""
        found = dict(_leaves(cache))
        return [found[path][: spec.shape[0]] if spec.shape else found[path] for path, spec in self.state.items()]

    def empty_pairs(self, tokens: int) -> Pairs:
        def empty(spec: Spec) -> torch.Tensor:
            return torch.empty((1, spec.shape[0], tokens, spec.shape[1]), dtype=spec.dtype, device=self.device)

        return [(empty(keys), empty(values)) for keys, values in self.tokens]

    def empty_state(self) -> list[torch.Tensor]:
        return [torch.empty(spec.shape, dtype=spec.dtype, device=self.device) for spec in self.state.values()]

    def describe(self) -> str:
        """The same on every device of one kind."""
        return repr([[spec[:2] for spec in each] for each in (*self.tokens, self.state.values())] + list(self.state))

    @torch.no_grad()
    def advance(self, cache: Any, tokens: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        """One pass over tokens[:, start:stop], after those that the cache holds. Returns the last logits."""
        device = "cpu" if self._model.device.type == "meta" else self._model.device  # offloading moves inputs itself
        inputs = {"input_ids": tokens[:, start:stop].to(device), "use_cache": True, CACHE_ARGUMENT: cache}
        optional = {"position_ids": torch.arange(start, stop, device=device)[None], "logits_to_keep": 1}
        if not start:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs |= {name: value for name, value in optional.items() if name in self._accepted}
        logits: torch.Tensor = self._model(**inputs, return_dict=True).logits
        return logits[0, -1].float()

    def _without_window(self, layer: Any) -> Any:
        kind = type(layer)
        if kind in (DynamicLayer, DynamicSlidingWindowLayer):
            return DynamicLayer()  # type: ignore[no-untyped-call]
        if kind.__name__ == "LinearAttentionAndSlidingWindowAttentionLayer":
            return cache_utils.LinearAttentionAndFullAttentionLayer(getattr(layer, "number_of_states", 1))
        if kind.__name__ not in _FIXED_LAYERS:
            raise refusal(self._model, f"its {kind.__name__} keeps more than keys, values and state of a fixed size")
        return layer

    def _probe(self) -> None:
        cache, tokens = self.new_cache(), torch.arange(1, _PROBE_TOKENS + 3)[None]
        recurrent = any(hasattr(layer, "conv_states") for layer in cache.layers)
        unusual = bool(cache.layers)
        self.advance(cache, tokens, 0, _PROBE_TOKENS)
        if (getattr(self._model, "_is_stateful", False) and not recurrent) or (unusual and self._has_own_state(tokens)):
            raise refusal(self._model, "it keeps state outside its cache")
        self._attention = [number for number, layer in enumerate(cache.layers) if isinstance(layer, DynamicLayer)]
        pairs = self.pairs_of(cache)
        held = [tensor for each in pairs for tensor in each]
        fixed = _fixed_part(cache) if recurrent else {}
        self.state = {path: each for path, each in fixed.items() if isinstance(each, Spec)}
        """What recurrent layers hold, which stands for all tokens so far."""
        whole = all(each is not None and each.ndim == 4 and each.shape[2] == _PROBE_TOKENS for each in held)
        state = self.state_of(cache)
        devices = {each.device for each in (*held, *state) if whole and each.is_floating_point()}
        if not devices:
            raise refusal(self._model, "not every layer keeps keys and values for each token, or a recurrent state")
        self.device = devices.pop()
        if devices or self.device.type not in ("cpu", "cuda"):
            raise refusal(self._model, "its attention does not all run on the CPU, or on one CUDA or ROCm device")
        self.tokens = [[Spec((each.shape[1], each.shape[3]), each.dtype, each.device) for each in p] for p in pairs]
        """For each attention layer, the heads and width of its keys and of its values."""
        self._template = cache
        for path in (*self.state, *(("layers", at, name) for at in self._attention for name in ("keys", "values"))):
            _assign(cache, path, None)
        self.stepwise = recurrent and not self._continues_in_one_pass(pairs, state, tokens, fixed)
        """Whether a state can only be continued token by token."""
        if self.stepwise and self.min_pass > 1:
            raise refusal(self._model, "its time_step_limit makes single steps and a prefill give different states")

    def _has_own_state(self, tokens: torch.Tensor) -> bool:
        """Whether a repeated pass replaces a module's tensor, as in RecurrentGemma."""

        def tensors() -> list[torch.Tensor]:
            return [each for module in self._model.modules() for each in vars(module).values() if torch.is_tensor(each)]

        before = tensors()
        self.advance(self.new_cache(), tokens, 0, _PROBE_TOKENS)
        return list(map(id, before)) != list(map(id, tensors()))

    def _continues_in_one_pass(self, pairs: Pairs, state: list[torch.Tensor], tokens: torch.Tensor, fixed: Any) -> bool:
        """Given several tokens, transformers' Mamba silently starts from zeros. Rounding could hide that, so each kind
        of state is changed a lot, and one pass must then follow single steps, which `generate` itself relies on."""

        def logits(noisy: _Path | None, *stops: int) -> torch.Tensor:
            random = torch.Generator(self.device).manual_seed(0)
            changed = [
                torch.empty_like(each).normal_(std=8, generator=random) if path[2:] == noisy else each.clone()
                for path, each in zip(self.state, state, strict=True)
            ]
            cache = self.cache_of(pairs, changed)
            found = [self.advance(cache, tokens, *each) for each in zip((_PROBE_TOKENS, *stops), stops, strict=False)]
            if _fixed_part(cache) != fixed:
                raise refusal(self._model, "its recurrent state grows with the prompt")
            return found[-1]

        end = tokens.shape[1]
        unchanged = logits(None, end)
        for kind in dict.fromkeys(path[2:] for path, spec in self.state.items() if spec.dtype.is_floating_point):
            stepped = logits(kind, end - 1, end)
            if not (logits(kind, end) - stepped).norm() < (unchanged - stepped).norm() / 2:
                return False
        return True


def _members(value: Any) -> Any:
    """The dictionary or list in which a part of a cache holds its own parts, or None."""
    if type(value).__module__ == cache_utils.__name__:
        return vars(value)
    return value if isinstance(value, dict | list) else None


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    members = _members(value)
    if members is None:
        yield path, value
        return
    for name, member in members.items() if isinstance(members, dict) else enumerate(members):
        yield from _leaves(member, (*path, name))


def _assign(cache: Any, path: _Path, value: Any) -> None:
    for name in path[:-1]:
        cache = _members(cache)[name]
    _members(cache)[path[-1]] = value


def _fixed_part(cache: Any) -> dict[_Path, Any]:
    """All but the keys and values, with a Spec for each tensor."""
    return {
        path: Spec(tuple(value.shape), value.dtype, value.device) if isinstance(value, torch.Tensor) else value
        for path, value in _leaves(cache)
        if path[-1] not in ("keys", "values")
    }
