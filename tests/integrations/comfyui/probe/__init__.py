"""Nodes that the tests add to ComfyUI, to make inputs, to act as other people's nodes do, and to look inside."""

import collections
import contextlib
import ctypes
import json
import mmap
import pkgutil
import sys
import threading
from pathlib import Path
from unittest import mock

import comfy.model_management
import comfy.utils
import safetensors.torch
import torch

NODE_CLASS_MAPPINGS = {}


def node(*returns, **inputs):
    """One that returns nothing is an output, whose function's result the tests get as JSON."""

    def register(function):
        def run(self, **given):
            result = function(**given)
            return (result,) if returns else {"ui": {"json": [json.dumps(result)]}}

        members = {"RETURN_TYPES": returns, "OUTPUT_NODE": not returns, "FUNCTION": "run", "run": run}
        members["INPUT_TYPES"] = classmethod(lambda cls: {"required": {name: (kind,) for name, kind in inputs.items()}})
        if not returns:
            members["IS_CHANGED"] = classmethod(lambda cls, **given: float("nan"))
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return register


@node("CONDITIONING", seed="INT")
def Prompt(seed):
    return [[torch.randn(1, 8, 4096, generator=torch.Generator().manual_seed(seed)), {}]]


@node(value="*")
def Values(value):
    tensor = value["samples"] if isinstance(value, dict) else value[0][0] if isinstance(value, list) else value
    return tensor.flatten()[:65536].tolist()


@node(value="*")
def Streams(value):
    return type(getattr(value, "patcher", value)).__name__ == "StreamingPatcher"


@node()
def Counters():
    budgets = getattr(sys.modules.get("tensorlift.integrations.comfyui._budget"), "Budget", None)
    reports = [budget.streamer.stats() for budget in budgets.by_device.values()] if budgets else []
    return {"engine": sys.modules["tensorlift"].stats(), "streamer": reports[0] if reports else None}


@node(target="STRING", how="STRING")
def WithBrokenHook(target, how):
    """The features that are then off, and the error of the loader node or of a LoRA on its model."""
    import nodes

    from tensorlift.integrations.comfyui import _features

    def streams():
        loader = nodes.NODE_CLASS_MAPPINGS["TensorliftDiffusionModelLoader"]()
        model = loader.run("bf16.safetensors", "cpu")[0]
        lora = safetensors.torch.load_file(sys.modules["folder_paths"].get_full_path("loras", "1.safetensors"))
        model = comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0)[0]
        comfy.model_management.load_models_gpu([model])

    original = pkgutil.resolve_name(target)
    broken = {
        "gone": None,
        "true": True,
        "other parameters": lambda renamed: None,
        "stock's result doubled": lambda *arguments, **options: original(*arguments, **options) * 2,
        "does nothing": lambda *arguments, **options: None,
    }[how]
    try:
        with mock.patch(target, broken):
            _features.check_signatures()
            _features.require()
            try:
                error = streams()
            except sys.modules["tensorlift"].Error as raised:
                error = str(raised)
            return {"off": sorted(_features.failures), "error": error}
    finally:
        _features.check_signatures()


@node(name="STRING", kind="STRING")
def PatchingCosts(name, kind):
    """How often a LoRA is applied in three steps of a model that fits, and whether it leaves a trace."""
    import nodes

    from tensorlift.integrations.comfyui import _loaders, _lora

    def step(patcher):
        comfy.model_management.load_models_gpu([patcher])
        dtype = patcher.model.manual_cast_dtype or patcher.model.get_dtype()
        return patcher.model.diffusion_model.blocks[0].ffn(torch.ones(1, 256, dtype=dtype))

    path = sys.modules["folder_paths"].get_full_path("diffusion_models", name)
    options = {} if kind == "default" else {"dtype": getattr(torch, kind)}
    model = _loaders.diffusion_model(None, path, model_options=options)
    tuned, plain = nodes.LoraLoaderModelOnly().load_lora_model_only(model, "1.safetensors", 1.0)[0], step(model)
    with mock.patch.object(_lora, "apply", wraps=_lora.apply) as apply:
        results = [step(tuned) for _ in range(3)]
        applied = max(collections.Counter(call.args[2] for call in apply.call_args_list).values())
    model.weights.budget.streamer.trim()
    results.append(step(tuned))
    repeats = all(torch.equal(each, results[0]) for each in results) and not torch.equal(results[0], plain)
    return {"applied": applied, "repeats": repeats, "restored": torch.equal(step(model), plain)}


@node()
def WatchesTheQueue():
    handlers = sys.modules["server"].PromptServer.instance.on_prompt_handlers
    return sum(type(each).__module__.startswith("tensorlift.") for each in handlers) == 1


@node()
def Prefetched():
    for thread in threading.enumerate():
        if thread.name == "tensorlift prefetch":
            thread.join()
    return sys.modules["tensorlift"].stats()["bytes"]


@node(mib="INT")
def FixBudget(mib):
    from tensorlift.integrations.comfyui._budget import Budget

    Budget.of(torch.device("cpu")).streamer.resize(mib << 20)


@node(path="STRING")
def OwnLoader(path):
    return {name: tensor.float().sum().item() for name, tensor in safetensors.torch.load_file(path).items()}


class Mapping:
    """comfy-aimdo's, which cannot be loaded without an NVIDIA driver."""

    def __init__(self, path):
        with open(path, "rb") as file:
            self.map = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE)
        self.name = path

    def get_file_handle(self):
        return self

    def get(self):
        return ctypes.addressof(ctypes.c_char.from_buffer(self.map))


