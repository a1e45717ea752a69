"""The streamer's memory, from PyTorch's allocator."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .._core.torch_private import raw_stream, storage_id, storage_use_count
from .converted import ConvertedWeights
from .writes import WriteDetector

if TYPE_CHECKING:
    from .block import View

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function, recursive: bool = True) -> Function:
    """Keeps torch.compile out of a function and, if `recursive`, out of what that calls."""
    return torch.compiler.disable(function, recursive)  # type: ignore[no-untyped-call, no-any-return]


class SlotMemory:
    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # or no version counter would notice a write
            self.bytes = torch.empty(size + -size % 16, dtype=torch.uint8, device=device)
        self.detector = WriteDetector(self.bytes)
        self.stream = current_stream(device)
        self._storage = self.bytes.untyped_storage()
        self.key = storage_id(self._storage)
        self._own_references = storage_use_count(self.key)
        self.dependants: weakref.WeakSet[Any] = weakref.WeakSet()
        """They keep views of it, until their `clear` is called as the streamer gives it up."""
        self.views: list[View] = []
        """Where each weight lies, if it holds a block in its final form and not as stored."""
        self.block: int | None = None
        """That block's number."""

    def has_views(self) -> bool:
        """Whether a tensor other than `bytes` points into the slot."""
        return bool(storage_use_count(self.key) > self._own_references)


def current_stream(device: torch.device) -> int:
    return raw_stream(device.index) if device.type == "cuda" else 0


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Allocator:
    def __init__(self, device: torch.device, converted: ConvertedWeights) -> None:
        self.device, self._converted = device, converted
        self.slots: dict[int, SlotMemory] = {}
        self._cached = True  # PyTorch may be caching unused memory, which would be mistaken for activations
        self._converted_bytes = 0

    def make(self, size: int) -> SlotMemory | None:
        try:
            return SlotMemory(size, self.device)
        except RuntimeError as error:
            if not isinstance(error, torch.cuda.OutOfMemoryError) and "allocate" not in str(error):
                raise
            return None

    @eager
    def allocate(self, size: int) -> tuple[int, int] | None:
        if not (slot := self.make(size)) and self._converted.bytes:
            self._converted.clear()
            slot = self.make(size)
        if not slot:
            return None
        self.slots[slot.bytes.data_ptr()] = slot
        return slot.bytes.data_ptr(), slot.stream

    @eager
    def release(self, address: int, stream: int) -> None:
        for each in self.slots[address].dependants:
            each.clear()
        slot = self.slots.pop(address)
        self._converted.replaced.discard(slot.block)
        if stream != slot.stream:
            reader = torch.cuda.default_stream(self.device)
            if stream:
                reader = torch.cuda.ExternalStream(stream, self.device)  # type: ignore[no-untyped-call]
            slot.bytes.record_stream(reader)
        self._cached = True

    def flush(self) -> None:
        """Returns released slots to the driver, so that other programs can use the memory."""
        self._cached |= self._converted.bytes < self._converted_bytes
        self._converted_bytes = self._converted.bytes
        if self._cached and self.device.type == "cuda":
            with torch.cuda.device(self.device):
                torch.cuda.empty_cache()
        self._cached = False

    @eager
    def free_bytes(self) -> int:
        """Excludes PyTorch's cache, which the next step's activations will need. Converted weights count as free."""
        self.flush()
        free, total = torch.cuda.mem_get_info(self.device)
        share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(self.device)
        if share < 1:
            free = max(0, min(free, int(share * total) - torch.cuda.memory_reserved(self.device)))
        return free + self._converted.bytes
