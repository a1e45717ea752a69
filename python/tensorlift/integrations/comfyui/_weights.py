"""The weights of one ComfyUI model: which are streamed, and how each is computed at its use."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import comfy.sd
import torch

from ... import Error
from ..._internal import Checkpoint
from ..._internal.stream import Placeholder, Slot, WeightTransform, in_place, mode_independent
from . import _features, _lazy, _lora
from ._budget import Budget
from ._lazy import FileTensor


class Weights:
    """Shared by all clones of a patcher. The streamer holds it, so it must not keep the model alive."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.device = device
        self.budget = Budget.of(device)
        self.originals: dict[str, torch.Tensor] = {}
        """The streamed weights as ComfyUI loaded them, which read the file when they are used."""
        self.files: dict[str, Checkpoint] = {}
        """By the model's child that they fill: the diffusion model, or each of the text encoders."""
        self.blocks: set[int] = set()
        self.hooked: dict[str, _lora.Patches] = {}
        self.streamed_bytes = self.patch_bytes = 0
        self._patches: dict[str, _lora.LowRank | _lora.Patches] = {}
        self._gains: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # of the FP8 weights with plain LoRAs
        self._gains_for: object = None  # which LoRAs; the gains outlast an unload, as between two experts
        self.all_stay = False
        """Whether the whole model fitted on the device when it was last loaded."""
        self._homes: dict[str, list[Any]] = {}  # the sources that are large enough to take a patched weight
        self._block_of: dict[str, int] = {}  # of the weights that may overwrite their sources
        self._kept: dict[str, _Kept] = {}
        self._parts: list[weakref.ref[torch.nn.Module]] = []
        self._wide = comfy.model_management.lora_compute_dtype(device)
        self._adopt(model)

    def _adopt(self, model: torch.nn.Module) -> None:
        transforms: dict[str, list[WeightTransform]] = {}
        tables: dict[torch.nn.Module, FileTensor] = {}
        for path, module, attribute, tensor in list(_tensors_in(model)):
            child, _, name = (key := f"{path}.{attribute}").partition(".")
            tensor = _in_model_dtype(module, attribute, tensor)
            stored = {label: part for label, part in _inner(tensor).items() if isinstance(part, FileTensor)}
            if isinstance(tensor, FileTensor) and _lazy.is_t5_embedding(key, module, tensor):
                tables[module], module._parameters[attribute] = tensor, None
            elif stored and child and attribute in module._parameters:
                file = next(iter(stored.values())).leaf.checkpoint
                if self.files.setdefault(child, file) is not file:
                    raise Error(f"{child!r} takes its weights from two files, and streams from one. Merge the files.")
                if isinstance(tensor, comfy.quant_ops.QuantizedTensor):
                    _features.require(_features.QUANTISED)
                self.originals[key] = tensor
                self.streamed_bytes += sum(each.entry.bytes for part in stored.values() for each in part.plan()[0])
                put(module, attribute, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
                slot = Slot(name, module, attribute, getattr(module, attribute))
                transforms.setdefault(child, []).append(self._transform(key, slot, stored))
            elif tensor.is_meta:  # the file lacks it, and ComfyUI would fill it in as it loads the model
                put(module, attribute, torch.zeros_like(tensor, device=self.device))
            else:
                put(module, attribute, tensor.to(self.device, copy=bool(stored)))
        for child, listed in transforms.items():
            self.blocks |= self.budget.add(getattr(model, child), self.files[child], listed)
            self._parts.append(weakref.ref(getattr(model, child)))
            readers = collections.Counter(source for each in listed for source in each.sources)
            for slot in (each.slots[0] for each in listed):
                homes, found = self._homes.get(key := f"{child}.{slot.name}"), getattr(slot.module, slot.attribute)
                if homes and isinstance(found, Placeholder) and all(readers[each] == 1 for each in homes):
                    self._block_of[key] = in_place.block_of(found)
        for module, table in tables.items():
            _lazy.read_rows_on_demand(module, table)

    def prefetch(self) -> None:
        if self._parts and (first := self._parts[0]()) is not None:
            self.budget.streamer.prefetch(first)

    def _transform(self, key: str, slot: Slot, stored: dict[str, FileTensor]) -> WeightTransform:
        original = self.originals[key]
        constants = {name: part.to(self.device) for name, part in _inner(original).items() if name not in stored}
        layout = _layout_of(original)
        layer = weakref.proxy(slot.module)
        plans = {name: part.plan() for name, part in stored.items()}

        starts = itertools.accumulate((len(needed) for needed, _ in plans.values()), initial=0)
        firsts = dict(zip(plans, starts, strict=False))  # where each part's first source is among all
        if all(stored[name].nbytes <= needed[0].size() for name, (needed, _) in plans.items()):
            self._homes[key] = [needed[0] for needed, _ in plans.values()]

        def decoded(sources: tuple[torch.Tensor, ...]) -> Any:
            data, parts = iter(sources), dict(constants)
            for name, (needed, decode) in plans.items():
                parts[name] = decode(*(next(data) for _ in needed)) if decode else next(data)
            return _joined(parts, layout)

        def compute(*sources: torch.Tensor) -> Any:
            homes = {name: sources[first] for name, first in firsts.items()}
            if (kept := self._kept.get(key)) and kept.is_in(homes):
                weight, patches = kept.at(homes), None
            else:
                weight, patches = self._patched_once(key, layer, decoded(sources), homes)
            listed = [each for each in (patches, self.hooked.get(key)) if each]
            return self._patched(key, layer, weight, listed, sources[0]) if listed else weight

        return WeightTransform([slot], sum((needed for needed, _ in plans.values()), ()), mode_independent(compute))

    def _patch_dtype(self, weight: torch.Tensor) -> torch.dtype:
        """On most CPUs, PyTorch multiplies in half precision with a plain loop, which is far too slow."""
        least_bytes = 4 if self.device.type == "cpu" else 2
        return weight.dtype if weight.dtype.itemsize >= least_bytes else self._wide

    def _merged(self, key: str, layer: Any, weight: Any) -> Any:
        """In the precision and with the rounding of ComfyUI's own merge: two models may differ in their last bits."""
        quantised = isinstance(weight, comfy.quant_ops.QuantizedTensor)
        values = comfy.model_management.cast_to_device(weight, self.device, self._wide, copy=True)
        values = comfy.lora.calculate_weight(self._patches[key], values.dequantize() if quantised else values, key)
        if quantised:
            return _requantised_as_stock(values, weight, layer, key).to(weight.dtype)
        if hasattr(layer, "set_weight"):
            return values.to(weight.dtype)
        return comfy.float.stochastic_rounding(values, weight.dtype, seed=comfy.utils.string_to_seed(key))

    def _patched_once(self, key: str, layer: Any, weight: Any, homes: dict[str, torch.Tensor]) -> tuple[Any, Any]:
        """Writes the patched weight over the stored one, if that stays on the device. Gives the patches left to apply.

        Rounding that a streamed weight is spared is done only in a model that stays whole, or the picture would
        change with every block that gains or loses its place.
        """
        if not (patches := self._patches.get(key)):
            return weight, None
        is_merge = _lora.is_merge(patches)
        may_keep = key in self._block_of and (is_merge or self.all_stay or not _is_widened(weight, layer))
        keeps = may_keep and in_place.claim(self.budget.streamer, self._block_of[key])
        if is_merge:
            weight = self._merged(key, layer, weight)
        elif keeps:
            values = self._patched(key, layer, weight, [patches], next(iter(homes.values())))
            weight = _narrowed(values, weight, layer, key)
        else:
            return weight, patches
        if keeps and weight.shape == self.originals[key].shape:  # a patch may pad it
            self._kept[key] = _Kept(weight, homes)
            weight = self._kept[key].at(homes)
        return weight, None

    def _patched(self, key: str, layer: Any, weight: Any, listed: list[Any], source: torch.Tensor) -> Any:
        quantised = isinstance(weight, comfy.quant_ops.QuantizedTensor)
        plain = weight.dequantize() if quantised else weight
        borrowed = plain.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
        values = plain.to(self._patch_dtype(plain), copy=borrowed)
        for patches in listed:
            values = _lora.apply(patches, values.contiguous(), key, {key: [(self.originals[key],)]})
        if plain.dtype.itemsize > 1:
            values = values.to(plain.dtype)
        if not quantised or not _multiplies_quantised(layer):
            return values
        repeats = all(isinstance(patches, _lora.LowRank) for patches in listed)
        return _requantised(values, weight, layer, key, self._gains if repeats else {})

    def _discard_kept(self) -> None:
        for block in {self._block_of[key] for key in self._kept}:
            in_place.evict(self.budget.streamer, block)
        self._kept.clear()

    def patch(self, patches: dict[str, _lora.Patches], allowance: float) -> None:
        """LoRAs stay on the device while `allowance` lasts. ComfyUI's code applies the rest, copied at each use."""
        self._discard_kept()
        self._patches, self.patch_bytes = {}, 0
        plain = {}
        for key, original in self.originals.items():
            if listed := patches.get(key):
                dtype = self._patch_dtype(original)
                size = _lora.fused_bytes(listed, dtype)
                if size is not None and self.patch_bytes + size <= allowance and _lora.fits(listed, original.shape):
                    plain[key] = listed, dtype
                    self.patch_bytes += size
                else:
                    self._patches[key] = listed
        loras = {key: [(each[0], weakref.ref(each[1])) for each in listed] for key, (listed, _) in plain.items()}
        if loras and loras != self._gains_for:
            self._gains, self._gains_for = {}, loras
        self._patches.update(zip(plain, _lora.fuse(plain.values(), self.device), strict=True))

    def patch_one(self, key: str, patches: _lora.Patches | None) -> None:
        if patches:
            self._discard_kept()
            self._patches[key] = patches

    def resident(self, model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, torch.Tensor]]:
        """The tensors that are not streamed, with the module and attribute of each."""
        for _, module, attribute, tensor in _tensors_in(model):
            if not isinstance(tensor, Placeholder | FileTensor):
                yield module, attribute, tensor


