"""The custom code that a module runs in `load_state_dict`, and a state dict for it that is read on demand."""

import collections
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.modules import batchnorm, instancenorm

from .._core import torch_framework as _torch
from .._core.torch_private import tree_flatten
from .._native import Entry, Error
from . import dtensors

# The norms' own methods only deal with the running statistics of old checkpoints.
_STOCK = [each._load_from_state_dict for each in (torch.nn.Module, batchnorm._NormBase, instancenorm._InstanceNorm)]

# FSDP2's hooks reshard, which `load_into` does first, and adopt new parameters. Activation checkpointing's adds the
# wrapper's level to the names, as `inner_name` does.
_FSDP = "torch.distributed.fsdp._fully_shard."
_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_INNER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def inner_name(module: torch.nn.Module) -> str | None:
    """The child of a wrapper whose level a checkpoint's names may lack: torch.compile's, or checkpointing's."""
    return next((name for name in _INNER_NAMES if name in module._modules), None)


def _custom(hooks: Iterable[Any]) -> list[Any]:
    origins = ((hook, str(getattr(hook, "__module__", ""))) for hook in hooks)
    return [hook for hook, origin in origins if not origin.startswith((_FSDP, _CHECKPOINTING))]


def pre_hooks(module: torch.nn.Module) -> list[Any]:
    return _custom(module._load_state_dict_pre_hooks.values())


def post_hooks(module: torch.nn.Module) -> list[Any]:
    return _custom(module._load_state_dict_post_hooks.values())


def overrides_load(model: torch.nn.Module) -> bool:
    """It counts only for the model as a whole: PyTorch calls no child's `load_state_dict`."""
    return getattr(model.load_state_dict, "__func__", None) is not torch.nn.Module.load_state_dict


def custom_loading(module: torch.nn.Module) -> str | None:
    """What decides the values of a module's tensors, other than a plain copy and its hooks."""
    if getattr(module._load_from_state_dict, "__func__", None) not in _STOCK:
        return "its own _load_from_state_dict"
    if type(module).set_extra_state is not torch.nn.Module.set_extra_state:
        return "extra state"
    return _custom_tensor(module)


def _custom_tensor(module: torch.nn.Module) -> str | None:
    buffers = (each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set)
    tensors = (each for each in (*module._parameters.values(), *buffers) if each is not None)
    return next((f"a {type(each).__name__}" for each in tensors if _overrides_copy(each)), None)


def sees_values(module: torch.nn.Module) -> bool:
    return bool(pre_hooks(module) or custom_loading(module))


def is_hooked(model: torch.nn.Module) -> bool:
    """Whether `load_state_dict` would do more than copy each tensor to the place of its name."""
    return overrides_load(model) or any(sees_values(each) or post_hooks(each) for each in model.modules())


