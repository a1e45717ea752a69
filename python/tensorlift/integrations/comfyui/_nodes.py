"""The nodes."""

import logging
from typing import Any

import comfy.sd
import folder_paths
import nodes
import torch

from ..._internal import Checkpoint
from . import _files, _loaders, _report
from ._patcher import StreamingPatcher

_NONE = "none"
_MORE_ENCODERS = ("clip_name2", "clip_name3", "clip_name4")
_WEIGHT_DTYPES: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}


def _folder(theirs: str) -> str:
    """A list of ComfyUI's folders with the files that stream. Its own lists leave GGUF out, and must go on doing so."""
    ours = f"tensorlift_{theirs}"
    folder_paths.folder_names_and_paths[ours] = folder_paths.get_folder_paths(theirs), set(_files.EXTENSIONS)
    return ours


def _names(folder: str) -> list[str]:
    return list(folder_paths.get_filename_list(_folder(folder)))


def _path(folder: str, name: str) -> str:
    return str(folder_paths.get_full_path_or_raise(_folder(folder), name))


def _device_input() -> tuple[list[str], dict[str, str]]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["default", *gpus, "cpu"], {"tooltip": "Where the model runs. The default is ComfyUI's own choice."}


def _device(name: str) -> torch.device | None:
    return None if name == "default" else torch.device(name)


class _Node:
    CATEGORY = "tensorlift"
    FUNCTION = "run"


class _Action(_Node):
    """Runs in every prompt, whether or not its inputs have changed."""

    OUTPUT_NODE = True

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:
        return float("nan")


class TensorliftDiffusionModelLoader(_Node):
    DESCRIPTION = (
        "Streams a diffusion model from safetensors, GGUF or a pickle: its weights arrive just ahead of their use."
    )
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        hint = {"advanced": True, "tooltip": "As in Load Diffusion Model. A GGUF file keeps its own types."}
        return {
            "required": {"unet_name": (_names("diffusion_models"),), "device": _device_input()},
            "optional": {"weight_dtype": (list(_WEIGHT_DTYPES), hint)},
        }

    def run(self, unet_name: str, device: str, weight_dtype: str = "default") -> tuple[Any]:
        options = dict(_WEIGHT_DTYPES[weight_dtype])
        return (_loaders.diffusion_model(_device(device), _path("diffusion_models", unet_name), model_options=options),)


class TensorliftTextEncoderLoader(_Node):
    DESCRIPTION = "Streams a text encoder, or up to four that work together, from safetensors, GGUF or pickles."
    RETURN_TYPES = ("CLIP",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        names = _names("text_encoders")
        kinds = [loader.INPUT_TYPES()["required"]["type"][0] for loader in (nodes.CLIPLoader, nodes.DualCLIPLoader)]
        required = {"clip_name": (names,), "type": (list(dict.fromkeys(kinds[0] + kinds[1])),)}
        return {
            "required": required | {"device": _device_input()},
            "optional": {name: ([_NONE, *names], {"advanced": True}) for name in _MORE_ENCODERS},
        }

    def run(self, clip_name: str, type: str, device: str, **more: str) -> tuple[Any]:
        names = [clip_name, *(more.get(name, _NONE) for name in _MORE_ENCODERS)]
        clip = _loaders.text_encoder(
            _device(device),
            [_path("text_encoders", name) for name in names if name != _NONE],
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=getattr(comfy.sd.CLIPType, type.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION),
        )
        return (clip,)


class TensorliftCheckpointLoader(_Node):
    DESCRIPTION = "Streams a checkpoint's diffusion model and text encoders, and loads its VAE as usual."
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"ckpt_name": (_names("checkpoints"),), "device": _device_input()}}

    def run(self, ckpt_name: str, device: str) -> Any:
        embeddings = folder_paths.get_folder_paths("embeddings")
        path = _path("checkpoints", ckpt_name)
        return _loaders.checkpoint(_device(device), path, embedding_directory=embeddings)[:3]


class TensorliftPrefetch(_Action):
    DESCRIPTION = "Starts to read a model's file into spare RAM, and returns at once, so that it is cached when needed."
    RETURN_TYPES = ()

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        after = ("*", {"tooltip": "Waits for this. Without it, reading starts as soon as the model is known."})
        return {"required": {}, "optional": {"model": ("MODEL",), "clip": ("CLIP",), "after": after}}

    def run(self, model: Any = None, clip: Any = None, after: Any = None) -> tuple[()]:
        for patcher in filter(None, [model, clip and clip.patcher]):
            for checkpoint in _checkpoints_of(patcher):
                if not _files.prefetch(checkpoint):
                    logging.info(f"Tensorlift does not prefetch {checkpoint.files[0]}: it is over half of the RAM.")
        return ()


def _checkpoints_of(patcher: Any) -> list[Checkpoint]:
    if isinstance(patcher, StreamingPatcher):
        return list(patcher.weights.files.values())
    if not patcher.is_dynamic() or patcher.cached_patcher_init is None:
        return []  # it has been read whole
    source = patcher.cached_patcher_init[1][0]
    return [
        Checkpoint(path) for path in ([source] if isinstance(source, str) else source) if _files.is_safetensors(path)
    ]


class TensorliftStatistics(_Action):
    DESCRIPTION = "Says what would make loading faster, where weights stay, and what was read, how fast and why."
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"after": ("*", {"tooltip": "Any output. The report is made when it is ready."})}}

    def run(self, after: Any) -> dict[str, Any]:
        report = _report.report()
        return {"ui": {"text": [report]}, "result": (report,)}


TITLES: dict[type, str] = {
    TensorliftDiffusionModelLoader: "Stream Diffusion Model",
    TensorliftTextEncoderLoader: "Stream Text Encoder",
    TensorliftCheckpointLoader: "Stream Checkpoint",
    TensorliftPrefetch: "Prefetch Model",
    TensorliftStatistics: "Tensorlift Statistics",
}
