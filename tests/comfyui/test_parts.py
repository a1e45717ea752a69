"""The parts of the integration that need no running ComfyUI."""

import subprocess

import gguf
import pytest
import torch
from safetensors.torch import save_file

import tensorlift
from tensorlift._checkpoint import Checkpoint
from tensorlift.integrations.comfyui import _gguf, _stored


@pytest.fixture
def weight():
    return torch.randn(1536, 1024, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def stored(weight, tmp_path):
    save_file({"large": weight, "small": weight[0].clone()}, tmp_path / "model.safetensors")
    return _stored.state_dict(_stored.File(Checkpoint(tmp_path / "model.safetensors")), {})


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor[512:1024],
        lambda tensor: tensor.transpose(0, 1).contiguous().half(),
        lambda tensor: tensor.to(torch.float8_e5m2).to(device="cpu", dtype=torch.bfloat16).reshape(-1, 4, 8),
        lambda tensor: torch.nn.Parameter(tensor.clone(), requires_grad=False),
    ],
)
def test_rearranging_a_stored_tensor_reads_nothing_until_its_values_are_needed(weight, stored, change, inference):
    with torch.inference_mode(inference):
        changed = change(stored["large"])
        assert tensorlift.stats()["bytes"] == stored["small"].nbytes
        assert torch.equal(changed + 0, change(weight))


def test_a_stored_tensor_refuses_a_write_that_would_be_lost(stored):
    with pytest.raises(NotImplementedError, match="'large' is streamed"):
        stored["large"] *= 2


@pytest.mark.parametrize("kind", ["T5ENCODER", "LLAMA", "QWEN3"])
def test_a_gguf_text_encoder_gets_its_original_names_back(kind):
    import transformers

    sizes = {"vocab_size": 8, "num_hidden_layers": 12, "hidden_size": 16, "intermediate_size": 8, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    if kind == "T5ENCODER":
        config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=12, feed_forward_proj="gated-gelu")
        original = transformers.T5EncoderModel(config).state_dict()
        del original["encoder.embed_tokens.weight"]
    else:
        config = transformers.AutoConfig.for_model(kind.lower(), **sizes)
        original = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind], 12)
    converted = {names.get_name(name, [".weight"]): tensor for name, tensor in original.items()}
    for name, tensor in converted.items():
        if kind == "LLAMA" and (heads := {"attn_q": 4, "attn_k": 2}.get(name.split(".")[-2])):
            converted[name] = tensor.view(heads, 2, -1, 16).swapaxes(1, 2).reshape(tensor.shape)  # as llama.cpp does
    metadata = {"general.architecture": kind.lower(), "llama.attention.head_count": 4}
    metadata["llama.attention.head_count_kv"] = 2
    torch.testing.assert_close(_gguf.text_encoder("file", converted, metadata), dict(original), rtol=0, atol=0)


def test_an_unknown_gguf_text_encoder_is_refused_by_name():
    with pytest.raises(tensorlift.Error, match="'gemma3' model"):
        _gguf.text_encoder("file", {"token_embd.weight": torch.ones(1)}, {"general.architecture": "gemma3"})


def test_umt5s_tokenizer_is_rebuilt_from_a_gguf_file(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    options = {"vocab_size": 400, "byte_fallback": True, "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    options |= {"normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=__file__, model_prefix=tmp_path / "true", **options)
    true = sentencepiece.SentencePieceProcessor(str(tmp_path / "true.model"), add_eos=True)
    kinds = {2: true.is_unknown, 3: true.is_control, 6: true.is_byte, 1: lambda _: True}

    writer = gguf.GGUFWriter(tmp_path / "umt5.gguf", "t5encoder")
    writer.add_token_list([true.id_to_piece(number) for number in range(400)])
    writer.add_token_scores([true.get_score(number) for number in range(400)])
    writer.add_token_types([next(kind for kind, test in kinds.items() if test(number)) for number in range(400)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    tensors = dict.fromkeys(["token_embd.weight", "enc.blk.1.attn_rel_b.weight"], torch.ones(1))
    model = _gguf.text_encoder("file", tensors, tensorlift.metadata(tmp_path / "umt5.gguf"))["spiece_model"]
    rebuilt = sentencepiece.SentencePieceProcessor(model_proto=model.numpy().tobytes(), add_eos=True)
    text = "A stored  tensor, 雪の中の狐 🦊"
    assert rebuilt.encode(text) == true.encode(text)


POLICIES = """
import comfy.options
comfy.options.enable_args_parsing()
import torch
from tensorlift.integrations.comfyui._budget import pinned_ram
from tensorlift.integrations.comfyui._lora import to_fp8
from tensorlift.integrations.comfyui._stock import should_stream

assert should_stream(14, room=9, ram=32), "Wan's expert on a 12 GB card"
assert not should_stream(14, room=20, ram=32), "it fits the card"
assert not should_stream(14, room=9, ram=128), "ComfyUI has RAM to spare"
assert should_stream(28, room=None, ram=32) and not should_stream(14, room=None, ram=32)
assert [pinned_ram(6, 0, 10), pinned_ram(-3, 0, 10), pinned_ram(6, 28, 10), pinned_ram(6, 0, -1)] == [6, 0, 10, 0]

for dtype in (torch.float16, torch.bfloat16, torch.float32):
    weight = torch.full((1024, 1024), 0.0101, dtype=dtype)  # between two FP8 values, which are 8% apart
    weight[0, 0] = -0.1
    data, scale = to_fp8(weight.clone())
    values = data.float() * scale
    assert abs(values[1:].mean() / weight[1, 1].item() - 1) < 0.005, "rounding must keep a small change on average"
    assert ((values - weight).abs() <= weight.abs() / 8).all()
"""


def test_the_policies_and_the_rounding(checkout, its_python):
    done = subprocess.run([its_python, "-c", POLICIES, "--cpu"], cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
