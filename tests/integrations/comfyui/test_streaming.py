"""Streamed models against the same workflow in a ComfyUI without Tensorlift."""

import subprocess

import pytest
import torch
from safetensors.torch import load_file
from support.comfyui import Graph, saved
from support.command import wait_for
from support.tensors import assert_same


def by_stock_loader(graph, name):
    return graph.UNETLoader(unet_name=name, weight_dtype="default")


def by_node(graph, name):
    return graph.TensorliftDiffusionModelLoader(unet_name=name, device="cpu")


def with_loras(graph, model, **strengths):
    for name, strength in strengths.items():
        file = {"one": "1", "two": "2"}.get(name, name) + ".safetensors"
        model = graph.LoraLoaderModelOnly(model=model, lora_name=file, strength_model=strength)
    return model


def sample(graph, model, latent=None, steps=2, seed=1, sampler="euler", positive=None):
    latent = latent or graph.EmptyHunyuanLatentVideo(width=32, height=32, length=5, batch_size=1)
    prompts = {"positive": positive or graph.Prompt(seed=1), "negative": graph.Prompt(seed=2)}
    settings = {"seed": seed, "steps": steps, "cfg": 2, "sampler_name": sampler, "scheduler": "simple", "denoise": 0.9}
    return graph.KSampler(model=model, latent_image=latent, **prompts, **settings)


def output(server, load, name, seed=1, **loras):
    def build(graph):
        return graph.Values(value=sample(graph, with_loras(graph, load(graph, name), **loras), seed=seed))

    values = torch.tensor(server.run(build))
    assert values.isfinite().all()
    return values


def counters(server, load, *names):
    """The prompt names the loaders, or ComfyUI would drop their models."""
    return server.run(lambda graph: (graph.Counters(), *(graph.Streams(value=load(graph, name)) for name in names)))[0]


def distance(one, other):
    return (one - other).norm() / other.norm()


@pytest.mark.parametrize("name", ["bf16.safetensors", "scaled.safetensors", "scaled-old.safetensors"])
def test_the_output_is_the_stock_loaders_bit_for_bit(stock, packed, forced, name):
    expected = output(stock, by_stock_loader, name)
    assert torch.equal(output(packed, by_node, name), expected)
    assert torch.equal(output(forced, by_stock_loader, name), expected)


@pytest.mark.parametrize("dtype", ["fp8_e4m3fn", "fp8_e5m2"])
def test_the_stock_loaders_choice_of_dtype_is_kept(stock, forced, dtype):
    def load(graph, name):
        return graph.UNETLoader(unet_name=name, weight_dtype=dtype)

    assert torch.equal(output(forced, load, "bf16.safetensors"), output(stock, load, "bf16.safetensors"))


def test_the_stock_loader_streams_only_when_it_must_or_is_told_to(packed, forced):
    def build(graph):
        return graph.Streams(value=by_stock_loader(graph, "bf16.safetensors"))

    assert [packed.run(build), forced.run(build)] == [False, True]


def test_gguf_gives_the_output_of_its_dequantised_values(stock, packed):
    expected = output(stock, by_stock_loader, "q8-expanded.safetensors", one=1)
    assert distance(output(packed, by_node, "q8.gguf", one=1), expected) < 1e-5
    assert torch.equal(output(packed, by_node, "q8.gguf"), output(stock, by_stock_loader, "q8-expanded.safetensors"))


def test_comfyuis_fp8_flag_spares_gguf_and_still_applies_to_safetensors(packed, narrowing):
    assert torch.equal(output(narrowing, by_node, "q8.gguf"), output(packed, by_node, "q8.gguf"))
    expected = output(narrowing, by_stock_loader, "bf16.safetensors")
    assert torch.equal(output(narrowing, by_node, "bf16.safetensors"), expected)
    assert not torch.equal(output(packed, by_node, "bf16.safetensors"), expected)


@pytest.mark.parametrize("loras", [{"one": 1, "two": -0.5}, {"two": 1, "difference": 0.5}])
def test_loras_agree_with_the_stock_loader_within_rounding(stock, forced, loras):
    expected = output(stock, by_stock_loader, "bf16.safetensors", **loras)
    assert distance(output(stock, by_stock_loader, "bf16.safetensors"), expected) > 0.05
    assert distance(output(forced, by_stock_loader, "bf16.safetensors", **loras), expected) < 1e-5


