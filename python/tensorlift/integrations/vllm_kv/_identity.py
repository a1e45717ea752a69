"""All that changes the bytes of vLLM's state: weights, adapters, configuration and hardware. UCM uses this too."""

import contextlib
import functools
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.platforms import current_platform

from ..._internal.kv import as_text, caller_with, changed_since, digest, fingerprint_once, hub_snapshot
from .._patching.host import Host
from . import log
from ._types import Settings
from ._worker import GroupPages

_REMEDY = 'Set "weights_id" in kv_connector_extra_config to a name that changes whenever the weights do.'
_FILE_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "tensorlift")
_MODEL_FIELDS = (
    "dtype",
    "quantization",
    "quantization_config",
    "max_model_len",
    "disable_sliding_window",
    "model_impl",
    "model_class_overrides",
    "code_revision",
)
_MEDIA_FIELDS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")

_listeners: list[Callable[[], None]] = []

# Worker methods with these prefixes leave the weights alone.
_READ_ONLY = ("check", "compute_", "flush_", "get_", "has_", "list_", "save_")


def media_hashed(config: Any) -> bool:
    media = config.model_config.multimodal_config
    return bool(config.cache_config.enable_prefix_caching or (media and media.mm_processor_cache_gb))


def running_model() -> Any:
    """Call it in a worker, while vLLM registers the cache."""
    runner = caller_with("get_model")
    if runner is None:
        raise ValueError("Tensorlift cannot find the model in this vLLM's worker. Use a vLLM that its docs name.")
    return runner.get_model()


def namespace(config: Any, model: Any, cache: Any, settings: Settings, groups: dict[int, GroupPages]) -> bytes:
    from ._support import is_recurrent, layer_specs, page_tokens  # the older releases that UCM runs in lack its imports

    facts = engine_facts(config) | {
        "draft": _draft_model(config),
        "shards": [config.parallel_config.tensor_parallel_size, cache.kv_tp_replicas],
        "layout": [cache.kv_cache_layout, {number: group.layout for number, group in groups.items()}],
        "pages": [[page_tokens(group), group.layer_names] for group in cache.kv_cache_groups],
    }
    specs = (spec for group in cache.kv_cache_groups for spec in layer_specs(group).values())
    if states := [[spec.shapes, spec.dtypes] for spec in specs if is_recurrent(spec)]:  # their pages are plain bytes
        facts["states"] = [states, vars(config.mamba_config), envs.VLLM_SSM_CONV_STATE_LAYOUT]
    if not settings.weights_id and (outside := outside_weights(config, model, _REMEDY)):
        facts["outside weights"] = outside.hex()
    return digest("vllm 1", settings.namespace, settings.weights_id or weights(config, _REMEDY), as_text(facts))


def engine_facts(config: Any) -> dict[str, Any]:
    """For a worker. UCM runs in older releases of vLLM too, which lack some fields."""
    model, media = config.model_config, config.model_config.multimodal_config
    layers = config.compilation_config.static_forward_context
    attention = getattr(config, "attention_config", None)
    return {
        "vllm": vllm.__version__,
        "config": model.hf_config.to_dict(),
        "model": [getattr(model, name, None) for name in _MODEL_FIELDS],
        "media": media and [_factors(media), *(getattr(media, name, None) for name in _MEDIA_FIELDS)],
        "adapters": config.lora_config and _factors(config.lora_config),
        "dtype": [config.cache_config.cache_dtype, getattr(config.cache_config, "kv_cache_dtype_skip_layers", None)],
        "kernels": sorted(
            {each.get_attn_backend().get_name() for each in layers.values() if hasattr(each, "kv_cache")}
        ),
        "attention": attention and _factors(attention),
        "plug-ins": config.additional_config,
        "hardware": _hardware(),
    }


def _factors(settings: Any) -> Any:
    """What vLLM itself takes to change the computation."""
    return settings.compile_factors() if hasattr(settings, "compile_factors") else settings.compute_hash()


def _draft_model(config: Any) -> list[str] | None:
    """A draft model that has layers in the cache. Its name is enough: its state cannot change the output."""
    draft = config.speculative_config
    return [draft.method, draft.model, draft.revision] if config.num_lookahead_tokens else None


def _hardware() -> list[object]:
    """A kernel arranges the inside of a page for the instructions that it has."""
    if current_platform.is_cpu():
        return [platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported()]
    tuning = sorted(item for item in os.environ.items() if item[0].startswith("VLLM_ROCM_"))
    return [current_platform.device_name, current_platform.get_device_capability(), tuning]