def _overrides_copy(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    if kind in (torch.Tensor, torch.nn.Parameter) or dtensors.is_sharded(tensor):
        return False
    if kind.__module__.startswith("tensorlift."):  # a streamed weight, which `_matching` refuses
        return False
    added = [vars(each) for each in kind.__mro__ if each not in torch.nn.Parameter.__mro__]
    methods = ("__torch_function__", "copy_", "module_load")
    return _torch.is_wrapper(tensor) or any(name in names for names in added for name in methods)


class LazyState(collections.OrderedDict[str, Any]):
    """A state dict that holds an `Entry` in place of each tensor until its value is accessed."""

    read: Callable[[list[Entry]], list[torch.Tensor]]

    @classmethod
    def of(cls, items: Iterable[tuple[str, Any]], read: Callable[[list[Entry]], list[torch.Tensor]]) -> "LazyState":
        state = cls(items)
        state.read = read
        return state

    def raw(self, key: str) -> Any:
        return super().__getitem__(key)

    def fetch(self, keys: Iterable[str]) -> None:
        """In one transfer."""
        unread = {key: value for key in keys if isinstance(value := self.raw(key), Entry)}
        if unread:
            self.update(zip(unread, self.read(list(unread.values())), strict=True))

    def __getitem__(self, key: str) -> Any:
        self.fetch([key])
        return self.raw(key)

    # OrderedDict's own methods would hand out the entries.
    def get(self, key: str, default: Any = None) -> Any:
        self.fetch(self.keys() & {key})
        return super().get(key, default)

    def pop(self, key: str, *args: Any, **kwargs: Any) -> Any:
        self.fetch(self.keys() & {key})
        return super().pop(key, *args, **kwargs)

    def popitem(self, last: bool = True) -> tuple[str, Any]:
        key, value = super().popitem(last)
        return key, self.read([value])[0] if isinstance(value, Entry) else value

    def items(self) -> Any:
        self.fetch(self)
        return super().items()

    def values(self) -> Any:
        self.fetch(self)
        return super().values()

    def __reduce__(self) -> Any:
        return collections.OrderedDict, (list(self.items()),)


def call_load(model: torch.nn.Module, state: dict[str, Any], strict: bool) -> tuple[list[str], list[str]]:
    """The model's own `load_state_dict`, which may not take `strict`. Returns the missing and the unexpected names."""
    parameters = inspect.signature(model.load_state_dict).parameters.values()
    takes_strict = any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)
    result = model.load_state_dict(state, **({"strict": strict} if takes_strict else {}))
    return list(getattr(result, "missing_keys", ())), list(getattr(result, "unexpected_keys", ()))


def has_overrides(model: torch.nn.Module) -> bool:
    return overrides_load(model) or any(custom_loading(each) and not _is_frozen_norm(each) for each in model.modules())


def refuse_for_streaming(model: torch.nn.Module) -> None:
    for path, module in model.named_modules(remove_duplicate=False):
        if post_hooks(module) and overrides_load(model):  # they would run in another order
            raise not_streamable(path, "a post-hook as well as the model's own load_state_dict")
        if kind := _custom_tensor(module):
            raise not_streamable(path, kind)


def refuse_kept_tensors(model: torch.nn.Module, lazy: type) -> None:
    for path, module in model.named_modules():
        attributes = {name: each for name, each in vars(module).items() if name not in ("_parameters", "_buffers")}
        if any(isinstance(value, lazy) for value in tree_flatten(attributes)[0]):
            raise not_streamable(path, "a loader that keeps a stored tensor")


def not_streamable(path: str, cause: str) -> Error:
    return Error(
        f"{repr(path) if path else 'the model'} has {cause}, which streaming would pass over. Use load_into, "
        "or stream a model without it from a checkpoint of the loaded model's state."
    )


def _is_frozen_norm(module: torch.nn.Module) -> bool:
    """The method of these only drops num_batches_tracked."""
    kind = type(module)
    return kind.__name__.endswith("FrozenBatchNorm2d") and kind.__module__.startswith(("transformers.", "torchvision."))


def record_pre_hooks(model: torch.nn.Module, state: dict[str, torch.Tensor], lazy: type) -> None:
    """Runs them in `load_state_dict`'s order on tensors of the class `lazy`, which record what is done to them."""
    for path, module in model.named_modules(remove_duplicate=False):
        if not (hooks := pre_hooks(module)):
            continue
        prefix = f"{path}.".lstrip(".")
        own = {name: state.pop(name) for name in list(state) if name.startswith(prefix)}
        errors: list[str] = []
        for hook in hooks:
            hook(own, prefix, {}, True, [], [], errors)
        if errors:
            raise Error(f"the checkpoint does not fit the model. {' '.join(errors)}")
        tables = (table for each in module.modules() for table in (vars(each), each._parameters, each._buffers))
        if any(isinstance(value, lazy) for table in tables for value in table.values()):
            raise not_streamable(path, "a load_state_dict pre-hook that keeps a stored tensor")
        state.update((name, value) for name, value in own.items() if name.startswith(prefix))
