"""Runs a tiny Wan on the CPU, streamed and as ComfyUI loads it, and turns off each feature whose results differ."""

import gc
import logging
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any

import comfy.sd
import torch

from . import _features, _files, _loaders
from ._budget import Budget

_CPU = torch.device("cpu")
_WIDTH, _INNER = 128, 8192  # the smallest matrix that streams
_LAYER = "blocks.0.ffn.0"
_KEY = f"diffusion_model.{_LAYER}.weight"


def run() -> None:
    thread, budgets, causes = threading.get_ident(), dict(Budget.by_device), dict[str, str]()
    alive = weakref.WeakSet[torch.nn.Module]()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with tempfile.TemporaryDirectory(prefix="tensorlift-", ignore_cleanup_errors=True) as folder:
        handlers = list(logging.root.handlers)  # a logger's own filter would miss its children's records
        for handler in handlers:
            handler.addFilter(is_from_elsewhere)
        Budget.by_device.clear()  # the user's models keep their memory, and the report is about them alone
        try:
            with torch.inference_mode():
                _run_checks(folder, causes, alive)
        finally:
            if alive:  # ComfyUI forgets a model when it is freed, and a collection takes 0.25 s
                gc.collect()
            Budget.by_device.clear()
            Budget.by_device.update(budgets)
            for handler in handlers:
                handler.removeFilter(is_from_elsewhere)
            _files.forget(folder)
    for feature, cause in causes.items():
        _features.turn_off(feature, cause)


def _run_checks(folder: str, causes: dict[str, str], alive: weakref.WeakSet[torch.nn.Module]) -> None:
    models: list[Any] = []

    def passes(feature: str, check: Callable[[], None]) -> bool:
        try:
            with _loaders.without_gpu():
                check()
        except Exception as error:
            if isinstance(error, OSError | MemoryError) or type(error).__name__ == "InterruptProcessingException":
                raise
            causes[feature] = f"{type(error).__name__}: {error}"
        return feature not in causes and feature not in _features.failures

    def streams(name: str, tensors: dict[str, torch.Tensor]) -> None:
        models[:] = _load_both(os.path.join(folder, f"{name}.safetensors"), tensors)
        alive.update(each.model for each in models)
        _compare(*map(_output, models))

    def quantised() -> None:
        streams("fp8", _as_fp8(_wan()))
        if loras_work:
            _check_loras(models, tolerance=0.1)

    if passes(_features.STREAMING, lambda: streams("plain", _wan())):
        loras_work = passes(_features.LORAS, lambda: _check_loras(models, tolerance=1e-3))
        passes(_features.MERGING, lambda: _check_merging(*models))
        passes(_features.QUANTISED, quantised)


def _check_loras(models: list[Any], tolerance: float) -> None:
    ours, theirs = models
    _compare(_output(_with_lora(ours)), _output(_with_lora(theirs)), tolerance)
    _compare(_output(ours), _output(theirs))


def _check_merging(ours: Any, theirs: Any) -> None:
    def merged(model: Any) -> Any:
        clone = model.clone()
        clone.add_patches({_KEY: model.get_key_patches(_KEY)[_KEY]}, 0.5, 1.5)
        return clone

    ours, theirs = merged(ours), merged(theirs)
    _compare(_output(ours), _output(theirs))
    expected = theirs.model_state_dict()[_KEY]
    _compare(ours.patch_weight_to_device(_KEY, _CPU, return_weight=True), expected)  # as LoRA extraction does
    _compare(ours.model_state_dict_for_saving()[_KEY], expected)


def _load_both(path: str, tensors: dict[str, torch.Tensor]) -> list[Any]:
    comfy.utils.save_torch_file(tensors, path)
    ours = _loaders.diffusion_model(_CPU, path, model_options={"dtype": torch.float32})
    if _KEY not in ours.weights.originals:
        raise ValueError("the weights were read whole")
    return [ours, comfy.sd.load_diffusion_model_state_dict(tensors, {"dtype": torch.float32}, disable_dynamic=True)]


def _output(model: Any) -> Any:
    """Of the streamed layer alone: the attention that ComfyUI chose for a GPU may not run on the CPU."""
    comfy.model_management.load_models_gpu([model])
    return model.model.diffusion_model.get_submodule(_LAYER)(_random(4, _WIDTH))


def _compare(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float = 1e-5) -> None:
    if ours.shape != theirs.shape or not (ours - theirs).float().norm() <= tolerance * theirs.float().norm():
        raise ValueError("the result differs from ComfyUI's own")


def _with_lora(model: Any) -> Any:
    lora = {
        "x.lora_up.weight": _random(_INNER, 4),
        "x.lora_down.weight": _random(4, _WIDTH),
        "x.alpha": torch.tensor(8),
    }
    clone = model.clone()
    if not clone.add_patches(comfy.lora.load_lora(lora, {"x": _KEY}), 0.75):
        raise ValueError("the LoRA was not accepted")
    return clone


def _random(*shape: int) -> torch.Tensor:
    values: torch.Tensor = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / shape[-1] ** 0.5
    return values


def _wan() -> dict[str, torch.Tensor]:
    square = (_WIDTH, _WIDTH)
    layers: dict[str, tuple[int, ...]] = {
        "patch_embedding": (_WIDTH, 16, 1, 2, 2),
        "text_embedding.0": (_WIDTH, 4096),
        "text_embedding.2": square,
        "time_embedding.0": (_WIDTH, 256),
        "time_embedding.2": square,
        "time_projection.1": (6 * _WIDTH, _WIDTH),
        "blocks.0.norm3": (_WIDTH,),
        "blocks.0.ffn.0": (_INNER, _WIDTH),
        "blocks.0.ffn.2": (_WIDTH, _INNER),
        "head.head": (64, _WIDTH),
    }
    shapes: dict[str, tuple[int, ...]] = {"head.modulation": (1, 2, _WIDTH), "blocks.0.modulation": (1, 6, _WIDTH)}
    for attention in ("blocks.0.self_attn", "blocks.0.cross_attn"):
        layers |= {f"{attention}.{part}": square for part in "qkvo"}
        shapes |= {f"{attention}.norm_{part}.weight": (_WIDTH,) for part in "qk"}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {name: _random(*shape) for name, shape in shapes.items()}


def _as_fp8(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    weight = tensors[f"{_LAYER}.weight"]
    scale = weight.abs().max() / torch.finfo(torch.float8_e4m3fn).max
    return tensors | {
        f"{_LAYER}.weight": (weight / scale).to(torch.float8_e4m3fn),
        f"{_LAYER}.weight_scale": scale,
        f"{_LAYER}.comfy_quant": torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8),
    }
