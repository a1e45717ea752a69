"""tensorlift.stream on a diffusers model's or pipeline's folder: it must be what from_pretrained makes of it."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.quantised import gguf_values, random_blocks, write_gguf
from support.streamed import assert_alike, assert_same_layout, unmap

import tensorlift

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

Wan = diffusers.WanTransformer3DModel
BF16 = torch.bfloat16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small Wan pipeline."""
    torch.manual_seed(0)
    text = transformers.UMT5Config(vocab_size=512, d_model=256, d_ff=512, num_layers=3)
    pipeline = diffusers.WanPipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text),
        transformer=Wan(num_attention_heads=2, text_dim=256, ffn_dim=512, num_layers=5, rope_max_seq_len=32),
        vae=diffusers.AutoencoderKLWan(base_dim=16, dim_mult=[1, 1, 2, 2], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    path = tmp_path_factory.mktemp("wan")
    pipeline.save_pretrained(path, max_shard_size="10MB")
    return path


def step(model):
    generator, dtype = torch.Generator().manual_seed(0), model.patch_embedding.weight.dtype
    video, text = (torch.randn(shape, generator=generator) for shape in ((1, 16, 2, 4, 4), (1, 8, 256)))
    time = torch.tensor([500], device=model.device)
    return model(video.to(model.device, dtype), time, text.to(model.device, dtype))[0]


def film(pipeline):
    size = {"height": 16, "width": 16, "num_frames": 5, "max_sequence_length": 16}
    generator = torch.Generator().manual_seed(0)
    return pipeline("a cat", "blur", num_inference_steps=2, generator=generator, output_type="pt", **size).frames


def original_name(name):
    """As in the files of Wan's authors, and of ComfyUI."""
    for ours, theirs in {
        "condition_embedder.time_embedder.linear_1": "time_embedding.0",
        "condition_embedder.time_embedder.linear_2": "time_embedding.2",
        "condition_embedder.text_embedder.linear_1": "text_embedding.0",
        "condition_embedder.text_embedder.linear_2": "text_embedding.2",
        "condition_embedder.time_proj": "time_projection.1",
        "attn1": "self_attn",
        "attn2": "cross_attn",
        ".to_out.0": ".o",
        ".to_": ".",
        ".scale_shift_table": ".modulation",
        "scale_shift_table": "head.modulation",
        "proj_out": "head.head",
        "ffn.net.0.proj": "ffn.0",
        "ffn.net.2": "ffn.2",
        "norm2": "norm3",
    }.items():
        name = name.replace(ours, theirs)
    return f"model.diffusion_model.{name}"


@pytest.mark.parametrize("dtype", [None, BF16])
def test_a_model_steps_as_from_pretrained_does(folder, dtype, device):
    streamed = tensorlift.stream(folder, subfolder="transformer", device=device, dtype=dtype)
    resident = Wan.from_pretrained(folder, subfolder="transformer", dtype=dtype).to(device)
    assert {each.dtype for each in streamed.parameters()} == {torch.float32, dtype or torch.float32}
    assert_same_layout(streamed, resident)
    assert_alike(step, streamed, resident)


def test_a_model_in_a_pytorch_file_steps_as_from_pretrained_does(folder, tmp_path):
    resident = Wan.from_pretrained(folder, subfolder="transformer")
    resident.save_config(tmp_path)
    torch.save(resident.state_dict(), tmp_path / "diffusion_pytorch_model.mine.bin")
    assert_alike(step, tensorlift.stream(tmp_path, device="cpu", variant="mine"), resident)


def test_a_pipelines_components_share_one_budget(folder, device):
    dtype = {"vae": torch.float32, "default": BF16}
    streamed = tensorlift.stream(folder, device=device, dtype=dtype)
    resident = diffusers.WanPipeline.from_pretrained(folder, dtype=dtype).to(device)
    names = ("text_encoder", "transformer", "vae")
    for name in names:
        assert_same_layout(getattr(streamed, name), getattr(resident, name))
    assert len({id(tensorlift.Streamer.of(getattr(streamed, name))) for name in names}) == 1
    assert_alike(film, streamed, resident)


def test_a_pipeline_takes_components_variants_and_sources(folder, tmp_path):
    resident = diffusers.WanPipeline.from_pretrained(folder)
    resident.save_pretrained(tmp_path)
    with torch.no_grad():
        resident.transformer.proj_out.weight.mul_(2)
        resident.text_encoder.shared.weight.neg_()
    resident.transformer.save_pretrained(tmp_path / "transformer", variant="mine")
    resident.text_encoder.save_pretrained(tmp_path / "other")
    source = {"text_encoder": tmp_path / "other"}
    streamed = tensorlift.stream(tmp_path, source, device="cpu", variant="mine", vae=resident.vae)
    assert streamed.vae is resident.vae
    assert_alike(film, streamed, resident)


def test_a_name_is_found_in_the_hubs_cache(folder, tmp_path):
    repository, commit = tmp_path / "models--org--wan", "0123456789" * 4
    shutil.copytree(folder, repository / "snapshots" / commit, copy_function=os.symlink)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    hub = {"cache_dir": tmp_path, "local_files_only": True}
    streamed = tensorlift.stream("org/wan", subfolder="transformer", device="cpu", **hub)
    assert len(list((folder / "transformer").glob("*.safetensors"))) > 1
    assert_alike(step, streamed, Wan.from_pretrained(folder / "transformer"))
    assert_alike(film, tensorlift.stream("org/wan", device="cpu", **hub), diffusers.WanPipeline.from_pretrained(folder))


def test_a_pipeline_that_fails_leaves_the_streamer_empty(folder, write):
    streamer = tensorlift.Streamer("cpu")
    with pytest.raises(TypeError, match="maps some of 'text_encoder', 'transformer', 'vae'"):
        tensorlift.stream(folder, {"unet": folder}, streamer=streamer)
    with pytest.raises(tensorlift.Error, match=r"lacks .*no place for 'other'"):
        tensorlift.stream(folder, {"vae": write({"other": torch.ones(1)})}, streamer=streamer)
    assert not streamer.stats()["blocks"]


@pytest.mark.parametrize("scheme", ["fp8", "gguf"])
def test_a_quantised_file_in_the_original_naming(scheme, folder, tmp_path, write, device):
    resident, stored = Wan.from_pretrained(folder / "transformer", dtype=BF16), {}
    for seed, (name, weight) in enumerate(resident.state_dict().items()):
        theirs = original_name(name)
        stored[theirs] = weight.float()
        if weight.ndim == 2 and scheme == "gguf":
            blocks = random_blocks("Q4_0", weight.shape, largest=0.1, seed=seed)
            stored[theirs] = (blocks, "Q4_0")
            weight.copy_(gguf_values(blocks, "Q4_0"))
        elif weight.ndim == 2:
            stored[theirs], scale = (weight * 100).to(torch.float8_e4m3fn), torch.tensor(0.01 + seed / 1e5)
            stored[theirs.removesuffix("weight") + "scale_weight"] = scale
            weight.copy_(stored[theirs].float() * scale)
    marker = {"model.diffusion_model.scaled_fp8": torch.zeros(2).to(torch.float8_e4m3fn)}
    source = write_gguf(tmp_path / "a.gguf", stored) if scheme == "gguf" else write(stored | marker)
    streamed = tensorlift.stream(folder / "transformer", source, device=device, dtype=BF16)
    assert_alike(step, streamed, resident.to(device))


def test_a_lora_is_loaded_into_a_streamed_pipeline(folder, tmp_path, device):
    peft = pytest.importorskip("peft")
    donor = Wan.from_pretrained(folder / "transformer")
    donor.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_out.0", "net.2"], init_lora_weights=False))
    diffusers.WanPipeline.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(donor))
    streamed = tensorlift.stream(folder, device=device)
    resident = diffusers.WanPipeline.from_pretrained(folder).to(device)
    plain = film(streamed)
    for pipeline in (streamed, resident):
        pipeline.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors", adapter_name="mine")
        pipeline.set_adapters("mine", 0.7)
    assert not torch.equal(film(streamed), plain)
    assert_alike(film, streamed, resident)
    streamed.unload_lora_weights()
    assert torch.equal(film(streamed), plain)


