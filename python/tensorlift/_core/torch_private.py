"""Every private PyTorch function that streaming and lazy tensors use: check these first in a new PyTorch.

Most are aliases, since a wrapper would add a frame that torch.compile traces and Ctrl-C can interrupt.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C

make_subclass = torch.Tensor._make_subclass
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
tensor_data = _C.TensorBase.data
no_torch_function = _C._disabled_torch_function_impl
DisableTorchFunction = _C.DisableTorchFunctionSubclass
DisableTorchDispatch = _C._DisableTorchDispatch
IncompatibleKeys = torch.nn.modules.module._IncompatibleKeys
tree_flatten, tree_map_only = _pytree.tree_flatten, _pytree.tree_map_only

version_of = operator.attrgetter("_version")
schema_of = operator.attrgetter("_schema")
storage_id = operator.attrgetter("_cdata")
storage_use_count = _C._storage_Use_Count
raw_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", int
)  # in a tenth of the time; not on the CPU
has_storage, is_alias_of = _C._has_storage, _C._is_alias_of

push_saved_tensors_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensors_hooks = _C._autograd._pop_saved_tensors_default_hooks
top_saved_tensors_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
count_dispatch_modes = _C._len_torch_dispatch_stack
without_dispatch_modes: Callable[[], Any] = _python_dispatch._disable_current_modes
module_call_code = torch.nn.Module._wrapped_call_impl.__code__
compiler_callback = getattr(_C._dynamo.eval_frame, "get_eval_frame_callback", bool)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    every = torch.nn.modules.module
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or every._global_forward_hooks or every._global_forward_pre_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    """On the module or on its own parameters."""
    every = torch.nn.modules.module
    own = module._backward_hooks or module._backward_pre_hooks
    on_weights = any(each._backward_hooks for each in module.parameters(False) if each.requires_grad)
    return bool(own or on_weights or every._global_backward_hooks or every._global_backward_pre_hooks)


def caches_parametrizations() -> bool:
    return bool(torch.nn.utils.parametrize._cache_enabled)


def is_compiled(module: torch.nn.Module) -> bool:
    own = vars(module)
    is_wrapped = "_orig_mod" in own["_modules"] or bool(own.get("_compiled_call_impl"))
    return is_wrapped or hasattr(own.get("forward"), "_torchdynamo_orig_callable")
