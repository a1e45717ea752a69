"""transformers' `from_pretrained`.

Version 5 opens every file for the CPU, decides each tensor's device and dtype, and hands it to `spawn_materialize` to
be copied there. Here that call queues the tensor instead; all the deciding and converting stays transformers' own.
A PyTorch checkpoint is mapped by transformers' own `torch.load`, and the mapped tensors are recognised in that call.
"""

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from .._internal import Reader, weight_files
from ..safetensors import safe_open
from ._patching import fallback as _fallback
from ._patching import packed as _packed
from ._patching import pickles as _pickles
from ._patching.fallback import FallbackQueue
from ._patching.handle import Handle, open_original
from ._patching.host import Host
from ._patching.probe import Probe

_LOADING = "transformers.core_model_loading"
_RESOLVER = "_get_resolved_checkpoint_files"
_RESOLVER_PARAMETERS = "pretrained_model_name_or_path variant use_safetensors download_kwargs"


def install(host: Host, module: ModuleType) -> None:
    if (4, 0) <= host.version < (5, 0):
        return  # it reads through safe_open, which is patched by itself
    hooks = {
        f"{module.__name__}:PreTrainedModel._load_pretrained_model": "state_dict checkpoint_files load_config",
        f"{_LOADING}:spawn_materialize": "thread_pool tensor device dtype",
    }
    if host.has_hooks("from_pretrained", hooks):
        probe, loading = Probe(host, "from_pretrained", "transformers_from_pretrained"), sys.modules[_LOADING]
        host.wrap_method(
            module.PreTrainedModel, "_load_pretrained_model", lambda load: _patch_load(module, probe, load)
        )
        host.replace(loading, "spawn_materialize", _patch_spawn(loading.spawn_materialize))
        if host.has_hooks("from_pretrained for .bin", {f"{module.__name__}:load_state_dict": "checkpoint_file"}):
            pickles = Probe(host, "from_pretrained for .bin", "transformers_from_pickle")
            host.replace(module, "load_state_dict", _patch_load_state_dict(pickles, module.load_state_dict))
            if host.has_hooks("from_pretrained for .tlpack", {f"{module.__name__}:{_RESOLVER}": _RESOLVER_PARAMETERS}):
                host.replace(module, _RESOLVER, _patch_resolve(module, getattr(module, _RESOLVER)))


def _patch_resolve(module: Any, resolve: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(resolve)

    @functools.wraps(resolve)
    def _get_resolved_checkpoint_files(*args: Any, **kwargs: Any) -> Any:
        try:
            return resolve(*args, **kwargs)
        except OSError as error:
            given = signature.bind(*args, **kwargs).arguments
            found_none = type(error) is OSError and error.__cause__ is None and not given.get("gguf_file")
            name, options = str(given["pretrained_model_name_or_path"]), given.get("download_kwargs") or {}
            wanted = found_none and given["use_safetensors"] is not False
            if not (path := wanted and _find_packed(module, name, given["variant"], options)):
                raise
        if _packed.is_packed(path):
            return [path], None
        shards = module.get_checkpoint_shard_files(name, path, **options)
        _packed.check_shards(path)
        return shards

    return _get_resolved_checkpoint_files


def _find_packed(module: Any, name: str, variant: str | None, options: dict[str, Any]) -> str | None:
    """In a folder or on the hub, where transformers has found none of its own files."""
    for file in weight_files("model", variant):
        if _packed.EXTENSION in file:
            with contextlib.suppress(OSError):
                if path := module.cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options):
                    return str(path)
    return None


class _Queues(NamedTuple):
    unbounded: FallbackQueue  # replaces transformers' threads, which run ahead without limit too
    bounded: FallbackQueue  # for when it does without them to save memory: it offloads, or quantises as it goes

    def choose(self, thread_pool: object) -> FallbackQueue:
        return self.bounded if thread_pool is None else self.unbounded


class _Scope(NamedTuple):
    """One call of `_load_pretrained_model`."""

    queues: _Queues
    config: Any
    origins: dict[int, _pickles.Origin]  # by id


_scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("scope", default=None)


class _Unmapped(NamedTuple):
    """A handle that maps nothing, with PyTorch's rules for slices, as when transformers reads whole files."""

    original: Any

    def get_slice(self, name: str) -> "_WholeTensor":
        return _WholeTensor(self.original, name)


class _WholeTensor:
    def __init__(self, original: Any, name: str) -> None:
        self._original, self._name = original, name

    def __getitem__(self, index: Any) -> Any:
        return self._original.get_tensor(self._name)[index]


class _File:
    def __init__(self, reader: Reader, queues: _Queues, disable_mmap: bool, may_map: bool) -> None:
        self.reader, self.queues, self.entries = reader, queues, reader.checkpoint.tensors
        self.reads_for_cpu = disable_mmap or _fallback.reads_for_cpu(reader)
        self.original: Any
        self.handle: Any
        if reader.checkpoint.compressed:
            self.original = self.handle = safe_open(reader, "pt")
            return
        self.original = open_original(reader, may_map)
        indexable = self.original if may_map else _Unmapped(self.original)
        self.handle = Handle(indexable, reader, "pt") if self.reads_for_cpu else indexable


