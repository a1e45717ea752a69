"""A state dict whose large tensors are still in the file, from which ComfyUI's own code builds a model.

ComfyUI then makes every choice as usual: the architecture, the names, the dtypes and the quantised layers.
"""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from ... import Error
from ..._internal import Checkpoint
from ..._internal.stream import LazyTensor, Plan, StoredWeight, load_all
from . import _gguf

# Smaller tensors are loaded at once. They are 1% of a large model, and ComfyUI reads or resizes some of them itself.
_MIN_ELEMENTS = 1 << 20

_aten = torch.ops.aten
_CASTS = {_aten.to, _aten._to_copy}
_COPIES = {_aten.alias, _aten.clone}
_VIEWS = {_aten.contiguous, _aten.permute, _aten.reshape, _aten.select, _aten.slice}
_VIEWS |= {_aten.squeeze, _aten.t, _aten.transpose, _aten.unsqueeze, _aten.view}
_SPLITS = {_aten.chunk, _aten.split}

building: weakref.WeakSet[Checkpoint] = weakref.WeakSet()
"""The checkpoints whose models are being built. Later, an operation reads the values, since its caller wants them."""


class _Weight(StoredWeight):
    @property
    def dtype(self) -> torch.dtype:
        """Quantised blocks appear as bfloat16, which leaves ComfyUI free to pick the model's best dtype."""
        return torch.bfloat16 if self.is_blocks else super().dtype

    def plan(self, dtype: torch.dtype) -> Plan:
        """Only narrowing from F32 happens during the transfer, so that no weight grows before it is used."""
        narrows = self.entry.convertible and self.entry.dtype == "F32"
        if dtype == self.dtype or ((narrows or self.is_blocks) and dtype.itemsize > 1):
            return super().plan(dtype)
        sources, compute = super().plan(self.dtype)
        return sources, lambda data: (compute(data) if compute else data).to(dtype)


class FileTensor(LazyTensor):
    """Records only casts, views and joins. Any other operation reads the values from the file."""

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kind, kwargs = args[0], operation.overloadpacket, kwargs or {}
        if isinstance(first, FileTensor):
            if cls.mutates(operation):
                name = first.leaf.stored.entry.name
                raise NotImplementedError(f"{name!r} is streamed, and cannot be changed in place")
            records = first.leaf.checkpoint in building
            if kind is _aten.detach or (records and kind in _COPIES):
                return first.cast(first.dtype)
            if records and kind in _CASTS:
                sample = operation(torch.empty(0, dtype=first.dtype), *args[1:], **kwargs)
                if sample.is_cpu:
                    return first.cast(sample.dtype)
            if records and kind in _VIEWS:
                view = cls.record(operation, args, kwargs)
                return view if view.is_contiguous() else cls.record(_aten.contiguous.default, [view], {})
            if records and kind in _SPLITS and first.is_contiguous() and not any(args[2:]) and not kwargs:
                return cls.record(operation, args, kwargs)  # by rows, so each part is contiguous
        elif operation is _aten.cat.default:
            files = {part.leaf.checkpoint for part in first if isinstance(part, FileTensor)}
            if len(files) == 1 and files.pop() in building:
                return cls.record(operation, args, kwargs)
        return cls.run(operation, args, kwargs)


def fill_outline(checkpoint: Checkpoint, outline: dict[str, Any]) -> dict[str, Any]:
    """`outline` is what ComfyUI makes of a pickle on the meta device: the whole, or one dictionary in it."""
    names = [name for name, each in outline.items() if isinstance(each, torch.Tensor)]
    stored = checkpoint.tensors.keys()
    prefixes = ("state_dict.", "", next(iter(stored), "").removesuffix(names[0])) if names else ()
    prefix = next((each for each in prefixes if all(each + name in stored for name in names)), None)
    if prefix is None:
        raise Error(f"{checkpoint.files[0]!r} holds no plain state dict. Load it with ComfyUI's own node.")
    tensors = state_dict(checkpoint, {}, [prefix + name for name in names])
    return {name: tensors.get(f"{prefix}{name}", each) for name, each in outline.items()}


def state_dict(
    checkpoint: Checkpoint, metadata: dict[str, Any], names: Iterable[str] | None = None
) -> dict[str, torch.Tensor]:
    """In the order of safetensors' `keys`."""
    tensors: dict[str, Any] = {}
    small, shapes = {}, _gguf.shapes(checkpoint, metadata)
    for name in sorted(checkpoint.tensors if names is None else names):
        entry = checkpoint.tensors[name]
        weight = _Weight(entry, _Weight.true_shape(entry, metadata, shapes.get(name, entry.shape)))
        plan = weight.plan(torch.float32 if weight.is_blocks else weight.dtype)  # refuses an unknown ggml type
        if len(weight.shape) < 2 or math.prod(weight.shape) < _MIN_ELEMENTS:
            tensors[name], small[name] = None, plan
        else:
            tensors[name] = FileTensor.of(checkpoint, weight)
    building.add(checkpoint)
    return tensors | dict(zip(small, load_all(checkpoint, list(small.values())), strict=True))


def read_all(checkpoint: Checkpoint, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Replaces the lazy tensors with real ones, in one transfer."""
    plans = {name: tensor.plan() for name, tensor in tensors.items() if isinstance(tensor, FileTensor)}
    return tensors | dict(zip(plans, load_all(checkpoint, list(plans.values())), strict=True))


def is_t5_embedding(key: str, module: torch.nn.Module, table: FileTensor) -> bool:
    """umT5's takes 2 GB, and a prompt needs few of its rows. A model without an output layer also multiplies by it."""
    as_stored = table.node is table.leaf and table.shape == table.leaf.stored.entry.shape
    is_untied = key.endswith(".embed_tokens.weight") and "output.weight" in table.leaf.checkpoint.tensors  # in GGUF
    return (key.endswith(".shared.weight") or is_untied) and isinstance(module, torch.nn.Embedding) and as_stored


def read_rows_on_demand(module: torch.nn.Module, table: FileTensor) -> None:
    """For each call the module gets a table of the rows in use, unless a LoRA has given it a whole one."""
    module._parameters["weight"] = torch.nn.Parameter(table, requires_grad=False)
    saved: list[Any] = []

    def narrow(module: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not isinstance(module.weight, FileTensor):
            return arguments
        tokens, places = arguments[0].cpu().unique(return_inverse=True)  # a GPU would first load its kernels
        rows = table.read_rows(tokens.tolist()).to(arguments[0].device)
        saved.append(module.weight)
        module._parameters["weight"] = torch.nn.Parameter(rows, requires_grad=False)
        return places.to(rows.device), *arguments[1:]

    def restore(module: torch.nn.Module, arguments: object, result: object) -> None:
        if saved:
            module._parameters["weight"] = saved.pop()

    module.register_forward_pre_hook(narrow)
    module.register_forward_hook(restore, always_call=True)
