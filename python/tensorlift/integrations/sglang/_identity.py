"""All that changes the bytes of SGLang's pages, besides their pool: weights, adapters, settings and hardware."""

import functools
import logging
import os
import platform
import re
from typing import Any

import psutil
import torch

from ..._internal.kv import as_text, caller_with, changed_since, digest, fingerprint_once, hub_snapshot
from .._patching.host import Host

log = logging.getLogger("sglang.tensorlift")

_REMEDY = 'Set "weights_id" in --hicache-storage-backend-extra-config to a name that changes whenever the weights do.'
_FILE_FORMATS = ("auto", "safetensors", "fastsafetensors", "pt", "gguf", "mistral", "bitsandbytes", "sharded_state")
# Every other setting in the groups that `of_server` names counts, so a new one can cause a miss but no wrong hit.
_IRRELEVANT = re.compile(
    r"_|(model_path|lora_paths|download_dir|graph|comm)$|weight_(loader|cache)_|remote_instance_|engine_info_|watermark_"
)
_VARIABLES = re.compile(r"SGLANG_.*(USE_|OPT_|LAYOUT|DTYPE|FP[48]|PARTITION)")
_RANKS = ("tp_size", "pp_rank", "pp_size", "attn_cp_rank", "attn_cp_size", "dcp_rank", "dcp_size")
_UPDATES = ("begin_weight_update", "load_weights", "update_weights")

_generation = b""
_watching = False


def generation() -> bytes:
    """Empty while the weights are those that the server started with."""
    return _generation


def start_afresh() -> None:
    global _generation
    _generation = os.urandom(16)


def of_server(config: Any, weights_id: str | None) -> bytes:
    import sglang
    from sglang.srt import runtime_context as context

    model = context.get_model()
    if not weights_id and not _watching and caller_with("weight_updater"):  # the scheduler has it once it serves
        raise ValueError(f"Tensorlift cannot tell whether this running server's weights were updated. {_REMEDY}")
    if not weights_id and (model.load_format not in _FILE_FORMATS or model.custom_weight_loader):
        raise ValueError(f"Tensorlift cannot tell which weights --load-format {model.load_format} loads. {_REMEDY}")
    groups = (model, context.get_exec(), context.get_lora(), context.get_mm(), context.get_spec())
    adapters = context.get_lora().lora_paths or ()  # their IDs cover only name and path; those loaded later are random
    facts = {
        "sglang": sglang.__version__,
        "settings": list(map(_settings, groups)),
        "variables": {name: value for name, value in os.environ.items() if _VARIABLES.match(name)},
        "format": config.model_name,  # SGLang appends the cache's dtype, which its pools may hold as bytes
        "ranks": [getattr(config, name) for name in _RANKS],
        "hardware": _hardware(),
        "weights": weights_id or _hash(model.model_path, model.revision, model.download_dir, _REMEDY),
        "scales": model.quantization_param_path and _hash(model.quantization_param_path),
        "adapters": {each.lora_id: _hash(each.lora_path) for each in adapters},
    }
    _watch_weights()
    return digest(as_text(facts))


def _settings(group: Any) -> dict[str, Any]:
    return {
        name: _settings(value) if type(value) is type(group) else value
        for name, value in vars(group).items()
        if not _IRRELEVANT.match(name)
    }


def _hardware() -> object:
    """A kernel arranges the inside of a page for the instructions that it has."""
    if torch.cuda.is_available():
        return [torch.version.hip is None, torch.cuda.get_device_capability()]
    return [str(torch.accelerator.current_accelerator()), platform.machine(), torch.backends.cpu.get_cpu_capability()]


def _hash(name: str, revision: str | None = None, downloads: str | None = None, remedy: str = "Give a path.") -> str:
    local = os.path.exists(name)
    try:
        found = fingerprint_once(name if local else hub_snapshot(name, revision, downloads))
        changed = local and changed_since(int(psutil.Process().create_time() * 1e9), name)
    except (OSError, ValueError) as error:
        raise ValueError(f"Tensorlift cannot read the weights of {name!r} ({error}). {remedy}") from error
    if changed:
        log.warning("%r changed since SGLang started, so Tensorlift shares this run's state with no other.", name)
    return (os.urandom(32) if changed else found).hex()


def _watch_weights() -> None:
    """SGLang tells its storage of no update. The calls stay wrapped for good, since storage can be attached again."""
    global _watching
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

    def watched(update: Any) -> Any:
        @functools.wraps(update)
        def call(*args: Any, **kwargs: Any) -> Any:
            start_afresh()
            return update(*args, **kwargs)

        return call

    if not _watching:
        names = [name for name in vars(WeightUpdater) if name.startswith(_UPDATES)]
        if not names:
            raise AttributeError("WeightUpdater has no update_weights")
        for name in names:
            Host("sglang").wrap_method(WeightUpdater, name, watched)
        _watching = True
