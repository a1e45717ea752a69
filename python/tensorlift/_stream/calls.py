"""Gives a module its weights for the duration of each call, and keeps them out of autograd's graph.

A forward hook would not do: it would run inside what `module.compile()` compiles, and after the user's own hooks.
"""

import inspect
import sys
import threading
from typing import Any, NamedTuple

import torch

from .._core import torch_private as _private
from .._native import Error
from . import repeats, routing
from .block import Block, View
from .edits import Values
from .overrides import Override, remove_overrides
from .placeholder import Placeholder, clear_autocast_cache
from .repeats import Repeat, Swap
from .runtime import Runtime, unobserved
from .slots import SlotMemory, current_stream, eager, is_capturing
from .writes import TrackedTensor

_COMPILED = "_compiled_call_impl"

_Parts = tuple[int, ...] | None
"""The experts that a call was given, unless it had all."""


class _SavedWeight(NamedTuple):
    """Saved in place of a weight, or the graph would hold the whole model. Backward fetches the weight again."""

    values: Values
    revision: tuple[int, int]
    in_slot: bool
    parts: _Parts
    view: View
    start: int
    """In bytes from the start of the weight, which may lie elsewhere by then."""

    def tensor(self) -> torch.Tensor:
        if not self.in_slot and self.values.revision != self.revision:  # a slot has the stored values still
            raise Error("a weight that the gradient needs has been modified by an in-place operation")
        block = self.values.block
        return block.runtime.locked(self._fetch, keep=block.lease)

    def _fetch(self) -> torch.Tensor:
        slot = self.values.block.lease.retain(self.parts)
        weight = self.values.block.materialise(self.values.place, slot) if self.in_slot else self.values.get(slot)
        offset = (_span(weight).start + self.start) // self.view.dtype.itemsize
        return self.view._replace(offset=offset).of(slot.bytes if _storage_key(weight) == slot.key else weight)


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


