"""Gives a module its weights for the duration of each call, and keeps them out of autograd's graph.

A forward hook would not do: it would run inside what `module.compile()` compiles, and after the user's own hooks.
"""

import inspect
import threading
from collections import Counter
from typing import Any, NamedTuple

import torch

from .._core import torch_private as _private
from .._native import Error
from . import routing
from .block import Block, View, Weight
from .edits import Values
from .overrides import Override, remove_overrides
from .placeholder import Placeholder, clear_autocast_cache, eager
from .runtime import Runtime
from .slots import SlotMemory, current_stream, is_capturing
from .writes import TrackedTensor

_COMPILED = "_compiled_call_impl"


class _SavedWeight(NamedTuple):
    """Saved in place of a weight, or the graph would hold the whole model. Backward fetches the weight again."""

    values: Values
    revision: tuple[int, int]
    in_slot: bool
    view: View

    def tensor(self) -> torch.Tensor:
        if not self.in_slot and self.values.revision != self.revision:  # a slot has the stored values still
            raise Error("a weight that the gradient needs has been modified by an in-place operation")
        block = self.values.block
        return block.runtime.locked(self._fetch, keep=block.lease)

    def _fetch(self) -> torch.Tensor:
        slot = self.values.block.lease.retain()
        return self.view.of(slot.bytes if self.in_slot else self.values.get(slot))


class _SavedTensor(NamedTuple):
    value: torch.Tensor
    version: int

    def tensor(self) -> torch.Tensor:
        if _private.version_of(self.value) != self.version:  # autograd skips this check when hooks are set
            raise Error("a tensor that the gradient needs has been modified by an in-place operation")
        return self.value


def _storage_key(tensor: torch.Tensor) -> int:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter, TrackedTensor) and tensor.layout == torch.strided
    return int(_private.storage_id(tensor.untyped_storage())) if plain else 0


def _unpack(saved: _SavedWeight | _SavedTensor) -> torch.Tensor:
    return saved.tensor()


def _needs_hooks() -> bool:
    """False if no graph is recorded, or if other hooks (gradient checkpointing's) decide what is saved."""
    if not torch.is_grad_enabled():
        return False
    outer = _private.top_saved_tensors_hooks(False)
    return not outer or outer[1] is _unpack


class _SavedTensorHooks:
    """For one call of a module. `saved_tensors_hooks` cannot tell after Ctrl-C whether it is installed."""

    def __init__(self) -> None:
        self._weights: dict[int, tuple[Values, tuple[int, int], bool]] = {}
        self._alive: dict[int, torch.Tensor] = {}  # so that no other tensor gets the same key
        self._hooked = False

    def begin(self) -> None:
        self._hooked = True
        try:
            _private.push_saved_tensors_hooks(self._pack, _unpack)
        except RuntimeError:  # torch.func allows no hooks
            self._hooked = False
            raise

    def add(self, values: Values, tensor: torch.Tensor) -> None:
        key, slot = _storage_key(tensor), values.block.lease.slot
        if key and slot and not values.is_resident:
            self._weights[key] = values, values.revision, key == slot.key
            self._alive[key] = tensor

    def forget(self, block: Block) -> None:
        for key in [key for key, (values, *_) in self._weights.items() if values.block is block]:
            del self._weights[key], self._alive[key]

    def end(self) -> None:
        if self._hooked:
            self._hooked = False
            _private.pop_saved_tensors_hooks()
        self._alive.clear()
        self._weights.clear()

    def _pack(self, tensor: torch.Tensor) -> _SavedWeight | _SavedTensor:
        source = self._weights.get(_storage_key(tensor))
        if source is None:
            return _SavedTensor(tensor.detach(), _private.version_of(tensor))
        return _SavedWeight(*source, View(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())))


def _is_as_stored(block: Block, module: torch.nn.Module) -> bool:
    """Whether each of a table's weights is still the module's, and comes from the checkpoint."""
    for weight in block.weights:
        ((_, attribute, is_parameter),) = weight.places
        found = (module._parameters if is_parameter else module._buffers).get(attribute)
        if type(found) is not Placeholder or found.streamed.block is not block or found.streamed.edited is not None:
            return False
    return True


_Swap = tuple[dict[str, Any], str, Placeholder, torch.Tensor, torch.Tensor]
"""A module's dict, an attribute, its placeholder, the tensor that takes its place, and the values under that."""


