"""Under patch(), hosts find and load .tlpack, and make of it what they make of the original by themselves."""

import shutil

import pytest
import torch
from support.tensors import assert_same

import tensorlift

transformers = pytest.importorskip("transformers")
diffusers = pytest.importorskip("diffusers")

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
BLOCKS = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
Text, UNet = transformers.AutoModelForCausalLM, diffusers.UNet2DModel
HOSTS = pytest.mark.parametrize("kind", [Text, UNet], ids=["transformers", "diffusers"])
SHARDS = pytest.mark.parametrize("shard_size", ["10GB", "200KB"])


def build(kind):
    if kind is UNet:
        return UNet(sample_size=8, **BLOCKS)
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_hidden_layers=1, num_local_experts=3)
    return Text.from_config(config).bfloat16()


def packed(model, folder, **options):
    model.save_pretrained(folder / "original", **options)
    tensorlift.convert(folder / "original", folder / "packed", compress=True)
    return folder / "packed"


@HOSTS
@SHARDS
@pytest.mark.parametrize("is_placed", [False, True])
def test_a_folder_of_only_tlpack_loads(package, tmp_path, device, kind, shard_size, is_placed):
    folder = packed(build(kind), tmp_path, max_shard_size=shard_size)
    options = {"device_map": device, "dtype": torch.float16} if is_placed else {}
    expected = kind.from_pretrained(tmp_path / "original", **options).state_dict()
    with pytest.raises(OSError, match="no file named"):
        kind.from_pretrained(folder)
    package.patch()
    assert_same(kind.from_pretrained(folder, **options).state_dict(), expected, device if is_placed else "cpu")


def test_transformers_takes_a_missing_dtype_from_the_file(package, tmp_path):
    config = (folder := packed(build(Text), tmp_path)) / "config.json"
    config.write_text(config.read_text().replace('"bfloat16"', "null"))
    package.patch()
    assert Text.from_pretrained(folder).dtype == torch.bfloat16


@HOSTS
def test_a_variant_in_a_subfolder_is_found(package, tmp_path, kind):
    model, stem = build(kind), "model" if kind is Text else "diffusion_pytorch_model"
    folder = packed(model, tmp_path)
    (folder / f"{stem}.tlpack").rename(folder / f"{stem}.ema.tlpack")
    package.patch()
    assert_same(kind.from_pretrained(tmp_path, subfolder="packed", variant="ema").state_dict(), model.state_dict())
    with pytest.raises(OSError, match="no file named"):
        kind.from_pretrained(folder)


@HOSTS
def test_a_host_keeps_to_its_own_files(package, tmp_path, kind):
    folder, own = packed(build(kind), tmp_path, max_shard_size="200KB"), build(kind)
    own.save_pretrained(tmp_path / "own")
    shutil.copytree(tmp_path / "own", folder, dirs_exist_ok=True)
    package.patch()
    assert_same(kind.from_pretrained(folder).state_dict(), own.state_dict())


@HOSTS
@pytest.mark.parametrize("options", [{}, {"device_map": "cpu"}])
def test_damage_is_an_error(package, tmp_path, kind, options):
    (path,) = packed(build(kind), tmp_path).glob("*.tlpack")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    package.patch()
    with pytest.raises(Exception, match="fails its check"):
        kind.from_pretrained(path.parent, **options)


def test_a_pipeline_loads_and_streams(package, tmp_path):
    pipeline = diffusers.DDPMPipeline(build(UNet), diffusers.DDPMScheduler())
    folder, sample = packed(pipeline, tmp_path), torch.randn(1, 3, 8, 8)
    with torch.no_grad():
        assert torch.equal(tensorlift.stream(folder, device="cpu").unet(sample, 1)[0], pipeline.unet(sample, 1)[0])
    package.patch()
    assert_same(diffusers.DiffusionPipeline.from_pretrained(folder).unet.state_dict(), pipeline.unet.state_dict())


def test_an_edit_that_a_model_makes_while_it_loads_is_never_lost(package, tmp_path, monkeypatch):
    folder = packed(model := build(UNet), tmp_path)
    monkeypatch.setattr(UNet, "_fix_state_dict_keys_on_load", lambda self, state: state["conv_in.weight"].mul_(2))
    package.patch()
    with torch.inference_mode(), pytest.raises(tensorlift.Error, match="disable_mmap=True"):
        UNet.from_pretrained(folder, device_map="cpu")
    loaded = UNet.from_pretrained(folder, device_map="cpu", disable_mmap=True)
    assert torch.equal(loaded.conv_in.weight, model.conv_in.weight * 2)


def test_a_single_file_of_diffusers_loads(package, tmp_path):
    folder = packed(model := diffusers.AutoencoderKL(block_out_channels=[32]), tmp_path)
    package.patch()
    loaded = type(model).from_single_file(str(folder / "diffusion_pytorch_model.tlpack"), config=str(folder))
    assert_same(loaded.state_dict(), model.state_dict())


def test_a_quantiser_of_diffusers_sees_values(package, tmp_path, monkeypatch):
    seen = {}

    class Watcher(diffusers.DiffusersQuantizer):
        is_serializable = is_trainable = False

        def _process_model_before_weight_loading(self, model, **options):
            return model

        _process_model_after_weight_loading = _process_model_before_weight_loading

        def maybe_update_state_dict(self, state_dict):
            seen.update(state_dict)
            return state_dict

    config = diffusers.GGUFQuantizationConfig("float32")
    monkeypatch.setitem(diffusers.quantizers.auto.AUTO_QUANTIZER_MAPPING, "gguf", Watcher)
    folder = packed(model := build(UNet), tmp_path)
    package.patch()
    UNet.from_pretrained(folder, quantization_config=config, device_map={"": "cpu"})
    assert_same(seen, model.state_dict())


@SHARDS
def test_transformers_finds_it_in_the_hubs_cache(package, tmp_path, shard_size):
    folder, repository = packed(model := build(Text), tmp_path, max_shard_size=shard_size), tmp_path / "models--org--m"
    shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    package.patch()
    loaded = Text.from_pretrained("org/m", revision="a" * 40, cache_dir=tmp_path, local_files_only=True)
    assert_same(loaded.state_dict(), model.state_dict())


def test_a_language_model_streams_by_its_folder(tmp_path):
    model, tokens = build(Text), torch.tensor([[1, 2, 3]])
    folder = packed(model, tmp_path, max_shard_size="200KB")
    with torch.no_grad():
        expected = Text.from_pretrained(tmp_path / "original")(tokens).logits
        assert torch.equal(tensorlift.stream(folder, device="cpu")(tokens).logits, expected)
