"""The extension: the C library's handles, each of which ends with its last reference."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, final

from ._core.framework import HostAllocator
from ._core.types import DeviceInfo, Stats, StreamStats

version: str

class Error(Exception): ...

class Entry(NamedTuple):
    name: str
    dtype: str  # as the format spells it
    shape: tuple[int, ...]
    bytes: int
    number: int  # its index in the checkpoint, by file and then by offset
    file: int
    offset: int
    convertible: bool
    strides: tuple[int, ...] | None  # in elements, as it lies in the file; None if packed and row-major
    tied: str | None  # the name of the first tensor that is the very same view, if that is another

# Tensor number; start, stop and step of each dimension in turn; dtype code; bytes; device; stream; address.
# With device 0, a function that receives (offset, data) takes the place of the address; None drops the bytes.
_Place: TypeAlias = int | Callable[[int, bytearray], None] | None
_Target: TypeAlias = tuple[int, tuple[int, ...] | None, int, int, int, int, _Place]

# Name; targets, whose addresses count from the start of the slot; scratch bytes; depth.
# Name, targets, scratch and depth; then the count of parts, each target's part, and whether it is a lookup.
_Block: TypeAlias = tuple[str, list[_Target], int, int, int, tuple[int, ...], bool]

class _Allocator(Protocol):
    def allocate(self, size: int, /) -> tuple[int, int] | None:
        """The address and the stream, if there is room."""
    def release(self, address: int, stream: int, /) -> None: ...
    def free_bytes(self) -> int: ...

# Tensor number, offset, bytes, device, stream, address.
_Source: TypeAlias = tuple[int, int, int, int, int, int]

# Layer, address, bytes in a row, rows, bytes from row to row, bytes from page to page, dtype code.
_KVPart: TypeAlias = tuple[int, int, int, int, int, int, int]

# Device, stream, parts, and the number that stands for their dtypes.
_KVLayout: TypeAlias = tuple[int, int, tuple[_KVPart, ...], int]

# Key, layout number, pages.
_KVBlock: TypeAlias = tuple[bytes, int, tuple[int, ...]]

@final
class Engine:
    @property
    def host(self) -> int:
        """The handle of the device "cpu"."""
    def open_device(self, name: str, /) -> int:
        """A handle that is valid as long as the engine."""
    def digest(self, device: int, stream: int, address: int, size: int, /) -> int:
        """The XXH3-64 of a device's memory."""
    def is_local(self, path: object, /) -> bool: ...
    def stats(self) -> Stats: ...

@final
class Checkpoint:
    def __new__(
        cls,
        engine: Engine,
        source: bytes,
        in_memory: bool,
        variant: str | None = ...,
        cache: bytes | None = ...,
        single_file: bool = ...,
        raw: bool = ...,
        /,
    ) -> Checkpoint: ...
    def describe(self) -> tuple[str, str | None, dict[str, Entry], int, list[str], bool, bool, list[str]]:
        """Format, wrapper, tensors by file and then offset, their bytes, files, any remote, any .tlpack, warnings."""
    def identities(self) -> list[str | None]: ...
    def metadata(self) -> list[tuple[str, Any]] | None: ...
    def select(self, patterns: list[str], /) -> list[bool]: ...
    def place(self, prefixes: list[str], /) -> list[int]: ...

@final
class Reader:
    def __new__(cls, checkpoint: Checkpoint, /) -> Reader: ...
    def read(self, targets: list[_Target], /) -> None:
        """Blocks. Each target must name a device."""
    def read_plain(self, allocator: HostAllocator, entry: Entry, index: Any, /) -> Any:
        """A new tensor, whole or cut by simple slices. None for any other index, or a dtype that `allocator` lacks."""

