"""Which values of an FP8 weight share a scale: from the configuration, or else from the shapes.

Shapes can be ambiguous: 192 rows in 2 blocks are 96 + 96, or 128 + 64.
"""

import contextlib
import itertools
import json
import math
import pathlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..._core.checkpoint import Checkpoint
from ..._core.read import Request, read
from ..._native import Entry, Error

_MARKER = ".comfy_quant"

BlockSize = tuple[int, int]
Tile = tuple[int, ...]


class QuantConfig(NamedTuple):
    settings: dict[str, Any]
    """The `quantization_config`. Empty if there is none."""
    blocks: set[BlockSize]
    """The rows and columns that share a scale, by those settings."""
    layers: dict[str, dict[str, Any]]
    """ComfyUI's markers, by module."""

    def blocks_of(self, module: str) -> set[BlockSize]:
        marker = self.layers.get(module, {})
        size = marker.get("block_size", marker.get("group_size"))
        if isinstance(size, int):  # some formats mean a square, and some a part of a row
            return {_block([size, size]), (1, size)}
        return self.blocks if size is None else {_block(size)}


def read_config(checkpoint: Checkpoint, configs: Iterable[object]) -> QuantConfig:
    """The checkpoint's own folder takes precedence over the model's `configs`."""
    settings = next(filter(None, map(settings_of, itertools.chain(_config_files(checkpoint), configs))), {})
    return QuantConfig(settings, set(map(_block, _sizes(settings))), _markers(checkpoint))


def settings_of(config: object) -> dict[str, Any]:
    """From a parsed file, or from a transformers or diffusers configuration."""
    own = fields(config)
    keys = ("quantization_config", "compression_config")
    found = (part.get(key) for part in (own, fields(own.get("text_config"))) for key in keys)
    return fields(next(filter(None, found), None))


def fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    return dict(value.to_dict() if hasattr(value, "to_dict") else getattr(value, "__dict__", {}))


def parse_json(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise Error(f"{what} is no JSON: {error}. Download it again.") from None


def _config_files(checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    folder = pathlib.Path(checkpoint.files[0]).parent

    def parse(file: str) -> dict[str, Any] | None:
        path = folder / file
        return fields(parse_json(path.read_bytes(), repr(str(path)))) if path.is_file() else None

    yield parse("config.json") or {}
    yield from side_configs(parse)


def side_configs(parse: Callable[[str], dict[str, Any] | None]) -> Iterator[dict[str, Any]]:
    """ModelOpt, AutoGPTQ and AutoAWQ may keep their settings in a file of their own."""
    for file, method in ("hf_quant_config", "modelopt"), ("quantize_config", "gptq"), ("quant_config", "awq"):
        if (settings := parse(f"{file}.json")) is not None and (method != "awq" or "w_bit" in settings):
            yield {"quantization_config": {"quant_method": method} | fields(settings.get("quantization", settings))}


def _sizes(settings: dict[str, Any]) -> Iterator[object]:
    if settings.get("weight_block_size") is not None:
        yield settings["weight_block_size"]
    if settings.get("quant_algo") in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):  # ModelOpt's, which have one size
        yield [128, 128]
    for group in fields(settings.get("config_groups")).values():
        weights = fields(fields(group).get("weights"))
        if (size := weights.get("block_structure")) is not None:
            yield (
                [int(side) if side.isdecimal() else side for side in size.split("x")] if isinstance(size, str) else size
            )
        elif weights.get("group_size") not in (None, -1):
            yield [1, weights["group_size"]]


def _block(size: object) -> BlockSize:
    if not (isinstance(size, list | tuple) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)):
        raise Error(f"the configuration gives {size!r:.80} as the size of a block. Give two positive integers.")
    return size[0], size[1]


