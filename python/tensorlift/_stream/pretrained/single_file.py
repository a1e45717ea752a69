"""Has diffusers' own `from_single_file` build a model or a pipeline around lazy tensors."""

import os
import urllib.parse
from typing import Any

import torch

from ..._core.checkpoint import Checkpoint
from ..._io import matching as _matching
from ..._native import Error
from ..transforms import lazy
from . import build_diffusers
from .repository import Options

_ENDINGS = (".safetensors", ".sft", ".gguf", ".tlpack", ".index.json", ".ckpt", ".pt", ".pth", ".bin")


class _LazyFile(dict[str, torch.Tensor]):
    """A pipeline takes only the path of a file that exists, but its reader passes a dict on as it is."""

    def __init__(self, tensors: dict[str, torch.Tensor], metadata: dict[str, Any]) -> None:
        super().__init__(tensors)
        self.metadata = metadata

    def __fspath__(self) -> str:
        return torch.__file__

    def __repr__(self) -> str:
        return f"<{len(self)} lazy tensors>"  # a tensor's own would read it


def is_file(name: str) -> bool:
    if "://" in name:
        return urllib.parse.urlsplit(name).path.lower().endswith(_ENDINGS)
    return os.path.isfile(name)


def is_gguf(name: str) -> bool:
    """Ollama's blobs have no extension."""
    if "://" in name or not os.path.isfile(name):
        return is_file(name) and urllib.parse.urlsplit(name).path.lower().endswith(".gguf")
    with open(name, "rb") as file:
        return file.read(4) == b"GGUF" or name.lower().endswith(".gguf")


def build(checkpoint: Checkpoint, options: Options) -> Any:
    """A component that the file lacks is loaded from the configuration's folder, as diffusers does it."""
    model_class, dtype = options.model_class, build_diffusers.checked_dtype(options.dtype)
    arguments = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in options.arguments.items()
    }
    if arguments.pop("low_cpu_mem_usage", True) is not True:
        raise TypeError("low_cpu_mem_usage=False would read every weight into RAM. Leave it out.")
    metadata = (checkpoint.metadata() or {}) if checkpoint.format == "safetensors" else {}
    file = _LazyFile(lazy.state_dict(checkpoint, options.rename), metadata)
    try:
        built = model_class.from_single_file(file, **build_diffusers.dtype_argument(dtype), **arguments)
    except (KeyError, NotImplementedError) as error:
        if isinstance(error, NotImplementedError) and "meta tensor" not in str(error):
            raise
        which = f", such as {error}" if isinstance(error, KeyError) else ""
        raise Error(
            f"the file lacks weights that {model_class.__name__} needs{which}. Check model_class= and config=."
        ) from error
    for name, model in models_of(built).items():
        if name not in arguments:
            vars(model).pop("hf_device_map", None)  # it says "cpu"
            slots = _matching.slots_of(model).items()
            options.names.check([f"{name}.{key}".lstrip(".") for key, slot in slots if slot.tensor.is_meta], [])
    return built


def models_of(built: Any) -> dict[str, torch.nn.Module]:
    """A pipeline's by their names, or a model alone."""
    parts = {"": built} if isinstance(built, torch.nn.Module) else built.components
    return {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}


def is_lazy(model: torch.nn.Module) -> bool:
    return any(isinstance(each, lazy.LazyTensor) for each in model.parameters())