class _Kept:
    """A patched weight whose large parts lie in its block's slot."""

    def __init__(self, weight: Any, homes: dict[str, torch.Tensor]) -> None:
        parts = _inner(weight)
        self._layout = _layout_of(weight)
        self._small = {name: part for name, part in parts.items() if name not in homes}
        self._large = {name: in_place.Overwritten(home, parts[name]) for name, home in homes.items()}

    def is_in(self, homes: dict[str, torch.Tensor]) -> bool:
        return all(part.is_in(homes[name]) for name, part in self._large.items())

    def at(self, homes: dict[str, torch.Tensor]) -> Any:
        return _joined(self._small | {name: part.at(homes[name]) for name, part in self._large.items()}, self._layout)


def _layout_of(weight: Any) -> Any:
    return weight.__tensor_flatten__()[1] if isinstance(weight, comfy.quant_ops.QuantizedTensor) else None


def _joined(parts: dict[str, torch.Tensor], layout: Any) -> Any:
    return comfy.quant_ops.QuantizedTensor.__tensor_unflatten__(parts, layout, None, None) if layout else parts["data"]


def _is_widened(weight: Any, layer: Any) -> bool:
    """Whether patching gives a wider type, since the layer would widen it anyway."""
    return not _multiplies_quantised(layer) if _layout_of(weight) else bool(weight.dtype.itemsize == 1)