def _markers(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """As in ComfyUI, those in the metadata win over the tensors."""
    layers = {}
    names = [name for name, entry in checkpoint.tensors.items() if name.endswith(_MARKER) and entry.dtype == "U8"]
    for name, text in zip(names, read(checkpoint, [Request(name) for name in names]), strict=True):
        with contextlib.suppress(ValueError):  # the shapes must then be unambiguous
            layers[name.removesuffix(_MARKER)] = fields(json.loads(bytes(text.flatten().tolist())))
    listed = parse_json((checkpoint.metadata() or {}).get("_quantization_metadata", "{}"), "_quantization_metadata")
    return layers | {module: fields(marker) for module, marker in fields(fields(listed).get("layers")).items()}


def counts(shape: Sequence[int], scale_shape: Sequence[int]) -> tuple[int, ...] | None:
    """How many scales there are along each axis. None if the shapes don't fit."""
    if not shape or not all(shape):
        return None
    if math.prod(scale_shape) == 1:
        return (1,) * len(shape)
    if tuple(scale_shape) == tuple(shape[:1]):  # a shorter vector may be for fused matrices of unequal sizes
        return (shape[0], *(1,) * (len(shape) - 1))
    fits = len(shape) == len(scale_shape) and all(
        0 < count <= size for size, count in zip(shape, scale_shape, strict=True)
    )
    return tuple(scale_shape) if fits else None


class Tiling:
    """Infers block sizes, assuming that a checkpoint's weights share one unless their shapes rule that out."""

    def __init__(self, pairs: Iterable[tuple[Entry, Entry]]) -> None:
        self._splits: dict[int, set[tuple[int, int]]] = {}  # sizes and counts, by axis from the end
        self._common: dict[int, set[int]] = {}
        for weight, scale in pairs:
            for axis, split in _axes(weight, scale):
                if _is_partial(*split):
                    self._splits.setdefault(axis, set()).add(split)
        for axis, splits in self._splits.items():
            fitting = range(
                max(-(-size // count) for size, count in splits), min(-(-size // (count - 1)) for size, count in splits)
            )
            self._common[axis] = {side for split in splits for side in _usual_sides(*split) if side in fitting}

    def tile(self, weight: Entry, scale: Entry, stated: Collection[BlockSize]) -> Tile:
        axes = _axes(weight, scale)
        what = f"{scale.name!r} is {list(scale.shape)} and {weight.name!r} is {list(weight.shape)}"
        if stated and any(_is_partial(*split) for _, split in axes):
            blocks = {((1,) * len(axes) + block)[-len(axes) :] for block in stated}
            fitting = {
                tuple(map(min, block, weight.shape))
                for block in blocks
                if all(-(-size // side) == count for side, (_, (size, count)) in zip(block, axes, strict=True))
            }
            if len(fitting) != 1:
                raise Error(
                    f"{what}, which fits {'several' if fitting else 'none'} of the block sizes that the configuration "
                    f"states, {sorted(map(list, stated))}. Correct the configuration, or use an unquantised checkpoint."
                )
            return fitting.pop()
        sides = [self._sides(axis, *split) for axis, split in axes]
        if unclear := [each for each in sides if len(each) != 1]:
            choice = f"a side of {' or '.join(map(str, sorted(unclear[0])))}" if unclear[0] else "no usual size"
            raise Error(
                f"{what}, so its blocks have {choice}, and nothing states the block size. Give weight_block_size "
                "in the quantization_config of a config.json beside the checkpoint, or of the model's config."
            )
        return tuple(min(each) for each in sides)

    def _sides(self, axis: int, size: int, count: int) -> set[int]:
        if not _is_partial(size, count):
            return {size // count}
        return self._common[axis] or _usual_sides(size, count)


def _axes(weight: Entry, scale: Entry) -> list[tuple[int, tuple[int, int]]]:
    return list(enumerate(zip(weight.shape, counts(weight.shape, scale.shape) or (), strict=False), -len(weight.shape)))


def _is_partial(size: int, count: int) -> bool:
    return 1 < count < size


def _usual_sides(size: int, count: int) -> set[int]:
    """An even division, and a power of two with the last block shorter."""
    least = -(-size // count)
    sides = {1 << (least - 1).bit_length()} | (set() if size % count else {least})
    return {side for side in sides if -(-size // side) == count}