def test_a_wrong_shape_or_dtype_is_refused(folder):
    with pytest.raises(tensorlift.Error, match=r"is \[512, 256\] in the checkpoint and \[64, 256\] in the model"):
        tensorlift.stream(folder / "transformer", device="cpu", ffn_dim=64)
    with pytest.raises(ValueError, match=r"cannot compute in torch\.int8"):
        tensorlift.stream(folder / "transformer", device="cpu", dtype=torch.int8)


def test_another_thread_builds_ordinary_layers_while_a_model_is_built(folder):
    weights = []

    def initialised():
        layer = torch.nn.Linear(4, 4)
        torch.nn.init.constant_(layer.weight, 3)
        return layer.weight

    class Interrupted(Wan):
        @classmethod
        def from_config(cls, config):
            with ThreadPoolExecutor(1) as pool:
                weights.extend([initialised(), pool.submit(initialised).result()])
            return Wan.from_config(config)

    tensorlift.stream(folder / "transformer", device="cpu", model_class=Interrupted)
    assert weights[0].is_meta
    assert torch.equal(weights[1], torch.full((4, 4), 3.0))
    assert not initialised().is_meta


def fuse_lora(pipeline):
    generator = torch.Generator().manual_seed(1)
    shapes = {"lora_A": (4, 256), "lora_B": (256, 4)}
    pipeline.load_lora_weights(
        {
            f"transformer.blocks.{block}.attn1.to_v.{part}.weight": torch.randn(shape, generator=generator)
            for block in range(5)
            for part, shape in shapes.items()
        }
    )
    pipeline.fuse_lora(lora_scale=0.5)
    pipeline.unload_lora_weights()
    return pipeline


