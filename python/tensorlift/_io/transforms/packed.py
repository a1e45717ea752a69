"""Recognises weights that a scheme spreads over several tensors: GPTQ, AWQ, compressed-tensors, bitsandbytes and FP4.

Names and shapes decide, and the configuration settles what they leave open. Nothing is guessed.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from ..._core.checkpoint import Checkpoint
from ..._core.read import Request, read
from ..._native import Entry, Error
from ..matching import format_names, scale_kind
from . import Plan, Source, dequantize, scaling
from .dequantize import Layout, Parts

# Their other kinds show in the tensors.
_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "mxfp4", "gptq", "awq", "bitsandbytes")
_AUTO_ROUND = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}
_ROTATIONS = ("transform_config", "rotation", "rotation_config", "hadamard_config")
_COMPRESSED_FORMATS = (
    None, "dense", "mixed-precision", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip
_INT8_ROWS = "bitsandbytes_int8"
_MAX_STATE_BYTES = 4096
_ROUNDINGS = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Packing(NamedTuple):
    """How one weight is stored."""

    layout: Layout
    parts: dict[str, Entry]
    """By their names in `Parts`, with the values first."""
    ending: tuple[str, str] = ("", "")
    """How the name of the values ends, and how the weight's does instead."""

    @property
    def is_stack(self) -> bool:
        """Whether each part's first axis is the weight's."""
        shape = self.layout.shape
        return len(shape) == 3 and all(part.shape[:1] == shape[:1] for part in self.parts.values())

    def for_conv1d(self) -> "Packing":
        """These libraries store transformers' Conv1D as the nn.Linear that it is the transpose of."""
        is_linear = self.layout.scheme.startswith(("gptq", "awq", "bitsandbytes"))
        return self._replace(layout=self.layout._replace(transposed=self.layout.transposed != is_linear))

    def plan(self, dtype: torch.dtype, at: int | None) -> Plan:
        layout = self.layout if at is None else self.layout._replace(shape=self.layout.shape[1:])
        sources = tuple(Source(part, at=at) for part in self.parts.values())
        return sources, functools.partial(_decode, layout, tuple(self.parts), dtype)


def _decode(
    layout: Layout, roles: tuple[str, ...], dtype: torch.dtype, *data: torch.Tensor, out: torch.Tensor | None = None
) -> torch.Tensor:
    if layout.scheme != _INT8_ROWS:
        return dequantize.from_parts(layout, _parts(layout, roles, data), dtype, out)
    values = dequantize.from_fp8(data[0], data[1], (1, layout.shape[1]), torch.float32).mul_(1 / 127)
    out = values.new_empty(layout.result_shape, dtype=dtype) if out is None else out
    return out.copy_(values.T if layout.transposed else values)


def _parts(layout: Layout, roles: tuple[str, ...], data: tuple[torch.Tensor, ...]) -> Parts:
    if layout.scheme == "bitsandbytes":  # for FSDP, its bytes may be stored as any type
        data = data[0].view(torch.uint8), *data[1:]
    return Parts(**dict(zip(roles, data, strict=True)))


def unsupported_scheme(what: str, scheme: str) -> Error:
    return Error(
        f"{what} is quantised with {scheme}, which Tensorlift cannot dequantise. Use an unquantised, FP8, GGUF, GPTQ, "
        "AWQ, compressed-tensors or bitsandbytes checkpoint of this model."
    )


def method_of(settings: dict[str, Any]) -> str | None:
    method = settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else None)
    if method == "auto-round":
        packing = str(settings.get("packing_format", "auto_round:auto_gptq"))
        return _AUTO_ROUND.get(packing, packing)
    return None if method is None else _word(method)


def _word(value: object) -> str:
    """A loaded configuration holds enums."""
    return str(getattr(value, "value", value)).lower()


