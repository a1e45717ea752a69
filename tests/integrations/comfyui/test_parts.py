"""The parts of the integration that need no running ComfyUI."""

import re
import sys
import types
from pathlib import Path
from unittest import mock

import gguf
import pytest
import torch
from safetensors.torch import save_file

import tensorlift
from tensorlift._core.checkpoint import Checkpoint
from tensorlift.integrations.comfyui import _gguf, _lazy, _vision


@pytest.fixture
def weight():
    return torch.randn(1536, 1024, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def stored(weight, tmp_path):
    save_file({"large": weight, "small": weight[0].clone()}, tmp_path / "model.safetensors")
    return _lazy.state_dict(Checkpoint(tmp_path / "model.safetensors"), {})


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor[512:1024],
        lambda tensor: tensor[512:].half()[256:].t().reshape(-1, 512),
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
    with pytest.raises(tensorlift.Error, match="'mamba' model"):
        _gguf.text_encoder("file", {"token_embd.weight": torch.ones(1)}, {"general.architecture": "mamba"})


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


def test_gemmas_embedding_gets_its_padding_back():
    metadata = {f"tokenizer.ggml.{key}": [] for key in ("tokens", "scores", "token_type")}
    tensors = {"token_embd.weight": torch.ones(262144, 1)}
    table = _gguf.text_encoder("file", tensors, metadata | {"general.architecture": "gemma3"})[
        "model.embed_tokens.weight"
    ]
    assert (len(table), table.sum()) == (262208, 262144)


@pytest.mark.parametrize("model", ["Qwen2.5-VL-7B-Instruct-UD-Q4_K_XL.gguf", "qwen2.5-vl-7b-instruct-BF16.gguf"])
def test_a_text_encoder_finds_its_own_mmproj(tmp_path, model):
    names = ["Qwen2.5-VL-7B-Instruct-mmproj-BF16", "Qwen2.5-VL-7B-Instruct-abliterated.mmproj-f16", "mmproj-F16"]
    for name in names:
        (tmp_path / f"{name}.gguf").touch()
    assert _vision._find(tmp_path / model).stem == names[0]
    assert _vision._find(tmp_path / "Qwen3-VL-4B-Q8_0.gguf") is None


@pytest.mark.parametrize(
    ("waited", "planned", "advised"), [(4, "storage", True), (0.1, "storage", False), (4, "device", False)]
)
def test_statistics_advise_in_comfyuis_terms_when_streaming_waits(without_comfyui, waited, planned, advised):
    stats = {"seconds": 10, "waited_seconds": waited, "blocks": [{"uses": 2, "planned": planned}]}
    stats["text"] = "Budget: 1 GiB\nTo wait less, raise vram=."
    report = without_comfyui("_report")
    with mock.patch.dict(report.Budget.by_device, {"cuda:0": mock.Mock(**{"streamer.stats.return_value": stats})}):
        text = report.report()
    assert ("40% of its time" in text and "--reserve-vram" in text) == advised
    assert ("Nothing to change" in text) != advised
    assert "Budget: 1 GiB" in text
    assert "vram=" not in text


def test_stable_diffusion_cpps_sdxl_gets_its_linear_projections_back(tmp_path):
    projection, prefix = "input_blocks.4.1.proj_in.weight", "model.diffusion_model."
    for model, names, expected in (("sdxl", ["label_emb.0.0.weight"], {prefix + projection: (6, 4)}), ("sd1", [], {})):
        writer = gguf.GGUFWriter(tmp_path / model, "")
        writer.kv_data[0].clear()
        for name in (projection, *names):
            writer.add_tensor(prefix + name, torch.ones(6, 4, 1, 1).numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        assert _gguf.shapes(Checkpoint(tmp_path / model), {}) == expected


def test_the_stock_loaders_stream_what_neither_the_gpu_nor_the_ram_has_room_for(without_comfyui):
    should_stream = without_comfyui("_loaders").should_stream
    table = (Path(__file__).parents[2] / "support/streaming_rule.inc").read_text()
    rows = re.findall(r"{(\d+), (\d+), (\d+), (\w+)}", table)
    assert len(rows) == table.count("{") > 0
    for size, vram, ram, streams in rows:
        assert should_stream(int(size), int(vram) or None, int(ram)) == (streams == "true"), (size, vram, ram)


@pytest.mark.parametrize(
    ("remote", "total", "comfyuis_limit", "pinned"),
    [(0, 128, 115, 0), (6, 32, 28, 6), (28, 32, 28, 10), (6, 32, -1, 0)],
)
def test_ram_is_pinned_for_remote_weights_alone(without_comfyui, remote, total, comfyuis_limit, pinned):
    assert without_comfyui("_budget").pinned_ram(remote, total, comfyuis_limit) == pinned


def through_fp8(lora, values, scale):
    gain, new_scale = lora.fp8_gain(values, scale)
    return lora.to_fp8(values, gain).float() * new_scale


@pytest.fixture
def rounding(without_comfyui, weight):
    """Stores `weight` as scaled FP8 and changes it. Gives the exact result, and that result rounded to FP8 again."""

    def rounded(change, dtype):
        scale = weight.abs().max() / 50 / 448
        exact = (weight / 50 / scale).to(torch.float8_e4m3fn).float() * scale + change
        return exact, through_fp8(without_comfyui("_lora"), exact.to(dtype, copy=True), scale)

    return rounded


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("change", [2e-4, 0.02, 5])
def test_rounding_to_fp8_keeps_a_change_of_any_size(rounding, dtype, change):
    exact, rounded = rounding(change, dtype)
    assert abs((rounded - exact).mean()) < change / 20
    assert ((rounded - exact).abs() <= exact.abs() * 0.14 + exact.abs().max() * 1e-5).all()


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-6), (torch.float16, 0.01), (torch.bfloat16, 0.02)])
def test_rounding_to_fp8_adds_little_noise_to_weights_that_a_lora_hardly_changes(rounding, dtype, most):
    """On a grid that has nothing to do with the stored one, the noise is 3.7%."""
    exact, rounded = rounding(0, dtype)
    assert (rounded - exact).norm() / exact.norm() < most