class _Ready:
    """The tensors of a block that stays on the device, kept from call to call. Its slot is then never refilled."""

    def __init__(self, block: Block, slot: SlotMemory, mode: object, swaps: list[_Swap]) -> None:
        def is_plain(found: Placeholder) -> bool:
            values = found.streamed
            is_stored = values.edited is None and not values.scratch_bytes() and found.weight.compute is None
            return is_stored and values.block is block and found.weight is block.weights[values.place]

        self._slot, self._mode = slot.key, mode
        slot.dependants.add(self)
        self.swaps = [each for each in swaps if is_plain(each[2])]
        self._values = [each[2].streamed for each in self.swaps]
        places = Counter(each.place for each in self._values)
        self.others = [each for at, each in enumerate(block.weights) if places[at] != len(each.places)]

    def is_valid(self, slot: SlotMemory, mode: object) -> bool:
        if slot.key != self._slot or mode != self._mode:
            return False
        for (table, attribute, found, _, _), values in zip(self.swaps, self._values, strict=True):
            if table.get(attribute) is not found or found.streamed is not values or values.edited is not None:
                return False
        return True

    def clear(self) -> None:
        self._slot, self.swaps, self._values = 0, [], []


class _Call:
    """The blocks that one call holds, and the placeholders that it has swapped out."""

    def __init__(self, blocks: list[Block], ready: dict[Block, _Ready]) -> None:
        self._runtime = blocks[0].runtime
        self._blocks, self._ready = blocks, ready
        self._swapped: list[_Swap] = []
        self._hooks: _SavedTensorHooks | None = None

    @eager
    def begin(self, module: torch.nn.Module, under_compile: object, args: Any, kwargs: Any) -> None:
        compiled = bool(under_compile) or _private.is_compiled(module)
        self._runtime.enter()
        if _needs_hooks():
            self._hooks = _SavedTensorHooks()
            self._hooks.begin()
        for block in self._blocks:
            if block.is_sparse:
                self._install(block, compiled, (0,) if block.is_sparse() else None)
            elif compiled or not block.parts:
                self._install(block, compiled)
            elif block.is_lookup:  # else its placeholder fetches the rows
                if block.is_free_whole():
                    self._install(block, compiled)
            elif not self._install_chosen(block, module, args, kwargs):
                self._install(block, compiled)

    def _install_chosen(self, block: Block, module: torch.nn.Module, args: Any, kwargs: Any) -> bool:
        """Gives the module only the experts that the call needs, if that is known to be enough."""
        lease = block.lease
        if block.is_free_whole() or lease.slot or not _is_as_stored(block, module):
            return False
        choice = routing.find_choice(module, (*args, *kwargs.values()), block.parts)
        if not choice or block.probes.has_failed(kind := (choice[1], *kwargs)) or is_capturing(self._runtime.device):
            return False
        if not (chosen := routing.chosen_parts(choice[0], block.parts)):
            return False
        if block.probes.is_due(kind):
            block.probes.record(kind, passed := self._probe(block, module, args, kwargs, chosen))
            if not passed:
                return False
        self._install(block, False, chosen)
        return True

    def _probe(
        self, block: Block, module: torch.nn.Module, args: Any, kwargs: Any, chosen: tuple[int, ...]
    ) -> bool | None:
        lease, before = block.lease, len(self._swapped)
        weights = self._install(block, False, chosen)
        lease.poisoned = not all(each.whole for each in block.weights)  # computed ones do not lie in the slot
        passed = routing.ignores_others(module, args, kwargs, weights, chosen)
        is_partial = lease.parts is not None  # else the module has read a weight in some other way
        weights.clear()
        self._restore(before)
        if self._hooks:
            self._hooks.forget(block)
        self._runtime.stop_retaining()
        lease.release(self, current_stream(self._runtime.device))
        return is_partial and passed

    def _install(self, block: Block, compiled: bool, parts: tuple[int, ...] | None = None) -> list[torch.Tensor]:
        slot = block.lease.acquire(self, parts)
        if self._runtime.converted.bytes:  # they may be another model's, and this one may convert nothing
            self._runtime.converted.follow_budget(self._runtime.native, id(block.membership))
        # Making a block's tensors costs a tenth of the time that a GPU takes to decode a token with it.
        mode = (compiled, torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        may_reuse = not self._hooks and (parts is None or not block.parts)
        ready = self._ready.get(block) if may_reuse else None
        if ready and ready.is_valid(slot, mode):
            self._swapped += ready.swaps
            for table, attribute, _, given, _ in ready.swaps:
                table[attribute] = given
            return self._make(block, ready.others, slot, compiled) if ready.others else []
        first = len(self._swapped)
        made = self._make(block, block.weights, slot, compiled)
        if may_reuse and self._runtime.native.stays(block.lease.number):
            self._ready[block] = _Ready(block, slot, mode, self._swapped[first:])
        return made

    def _make(self, block: Block, weights: list[Weight], slot: SlotMemory, compiled: bool) -> list[torch.Tensor]:
        made: dict[Values, torch.Tensor] = {}
        for weight in weights:
            for table, attribute, is_parameter in weight.tables():
                found = table.get(attribute)
                if type(found) is not Placeholder:
                    continue  # the user has assigned a tensor
                if (values := found.streamed).block is not block and found.weight is not weight:
                    continue  # or another block's parameter
                if values not in made:
                    made[values] = values.get(slot)
                    if self._hooks:
                        self._hooks.add(values, made[values])
                given = values.block.wrap(values.place, made[values], is_parameter, compiled)
                self._swapped.append((table, attribute, found, given, made[values]))
                table[attribute] = given
        block.lease.skip_unseen_slot()
        return list(made.values())

    def _restore(self, first: int = 0) -> None:
        for table, attribute, placeholder, given, values in self._swapped[first:]:
            if table.get(attribute) is given:  # else the module has replaced it, as some do with a cached table
                if given is not values and not given.is_set_to(values):  # its .data was assigned
                    placeholder.streamed.block.lease.written = True
                table[attribute] = placeholder
        del self._swapped[first:]

    @eager
    def end(self) -> None:
        """Undoes `begin`. Idempotent, so it can be repeated after Ctrl-C."""
        self._restore()
        clear_autocast_cache()
        if self._hooks:
            self._hooks.end()
        try:
            self._release(self._blocks)
        finally:
            self._runtime.leave()

    def _release(self, blocks: list[Block]) -> None:
        if blocks:
            try:
                blocks[-1].lease.release(self, current_stream(self._runtime.device))
            finally:
                self._release(blocks[:-1])


@eager
def _lock_of(runtime: Runtime) -> "threading.RLock":
    return runtime.lock


class _StreamedCall(Override):
    """Also stands in for the module's compiled call, if it has one, so that only the forward pass is compiled."""

    name = "_call_impl"

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self.blocks: list[Block] = []
        self.ready: dict[Block, _Ready] = {}  # here, since a block that held its placeholders would be a cycle
        self.compiled: Any = None

    def take_compiled(self) -> None:
        attributes = vars(self.module())
        if attributes.get(_COMPILED) not in (None, self):
            self.compiled, attributes[_COMPILED] = attributes[_COMPILED], self

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        runtime, held, module, inner = _prepare(self)
        with _lock_of(runtime):  # Runtime.locked inlined: torch.compile would trace its frames
            outer = runtime.depth
            try:
                held.begin(module, _private.compiler_callback(), args, kwargs)
                return inner(*args, **kwargs)
            finally:
                try:
                    held.end()
                except BaseException:  # such as Ctrl-C
                    held.end()
                    raise
                finally:
                    runtime.depth = outer

    __call__ = eager(_call, recursive=False)


def _callee(call: _StreamedCall) -> Any:
    """The module that was called. It may be a copy with the same attributes, as accelerate's compile_regions makes."""
    frame = inspect.currentframe()
    for _ in range(10):
        if (frame := frame and frame.f_back) and frame.f_code is _private.module_call_code:
            module = frame.f_locals["self"]
            return module if vars(module).get(call.name) is call else call.module()
    return call.module()


@eager
def _prepare(call: _StreamedCall) -> tuple[Runtime, _Call, torch.nn.Module, Any]:
    module = _callee(call)
    inner = call.compiled if vars(module).get(_COMPILED) is call else call.original(module)
    return call.blocks[0].runtime, _Call(call.blocks, call.ready), module, inner


class _Compile(Override):
    name = "compile"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        attributes = vars(self.module())
        call = attributes[_StreamedCall.name]
        attributes[call.name] = call.original()
        try:
            self.original()(*args, **kwargs)
        finally:
            attributes[call.name] = call
            call.take_compiled()


def attach(module: torch.nn.Module, block: Block) -> None:
    _Compile.install(module)
    call = _StreamedCall.install(module)
    call.blocks.append(block)
    call.blocks.sort(key=lambda each: bool(each.parts))  # a table's probe runs the module, which needs the others
    call.take_compiled()


def detach(module: torch.nn.Module) -> None:
    attributes = vars(module)
    if isinstance(call := attributes.get(_COMPILED), _StreamedCall):
        attributes[_COMPILED] = call.compiled
    remove_overrides(attributes)