@final
class Streamer:
    """For one thread at a time. A budget of 0 is the default."""

    def __new__(
        cls, engine: Engine, device: int, vram: int, ram: int, io: str | None, allocator: _Allocator, /
    ) -> Streamer: ...
    def add(self, name: str, checkpoint: Checkpoint, blocks: list[_Block], /) -> int:
        """The first block's number."""
    def remove(self, block: int, /) -> None: ...
    def prefetch(self, block: int, /) -> None: ...
    def claim(self, block: int, /) -> bool: ...
    def replace(self, block: int, address: int, stream: int, size: int, /) -> None: ...
    def evict(self, block: int, /) -> None: ...
    def acquire(self, block: int, /) -> int:
        """The address of its slot."""
    def acquire_parts(self, block: int, parts: tuple[int, ...], stream: int, /) -> int: ...
    def read_parts(self, block: int, parts: tuple[int, ...], address: int, stream: int, /) -> None: ...
    def stays(self, block: int, /) -> bool:
        """Whether the plan keeps it on the device."""
    def release(self, block: int, stream: int, retire: bool, /) -> None: ...
    def repeat(self, repeat: tuple[Any, ...], call: Any, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
        """The call's result; or `repeat` itself, if that does not apply. `_stream/repeats.py` describes it."""
    def resize(self, vram: int, ram: int, /) -> None: ...
    def trim(self, vram: int, ram: int, /) -> None: ...
    def describe(self) -> StreamStats: ...

@final
class Writer:
    """For the thread that made it. With no path it writes into bytes, which `commit` returns."""

    def __new__(
        cls,
        engine: Engine,
        path: bytes | None,
        names: list[str],
        layouts: list[tuple[int, tuple[int, ...]]],
        metadata: list[str] | None,
        shard_size: int,
        file_only: bool,
        /,
    ) -> Writer: ...
    def commit(self) -> bytes: ...

@final
class Transfer:
    """Keeps the arguments of `load` and `save` alive until nothing touches their memory."""

    def __new__(cls, engine: Engine, io: str | None, total_bytes: int, background: bool, /) -> Transfer: ...
    def load(self, checkpoint: Checkpoint, targets: list[_Target], owners: object, /) -> None: ...
    def save(self, writer: Writer, sources: list[_Source], owners: object, /) -> None: ...
    def upload(self, copies: list[tuple[int, int, int, int, int]], owners: object, /) -> None:
        """Each copy is a host address, its bytes, a device, a stream and an address there."""
    def wait(self, seconds: float, batch: int | None, /) -> bool: ...
    def warnings(self) -> list[str]: ...
    def stats(self) -> Stats: ...

@final
class KVStore:
    def __new__(
        cls,
        engine: Engine,
        folders: list[str],
        namespace: bytes,
        capacity: int,
        min_free: int,
        ram: int,
        queue: int,
        timeout: float,
        io: str | None,
        device: int,
        trust_gds: bool,
        share: bool,
        /,
    ) -> KVStore: ...
    def move(
        self,
        put: bool,
        layouts: tuple[_KVLayout, ...],
        blocks: tuple[_KVBlock, ...],
        parent: bytes | None,
        timeout: float,
        owners: object,
        /,
    ) -> KVJob: ...
    def lookup(self, keys: tuple[bytes, ...], prefix: bool, timeout: float, /) -> KVJob: ...
    def stats(self) -> dict[str, Any]: ...

@final
class KVJob:
    """Keeps its owners alive until `wait` or `done` has seen the end. Dropping it cancels it, and waits."""

    def wait(self, seconds: float, layer: int = -1, /) -> tuple[bool, list[int]]:
        """Whether that layer or, with -1, the end was reached, and each key's result."""
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def descriptor(self) -> int: ...

def verify(
    engine: Engine, source: bytes, variant: str | None, progress: Callable[[int, int], None] | None, /
) -> dict[str, Any]: ...
def kv_result_names() -> list[str]: ...
def cached_path(engine: Engine, source: bytes, cache: bytes | None, /) -> tuple[bytes, str | None]:
    """The path, and a warning."""

def has_variable(name: bytes, /) -> bool:
    """Ten times as fast as os.environ, for one that is not set."""

def array_address(array: object, /) -> int: ...
def read_plain(
    checkpoint: Checkpoint, allocator: HostAllocator, entries: list[Entry], /
) -> tuple[dict[str, Any], list[str]] | None:
    """New tensors by name, and warnings. None, with nothing read, if `allocator` lacks a dtype."""

def devices() -> tuple[list[DeviceInfo], list[str]]:
    """The GPUs, and warnings."""

def find_device(name: str, /) -> DeviceInfo: ...
def advise_allocator(mode: int, torch_imported: bool, /) -> tuple[bool, str, str | None, str, str]:
    """Whether it is then enabled, why, the variable to set if any, its value, and a warning if not empty."""

def parse_dtype(text: str, /) -> tuple[str, int, int, int]:
    """Name, code, and the elements and bytes in a block."""

def check_quantized(layout: tuple[float, ...], parts: tuple[tuple[int, int, int] | None, ...], /) -> None: ...
def dequantize(
    layout: tuple[float, ...],
    parts: tuple[tuple[int, int, int] | None, ...],
    dtype: int,
    device: int,
    stream: int,
    address: int,
    threads: int,
    timeout: float,
    /,
) -> bool | str:
    """True if it is done or queued, False while the kernel loads, or why there is no kernel."""

def redacted(text: str, /) -> str: ...
def format_size(size: int, /) -> str: ...
def convert(
    engine: Engine,
    source: bytes,
    destination: bytes,
    dtype: int,
    only: list[str],
    shard_size: int,
    compress: bool,
    variant: str | None,
    progress: Callable[[int, int], object] | None,
    /,
) -> tuple[list[str], list[str]]:
    """The files that it wrote, and its warnings."""

def parse_size(text: str, /) -> int: ...
def scale_kind(name: bytes, /) -> Literal["weight", "runtime"] | None: ...
def parse_hub_url(url: str, /) -> tuple[str, str, str, str, str]:
    """Kind, owner, repository, revision and path."""
