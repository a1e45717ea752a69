"""Gives a checkpoint's tensors a model's names and layout, by running its library's own conversion on lazy tensors."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._core import torch_framework as _torch
from .._core.checkpoint import Checkpoint
from .._core.read import Request, read, shape_in
from .._native import Entry, Error
from . import hooks, linear_experts, matching
from .matching import Slot
from .transforms.lazy import LazyTensor
from .transforms.stored import StoredWeight

State = dict[str, torch.Tensor]
Read = Callable[[list[Request]], list[Any]]


class Converted(NamedTuple):
    """A checkpoint as one model sees it."""

    checkpoint: Checkpoint
    entries: dict[str, Entry]
    """By the name that is offered to the model."""
    derived: State
    """The tensors that no file holds as they are, by the name of the entry that stands for each."""

    def sources(self, entry: Entry) -> list[Entry]:
        """The stored tensors behind an entry."""
        tensor = self.derived.get(entry.name)
        if isinstance(tensor, LazyTensor):
            return [weight.entry for weight in tensor.stored_weights()]
        return [entry] if tensor is None else []

    def refuse_unscaled(self, used: Sequence[Entry], kept_in_stored_dtype: set[str]) -> None:
        exempt = {each.name for entry in used if entry.name in kept_in_stored_dtype for each in self.sources(entry)}
        matching.refuse_unscaled(self.checkpoint, (each for entry in used for each in self.sources(entry)), exempt)

    def same_values(self, one: Entry, other: Entry) -> bool:
        if one is other or (one.dtype, one.shape) != (other.dtype, other.shape):
            return one is other
        return torch.equal(*(self._values(each) for each in (one, other)))

    def _values(self, entry: Entry) -> torch.Tensor:
        tensor = self.derived.get(entry.name)
        if tensor is None:
            return read(self.checkpoint, [Request(entry.name)])[0].data  # type: ignore[no-any-return]
        return tensor.read() if isinstance(tensor, LazyTensor) else tensor

    def read(self, read_stored: Read, requests: list[Request]) -> list[Any]:
        """Tensors that are only joined, such as experts, go straight to their places. Others are computed in turn."""
        if not self.derived:
            return read_stored(requests)
        stored = [request for request in requests if request.name not in self.derived]
        made, computed = [], []
        for name, device, dtype, index, into in (request for request in requests if request.name in self.derived):
            tensor, parts = self.derived[name], None
            if into is None:
                kind = _torch.dtypes()[dtype] if dtype else tensor.dtype
                into = _torch.empty(tuple(tensor.shape), kind, _torch.resolve(device))
            made.append(into)
            place = _torch.writable(into)
            if isinstance(tensor, LazyTensor) and not isinstance(index, int):
                sides = [slice(None)] * tensor.dim() if index is ... else index
                parts = tensor.requests(tuple(range(n)[s] for n, s in zip(tensor.shape, sides, strict=True)), place)
            stored += parts or []
            computed += [(tensor, index, place)] if parts is None else []
        arrived, filled = iter(read_stored(stored)), iter(made)
        for tensor, index, place in computed:
            _torch.assign(place, _compute(tensor, place.device, read_stored)[index])
        return [next(filled if request.name in self.derived else arrived) for request in requests]


def _compute(tensor: torch.Tensor, device: torch.device, read_stored: Read) -> torch.Tensor:
    if not isinstance(tensor, LazyTensor):
        return tensor
    sources, compute = tensor.plan()
    data = read_stored([Request(each.entry.name, device, each.dtype) for each in sources])
    with torch.autocast(device.type, enabled=False):
        return compute(*data) if compute else data[0]


def for_loading(model: torch.nn.Module, checkpoint: Checkpoint, stored: dict[str, str]) -> Converted:
    """`stored` gives the checkpoint's own name for each name that it provides. Nothing is dequantised."""
    entries = {new: checkpoint.tensors[old] for new, old in stored.items()}
    if checkpoint.format != "gguf" and not any(_library_models(model)):
        return Converted(checkpoint, entries, {})
    metadata = (checkpoint.metadata() or {}) if checkpoint.format == "gguf" else {}
    weights = {
        name: StoredWeight(entry, StoredWeight.true_shape(entry, metadata, _shape(entry)))
        for name, entry in entries.items()
    }
    return convert(model, checkpoint, weights, streaming=False)


