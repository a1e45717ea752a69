"""Where a block's bytes are: views of any strides, pages of a paged cache, or raw addresses."""

import functools
import hashlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native
from .._core import dtypes
from .._core import framework as _framework
from .._core.engine import engine
from .._core.framework import Framework, OpenDevice

if TYPE_CHECKING:
    from .._native import _KVPart

_Axis = tuple[int, int]  # length, and stride in bytes


class _View(NamedTuple):
    framework: Framework
    alias: Any  # keeps the memory alive, whatever is later assigned to the tensor's `data`
    axes: list[_Axis]


class Layout:
    """The parts of one page, which any number of blocks may share."""

    def __init__(self, parts: "Iterable[_KVPart]", tag: bytes) -> None:
        self.parts = tuple(parts)
        self.tag = tag
        """Names the format of the bytes. A get must give the tag that was put, unless either is empty."""

    @property
    def tag_hash(self) -> int:
        return int.from_bytes(hashlib.sha256(self.tag).digest()[:8], "little") if self.tag else 0

    def open_device(self, engine: _native.Engine, writing: bool) -> OpenDevice:
        """The device and stream for a job that starts now."""
        raise NotImplementedError


class Block(NamedTuple):
    layout: Layout
    pages: tuple[int, ...] = (0,)


class _Tensors(Layout):
    def __init__(self, layers: list[list[_View]], parts: "Iterable[_KVPart]", tag: bytes = b"") -> None:
        super().__init__(parts, tag or _dtypes_of(layers))
        self._tensors = [tensor for layer in layers for tensor in layer]
        devices = {str(tensor.framework.device_of(tensor.alias)) for tensor in self._tensors}
        if len(devices) > 1:
            raise ValueError(
                f"a block lies on {' and '.join(sorted(devices))}. Store each device's layers under keys of their own."
            )

    def open_device(self, engine: _native.Engine, writing: bool) -> OpenDevice:
        for framework, alias, axes in self._tensors if writing else ():
            if any(count > 1 and not stride for count, stride in axes):
                raise ValueError("cannot get into an expanded view, whose elements share memory. Give a copy of it.")
            framework.writable(alias)
        framework, alias, _ = self._tensors[0]
        place = framework.open_device(engine, framework.device_of(alias))
        if not place.handle:
            raise ValueError(f"the store cannot reach memory on {place.device}. Give tensors on the CPU, CUDA or ROCm.")
        return place


def _dtypes_of(layers: list[list[_View]]) -> bytes:
    """Independent of the framework, and of how a layer is split into tensors. Plain bytes match any dtype."""
    runs = [
        [name for name, _ in itertools.groupby(_dtype_name(each.alias.dtype) for each in layer)] for layer in layers
    ]
    return b"" if all(run == ["uint8"] for run in runs) else ";".join(map(",".join, runs)).encode()


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _dtype_code(dtype: object) -> int:
    """What the store compresses by. 0 for a dtype that the library does not know."""
    known = (name for name, spelled in dtypes.FRAMEWORK_NAMES.items() if spelled == _dtype_name(dtype))
    return next((dtypes.describe(name).code for name in known), 0)


class _Addresses(Layout):
    def __init__(self, parts: "Iterable[_KVPart]", place: OpenDevice, tag: bytes) -> None:
        super().__init__(parts, tag)
        self._place = place

    def open_device(self, engine: _native.Engine, writing: bool) -> OpenDevice:
        return self._place


def at_addresses(
    blocks: Iterable[Iterable[Iterable[tuple[int, int]]]], device: Any, tag: bytes = b"", dtype: object = None
) -> list[Block]:
    """Blocks from each one's layers of (address, bytes) pairs, on a PyTorch device and its current stream.

    The caller keeps that memory valid until the job has ended. Given the elements' `dtype`, puts can compress them.
    """
    place = _framework.by_name("pt").open_device(engine(), device)
    code = _dtype_code(dtype)

    def parts(layers: Iterable[Iterable[tuple[int, int]]]) -> "Iterator[_KVPart]":
        return (
            (number, int(start), int(size), 1, 0, 0, code) for number, each in enumerate(layers) for start, size in each
        )

    return [Block(_Addresses(parts(layers), place, tag)) for layers in blocks]


def as_block(block: Any, tag: bytes = b"") -> Block:
    """A block from a list of layers. By default its tag names their dtypes."""
    if isinstance(block, Block):
        return block
    layers = _layers(block)
    parts = (part for number, layer in enumerate(layers) for tensor in layer for part in _view_parts(number, tensor))
    return Block(_Tensors(layers, parts, tag))