def check_method(what: str, settings: dict[str, Any]) -> None:
    if (method := method_of(settings)) not in _METHODS:
        raise unsupported_scheme(what, repr(method or "an unnamed method"))
    check_settings(what, settings)


def check_settings(what: str, settings: dict[str, Any]) -> None:
    """Refuses the settings under which the stored values and their scales are not the whole weight."""
    if any(settings.get(key) for key in _ROTATIONS):
        raise unsupported_scheme(what, "a rotation")
    if settings.get("adapter"):
        raise unsupported_scheme(what, "a low-rank correction")
    if scaling.fields(settings.get("sparsity_config")).get("format") not in (None, "dense"):
        raise unsupported_scheme(what, "compressed sparsity")
    if method_of(settings) == "compressed-tensors":
        for each in (settings, *map(scaling.fields, scaling.fields(settings.get("config_groups")).values())):
            if each.get("format") not in _COMPRESSED_FORMATS:
                raise unsupported_scheme(what, f"compressed-tensors' {each['format']!r:.80}")


def check_marker(what: str, marker: dict[str, Any]) -> None:
    """ComfyUI's, for one layer."""
    if any(each.get("convrot") for each in (marker, scaling.fields(marker.get("params")))):
        raise unsupported_scheme(what, "a rotation")