def convert(
    model: torch.nn.Module, checkpoint: Checkpoint, weights: dict[str, StoredWeight], streaming: bool
) -> Converted:
    """Streaming decodes stored weights itself, and has the model's pre-hooks recorded here. Loading runs them later."""
    slots = matching.slots_of(model)
    fits = _fits(model, slots, weights)
    records_hooks = streaming and any(map(hooks.pre_hooks, model.modules()))

    def is_as_stored(weight: StoredWeight) -> bool:
        return streaming or weight.shape == _shape(weight.entry)

    if fits and not records_hooks and all(map(is_as_stored, weights.values())):
        return Converted(checkpoint, {name: weight.entry for name, weight in weights.items()}, {})
    state: State = {name: LazyTensor.of(checkpoint, weight) for name, weight in weights.items()}
    with torch.no_grad():
        for prefix, module, function in () if fits else _library_models(model):
            names = [name for name in state if name.startswith(prefix)]
            own = function(_unwrapped(module), {name.removeprefix(prefix): state.pop(name) for name in names})
            state |= {prefix + name: tensor for name, tensor in own.items()}
        if records_hooks:
            state = {new: state[old] for old, new in matching.model_names(model, state, slots).items()}
            hooks.record_pre_hooks(model, state, LazyTensor)
            slots = matching.slots_of(model)
        names_in_model = matching.model_names(model, state, slots)
        state = restore_axes(state, {old: slots[new] for old, new in names_in_model.items() if new in slots})

    entries, derived = {}, {}
    originals = {id(weight) for weight in weights.values()}
    for name, tensor in state.items():
        weight = tensor.unchanged() if isinstance(tensor, LazyTensor) else None
        if weight and id(weight) in originals and is_as_stored(weight):
            entries[name] = weight.entry
        else:
            entries[name] = entry = _entry_for(name, tensor, streaming)
            derived[entry.name] = tensor
    return Converted(checkpoint, entries, derived)


def _shape(entry: Entry) -> tuple[int, ...]:
    return shape_in(_torch, entry.dtype, entry.shape) or entry.shape


def _entry_for(name: str, tensor: torch.Tensor, streaming: bool) -> Entry:
    """For a load it keeps a quantised source's type, and is refused as that source would be."""
    weights = tensor.stored_weights() if isinstance(tensor, LazyTensor) and not streaming else []
    own = next(stored for stored, dtype in _torch.dtypes().items() if dtype == tensor.dtype)
    dtype = next((weight.entry.dtype for weight in weights if weight.is_blocks), own)
    fields = f"{name} (converted)", dtype, tuple(tensor.shape), tensor.nbytes, -1, -1, -1, False, None, None
    return Entry(fields)  # type: ignore[call-arg, arg-type]


def _fits(model: torch.nn.Module, slots: dict[str, Slot], weights: dict[str, StoredWeight]) -> bool:
    """Whether these are the model's own names and shapes: each has a place, or they leave no place empty."""
    shapes = {new: weights[old].shape for old, new in matching.model_names(model, weights, slots).items()}
    tensors = ((slots[name].tensor, shape) for name, shape in shapes.items() if name in slots)
    if any(not torch.nn.parameter.is_lazy(tensor) and tensor.shape != shape for tensor, shape in tensors):
        return False
    if shapes.keys() <= slots.keys():
        return True
    filled = {name: slot for name, slot in slots.items() if not torch.nn.parameter.is_lazy(slot.tensor)}
    groups = matching.tied_groups(model, filled)
    return all(any(slot.name in shapes or not slot.persistent for slot in group) for group in groups)


def restore_axes(state: State, slots: Mapping[str, Slot]) -> State:
    """ggml's tools drop a tensor's leading axes of size 1."""
    restored = dict(state)
    for name, tensor in state.items():
        if name in slots and isinstance(tensor, LazyTensor) and tensor.leaf.checkpoint.format == "gguf":
            own = slots[name].tensor
            dropped = 0 if torch.nn.parameter.is_lazy(own) else own.dim() - tensor.dim()
            if dropped > 0 and own.shape == (1,) * dropped + tuple(tensor.shape):
                restored[name] = tensor.view(own.shape)
    return restored


