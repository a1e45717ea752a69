"""What the pack does by itself: the self-test, patching once, prefetching and reloading."""

import os
import shutil
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from integrations.comfyui.test_streaming import by_node, by_stock_loader, output
from safetensors.torch import load_file
from support.comfyui import Graph

from tensorlift.integrations._patching.host import Host

STREAMING, LORAS = "streaming", "LoRA support for streamed models"
MERGING, QUANTISED = "merging and saving of streamed models", "streaming of quantised models"


@pytest.mark.parametrize(
    ("target", "how", "off"),
    [
        ("comfy.memory_management.aimdo_enabled", "true", []),  # as on a GPU, which must turn nothing off
        ("comfy.memory_management.aimdo_enabled", "gone", ["faster loading of files"]),
        ("comfy.sd.load_diffusion_model", "other parameters", [STREAMING]),
        ("comfy.sd.load_clip", "other parameters", ["streaming of text encoders"]),
        ("comfy.sd.load_checkpoint_guess_config", "gone", ["streaming of checkpoints"]),
        ("comfy.model_patcher.ModelPatcher.partially_unload", "other parameters", [STREAMING]),
        ("comfy.model_patcher.ModelPatcher.use_ejected", "gone", [STREAMING]),
        ("comfy.patcher_extension.CallbacksMP", "gone", [STREAMING]),
        ("comfy.model_patcher.ModelPatcher.patch_hook_weight_to_device", "other parameters", [LORAS]),
        ("comfy.weight_adapter.LoRAAdapter.calculate_weight", "stock's result doubled", [LORAS]),
        ("comfy.model_patcher.ModelPatcher.get_key_patches", "other parameters", [MERGING]),
        ("comfy.quant_ops.QuantizedTensor.__tensor_unflatten__", "does nothing", [QUANTISED]),
    ],
)
def test_a_broken_hook_turns_off_its_feature_alone_and_says_so(packed, target, how, off):
    seen = len(packed.log.read_text())
    result = packed.run(lambda graph: graph.WithBrokenHook(target=target, how=how))
    assert result["off"] == off
    for feature in off:
        assert f"Tensorlift's {feature} is off" in packed.log.read_text()[seen:]
    if off in ([STREAMING], [LORAS]):
        assert f"Tensorlift's {off[0]} is off" in result["error"]
    else:
        assert result["error"] is None


@pytest.mark.parametrize(("name", "kind"), [("bf16", "bfloat16"), ("bf16", "float8_e4m3fn"), ("scaled", "default")])
def test_a_lora_is_applied_once_to_a_weight_that_stays(packed, name, kind):
    costs = packed.run(lambda graph: graph.PatchingCosts(name=f"{name}.safetensors", kind=kind))
    assert costs == {"applied": 1, "repeats": True, "restored": True}


@pytest.mark.parametrize("load", [by_node, by_stock_loader])
def test_a_touched_or_replaced_file_is_reloaded(stock, forced, models, load):
    folder, name = models / "diffusion_models", f"{load.__name__}.safetensors"
    first, second = (output(stock, by_stock_loader, f"{each}.safetensors", seed=5) for each in ("bf16", "other"))
    shutil.copy(folder / "bf16.safetensors", folder / name)
    output(forced, load, name)
    os.utime(folder / name, (1e9, 1e9))
    assert torch.equal(output(forced, load, name, seed=5), first)
    os.replace(shutil.copy(folder / "other.safetensors", folder / "new"), folder / name)
    assert torch.equal(output(forced, load, name, seed=5), second)


@pytest.mark.parametrize("wrapper", [None, "state_dict", "module"])
def test_a_pickle_streams_as_comfyui_unwraps_it(stock, forced, models, wrapper):
    weights, name = load_file(models / "diffusion_models/bf16.safetensors"), f"{wrapper}.ckpt"
    others = {"step": 3, "ema": {name: torch.zeros(1) for name in weights}} if wrapper == "state_dict" else {}
    torch.save({wrapper: weights} | others if wrapper else weights, models / "diffusion_models" / name)
    expected = output(stock, by_stock_loader, name)
    for load in (by_node, by_stock_loader):
        assert forced.run(lambda graph, load=load: graph.Streams(value=load(graph, name)))
        assert torch.equal(output(forced, load, name), expected)


def test_a_queued_prompts_model_is_read_ahead_once(packed, models):
    path = shutil.copy(models / "diffusion_models/bf16.safetensors", models / "diffusion_models/ahead.safetensors")

    def read_for_prompt():
        before = packed.run(lambda graph: graph.Prefetched())
        packed.run(lambda graph: graph.Streams(value=by_node(graph, path.name)))  # which never runs the model
        return packed.run(lambda graph: graph.Prefetched()) - before

    packed.run(lambda graph: graph.Streams(value=by_node(graph, "bf16.safetensors")))  # the self-test reads too
    first, second = read_for_prompt(), read_for_prompt()
    assert first - second == pytest.approx(path.stat().st_size, rel=0.01)


def test_models_are_fetched_in_the_order_in_which_they_run(without_comfyui):
    returns = {"Unet": "MODEL", "Lora": "MODEL", "Clip": "CLIP", "Vae": "VAE", "Encode": "CONDITIONING"}
    returns |= {"Sample": "LATENT", "Decode": "IMAGE"}
    classes = {name: SimpleNamespace(RETURN_TYPES=(kind,)) for name, kind in returns.items()}
    classes["Save"] = SimpleNamespace(RETURN_TYPES=(), OUTPUT_NODE=True)
    graph = Graph()
    vae, low, high = graph.Vae(name="vae.pt"), graph.Unet(name="low.gguf"), graph.Unet(name="high.gguf")
    graph.Sample(model=graph.Unet(name="unconnected.gguf"))
    text = graph.Encode(clip=graph.Clip(name="t5.safetensors"), text="a fox")
    rough = graph.Sample(model=graph.Lora(model=high, name="lora.sft"), positive=text)
    graph.Save(images=graph.Decode(vae=vae, samples=graph.Sample(model=low, positive=text, latent=rough)))
    found = [name for _, name in without_comfyui("_prompts").in_order_of_use(graph, classes)]
    assert found == ["t5.safetensors", "high.gguf", "lora.sft", "low.gguf", "vae.pt"]


def test_comfyui_records_no_allocations_while_a_streamed_model_is_in_use(without_comfyui):
    loaders, prefetch, host = without_comfyui("_loaders"), ModuleType("prefetch"), Host("comfyui")
    prefetch.malloc_graph_enabled = lambda device: True
    loaders.comfy.model_prefetch, loaded = prefetch, loaders.comfy.model_management.loaded_models
    with mock.patch.dict(sys.modules, prefetch=prefetch):
        loaders._spare_allocation_graphs(host)
    loaded.return_value = [object()]
    assert prefetch.malloc_graph_enabled("cuda")
    loaded.return_value = [object(), loaders.StreamingPatcher()]
    assert not prefetch.malloc_graph_enabled("cuda")