def test_rounding_to_fp8_takes_a_matrix_of_zeros(without_comfyui):
    rounded = through_fp8(without_comfyui("_lora"), torch.zeros(4, 4, dtype=torch.float16), torch.tensor(0.0))
    assert torch.equal(rounded, torch.zeros(4, 4))


@pytest.mark.parametrize("scale", [1.0, 3e-4, -3e-4, 0.0])
@pytest.mark.parametrize("columns", [256, 255])
def test_rounding_to_fp8_is_unbiased_in_every_column_whatever_the_old_scale(without_comfyui, columns, scale):
    exact = torch.linspace(0.01, 0.05, columns).half().float() * (-1) ** torch.arange(columns)
    rounded = through_fp8(without_comfyui("_lora"), exact.half().repeat(4096, 1), torch.tensor(scale))
    assert ((rounded - exact).abs() <= exact.abs() * 0.13).all()
    assert torch.allclose(rounded.mean(0), exact, rtol=0.005, atol=0)


def test_loras_are_fused_from_any_layout_and_left_unchanged(without_comfyui, monkeypatch):
    monkeypatch.setattr(without_comfyui("_upload"), "_BATCH_BYTES", 2000)
    pairs = [(torch.randn(32, 4), torch.randn(4, 48)), (torch.randn(2, 32).T, torch.randn(48, 2).T)]
    pairs += [(torch.randn(32, 3, 1, 1).half(), torch.randn(3, 12, 2, 2).bfloat16())]
    patches = [(0.5, types.SimpleNamespace(weights=(up, down, 6))) for up, down in pairs]
    products = [3 / len(down) * up.flatten(1).float() @ down.flatten(1).float() for up, down in pairs]
    wanted = [(patches[:count], torch.float32) for count in (1, 2, 3, 1)]
    for (listed, _), fused in zip(wanted, without_comfyui("_lora").fuse(wanted, torch.device("cpu")), strict=True):
        assert torch.allclose(fused.up @ fused.down, sum(products[: len(listed)]), atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_uploading_a_mapped_lora_leaves_its_pages_unmapped(without_comfyui, tmp_path):
    values, path = torch.randn(8, 1 << 18), tmp_path / "lora"
    path.write_bytes(values.numpy().tobytes())
    mapped = torch.from_file(str(path), size=values.numel()).view(values.shape)
    copies = list(without_comfyui("_upload").uploaded(mapped.unbind(), torch.device("cpu")))
    assert torch.equal(torch.stack(copies), values)
    assert Path("/proc/self/smaps").read_text().partition(str(path))[2].partition("Rss:")[2].split()[0] == "0"