class _StoredTensor:
    """A tensor in a file, with the interface of a safetensors slice."""

    def __init__(self, file: _File, name: str) -> None:
        self.file, self.name = file, name

    def get_shape(self) -> list[int]:
        return list(self.file.entries[self.name].shape)

    def get_dtype(self) -> str:
        return self.file.entries[self.name].dtype

    def __getitem__(self, index: Any) -> Any:
        return self.file.handle.get_slice(self.name)[index]


def _patch_load(module: Any, probe: Probe, load: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(load)

    @functools.wraps(load)
    def _load_pretrained_model(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        quantiser: Any = getattr(call.arguments["load_config"], "hf_quantizer", None)
        reads_metadata = hasattr(quantiser, "set_metadata") and quantiser.pre_quantized
        if reads_metadata and any(map(_packed.is_packed, call.arguments["checkpoint_files"] or ())):
            _packed.refuse_torchao()
        with FallbackQueue(bounded=False) as unbounded, FallbackQueue(bounded=True) as bounded:
            queues = _Queues(unbounded, bounded)
            if call.arguments.get("state_dict") is None:
                stored = functools.partial(_open_state_dict, module, probe, call.arguments, queues)
                call.arguments["state_dict"] = _fallback.with_fallback(stored, lambda: None)
            scope = _Scope(queues, call.arguments["load_config"], {})
            token = _scope.set(None if module.is_deepspeed_zero3_enabled() else scope)
            try:
                return load(*call.args, **call.kwargs)
            finally:
                _scope.reset(token)

    return _load_pretrained_model


def _stays_on_cpu(config: Any) -> bool:
    return all(str(device) in ("cpu", "disk", "meta") for device in (config.device_map or {}).values())


def _patch_load_state_dict(probe: Probe, load: Callable[..., Any]) -> Callable[..., Any]:
    def open_file(path: Any, config: Any) -> tuple[Reader, bool] | None:
        for_cpu = getattr(config, "disable_mmap", False) or _pickles.reads_for_cpu(path)
        reader = _pickles.open_file(path) if for_cpu or not _stays_on_cpu(config) else None
        return (reader, for_cpu) if reader and _fallback.passes(probe) else None

    @functools.wraps(load)
    def load_state_dict(checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
        if _packed.is_packed(checkpoint_file):
            return _packed.read(
                _packed.open_file(checkpoint_file), args[0] if args else kwargs.get("map_location", "cpu")
            )
        scope = _scope.get()
        if scope is None or str(checkpoint_file).endswith(".safetensors"):
            return load(checkpoint_file, *args, **kwargs)
        opened = _fallback.with_fallback(lambda: open_file(checkpoint_file, scope.config), lambda: None)
        state = load(checkpoint_file, *args, **kwargs)
        if opened:
            scope.origins.update(_pickles.origins(opened[0], state, opened[1]))
        return state

    return load_state_dict


def _open_state_dict(
    module: Any, probe: Probe, arguments: dict[str, Any], queues: _Queues
) -> dict[str, _StoredTensor] | None:
    """The state dict to load, or None if transformers should open the files."""
    paths, config = arguments["checkpoint_files"], arguments["load_config"]
    if (
        not paths
        or not str(paths[0]).endswith((".safetensors", _packed.EXTENSION))
        or module.is_deepspeed_zero3_enabled()
    ):
        return None
    readers = _fallback.open_files(paths, packed=_packed.is_packed(paths[0])) or []
    disable_mmap = bool(getattr(config, "disable_mmap", False))
    if not readers or (_stays_on_cpu(config) and not disable_mmap and not any(map(_fallback.reads_for_cpu, readers))):
        return None
    reads_whole = disable_mmap or any(map(getattr(module, "_is_on_hf_mount", lambda _: False), paths))
    types = {entry.dtype for reader in readers for entry in reader.checkpoint.tensors.values()}
    if (
        reads_whole and types - sys.modules["safetensors.torch"]._TYPES.keys()
    ):  # its whole-file reader knows fewer dtypes
        return None
    if not _fallback.passes(probe):
        return None
    files = [_File(reader, queues, disable_mmap, not reads_whole and sys.platform != "win32") for reader in readers]
    return {name: _StoredTensor(file, name) for file in files for name in file.original.keys()}  # noqa: SIM118


def _patch_spawn(spawn: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(spawn)

    @functools.wraps(spawn)
    def spawn_materialize(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        thread_pool, tensor, device, dtype = map(call.arguments.get, ("thread_pool", "tensor", "device", "dtype"))
        scope = _scope.get()
        if not (isinstance(tensor, _StoredTensor) or (scope and scope.origins)) or _has_options(call):
            return spawn(*args, **kwargs)
        call.arguments["thread_pool"] = None  # the sources of one parameter must be all functions, or all futures
        original = spawn(*call.args, **call.kwargs)
        if isinstance(tensor, _StoredTensor):
            file, queue = tensor.file, tensor.file.queues.choose(thread_pool)
            return queue.add(file.reader, tensor.name, device, dtype, original, file.reads_for_cpu) or original
        if scope and (origin := scope.origins.get(id(tensor))):
            return origin.enqueue(scope.queues.choose(thread_pool), device, dtype, original) or original
        return original

    return spawn_materialize


def _has_options(call: inspect.BoundArguments) -> bool:
    """Such as `sharding_op`, or one of a later release, which may make the result more than a copy."""
    plain, parameters = ("thread_pool", "tensor", "device", "dtype", "tensor_idx"), call.signature.parameters
    return any(name not in plain and value is not parameters[name].default for name, value in call.arguments.items())
