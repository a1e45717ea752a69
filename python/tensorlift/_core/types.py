"""The types that the package takes and returns."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypedDict

if TYPE_CHECKING:
    import torch

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Device: TypeAlias = "str | int | torch.device"
Placement: TypeAlias = "Device | Mapping[str, Device] | None"
Group: TypeAlias = "torch.distributed.ProcessGroup | None"
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str | None] | None
Progress: TypeAlias = bool | Callable[[int, int], object] | None


class Quantized(NamedTuple):
    """A tensor of a type that its framework lacks, such as ggml's Q4_K."""

    data: Any
    """The blocks as stored, in a uint8 tensor whose last dimension counts the bytes of a row."""
    type: str
    """As the format spells it."""
    shape: tuple[int, ...]
    """In elements, outermost first."""


class PathStats(TypedDict):
    io: str
    reason: str
    written: bool
    bytes: int
    requests: int
    seconds: float


class Stats(TypedDict):
    transfers: int
    bytes: int
    bytes_queued: int
    staging_bytes: int
    seconds: float
    paths: list[PathStats]
    warnings: list[str]


class KVCounts(TypedDict):
    results: dict[str, int]
    jobs: int
    bytes: int
    seconds: float
    busy_seconds: float


class KVStats(TypedDict):
    puts: KVCounts
    gets: KVCounts
    lookups: KVCounts
    ram_hits: int
    ram_bytes: int
    stored_bytes: int
    evicted_entries: int
    evicted_bytes: int
    last_error: str


DeviceInfo = TypedDict("DeviceInfo", {"id": str, "name": str, "pci": str, "as": list[str], "memory": int, "kind": str})


class Budget(TypedDict):
    vram: int
    ram: int


class BlockReport(TypedDict):
    number: int
    model: str
    name: str
    bytes: int
    planned: str
    """Where it should stay between its uses: "device", "compressed", "ram", "storage" or "routed"."""
    current: str
    uses: int
    waited_seconds: float


class RoutedReport(TypedDict):
    """The experts that routers chose, by where they were found."""

    from_device: int
    from_ram: int
    from_storage: int
    bytes: int
    """Of those from RAM or storage."""
    passes: int
    """One for each token that is decoded."""


class StreamStats(TypedDict):
    budget: Budget
    used: Budget
    least_vram: int
    blocks: list[BlockReport]
    bytes_from_ram: int
    bytes_from_storage: int
    bytes_unused: int
    surprises: int
    seconds: float
    waited_seconds: float
    warnings: list[str]
    text: str
    routed: RoutedReport