def cache_steps(pipeline):
    pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.9))
    return pipeline


@pytest.mark.parametrize(
    "edit",
    [fuse_lora, cache_steps, lambda pipeline: diffusers.WanPipeline.from_pipe(pipeline.to(BF16), dtype=torch.float32)],
)
def test_an_edited_pipeline_runs_and_saves_as_a_resident_one(folder, edit, device, tmp_path):
    pytest.importorskip("peft")
    theirs = edit(unmap(diffusers.DiffusionPipeline.from_pretrained(folder)).to(device))
    ours = edit(tensorlift.stream(folder, device=device, vram="24MiB"))
    assert torch.equal(film(ours), film(theirs))
    ours.transformer.save_pretrained(tmp_path, max_shard_size="5MB")
    saved, wanted = Wan.from_pretrained(tmp_path).state_dict(), theirs.transformer.state_dict()
    assert all(torch.equal(saved[name], each.cpu()) for name, each in wanted.items())


def original_file(folder, write):
    weights = Wan.from_pretrained(folder / "transformer").state_dict()
    return write({original_name(name): weight for name, weight in weights.items()})


@pytest.mark.parametrize(("model_class", "dtype"), [(Wan, BF16), (None, None)])
def test_a_single_file_steps_as_from_single_file_does(folder, write, device, model_class, dtype):
    file, given = original_file(folder, write), {"config": str(folder), "subfolder": "transformer", "dtype": dtype}
    before = tensorlift.stats()["bytes"]
    streamed = tensorlift.stream(file, model_class=model_class, device=device, **given)
    assert tensorlift.stats()["bytes"] - before < os.path.getsize(file) / 10
    resident = Wan.from_single_file(str(file), **given).to(device)
    assert_same_layout(streamed, resident)
    assert_alike(step, streamed, resident)


def test_a_single_gguf_file_takes_the_arguments_that_diffusers_does(folder, tmp_path):
    resident, stored = Wan.from_pretrained(folder / "transformer", dtype=BF16), {}
    for seed, (name, weight) in enumerate(resident.state_dict().items()):
        stored[original_name(name)] = weight.float()
        if weight.ndim == 2:
            blocks = random_blocks("Q8_0", weight.shape, largest=0.1, seed=seed)
            stored[original_name(name)] = (blocks, "Q8_0")
            weight.copy_(gguf_values(blocks, "Q8_0"))
    file, settings = write_gguf(tmp_path / "a.gguf", stored), diffusers.GGUFQuantizationConfig(compute_dtype=BF16)
    given = {"model_class": Wan, "config": folder / "transformer", "quantization_config": settings}
    assert_alike(step, tensorlift.stream(file, device="cpu", **given), resident)


