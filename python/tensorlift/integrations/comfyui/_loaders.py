"""Runs ComfyUI's loaders so that their models stream, and makes the stock loaders do so when a model does not fit."""

import contextlib
import fnmatch
import functools
import inspect
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import comfy.cli_args
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.utils
import torch

from ... import Error
from ..._internal import Checkpoint
from .._patching.host import Host
from . import _features, _files, _gguf, _layouts, _lazy, _vision
from ._patcher import StreamingPatcher

_CPU = torch.device("cpu")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def diffusion_model(device: torch.device | None, unet_path: str, **options: Any) -> Any:
    _features.require(_features.STREAMING)
    if options.get("model_options", {}).get("dtype") in _FP8 and _files.is_gguf(unet_path):  # it would be rounded twice
        options["model_options"] = {}
    with _building(device):
        model = inspect.unwrap(comfy.sd.load_diffusion_model)(unet_path, **options)
    _finish(model, lambda other: diffusion_model(other, unet_path, **options))
    return model


def text_encoder(device: torch.device | None, ckpt_paths: list[str], **options: Any) -> Any:
    _features.require(_features.STREAMING, _features.TEXT_ENCODERS)
    options["model_options"] = _with_devices(options.get("model_options", {}), device)
    with _building(options["model_options"]["load_device"], is_text_encoder=True) as opened:
        clip = inspect.unwrap(comfy.sd.load_clip)(ckpt_paths, **options)
    for path, (_, _, metadata) in zip(ckpt_paths, opened, strict=False):
        _vision.refuse_images(clip.cond_stage_model, path, metadata or {})
    _finish(clip.patcher, lambda other: text_encoder(other, ckpt_paths, **options).patcher)
    return clip


def checkpoint(device: torch.device | None, ckpt_path: str, output_vae: bool = True, **options: Any) -> Any:
    """Its VAE is small, and is loaded as usual."""
    _features.require(_features.STREAMING, _features.CHECKPOINTS)
    options["te_model_options"] = _with_devices(options.get("te_model_options", {}), device)
    with _building(device) as opened:
        model, clip, *_ = inspect.unwrap(comfy.sd.load_checkpoint_guess_config)(ckpt_path, output_vae=False, **options)
    _finish(model, lambda other: checkpoint(other, ckpt_path, False, **options | {"output_clip": False})[0])
    if clip is not None:
        _finish(clip.patcher, lambda other: checkpoint(other, ckpt_path, False, **options)[1].patcher)
    vae = _vae(model.model.model_config, *opened[-1]) if output_vae else None
    return model, clip, vae, None


def _finish(patcher: Any, build_on: Callable[[torch.device], Any]) -> None:
    if not isinstance(patcher, StreamingPatcher):
        raise Error(f"ComfyUI keeps a {type(patcher.model).__name__} in one piece. Load it with ComfyUI's own node.")
    patcher.finish_build(build_on)


def _vae(config: Any, file: Checkpoint, tensors: dict[str, torch.Tensor], metadata: Any) -> Any:
    own = comfy.utils.state_dict_prefix_replace(tensors, dict.fromkeys(config.vae_key_prefix, ""), filter_keys=True)
    return comfy.sd.VAE(sd=config.process_vae_state_dict(_lazy.read_all(file, own)), metadata=metadata)


def _with_devices(options: dict[str, Any], device: torch.device | None) -> dict[str, Any]:
    device = device or options.get("load_device") or comfy.model_management.text_encoder_device()
    return options | {"load_device": device, "offload_device": _CPU, "initial_device": _CPU}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.overrides: dict[tuple[int, str], Any] = {}  # by the owner's id and the attribute


_thread = _ThreadState()
_hooks: set[object] = set()


