"""Edits to streamed weights. A cast or a change of layout is replayed as needed; any other edit keeps its values.

A view lies wherever its weight was when it was taken. Each edit is copied there, and a write there is copied back.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._core.torch_private import version_of
from .._native import Error, format_size
from .converted import ConvertedWeights, Kept
from .slots import current_stream
from .writes import WriteDetector, _detector_of, bytes_of

if TYPE_CHECKING:
    from .._native import Streamer
    from .block import Block
    from .slots import SlotMemory

_NO_BYTES = 1  # since 0 asks for the default


def _is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    wide = (torch.float32, torch.float64)
    return source == target or (source.is_floating_point and target in wide and source.itemsize < target.itemsize)


class Key(weakref.ref["Values"]):
    """Stands for a weight's values for as long as a placeholder or a view holds them."""

    __hash__ = object.__hash__  # a weak reference's own fails once its referent has gone

    def __init__(self, values: "Values") -> None:
        self.runtime, self.lease = values.block.runtime, values.block.lease
        self.name = values.block.weights[values.place].name
        self.detector: WriteDetector | None = None
        """Of the edited values, if they are resident."""
        self.twins: list[Key] = []
        """Copies in other layouts, which in PyTorch would be one storage. They share this list."""

    def is_held(self) -> bool:
        is_viewed = self.lease.has_views(self) or (self.detector is not None and self.detector.is_alive())
        return not self.lease.removed and (self() is not None or is_viewed)

    def add_twin(self, twin: "Key") -> None:
        self.runtime.converted.clear_dependants()
        self.twins[:] = [each for each in self.twins or [self] if each.is_held()] + [twin]
        twin.twins = self.twins
        if self.detector:
            self.detector.restart()

    def has_twin(self) -> bool:
        return any(each is not self and each.is_held() for each in self.twins)

    def refuse_twin(self) -> None:
        if self.has_twin():
            raise Error(
                f"cannot change {self.name!r}: after `t_()`, `a.data = b.T` or sharing between models, PyTorch would "
                "also change another weight or an older view, and streaming cannot. Edit first, or assign a clone() to "
                "`.data`."
            )


