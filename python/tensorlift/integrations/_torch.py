"""PyTorch's `Module.to` and `Module.cuda`.

Both hand a conversion function to `Module._apply`. That still puts each result in its
place; only the results for plain CPU tensors come from the engine. Any other code gets PyTorch's own function.

This is imported in the middle of `import torch`, and every small module's move passes through it: keep it light.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ._patching.host import Host
from ._patching.probe import Probe, in_self_test

DEVICE_TYPE = "cuda"

# Below this, PyTorch's own copies end before the engine's would.
MIN_BYTES = 32 << 20

_TO, _CUDA = "Module.to.<locals>.convert", "Module.cuda.<locals>.<lambda>"
_OPTIONS = {_TO: ("convert_to_format", "device", "dtype", "non_blocking"), _CUDA: ("device",)}


def install(host: Host, module: ModuleType) -> None:
    if host.has_hooks("Module.to", {f"{module.__name__}:Module._apply": "fn recurse"}):
        probe = functools.cache(lambda device: Probe(host, f"Module.to({device!r})", "module_to", device))
        host.wrap_method(module.Module, "_apply", lambda apply: _patch_apply(host, probe, apply))


def _patch_apply(host: Host, probe: Callable[[str], Probe], apply: Callable[..., Any]) -> Callable[..., Any]:
    def collect(module: Any, fn: Any, modules: list[Any]) -> None:
        """Lists modules in `_apply`'s order. An override may do anything, so all before it are converted first."""
        for child in module.children() if module._modules else ():
            if getattr(type(child), "_apply", None) is _apply and "_apply" not in child.__dict__:
                collect(child, fn, modules)
            else:
                convert(modules, fn)
                modules.clear()
                child._apply(fn)
        if module._parameters or module._buffers:  # leaving the others out pays for the patch
            modules.append(module)

    def convert(modules: list[Any], fn: Any) -> None:
        if _is_for_engine(modules, fn):
            from ._patching.upload import Upload

            with Upload(modules, fn, _options(fn), probe) as upload:
                for module in modules:
                    apply(module, upload.convert, False)
        else:
            for module in modules:
                apply(module, fn, False)

    @functools.wraps(apply)
    def _apply(self: Any, fn: Any, recurse: bool = True) -> Any:
        if torch.compiler.is_compiling() or getattr(fn, "__qualname__", "") not in _OPTIONS or not host.active:
            return apply(self, fn, recurse)
        if recurse and self._modules:
            modules: list[Any] = []
            collect(self, fn, modules)
            convert(modules, fn)
        elif self._parameters or self._buffers:
            convert([self], fn)
        return self

    return _apply


def _is_for_engine(modules: list[Any], fn: Any) -> bool:
    size, plain = 0, (torch.nn.Parameter, torch.Tensor)
    for module in modules:
        for table in (module._parameters, module._buffers):
            for tensor in table.values():
                if type(tensor) in plain and tensor.is_cpu:
                    size += tensor.numel() * tensor.itemsize
    if (size < MIN_BYTES and not in_self_test()) or fn.__code__.co_freevars != _OPTIONS[fn.__qualname__]:
        return False
    return fn.__qualname__ == _CUDA or getattr(_options(fn)["device"], "type", None) == DEVICE_TYPE


def _options(fn: Any) -> dict[str, Any]:
    return {name: cell.cell_contents for name, cell in zip(fn.__code__.co_freevars, fn.__closure__, strict=True)}
