"""transformers' `from_pretrained`.

Version 5 opens every file for the CPU, decides each tensor's device and dtype, and hands it to `spawn_materialize` to
be copied there. Here that call queues the tensor instead; all the deciding and converting stays transformers' own.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from .._read_ahead import Reader
from ..safetensors import safe_open
from . import _choice
from ._host import Host
from ._queue import WINDOW_BYTES, Queue, destination


def install(host: Host, module: ModuleType) -> None:
    if (4, 0) <= host.version < (5, 0):
        return  # it reads through safe_open, which is patched by itself
    loading = sys.modules.get("transformers.core_model_loading")
    model = getattr(module, "PreTrainedModel", None)
    load: Any = getattr(model, "_load_pretrained_model", None)
    spawn: Any = getattr(loading, "spawn_materialize", None)
    calls = {load: "state_dict checkpoint_files load_config", spawn: "thread_pool tensor device dtype"}
    if host.is_known((5, 0), (5, 999), calls):
        host.replace(model, "_load_pretrained_model", staticmethod(_opening(module, load)))
        host.replace(loading, "spawn_materialize", _queueing(spawn))


class _Queues(NamedTuple):
    eager: Queue  # stands in for transformers' threads, which run ahead without limit too
    frugal: Queue  # for when it does without them to save memory: it offloads, or quantises as it goes


class _File:
    def __init__(self, reader: Reader, queues: _Queues, disable_mmap: bool) -> None:
        self.reader, self.queues = reader, queues
        self.reads_for_cpu = disable_mmap or _choice.reads_for_cpu(reader)

    @functools.cached_property
    def handle(self) -> Any:
        return safe_open(self.reader, "pt") if self.reads_for_cpu else _choice.mapped(self.reader)


class _Stored:
    """A tensor in a file, which passes for a slice of safetensors."""

    def __init__(self, file: _File, name: str) -> None:
        self.file, self.name = file, name

    def get_shape(self) -> list[int]:
        return list(self.file.reader.checkpoint.tensors[self.name].shape)

    def get_dtype(self) -> str:
        return self.file.reader.checkpoint.tensors[self.name].dtype

    def __getitem__(self, index: Any) -> Any:
        return self.file.handle.get_slice(self.name)[index]


def _opening(module: Any, load: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(load)

    @functools.wraps(load)
    def _load_pretrained_model(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        paths, config = call.arguments["checkpoint_files"], call.arguments["load_config"]
        from_files = call.arguments["state_dict"] is None and paths and str(paths[0]).endswith(".safetensors")
        readers = _choice.open_files(paths) if from_files and not module.is_deepspeed_zero3_enabled() else None
        with Queue(math.inf) as eager, Queue(WINDOW_BYTES) as frugal:
            queues = _Queues(eager, frugal)
            files = [_File(reader, queues, bool(getattr(config, "disable_mmap", False))) for reader in readers or ()]
            stays_on_cpu = all(str(device) in ("cpu", "disk", "meta") for device in (config.device_map or {}).values())
            if any(file.reads_for_cpu or not stays_on_cpu for file in files):
                stored = {name: _Stored(file, name) for file in files for name in file.reader.checkpoint.tensors}
                call.arguments["state_dict"] = stored
            return load(*call.args, **call.kwargs)

    return _load_pretrained_model


def _queueing(spawn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(spawn)
    def spawn_materialize(thread_pool: Any, tensor: Any, device: Any = None, dtype: Any = None, **more: Any) -> Any:
        if not isinstance(tensor, _Stored) or more.get("sharding_op") is not None:
            return spawn(thread_pool, tensor, device, dtype, **more)
        file, place = tensor.file, destination(device)
        if place is None or (place.type == "cpu" and not file.reads_for_cpu):
            # With no pool: the sources of one parameter must be all functions, or all futures.
            return spawn(None, tensor, device, dtype, **more)
        queue = file.queues.frugal if thread_pool is None else file.queues.eager
        return queue.add(file.reader, tensor.name, place, dtype)

    return spawn_materialize
