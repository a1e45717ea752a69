"""Which of a checkpoint's tensors fills which of a model's. It changes nothing."""

import collections
import itertools
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import _native
from .._core import dtypes as _dtypes
from .._core import torch_framework as _torch
from .._core.checkpoint import Checkpoint
from .._core.read import Request, read, shape_in
from .._core.warnings import warn
from .._native import Entry, Error
from . import dtensors, hooks

if TYPE_CHECKING:
    from .conversion import Converted
    from .distributed.communicator import Communicator

_COMPARED_BYTES = 16 << 20
_NAMES_SHOWN = 5

# Old checkpoints hold what today's models compute; new models count batches that old checkpoints did not.
_IGNORED_UNEXPECTED = (r"\brotary_emb\.inv_freq$", r"\bposition_ids$")
_IGNORED_MISSING = (r"\bnum_batches_tracked$",)


class Slot(NamedTuple):
    """An attribute of a module that holds a parameter or a buffer."""

    name: str
    module: torch.nn.Module
    attribute: str
    tensor: torch.Tensor

    @property
    def persistent(self) -> bool:
        return self.attribute not in self.module._non_persistent_buffers_set

    @property
    def is_parameter(self) -> bool:
        return self.attribute in self.module._parameters

    def put(self, tensor: torch.Tensor) -> "Slot":
        """Not setattr: under init_empty_weights that would send a parameter back to the meta device."""
        table: dict[str, Any] = self.module._parameters if self.is_parameter else self.module._buffers
        table[self.attribute] = tensor
        return self._replace(tensor=tensor)


class Weight(NamedTuple):
    """Slots that share their values, and the stored tensor that has them, if any."""

    slots: list[Slot]
    entry: Entry | None
    untied: bool = False  # its slots still hold the tensor of another weight


class Match(NamedTuple):
    weights: list[Weight]
    missing: list[str]
    unexpected: list[str]

    def kept_in_stored_dtype(self) -> set[str]:
        """The checkpoint's own names of the tensors that the model holds in their stored type."""
        dtypes = _torch.dtypes()
        return {
            entry.name for slots, entry, _ in self.weights if entry and slots[0].tensor.dtype == dtypes[entry.dtype]
        }


class Strictness(NamedTuple):
    """Whether it is an error if only the model has a tensor, and if only the checkpoint has one."""

    missing: bool
    unexpected: bool

    def check(self, missing: Collection[str], unexpected: Collection[str]) -> None:
        if (self.missing and missing) or (self.unexpected and unexpected):
            found = {"The checkpoint lacks": missing, "The model has no place for": unexpected}
            causes = " ".join(f"{cause} {format_names(list(names))}." for cause, names in found.items() if names)
            raise Error(f"the names do not match. {causes} Map them with rename=, or pass strict=False.")


def match(
    model: torch.nn.Module,
    checkpoint: Checkpoint,
    converted: "Converted",
    strict: bool,
    shape_of: Callable[[Entry], tuple[int, ...]] | None = None,
    same: Callable[[Checkpoint, Entry, Entry], bool] | None = None,
) -> Match:
    """A caller that streams gives `shape_of`, the shape of a quantised tensor once dequantised. Otherwise quantised
    tensors are refused. `same` takes the place of `same_bytes` for tied weights.
    """
    slots = slots_of(model)
    offered = {name: converted.entries[old] for old, name in model_names(model, converted.entries, slots).items()}
    entries = {name: entry for name, entry in offered.items() if name in slots and slots[name].persistent}
    groups = tied_groups(model, slots)

    unfilled = [group for group in groups if not any(slot.name in entries for slot in group)]
    missing = [slot.name for group in unfilled for slot in group if slot.persistent]
    missing, unexpected = without_ignored(model, missing, [name for name in offered if name not in entries])
    Strictness(strict, strict).check(missing, unexpected)
    check_fit(entries, slots, shape_of)

    def equal(one: Entry, other: Entry) -> bool:
        if one.name in converted.derived or other.name in converted.derived:
            return converted.same_values(one, other)
        return (same or same_bytes)(checkpoint, one, other)

    # load_state_dict would keep the last of two values. transformers itself unties them, and so does streaming.
    untie = shape_of is not None or hasattr(model, "all_tied_weights_keys")
    return Match(
        [weight for group in groups for weight in _split_by_value(group, entries, equal, untie)], missing, unexpected
    )


