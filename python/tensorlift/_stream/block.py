"""A block's weights, as tensors while the block is on the device."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._core import dtypes as _dtypes
from .._core.torch_private import make_subclass, storage_id
from .._io.transforms import Source
from .partition import Group
from .routing import Home, Probes
from .runtime import Lease, Runtime
from .slots import SlotMemory, current_stream, is_capturing
from .transforms import aligned
from .writes import TrackedTensor, WriteDetector

if TYPE_CHECKING:
    from .._native import _Block, _Target


class View(NamedTuple):
    """A tensor's place in a buffer. Strides and offset count elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def end(self) -> int:
        """The byte offset of its end, if it has no gaps."""
        return self.offset * self.dtype.itemsize + self.nbytes()

    def of(self, memory: torch.Tensor) -> torch.Tensor:
        if torch.is_inference_mode_enabled():  # a model's weights are never inference tensors
            with torch.inference_mode(False):
                return self.of(memory)
        return memory.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


class Weight(NamedTuple):
    name: str
    views: list[View]
    compute: Callable[..., torch.Tensor] | None
    places: list[tuple["weakref.ref[torch.nn.Module]", str, bool]]
    """Module, attribute, and whether that is a parameter."""
    trainable: bool
    """Whether it required gradients before it was streamed."""
    attributes: dict[str, Any]
    """The original parameter's Python attributes."""
    parts: Sequence[tuple[list[View], Callable[..., torch.Tensor] | None]] = ()
    """In a table of experts, if it is computed: each part's `views` and `compute`."""
    whole: View | None = None
    """What those make up."""
    has_steps: bool = False
    """If so, even all of it is computed part by part: its intermediate results would be as large as itself."""
    decode_rows: Callable[..., torch.Tensor] | None = None
    is_fixed: bool = False
    computed_bytes: int = 0

    def tables(self) -> Iterator[tuple[dict[str, Any], str, bool]]:
        """`places`, with each module replaced by its dict of parameters or buffers."""
        for reference, attribute, is_parameter in self.places:
            if (module := reference()) is not None:
                yield module._parameters if is_parameter else module._buffers, attribute, is_parameter