def _span(tensor: torch.Tensor) -> range:
    """Its bytes in its storage."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)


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
        self._weights: dict[int, list[tuple[Values, tuple[int, int], bool, _Parts, range]]] = {}
        self._alive: dict[int, torch.Tensor] = {}  # so that no other tensor gets the same key
        self._hooked = False
        self._outer = _private.top_saved_tensors_hooks(False)  # those of a call around this one

    def begin(self) -> None:
        self._hooked = True
        try:
            _private.push_saved_tensors_hooks(self._pack, _unpack)
        except RuntimeError:  # torch.func allows no hooks
            self._hooked = False
            raise

    def add(self, values: Values, tensor: torch.Tensor) -> None:
        key, slot, parts = _storage_key(tensor), values.block.lease.slot, values.block.lease.parts
        if key and slot and not values.is_resident:
            self._weights.setdefault(key, []).append((values, values.revision, key == slot.key, parts, _span(tensor)))
            self._alive[key] = tensor

    def forget(self, block: Block) -> None:
        for key in [key for key, found in self._weights.items() if found[0][0].block is block]:
            del self._weights[key], self._alive[key]

    def end(self) -> None:
        if self._hooked:
            self._hooked = False
            _private.pop_saved_tensors_hooks()
        self._alive.clear()
        self._weights.clear()

    def _pack(self, tensor: torch.Tensor) -> _SavedWeight | _SavedTensor:
        if found := self._weights.get(_storage_key(tensor)):
            own, view = _span(tensor), View(tensor.dtype, tensor.shape, tensor.stride(), 0)
            for values, revision, in_slot, parts, span in found:
                if span.start <= own.start and own.stop <= span.stop:
                    return _SavedWeight(values, revision, in_slot, parts, view, own.start - span.start)
        return self._outer[0](tensor) if self._outer else _SavedTensor(tensor.detach(), _private.version_of(tensor))


def _is_as_stored(block: Block) -> bool:
    """Whether each of a table's weights is still the module's, and comes from the checkpoint."""
    for weight in block.weights:
        found = next((table.get(attribute) for table, attribute, _ in weight.tables()), None)
        if type(found) is not Placeholder or found.streamed.block is not block or found.streamed.edited is not None:
            return False
    return True


class _Call:
    """The blocks that one call holds, and the placeholders that it has swapped out."""

    def __init__(self, call: "_StreamedCall", module: torch.nn.Module, under_compile: object) -> None:
        self._call, self._module, self._under_compile = call, module, under_compile
        self._runtime, self._blocks = call.blocks[0].runtime, call.blocks
        self._swapped: list[Swap] = []
        self._hooks: _SavedTensorHooks | None = None
        self._lasting: list[SlotMemory] = []
        self._valid, self._stream = [True], current_stream(self._runtime.device)
        self._is_observed = _private.count_dispatch_modes() > 0

    @eager
    def begin(self, args: Any, kwargs: Any) -> None:
        unobserved(self._begin, args, kwargs)

    def _begin(self, args: Any, kwargs: Any) -> None:
        call, module = self._call, self._module
        compiled = bool(self._under_compile) or _private.is_compiled(module)
        call.clear()
        self._runtime.enter()
        if _needs_hooks():
            self._hooks = _SavedTensorHooks()
            self._hooks.begin()
        for block in self._blocks:
            if block.is_sparse:
                is_routed = block.is_sparse() and not self._runtime.native.stays(block.lease.number)
                self._install(block, compiled, (0,) if is_routed else None)
            elif block.parts and not block.is_lookup:
                self._install_experts(block, module, compiled, args, kwargs)
            elif compiled or not block.parts or block.is_free_whole():  # else its placeholder fetches the rows
                self._install(block, compiled)
        if not torch.is_grad_enabled() and module is call.module():
            call.valid = self._valid
            for each in (lasting := repeats.lasting_slots(self._blocks, self._swapped)):
                each.dependants.add(call)
            self._runtime.converted.dependants.add(call)
            self._lasting = lasting

    def _install_experts(self, block: Block, module: torch.nn.Module, compiled: bool, args: Any, kwargs: Any) -> None:
        """PEFT reads a weight before it calls the experts, so from then on the call of its wrapper holds them."""
        if block.lease.is_in_call():  # that wrapper's
            return
        if not compiled and _is_as_stored(block):
            if not self._install_chosen(block, module, args, kwargs):
                self._install(block, compiled)
        elif not self._call.is_wrapper:
            self._install(block, compiled)
            wrapper = None if compiled else routing.wrapper_of(block.home)
            if wrapper is not None and _StreamedCall.name not in vars(wrapper):
                attach(wrapper, block).is_wrapper = True

    def _install_chosen(self, block: Block, module: torch.nn.Module, args: Any, kwargs: Any) -> bool:
        """Gives the module only the experts that the call needs, if that is known to be enough."""
        if self._is_observed:  # a dispatch mode may read any expert, and a probe runs without it
            return False
        if block.is_free_whole() or block.lease.slot or is_capturing(self._runtime.device):
            return False
        choice = routing.find_choice(module, args, kwargs, block.parts)
        if not choice or block.probes.has_failed(choice.kind) or not (chosen := choice.parts(block.parts)):
            return False
        if block.probes.is_due(choice.kind) or choice.is_rows:  # either overwrites the other experts
            block.lease.leave_viewed_slot()
        if block.probes.is_due(choice.kind):
            block.probes.record(choice.kind, passed := self._probe(block, module, args, kwargs, choice, chosen))
            if not passed:
                return False
        weights = self._install(block, False, chosen)
        if choice.is_rows:
            block.lease.poisoned = block.lies_in_slot()
            routing.fill_others(weights, chosen)
        return True

    def _probe(
        self,
        block: Block,
        module: torch.nn.Module,
        args: Any,
        kwargs: Any,
        choice: routing.Choice,
        chosen: tuple[int, ...],
    ) -> bool | None:
        lease, before = block.lease, len(self._swapped)
        weights = self._install(block, False, chosen)
        lease.poisoned = block.lies_in_slot()
        passed = routing.ignores_others(module, args, kwargs, weights, choice, chosen)
        is_partial = lease.parts is not None  # else the module has read a weight in some other way
        weights.clear()
        self._restore(before)
        if self._hooks:
            self._hooks.forget(block)
        self._runtime.stop_retaining()
        lease.release(self, current_stream(self._runtime.device))
        return is_partial and passed

    def _install(self, block: Block, compiled: bool, parts: tuple[int, ...] | None = None) -> list[torch.Tensor]:
        slot = block.acquire_final(self) if parts is None else block.lease.acquire(self, parts)
        if self._runtime.converted.bytes:  # they may be another model's, and this one may convert nothing
            self._runtime.converted.follow_budget(self._runtime.native, id(block.membership))
        made: dict[Values, torch.Tensor] = {}
        for weight in block.weights:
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
        for table, attribute, placeholder, given, _ in self._swapped[first:]:
            if table.get(attribute) is given:  # else the module has replaced it, as some do with a cached table
                table[attribute] = placeholder
        repeats.note_assignments(self._swapped[first:])
        del self._swapped[first:]

    @eager
    def end(self) -> None:
        """Undoes `begin`. Idempotent, so it can be repeated after Ctrl-C."""
        unobserved(self._end)

    def _end(self) -> None:
        slots, self._lasting = self._lasting, []
        swaps = self._swapped.copy() if slots else []  # a slot that is still viewed at its release is never refilled
        self._restore()
        clear_autocast_cache()
        if self._hooks:
            self._hooks.end()
        try:
            self._release(self._blocks)
            if slots and self._valid and self._stream == current_stream(self._runtime.device):
                call, module = self._call, self._module
                compiled = call.compiled_for(module)
                call.repeat = repeats.record(
                    module, self._blocks, slots, swaps, self._valid, self._under_compile, compiled
                )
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
    is_wrapper = False
    """Whether the module only holds the one whose weights they are."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self.blocks: list[Block] = []
        self.repeat: Repeat | None = None  # here, since a block that held its placeholders would be a cycle
        self.valid: list[bool] = []
        self.compiled: Any = None

    def clear(self) -> None:
        """Drops the repeat, or the one that a running call would record."""
        self.valid.clear()
        self.repeat = None

    def take_compiled(self) -> None:
        self.clear()
        attributes = vars(self.module())
        if attributes.get(_COMPILED) not in (None, self):
            self.compiled, attributes[_COMPILED] = attributes[_COMPILED], self

    def compiled_for(self, module: torch.nn.Module) -> Any:
        return self.compiled if vars(module).get(_COMPILED) is self else None

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        # No Python function is called before `inner`: that takes time, and torch.compile would trace it.
        if (repeat := self.repeat) and (module := self.module()) is sys._getframe(_CALLER).f_locals.get("self", self):
            own = vars(module)
            if own.get("forward") is repeat.forward and own.get(_COMPILED) is (repeat.compiled and self):
                inner = repeat.compiled or self._previous or type(module)._call_impl.__get__(module)
                if (result := repeat.native.repeat(repeat, inner, args, kwargs)) is not repeat:
                    return result
        repeat = result = None  # its memory may be needed
        runtime, held, inner = _prepare(self, _private.compiler_callback())
        with _lock_of(runtime):  # Runtime.locked inlined: torch.compile would trace its frames
            outer = runtime.depth
            try:
                held.begin(args, kwargs)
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


