"""Keeps dequantised and otherwise converted weights, in what the budget has to spare once every stored block is in it.

Where it can, a whole block replaces its stored form, and the native streamer counts and evicts it. Other weights are
kept here, beside their sources, in memory that the native streamer never needs. Its plan stays as it is either way.
"""

import time
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .writes import WriteDetector

if TYPE_CHECKING:
    from .._native import Streamer

# A default budget moves. Asking for it takes time for each block, which is held to a hundredth of all time.
_MIN_POLL_SECONDS = 0.25
_POLL_RATIO = 100

Place = tuple[int, int]
"""A block's number, and a weight's index in it."""


class Kept(NamedTuple):
    tensor: torch.Tensor
    detector: WriteDetector
    values: "weakref.ref[Any]"
    stream: int
    """Only the stream that computed it may use it, since nothing makes another wait."""


class ConvertedWeights:
    """Call its methods with the runtime's lock held."""

    def __init__(self, device: torch.device) -> None:
        self._on_cpu = device.type == "cpu"
        self._models: dict[int, dict[Place, Kept]] = {}
        self._bytes: int | None = 0  # None while it changes, so that Ctrl-C cannot leave it wrong
        self._room = 0
        self._next_poll: dict[int, float] = {}  # by model, since a GPU's default budget falls when another starts
        self.growth: dict[int, tuple[int, int]] = {}
        """By the number of each block that could be replaced: its model, and the bytes that this would add."""
        self.replaced: set[int | None] = set()
        self._may_replace = False
        self.follows_free_memory = False
        self.dependants: weakref.WeakSet[Any] = weakref.WeakSet()
        """They keep weights' tensors, until their `clear` is called as any weight is dropped from here or edited."""

    def clear_dependants(self) -> None:
        for each in self.dependants:
            each.clear()
        self.dependants.clear()

    @property
    def bytes(self) -> int:
        if self._bytes is None:
            self._bytes = sum(_size(each.tensor) for kept in self._models.values() for each in kept.values())
        return self._bytes

    def find(self, model: int, place: Place, values: object, stream: int) -> Kept | None:
        kept = self._models.get(model, {}).get(place)
        if kept is None or (kept.values() is values and kept.stream == stream):
            return kept
        self.drop([place])
        return None

    def has(self, model: int, place: Place, tensor: torch.Tensor | None = None) -> bool:
        kept = self._models.get(model, {}).get(place)
        return kept is not None and (tensor is None or tensor is kept.tensor)

    def make_room(self, native: "Streamer", model: int, size: int) -> bool:
        """Other models give way, as they do in the native streamer."""
        self.follow_budget(native, model)
        if size <= self._room < self.bytes + size and self._models.keys() - {model}:
            self.clear_dependants()
            self._bytes, self._models = None, {model: self._models.get(model, {})}
        return self.bytes + size <= self._room

    def can_replace(self, native: "Streamer", block: int) -> bool:
        return block in self.growth and self.make_room(native, *self.growth[block]) and self._may_replace

    def reserve(self, block: int) -> None:
        self._room -= self.growth[block][1]

    def offer(self, native: "Streamer", model: int, place: Place, kept: Kept) -> None:
        if self.make_room(native, model, _size(kept.tensor)):
            if not self.bytes:
                self.clear_dependants()  # they do not follow the budget yet
            total, self._bytes = self.bytes + _size(kept.tensor), None
            self._models.setdefault(model, {})[place] = kept
            self._bytes = total

    def follow_budget(self, native: "Streamer", model: int) -> None:
        if (start := time.monotonic()) < self._next_poll.get(model, 0):
            return
        report = native.describe()
        stored = sum(block["bytes"] for block in report["blocks"])
        spare = report["budget"]["vram"] - stored - report["least_vram"]  # the last covers a block's scratch
        self.growth = {at: self.growth[at] for each in report["blocks"] if (at := each["number"]) in self.growth}
        self._room = spare - sum(size for at, (_, size) in self.growth.items() if at in self.replaced)
        # A replaced block could give way to another model's only by being read again.
        owners, sizes = {owner for owner, _ in self.growth.values()}, (size for _, size in self.growth.values())
        self._may_replace = len(owners) == 1 or sum(sizes) <= spare
        # On the CPU, a default budget is half of what is free, and so has fallen by half of what is kept here.
        if self.bytes > max(0, self._room + (self.bytes // 2 if self._on_cpu and self.follows_free_memory else 0)):
            self.clear_dependants()
            self._bytes, self._models = None, {}
        self._next_poll[model] = start + max(_MIN_POLL_SECONDS, _POLL_RATIO * (time.monotonic() - start))

    def drop(self, places: Iterable[Place]) -> None:
        for place in places:
            for kept in self._models.values():
                if place in kept:
                    self.clear_dependants()
                    total, self._bytes = self.bytes - _size(kept[place].tensor), None
                    del kept[place]
                    self._bytes = total

    def clear(self) -> None:
        """Also when the budget or the models have changed."""
        self.clear_dependants()
        self._bytes, self._models, self._next_poll = None, {}, {}


def _size(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()