def match_shared(comm: "Communicator", checkpoint: Checkpoint, match: Callable[..., Match]) -> Match:
    """Runs `match` on every rank, with each comparing a share of the tied weights that are stored twice.

    The ranks' models may differ, so each first lists the pairs that it needs, by assuming that all are equal.
    """
    needed: set[tuple[str, str]] = set()

    def assume_equal(_: Checkpoint, one: Entry, other: Entry) -> bool:
        if one is not other:
            needed.add((one.name, other.name))
        return True

    def look_up(_: Checkpoint, one: Entry, other: Entry) -> bool:
        pair = one.name, other.name
        return pair not in unequal if pair in needed else same_bytes(checkpoint, one, other)

    assumed = match(same=assume_equal)
    pairs = set(itertools.chain.from_iterable(comm.gather_from_peers(needed)))
    stored = checkpoint.tensors
    share = comm.peers.index(comm.rank), len(comm.peers)
    found = [pair for pair in pairs if not same_bytes(checkpoint, stored[pair[0]], stored[pair[1]], *share)]
    unequal = set(itertools.chain.from_iterable(comm.gather_from_peers(found)))
    return match(same=look_up) if needed & unequal else assumed


def check_fit(
    entries: dict[str, Entry], slots: dict[str, Slot], shape_of: Callable[[Entry], tuple[int, ...]] | None = None
) -> None:
    """Refuses an entry that cannot fill the slot of its name."""

    def measure(entry: Entry, tensor: torch.Tensor) -> tuple[int, ...]:
        if shape_of:
            return shape_of(entry)
        return () if is_boxed_scalar(entry, tensor) else shape_in(_torch, entry.dtype, entry.shape) or ()

    if shape_of is None:
        _refuse_quantised(entries, slots)
    tensors = {name: slots[name].tensor for name in entries}
    for name, tensor in tensors.items():
        if not tensor.is_meta:
            _torch.dtype_of(name, dtensors.local(tensor))
    check_shapes((name, measure(entries[name], tensor), tensor.shape) for name, tensor in tensors.items())


def scale_kind(name: str) -> str | None:
    return _native.scale_kind(name.encode(errors="surrogateescape"))


def refuse_unscaled(checkpoint: Checkpoint, entries: Iterable[Entry], exempt: Collection[str] = ()) -> None:
    """Refuses an entry of under 16 bits whose apparent scale would go unused, unless its name is in `exempt`."""
    used = {entry.name: entry for entry in entries}
    unused = [name for name in checkpoint.tensors if name not in used and scale_kind(name) == "weight"]
    narrow: dict[str, Entry] = {}  # by what a scale's name would hold: the module's name, or at the top its own
    for name, entry in used.items() if unused else ():
        layout = _dtypes.describe(entry.dtype)
        if layout.block_bytes < 2 * layout.block_elements and entry.dtype != "BOOL" and name not in exempt:
            narrow.setdefault(name.rpartition(".")[0] or name, entry)
    at_top = next((entry for entry in narrow.values() if "." not in entry.name), None)
    lengths, scales = set(map(len, narrow)), collections.defaultdict[str, dict[str, None]](dict)
    for scale in unused:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", scale))]
        stems = (scale[at : at + n] for at in starts for n in lengths if scale.startswith((".", "_"), at + n))
        for owner in filter(None, [*map(narrow.get, stems), None if "." in scale else at_top]):
            scales[owner.name][scale] = None
    for name in filter(scales.__contains__, used):
        raise Error(
            f"{name!r} is {used[name].dtype}, and would be wrong without {format_names(list(scales[name]))}, which "
            "Tensorlift cannot apply. Use an unquantised checkpoint, or build the model with the layers that it was "
            "made for."
        )


