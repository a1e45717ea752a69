"""A transformers model's identity: a hash of all that its attention state depends on, taken anew at each call."""

import types
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch.nn.modules import module as nn_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils.generic import GeneralInterface

from ..._internal.kv import digest, fingerprint_in_place
from ..._internal.stream import Placeholder
from ..._internal.torch import torch_framework as _torch
from ._description import Description, OpaqueError, Origin, origin
from ._model import UnsupportedError

# These say where a model came from, or how it is trained, saved, compiled and sampled from.
_IRRELEVANT = frozenset(
    [
        *(name for name in vars(torch.nn.Module()) if "hook" in name),
        *("_commit_hash", "_name_or_path", "name_or_path", "generation_config", "warnings_issued"),
        *("_is_hf_initialized", "_output_capturing_hooks_installed", "_weight_conversions", "_is_param"),
        *("_compiled_call", "_last_compile_config", "dynamo_ctx"),
        "_hf_hook",
        "rope_deltas",  # see forget_image_positions
    ]
)
# Where the frameworks compute attention state, so that a patched function there changes it.
_COMPUTE_MODULES = tuple(
    f"transformers.{name}" for name in ("activations", "integrations.", "masking_utils", "models.")
)
# Constructors, whose effect shows in the attributes; and what transformers records on a class when any model uses it.
_IGNORED_MEMBERS = (
    *("__init__", "__setstate__", "_init_weights", "_load_pretrained_model"),
    *("_auto_class", "_can_set_attn_implementation_cached_value", "_can_set_experts_implementation_cached_value"),
)
_DEVICE_HOOKS = ("AlignDevicesHook", "CpuOffload", "ModelHook", "SequentialHook")


class UnreadableWeightsError(UnsupportedError):
    """Only `weights_id` can identify them."""


class Identity:
    def __init__(self, model: Any, weights_id: str | None) -> None:
        self._model, self._weights_id = model, weights_id
        self._streamed = WeakIdKeyDictionary()

    @torch.no_grad()
    def compute(self) -> bytes:
        """Raises UnsupportedError if the model has anything whose effect cannot be known."""
        modes = [mode for mode in _get_current_function_mode_stack() if type(mode) is not DeviceContext]  # type: ignore[no-untyped-call]
        if modes or _get_current_dispatch_mode_stack():
            raise UnsupportedError("a model under a TorchFunctionMode or TorchDispatchMode")
        if nn_module._global_forward_hooks or nn_module._global_forward_pre_hooks:
            raise UnsupportedError("a model under global forward hooks")
        found = _ModelDescription(self._weights_id is not None, self._streamed)
        try:
            found.add(self._model)
        except (OpaqueError, RecursionError) as error:
            raise UnsupportedError(f"a model that depends on what cannot be hashed ({error})") from error
        return digest(self._weights_id, repr(found.items), fingerprint_in_place(found.tensors))