def test_a_single_file_that_lacks_a_weight_is_refused(folder, write):
    weights = Wan.from_pretrained(folder / "transformer").state_dict()
    del weights["blocks.1.ffn.net.2.weight"]
    file = write({original_name(name): weight for name, weight in weights.items()})
    with pytest.raises(tensorlift.Error, match="lacks weights that WanTransformer3DModel needs"):
        tensorlift.stream(file, model_class=Wan, config=folder / "transformer", device="cpu")


def streamed_weights(model):
    return {name for name, each in model.named_parameters() if type(each) is not torch.nn.Parameter}


def test_a_loaded_pipeline_streams_and_keeps_its_edits(folder, device):
    peft = pytest.importorskip("peft")
    pipeline, resident = (diffusers.WanPipeline.from_pretrained(folder, dtype=BF16) for _ in range(2))
    for each in (pipeline, resident):
        torch.manual_seed(0)
        each.transformer.proj_out.weight.data[-1, -1] += 1
        each.transformer.add_adapter(peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False))
        each.text_encoder.resize_token_embeddings(520, mean_resizing=False)
    transformer = pipeline.transformer
    assert tensorlift.stream(pipeline, device=device) is pipeline
    assert pipeline.transformer is transformer
    assert {"blocks.0.attn1.to_q.base_layer.weight", "blocks.4.ffn.net.2.weight"} < streamed_weights(transformer)
    streamer = tensorlift.Streamer.of(pipeline)
    streamer.resize(vram="1GiB")
    edited = transformer.proj_out.weight.nbytes + pipeline.text_encoder.get_input_embeddings().weight.nbytes
    assert streamer.stats()["budget"]["vram"] == (1 << 30) - edited
    streamer.resize(vram=streamer.stats()["least_vram"] + edited)
    assert torch.equal(film(pipeline), film(unmap(resident.to(device))))


def test_a_loaded_pipeline_takes_a_source_for_what_has_no_folder(folder, tmp_path, write):
    pipeline, resident = (diffusers.WanPipeline.from_pretrained(folder) for _ in range(2))
    pipeline.transformer = resident.transformer = Wan.from_config(pipeline.transformer.config).eval()
    expected, file = film(resident), write(pipeline.transformer.state_dict())
    with pytest.raises(tensorlift.Error, match="'transformer' shares no weight with its checkpoint"):
        tensorlift.stream(pipeline, device="cpu")
    assert not streamed_weights(pipeline.text_encoder)
    tensorlift.stream(pipeline, {"transformer": file, "vae": None}, device="cpu")
    assert streamed_weights(pipeline.transformer)
    assert not streamed_weights(pipeline.vae)
    torch.testing.assert_close(film(pipeline), expected)


def test_a_loaded_pipeline_finds_its_variant_in_another_folder(folder, tmp_path):
    pipeline = diffusers.WanPipeline.from_pretrained(folder)
    expected = film(pipeline)
    pipeline.save_pretrained(tmp_path, variant="fp16")
    tensorlift.stream(pipeline, tmp_path, device="cpu")
    assert all(streamed_weights(each) for each in (pipeline.vae, pipeline.transformer, pipeline.text_encoder))
    torch.testing.assert_close(film(pipeline), expected)


def test_a_pipelines_single_file_takes_the_components_that_it_lacks(folder, write):
    class Pipeline(diffusers.WanPipeline, diffusers.loaders.FromSingleFileMixin):
        pass

    file, whole = original_file(folder, write), diffusers.WanPipeline.from_pretrained(folder)
    given = {"config": str(folder), "vae": whole.vae, "text_encoder": whole.text_encoder}
    streamed = tensorlift.stream(file, model_class=Pipeline, device="cpu", **given)
    assert streamed_weights(streamed.transformer)
    assert not streamed_weights(streamed.text_encoder)
    assert_alike(film, streamed, Pipeline.from_single_file(str(file), **given))