@node(path="STRING", lazily="BOOLEAN")
def HostLoader(path, lazily):
    with contextlib.ExitStack() as stack:
        if lazily:
            stack.enter_context(mock.patch("comfy.memory_management.aimdo_enabled", True))
            stack.enter_context(mock.patch("comfy_aimdo.model_mmap.ModelMMAP", Mapping))
        tensors = comfy.utils.load_torch_file(path)
    for thread in threading.enumerate():
        if thread.name == "tensorlift prefetch":
            thread.join()
    slices = [getattr(tensor.untyped_storage(), "_comfy_tensor_file_slice", None) for tensor in tensors.values()]
    files = sorted({piece.file_ref.name for piece in slices if piece})
    return {"sums": {name: tensor.float().sum().item() for name, tensor in tensors.items()}, "lazy_from": files}


@node(path="STRING", ram="INT")
def IsMapped(path, ram):
    with mock.patch("tensorlift.integrations.comfyui._files.total_ram", return_value=ram):
        tensors = comfy.utils.load_torch_file(path)
    return bool(tensors) and path in Path("/proc/self/maps").read_text()


@node("MODEL", name="STRING", streaming="BOOLEAN")
def FastFp8Loader(name, streaming):
    """As on a card that multiplies in FP8."""
    import nodes

    with mock.patch("comfy.model_management.supports_fp8_compute", return_value=True):
        if streaming:
            return nodes.NODE_CLASS_MAPPINGS["TensorliftDiffusionModelLoader"]().run(name, "default")[0]
        return nodes.UNETLoader().load_unet(name, "default")[0]


@node("MODEL", name="STRING")
def LazyLayersLoader(name):
    """As with dynamic VRAM, under which layers are built without weights: at first on Windows, later everywhere."""
    import nodes

    with mock.patch("comfy.memory_management.aimdo_enabled", True), mock.patch("comfy.model_management.WINDOWS", True):
        return nodes.NODE_CLASS_MAPPINGS["TensorliftDiffusionModelLoader"]().run(name, "default")[0]


@node(name="STRING")
def SeenDuringBuild(name):
    """ComfyUI's settings before a streaming load, and during it on the loading thread and on another."""
    import nodes

    seen, archive = {}, comfy.model_management.archive_model_dtypes

    def look(who):
        flag, patcher = comfy.cli_args.args.fp8_e4m3fn_unet, comfy.model_patcher.CoreModelPatcher.__name__
        seen[who] = [flag, patcher, str(comfy.model_management.get_torch_device())]

    def midway(model):
        look("loader")
        thread = threading.Thread(target=look, args=["other"])
        thread.start()
        thread.join()
        archive(model)

    look("before")
    with mock.patch("comfy.model_management.archive_model_dtypes", midway):
        nodes.NODE_CLASS_MAPPINGS["TensorliftDiffusionModelLoader"]().run(name, "cpu:0")
    look("after")
    return seen


@node("MODEL", model="MODEL", purpose="STRING")
def Copy(model, purpose):
    if purpose == "training":
        return model.clone(force_deepcopy=True)
    if purpose == "another device":
        return model.deepclone_multigpu(new_load_device=torch.device("cpu", 0))
    moved = model.clone()
    moved.load_device = torch.device("cpu", 1)
    return moved


@node("MODEL", model="MODEL")
def Seeded(model):
    torch.manual_seed(0)
    return model


@node("MODEL", model="MODEL")
def PatchEachWeight(model):
    for key in model.weights.originals:
        model.patch_weight_to_device(key, model.load_device)
    return model


@node(free="INT", reserve="INT")
def SmallGpu(free, reserve):
    """ComfyUI's memory manager as on a card with `free` MiB. Gives the MiB that two experts are allowed, and hold."""
    import nodes

    from tensorlift.integrations.comfyui._budget import Budget

    management, budget = comfy.model_management, Budget.of(torch.device("cpu"))

    def free_memory(device=None, torch_free_too=False):
        left = (free << 20) - budget.streamer.stats()["used"]["vram"]
        return (left, 0) if torch_free_too else left

    management.unload_all_models()
    card = {"is_device_cpu": lambda device: False, "get_free_memory": free_memory, "EXTRA_RESERVED_VRAM": reserve << 20}
    card |= {"vram_state": management.VRAMState.NORMAL_VRAM, "MIN_WEIGHT_MEMORY_RATIO": 0}
    loader, seen = nodes.NODE_CLASS_MAPPINGS["TensorliftDiffusionModelLoader"](), []
    with mock.patch.object(budget, "_on_cpu", False):
        experts = [loader.run(f"{name}.safetensors", "cpu")[0] for name in ("bf16", "other")]
        with mock.patch.multiple(management, **card):
            for expert in experts:
                expert.load_device = torch.device("cpu", 0)  # which the manager does not take for the CPU
                management.load_models_gpu([expert], memory_required=1000 << 20)
                expert.pre_run()
                expert.model.diffusion_model(torch.ones(1, 16, 1, 4, 4), torch.ones(1), torch.ones(1, 8, 4096))
                expert.cleanup()
                held = [each.loaded_size() >> 20 for each in experts]
                seen.append({"allowed": budget.streamer.stats()["budget"]["vram"] >> 20, "held": held})
            management.free_memory(free_memory() + (1 << 20), expert.load_device)
            seen.append({"held": [each.loaded_size() >> 20 for each in experts]})
            management.free_memory(1e30, expert.load_device)
    budget.streamer.resize()
    return seen