def _override(owner: Any, name: str, value: Any) -> None:
    """Replaces an attribute for this thread's build. The hook stays installed, and other threads see the original."""
    key, original = (id(owner), name), vars(owner)[name]
    kind: Any = type(owner)
    if not inspect.isfunction(original):
        if kind not in _hooks:

            def lookup(self: Any, attribute: str) -> Any:
                overrides, wanted = _thread.overrides, (id(self), attribute)
                return overrides[wanted] if wanted in overrides else kind.__getattribute__(self, attribute)

            owner.__class__ = type(kind.__name__, (kind,), {"__getattribute__": lookup})
            _hooks.add(type(owner))
    elif original not in _hooks:  # its own module calls it as a global, which bypasses __getattribute__

        @functools.wraps(original)
        def hook(*arguments: Any, **options: Any) -> Any:
            return _thread.overrides.get(key, original)(*arguments, **options)

        setattr(owner, name, hook)
        _hooks.add(hook)
    _thread.overrides[key] = value


@contextlib.contextmanager
def without_gpu() -> Iterator[None]:
    """For this thread, ComfyUI builds models for the CPU, and picks no layers that need a GPU's kernels."""
    outer = _thread.overrides
    try:
        _thread.overrides = dict(outer)
        _override(comfy.model_management, "get_torch_device", lambda: _CPU)
        for name in fnmatch.filter(vars(comfy.model_management), "supports_*_compute"):
            _override(comfy.model_management, name, lambda *arguments, **options: False)
        yield
    finally:
        _thread.overrides = outer


@contextlib.contextmanager
def _building(device: torch.device | None, is_text_encoder: bool = False) -> Iterator[list[tuple[Any, ...]]]:
    """ComfyUI's loaders take no device, patcher or state dict, so these are overridden during the call.

    The model is built on the CPU, where its empty weights are never touched and so take no RAM.
    """
    opened = []  # each file, with its tensors and metadata

    def load_torch_file(ckpt: str, *others: Any, return_metadata: bool = False, **options: Any) -> Any:
        file = _files.open_to_stream(ckpt)
        metadata = file.metadata()
        _files.loads[ckpt] += 1
        if file.format == "pytorch":
            tensors, metadata = _pickled_model(ckpt, file), None
        else:
            tensors = _lazy.state_dict(file, metadata or {})
        opened.append((file, dict(tensors), metadata))
        if file.format == "gguf" and is_text_encoder:
            tower = _vision.tower(ckpt, tensors, metadata or {})
            tensors, metadata = _gguf.text_encoder(ckpt, tensors, metadata or {}) | tower, None
        if file.format == "gguf":
            _adapt_to_gguf()
        return (tensors, metadata) if return_metadata else tensors

    management, outer = comfy.model_management, _thread.overrides
    device = device or management.get_torch_device()
    try:
        _thread.overrides = dict(outer)
        _override(comfy.utils, "load_torch_file", load_torch_file)
        _override(comfy.model_patcher, "CoreModelPatcher", StreamingPatcher)
        _override(management, "get_torch_device", lambda: device)
        _override(management, "unet_offload_device", lambda: _CPU)
        _override(management, "unet_inital_load_device", lambda *arguments, **options: _CPU)
        _override(management, "load_models_gpu", lambda *arguments, **options: None)
        if converter := getattr(getattr(comfy, "model_detection", None), "convert_diffusers_mmdit", None):
            recorded = functools.partial(_layouts.convert, inspect.unwrap(converter))
            _override(comfy.model_detection, "convert_diffusers_mmdit", recorded)
        yield opened
    finally:
        _thread.overrides = outer
        _lazy.building.difference_update(file for file, *_ in opened)


def _pickled_model(path: str, file: Checkpoint) -> dict[str, Any]:
    """ComfyUI picks the dictionary, if it can open a file of this name."""
    if path.lower().endswith(_files.PICKLES) and not file.compressed:
        outline = inspect.unwrap(vars(comfy.utils)["load_torch_file"])(path, device=torch.device("meta"))
        return _lazy.fill_outline(file, outline)
    names = file.of_model(None)
    tensors = _lazy.state_dict(file, {}, names.values())
    return {name: tensors[old] for name, old in sorted(names.items())}


def _adapt_to_gguf() -> None:
    """For the rest of this build. The FP8 flags would round the weights a second time, and save no memory."""
    for flag in [name for name, is_set in vars(comfy.cli_args.args).items() if name.startswith("fp8_") and is_set]:
        _override(comfy.cli_args.args, flag, False)
    original = inspect.unwrap(comfy.model_base.BaseModel.load_model_weights)

    def load_model_weights(model: Any, sd: dict[str, Any], unet_prefix: str = "", *others: Any, **options: Any) -> Any:
        _gguf.restore_axes(sd, unet_prefix, model.diffusion_model)
        return original(model, sd, unet_prefix, *others, **options)

    _override(comfy.model_base.BaseModel, "load_model_weights", load_model_weights)