def _narrowed(values: Any, like: Any, layer: Any, key: str) -> Any:
    if not _is_widened(like, layer):
        return values
    if _layout_of(like):
        return _requantised(values, like, layer, key, {})
    return comfy.float.stochastic_rounding(values, like.dtype, seed=comfy.utils.string_to_seed(key))


def _multiplies_quantised(layer: Any) -> bool:
    """Whether the layer multiplies in its quantised type, which is faster. An embedding never does."""
    return not getattr(layer, "_full_precision_mm", True) and not layer.comfy_force_cast_weights


def _requantised(values: torch.Tensor, like: Any, layer: Any, key: str, gains: dict[str, Any]) -> Any:
    if layer.quant_format == "float8_e4m3fn" and values.dim() == 2:
        gain, scale = gains[key] = gains.get(key) or _lora.fp8_gain(values, like.params.scale)
        data = _lora.to_fp8(values, gain)
        return comfy.quant_ops.QuantizedTensor(data, layer.layout_type, dataclasses.replace(like.params, scale=scale))
    return _requantised_as_stock(values, like, layer, key)


def _requantised_as_stock(values: torch.Tensor, like: Any, layer: Any, key: str) -> Any:
    options = {"scale": "recalculate", "stochastic_rounding": comfy.utils.string_to_seed(key), "inplace_ops": True}
    if hasattr(like, "requantize_from_float"):  # the later layouts have settings, which this keeps
        return like.requantize_from_float(values, **options)
    return comfy.quant_ops.QuantizedTensor.from_float(values, layer.layout_type, **options)


def _tensors_in(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str, torch.Tensor]]:
    for path, module in model.named_modules():
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield path, module, attribute, tensor


def put(module: torch.nn.Module, attribute: str, tensor: torch.Tensor) -> None:
    if attribute in module._parameters:
        module._parameters[attribute] = torch.nn.Parameter(tensor, requires_grad=False)
    else:
        module._buffers[attribute] = tensor


def _inner(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    if isinstance(tensor, comfy.quant_ops.QuantizedTensor):
        return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {"data": tensor}


def is_lazy(tensor: torch.Tensor) -> bool:
    return any(isinstance(part, FileTensor) for part in _inner(tensor).values())


def _in_model_dtype(module: torch.nn.Module, attribute: str, tensor: torch.Tensor) -> torch.Tensor:
    """The model took the file's tensors as they were, and noted the dtypes that copying them would have given."""
    dtype = getattr(module, f"{attribute}_comfy_model_dtype", None)
    if dtype is None or isinstance(tensor, comfy.quant_ops.QuantizedTensor):
        return tensor
    return tensor.cast(dtype) if isinstance(tensor, FileTensor) else tensor.to(dtype)
