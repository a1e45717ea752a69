"""`convert`, with results that the real libraries load."""

import json
import os
import subprocess

import pytest
import safetensors.torch
import torch
from support.tensors import assert_same, every_dtype, noise

import tensorlift


def test_every_dtype_is_copied_bit_for_bit(write, tmp_path):
    tensors = every_dtype()
    assert tensorlift.convert(write(tensors), tmp_path / "out") == [f"{tmp_path / 'out'}/model.safetensors"]
    assert_same(safetensors.torch.load_file(tmp_path / "out/model.safetensors"), tensors)


def test_a_cast_leaves_fp8_and_its_scales_alone(write, tmp_path):
    kept = {"a.weight": noise((4, 4), torch.float8_e4m3fn), "a.weight_scale": torch.tensor(0.1), "n": torch.arange(3)}
    bias = torch.randn(4)
    source = write(kept | {"a.bias": bias, "b.weight": bias * 2})
    tensorlift.convert(source, tmp_path / "out.safetensors", dtype=torch.bfloat16, only="[an]*")
    assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors"), kept | {"a.bias": bias.bfloat16()})


def test_progress_ends_at_the_total_and_its_exception_stops_the_work(write, tmp_path):
    source, seen = write({"a": torch.randn(1000)}), []
    tensorlift.convert(source, tmp_path / "whole", dtype="F16", progress=lambda *counts: seen.append(counts))
    assert seen[-1] == (2000, 2000)
    before = os.listdir(tmp_path)
    with pytest.raises(ZeroDivisionError):
        tensorlift.convert(source, tmp_path / "stopped", progress=lambda done, total: done / 0)
    assert os.listdir(tmp_path) == before


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_destination_that_appears_meanwhile_is_kept(write, tmp_path, name):
    theirs = safetensors.torch.save({"b": torch.ones(1)})
    with pytest.raises(ValueError, match="exists"):
        tensorlift.convert(
            write({"a": torch.ones(9)}), tmp_path / name, progress=lambda *_: (tmp_path / name).write_bytes(theirs)
        )
    assert (tmp_path / name).read_bytes() == theirs


def test_an_empty_selection_is_refused(write, tmp_path):
    with pytest.raises(ValueError, match="only is empty"):
        tensorlift.convert(write({"a": torch.ones(1)}), tmp_path / "out", only=[])


def test_a_pipeline_converts_to_one_that_diffusers_loads(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet = diffusers.UNet2DModel(sample_size=8, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(
        tmp_path / "in", variant="ema", safe_serialization=False
    )
    tensorlift.convert(tmp_path / "in", tmp_path / "out", dtype="F16", shard_size="200KB", variant="ema")
    loaded = diffusers.DiffusionPipeline.from_pretrained(
        tmp_path / "out",
    )
    assert_same(loaded.unet.half().state_dict(), unet.half().state_dict())
    assert (tmp_path / "out/unet/diffusion_pytorch_model.safetensors.index.json").exists()

    tensorlift.convert(tmp_path / "out", tmp_path / "one.safetensors")
    assert safetensors.torch.load_file(tmp_path / "one.safetensors").keys() == {f"unet.{n}" for n in unet.state_dict()}


@pytest.mark.parametrize("zipped", [True, False])
def test_views_in_a_pytorch_file_get_the_values_of_torch_load(command, tmp_path, zipped):
    base = torch.randn(700, 900)
    views = {"whole": base, "tied": base, "t": base.T, "steps": base[5::2, 1::3], "row": base[3].expand(300, 900)}
    views |= {"last": torch.randn(30, 40, 11, 13).to(memory_format=torch.channels_last), "one": base[1, 1]}
    torch.save(views, tmp_path / "in.pt", _use_new_zipfile_serialization=zipped)
    small = ["--staging", "2MiB", "--chunk-size", "1MiB"]  # so that the views are cut
    subprocess.run(
        [command, "convert", "in.pt", "out.safetensors", "--dtype", "BF16", *small], cwd=tmp_path, check=True
    )
    expected = {name: view.bfloat16() for name, view in views.items()}
    assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors"), expected)


def test_a_training_checkpoint_gives_its_model_unless_all_is_asked_for(tmp_path):
    weights, moment = {"model.a": torch.randn(3), "model.b": torch.randn(2)}, torch.randn(3)
    torch.save({"epoch": 7, "state_dict": weights, "optimizer": {"exp_avg": moment}}, tmp_path / "in.ckpt")

    def converted(name, **options):
        (path,) = tensorlift.convert(tmp_path / "in.ckpt", tmp_path / name, **options)
        return safetensors.torch.load_file(path)

    with pytest.warns(Warning, match='left out 1 tensor outside "state_dict.", such as "optimizer.exp_avg"'):
        assert_same(converted("model"), weights)
    assert tensorlift.metadata(tmp_path / "model") == {"format": "pt", "epoch": "7"}
    assert converted("part", only="*.a").keys() == {"model.a"}
    assert converted("all", only="*").keys() == {"state_dict.model.a", "state_dict.model.b", "optimizer.exp_avg"}


@pytest.mark.parametrize("shard_size", [None, "4KB"])
def test_a_folder_of_bin_shards_converts_to_one_that_transformers_loads(tmp_path, shard_size):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 384, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, dtype="float32", **sizes)
    state, source = transformers.LlamaForCausalLM(config).state_dict(), tmp_path / "in"
    config.save_pretrained(source)
    transformers.ByT5Tokenizer().save_pretrained(source)
    owners = {name: f"pytorch_model-0000{1 + ('layers' in name)}-of-00002.bin" for name in state}
    for shard in set(owners.values()):
        torch.save({name: state[name] for name in state if owners[name] == shard}, source / shard)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": owners}))

    files = tensorlift.convert(source, tmp_path / "out", dtype="BF16", shard_size=shard_size)
    assert not [path for path in files if ".bin" in path]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto")
    assert_same(model.state_dict(), {name: tensor.bfloat16() for name, tensor in state.items()})
    assert model.config.dtype == torch.bfloat16
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("a").input_ids == [100, 1]
