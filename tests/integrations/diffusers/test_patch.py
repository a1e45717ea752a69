"""patch() on diffusers: every model must be what diffusers alone makes of it."""

import functools
import gc
import json

import pytest
import safetensors.torch
import torch

import tensorlift

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

UNet = diffusers.UNet2DConditionModel


def small_unet():
    return UNet(
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    )


@pytest.fixture(scope="module", params=["10GB", "1MB"])
def unet(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unet")
    small_unet().save_pretrained(folder, max_shard_size=request.param)
    return folder


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_a_model_goes_to_its_device_and_dtype(unet, compare, target, dtype, stored_bytes):
    assert compare(lambda: UNet.from_pretrained(unet, torch_dtype=dtype, device_map=target)) == stored_bytes(unet)


@pytest.mark.parametrize("frugal", [True, False])
def test_disable_mmap_reads_through_the_engine(unet, compare, stored_bytes, frugal):
    read = compare(lambda: UNet.from_pretrained(unet, disable_mmap=True, low_cpu_mem_usage=frugal))
    assert read == stored_bytes(unet)


@pytest.mark.parametrize("frugal", [True, False])
def test_a_model_on_a_network_volume_is_read_for_the_cpu_too(unet, volume, compare, stored_bytes, frugal):
    mount = volume(unet)
    assert compare(lambda: UNet.from_pretrained(mount, low_cpu_mem_usage=frugal)) == stored_bytes(unet)


def test_a_local_model_for_the_cpu_stays_mapped(unet, compare):
    assert compare(lambda: UNet.from_pretrained(unet, torch_dtype=torch.bfloat16)) == 0


@pytest.fixture
def swapping(device, monkeypatch):
    """A device for which mapped tensors are swapped one by one, as for a GPU, or for the CPU on a network volume."""
    if device == "cpu":
        monkeypatch.setattr("tensorlift.integrations._patching.fallback.reads_for_cpu", lambda reader: True)
    return device


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_mapped_tensors_are_swapped_for_loaded_ones(unet, compare, swapping, dtype, stored_bytes):
    assert compare(lambda: UNet.from_pretrained(unet, torch_dtype=dtype, device_map=swapping)) == stored_bytes(unet)


def test_modules_that_are_kept_in_float32(tmp_path, compare, swapping, stored_bytes):
    wan = diffusers.WanTransformer3DModel
    wan(num_attention_heads=1, text_dim=16, ffn_dim=32, num_layers=1).save_pretrained(tmp_path)
    read = compare(lambda: wan.from_pretrained(tmp_path, torch_dtype=torch.bfloat16, device_map=swapping))
    assert read == stored_bytes(tmp_path)


@pytest.mark.parametrize("disable_mmap", [False, True])
def test_a_pipeline(tmp_path, compare, target, stored_bytes, disable_mmap):
    text = transformers.CLIPTextConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    absent = dict.fromkeys(["tokenizer", "safety_checker", "feature_extractor"])
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(),
        text_encoder=transformers.CLIPTextModel(text),
        unet=small_unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        requires_safety_checker=False,
        **absent,
    ).save_pretrained(tmp_path)
    options = {"torch_dtype": torch.bfloat16, "disable_mmap": disable_mmap, "device_map": target, **absent}
    assert compare(lambda: diffusers.DiffusionPipeline.from_pretrained(tmp_path, **options)) == stored_bytes(tmp_path)