_CALLER = 1 if _StreamedCall.__call__ is _StreamedCall._call else 2  # frames up; `eager` may have added a wrapper


def _callee(call: _StreamedCall) -> Any:
    """The module that was called. It may be a copy with the same attributes, as accelerate's compile_regions makes."""
    frame = inspect.currentframe()
    for _ in range(10):
        if (frame := frame and frame.f_back) and frame.f_code is _private.module_call_code:
            module = frame.f_locals["self"]
            return module if vars(module).get(call.name) is call else call.module()
    return call.module()


@eager
def _prepare(call: _StreamedCall, under_compile: object) -> tuple[Runtime, _Call, Any]:
    module = _callee(call)
    inner = call.compiled_for(module) or call.original(module)
    return call.blocks[0].runtime, _Call(call, module, under_compile), inner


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


def attach(module: torch.nn.Module, block: Block) -> _StreamedCall:
    _Compile.install(module)
    call: _StreamedCall = _StreamedCall.install(module)
    call.blocks.append(block)
    call.blocks.sort(key=lambda each: bool(each.parts))  # a table's probe runs the module, which needs the others
    call.take_compiled()
    return call


def detach(module: torch.nn.Module) -> None:
    attributes = vars(module)
    if isinstance(call := attributes.get(_COMPILED), _StreamedCall):
        attributes[_COMPILED] = call.compiled
    remove_overrides(attributes)