class KVPages:
    """A paged cache, described once, so that `pages[[3, 9, 4]]` is a block that costs next to nothing.

    That block has the same bytes as the list of each tensor's `index_select(axis, [3, 9, 4])`.

    Args:
        layers: For each layer a tensor, or a list of them, such as its keys and its values.
        axis: The dimension that counts pages.
    """

    def __init__(self, layers: Sequence[Any], axis: int = 0) -> None:
        found = _layers(layers)
        tensors = [(number, tensor) for number, layer in enumerate(found) for tensor in layer]
        for number, tensor in tensors:
            if not -len(tensor.axes) <= axis < len(tensor.axes):
                raise ValueError(f"layer {number} has {len(tensor.axes)} dimensions, and so no axis {axis}.")
        counts = {tensor.axes[axis][0] for _, tensor in tensors}
        if len(counts) > 1:
            raise ValueError(f"the layers have {sorted(counts)} pages along axis {axis}. Name the axis of the pages.")
        self._count = counts.pop()
        self._layout = _Tensors(found, (part for each in tensors for part in _page_parts(*each, axis)))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, pages: int | slice | Iterable[int]) -> Block:
        """The block of one page, or of several in the order given."""
        chosen: Any = range(self._count)[pages] if isinstance(pages, slice) else pages
        if hasattr(chosen, "tolist"):
            chosen = chosen.tolist()
        numbers = tuple(map(operator.index, chosen if isinstance(chosen, Iterable) else [chosen]))
        if not numbers:
            raise ValueError("a block needs at least one page.")
        for page in (min(numbers), max(numbers)):
            if not 0 <= page < self._count:
                raise IndexError(f"there is no page {page}: the cache has pages 0 to {self._count - 1}.")
        return Block(self._layout, numbers)


def _layers(block: Any) -> list[list[_View]]:
    if not isinstance(block, list | tuple):
        raise TypeError(f"a {type(block).__name__} is no block. Give a list with a tensor, or several, for each layer.")
    if not block:
        raise ValueError("a block has no layer. Give a list with a tensor, or several, for each layer.")
    return [_layer(f"layer {number}", layer) for number, layer in enumerate(block)]


def _layer(name: str, layer: Any) -> list[_View]:
    tensors = []
    for tensor in layer if isinstance(layer, list | tuple) else [layer]:
        framework = _framework.of_tensor(name, tensor)
        alias, strides = framework.memory_of(name, tensor)
        if all(tensor.shape):
            tensors.append(_View(framework, alias, list(zip(tensor.shape, strides, strict=True))))
    if not tensors:
        raise ValueError(f"{name} of a block is empty. Leave it out.")
    return tensors


def _rows(axes: list[_Axis], item_size: int) -> tuple[list[_Axis], int, int, int]:
    """Merges axes into evenly strided rows. Returns the remaining outer axes, and the rows' size, count and stride."""
    merged = [(item_size, 1)]  # innermost first
    for count, stride in reversed(axes):
        inner_count, inner_stride = merged[-1]
        if stride == inner_count * inner_stride:
            merged[-1] = (count * inner_count, inner_stride)
        elif count > 1:
            merged.append((count, stride))
    size = merged.pop(0)[0]
    rows, stride = merged.pop(0) if merged and merged[0][1] > size else (1, size)
    return merged[::-1], size, rows, stride


def _starts(tensor: _View, axes: list[_Axis]) -> Iterator[int]:
    offsets = ([step * stride for step in range(count)] for count, stride in axes)
    return map(sum, itertools.product([tensor.framework.address(tensor.alias)], *offsets))


def _view_parts(layer: int, tensor: _View) -> "list[_KVPart]":
    outer, size, rows, stride = _rows(tensor.axes, tensor.alias.dtype.itemsize)
    code = _dtype_code(tensor.alias.dtype)
    return [(layer, start, size, rows, stride, 0, code) for start in _starts(tensor, outer)]


def _page_parts(layer: int, tensor: _View, axis: int) -> "list[_KVPart]":
    axis %= len(tensor.axes)
    outer, size, rows, stride = _rows(tensor.axes[axis + 1 :], tensor.alias.dtype.itemsize)
    page_stride = tensor.axes[axis][1]
    if outer or page_stride < 0:
        raise ValueError(
            f"a page of layer {layer} is not rows at even, rising steps. Permute the tensor so that its strides fall "
            "from one dimension to the next, and name that order in the namespace."
        )
    code = _dtype_code(tensor.alias.dtype)
    return [(layer, start, size, rows, stride, page_stride, code) for start in _starts(tensor, tensor.axes[:axis])]