@pytest.fixture
def vae_file(tmp_path_factory):
    """A VAE under the names of the original Stable Diffusion, whose attention weights diffusers must reshape."""
    model, folder = diffusers.AutoencoderKL(), tmp_path_factory.mktemp("vae")
    model.save_config(folder)
    swaps = {"conv_norm_out": "norm_out", "down_blocks.0.resnets": "down.0.block", "up_blocks.0.resnets": "up.0.block"}
    swaps |= {"mid_block.resnets.0": "mid.block_1", "mid_block.resnets.1": "mid.block_2", "group_norm": "norm"}
    swaps |= {"mid_block.attentions.0": "mid.attn_1", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
    tensors = {}
    for name, tensor in model.state_dict().items():
        for new, old in swaps.items():
            name = name.replace(new, old)
        tensors[name] = tensor[:, :, None, None].clone() if tensor.ndim == 2 else tensor
    safetensors.torch.save_file(tensors, folder / "vae.safetensors")
    return folder / "vae.safetensors"


def load_vae(file, **options):
    return diffusers.AutoencoderKL.from_single_file(str(file), config=str(file.parent), **options)


def test_a_single_file_whose_converted_tensors_stay_mapped(vae_file, compare, swapping, stored_bytes):
    reshaped = 2 * 4 * 64 * 64 * 4
    read = compare(lambda: load_vae(vae_file, device=swapping, torch_dtype=torch.float16))
    assert read == stored_bytes(vae_file.parent) - reshaped


def test_a_single_file_on_a_network_volume_is_read_whole(vae_file, volume, compare, stored_bytes):
    expected = stored_bytes(vae_file.parent)
    file = volume(vae_file.parent) / vae_file.name
    assert compare(lambda: load_vae(file)) == expected


def test_a_pickled_single_file_on_a_network_volume_is_read_whole(vae_file, tmp_path, volume, compare, stored_bytes):
    (tmp_path / "export").mkdir()
    torch.save({"state_dict": safetensors.torch.load_file(vae_file), "step": 1}, tmp_path / "export/vae.ckpt")
    file = volume(tmp_path / "export") / "vae.ckpt"
    read = compare(lambda: diffusers.AutoencoderKL.from_single_file(str(file), config=str(vae_file.parent)))
    assert 0 < read - stored_bytes(vae_file.parent) < 10_000


@pytest.mark.parametrize("shard_size", ["10GB", "1MB"])
def test_a_pickled_model(tmp_path, volume, compare, shard_size, device):
    folder, model = tmp_path / "export", small_unet()
    model.save_pretrained(folder, safe_serialization=False, max_shard_size=shard_size)
    size, options = sum(each.nbytes for each in model.parameters()), {"use_safetensors": False}
    assert compare(lambda: UNet.from_pretrained(folder, **options)) == 0
    for source in (volume(folder), *([folder] if device != "cpu" else [])):
        load = functools.partial(UNet.from_pretrained, source, device_map=device, torch_dtype=torch.float16, **options)
        assert size <= compare(load) < size + 10_000


def test_a_single_file_with_disable_mmap(vae_file, compare, stored_bytes):
    assert compare(lambda: load_vae(vae_file, disable_mmap=True)) == stored_bytes(vae_file.parent)


@pytest.mark.parametrize("inference", [False, True])
def test_a_tensor_that_diffusers_changed_in_place_is_not_read_again(unet, compare, swapping, monkeypatch, inference):
    def halve(self, state_dict):
        state_dict["conv_in.weight"].mul_(0.5)

    monkeypatch.setattr(UNet, "_fix_state_dict_keys_on_load", halve)
    with torch.inference_mode(inference):
        assert compare(lambda: UNet.from_pretrained(unet, device_map=swapping)) > 0


def test_a_state_dict_that_the_user_changed_is_loaded_as_it_is(vae_file, swapping):
    tensorlift.patch()
    state = diffusers.models.model_loading_utils.load_state_dict(str(vae_file))
    state["encoder.conv_in.bias"].numpy()[:] = 7
    model = diffusers.AutoencoderKL.from_single_file(state, config=str(vae_file.parent), device=swapping)
    assert model.encoder.conv_in.bias.unique().tolist() == [7]


@pytest.mark.parametrize("metadata", [None, {"alpha": "8"}])
def test_a_state_dict_carries_what_diffusers_would_give_it(tmp_path, metadata):
    def load():
        state = diffusers.models.model_loading_utils.load_state_dict(str(path), disable_mmap=True)
        return type(state), getattr(state, "metadata", None), state["weight"].tolist()

    path = tmp_path / "lora.safetensors"
    safetensors.torch.save_file({"weight": torch.arange(4.0)}, path, metadata)
    expected, before = load(), tensorlift.stats()["bytes"]
    tensorlift.patch()
    assert load() == expected
    assert tensorlift.stats()["bytes"] - before == 16


def test_a_lora_keeps_the_strength_in_its_metadata(tmp_path, compare, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_DISABLE_MMAP", "1")
    peft, folder = pytest.importorskip("peft"), tmp_path / "lora"
    model = small_unet()
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=16, target_modules=["to_q"], init_lora_weights=False))
    model.save_lora_adapter(folder)

    def load():
        fresh = small_unet()
        fresh.load_lora_adapter(folder, weight_name="pytorch_lora_weights.safetensors", prefix=None)
        assert fresh.peft_config["default_0"].lora_alpha == 16
        fresh.fuse_lora()
        return fresh

    assert compare(load) > 0


@pytest.fixture(params=[0, 1, 2, 4])
def assorted_file(request, tmp_path):
    """Tensors of many types and shapes, whose data starts so many bytes past a multiple of 8."""
    kinds = {"F64": 8, "F32": 4, "BF16": 2, "I64": 8, "F8_E4M3": 1, "C64": 8, "U8": 1, "F16": 2}
    shapes = {"matrix": ([2, 3], 6), "scalar": ([], 1), "empty": ([2, 0], 0)}
    layouts = [
        (f"{d}.{n}", d, shape, size * count) for d, size in kinds.items() for n, (shape, count) in shapes.items()
    ]
    header, end = {}, 0
    for name, dtype, shape, size in [*layouts, ("pairs", "F4", [2, 4], 4)]:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + request.param)
    path = tmp_path / "assorted.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(1 + at % 251 for at in range(end)))
    return path


def map_file(path):
    """What diffusers gets from the file during `from_pretrained`, once all else has been let go of."""
    from tensorlift._core.read import Reader
    from tensorlift.integrations._diffusers import _map, _Scope

    tensors = _map(Reader(str(path)), _Scope({}, only_renames=True, probe=None))
    gc.collect()
    return tensors


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def contents(tensors):
    return {
        name: (each.dtype, each.shape, each.stride(), each.data_ptr() % each.element_size(), raw(each).tolist())
        for name, each in tensors.items()
    }


def test_mapped_tensors_are_those_of_safetensors(assorted_file):
    mapped, expected = map_file(assorted_file), safetensors.torch.load_file(assorted_file)
    assert contents(mapped) == contents(expected)


def test_a_write_to_a_mapped_tensor_reaches_neither_the_file_nor_another_tensor(assorted_file):
    stored, mapped = assorted_file.read_bytes(), map_file(assorted_file)
    expected = contents(mapped)
    while mapped:
        raw(mapped.popitem()[1]).zero_()
        assert contents(mapped).items() <= expected.items()
    assert assorted_file.read_bytes() == stored