def test_layers_that_are_built_without_weights_give_the_same_output(stock, packed):
    def load(graph, name):
        return graph.LazyLayersLoader(name=name)

    assert torch.equal(output(packed, load, "bf16.safetensors"), output(stock, by_stock_loader, "bf16.safetensors"))


@pytest.mark.parametrize(("name", "fast"), [("scaled", False), ("scaled", True), ("e5m2", True)])
def test_loras_on_scaled_fp8_differ_by_the_rounding_of_fp8(stock, packed, name, fast):
    def loader(streaming):
        ordinary = by_node if streaming else by_stock_loader
        return (lambda graph, name: graph.FastFp8Loader(name=name, streaming=streaming)) if fast else ordinary

    name += ".safetensors"
    plain, expected = output(stock, loader(False), name), output(stock, loader(False), name, one=1, two=1)
    assert torch.equal(output(packed, loader(True), name), plain)
    assert distance(output(packed, loader(True), name, one=1, two=1), expected) < distance(plain, expected) / 5


def test_a_stronger_lora_on_streamed_fp8_gets_its_own_scale(stock, forced):
    def loader(streaming):
        return lambda graph, name: graph.FastFp8Loader(name=name, streaming=streaming)

    weak = output(forced, loader(True), "scaled.safetensors", one=0.1)
    expected = output(stock, loader(False), "scaled.safetensors", one=8)
    assert distance(output(forced, loader(True), "scaled.safetensors", one=8), expected) < distance(weak, expected) / 3
    assert torch.equal(output(forced, loader(True), "scaled.safetensors", one=0.1), weak)


def test_changing_a_lora_rereads_nothing_and_leaves_no_trace(packed, models):
    plain = output(packed, by_node, "other.safetensors")
    first = output(packed, by_node, "other.safetensors", one=1)
    before = counters(packed, by_node, "other.safetensors")
    assert not torch.equal(output(packed, by_node, "other.safetensors", one=0.5), first)
    assert torch.equal(output(packed, by_node, "other.safetensors"), plain)
    lora = sum(
        each.nbytes
        for name, each in load_file(models / "loras/1.safetensors").items()
        if ".lora_" in name and ".ffn." in name
    )
    assert packed.counters()["engine"]["bytes"] - lora == before["engine"]["bytes"] > 0


def test_two_experts_share_one_budget(stock, forced):
    def build(graph):
        high, low = (by_stock_loader(graph, f"{name}.safetensors") for name in ("bf16", "other"))
        low = graph.ModelSamplingSD3(model=low, shift=5)
        return graph.Values(value=sample(graph, low, sample(graph, high, sampler="uni_pc"), sampler="dpmpp_2m"))

    assert forced.run(build) == stock.run(build)
    report = counters(forced, by_stock_loader, "bf16.safetensors", "other.safetensors")["streamer"]
    assert {"bf16.safetensors", "other.safetensors"} <= {block["model"] for block in report["blocks"]}
    assert 0 < report["used"]["vram"] <= 17 << 20


def test_a_lora_that_is_hooked_to_one_prompt_applies_to_it_alone(stock, forced):
    def build(graph):
        hooks = graph.CreateHookLora(lora_name="1.safetensors", strength_model=1, strength_clip=0)
        positive = graph.ConditioningSetProperties(
            cond_NEW=graph.Prompt(seed=1), strength=1, set_cond_area="default", hooks=hooks
        )
        return graph.Values(value=sample(graph, by_stock_loader(graph, "bf16.safetensors"), positive=positive))

    expected = torch.tensor(stock.run(build))
    assert distance(output(stock, by_stock_loader, "bf16.safetensors"), expected) > 0.05
    assert distance(torch.tensor(forced.run(build)), expected) < 1e-5


def test_streamed_models_can_be_merged_and_saved(stock, forced):
    def build(graph):
        first, second = (by_stock_loader(graph, f"{name}.safetensors") for name in ("bf16", "other"))
        merged = graph.ModelMergeSimple(model1=first, model2=with_loras(graph, second, one=1), ratio=0.3)
        graph.ModelSave(model=merged, filename_prefix="merged")
        return graph.Values(value=sample(graph, merged))

    assert forced.run(build) == stock.run(build)
    assert_same(saved(forced, "merged"), saved(stock, "merged"))