class _Finder:
    """Each recogniser gets a name without the ending that marks its scheme."""

    def __init__(self, checkpoint: Checkpoint, config: scaling.QuantConfig, described: list[str]) -> None:
        self.tensors, self.config, self.settings = checkpoint.tensors, config, config.settings
        self.method = method_of(config.settings)
        self.taken: set[str] = set()
        small = [name for name in described if self.tensors[name].bytes <= _MAX_STATE_BYTES]
        self._values = dict(zip(small, read(checkpoint, [Request(name) for name in small]), strict=True))
        groups = map(scaling.fields, scaling.fields(self.settings.get("config_groups")).values())
        self._schemes = [scaling.fields(group["weights"]) for group in groups if group.get("weights")]

    def take(self, name: str) -> Entry:
        if name not in self.tensors:
            raise Error(f"the checkpoint lacks {name!r}, a part of a quantised weight. Download it again.")
        self.taken.add(name)
        return self.tensors[name]

    def take_if_present(self, **names: str) -> dict[str, Entry]:
        return {role: self.take(name) for role, name in names.items() if name in self.tensors}

    def take_matrix(self, name: str) -> Entry:
        if len((entry := self.take(name)).shape) != 2 or not entry.bytes:
            raise _misfit(entry)
        return entry

    def numbers(self, name: str) -> list[int]:
        entry = self.take(name)
        if name not in self._values or entry.dtype not in ("U8", "I32", "I64"):
            raise _misfit(entry)
        return self._values[name].flatten().tolist()  # type: ignore[no-any-return]

    def gpt_oss(self, stem: str) -> Packing:
        values, scales = self.take(f"{stem}_proj_blocks"), self.take(f"{stem}_proj_scales")
        if len(values.shape) != 4 or values.shape != (*scales.shape, 16):
            raise _misfit(values, scales)
        layout = Layout("mxfp4", (*values.shape[:2], 32 * values.shape[2]), transposed=True)
        return Packing(layout, {"values": values, "scales": scales}, ("_blocks", ""))

    def gptq_or_awq(self, module: str) -> Packing:
        scheme, ending = self._integer_scheme(repr(f"{module}qweight")), ("qweight", "weight")
        values, scales, zeros = (self.take_matrix(module + name) for name in ("qweight", "scales", "qzeros"))
        parts = {"values": values, "scales": scales, "zeros": zeros} | self.take_if_present(groups=f"{module}g_idx")
        count, outputs = scales.shape
        bits = 4 if scheme == "awq" else 32 * zeros.shape[1] // outputs
        if not bits or values.shape[1] * (8 if scheme == "awq" else 1) != outputs:
            raise _misfit(values, scales, zeros)
        inputs = values.shape[0] if scheme == "awq" else 32 * values.shape[0] // bits
        if self.settings.get("desc_act") and scheme != "awq" and count > 1:
            self.take(f"{module}g_idx")
        size = self.settings.get("group_size")
        if not (type(size) is int and size > 0 and -(-inputs // size) == count):  # a layer may have settings of its own
            if inputs % count:
                raise _misfit(values, scales)
            size = inputs // count
        return Packing(Layout(scheme, (inputs, outputs), (size, 0), bits, transposed=True), parts, ending)

    def _integer_scheme(self, what: str) -> str:
        if self.method is None:
            raise Error(
                f"{what} is quantised with AWQ or GPTQ, whose layouts only a quantization_config tells apart. Put the "
                "model's config.json or quantize_config.json beside the checkpoint."
            )
        keys = ("checkpoint_format", "format", "version") if self.method == "awq" else ("checkpoint_format", "format")
        stated = {_word(self.settings[key]) for key in keys if self.settings.get(key)}
        stated |= {"marlin"} if self.settings.get("is_marlin_format") else set()
        stated |= {"llm-awq"} & {_word(self.settings.get("backend"))}
        if self.method == "awq" and stated <= {"gemm"}:
            return "awq"
        if self.method == "gptq" and stated in (set(), {"gptq"}, {"gptq_v2"}):
            return stated.pop() if stated else "gptq"
        raise unsupported_scheme(what, f"{self.method!r} in the layout {' or '.join(map(repr, sorted(stated)))}")

    def compressed(self, module: str) -> Packing:
        if self.method not in (None, "compressed-tensors"):
            raise unsupported_scheme(repr(f"{module}weight_packed"), repr(self.method))
        values, ending = self.take_matrix(f"{module}weight_packed"), ("_packed", "")
        if values.dtype == "U8":
            scheme = "compressed_nvfp4" if f"{module}weight_global_scale" in self.tensors else "mxfp4"
            return self._fp4(scheme, values, module, "weight_global_scale")._replace(ending=ending)
        shape = tuple(self.numbers(f"{module}weight_shape"))
        if len(shape) != 2 or shape[0] != values.shape[0]:
            raise _misfit(values)
        stated = [each.get("num_bits") for each in self._schemes] or [4, 8]
        fitting = [bits for bits in range(1, 9) if bits in stated and -(-shape[1] * bits // 32) == values.shape[1]]
        if len(fitting) != 1:
            raise _misfit(values)
        return self._affine(Layout("compressed_packed", shape, bits=fitting[0]), values, module)._replace(ending=ending)

    def _affine(self, layout: Layout, values: Entry, module: str) -> Packing:
        scales, zeros = self.take(f"{module}weight_scale"), f"{module}weight_zero_point"
        whole = Entry((values.name, values.dtype, layout.shape, *values[3:]))  # type: ignore[call-arg, arg-type]
        if scaling.counts(whole.shape, scales.shape) is None:
            raise _misfit(values, scales)
        rows, columns = scaling.Tiling([(whole, scales)]).tile(whole, scales, self.config.blocks)
        parts = {"values": values, "scales": scales} | self.take_if_present(zeros=zeros, groups=f"{module}weight_g_idx")
        symmetric = {bool(each.get("symmetric", True)) for each in self._schemes}
        if symmetric == {False}:
            self.take(zeros)
        elif symmetric == {True}:  # early versions saved zero points that are all 0
            parts.pop("zeros", None)
        return Packing(layout._replace(block=(rows, columns)), parts)

    def _fp4(self, scheme: str, values: Entry, module: str, factor: str) -> Packing:
        scales, (rows, columns) = self.take_matrix(f"{module}weight_scale"), values.shape
        columns *= 2 if values.dtype == "U8" else 1
        if scheme != "comfy_nvfp4" and scales.shape != (rows, columns // (32 if scheme == "mxfp4" else 16)):
            raise _misfit(values, scales)
        parts = {"values": values, "scales": scales}
        parts |= {} if scheme == "mxfp4" else {"global_scale": self.take(module + factor)}
        return Packing(Layout(scheme, (rows, columns)), parts)

    def scaled(self, module: str) -> Packing | None:
        """None for plain scaled FP8, and where nothing says how the weight is laid out."""
        values, scales = self.tensors.get(f"{module}weight"), self.tensors[f"{module}weight_scale"]
        if values is None or len(values.shape) != 2:
            return None
        marker = self.config.layers.get(module.removesuffix("."), {})
        check_marker(repr(values.name), marker)
        marked = marker.get("format")
        if values.dtype in ("U8", "F4"):
            if marked == "nvfp4":
                return self._fp4("comfy_nvfp4", self.take(values.name), module, "weight_scale_2")
            if self.method != "modelopt" or scales.dtype not in ("U8", "F8_E8M0", "F8_E4M3"):
                return None
            scheme = "nvfp4" if f"{module}weight_scale_2" in self.tensors else "mxfp4"
            return self._fp4(scheme, self.take(values.name), module, "weight_scale_2")
        if values.dtype == "F8_E4M3" and scales.dtype in ("U8", "F8_E8M0"):
            schemes = {"compressed-tensors": "compressed", "modelopt": "scaled"}
            scheme = "comfy_mxfp8" if marked == "mxfp8" else schemes.get(self.method or "", "")
            if scheme in schemes.values() and scales.shape != (values.shape[0], values.shape[1] // 32):
                raise _misfit(values, scales)
            layout = Layout(scheme, values.shape, (1, 32))
            return Packing(layout, {"values": values, "scales": self.take(scales.name)}) if scheme else None
        if values.dtype == "I8" and self.method == "compressed-tensors":
            return self._affine(Layout("compressed", values.shape), values, module)
        if values.dtype == "I8" and self.method in (None, "modelopt") and marked in (None, "int8_tensorwise"):
            return self._affine(Layout("scaled", values.shape), values, module)
        return None

    def four_bits(self, name: str, kind: str) -> Packing:
        state_name = f"{name}.quant_state.bitsandbytes__{kind}"
        if self.tensors[state_name].dtype != "U8":
            raise _misfit(self.tensors[state_name])
        state = scaling.fields(scaling.parse_json(bytes(self.numbers(state_name)), repr(state_name)))
        parts = {"values": name, "scales": f"{name}.absmax", "levels": f"{name}.quant_map"}
        if "nested_offset" in state:
            parts |= {"nested_levels": f"{name}.nested_quant_map", "nested_scales": f"{name}.nested_absmax"}
        shape, block, nested = state.get("shape"), state.get("blocksize"), state.get("nested_blocksize", 0)
        offset = state.get("nested_offset", 0.0)
        is_valid = isinstance(shape, list) and len(shape) == 2 and type(offset) in (int, float)
        if not is_valid or not all(type(each) is int and 0 <= each < 1 << 31 for each in (*shape, block, nested)):  # type: ignore[misc]
            raise Error(f"{state_name!r} describes no matrix: {state!r:.200}. Quantise the model again.")
        rounding = _ROUNDINGS.get(str(state.get("dtype")))
        layout = Layout("bitsandbytes", tuple(shape), (0, block), 0, False, nested, offset, rounding)  # type: ignore[arg-type]
        return Packing(layout, {role: self.take(each) for role, each in parts.items()})

    def eight_bits(self, module: str) -> Packing:
        values, scales = self.take_matrix(f"{module}weight"), self.take(f"{module}SCB")
        if f"{module}weight_format" in self.tensors and self.numbers(f"{module}weight_format") != [0]:
            raise unsupported_scheme(repr(values.name), "bitsandbytes' layout for one kind of GPU")
        if (values.dtype, scales.dtype, scales.shape) != ("I8", "F32", values.shape[:1]):
            raise _misfit(values, scales)
        return Packing(Layout(_INT8_ROWS, values.shape), {"values": values, "scales": scales})


# The ending that marks each scheme, that of its values, and its recogniser.
_MARKS: dict[str, tuple[str, Callable[[_Finder, str], Packing | None]]] = {
    "_proj_blocks": ("_proj_blocks", _Finder.gpt_oss),
    "qweight": ("qweight", _Finder.gptq_or_awq),
    "weight_packed": ("weight_packed", _Finder.compressed),
    "weight_scale": ("weight", _Finder.scaled),
    ".quant_state.bitsandbytes__nf4": ("", functools.partial(_Finder.four_bits, kind="nf4")),
    ".quant_state.bitsandbytes__fp4": ("", functools.partial(_Finder.four_bits, kind="fp4")),
    "SCB": ("weight", _Finder.eight_bits),
}
_DESCRIPTIONS = ("weight_shape", "weight_format", "bitsandbytes__nf4", "bitsandbytes__fp4")


def find(
    checkpoint: Checkpoint, names: Collection[str], placed: Collection[str], config: Callable[[], scaling.QuantConfig]
) -> tuple[dict[str, Packing], set[str]]:
    """The packed weights among `names`, by the name of their values, and all the tensors that they account for."""
    endings, wanted = tuple(_MARKS), set(names)
    marks = [name for name in checkpoint.tensors if name.endswith(endings) and name not in placed]
    if not marks:
        return {}, set()
    finder = _Finder(checkpoint, config(), [name for name in checkpoint.tensors if name.endswith(_DESCRIPTIONS)])
    found = {}
    for name in marks:
        ending = next(filter(name.endswith, endings))
        (values, recognise), stem = _MARKS[ending], name.removesuffix(ending)
        is_whole_word = ending[0] in "._" or stem[-1:] in ("", ".")
        if is_whole_word and stem + values in wanted and (packing := recognise(finder, stem)):
            found[stem + values] = packing
    if found:
        check_settings(repr(next(iter(found))), finder.settings)
        _refuse_strays(checkpoint, found, {*finder.taken, *placed})
    checked = set()
    for name, (layout, parts, _) in found.items():
        kind = layout, *((role, part.dtype, part.shape) for role, part in parts.items())
        if layout.scheme != _INT8_ROWS and kind not in checked:
            checked.add(kind)
            stored = (Source(part).layout() for part in parts.values())
            empty = tuple(torch.empty(math.prod(shape), dtype=dtype, device="meta") for dtype, shape in stored)
            dequantize.check(name, layout, _parts(layout, tuple(parts), empty))
    return found, finder.taken


def _refuse_strays(checkpoint: Checkpoint, found: dict[str, Packing], known: set[str]) -> None:
    """Any other tensor of a quantised layer may change its result, as a smoothing scale or a low-rank term does."""
    modules = {name.rpartition(".")[0] for name, packing in found.items() if len(packing.layout.shape) == 2}
    is_awq = any(packing.layout.scheme == "awq" for packing in found.values())  # which may also scale an activation
    strays = []
    for name in checkpoint.tensors.keys() - known - found.keys():
        module, _, leaf = name.rpartition(".")
        is_smoothing = is_awq and leaf == "scales" and f"{module}.qweight" not in checkpoint.tensors
        if is_smoothing or (module in modules and leaf != "bias" and scale_kind(name) != "runtime"):
            strays.append(name)
    if strays:
        raise Error(
            f"the quantised weights would be wrong without {format_names(sorted(strays))}, which Tensorlift cannot "
            "apply. Use a checkpoint that was quantised without them."
        )


def _misfit(*entries: Entry) -> Error:
    parts = ", and ".join(f"{each.name!r} is {each.dtype} {list(each.shape)}" for each in entries)
    return Error(f"{parts}, which fits no layout of its scheme that Tensorlift knows. Use another checkpoint.")
