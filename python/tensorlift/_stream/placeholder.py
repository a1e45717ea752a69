"""The tensor that a model holds in place of a streamed weight, outside its block's call."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from .._core.torch_private import (
    DisableTorchFunction,
    has_storage,
    make_wrapper_subclass,
    schema_of,
    tensor_data,
    tree_flatten,
    tree_map_only,
    version_of,
)
from .._native import Error
from .block import Block, Weight
from .edits import Key, Values
from .slots import eager
from .writes import WRITES, FollowedTensor, TrackedTensor, bytes_of, key_of, track_views

_METADATA = re.compile(
    r"__(get|hash|len|dir)__|dim|ndimension|size|numel|nelement|element_size|stride|storage_offset|get_device|has_names"
    r"|is_(contiguous|floating_point|complex|signed|inference|pinned|conj|neg|shared)|_is_view|result_type"
)
_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}  # properties that read the values
_MOVES = {"to", "cpu", "cuda", "float", "half", "bfloat16", "double", "contiguous"}
_ADDRESSES = {"data_ptr", "untyped_storage", "storage", "_typed_storage", "__dlpack__"}

Result = TypeVar("Result")


def clear_autocast_cache() -> None:
    """Autocast keeps its cast of each parameter until its `with` block ends, and every use makes new parameters."""
    torch.clear_autocast_cache()


class Placeholder(torch.Tensor):
    """It has the weight's shape, dtype and device, and fetches the values when an operation reads them."""

    streamed: Values
    _home: tuple[Block, int]  # its own block and place, even while it shares another weight's values
    in_state_dict = False
    _snapshot: torch.Tensor | None = None

    def __new__(cls, values: Values) -> "Placeholder":
        like = values.like
        with torch.inference_mode(False):
            self: Placeholder = make_wrapper_subclass(
                cls, like.shape, strides=like.stride(), dtype=like.dtype, device=values.block.runtime.device
            )
        self.streamed, self._home = values, (values.block, values.place)
        return self

    @property
    def weight(self) -> Weight:
        block, place = self._home
        return block.weights[place]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<streamed weight {self._name()!r}: {self.dtype} {list(self.shape)} on {self.device}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def _copy(self) -> torch.Tensor:
        return torch.nn.Parameter(self.clone(), False) if isinstance(self, torch.nn.Parameter) else self.clone()

    def _name(self) -> str:
        return self.weight.name

    def _locked(self, work: Callable[[], Result]) -> Result:
        block = self.streamed.block
        return block.runtime.locked(work, keep=block.lease)

    def _fetch(self) -> torch.Tensor:
        """If another block is fetched before the result has been used, its slot is retired."""
        values, block = self.streamed, self.streamed.block

        def fetch() -> torch.Tensor:
            copy = values.snapshot()
            tensor = block.wrap(values.place, values.get(block.lease.retain()) if copy is None else copy, True)
            if values.is_followed(values.key.detector):
                tensor.__class__ = FollowedTensor
            return tensor

        return self._locked(fetch)

    def _address(self, name: str, function: Any) -> Any:
        """Savers look for tied weights by their storage, and safetensors reads through a pointer."""
        values = self.streamed
        if name == "data_ptr" and not self.in_state_dict:
            return _Address(self)
        if not self.in_state_dict or name not in ("data_ptr", "untyped_storage"):
            self._refuse("take the address of")
        slot = values.block.lease.retain if name == "data_ptr" else lambda: None
        self._snapshot = self._locked(lambda: values.snapshot(slot()))
        return _StorageId(id(values), self.nbytes) if self._snapshot is None else function(self._snapshot)

    def _refuse(self, action: str) -> NoReturn:
        raise Error(
            f"cannot {action} {self._name()!r}: it is streamed, and comes from the checkpoint at each use. Choose the "
            "device when you stream, or load the model with tensorlift.load_into."
        )

    def _refuse_in_call(self) -> None:
        if self.streamed.block.lease.is_in_call() or self._home[0].lease.is_in_call():
            raise Error(f"{self._name()!r} is streamed, and cannot be changed while its block runs.")

    def _rebind(self, values: Values) -> None:
        """As assigning to `.data` does: the parameter stays the same object, and its aliases keep what they had."""
        runtime = values.block.runtime
        with runtime.lock, DisableTorchFunction():
            runtime.converted.clear_dependants()
            tensor_data.__set__(self, Placeholder(values))
            self.streamed = values

    def _assign(self, tensor: torch.Tensor, twin: Key | None = None) -> None:
        block, place = self._home
        if isinstance(tensor, Placeholder) and tensor.streamed is self.streamed:
            return
        if tensor.device != self.device:
            self._refuse("move")
        self._locked(self._refuse_in_call)
        if isinstance(tensor, Placeholder) and (shared := tensor.streamed).block.membership is block.membership:
            if shared.block is not block and shared.edited is None:  # this block's call holds no other's slot
                copy = _plain(tensor, copy=True)
                tensor._locked(lambda: shared.store(copy))
            self._rebind(shared)
            return
        if isinstance(tensor, Placeholder):  # another model's, which may leave its streamer first
            twin = tensor.streamed.key
        elif isinstance(tensor, TrackedTensor):
            twin = key_of(tensor)
        tensor = _plain(tensor, copy=bool(twin) or isinstance(tensor, Placeholder | TrackedTensor))  # as from a slot
        new = Values(block, place, tensor)
        block.runtime.locked(lambda: new.store(tensor))
        if twin:
            twin.runtime.locked(lambda: twin.add_twin(new.key))
        self._rebind(new)

    def _keep(self, written: torch.Tensor, strides: tuple[int, ...]) -> None:
        """Takes the result of an in-place operation on a copy that had those strides, which may not be its own."""
        if (written.shape, written.stride()) != (self.shape, strides):
            self._assign(written, self.streamed.key)
        elif self.streamed.is_resident and not self.streamed.key.has_twin():
            self._locked(self.streamed.update_views)
        elif not torch.equal(bytes_of(written), bytes_of(self._fetch())):
            self.streamed.key.refuse_twin()
            self._locked(lambda: self.streamed.store(written))
        torch.autograd.graph.increment_version(self)

    def _refuse_gradient(self) -> NoReturn:
        raise Error(
            f"{self._name()!r} is streamed, and cannot have gradients. Train a LoRA on the streamed model, or load it "
            "with tensorlift.load_into."
        )

    def _is_no_op(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether a call such as .to("cuda") has nothing to do."""
        probe = _probe(self)
        return (
            probe is not None and function(probe, *tree_map_only(Placeholder, _shaped_dummy, args), **kwargs) is probe
        )

    def _set(self, attribute: str, value: Any) -> bool:
        """Returns whether it has dealt with an assignment to an attribute."""
        if attribute == "requires_grad" and value:
            self._refuse_gradient()
        if attribute == "data":
            self._assign(value)
        return attribute == "data"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        if (_METADATA.fullmatch(name) and attribute not in _VALUE_PROPERTIES) or (
            name == "type" and len(args) + len(kwargs) == 1
        ):
            with DisableTorchFunction():
                return function(*args, **kwargs)
        if function is torch.nn.functional.embedding and (rows := _look_up(*args, **kwargs)) is not None:
            return rows
        if name in ("grad", "backward"):
            _first(args, kwargs)._refuse_gradient()
        self = args[0] if args and isinstance(args[0], Placeholder) else None
        if name in ("to", "type_as") and self is None:
            args, kwargs = tree_map_only(Placeholder, _shaped_dummy, (args, kwargs))
            return function(*args, **kwargs)
        if self is not None and (name.endswith("_like") or name.startswith("new_")):
            return function(_shaped_dummy(self), *args[1:], **kwargs)
        targets = [kwargs.get("out")]
        if WRITES.fullmatch(name.partition(".")[0]) and name != "requires_grad_":
            targets.append(args[0] if args else next(iter(kwargs.values())))  # torch.nn.init passes it by name
        if self is None or any(isinstance(each, Placeholder) for each in tree_flatten(targets)[0]):
            return _run(function, args, kwargs, targets)
        return self._call(name, attribute, function, args, kwargs)

    def _call(self, name: str, attribute: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if name == "__set__":
            if self._set(attribute, args[1]):
                return None
            with DisableTorchFunction():
                return function(*args)
        if name == "requires_grad_":
            self._set("requires_grad", args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
            return self
        if name == "_has_compatible_shallow_copy_type":  # Module.to asks this before it replaces a parameter
            return args[1].device == self.device or self._refuse("move")
        if name == "detach":
            return Placeholder(self.streamed)
        if name in _MOVES and self._is_no_op(function, args[1:], kwargs):
            return self
        if name in _ADDRESSES:
            return self._address(name, function)
        return _run(TrackedTensor.numpy if name == "numpy" else function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Only `.data`, and calls that bypass `__torch_function__`, get here."""
        if function is torch.ops.aten.detach.default:
            return Placeholder(args[0].streamed)
        return _run(function, args, kwargs or {}, args[0] if schema_of(function).is_mutable else None)


def _first(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Placeholder:
    return next(each for each in tree_flatten((args, kwargs))[0] if isinstance(each, Placeholder))


@eager
def _look_up(indexes: Any, weight: Any, *, max_norm: float | None = None, **for_gradients: Any) -> torch.Tensor | None:
    """`embedding` with only the rows in use, where that is possible."""
    if not isinstance(weight, Placeholder) or type(indexes) is not torch.Tensor or max_norm is not None:
        return None
    values, block = weight.streamed, weight.streamed.block
    is_stored = block.is_lookup and values.edited is None and not values.scratch_bytes()
    is_plain = indexes.dtype in (torch.int64, torch.int32) and indexes.device == weight.device and has_storage(indexes)
    return block.runtime.locked(lambda: block.look_up(indexes)) if is_stored and is_plain else None


class _Address:
    """Can be compared, as PEFT does to find tied weights. It is no number, so no kernel can follow it."""

    def __init__(self, weight: Placeholder) -> None:
        self._weight, self._values = weight, weight.streamed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Address) and other._values is self._values

    def __hash__(self) -> int:
        return hash(self._values)

    def __index__(self, *operands: object) -> NoReturn:
        self._weight._refuse("take the address of")

    __add__ = __mod__ = __index__


class _StorageId(NamedTuple):
    """Tells weights apart without reading them. It is no storage, so nothing can read the wrong bytes through it."""

    identity: int
    length: int

    def data_ptr(self) -> int:
        return self.identity

    def nbytes(self) -> int:
        return self.length


def _plain(tensor: torch.Tensor, copy: bool) -> torch.Tensor:
    with torch.inference_mode(False), torch.no_grad():
        return torch.Tensor.detach(tensor.clone() if copy else tensor)


def _layouts(rank: int) -> list[torch.memory_format]:
    return [torch.contiguous_format, *{4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(rank, [])]


def _probe(weight: Placeholder) -> torch.Tensor | None:
    """A tiny tensor of the weight's dtype, device and layout, on which to try a conversion."""
    for layout in _layouts(weight.dim()):
        if weight.stride() == torch.empty_like(weight.streamed.like, memory_format=layout).stride():
            shape = (2 if weight.dim() in (4, 5) else 1,) * weight.dim()
            return torch.empty(shape, dtype=weight.dtype, device=weight.device, memory_format=layout).fill_(3)
    return None


def convert(weights: Sequence[Placeholder], function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Records what `Module._apply` is about to do, where that is a cast or a change of layout."""
    changes = []
    for weight in weights:
        if (probe := _probe(weight)) is None:
            continue
        with torch.no_grad():
            result = function(probe)
        if result.device != probe.device:
            weight._refuse("move")
        if result is probe or weight.streamed.edited is not None or type(result) is not torch.Tensor:
            continue
        layout = next((each for each in _layouts(result.dim()) if result.is_contiguous(memory_format=each)), None)
        if (
            layout is not None
            and result.shape == probe.shape
            and torch.equal(bytes_of(result), bytes_of(probe.to(result)))
        ):
            like = torch.empty_like(weight.streamed.like, dtype=result.dtype, memory_format=layout)
            weight._locked(weight._refuse_in_call)
            changes.append((weight, weight.streamed, weight.streamed.converted(like)))
    if not changes:
        return
    runtime = changes[0][1].block.runtime
    if not runtime.locked(
        lambda: runtime.budget.admit(runtime.native, [new for *_, new in changes], [old for _, old, _ in changes])
    ):
        raise Error(
            "the streamer's budget has no room for a block's converted weights. Raise it, or stream with that dtype."
        )
    for weight, _, new in changes:
        weight._rebind(new)


def _shaped_dummy(weight: Placeholder) -> torch.Tensor:
    return torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)


@eager
def _run(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], targets: object = None) -> Any:
    """Runs on the fetched values, or on copies of the `targets` that it writes to."""
    written = {each.streamed: each for each in tree_flatten(targets)[0] if isinstance(each, Placeholder)}
    fetched: dict[Values, tuple[Placeholder, torch.Tensor, int, tuple[int, ...]]] = {}

    def fetch(weight: Placeholder) -> torch.Tensor:
        if weight.streamed not in fetched:
            values = weight._fetch()
            if weight.streamed in written:
                weight._locked(weight._refuse_in_call)
                values = _plain(values, copy=not weight.streamed.is_resident or weight.streamed.key.has_twin())
            version = 0 if values.is_inference() else version_of(values)
            fetched[weight.streamed] = weight, values, version, values.stride()
        return fetched[weight.streamed][1]

    args, kwargs = tree_map_only(Placeholder, fetch, (args, kwargs))
    result = function(*args, **kwargs)
    clear_autocast_cache()
    for key, (weight, values, version, strides) in fetched.items():
        is_result = result is values
        if key in written:
            written[key]._keep(values, strides)
        elif values.is_inference() or version_of(values) == version:
            track_views(result, values)
            continue
        elif not key.is_resident:  # a write that its name does not show, as with `inplace=True`
            copy = _plain(values, copy=True)
            with contextlib.suppress(Error):
                key.block.runtime.locked(lambda: None)  # releasing the block discards the write
            key.forget_snapshot()
            weight._keep(copy, strides)
        if is_result:
            result = written.get(key, weight)
    return result