def saving(server, prefix, build):
    def whole(graph):
        build(graph)
        return graph.Streams(value=graph.Prompt(seed=0))

    server.run(whole)
    return saved(server, prefix)


@pytest.mark.parametrize("streamed", ["first", "second", "both"])
def test_a_lora_that_is_extracted_is_the_stock_loaders(stock, packed, streamed):
    def extract(server, first, second):
        def build(graph):
            tuned = with_loras(graph, first(graph, "other.safetensors"), one=1, difference=0.1)
            difference = graph.ModelMergeSubtract(model1=tuned, model2=second(graph, "bf16.safetensors"), multiplier=1)
            options = {"rank": 4, "lora_type": "full_diff", "bias_diff": True}
            graph.LoraSave(model_diff=difference, filename_prefix=f"lora-{streamed}", **options)

        return saving(server, f"lora-{streamed}", build)

    loaders = [by_node if streamed in (place, "both") else by_stock_loader for place in ("first", "second")]
    assert_same(extract(packed, *loaders), extract(stock, by_stock_loader, by_stock_loader))


@pytest.mark.parametrize("change", ["none", "lora", "merge"])
@pytest.mark.parametrize("name", ["scaled", "narrowed"])
def test_an_fp8_model_is_saved_and_merged_as_by_the_stock_loader(stock, forced, name, change):
    def model(graph):
        file, dtype = ("scaled", "default") if name == "scaled" else ("bf16", "fp8_e4m3fn")
        loaded = graph.UNETLoader(unet_name=f"{file}.safetensors", weight_dtype=dtype)
        if change == "merge":
            return graph.ModelMergeSimple(model1=loaded, model2=by_stock_loader(graph, "other.safetensors"), ratio=0.7)
        return with_loras(graph, loaded, one=1) if change == "lora" else loaded

    def build(graph):
        graph.ModelSave(model=model(graph), filename_prefix=f"{name}-{change}")

    assert_same(*(saving(server, f"{name}-{change}", build) for server in (forced, stock)))
    if change == "merge":
        ours, theirs = (
            each.run(lambda graph: graph.Values(value=sample(graph, model(graph)))) for each in (forced, stock)
        )
        assert ours == theirs


def test_a_node_that_patches_weights_itself_patches_them_once(stock, packed):
    def load(graph, name):
        return graph.PatchEachWeight(model=with_loras(graph, by_node(graph, name), two=1))

    expected = output(stock, by_stock_loader, "other.safetensors", two=1)
    assert distance(output(packed, load, "other.safetensors"), expected) < 1e-5
    assert torch.equal(
        output(packed, by_node, "other.safetensors"), output(stock, by_stock_loader, "other.safetensors")
    )


def test_a_lora_is_trained_as_on_the_stock_loaders_model(stock, packed):
    def trained(server, load):
        def build(graph):
            inputs = server.call("/object_info/TrainLoraNode")["TrainLoraNode"]["input"]["required"]
            settings = {name: kind[1]["default"] for name, kind in inputs.items() if "default" in kind[-1]}
            settings |= {"steps": 2, "training_dtype": "fp32", "lora_dtype": "fp32", "bypass_mode": False}
            latents = graph.EmptyHunyuanLatentVideo(width=32, height=32, length=1, batch_size=1)
            model = graph.Seeded(model=load(graph, "bf16.safetensors"))
            lora = graph.TrainLoraNode(model=model, latents=latents, positive=graph.Prompt(seed=1), **settings)
            graph.SaveLoRA(lora=lora, prefix="trained")

        return saving(server, "trained", build)

    torch.testing.assert_close(trained(packed, by_node), trained(stock, by_stock_loader))


def test_training_on_gguf_is_refused_with_advice(packed):
    if "SelectModelDevice" not in packed.call("/object_info/SelectModelDevice"):
        pytest.skip("this ComfyUI makes no copy to train on")

    def build(graph):
        graph.Streams(value=graph.Copy(model=by_node(graph, "q8.gguf"), purpose="training"))

    assert "cannot read GGUF. Load a safetensors file" in packed.error(build)