class _ModelDescription(Description):
    """The values of `tensors` are left for the caller to hash, all at once."""

    counted = (*Description.counted, torch.nn.Module, torch.Tensor, torch.autocast, GeneralInterface)

    def __init__(self, weights_named: bool, streamed: WeakIdKeyDictionary) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []
        self._weights_named, self._streamed = weights_named, streamed
        self._offloaded: set[int] = set()

    def add_object(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, torch.nn.Module):
            self._add_module(value)
        elif issubclass(kind, torch.Tensor):
            self._add_tensor(value)
        elif kind in (dict, types.FunctionType):  # the most common, so tested early
            super().add_object(value)
        elif issubclass(kind, transformers.PretrainedConfig):
            self.add(kind)
            self.add_attributes(_relevant_attributes(value))
        elif issubclass(kind, GeneralInterface):  # the attention functions, by name
            self.add(dict(sorted(value.items())))
        elif kind.__module__ == "torch._ops":
            self.items.append(("operator", str(value)))
        elif kind.__module__.startswith("tensorlift._stream"):
            self.items.append(("streamer",))
        else:
            super().add_object(value)

    def reads_globals(self, function: types.FunctionType, module: str) -> bool:
        computes = module.startswith(_COMPUTE_MODULES) or function.__code__.co_name == "forward"
        return computes or super().reads_globals(function, module)

    def reads_all_members(self, kind: type) -> bool:
        return issubclass(kind, torch.nn.Module) or super().reads_all_members(kind)

    def members_of(self, kind: type) -> list[Mapping[str, Any]]:
        if issubclass(kind, torch.nn.Module):
            core = origin(kind.__module__) is Origin.CORE
            members = {name: each for name, each in vars(kind).items() if not (core and type(each) is classmethod)}
            return [{name: each for name, each in members.items() if name not in _IGNORED_MEMBERS}]
        generates = kind is transformers.GenerationMixin or kind.__module__ == "transformers.cache_utils"
        return [vars(kind)] if generates else super().members_of(kind)

    def _add_module(self, module: torch.nn.Module) -> None:
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if not all(map(_is_capture_hook, hooks)):
            raise UnsupportedError("a model with forward hooks")
        attributes = _relevant_attributes(module)
        if module.training and _has_dropout(module):
            raise UnsupportedError("a model with dropout in training mode")
        self.add(type(module))
        if hook := vars(module).get("_hf_hook"):
            self._add_accelerate_hook(module, hook)
        self.add_attributes(attributes)

    def _add_accelerate_hook(self, module: torch.nn.Module, hook: Any) -> None:
        """Offloaded weights are read as a forward pass would read them, one at a time."""
        if type(hook).__module__ != "accelerate.hooks" or type(hook).__name__ not in _DEVICE_HOOKS:
            raise UnsupportedError("a model with forward hooks")
        for inner in getattr(hook, "hooks", ()):
            self._add_accelerate_hook(module, inner)
        if getattr(hook, "offload", False):
            below = hook.place_submodules
            for name, tensor in (*module.named_parameters(recurse=below), *module.named_buffers(recurse=below)):
                if tensor.is_meta and _is_readable(values := hook.weights_map[name]):
                    self._offloaded.add(id(tensor))
                    self.items.append(("offloaded", name, fingerprint_in_place([values])))

    def _add_tensor(self, tensor: Any) -> None:
        self.items.append(("tensor", tensor.dtype, tuple(tensor.shape), tensor.device.type))
        if isinstance(tensor, Placeholder):  # the streamer refuses a file that has changed
            values = tensor.streamed
            if values.edited is not None or values not in self._streamed:
                self._streamed[values] = fingerprint_in_place([tensor.clone()])
            self.items.append(("streamed", self._streamed[values]))
            return
        if _is_readable(tensor):
            self.tensors.append(tensor)
        elif hasattr(tensor, "__tensor_flatten__"):
            names, context = tensor.__tensor_flatten__()
            self.add(([getattr(tensor, name) for name in names], context))
        elif tensor.is_quantized:
            self.add(tensor.dequantize())
        elif tensor.layout == torch.sparse_coo:
            self.add((tensor._indices(), tensor._values()))
        elif self._weights_named or id(tensor) in self._offloaded:
            return
        else:
            raise UnreadableWeightsError("weights that cannot be read, unless weights_id= names them")
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            self.add(type(tensor))
        self.add_attributes(_relevant_attributes(tensor))


def _relevant_attributes(owner: object) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(owner).items()
        if name not in _IRRELEVANT and not (type(value) is types.MethodType and _is_own_method(owner, name, value))
    }


def _is_own_method(owner: object, name: str, method: types.MethodType) -> bool:
    """Undoing a patch leaves such an attribute behind. PEFT's wrappers forward to the methods of their `model`."""
    source = owner if hasattr(type(owner), name) else vars(owner).get("_modules", {}).get("model")
    return method.__self__ is source and method.__func__ is getattr(type(source), name, None)


def _is_capture_hook(hook: object) -> bool:
    """transformers collects hidden states and attentions with hooks, and leaves them in place."""
    return isinstance(hook, types.FunctionType) and (
        hook.__globals__.get("__name__", "").startswith("transformers.") and hook.__name__ == "output_capturing_hook"
    )


def _has_dropout(module: torch.nn.Module) -> bool:
    rates = (value for name, value in vars(module).items() if name == "p" or "drop" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _is_readable(tensor: torch.Tensor) -> bool:
    try:
        _torch.dtype_of("a weight", tensor)
    except ValueError:
        return False
    return not tensor.is_quantized