class Values:
    """What a placeholder holds, and shares with its `.data` and `.detach()`, as ordinary tensors share a storage."""

    def __init__(self, block: "Block", place: int, like: torch.Tensor, dtypes: Sequence[torch.dtype] = ()) -> None:
        self.block, self.place = block, place
        self.like = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        self.dtypes = dtypes
        """Empty for the weight as it was streamed. Else that weight's dtype, and each cast that has rounded it."""
        self.edited: torch.Tensor | None = None
        """On the device; or in RAM, from where it is copied at each use."""
        self._writes = 0
        self._snapshot: weakref.ref[torch.Tensor] | None = None
        self.key = Key(self)
        block.is_replaceable &= not dtypes  # a cast is kept beside the weight that it is made from

    @property
    def is_resident(self) -> bool:
        return self.edited is not None and self.edited.device == self.block.runtime.device

    @property
    def revision(self) -> tuple[int, int]:
        return self._writes, version_of(self.edited) if self.edited is not None else 0

    def is_followed(self, detector: WriteDetector | None) -> bool:
        """Whether that is its resident memory, and a write there concerns other memory too."""
        is_own = detector is not None and detector is self.key.detector
        return is_own and (self.key.has_twin() or self.block.lease.has_views(self.key))

    def pass_on(self) -> None:
        """After a write to the resident values."""
        lease = self.block.lease
        if not lease.removed:
            self.block.runtime.locked(lambda: None if lease.is_in_call() else self.update_views())

    def converted(self, like: torch.Tensor) -> "Values":
        """Of a weight that is not edited."""
        dtypes = list(self.dtypes or [self.like.dtype])
        if len(dtypes) > 1 and _is_lossless(*dtypes[-2:]):  # so casting up and back at every run leaves no trace
            dtypes.pop()
        return Values(self.block, self.place, like, dtypes if like.dtype == dtypes[-1] else [*dtypes, like.dtype])

    def scratch_bytes(self) -> int:
        """What each use allocates."""
        if self.edited is not None:
            return 0 if self.is_resident else self.like.nbytes
        return self.like.nbytes if len(self.dtypes) > 1 or not self.like.is_contiguous() else 0

    def get(self, slot: "SlotMemory") -> torch.Tensor:
        block = self.block
        weight, lease, runtime = block.weights[self.place], block.lease, block.runtime
        is_computed = weight.compute and not slot.views
        if not (is_computed or self.dtypes) or not weight.is_fixed or self.edited is not None:
            return self._compute(slot)
        if block.parts and lease.parts is not None:  # only some of its experts, even if it is merely cast
            return self._compute(slot)
        converted, place, stream = runtime.converted, (lease.number, self.place), current_stream(runtime.device)
        converted.follow_budget(runtime.native, id(block.membership))
        if kept := converted.find(id(block.membership), place, self, stream):
            lease.add_detector(kept.detector)
            return kept.tensor
        tensor = self._compute(slot)
        if lease.is_in_call() and (detector := _detector_of(tensor)) and detector is not slot.detector:
            lease.kept.add(place)
            converted.offer(runtime.native, id(block.membership), place, Kept(tensor, detector, self.key, stream))
        return tensor

    def lasts_in(self, tensor: torch.Tensor) -> bool:
        """Whether `get` has nothing to do but give that tensor again, while its block stays and nothing is edited."""
        block = self.block
        weight, lease = block.weights[self.place], block.lease
        if self.key.twins or type(tensor) is not torch.Tensor:
            return False
        if self.edited is not None:
            return self.is_resident and not self.is_followed(self.key.detector)
        if (weight.compute and not weight.is_fixed) or not lease.slot:
            return False
        is_kept = block.runtime.converted.has(id(block.membership), (lease.number, self.place), tensor)
        return is_kept or _detector_of(tensor) is lease.slot.detector

    def _compute(self, slot: "SlotMemory") -> torch.Tensor:
        if (own := self.key.detector) and self.is_followed(own) and own.was_written():
            own.restart()
            raise Error(
                f"{self.key.name!r} was changed through a view, and its other views or weights that share it have "
                "missed that. Edit the weight itself, between calls, or use tensorlift.load_into."
            )
        source = self.block.materialise(self.place, slot) if self.edited is None else self.edited
        if self.edited is None and not (self.dtypes and self.scratch_bytes()):
            weight = self.block.weights[self.place]
            if slot.views or weight.compute is None:  # as `_lend`, at less cost
                slot.detector.lent[self.key] = slot.views[self.place] if slot.views else weight.views[0]
            elif type(source) is torch.Tensor:
                self._lend(source)
            return source
        if not self.scratch_bytes():
            return source
        with torch.inference_mode(False), torch.no_grad():
            for dtype in self.dtypes[1:-1]:
                source = source.to(dtype)
            return self._watched(torch.empty_like(self.like, device=self.block.runtime.device).copy_(source))

    def _watched(self, copy: torch.Tensor) -> torch.Tensor:
        self.block.lease.add_detector(WriteDetector(copy))
        self._lend(copy)
        return copy

    def _lend(self, tensor: torch.Tensor) -> None:
        if detector := _detector_of(tensor):
            detector.lent[self.key] = tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())

    def update_views(self) -> None:
        """Gives the current values to the views that were taken of earlier ones."""
        if self.key.detector:
            self.key.detector.restart()
        if not (detectors := self.block.lease.give_to_views(self.key)):
            return
        current = self.get(self.block.lease.retain()) if self.edited is None else self.edited
        for detector in detectors:
            if (old := detector.tensor_of(self.key)) is not None:
                old.copy_(current.detach())
                detector.restart()

    def write_through(self, detector: WriteDetector, write: Callable[[], Any]) -> Any:
        """Runs an in-place operation on a view in that memory. It changes nothing if no budget has room."""
        lease = self.block.lease

        def edit() -> Any:
            if lease.is_in_call():  # its detectors refuse that
                return write()
            self.update_views()
            memory = detector.tensor_of(self.key)
            assert memory is not None  # the view holds it
            is_own = detector is self.key.detector
            before = memory if is_own else memory.clone()
            try:
                result = write()
                detector.restart()
                if is_own:
                    self.update_views()
                elif not torch.equal(bytes_of(memory), bytes_of(before)):
                    self._replace(memory)
            except BaseException:
                memory.copy_(before)
                detector.restart()
                raise
            return result

        return write() if lease.removed else self.block.runtime.locked(edit)

    def _replace(self, values: torch.Tensor) -> None:
        if self.edited is not None and self.is_resident:
            self.edited.copy_(values)
            self.update_views()
        else:
            with torch.inference_mode(False):
                self.store(values.clone())

    def snapshot(self, slot: "SlotMemory | None" = None) -> torch.Tensor | None:
        """A copy with a lasting address, which is shared while anyone holds it. Only with a slot is one made."""
        if self.is_resident:
            return self.edited
        copy = self._snapshot() if self._snapshot else None
        if copy is None and slot:
            with torch.inference_mode(False):
                copy = self._watched(self.get(slot).clone())
            self._snapshot = weakref.ref(copy)
        return copy

    def forget_snapshot(self) -> None:
        self._snapshot = None

    def store(self, values: torch.Tensor) -> None:
        """Takes values that are on the device. Changes nothing if no budget has room."""
        runtime = self.block.runtime
        before = self.edited, self.dtypes
        self.block.lease.give_to_views(self.key)  # which raises after a write that it has to refuse
        runtime.converted.clear_dependants()
        for device in dict.fromkeys([runtime.device, torch.device("cpu")]):
            with torch.inference_mode(False):
                self.edited, self.dtypes = values.detach().to(device, copy=values.is_inference()), ()
            if runtime.budget.admit(runtime.native, [self]):
                self._writes, self._snapshot = self._writes + 1, None
                if self.is_resident and type(self.edited) is torch.Tensor and not _detector_of(self.edited):
                    self.key.detector = WriteDetector(self.edited)
                    self._lend(self.edited)
                self.update_views()
                return
        self.edited, self.dtypes = before
        raise Error(
            f"cannot change {self.block.weights[self.place].name!r}: an edited weight stays in memory, and its "
            f"{format_size(values.nbytes)} do not fit in the streamer's budget. Raise it, or keep LoRAs unmerged."
        )

    def revert(self, dtypes: Sequence[torch.dtype]) -> None:
        """Drops the edited values."""
        runtime, stored = self.block.runtime, self.edited is not None

        def drop() -> None:
            runtime.converted.clear_dependants()
            self.edited, self.dtypes, self.key.detector = None, dtypes, None
            if stored:
                runtime.budget.resize(runtime.native)
                self.update_views()

        runtime.locked(drop)


