"""Pairs a checkpoint's weights with their scales."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from ..._core import dtypes as _dtypes
from ..._core import torch_framework as _torch
from ..._core.checkpoint import Checkpoint
from ..._core.read import shape_in
from ..._native import Entry, Error
from ..matching import model_names, scale_kind, slots_of
from . import Plan, Source, dequantize, packed, scaling
from .packed import Packing, unsupported_scheme

_FP8 = ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")

# A tensor name that identifies each scheme. The first match counts.
_UNSUPPORTED = {
    "SVDQuant": r"\.wscales$",
    "HQQ": r"\.W_q$",
    "Quanto": r"\.weight\._data(\._data)?$",
    "torchao": r"\._weight_qdata$",
    "ExLlama": r"\.(q_weight|trellis)$",
    "MLX": r"\.biases$",
}
_UNSTATED = "in a layout that no config.json beside it states"
# What `packed` leaves over: parts without their weight, or of a layout that nothing states.
_INCOMPLETE = {
    "GPTQ in an unknown layout": r"[._]g_idx$",
    "bitsandbytes in an unknown layout": r"\.(SCB|absmax|quant_state\.bitsandbytes__\w+)$",
    f"NVFP4 {_UNSTATED}": r"(weight|_proj)_(scale_2|global_scale)$",
}


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """A weight as a checkpoint holds it."""

    entry: Entry
    shape: tuple[int, ...]
    scale: Entry | None = None
    first_row: int | None = None
    """Set if this is only some of the stored rows."""
    tile: Callable[[], scaling.Tile] | None = None
    """Gives the scale's tile. A function, so that an ambiguous tile is an error only if the weight is used."""
    lacks_scale: bool = False
    at: int | None = None
    """Set if this is only one of a stack of matrices."""
    packing: Packing | None = None

    @classmethod
    def packed(cls, packing: Packing) -> "StoredWeight":
        return cls(packing.parts["values"], packing.layout.result_shape, packing.parts["scales"], packing=packing)

    @property
    def dtype(self) -> torch.dtype:
        """The type that holds its values as they are."""
        return torch.float32 if self.scale or self.is_blocks else _torch.dtypes()[self.entry.dtype]

    @property
    def is_blocks(self) -> bool:
        return shape_in(_torch, self.entry.dtype, self.entry.shape) is None

    @property
    def is_quantised(self) -> bool:
        """If so, its plan's function takes a contiguous `out`."""
        return bool(self.scale) or self.is_blocks

    @staticmethod
    def true_shape(entry: Entry, metadata: dict[str, Any], usual: tuple[int, ...]) -> tuple[int, ...]:
        """ComfyUI's GGUF files reshape a tensor to fit ggml's blocks, and record its true shape."""
        shape = metadata.get(f"comfy.gguf.orig_shape.{entry.name}")
        if shape is None:
            return usual
        is_shape = isinstance(shape, list | tuple) and all(isinstance(size, int) and size >= 0 for size in shape)
        if not is_shape or math.prod(shape) != math.prod(entry.shape):
            raise Error(
                f"{entry.name!r} is stored as {list(entry.shape)}, which cannot be its recorded shape {shape!r:.80}. "
                "Convert the model again."
            )
        return tuple(shape)

    def rows(self, start: int, stop: int) -> "StoredWeight | None":
        """Some of its rows, if they can be dequantised without the others."""
        is_matrix = len(self.shape) == 2 and (self.first_row is not None or self.shape == self.entry.shape)
        if not is_matrix or self.packing or (self.scale and math.prod(self.scale.shape) > 1):
            return None
        return dataclasses.replace(self, shape=(stop - start, self.shape[1]), first_row=(self.first_row or 0) + start)

    def select(self, at: int) -> "StoredWeight | None":
        """One of a stack of matrices, if it can be read without the others."""
        is_stack = self.packing.is_stack if self.packing else len(self.shape) > 2 and self.shape == self.entry.shape
        if self.at is not None or not is_stack:
            return None
        if self.scale and self.tile and self.tile()[0] not in (1, self.shape[0]):
            return None
        return dataclasses.replace(self, shape=self.shape[1:], at=at)

    def plan(self, dtype: torch.dtype) -> Plan:
        entry = self.entry
        if not self.packing and (self.is_blocks or (entry.dtype == "F4" and dtype != self.dtype)):
            dequantize.check_type(entry.name, entry.dtype)
        if (self.scale or self.is_blocks) and not (dtype.is_floating_point and dtype.itemsize > 1):
            raise Error(f"{entry.name!r} cannot be dequantised to {dtype}. Use a 16- or 32-bit float.")
        if self.packing:
            return self.packing.plan(dtype, self.at)
        if self.lacks_scale and dtype != self.dtype:
            raise Error(
                f"{entry.name!r} has no scale, though the configuration states that FP8 weights have one. "
                "Download the checkpoint again, or remove the quantization_config if its weights are a plain cast."
            )
        if self.scale and self.tile:
            tile, scale = self.tile(), Source(self.scale)
            if self.at is not None:
                tile, scale = tile[1:], scale._replace(at=self.at if tile[0] < entry.shape[0] else None)
            return (Source(entry, at=self.at), scale), functools.partial(self._scaled, tile, dtype)
        wanted = _torch.CONVERTIBLE.get(dtype)
        converted = wanted if entry.dtype in _dtypes.CONVERTIBLE and wanted != entry.dtype else None
        source = Source(entry, converted, self.at)
        is_ready = not self.is_blocks and self.shape == source.layout()[1]
        compute = None if is_ready and (converted or dtype == self.dtype) else functools.partial(self._values, dtype)
        return (source,), compute

    def _own_rows(self, data: torch.Tensor) -> torch.Tensor:
        return data if self.first_row is None else data[self.first_row : self.first_row + self.shape[0]]

    def _values(self, dtype: torch.dtype, data: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if self.is_blocks:
            return dequantize.from_blocks(self._own_rows(data), self.entry.dtype, self.shape, dtype, out)
        return self._own_rows(data).view(self.shape).to(dtype)

    def _scaled(
        self,
        tile: tuple[int, ...],
        dtype: torch.dtype,
        data: torch.Tensor,
        scale: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        return dequantize.from_fp8(self._own_rows(data), scale, tile, dtype, out)


def stored_weights(
    checkpoint: Checkpoint, names: dict[str, str], configs: Iterable[object], placed: Collection[str] = ()
) -> dict[str, StoredWeight]:
    """The weights, without their scales and markers, by the names that a model has for them.

    `names` gives the stored name for each offered one. The model itself deals with the stored names in `placed`.
    """
    config = functools.cache(functools.partial(scaling.read_config, checkpoint, configs))
    stored = list(names.values())
    packings: dict[str, Packing] = {}
    dropped: set[str] = set()
    if not all(entry.convertible or entry.dtype in ("BOOL", "I64") for entry in checkpoint.tensors.values()):
        _refuse(_UNSUPPORTED, [name for name in stored if name not in placed])
        packings, dropped = packed.find(checkpoint, stored, placed, config)
        stored = [name for name in stored if name not in dropped and name not in packings]
        _refuse(_INCOMPLETE, [name for name in stored if name not in placed])
    metadata = (checkpoint.metadata() or {}) if checkpoint.format == "gguf" else {}
    found = {}
    for name in stored:
        entry = checkpoint.tensors[name]
        shape = StoredWeight.true_shape(entry, metadata, shape_in(_torch, entry.dtype, entry.shape) or entry.shape)
        found[name] = StoredWeight(entry, shape, _scale(entry, checkpoint.tensors, placed, config))
    dropped = {each.scale.name for each in found.values() if each.scale}
    has_fp8 = any(entry.dtype in _FP8 for entry in checkpoint.tensors.values())
    if has_fp8 or dropped:
        found = _with_config(checkpoint, found, config())
    if has_fp8 or packings:
        dropped.update(name for name in stored if name not in placed and scale_kind(name) == "runtime")
    found |= {name: StoredWeight.packed(packing) for name, packing in packings.items()}
    return _offered({new: found[old] for new, old in names.items() if old in found and old not in dropped})


def _offered(weights: dict[str, StoredWeight]) -> dict[str, StoredWeight]:
    """A packed weight takes the name that it had before it was packed."""
    offered: dict[str, StoredWeight] = {}
    for name, weight in weights.items():
        old, new = weight.packing.ending if weight.packing else ("", "")
        name = name.removesuffix(old) + new if name.endswith(old) else name
        if (other := offered.setdefault(name, weight)) is not weight:
            raise Error(f"both {other.entry.name!r} and {weight.entry.name!r} hold {name!r}. Drop one with rename=.")
    return offered


def for_conv1d(model: torch.nn.Module, weights: dict[str, StoredWeight]) -> dict[str, StoredWeight]:
    """The packed weights of transformers' Conv1D layers, which GPT-2 has, turned the way that those hold them."""
    slots = {name for name, slot in slots_of(model).items() if type(slot.module).__name__ == "Conv1D"}
    names = model_names(model, weights, slots) if slots else {}
    packings = {name: weights[name].packing for name, own in names.items() if own in slots}
    return {name: StoredWeight.packed(packing.for_conv1d()) for name, packing in packings.items() if packing}


def _with_config(
    checkpoint: Checkpoint, weights: dict[str, StoredWeight], config: scaling.QuantConfig
) -> dict[str, StoredWeight]:
    tiling = scaling.Tiling((each.entry, each.scale) for each in weights.values() if each.scale)
    scaled = {_module(name) for name in checkpoint.tensors if "scale" in name and scale_kind(name) == "weight"}
    needs_scales = bool(config.blocks or config.settings.get("config_groups") or config.settings.get("quant_algo"))

    def tile(entry: Entry, scale: Entry) -> scaling.Tile:
        _check_scale_is_factor(entry, scale, config)
        return tiling.tile(entry, scale, config.blocks_of(_module(entry.name)))

    def described(weight: StoredWeight) -> StoredWeight:
        if weight.scale:
            return dataclasses.replace(weight, tile=functools.partial(tile, weight.entry, weight.scale))
        is_bare = weight.entry.dtype in _FP8 and len(weight.shape) > 1 and _module(weight.entry.name) not in scaled
        return dataclasses.replace(weight, lacks_scale=needs_scales and is_bare)

    return {name: described(weight) for name, weight in weights.items()}


def _check_scale_is_factor(entry: Entry, scale: Entry, config: scaling.QuantConfig) -> None:
    """Refuses the cases in which the weight is not the stored values times the scale."""
    marker = config.layers.get(_module(entry.name), {})
    packed.check_settings(repr(entry.name), config.settings)
    packed.check_marker(repr(entry.name), marker)
    if not str(marker.get("format", "float8_")).startswith("float8_"):
        raise unsupported_scheme(repr(entry.name), repr(marker["format"]))
    is_factor = marker or config.settings.get("quant_method") in ("fp8", "fbgemm_fp8")
    if entry.dtype not in _FP8 and scale.name.endswith("weight_scale") and not is_factor:
        raise Error(
            f"{entry.name!r} is {entry.dtype}, and may not have been divided by {scale.name!r}: compressed-tensors "
            "keeps such scales beside weights that it has yet to compress. Use a compressed or unquantised checkpoint."
        )


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _refuse(schemes: dict[str, str], names: list[str]) -> None:
    for scheme, pattern in schemes.items():
        evidence = next(filter(re.compile(pattern).search, names), None)
        if evidence:
            raise unsupported_scheme(f"the checkpoint, which holds {evidence!r},", scheme)


def _scale(
    entry: Entry, tensors: dict[str, Entry], placed: Collection[str], config: Callable[[], scaling.QuantConfig]
) -> Entry | None:
    """Despite its name, `weight_scale_inv` is a factor like the others."""
    is_weight = entry.name.rpartition(".")[2] == "weight"
    names = [f"{entry.name}_scale", f"{entry.name}_scale_inv"] if is_weight or entry.dtype in _FP8 else []
    names += [entry.name.removesuffix("weight") + "scale_weight"] if is_weight else []
    scale = next((tensors[name] for name in names if name in tensors and name not in placed), None)
    if scale is None:
        return None
    if entry.dtype not in (*_FP8, *_dtypes.CONVERTIBLE):
        packs_fp4 = entry.dtype in ("U8", "F4") and scale.dtype in ("U8", "F8_E8M0")
        raise unsupported_scheme(repr(entry.name), f"MXFP4 {_UNSTATED}" if packs_fp4 else f"scaled {entry.dtype}")
    # MXFP8's scales may be swizzled for the tensor cores, which their shape does not show.
    is_exponent = scale.dtype == "F8_E8M0" or (scale.dtype == "U8" and packed.method_of(config().settings) == "mxfp8")
    if scale.dtype not in _dtypes.CONVERTIBLE and not (is_exponent and scale.name.endswith("_inv")):
        raise unsupported_scheme(
            repr(entry.name), f"MXFP8 {_UNSTATED}" if scale.dtype in ("U8", "F8_E8M0") else f"{scale.dtype} scales"
        )
    if scaling.counts(entry.shape, scale.shape) is None:
        raise Error(
            f"{scale.name!r} is {list(scale.shape)}, which gives no scale for each tensor, row or block of "
            f"{entry.name!r}, {list(entry.shape)}. Use an unquantised checkpoint."
        )
    return scale