@pytest.mark.parametrize(("purpose", "streams"), [("another device", True), ("training", False)])
def test_comfyuis_own_copies_of_a_streamed_model_work(stock, packed, purpose, streams):
    if "SelectModelDevice" not in packed.call("/object_info/SelectModelDevice"):
        pytest.skip("this ComfyUI makes no such copies")

    def load(graph, name):
        return graph.Copy(model=with_loras(graph, by_node(graph, name), one=1), purpose=purpose)

    expected = output(stock, by_stock_loader, "bf16.safetensors", one=1)
    assert distance(output(packed, load, "bf16.safetensors"), expected) < 1e-5
    assert packed.run(lambda graph: graph.Streams(value=load(graph, "bf16.safetensors"))) == streams


def test_moving_a_streamed_model_is_refused_with_advice(packed):
    def build(graph):
        graph.Values(value=sample(graph, graph.Copy(model=by_node(graph, "bf16.safetensors"), purpose="moving")))

    assert "cannot be moved to cpu:1. Choose the device in Tensorlift's loader node" in packed.error(build)


def test_an_interrupt_leaves_the_model_usable(stock, forced):
    graph = Graph()
    graph.Values(value=sample(graph, by_stock_loader(graph, "bf16.safetensors"), steps=9999))
    job = forced.submit(graph)
    wait_for(lambda: "/9999 [" in forced.log.read_text().split("0/9999", 1)[-1], 120)
    forced.call("/interrupt", {})
    assert "execution_interrupted" in dict(forced.wait(job)["status"]["messages"])
    expected = output(stock, by_stock_loader, "bf16.safetensors", seed=7)
    assert torch.equal(output(forced, by_stock_loader, "bf16.safetensors", seed=7), expected)


def test_unloading_gives_the_device_back_and_freeing_ends_the_model(packed):
    expected = output(packed, by_node, "bf16.safetensors")
    assert counters(packed, by_node, "bf16.safetensors")["streamer"]["used"]["vram"] > 0
    packed.call("/free", {"unload_models": True})
    wait_for(lambda: counters(packed, by_node, "bf16.safetensors")["streamer"]["used"]["vram"] == 0)
    assert torch.equal(output(packed, by_node, "bf16.safetensors"), expected)
    packed.call("/free", {"free_memory": True})
    wait_for(lambda: not packed.counters()["streamer"]["blocks"])
    assert "memory leak" not in packed.log.read_text()


def test_the_budget_is_what_comfyui_allows_after_reserve_vram(packed):
    """Activations take 1,000 MiB, and the experts' small weights are not seen by the mock card."""
    first, second, squeezed = packed.run(lambda graph: graph.SmallGpu(free=1500, reserve=482))
    assert first["allowed"] == second["allowed"] == 18
    assert first["held"][0] > 0 == first["held"][1]
    assert second["held"][0] < min(first["held"][0], second["held"][1])
    assert sum(squeezed["held"]) < sum(second["held"])
    assert packed.run(lambda graph: graph.SmallGpu(free=1500, reserve=400))[0]["allowed"] == 100
    assert 0 < packed.run(lambda graph: graph.SmallGpu(free=1500, reserve=9000))[0]["allowed"] < 18


def test_a_file_that_is_no_model_is_refused_by_name(packed, models):
    (models / "diffusion_models/cut.gguf").write_bytes((models / "diffusion_models/q8.gguf").read_bytes()[:100_000])
    assert "cut.gguf is cut short" in packed.error(lambda graph: graph.Streams(value=by_node(graph, "cut.gguf")))
    assert output(packed, by_node, "q8.gguf").any()


def test_a_tlpack_is_listed_and_gives_its_originals_output(stock, packed, forced, models, command):
    folder = models / "diffusion_models"
    subprocess.run([command, "convert", folder / "scaled.safetensors", folder / "scaled.tlpack"], check=True)
    expected = output(stock, by_stock_loader, "scaled.safetensors")
    for server, load in (packed, by_stock_loader), (packed, by_node), (forced, by_stock_loader):
        assert torch.equal(output(server, load, "scaled.tlpack"), expected)
    assert forced.run(lambda graph: graph.Streams(value=by_stock_loader(graph, "scaled.tlpack")))
