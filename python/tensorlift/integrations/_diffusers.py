"""diffusers' `from_pretrained` and `from_single_file`.

diffusers maps a whole file, renames and converts the tensors, and then copies each to its place in
`load_model_dict_into_meta`. Mapping reads nothing, so it goes ahead as usual; each tensor that reaches that function
untouched is swapped there for one that the engine has loaded, already on its device and in its dtype.
"""

import contextvars
import functools
import inspect
import math
import os
import pathlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .. import Error
from .._internal import Reader, Request
from .._internal.torch import torch_framework as _torch
from ._patching import fallback as _fallback
from ._patching import packed as _packed
from ._patching import pickles as _pickles
from ._patching.fallback import FallbackQueue, fallbacks
from ._patching.handle import open_original, ordered_names, read_file
from ._patching.host import Host
from ._patching.pickles import Origin
from ._patching.probe import Probe

_UTILITIES = "diffusers.models.model_loading_utils"
_STEM = "diffusion_pytorch_model"
_FINDERS = {
    "_fetch_index_file": "pretrained_model_name_or_path subfolder use_safetensors variant",
    "_get_model_file": "pretrained_model_name_or_path weights_name subfolder",
}
_HOOKS = {
    "load_state_dict": "checkpoint_file disable_mmap map_location",
    "_load_shard_file": "low_cpu_mem_usage",
    "_determine_param_device": "param_name device_map",
    "load_model_dict_into_meta": "model state_dict dtype keep_in_fp32_modules device_map",
}


class _Scope(NamedTuple):
    """A call of diffusers' own, during which no one else can reach the mapped tensors."""

    origins: dict[int, Origin]  # by id
    only_renames: bool  # no value is looked at before the swap
    probe: Probe
    may_leave_cpu: bool = False
    quantises: bool = False


_scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("scope", default=None)


def install(host: Host, module: ModuleType) -> None:
    is_single_file = module.__name__.endswith("single_file_model")
    feature = "from_single_file" if is_single_file else "from_pretrained"
    owner = "FromOriginalModelMixin" if is_single_file else "ModelMixin"
    hooks = {f"{_UTILITIES}:{name}": parameters for name, parameters in _HOOKS.items()}
    if not host.has_hooks(feature, hooks | {f"{module.__name__}:{owner}.{feature}": ""}):
        return
    probe = Probe(host, feature, f"diffusers_{feature}", "dtype" if host.version >= (0, 43) else "torch_dtype")
    scoped = functools.partial(_scoped, probe=probe, only_renames=not is_single_file)
    host.wrap_method(getattr(module, owner), feature, scoped)
    if not is_single_file:
        utilities: Any = sys.modules[_UTILITIES]
        host.replace_everywhere(utilities._load_shard_file, scoped(utilities._load_shard_file))
        host.replace_everywhere(utilities.load_state_dict, _patch_load_state_dict(host, probe, utilities))
        host.replace_everywhere(utilities.load_model_dict_into_meta, _patch_fill(utilities))
        finders = {f"{module.__name__}:{name}": parameters for name, parameters in _FINDERS.items()}
        if host.has_hooks("from_pretrained for .tlpack", finders):
            host.replace(module, "_fetch_index_file", _patch_find_index(module._fetch_index_file))
            host.replace(module, "_get_model_file", _patch_find_file(module._get_model_file))


