"""A GGUF file on its own gives the model that it was made from. Files are laid out as llama.cpp's converter does."""

import pytest
import torch
from support.quantised import gguf_values, random_blocks, write_gguf
from support.streamed import assert_alike

import tensorlift
from tensorlift._io.transforms import dequantize

transformers = pytest.importorskip("transformers")
gguf = pytest.importorskip("gguf")

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16384, "rms_norm_eps": 1e-5}
METADATA = {"block_count": 2, "context_length": 16384, "embedding_length": 64, "feed_forward_length": 96}
METADATA |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 32}
METADATA |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 5e4}
EXPERTS = {"expert_count": 4, "expert_used_count": 2}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
STATED_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"sliding_window": 8, "query_pre_attn_scalar": 32}
SHARED = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED |= {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.8}
STATED_SHARED = EXPERTS | {"expert_shared_count": 1, "expert_feed_forward_length": 32, "leading_dense_block_count": 1}
STATED_SHARED |= {"expert_group_count": 2, "expert_group_used_count": 1, "expert_weights_scale": 1.8}
LATENT = SHARED | {"kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 8}
LATENT |= {"num_key_value_heads": 4, "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
STATED_LATENT = STATED_SHARED | STATED_YARN | {"rope.scaling.yarn_log_multiplier": 0.0707, "rope.dimension_count": 32}
STATED_LATENT |= {"attention.kv_lora_rank": 32, "attention.head_count_kv": 1}

CASES = {  # llama.cpp's name, the settings, and the metadata that states them
    "llama": ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}}, {}),
    "mixtral": ("llama", {"num_local_experts": 4}, EXPERTS),
    "qwen2": ("qwen2", {"rope_scaling": YARN, "tie_word_embeddings": True}, STATED_YARN),
    "qwen2_moe": ("qwen2moe", ROUTED | {"shared_expert_intermediate_size": 128}, EXPERTS),
    "qwen3_moe": ("qwen3moe", ROUTED | {"norm_topk_prob": True}, EXPERTS),
    "gpt_oss": (
        "gpt-oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_scaling": YARN | {"truncate": False}} | WINDOW,
        EXPERTS | STATED_YARN | {"attention.sliding_window": 8},
    ),
    "deepseek_v2": (  # as early files have it
        "deepseek2",
        LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
        STATED_LATENT | {"attention.key_length": 48, "attention.value_length": 8},
    ),
    "deepseek_v3": (
        "deepseek2",
        LATENT | {"q_lora_rank": 32, "norm_topk_prob": True},
        STATED_LATENT
        | {"attention.key_length": 64, "attention.value_length": 32, "attention.q_lora_rank": 32}
        | {"attention.key_length_mla": 48, "attention.value_length_mla": 8, "expert_weights_norm": True},
    ),
    "glm4_moe": (
        "glm4moe",
        SHARED | {"attention_bias": True, "use_qk_norm": True, "norm_topk_prob": False},
        STATED_SHARED | {"block_count": 3, "nextn_predict_layers": 1, "rope.dimension_count": 16},
    ),
    "minimax_m2": (
        "minimax-m2",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "partial_rotary_factor": 0.5},
        EXPERTS | {"rope.dimension_count": 16},
    ),
    "granitemoe": (
        "granitemoe",
        {"num_local_experts": 4, "attention_multiplier": 0.1, "residual_multiplier": 0.22, "logits_scaling": 6.0},
        EXPERTS | {"attention.scale": 0.1, "residual_scale": 0.22, "logit_scale": 6.0},
    ),
    "gemma3_text": (
        "gemma3",
        WINDOW | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"block_count": 6, "attention.sliding_window": 8, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    ),
}


def logits(model):
    return model(torch.arange(3, 23, device=model.device)[None]).logits


def experts_of(architecture, name, weight):
    """Views of a merged weight, as the file has them. Its matrices are quantised, and the model given their values."""
    kind, is_oss = "bias" if name.endswith("bias") else "weight", architecture == "gpt-oss"
    weight = weight.transpose(1, 2) if is_oss and kind == "weight" else weight
    halves = (weight[:, ::2], weight[:, 1::2]) if is_oss else weight.chunk(2, 1)
    for part, view in zip(("gate", "up"), halves, strict=True) if "gate_up" in name else [("down", weight)]:
        stored = view.contiguous()
        if kind == "weight":
            type = "MXFP4" if is_oss else "Q4_0"
            stored = random_blocks(type, view.shape, largest=0.3, seed=len(name + part)), type
            view.copy_(gguf_values(*stored))
        yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.{kind}", stored


@torch.no_grad()
def converted(kind):
    architecture, settings, metadata = CASES[kind]
    torch.manual_seed(0)
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in settings.items()}
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings, rope_theta=5e4)
    model, tensors = transformers.AutoModelForCausalLM.from_config(config).eval(), {}
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    biases = [(name, each) for name, each in model.named_buffers() if name.endswith("correction_bias")]
    for name, weight in (*model.named_parameters(), *biases):
        weight.copy_(torch.randint(-16, 16, weight.shape) / 64)
        if ".experts." in name:
            tensors.update(experts_of(architecture, name, weight))
            continue
        layer = ".".join(["blk", *name.split(".")[2:3]])
        if name.endswith(("correction_bias", "moe.router.weight")):
            tensors[f"{layer}.exp_probs_b.bias" if weight.dim() == 1 else f"{layer}.ffn_gate_inp.weight"] = weight + 0
            continue
        if kind == "deepseek_v3" and "kv_b_proj" in name:
            keys, values = weight.view(4, 24, 32).split([16, 8], 1)
            tensors[f"{layer}.attn_k_b.weight"] = keys.transpose(1, 2).contiguous()
            tensors[f"{layer}.attn_v_b.weight"] = values.contiguous()
            continue
        if architecture in ("llama", "granitemoe") and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.view(-1, 2, 16, 64).transpose(1, 2).reshape(weight.shape)
        theirs = names.get_name(name + ".weight" * name.endswith("sinks"), try_suffixes=[".weight", ".bias"])
        tensors[theirs] = weight.squeeze(0) + ("gemma" in kind and "norm" in name)
    if kind == "glm4_moe":
        tensors |= {"blk.2.attn_norm.weight": torch.ones(64), "blk.2.nextn.enorm.weight": torch.ones(64)}
    if kind == "llama":
        tensors["rope_freqs.weight"] = 5e4 ** -(torch.arange(16) / 16) / model.model.rotary_emb.inv_freq
    return model, tensors, {"architecture": architecture, "metadata": METADATA | metadata}


