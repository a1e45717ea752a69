"""Detects writes to streamed weights, which the next fetch would silently undo.

PyTorch's version counter detects its own operations for free, and `TrackedTensor` covers the usual ways around the
counter. A write through a raw pointer shows only in the bytes, so checksums are compared from time to time. Between
calls, a `TrackedTensor`'s own in-place methods are edits of its weight.
"""

import copy
import functools
import itertools
import operator
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._core import torch_private as _private

# Odd, or flipping every word's sign bit would leave each sum as it was.
_WORDS_PER_SUM = 255
_DETECTOR = "_tensorlift_detector"
_VIEW_METHODS = """__getitem__ chunk detach diagonal flatten narrow permute reshape select split squeeze t transpose
    unbind unsqueeze view view_as"""

WRITES = re.compile(r"__(setitem|i(add|sub|mul|div|truediv|pow|mod|and|or|xor))__|.*[^_]_")
"""The names of in-place operations."""

Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int]  # with shape, strides and offset

Check = tuple[Callable[[], object], object]
"""A function, and what it gives while nothing has changed."""


class Backoff:
    """Due on the 1st, 2nd, 4th... call, since a comparison reads the block twice and synchronises with the GPU."""

    def __init__(self) -> None:
        self._gap, self._skips = 1, [itertools.repeat(True, 0)]
        latest = map(next, map(operator.itemgetter(0), itertools.repeat(self._skips)), itertools.repeat(False))
        self.skip: Check = latest.__next__, True
        """Counts a call, unless it is due."""

    def is_due(self) -> bool:
        if self.skip[0]():
            return False
        self._gap, self._skips[0] = 2 * self._gap, itertools.repeat(True, self._gap - 1)
        return True


def _checksums(storage: torch.UntypedStorage, size: int) -> torch.Tensor:
    with _private.DisableTorchDispatch():
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[:size]
        whole = size - size % (8 * _WORDS_PER_SUM)
        sums = data[:whole].view(torch.int64).view(-1, _WORDS_PER_SUM).sum(1)
        return torch.cat((sums.view(torch.uint8), data[whole:]))


_state_of = operator.attrgetter("_counter._version", "assignments", "_before")


class WriteDetector:
    """Detects writes to a tensor or its views. It keeps their memory alive only while it has checksums to compare."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with torch.inference_mode(False):
            self._counter = tensor.detach()
            self._counter.data = tensor.new_empty(0)
        self._version = _private.version_of(self._counter)
        storage = tensor.untyped_storage()
        setattr(storage, _DETECTOR, weakref.ref(self))
        self._storage = weakref.ref(storage)
        self._before: tuple[torch.UntypedStorage, torch.Tensor] | None = None
        self._arrays: list[weakref.ref[object]] = []
        self.size = storage.nbytes()
        """How many of the bytes are weights."""
        self.assignments = 0
        """To the `.data` of its tensors, which changes no bytes."""
        self.pointers = Backoff()
        """Counts the pointers that were taken to its block."""
        self.lent: dict[Any, Layout] = {}
        """The `Key` of all `Values` that have been handed out in this memory, and where."""

    def tensor_of(self, values: "weakref.ref[Any]") -> torch.Tensor | None:
        """With a version counter of its own."""
        if (storage := self._storage()) is None or values not in self.lent:
            return None
        dtype, shape, strides, offset = self.lent[values]
        with torch.inference_mode(False):
            return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)

    def key_under(self, view: torch.Tensor) -> Any:
        """None unless exactly one weight lies where the view starts."""
        start, found = int(view.storage_offset()) * view.element_size(), []
        for values, (dtype, shape, strides, offset) in self.lent.items():
            last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if 0 <= start // dtype.itemsize - offset <= last and (values() is not None or values.has_twin()):
                found.append(values)
        return found[0] if len(found) == 1 else None

    def is_alive(self) -> bool:
        return self._storage() is not None

    def take_checksums(self) -> None:
        if self._before is None and (storage := self._storage()) is not None:
            self._before = storage, _checksums(storage, self.size)

    def drop_checksums(self) -> None:
        self._before = None

    def follow(self, array: Any) -> None:
        """Compares the bytes for as long as NumPy can reach them."""
        self._arrays.append(weakref.ref(array.base))
        self.take_checksums()

    def check(self) -> Check:
        """Holds until there is a write, an assignment, or a checksum to compare."""
        return functools.partial(_state_of, self), (self._version, self.assignments, None)

    def was_written(self) -> bool:
        """Since `restart`."""
        if _private.version_of(self._counter) != self._version:
            return True
        return self._before is not None and not torch.equal(self._before[1], _checksums(self._before[0], self.size))

    def restart(self) -> None:
        self._version, self._before = _private.version_of(self._counter), None
        if self._arrays:
            self._arrays = [each for each in self._arrays if each() is not None]
        if self._arrays:
            self.take_checksums()


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _detector_of(tensor: torch.Tensor) -> WriteDetector | None:
    reference = None if torch.compiler.is_compiling() else getattr(tensor.untyped_storage(), _DETECTOR, None)
    return reference and reference()


def key_of(view: torch.Tensor) -> Any:
    detector = _detector_of(view)
    return detector and detector.key_under(view)


def track_views(result: Any, weight: torch.Tensor) -> None:
    """Makes a `TrackedTensor` of each view of `weight` in an operation's result."""
    for each in result if isinstance(result, tuple | list) else (result,):
        if type(each) is torch.Tensor and _private.has_storage(each) and _private.is_alias_of(each, weight):
            each.__class__ = FollowedTensor if type(weight) is FollowedTensor else TrackedTensor