def is_boxed_scalar(entry: Entry, tensor: torch.Tensor) -> bool:
    """PyTorch fills a scalar from a vector of one element."""
    return entry.shape == (1,) and not tensor.dim() and not dtensors.is_sharded(tensor)


def names_with_slots(model: torch.nn.Module, stored: dict[str, str]) -> set[str]:
    """The checkpoint's own names of the tensors that the model has a slot for."""
    slots = slots_of(model)
    return {stored[old] for old, name in model_names(model, stored, slots).items() if name in slots}


def require_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"cannot load into a {type(model).__name__}. Give a torch.nn.Module.")


def slots_of(model: torch.nn.Module) -> dict[str, Slot]:
    require_module(model)
    modules = model.named_modules(remove_duplicate=False)
    return {slot.name: slot for path, module in modules for slot in own_slots(module, f"{path}." if path else "")}


def without_ignored(model: torch.nn.Module, missing: list[str], unexpected: list[str]) -> tuple[list[str], list[str]]:
    return (
        _without(missing, _IGNORED_MISSING, model, "_keys_to_ignore_on_load_missing"),
        _without(unexpected, _IGNORED_UNEXPECTED, model, "_keys_to_ignore_on_load_unexpected"),
    )


def check_shapes(shapes: Iterable[tuple[str, Sequence[int], Sequence[int]]]) -> None:
    """Each name comes with its shape in the checkpoint and in the model."""
    mismatches = [(name, list(stored), list(own)) for name, stored, own in shapes if tuple(stored) != tuple(own)]
    if mismatches:
        name, stored, own = mismatches[0]
        others = f", and {len(mismatches) - 1} more differ" if len(mismatches) > 1 else ""
        raise Error(
            f"{name!r} is {stored} in the checkpoint and {own} in the model{others}. "
            "Build the model from this checkpoint's configuration."
        )