def _library_models(
    module: torch.nn.Module, prefix: str = ""
) -> Iterator[tuple[str, torch.nn.Module, Callable[[Any, State], State]]]:
    """The outermost transformers and diffusers models, each with the prefix of its names and its conversion."""
    for library, name, function in (
        ("transformers.modeling_utils", "PreTrainedModel", from_transformers),
        ("diffusers.models.modeling_utils", "ModelMixin", from_diffusers),
    ):
        if isinstance(module, getattr(sys.modules.get(library), name, ())):
            yield prefix, module, function
            return
    inner = hooks.inner_name(module)
    for name, child in module.named_children():
        yield from _library_models(child, prefix if name == inner else f"{prefix}{name}.")


def _unwrapped(module: Any) -> Any:
    """A shallow copy as its library built it: conversions go by paths and classes, which wrappers and FSDP change."""
    while inner := hooks.inner_name(module):
        module = module._modules[inner]
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    plain: Any = object.__new__(next(kind for kind in type(module).__mro__ if not issubclass(kind, fsdp)))
    children = {name: None if child is None else _unwrapped(child) for name, child in module._modules.items()}
    vars(plain).update(vars(module), _modules=children)
    return plain


def _persistent(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: slot.tensor for name, slot in matching.slots_of(model).items() if slot.persistent}


def _steps(model: Any, given: list[Any] | None = None) -> tuple[Any, list[Any], list[Any]]:
    """transformers' loading module, with the model's renamings and its converters."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    steps: list[Any] = given or get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    return loading, renamings, [step for step in steps if isinstance(step, loading.WeightConverter)]


def merge_linear_experts(model: Any, state: State) -> State:
    """Of a transformers model, which may be on the meta device."""
    (loading, *steps), own = _steps(model), _persistent(model)

    def renamed(name: str) -> str:
        return loading.rename_source_key(name, *steps, model.base_model_prefix, own)[0]  # type: ignore[no-any-return]

    return linear_experts.merge(model, own, state, renamed)


def from_transformers(model: Any, state: State, given: list[Any] | None = None) -> State:
    """Applies renamings and converters: by default `from_pretrained`'s for this model, under which other names stay."""
    if "transformers.core_model_loading" not in sys.modules:  # before version 5, a model has its checkpoint's layout
        return state
    state = merge_linear_experts(model, state)
    loading, renamings, converters = _steps(model, given)
    by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
    own = _persistent(model)
    origins: dict[str, str] = {}
    pending: dict[str, Any] = {}
    for name in sorted(state, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if target not in own:
            target, pattern = target if given else name, None
        if pattern is None:
            _claim(origins, target, name)
            continue
        if target not in pending:
            pending[target] = copy.deepcopy(by_pattern[pattern])
        pending[target].add_tensor(target, name, pattern, state[name])
    result = {target: state[name] for target, name in origins.items()}
    for target, converter in pending.items():
        try:
            made = converter.convert(target, model=model, config=model.config)
        except (LookupError, ValueError, RuntimeError) as error:
            raise Error(f"transformers cannot make {target!r} from the checkpoint: {error}") from error
        for name, tensor in made.items():
            _claim(origins, name, f"the parts of {target}")
            result[name] = tensor[0] if isinstance(tensor, list) else tensor
    return result


def _claim(origins: dict[str, str], target: str, name: str) -> None:
    if origins.setdefault(target, name) != name:
        raise Error(f"both {origins[target]!r} and {name!r} would fill {target!r}. Leave one out with rename=.")


def from_diffusers(model: Any, state: State) -> State:
    """Updates deprecated names, then applies `from_single_file`'s converter if that brings the names closer."""
    own, state = _persistent(model).keys(), dict(state)
    model._fix_state_dict_keys_on_load(state)
    if own <= state.keys():
        return state
    from diffusers.loaders import single_file_model

    library: Any = single_file_model
    known = library.SINGLE_FILE_LOADABLE_CLASSES.get(library._get_single_file_loadable_mapping_class(type(model)))
    if known is None:
        return state
    try:
        converted = known["checkpoint_mapping_fn"](config=dict(model.config), checkpoint=dict(state))
    except (LookupError, ValueError, RuntimeError):
        return state  # the file is in neither naming, which the check of names then reports
    return max(state, converted or {}, key=lambda each: len(each.keys() & own))