def _tracking(method: Callable[..., Any]) -> Any:
    def view(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            track_views(result, self)
        return result

    return view


def _editing(method: Callable[..., Any]) -> Any:
    def edit(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if key := key_of(self):
            key.refuse_twin()
        if (values := key and key()) is None:
            return method(self, *args, **kwargs)
        return values.write_through(_detector_of(self), functools.partial(method, self, *args, **kwargs))

    return edit


class TrackedTensor(torch.Tensor):
    """A fetched weight, or a view of one. It has no `__torch_function__`, which would slow every operation and make
    MultiheadAttention choose another kernel."""

    __torch_function__ = _private.no_torch_function

    @property
    def T(self) -> torch.Tensor:  # type: ignore[override]
        return self.permute(tuple(range(self.dim()))[::-1])

    @property
    def data(self) -> torch.Tensor:
        """PyTorch's `.data` has a separate version counter, which would hide writes."""
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if detector := _detector_of(self):
            detector.assignments += 1
        _private.tensor_data.__set__(self, values)

    def numpy(self, *, force: bool = False) -> Any:
        array = torch.Tensor.numpy(self, force=force)
        if self.is_cpu and (detector := _detector_of(self)):
            detector.follow(array)
            if (key := detector.key_under(self)) and (values := key()) and values.is_followed(detector):
                array.flags.writeable = False  # nothing could pass a write on
        return array

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Registering a parametrization sets a weight to itself, which is no write."""
        is_own = len(args) == 1 and args[0] is self
        return self if is_own else torch.Tensor.set_(self, *args, **kwargs)

    def data_ptr(self) -> int:
        if (detector := _detector_of(self)) and detector.pointers.is_due():
            detector.take_checksums()
        return torch.Tensor.data_ptr(self)

    def _plain(self) -> torch.Tensor:
        tensor = torch.Tensor.detach(self)
        return torch.nn.Parameter(tensor, self.requires_grad) if isinstance(self, torch.nn.Parameter) else tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class FollowedTensor(TrackedTensor):
    """A view of an edited weight that has older views elsewhere. It passes any write on to them, such as `out=`."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(not issubclass(cls, each) for each in types):
            return NotImplemented
        views = [each for each in _private.tree_flatten((args, kwargs))[0] if type(each) is cls]
        with _private.DisableTorchFunction():
            versions = [_private.version_of(each) for each in views]
            result = function(*args, **kwargs or {})
            for view, version in zip(views, versions, strict=True):
                track_views(result, view)
                if _private.version_of(view) != version and (key := key_of(view)):
                    key.refuse_twin()
                    if values := key():
                        values.pass_on()
        return result


for _name in _VIEW_METHODS.split():
    setattr(TrackedTensor, _name, _tracking(getattr(torch.Tensor, _name)))
for _name in {*filter(WRITES.fullmatch, dir(torch.Tensor))} - {"requires_grad_", "detach_", "share_memory_", "set_"}:
    setattr(TrackedTensor, _name, _editing(getattr(torch.Tensor, _name)))