def weights(config: Any, remedy: str) -> bytes:
    model, load = config.model_config, config.load_config
    if load.load_format not in _FILE_FORMATS or getattr(model, "model_weights", None):
        raise ValueError(f"Tensorlift cannot tell which weights --load-format {load.load_format} loads. {remedy}")
    return _hash_source(config, model.model, model.revision, "", remedy)


def outside_weights(config: Any, model: Any, remedy: str) -> bytes | None:
    """Of the weights that a model loads from another repository or a subfolder, as Ultravox and Kimi-Audio do."""
    found = [
        _hash_source(config, source.model_or_path, source.revision, getattr(source, "subfolder", None) or "", remedy)
        for source in getattr(model, "secondary_weights", ())
    ]
    return digest(*found) if found else None


def _hash_source(config: Any, name: str, revision: str | None, subfolder: str, remedy: str) -> bytes:
    load, local = config.load_config, os.path.exists(name)
    try:
        folder = name if local else hub_snapshot(name, revision, load.download_dir)
        folder = os.path.join(folder, subfolder) if subfolder else folder
        content = _fingerprint(folder, local_copies=load.load_format == "tensorlift")
        found = digest(content, load.load_format in ("auto", "tensorlift") or load.load_format)
        changed = local and _changed_since_start(config, folder)
    except (OSError, ValueError) as error:
        raise ValueError(f"Tensorlift cannot read the weights of {name!r} ({error}). {remedy}") from error
    if changed:
        log.warning("%r changed while vLLM started, so Tensorlift shares this run's state with no other.", folder)
        return os.urandom(32)
    return found


def adapter_fingerprint(config: Any, path: str) -> bytes | None:
    folder = os.path.expanduser(path)
    found = _fingerprint(folder)
    return None if _changed_since_start(config, folder) else found


def _fingerprint(folder: str, local_copies: bool = False) -> bytes:
    return fingerprint_once(folder, Path(envs.VLLM_CACHE_ROOT, "tensorlift"), local_copies)


def _changed_since_start(config: Any, source: str) -> bool:
    """If so, the files that are there now may not be those that vLLM loaded."""
    started = int(config.instance_id.partition("_")[0])  # a replica under Ray has its rank after the time
    return changed_since(started, source)


@contextlib.contextmanager
def watch_worker(model: Any, on_change: Callable[[], None]) -> Iterator[None]:
    """vLLM reports no in-place change of weights, so the calls that can make one stay wrapped while a store is open.

    `on_change` runs before each, on the thread that runs the steps.
    """
    from vllm.v1.worker.gpu_worker import Worker  # also the CPU worker's base; the scheduler must not import it

    def reload_weights(worker: Any, *args: Any, **kwargs: Any) -> Any:
        on_change()
        return reload(worker, *args, **kwargs)

    def add_lora(worker: Any, lora_request: Any) -> Any:
        if getattr(lora_request, "load_inplace", False):
            on_change()
        return add(worker, lora_request)

    def load_weights(*args: Any, **kwargs: Any) -> Any:
        on_change()
        return load(*args, **kwargs)

    host, reload, add, load = Host("vllm"), Worker.reload_weights, Worker.add_lora, model.load_weights
    vars(model).setdefault("load_weights", load)
    host.replace(model, "load_weights", load_weights)
    host.replace(Worker, "reload_weights", reload_weights)
    host.replace(Worker, "add_lora", add_lora)
    _listeners.append(on_change)
    try:
        yield
    finally:
        _listeners.remove(on_change)
        host.restore()


def watch_scheduler() -> Host:
    """Notifies the workers before a user's code runs in them, as with `apply_model`, until `restore()`."""
    from vllm.v1.engine.core import EngineCore

    @functools.wraps(EngineCore.collective_rpc)  # vLLM decodes a call's arguments by its signature
    def collective_rpc(core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(method, str) and method.startswith(_READ_ONLY)):
            core.model_executor.collective_rpc(_notify)
        return call(core, method, *args, **kwargs)

    host, call = Host("vllm"), EngineCore.collective_rpc
    host.replace(EngineCore, "collective_rpc", collective_rpc)
    return host


def _notify(worker: object) -> None:
    for on_change in _listeners:
        on_change()