@pytest.mark.parametrize("kind", CASES)
def test_a_file_alone_gives_the_model_that_it_was_made_from(kind, tmp_path, device):
    resident, tensors, described = converted(kind)
    streamed = tensorlift.stream(write_gguf(tmp_path / "a.gguf", tensors, **described), device=device)
    assert type(streamed) is type(resident)
    assert_alike(logits, streamed, resident.to(device))


def test_experts_that_need_rearranging_are_dequantised_one_at_a_time(tmp_path, monkeypatch):
    """The budget counts a layer's dequantised experts once."""
    resident, tensors, described = converted("gpt_oss")
    streamed = tensorlift.stream(write_gguf(tmp_path / "a.gguf", tensors, **described), device="cpu")
    shapes, decode = [], dequantize.from_blocks
    monkeypatch.setattr(dequantize, "from_blocks", lambda *given: shapes.append(given[2]) or decode(*given))
    assert torch.equal(logits(streamed), logits(resident))
    assert set(shapes) == {(96, 64), (64, 96)}


def test_a_file_with_latent_attention_is_a_source_unless_it_routes_otherwise(tmp_path):
    resident, tensors, described = converted("deepseek_v3")
    resident.save_pretrained(tmp_path)
    path = write_gguf(tmp_path / "a.gguf", tensors, **described)
    assert_alike(logits, tensorlift.stream(tmp_path, path, device="cpu"), resident)
    described["metadata"]["expert_gating_func"] = 1
    with pytest.raises(tensorlift.Error, match="expert_gating_func is more than transformers' deepseek_v3 can follow"):
        tensorlift.stream(write_gguf(tmp_path / "b.gguf", tensors, **described), device="cpu")


def test_a_file_is_found_by_its_folder_by_gguf_file_and_without_an_extension(tmp_path):
    resident, tensors, described = converted("qwen2")
    described["metadata"] |= {"tokenizer.ggml.eos_token_id": 5, "tokenizer.ggml.eot_token_id": 7}
    path = write_gguf(tmp_path / "a-F32.gguf", tensors, **described)
    assert_alike(logits, tensorlift.stream(tmp_path, device="cpu"), resident)
    auto = transformers.AutoModelForCausalLM
    assert_alike(logits, tensorlift.stream(tmp_path, gguf_file=path.name, model_class=auto, device="cpu"), resident)
    blob = path.rename(tmp_path / "sha256-0")
    model = tensorlift.stream(blob, device="cpu", dtype=torch.bfloat16, attn_implementation="eager", use_cache=False)
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.bfloat16, "eager", False)
    assert model.generation_config.eos_token_id == [5, 7]
    with pytest.raises(FileNotFoundError, match=r"found no 'b\.gguf'"):
        tensorlift.stream(tmp_path, gguf_file="b.gguf", device="cpu")


def test_a_split_file_is_found_in_a_repository_that_has_no_configuration(tmp_path):
    resident, tensors, described = converted("qwen3_moe")
    repository, commit = tmp_path / "models--org--tiny-GGUF", "0" * 40
    for folder in ("refs", "blobs", f"snapshots/{commit}/Q4_0"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    write_gguf(tmp_path / "tiny.gguf", tensors, **described, split_max_tensors=len(tensors) - 5)
    for number, part in enumerate(sorted(tmp_path.glob("*.gguf"))):
        (repository / f"snapshots/{commit}/Q4_0/{part.name}").symlink_to(part.rename(repository / f"blobs/{number}"))
    cached = {"cache_dir": tmp_path, "local_files_only": True, "device": "cpu"}
    assert_alike(
        logits, tensorlift.stream("org/tiny-GGUF", gguf_file="Q4_0/tiny-00001-of-00002.gguf", **cached), resident
    )
    with pytest.raises(FileNotFoundError, match="Name a GGUF file with gguf_file="):
        tensorlift.stream("org/tiny-GGUF", **cached)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"rope_freqs.weight": torch.linspace(1, 8, 16)}, {}, "not those of Llama 3"),
        ({}, {"rope.scaling.yarn_log_multiplier": 0.1}, "scales RoPE in a way"),
        ({}, {"rope.dimension_count": 16}, "a form of RoPE"),
        ({}, {"embedding_length": None}, "lacks 'embedding_length'"),
        ({"blk.0.attn_gate.weight": torch.ones(4)}, {}, r"no place for 'blk\.0\.attn_gate\.weight'"),
    ],
)
def test_a_file_that_says_more_than_a_configuration_can_is_refused(tensors, metadata, message, tmp_path):
    _, own, described = converted("qwen2")
    stated = {key: value for key, value in (described["metadata"] | metadata).items() if value is not None}
    with pytest.raises(tensorlift.Error, match=message):
        tensorlift.stream(write_gguf(tmp_path / "a.gguf", own | tensors, None, "qwen2", stated), device="cpu")