def _patch_find_index(find: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(find)

    @functools.wraps(find)
    def _fetch_index_file(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        path = _packed.find(given["pretrained_model_name_or_path"], given["subfolder"], _STEM, given["variant"])
        if not path or _packed.is_packed(path) or not given["use_safetensors"]:
            return find(*args, **kwargs)
        _packed.check_shards(path)
        return pathlib.Path(path)

    return _fetch_index_file


def _patch_find_file(find: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(find)
    def _get_model_file(pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        try:
            return find(pretrained_model_name_or_path, **kwargs)
        except OSError:
            stem, *variant, ending = kwargs["weights_name"].split(".")
            path = _packed.find(pretrained_model_name_or_path, kwargs.get("subfolder"), stem, ".".join(variant))
            if ending != "safetensors" or not _packed.is_packed(path):
                raise
            return path

    return _get_model_file


def _scoped(function: Callable[..., Any], probe: Probe, only_renames: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        outer = _scope.get()
        swaps = kwargs.get("low_cpu_mem_usage", sys.modules["diffusers.utils"].is_accelerate_available())
        # A shard's own scope starts from what its model has mapped, and releases the shard afterwards.
        origins = dict(outer.origins) if outer else {}
        places = any(kwargs.get(name) is not None for name in ("device_map", "device"))
        quantises = kwargs.get("hf_quantizer") is not None
        token = _scope.set(_Scope(origins, only_renames, probe, places, quantises) if swaps else None)
        try:
            return function(*args, **kwargs)
        finally:
            _scope.reset(token)

    return scoped


def _patch_load_state_dict(host: Host, probe: Probe, utilities: Any) -> Callable[..., Any]:
    load = utilities.load_state_dict
    signature = inspect.signature(load)
    # From 0.44 a state dict carries its file's metadata, which holds a LoRA's strength and a quantiser's settings.
    with_metadata = getattr(utilities, "_TorchStateDict", lambda tensors, metadata: tensors)

    def patched(given: dict[str, Any]) -> Any:
        path, scope = given["checkpoint_file"], _scope.get()
        is_safetensors = isinstance(path, str | os.PathLike) and str(path).endswith(".safetensors")
        if given.get("map_location", "cpu") != "cpu" or given.get("dduf_entries"):
            return None
        if isinstance(path, str) and not path.endswith((".safetensors", ".gguf")):
            return _load_pickle(load, given, scope)
        reader = is_safetensors and _fallback.open_file(path)
        if not reader:
            return None
        may_map = not given.get("disable_mmap") and not _fallback.mapping_is_disabled()
        swaps = may_map and scope and (scope.only_renames or not reader.checkpoint.remote)
        if may_map and not swaps and not reader.checkpoint.remote:
            return None
        if not _fallback.passes(scope.probe if scope else probe):
            return None
        tensors = _map(reader, scope) if scope and swaps else read_file(reader, may_map=not given.get("disable_mmap"))
        return with_metadata(tensors, metadata=reader.checkpoint.metadata() or {})

    @functools.wraps(load)
    def load_state_dict(*args: Any, **kwargs: Any) -> Any:
        original = functools.partial(load, *args, **kwargs)
        if not host.active:
            return original()
        source = args[0] if args else kwargs.get("checkpoint_file")
        if _packed.is_packed(source):
            reader = _packed.open_file(source)
            tensors = _load_packed(reader, signature.bind(*args, **kwargs).arguments)
            return with_metadata(tensors, metadata=reader.checkpoint.metadata() or {})
        if isinstance(source, dict) and (scope := _scope.get()) and scope.quantises:
            source.update(_read_placeholders(scope, source))
        state = _fallback.with_fallback(lambda: patched(signature.bind(*args, **kwargs).arguments), original)
        return original() if state is None else state

    return load_state_dict


class _PackedOrigin(Origin):
    """A .tlpack cannot be mapped, so its tensor is a placeholder on the meta device, and must be swapped."""

    def mapped(self) -> torch.Tensor:
        if self._count_writes() != self._version:
            raise Error(f"the model edits {self.name!r} while it loads from .tlpack. Pass disable_mmap=True.")
        return self.reader.read(Request(self.name, "cpu"), "pt")  # type: ignore[no-any-return]


def _load_packed(reader: Reader, given: dict[str, Any]) -> dict[str, torch.Tensor]:
    """With a device map each tensor goes straight to its place. Otherwise the file is read into RAM."""
    scope, device = None if given.get("disable_mmap") else _scope.get(), given.get("map_location", "cpu")
    swaps = scope and scope.only_renames and scope.may_leave_cpu and not scope.quantises and device == "cpu"
    is_plain = all(_fallback.is_supported(entry) or not entry.bytes for entry in reader.checkpoint.tensors.values())
    if not (scope and swaps and is_plain and _fallback.passes(scope.probe)):
        return _packed.read(reader, device)
    with torch.inference_mode(False):  # where writes are counted
        tensors = _packed.read(reader, "meta")
    scope.origins.update({id(each): _PackedOrigin(each, reader, name, True) for name, each in tensors.items()})
    return tensors


def _read_placeholders(scope: _Scope, state: dict[str, Any]) -> dict[str, torch.Tensor]:
    """A quantiser looks at values before the swap."""
    origins = {name: scope.origins.get(id(each)) for name, each in state.items()}
    return {name: origin.mapped() for name, origin in origins.items() if isinstance(origin, _PackedOrigin)}


def _load_pickle(load: Callable[..., Any], given: dict[str, Any], scope: _Scope | None) -> Any:
    """By diffusers' own function. Where that does not map the file, the patched `torch.load` reads it."""
    path = given["checkpoint_file"]
    if given.get("disable_mmap"):
        return None
    remote = _pickles.is_remote(path)
    if _fallback.mapping_is_disabled() or (remote and not (scope and scope.only_renames)):
        return load(**given | {"disable_mmap": True})
    reader = _pickles.open_file(path) if scope and (remote or scope.may_leave_cpu) else None
    if not scope or not reader or not _fallback.passes(scope.probe):
        return None
    with torch.inference_mode(False):  # where writes are counted
        state = load(**given)
    scope.origins.update(_pickles.origins(reader, state, remote))
    return state


def _map(reader: Reader, scope: _Scope) -> dict[str, torch.Tensor]:
    """safetensors reads a byte of each tensor it maps, a round trip on a volume, so it maps only the unusual ones."""
    file = torch.UntypedStorage.from_file(reader.source, False, os.path.getsize(reader.source))
    handle = open_original(reader)

    def view(name: str) -> torch.Tensor:
        entry = reader.checkpoint.tensors[name]
        dtype = _torch.dtypes().get(entry.dtype)
        if not dtype or entry.offset % dtype.itemsize or not 0 < entry.bytes == math.prod(entry.shape) * dtype.itemsize:
            return handle.get_tensor(name)  # type: ignore[no-any-return]
        stored = file[entry.offset : entry.offset + entry.bytes]
        return torch.empty(0, dtype=dtype, device="cpu").set_(stored).view(entry.shape)

    with torch.inference_mode(False):  # where writes are counted
        tensors = {name: view(name) for name in ordered_names(handle)}
    for name, each in tensors.items():
        scope.origins[id(each)] = Origin(each, reader, name, _fallback.reads_for_cpu(reader))
    return tensors


class _Swapped(dict[str, torch.Tensor]):
    """A state dict whose `items` gives the loaded tensors in place of the mapped ones."""

    def __init__(self, tensors: dict[str, torch.Tensor], loaded: dict[str, Callable[[], torch.Tensor]]) -> None:
        super().__init__(tensors)
        self._loaded = loaded

    def items(self) -> Iterator[tuple[str, torch.Tensor]]:  # type: ignore[override]
        loaded, self._loaded = self._loaded, {}  # a quantiser's look at its neighbours takes none of them
        return ((name, loaded.pop(name)() if name in loaded else tensor) for name, tensor in super().items())


def _patch_fill(utilities: Any) -> Callable[..., Any]:
    fill = utilities.load_model_dict_into_meta
    signature = inspect.signature(fill)

    @functools.wraps(fill)
    def load_model_dict_into_meta(*args: Any, **kwargs: Any) -> Any:
        scope = _scope.get()
        if not scope or not scope.origins:
            return fill(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        with FallbackQueue(bounded=True) as queue:
            loaded = _enqueue(queue, scope, call.arguments, utilities._determine_param_device)
            call.arguments["state_dict"] = _Swapped(call.arguments["state_dict"], loaded)
            if not loaded:
                fallbacks[_fallback.ONLY_MAPPED] += 1
            return fill(*call.args, **call.kwargs)

    return load_model_dict_into_meta


def _enqueue(
    queue: FallbackQueue, scope: _Scope, given: dict[str, Any], device_of: Callable[[str, Any], Any]
) -> dict[str, Callable[[], torch.Tensor]]:
    parameters, loaded = given["model"].state_dict(), {}
    quantises = given.get("hf_quantizer") is not None  # a quantiser expects stored values on the CPU
    for name, tensor in given["state_dict"].items():
        origin = scope.origins.get(id(tensor))
        if origin is None or name not in parameters:
            continue
        device = "cpu" if quantises else device_of(name, given.get("device_map"))
        dtype = None if quantises else _dtype_of(name, tensor, parameters[name], given)
        if take := origin.enqueue(queue, device, dtype, origin.mapped):
            loaded[name] = take
        elif isinstance(origin, _PackedOrigin):
            loaded[name] = origin.mapped
    return loaded


def _dtype_of(name: str, stored: torch.Tensor, parameter: torch.Tensor, given: dict[str, Any]) -> torch.dtype | None:
    """The first cast that diffusers makes. Any other would round twice. The self-test checks this rule."""
    dtype: torch.dtype | None = given.get("dtype")
    if dtype is None:
        return parameter.dtype
    if not stored.is_floating_point():
        return None
    return torch.float32 if set(given.get("keep_in_fp32_modules") or ()) & set(name.split(".")) else dtype