def format_names(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {rest} more" if rest > 0 else "")


def own_slots(module: torch.nn.Module, prefix: str) -> Iterator[Slot]:
    for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            yield Slot(prefix + attribute, module, attribute, tensor)


def model_names(model: torch.nn.Module, offered: Collection[str], slots: Collection[str]) -> dict[str, str]:
    """The model's name for each offered one."""
    prefixed = with_base_prefix(model, offered, slots)
    wrapped = with_wrapper_levels(model, prefixed.values())
    return {name: wrapped[new] for name, new in prefixed.items()}


def with_base_prefix(model: torch.nn.Module, offered: Collection[str], slots: Collection[str]) -> dict[str, str]:
    """In transformers, a model with a head and one without share checkpoints."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    others = {name: name.removeprefix(prefix) if name.startswith(prefix) else prefix + name for name in offered}
    own, swapped = with_wrapper_levels(model, offered), with_wrapper_levels(model, others.values())
    return {
        name: other if own[name] not in slots and swapped[other] in slots and other not in offered else name
        for name, other in others.items()
    }


def with_wrapper_levels(model: torch.nn.Module, names: Iterable[str], deep: bool = True) -> dict[str, str]:
    """Each name with the levels that wrappers add, unless it has them or the result is already taken."""
    modules = model.named_modules(remove_duplicate=False) if deep else [("", model)]
    wrappers = {path: inner for path, module in modules if (inner := hooks.inner_name(module))}
    whole = {name: name for name in names}
    taken = set(whole)
    for name in whole if wrappers else ():
        parts: list[str] = []
        for part in name.split("."):
            while (inner := wrappers.get(".".join(parts))) and inner != part:
                parts.append(inner)
            parts.append(part)
        if (new := ".".join(parts)) not in taken:
            whole[name] = new
            taken.add(new)
    return whole


def _without(names: list[str], patterns: tuple[str, ...], model: torch.nn.Module, attribute: str) -> list[str]:
    """Leaves out what matches a pattern, or one that a transformers model lists in `attribute`."""
    ignored = (*patterns, *(getattr(model, attribute, None) or ()))
    return [name for name in names if not any(re.search(pattern, name) for pattern in ignored)]


def tied_groups(model: torch.nn.Module, slots: dict[str, Slot]) -> list[list[Slot]]:
    # Sharding, and building under accelerate's init_empty_weights, lose ties that a transformers model still lists.
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    groups: dict[Hashable, list[Slot]] = {}
    for name, slot in slots.items():
        tensor, partner = slot.tensor, slots.get(declared.get(name, name), slot).tensor
        untied = (tensor.is_meta and partner.is_meta) or dtensors.is_sharded(tensor) or dtensors.is_sharded(partner)
        lost_tie = untied and tensor.shape == partner.shape
        groups.setdefault(identity(partner if lost_tie else tensor), []).append(slot)
    return list(groups.values())


def identity(tensor: torch.Tensor) -> Hashable:
    if tensor.is_meta or _torch.is_wrapper(tensor) or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _refuse_quantised(entries: dict[str, Entry], slots: dict[str, Slot]) -> None:
    for name, entry in entries.items():
        tensor = slots[name].tensor
        shape = shape_in(_torch, entry.dtype, entry.shape)
        if shape is None or (entry.dtype == "F4" and tensor.dtype != _torch.dtypes()["F4"]):
            raise Error(
                f"{name!r} is quantised as {entry.dtype}, and the model holds it as {tensor.dtype}. "
                "Use an unquantised checkpoint, tensorlift.stream, or take the blocks from tensorlift.load."
            )


def _split_by_value(
    group: list[Slot], entries: dict[str, Entry], equal: Callable[[Entry, Entry], bool], untie: bool
) -> list[Weight]:
    """One weight for a tied group, unless the checkpoint gives its names different values."""
    first = next((slot for slot in group if slot.name in entries), None)
    if first is None:
        return [Weight(group, None)]
    weights = [Weight([], entries[first.name])]
    for slot in group:
        entry = entries.get(slot.name, entries[first.name])
        weight = next((each for each in weights if each.entry and equal(each.entry, entry)), None)
        if weight is None:
            cause = f"the model ties {slot.name!r} to {first.name!r}, and the checkpoint gives them different values"
            if sum(other.module is slot.module and other.attribute == slot.attribute for other in group) > 1:
                raise Error(f"{cause}. Give each its own module, or leave one out with rename=.")
            if not untie:
                raise Error(f"{cause}. Untie them, or leave one out with rename=.")
            warn(f"{cause}, so each gets its own.")
            weights.append(weight := Weight([], entry, untied=True))
        weight.slots.append(slot)
    return weights


def same_bytes(checkpoint: Checkpoint, one: Entry, other: Entry, rank: int = 0, ranks: int = 1) -> bool:
    """With `ranks`, it compares only the share that falls to `rank`."""
    is_tied = (one.tied or one.name) == (other.tied or other.name)
    if is_tied or (one.dtype, one.shape) != (other.dtype, other.shape) or not one.bytes:
        return (one.dtype, one.shape) == (other.dtype, other.shape)
    rows = one.shape[0] if one.shape else 1
    step = max(1, _COMPARED_BYTES * rows // one.bytes)
    for start in range(rank * step, rows, ranks * step):
        part = slice(start, start + step) if one.shape else None
        left, right = read(checkpoint, [Request(one.name, slice=part), Request(other.name, slice=part)])
        if not torch.equal(left.data.view(torch.uint8), right.data.view(torch.uint8)):
            return False
    return True