class Budget:
    """The budgets that were asked for. The native streamer gets what edits leave of them."""

    def __init__(self, device: torch.device, vram: int, ram: int, converted: ConvertedWeights) -> None:
        self._converted, converted.follows_free_memory = converted, not (vram or ram)
        self._on_cpu = device.type == "cpu"
        self._asked = vram, ram  # 0 for a default, which follows free memory and so needs no deduction
        self._edits: weakref.WeakSet[Values] = weakref.WeakSet()
        self._deducts = False

    def _needs(self) -> tuple[int, int, int]:
        """Bytes of edited weights on the device and in RAM, and the most that one block's use allocates."""
        resident, in_ram, scratch = 0, 0, Counter[int]()
        for each in self._edits:
            scratch[id(each.block)] += each.scratch_bytes()
            if each.is_resident:
                resident += each.like.nbytes
            elif each.edited is not None:
                in_ram += each.like.nbytes
        return resident, in_ram, max(scratch.values(), default=0)

    def resize(self, native: "Streamer", asked: tuple[int, int] | None = None) -> None:
        """Raises ValueError if the budgets cannot work."""
        vram, ram = asked = asked or self._asked
        resident, in_ram, scratch = self._needs()
        if self._on_cpu and not vram:
            in_ram = resident + scratch
        if ram and in_ram > ram:
            raise ValueError(f"ram= must hold the {format_size(in_ram)} of weights that were edited.")
        try:
            native.resize(vram and max(vram - resident - scratch, _NO_BYTES), ram and max(ram - in_ram, _NO_BYTES))
        except ValueError as error:
            if resident + scratch:
                raise ValueError(f"{error} Edited weights need {format_size(resident + scratch)} more.") from None
            raise
        self._converted.clear()
        self._converted.follows_free_memory = not any(asked)
        self._asked, self._deducts = asked, bool(resident + in_ram + scratch)

    def admit(self, native: "Streamer", edits: Sequence[Values], replaced: Sequence[Values] = ()) -> bool:
        """Makes room for edits, if there is any."""
        before = self._edits.copy()
        self._edits.difference_update(replaced)
        self._edits.update(edits)
        (vram, ram), left = self._asked, native.describe()["budget"]
        resident, in_ram, _ = self._needs()
        if self._on_cpu:
            fits = bool(vram or ram) or resident <= left["vram"]
        elif any(each.is_resident for each in edits):
            fits = resident <= (vram or left["vram"]) // 4  # the rest keeps transfers overlapped
        else:
            fits = in_ram <= (ram or left["ram"])
        try:
            if fits:
                self.resize(native)
        except ValueError:
            fits = False
        if not fits:
            self._edits = before
        return fits

    def release(self, native: "Streamer") -> None:
        """After a model has left: its edits no longer count."""
        self._converted.clear()
        if self._deducts:
            self._edits = weakref.WeakSet(each for each in self._edits if not each.block.lease.removed)
            self.resize(native)
