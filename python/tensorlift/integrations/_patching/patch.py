"""`patch` and `unpatch`."""

import importlib
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from ..._internal import log
from .host import Host

# The module whose import means that a host is about to load weights, that host, and its integration.
_INTEGRATIONS = {
    "safetensors": ("safetensors", "_safetensors"),
    "transformers.modeling_utils": ("transformers", "_transformers"),
    "diffusers.models.modeling_utils": ("diffusers", "_diffusers"),
    "diffusers.loaders.single_file_model": ("diffusers", "_diffusers"),
    "torch.nn.modules.module": ("torch", "_torch"),
    "comfy.sd": ("comfyui", "comfyui"),
    "server": ("comfyui", "comfyui"),
    "torch.serialization": ("torch", "_torch_load"),
}

_patched: dict[str, Host] = {}


def patch() -> None:
    """From now on safetensors, transformers, diffusers and ComfyUI load through Tensorlift, with the same results.

    PyTorch's `Module.to` and `Module.cuda` move large modules to a GPU through it too.
    It imports none of them, and works before or after they are imported. A second call changes nothing.
    """
    if _import_hook in sys.meta_path:
        return
    sys.meta_path.insert(0, _import_hook)
    for name in _INTEGRATIONS:
        if name in sys.modules:
            _apply(importlib.import_module(name))  # waits for a thread that is still importing it


def unpatch() -> None:
    """Gives each host its own loader back. Files that are open stay usable."""
    if _import_hook in sys.meta_path:
        sys.meta_path.remove(_import_hook)
    while _patched:
        _patched.popitem()[1].restore()


def _apply(module: ModuleType) -> None:
    name = module.__name__
    if name in _patched:  # reloaded, or imported afresh
        _patched.pop(name).restore()
    host, integration = _INTEGRATIONS[name]
    _patched[name] = Host(host)
    try:
        importlib.import_module(f"..{integration}", __package__).install(_patched[name], module)
    except Exception as error:  # it would end the program's own import
        _patched[name].restore()
        log(f"Tensorlift cannot patch {host}, and leaves its loader alone: {error!r}")


class _ImportHook:
    """An import finder that finds nothing itself, but has the modules above patched once they have run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _INTEGRATIONS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if _import_hook in sys.meta_path:
            _apply(module)


_import_hook = _ImportHook()