def should_stream(size: int, vram: float | None, ram: int) -> bool:
    """`vram` is the GPU memory available for weights, and None on a CPU.

    ComfyUI keeps in RAM what the GPU cannot hold, and a workflow has two or three large models.
    """
    return size > ram * 0.8 if vram is None else size > vram and size > ram / 3


def install(host: Host, mode: Callable[[], str]) -> None:
    off = _features.failures
    if _features.STREAMING in off:
        return
    _spare_allocation_graphs(host)
    _wrap(host, mode, comfy.sd.load_diffusion_model, diffusion_model)
    if _features.TEXT_ENCODERS not in off:
        _wrap(host, mode, comfy.sd.load_clip, text_encoder)
    if _features.CHECKPOINTS not in off:
        _wrap(host, mode, comfy.sd.load_checkpoint_guess_config, checkpoint)
    if _features.TEXT_ENCODERS not in off or _features.CHECKPOINTS not in off:
        _patch_clip_saving(host)


def _wrap(host: Host, mode: Callable[[], str], original: Callable[..., Any], streaming: Callable[..., Any]) -> None:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def load(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        source = next(iter(given.values()))
        paths = [source] if isinstance(source, str) else source
        may_stream = host.active and mode() != "off" and _is_streamable(paths, given)
        if may_stream and (mode() == "on" or _is_too_large(paths)):
            try:
                _features.require(_features.LORAS, _features.MERGING)  # the workflow may go on to need them
                return streaming(None, **given)
            except Exception as error:  # the workflow ran without Tensorlift, and must still run
                logging.warning(f"Tensorlift cannot stream {source}, and leaves it to ComfyUI: {error}")
        return original(*arguments, **options)

    host.replace_everywhere(original, load)


def _is_streamable(paths: Any, given: dict[str, Any]) -> bool:
    """A custom node that brings its own layers, or asks for a model that it can change in place, gets ComfyUI's."""
    own_layers = any(given.get(name, {}).get("custom_operations") for name in ("model_options", "te_model_options"))
    special = given.get("disable_dynamic") or given.get("output_clipvision") or not given.get("output_model", True)
    readable = isinstance(paths, list | tuple) and all(isinstance(path, str) and os.path.isfile(path) for path in paths)
    known = readable and all(map(_files.is_streamable, paths))
    return known and not own_layers and not special


def _is_too_large(paths: list[str]) -> bool:
    device = comfy.model_management.get_torch_device()
    if device.type not in ("cpu", "cuda"):
        return False
    vram = None if device.type == "cpu" else comfy.model_management.maximum_vram_for_weights(device)
    return should_stream(sum(map(_files.loaded_size, paths)), vram, _files.total_ram())


def _spare_allocation_graphs(host: Host) -> None:
    """A later ComfyUI records a block's allocations and replays them, but a streamer's outlive the block and vary.

    So while a streamed model is in use, ComfyUI runs as it does with --disable-comfy-compiler.
    """
    original = getattr(getattr(comfy, "model_prefetch", None), "malloc_graph_enabled", None)
    if original is None:
        return

    @functools.wraps(original)
    def malloc_graph_enabled(*arguments: Any, **options: Any) -> Any:
        in_use = comfy.model_management.loaded_models(only_currently_used=True)
        return not any(isinstance(each, StreamingPatcher) for each in in_use) and original(*arguments, **options)

    host.replace_everywhere(original, malloc_graph_enabled)


def _patch_clip_saving(host: Host) -> None:
    original = comfy.sd.CLIP.get_sd

    @functools.wraps(original)
    def get_sd(clip: Any) -> Any:
        own = functools.partial(original, clip)
        return clip.patcher.with_values(own) if isinstance(clip.patcher, StreamingPatcher) else own()

    host.replace(comfy.sd.CLIP, "get_sd", get_sd)