def _view(dtype: torch.dtype, shape: tuple[int, ...], offset: int) -> View:
    """Contiguous, at an offset in bytes."""
    strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    return View(dtype, shape, strides, offset // dtype.itemsize)


class _Layout:
    """Places stored tensors in a slot."""

    def __init__(self) -> None:
        self.targets: list[_Target] = []
        self.sources: list[Source] = []
        self._views: dict[Source, View] = {}
        self._end = 0

    def _append(self, source: Source) -> None:
        code, size = _dtypes.describe(source.dtype or source.entry.dtype).code, source.size()
        self.targets.append((source.entry.number, None, code, size, 1, 0, self._end))
        self.sources.append(source)
        self._end += size

    def place(self, source: Source) -> View:
        """Several weights may be cut from one stored tensor, which is transferred only once."""
        if source.at is not None:
            whole = self.place(source._replace(at=None))
            return _view(*source.layout(), whole.offset * whole.dtype.itemsize + source.at * source.size())
        if source not in self._views:
            self._end = aligned(self._end)
            self._views[source] = _view(*source.layout(), self._end)
            self._append(source)
        return self._views[source]

    def join(self, sources: Sequence[Source], like: torch.Tensor) -> View:
        start = self._end = aligned(self._end)
        for source in sources:
            self._append(source)
        return _view(like.dtype, tuple(like.shape), start)


def lay_out(group: Group) -> tuple[list[Weight], "_Block"]:
    """The group's weights, and the block's description for the native streamer."""
    weights, layout, scratch, table = [], _Layout(), 0, group.table
    for index, transform in enumerate(group.transforms):
        first, compute = transform.slots[0], transform.compute
        if transform.is_joined:
            views, compute = [layout.join(transform.sources, first.tensor)], None
        else:
            views = [layout.place(each) for each in transform.sources]
            scratch += transform.scratch_bytes()
        places = {(slot.module, slot.attribute): slot.is_parameter for slot in transform.slots}
        referred = [(weakref.ref(module), attribute, kind) for (module, attribute), kind in places.items()]
        weight = Weight(first.name, views, compute, referred, first.tensor.requires_grad, dict(vars(first.tensor)))
        if table and (plans := table.plans[index]):
            parts = [([layout.place(each) for each in sources], compute) for sources, compute in plans]
            whole = _view(first.tensor.dtype, tuple(first.tensor.shape), 0)
            weight = weight._replace(parts=parts, whole=whole, has_steps=transform.has_steps)
        elif table and table.is_lookup:
            weight = weight._replace(decode_rows=transform.decode_rows)
        weights.append(weight._replace(is_fixed=transform.is_fixed, computed_bytes=transform.scratch_bytes()))
    owners = tuple(table.owners[each] for each in layout.sources) if table else ()
    count = table.parts if table else int(group.member is not None)
    return weights, (group.name, layout.targets, scratch, group.depth, count, owners, bool(table and table.is_lookup))


class Block:
    parts = 0
    """If it is a table: of merged experts, or of an embedding's rows."""
    is_lookup = False
    probes: Probes
    home: Home | None = None
    is_sparse: Callable[[], bool] | None = None
    """If it is in a list of experts: notes a call, and says whether few of the others will be called."""

    def __init__(self, runtime: Runtime, number: int, name: str, weights: list[Weight], membership: object) -> None:
        self.runtime, self.weights = runtime, weights
        self.lease = Lease(runtime, number, name, max(view.end() for weight in weights for view in weight.views))
        self.membership = membership  # keeps its model in the streamer
        self.is_replaceable = any(each.compute for each in weights) and all(
            each.is_fixed or not each.compute for each in weights
        )
        """Whether its weights in their final form may take the place of the stored ones."""
        if self.is_replaceable:
            runtime.converted.growth[number] = id(membership), max(0, self._final_offsets()[-1] - self.lease.size)

    def _final_offsets(self) -> list[int]:
        sizes = (each.computed_bytes if each.compute else aligned(each.views[0].nbytes()) for each in self.weights)
        return list(itertools.accumulate(sizes, initial=0))

    def _can_replace(self) -> bool:
        return self.is_replaceable and self.runtime.converted.can_replace(self.runtime.native, self.lease.number)

    def acquire_final(self, holder: object) -> SlotMemory:
        """For a call. If the budget has room, the block's weights are computed once, into a slot of their own."""
        slot, native, number = self.lease.acquire(holder), self.runtime.native, self.lease.number
        if slot.views or not (self._can_replace() and self.lease.has_one_holder() and native.stays(number)):
            return slot
        self.runtime.converted.drop(self.lease.kept)
        final = self._compute_all(slot)
        self.is_replaceable = bool(final)
        if not final or not native.claim(number):
            return slot
        self.lease.replace(holder, final)
        return final

    def _compute_all(self, slot: SlotMemory) -> SlotMemory | None:
        """None if there is no memory, or if a copy of a weight would not be laid out as the weight is."""
        offsets, device = self._final_offsets(), self.runtime.device
        if not (final := self.runtime.allocator.make(offsets[-1])):
            return None
        with torch.inference_mode(False), torch.no_grad():
            for weight, (start, end) in zip(self.weights, itertools.pairwise(offsets), strict=True):
                if weight.whole and weight.has_steps:
                    values = self._compute_parts(weight, weight.whole, range(self.parts), slot)
                else:
                    sources = [view.of(slot.bytes) for view in weight.views]
                    values = weight.compute(*sources) if weight.compute else sources[0]
                if type(values) is not torch.Tensor or values.nbytes > end - start:
                    return None
                if values.stride() != torch.empty_like(values, device="meta").stride():
                    return None
                final.views.append(View(values.dtype, tuple(values.shape), values.stride(), start // values.itemsize))
                final.views[-1].of(final.bytes).copy_(values)
                del values
        if device.type == "cuda":  # so that any stream may read it
            torch.cuda.current_stream(device).synchronize()
        final.block, final.detector.size = self.lease.number, final.views[-1].end()
        final.detector.restart()
        return final

    def is_free_whole(self) -> bool:
        """Whether all of a table costs no more than some parts: it stays on the device, and is converted only once."""
        native, converted, model = self.runtime.native, self.runtime.converted, id(self.membership)
        if self.lease.removed or not native.stays(self.lease.number):
            return False
        if self.lease.number in converted.replaced or self._can_replace():
            return True
        size = sum(
            weight.computed_bytes
            for at, weight in enumerate(self.weights)
            if weight.compute and not converted.has(model, (self.lease.number, at))
        )
        return not size or converted.make_room(native, model, size)

    def lies_in_slot(self) -> bool:
        """Whether a held table's module gets any tensor in the slot, and not only ones that are computed from it."""
        return bool(self.lease.slot and self.lease.slot.views) or not all(each.whole for each in self.weights)

    def materialise(self, index: int, slot: SlotMemory) -> torch.Tensor:
        if slot.views:
            return slot.views[index].of(slot.bytes)
        weight = self.weights[index]
        if weight.whole and (self.lease.parts is not None or weight.has_steps):
            values = self._compute_parts(weight, weight.whole, self.lease.parts or range(self.parts), slot)
            self.lease.add_detector(WriteDetector(values))
            return values
        sources = [view.of(slot.bytes) for view in weight.views]
        if weight.compute is None:
            return sources[0]
        values = weight.compute(*sources)
        if type(values) is torch.Tensor and storage_id(values.untyped_storage()) != slot.key:
            self.lease.add_detector(WriteDetector(values))
        return values

    def _compute_parts(self, weight: Weight, whole: View, parts: Sequence[int], slot: SlotMemory) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad():
            values = torch.empty(whole.shape, dtype=whole.dtype, device=self.runtime.device)
            for part in parts:
                views, compute = weight.parts[part]
                sources = [view.of(slot.bytes) for view in views]
                compute(*sources, out=values[part]) if compute else values[part].copy_(sources[0])
        return values

    def look_up(self, indexes: torch.Tensor) -> torch.Tensor | None:
        """An embedding's rows. None if they are better taken from the whole table, or if an index is wrong."""
        native, device = self.runtime.native, self.runtime.device
        if self.lease.removed or is_capturing(device) or not indexes.numel():
            return None
        weight = self.weights[0]
        if self.is_free_whole():
            return None
        unique, places = torch.unique(indexes.cpu(), return_inverse=True)
        numbers, stored = tuple(unique.tolist()), weight.views[0]
        if numbers[0] < 0 or numbers[-1] >= self.parts:
            return None
        rows = torch.empty(len(numbers), *stored.shape[1:], dtype=stored.dtype, device=device)
        native.read_parts(self.lease.number, numbers, rows.data_ptr(), current_stream(device))
        if weight.decode_rows:
            rows = weight.decode_rows(rows)
        return torch.embedding(rows, places.to(device))

    def wrap(self, index: int, tensor: torch.Tensor, as_parameter: bool, compiled: bool = False) -> torch.Tensor:
        """Compiled code gets a plain tensor: it counts writes through `.data` itself, and a subclass recompiles it."""
        if type(tensor) is not torch.Tensor:
            return tensor
        weight = self.weights[index]
        # matmul picks its kernel by this flag even where no gradient is recorded, and the results differ.
        flag = weight.trainable and not torch.is_grad_enabled() and tensor.is_floating_point()
        kind = TrackedTensor if not compiled else torch.nn.Parameter if as_parameter else torch.Tensor
        wrapped = make_subclass(kind, tensor, flag)
        if as_parameter:
            vars(wrapped).update(weight.attributes, _is_param=True)
        return wrapped
