"""Lazy tensors, which record operations, so that a library's own loader can convert a checkpoint without reading it.

transformers, diffusers and ComfyUI rename, split, stack and cast tensors as they load. The operations recorded for
each weight become its transform.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from ..._core.checkpoint import Checkpoint
from ..._core.read import Request, read
from ..._core.torch_private import make_wrapper_subclass, no_torch_function, schema_of, tensor_data, tree_map_only
from ..._core.types import Rename
from ..._native import Error
from .. import matching as _matching
from . import Compute, Plan, Source, dequantize, load_all
from .stored import StoredWeight, stored_weights

if TYPE_CHECKING:
    from typing_extensions import Self

_ATEN = torch.ops.aten
_ALIASES = (_ATEN.detach.default, _ATEN.alias.default)
_COPIES = (_ATEN.cat.default, _ATEN.stack.default, _ATEN.clone.default, _ATEN._unsafe_view.default)
_RESHAPES = (_ATEN.view.default, _ATEN._unsafe_view.default, _ATEN.unsqueeze.default)
_SPLITS = (_ATEN.split.Tensor, _ATEN.split_with_sizes.default)


@dataclass(frozen=True)
class _Leaf:
    dtype: torch.dtype
    checkpoint: Checkpoint
    stored: StoredWeight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape


@dataclass(frozen=True)
class _Call:
    dtype: torch.dtype
    shape: tuple[int, ...]
    operation: Any
    arguments: Sequence[Any]  # with a _Leaf or a _Call for each lazy tensor
    keywords: dict[str, Any]
    result: int | None = None  # which one, if it gives several


_Node = _Leaf | _Call


Box = tuple[range, ...]
_Part = tuple[_Leaf, Box, torch.Tensor]


@dataclass
class _Storage:
    """State that a tensor shares with its views. A taint is no error yet: loaders change scratch tensors freely."""

    tainted_by: str | None = None
    """The operation that gave it values which no transform can reproduce."""


class LazyTensor(torch.Tensor):
    """Behaves as a CPU tensor. Only an operation that needs the values, such as `item`, reads them."""

    node: _Node
    shared: _Storage

    def __new__(cls, node: _Node, shared: _Storage, shape: Sequence[int], strides: Sequence[int] | None) -> "Self":
        with torch.inference_mode(False):  # so that it can be a view of a tensor from either mode
            tensor = make_wrapper_subclass(cls, shape, strides, dtype=node.dtype, device=torch.device("cpu"))
        tensor.node, tensor.shared = node, shared
        return tensor

    @classmethod
    def of(cls, checkpoint: Checkpoint, weight: StoredWeight) -> "Self":
        return cls(_Leaf(weight.dtype, checkpoint, weight), _Storage(), weight.shape, None)

    @classmethod
    def unknown(cls, like: torch.Tensor, cause: str) -> "Self":
        """Tainted from the start."""
        node = _Call(like.dtype, tuple(like.shape), _ATEN.empty.memory_format, [], {})
        return cls(node, _Storage(cause), like.shape, like.stride())

    @property
    def leaf(self) -> _Leaf:
        """The first stored weight that it depends on."""
        return next(_leaves(self.node))

    def plan(self, what: str = "a weight") -> Plan:
        return _plan(_node_of(self, what))

    def stored_weights(self) -> list[StoredWeight]:
        return [leaf.stored for leaf in _leaves(self.node)]

    def unchanged(self) -> StoredWeight | None:
        """The stored weight that it is, if nothing was done to it."""
        node = self.node
        is_stored = isinstance(node, _Leaf) and node.dtype == node.stored.dtype and not self.shared.tainted_by
        return self.leaf.stored if is_stored and self.leaf.stored.first_row is None else None

    def requests(self, box: Box, into: torch.Tensor) -> list[Request] | None:
        """Reads that put `box` of it straight into `into`, if it only joins stored tensors."""
        parts = _parts(_node_of(self, "a weight"), box, into)
        if parts is None or any(leaf.dtype != leaf.stored.dtype for leaf, _, _ in parts):
            return None
        return [Request(leaf.stored.entry.name, slice=_index(leaf, box), into=place) for leaf, box, place in parts]

    def read(self) -> torch.Tensor:
        return load_all(self.leaf.checkpoint, [self.plan()])[0]

    def read_rows(self, numbers: list[int]) -> torch.Tensor:
        """For a whole matrix without a scale, on which only a cast is recorded."""
        leaf = self.leaf
        (source,), compute = replace(leaf.stored, shape=(len(numbers), self.shape[1])).plan(leaf.dtype)
        requests = [Request(source.entry.name, "cpu", source.dtype, slice(row, row + 1)) for row in numbers]
        data = torch.cat([row.data for row in read(leaf.checkpoint, requests)])
        return compute(data) if compute else data

    def cast(self, dtype: torch.dtype) -> "Self":
        return type(self)(_cast(self.node, dtype), replace(self.shared), self.shape, self.stride())

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """PyTorch would take the new shape and dtype, but keep the old record."""
        if isinstance(values, LazyTensor):
            tensor_data.__set__(self, values)
            self.node, self.shared = values.node, values.shared
        else:
            self.shared = _Storage("an assignment to .data")

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        keywords, first = kwargs or {}, args[0]
        if operation in _ALIASES:
            return cls(first.node, first.shared, first.shape, first.stride())
        if operation is _ATEN.cat.default and len(first) == 1 and first[0].is_contiguous():  # common in diffusers
            return cls(first[0].node, replace(first[0].shared), first[0].shape, None)
        if operation is _ATEN._to_copy.default:
            return first.cast(keywords.get("dtype", first.dtype))
        if cls.mutates(operation):
            return _mutate(operation, args, keywords)
        if torch.Tag.data_dependent_output in operation.tags:
            return _evaluate(operation, args, keywords)
        return cls.record(operation, args, keywords)

    @staticmethod
    def mutates(operation: Any) -> bool:
        return bool(schema_of(operation).is_mutable)

    @staticmethod
    def run(operation: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Runs an operation now, on values from the file."""
        arguments, keywords = tree_map_only(LazyTensor, LazyTensor.read, (arguments, keywords))
        return operation(*arguments, **keywords)

    @classmethod
    def record(cls, operation: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        recorded = _map(lambda tensor: tensor.node, LazyTensor, arguments)
        on_meta = {"device": "meta"} if "device" in keywords else {}
        outcome = operation(*_map(meta_like, torch.Tensor, arguments), **keywords | on_meta)
        keywords = {key: value for key, value in keywords.items() if key != "device"}
        causes = [tensor.shared.tainted_by for tensor in _find(LazyTensor, arguments)]
        causes += [str(operation)] if torch.Tag.nondeterministic_seeded in operation.tags else []

        def defer(meta: torch.Tensor, result: int | None) -> LazyTensor:
            node: _Node | None = _row_leaf(recorded[0], meta) if operation.is_view else None
            node = node or _Call(meta.dtype, tuple(meta.shape), operation, recorded, keywords, result)
            shared = arguments[0].shared if operation.is_view else _Storage(next(filter(None, causes), None))
            return cls(node, shared, meta.shape, meta.stride())

        if isinstance(outcome, torch.Tensor):
            return defer(outcome, None)
        return type(outcome)(defer(meta, at) for at, meta in enumerate(outcome))


@dataclass(frozen=True)
class Record:
    """The operations that make a weight, from which other plans for it can be derived."""

    root: _Node

    def is_joined(self) -> bool:
        return isinstance(self.root, _Call) and bool(_end_to_end(self.root))

    def has_steps(self) -> bool:
        return isinstance(self.root, _Call)

    def row_decoder(self) -> Compute | None:
        root = self.root
        if not isinstance(root, _Leaf) or len(root.shape) != 2:
            return None
        entry, columns, dtype = root.stored.entry, root.shape[1], root.dtype
        if not root.stored.is_blocks or root.shape != entry.shape:
            return None
        return lambda data: dequantize.from_blocks(data, entry.dtype, (len(data), columns), dtype)

    def split(self) -> list[Plan] | None:
        """None if an index of the first axis needs more than its own part of the sources."""
        plans: list[Plan] = []
        for at in range(self.root.shape[0]):
            if (node := _select(self.root, at)) is None:
                return None
            is_stored = isinstance(node, _Leaf) and (plan := _plan(node))[1] is None
            plans.append(plan if is_stored else _replay(node))
        return plans


def state_dict(checkpoint: Checkpoint, rename: Rename, configs: Iterable[object] = ()) -> dict[str, torch.Tensor]:
    """The checkpoint's weights, dequantised. Quantised ones come last: loaders take the dtype of the first."""
    offered = stored_weights(checkpoint, checkpoint.of_model(rename), configs)
    order = sorted(offered.items(), key=lambda item: (bool(item[1].packing) or not item[1].entry.convertible, item[0]))
    return {name: LazyTensor.of(checkpoint, each) for name, each in order}


def _node_of(tensor: LazyTensor, what: str) -> _Node:
    if cause := tensor.shared.tainted_by:
        raise Error(
            f"the model's loader changes {what} with {cause}, which cannot be repeated at each use. Load the model, "
            "save it again with save_pretrained, and stream that."
        )
    return tensor.node


def _mutate(operation: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """An in-place operation taints a lazy tensor. One that writes to a real tensor runs now."""
    declared = schema_of(operation).arguments
    given = dict(zip((each.name for each in declared), arguments, strict=False)) | keywords
    written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    lazy: list[LazyTensor] = list(_find(LazyTensor, written))
    if not lazy:
        return _evaluate(operation, arguments, keywords)
    if len(written) > 1 or not isinstance(written[0], LazyTensor) or torch.Tag.inplace_view in operation.tags:
        raise Error(f"the model's loader changes a weight in place ({operation}), so it cannot be streamed.")
    lazy[0].shared.tainted_by = str(operation)
    return lazy[0]


def _map(function: Callable[[Any], Any], kind: Any, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_map(function, kind, each) for each in value]
    return function(value) if isinstance(value, kind) else value


def _find(kind: Any, value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _find(kind, each)
    elif isinstance(value, kind):
        yield value


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _row_leaf(node: _Node, view: torch.Tensor) -> _Leaf | None:
    """A view of whole rows as a leaf of its own, so that a fused matrix is not dequantised once per part."""
    if not isinstance(node, _Leaf) or view.dtype != node.dtype or view.shape[1:] != node.stored.shape[1:]:
        return None
    if view.shape == node.stored.shape and view.is_contiguous():
        return node
    if view.ndim != 2 or not view.numel() or not view.is_contiguous() or view.storage_offset() % view.shape[1]:
        return None
    start = int(view.storage_offset()) // view.shape[1]
    rows = node.stored.rows(start, start + len(view))
    return replace(node, stored=rows) if rows else None


def _cast(node: _Node, dtype: torch.dtype) -> _Node:
    """Casts as early as gives the same values: during the transfer, or while dequantising."""
    if node.dtype == dtype:
        return node
    if isinstance(node, _Leaf) and node.dtype == node.stored.dtype:
        return replace(node, dtype=dtype)
    if isinstance(node, _Call) and (node.operation.is_view or node.operation in _COPIES):
        inputs = _find(_Node | torch.Tensor, node.arguments)
        if all(isinstance(each, _Node) and each.dtype == node.dtype for each in inputs):
            return replace(node, dtype=dtype, arguments=_map(lambda each: _cast(each, dtype), _Node, node.arguments))
    return _Call(dtype, node.shape, _ATEN._to_copy.default, [node], {"dtype": dtype})


def _leaves(node: _Node) -> Iterator[_Leaf]:
    if isinstance(node, _Leaf):
        yield node
    else:
        for each in _find(_Node, node.arguments):
            yield from _leaves(each)


def _index(leaf: _Leaf, box: Box) -> Any:
    is_whole = tuple(map(len, box)) == leaf.stored.entry.shape
    return ... if is_whole else tuple(slice(run.start, run.stop) for run in box)


def _parts(node: object, box: Box, into: torch.Tensor) -> list[_Part] | None:
    """The boxes of stored tensors that make up `box` of a node, each with its place in `into`. None if it computes."""
    if isinstance(node, _Leaf):
        stored = node.stored
        if stored.scale or stored.is_blocks or stored.entry.dtype == "F4" or stored.at is not None:
            return None
        if stored.first_row is not None:
            return [(node, (range(box[0].start + stored.first_row, box[0].stop + stored.first_row), *box[1:]), into)]
        return [(node, box, into)] if stored.shape == stored.entry.shape else None
    if not isinstance(node, _Call):
        return None
    if node.operation is _ATEN.clone.default:
        return _parts(node.arguments[0], box, into)
    if node.operation not in (_ATEN.cat.default, _ATEN.stack.default):
        return None
    dim = (node.arguments[1] if len(node.arguments) > 1 else 0) % len(box)
    is_stack, wanted, start, parts = node.operation is _ATEN.stack.default, box[dim], 0, []
    for each in node.arguments[0]:
        if len(each.shape) + is_stack != len(box):  # cat passes over an empty vector
            return None
        stop = start + (1 if is_stack else each.shape[dim])
        if run := range(max(start, wanted.start), min(stop, wanted.stop)):
            place = into.narrow(dim, run.start - wanted.start, len(run))
            own = () if is_stack else (range(run.start - start, run.stop - start),)
            found = _parts(each, (*box[:dim], *own, *box[dim + 1 :]), place.squeeze(dim) if is_stack else place)
            if found is None:
                return None
            parts += found
        start = stop
    return parts


def _end_to_end(root: _Call) -> tuple[Source, ...]:
    """The sources in order, if the weight is just one after another, as merged experts are."""
    parts = _parts(root, tuple(map(range, root.shape)), torch.empty(root.shape, device="meta")) or []
    sources: list[Source] = []
    for leaf, box, place in sorted(parts, key=lambda part: part[2].storage_offset()):
        needed, decode = leaf.stored.plan(leaf.dtype)
        if decode or leaf.dtype != root.dtype or _index(leaf, box) is not ... or not place.is_contiguous():
            return ()
        sources += needed
    return tuple(sources) if len(sources) > 1 else ()


def _join(shape: tuple[int, ...], *data: torch.Tensor) -> torch.Tensor:
    """Copies nothing if the parts already lie end to end, as they do in a streamer's slot."""
    first = data[0]
    adjacent = all(one.data_ptr() + one.nbytes == other.data_ptr() for one, other in itertools.pairwise(data))
    if adjacent and first.untyped_storage().data_ptr() == data[-1].untyped_storage().data_ptr():
        return first.as_strided((math.prod(shape),), (1,)).view(shape)
    return torch.cat([each.flatten() for each in data]).view(shape)


def _plan(root: _Node) -> Plan:
    if isinstance(root, _Leaf):
        return root.stored.plan(root.dtype)
    if joined := _end_to_end(root):
        return joined, functools.partial(_join, root.shape)
    return _replay(root)


def _replay(root: _Node) -> tuple[tuple[Source, ...], Compute]:
    """The recorded operations. The parts of a join are computed straight into their places."""
    plans = {id(leaf): leaf.stored.plan(leaf.dtype) for leaf in _leaves(root)}
    sources = tuple(dict.fromkeys(each for needed, _ in plans.values() for each in needed))
    numbers = {source: number for number, source in enumerate(sources)}
    decoders = {key: ([numbers[each] for each in needed], decode) for key, (needed, decode) in plans.items()}

    def value(data: Sequence[torch.Tensor], node: _Node | torch.Tensor, out: torch.Tensor | None = None) -> Any:
        if isinstance(node, torch.Tensor):  # a constant of the loader's, such as a permutation
            result = node.to(data[0].device)
        elif isinstance(node, _Leaf):
            needed, decode = decoders[id(node)]
            direct = {"out": out} if out is not None and out.is_contiguous() and node.stored.is_quantised else {}
            result = decode(*(data[each] for each in needed), **direct) if decode else data[needed[0]]
        elif (dim := _join_axis(node)) is not None and (out is not None or len(node.shape) <= 3):  # or channels_last
            result = out = data[0].new_empty(node.shape, dtype=node.dtype) if out is None else out
            parts = node.arguments[0]
            is_stack = node.operation is _ATEN.stack.default
            places = out.unbind(dim) if is_stack else out.split_with_sizes([each.shape[dim] for each in parts], dim)
            for part, place in zip(parts, places, strict=True):
                value(data, part, place)
        else:
            arguments = _map(functools.partial(value, data), _Node | torch.Tensor, node.arguments)
            outcome = node.operation(*arguments, **node.keywords)
            result = outcome if node.result is None else outcome[node.result]
        return result if out is None or result is out else out.copy_(result)

    return sources, lambda *data, out=None: value(data, root, out)


def _join_axis(node: _Call) -> int | None:
    """Of a cat or a stack whose parts all have its dtype and its rank."""
    if node.operation not in (_ATEN.cat.default, _ATEN.stack.default):
        return None
    rank = len(node.shape) - (node.operation is _ATEN.stack.default)
    if any(len(each.shape) != rank or each.dtype != node.dtype for each in node.arguments[0]):
        return None
    return int(node.arguments[1] if len(node.arguments) > 1 else 0) % len(node.shape)


def _select(node: object, at: int) -> _Node | None:
    """`node[at]`, from that index of each stored tensor alone. None if an operation mixes the first axis in."""
    if isinstance(node, _Leaf):
        stored = node.stored.select(at)
        return replace(node, stored=stored) if stored else None
    if not isinstance(node, _Call):
        return None
    operation, (first, *rest), rank = node.operation, node.arguments, len(node.shape)
    if (dim := _join_axis(node)) == 0:
        if operation is _ATEN.stack.default:
            return first[at] if isinstance(first[at], _Node) else None
        for part in first:
            if at < part.shape[0]:
                return _select(part, at)
            at -= part.shape[0]
    if dim:
        parts = [_select(each, at) for each in first]
        return None if None in parts else replace(node, shape=node.shape[1:], arguments=[parts, dim - 1])
    if not isinstance(first, _Node) or first.shape[:1] != node.shape[:1]:
        return None
    keywords = {key: value for key, value in node.keywords.items() if key != "memory_format"}
    if operation in _RESHAPES:
        operation, rest = _ATEN.reshape.default, [node.shape[1:]]
    elif operation is _ATEN.transpose.int and all(axis % rank for axis in rest):
        rest = [axis % rank - 1 for axis in rest]
    elif operation is _ATEN.permute.default and rest[0][0] % rank == 0:
        rest = [[axis % rank - 1 for axis in rest[0][1:]]]
    elif operation is _ATEN.slice.Tensor and rest and rest[0] % rank:
        rest[0] = rest[0] % rank - 1
    elif operation in _SPLITS and len(rest) > 1 and rest[1] % rank:
        rest[1] = rest[1] % rank - 1
    elif operation not in (_ATEN.clone.default, _ATEN._to_copy.default):
        return None
    part = _select(first, at)
    if part is None or operation is _ATEN.clone.default:
        return part
    return replace(node, shape=node.shape[1:], operation=operation, arguments=[part, *rest], keywords=keywords)


def _evaluate(operation: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """transformers compares tied embeddings, which may be large, so their bytes are compared in chunks."""
    if operation is _ATEN.equal.default:
        one, other = (_node_of(each, "a weight") if isinstance(each, LazyTensor) else None for each in arguments)
        if _is_whole(one) and _is_whole(other) and one.dtype == other.dtype:
            return _matching.same_bytes(one.checkpoint, one.stored.entry, other.stored.entry)
    return LazyTensor.run(operation, arguments, keywords)


def _is_whole(node: object) -> TypeGuard[_Leaf]:
    return isinstance(node, _Leaf) and node.stored.scale is None and node.stored.first_row is None
