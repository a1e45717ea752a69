"""patch() on transformers: every model must be what transformers alone makes of it."""

import argparse
import json
import pickle
import sys

import pytest
import safetensors.torch
import torch

import tensorlift

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "num_hidden_layers": 3, "max_position_embeddings": 64}
load = transformers.AutoModelForCausalLM.from_pretrained


def saved(factory, config, **options):
    folder = factory.mktemp(config.model_type)
    torch.manual_seed(1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder, **options)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory, transformers.LlamaConfig(**SIZES, tie_word_embeddings=True), max_shard_size="500KB")


@pytest.mark.parametrize("dtype", ["auto", torch.bfloat16, torch.float16, torch.float64])
def test_a_sharded_model_with_tied_weights(llama, compare, target, dtype, stored_bytes):
    assert compare(lambda: load(llama, dtype=dtype, device_map=target)) == stored_bytes(llama)


def test_experts_that_are_merged_while_loading(tmp_path_factory, compare, target, stored_bytes):
    folder = saved(tmp_path_factory, transformers.MixtralConfig(**SIZES, num_local_experts=12))
    assert compare(lambda: load(folder, dtype=torch.bfloat16, device_map=target)) == stored_bytes(folder)


def test_modules_that_are_kept_in_float32(tmp_path, compare, target, stored_bytes):
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    encoder = transformers.T5EncoderModel.from_pretrained
    assert compare(lambda: encoder(tmp_path, dtype=torch.float16, device_map=target)) == stored_bytes(tmp_path)


def test_tensors_that_the_model_lacks_are_not_read(llama, compare, target, stored_bytes):
    read = compare(lambda: load(llama, num_hidden_layers=1, device_map=target))
    assert 0 < read < stored_bytes(llama) / 2


def test_a_model_that_is_partly_offloaded_computes_the_same(llama, tmp_path, target):
    places = {"model.embed_tokens": target, "lm_head": target, "model.norm": target, "model.rotary_emb": target}
    places |= {"model.layers.0": target, "model.layers.1": "cpu", "model.layers.2": "disk"}

    def logits():
        return load(llama, device_map=dict(places), offload_folder=tmp_path)(
            torch.tensor([[1, 2, 3]]).to(target)
        ).logits

    expected = logits()
    tensorlift.patch()
    assert torch.equal(logits(), expected)
    assert tensorlift.stats()["bytes"] > 0


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 cannot dequantise FP8")
def test_a_quantised_checkpoint(tmp_path_factory, compare, target, stored_bytes):
    folder = saved(tmp_path_factory, transformers.LlamaConfig(**SIZES | {"num_key_value_heads": 4}))
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.rand([size // 128 for size in tensors[name].shape])
        tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128], "dequantize": True}
    config.save_pretrained(folder)
    assert compare(lambda: load(folder, dtype=torch.bfloat16, device_map=target)) == stored_bytes(folder)


def test_a_model_on_a_network_volume_is_read_for_the_cpu_too(llama, volume, compare, stored_bytes):
    mount = volume(llama)
    assert compare(lambda: load(mount)) == stored_bytes(llama)


def test_a_local_model_for_the_cpu_stays_mapped(llama, compare):
    assert compare(lambda: load(llama)) == 0


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 has no disable_mmap")
def test_disable_mmap_reads_through_the_engine(llama, compare, stored_bytes):
    assert compare(lambda: load(llama, disable_mmap=True)) == stored_bytes(llama)


def pickled(llama, folder, shards=1, change=lambda state: None):
    """Returns the bytes of its distinct tensors."""
    model = load(llama)
    folder.mkdir()
    model.config.save_pretrained(folder)
    change(state := {name: each.clone() for name, each in model.state_dict().items()})
    if shards == 1:
        state["lm_head.weight"] = state["model.embed_tokens.weight"].detach()
        torch.save(state, folder / "pytorch_model.bin")
    else:
        del state["lm_head.weight"]
        files = {name: f"part-{number % shards}.bin" for number, name in enumerate(state)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        for file in set(files.values()):
            torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    return sum(each.nbytes for each in model.parameters())


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 copies from the mapping itself")
class TestPickles:
    @pytest.mark.parametrize("dtype", ["auto", torch.bfloat16])
    def test_shards_go_to_their_device_and_dtype(self, llama, tmp_path, compare, target, dtype):
        size = pickled(llama, tmp_path / "model", shards=3)
        assert compare(lambda: load(tmp_path / "model", dtype=dtype, device_map=target)) == size

    def test_a_local_one_for_the_cpu_stays_mapped(self, llama, tmp_path, compare):
        pickled(llama, tmp_path / "model")
        assert compare(lambda: load(tmp_path / "model")) == 0

    def test_on_a_volume_a_shared_tensor_is_read_once_and_stays_shared(self, llama, tmp_path, compare, volume):
        size, mount = pickled(llama, tmp_path / "model"), volume(tmp_path / "model")
        assert size <= compare(lambda: load(mount)) < size + 2000
        tensorlift.patch()
        untied = load(mount, tie_word_embeddings=False)
        assert untied.lm_head.weight.data_ptr() == untied.model.embed_tokens.weight.data_ptr()

    def test_views_keep_their_strides_and_their_storage(self, llama, tmp_path, compare, target):
        names = [f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up", "down")]

        def change(state):
            state[names[0]], state[names[1]] = torch.cat([state[names[0]], state[names[1]]]).chunk(2)
            state[names[2]] = state[names[2]].T.contiguous().T

        pickled(llama, tmp_path / "model", change=change)
        for dtype in ("auto", torch.float16):
            assert compare(lambda dtype=dtype: load(tmp_path / "model", dtype=dtype, device_map=target)) > 0
        tensorlift.patch()
        mlp = load(tmp_path / "model", device_map="cpu").model.layers[0].mlp
        assert mlp.up_proj.weight.untyped_storage().data_ptr() == mlp.gate_proj.weight.untyped_storage().data_ptr()

    def test_one_that_would_run_code_is_refused_as_ever(self, llama, tmp_path, target):
        pickled(llama, tmp_path / "model", change=lambda state: state.update(arguments=argparse.Namespace()))
        tensorlift.patch()
        with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
            load(tmp_path / "model", device_map=target)

    def test_an_unknown_release_is_served_after_its_self_test(self, llama, tmp_path, compare, target, monkeypatch):
        size = pickled(llama, tmp_path / "model", shards=2)
        monkeypatch.setattr(sys.modules["transformers"], "__version__", "9.0.0")
        assert compare(lambda: load(tmp_path / "model", device_map=target)) == size


@pytest.mark.hub
def test_a_real_model_whose_names_lack_the_prefix(compare, target):
    assert compare(lambda: load("openai-community/gpt2", dtype=torch.bfloat16, device_map=target)) > 490e6


@pytest.mark.gpu
def test_peak_gpu_memory_is_no_higher(tmp_path_factory):
    sizes = SIZES | {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 6}
    folder = saved(tmp_path_factory, transformers.MixtralConfig(**sizes))

    def peak():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        load(folder, dtype=torch.bfloat16, device_map="cuda")
        return torch.cuda.max_memory_allocated() - before

    unpatched = peak()
    tensorlift.patch()
    one_layer = 8 * 3 * 512 * 1024 * 2
    assert peak() <= unpatched + 2 * one_layer
