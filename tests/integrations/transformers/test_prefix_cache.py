"""PrefixCache gives the tokens and logits that the model's own generate gives."""

import contextlib
import functools
import inspect
import threading
import time
import types
from unittest import mock

import pytest
import torch
import transformers
from support.kv import entries, flip_last_byte
from transformers.models.llama import modeling_llama

import tensorlift
from tensorlift.integrations.prefix_cache import PrefixCache

# A tiny model can be quicker than any disk.
pytestmark = pytest.mark.filterwarnings("ignore:the KV store is slower", "ignore:Adapter first was active")

SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
    "initializer_range": 0.2,
}
IMAGE = 127
WANTED = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}


def tiny(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | changes)
    ).eval()


def prompt(length, seed=0, device="cpu"):
    return torch.randint(3, 120, (1, length), generator=torch.Generator().manual_seed(seed)).to(device)


@pytest.fixture
def cached(tmp_path):
    """Gives a model a cache, and returns a function that checks one call and tells how many tokens were restored."""

    def attach(model, **options):
        cache = stack.enter_context(PrefixCache(model, tmp_path / "kv", **{"chunk_tokens": 8} | options))

        def restored(tokens, salt=None, **arguments):
            before, outputs = cache.restored_tokens, []
            for generate, own in ((model.generate, {}), (cache.generate, {"salt": salt})):
                torch.manual_seed(0)
                outputs.append(generate(input_ids=tokens, **WANTED | arguments, **own))
            cache.flush()
            assert torch.equal(outputs[1].sequences, outputs[0].sequences)
            torch.testing.assert_close(outputs[1].logits, outputs[0].logits, atol=1e-3, rtol=1e-3)
            restored.sequences = outputs[0].sequences
            return cache.restored_tokens - before

        restored.cache = cache
        return restored

    with contextlib.ExitStack() as stack:
        yield attach


MLA = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "v_head_dim": 4}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"sliding_window": 6}),
        ("deepseek_v3", MLA | {"qk_nope_head_dim": 8}),
    ],
)
def test_shared_start_is_restored_and_changes_no_token(cached, device, kind, changes):
    restored, tokens = cached(tiny(kind, **changes).to(device)), prompt(40, device=device)
    assert restored(tokens[:, :5]) == 0
    assert restored(tokens[:, :29]) == 0
    assert restored(tokens[:, :29]) == 24
    assert restored(torch.cat([tokens[:, :20], prompt(20, 1, device)], 1)) == 16
    assert restored(tokens) == 24
    assert restored(tokens) == 39  # never the last token


@pytest.mark.parametrize("arguments", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_beams_and_samples_share_one_prompt(cached, arguments):
    restored = cached(tiny())
    assert [restored(prompt(length), **arguments) for length in (20, 30)] == [0, 16]
    assert restored(prompt(30)) == 24


DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
RECURRENT = {
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "mamba": {"time_step_min": 0.1, "time_step_max": 0.5},  # so that its state matters
}


def recurrent(kind, **changes):
    model = tiny(kind, **RECURRENT.get(kind, {}) | changes)
    if "cache_params" in inspect.signature(model.forward).parameters:
        pytest.skip("this release's generate cannot continue from Mamba's cache, so the model is refused")
    return model


@pytest.mark.parametrize("kind", ["llama", *RECURRENT])
def test_next_turn_restores_the_last_answer(cached, device, kind):
    restored, tokens = cached(recurrent(kind).to(device)), prompt(20, device=device)
    counts = []
    for turn in range(3):
        counts.append(restored(tokens, max_new_tokens=30, suppress_tokens=[0], do_sample=True))
        tokens = torch.cat([restored.sequences, prompt(5, turn, device)], 1)
    assert counts == [0, 48, 80]


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_last_token_of_an_answer_was_never_computed_and_so_is_not_stored(cached, kind):
    restored = cached(recurrent(kind))
    restored(prompt(20), suppress_tokens=[0])
    assert restored(torch.cat([restored.sequences, prompt(5)], 1)) == 16


@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_state_is_restored_at_a_chunk_boundary(cached, device, kind):
    restored, tokens = cached(recurrent(kind).to(device)), prompt(40, device=device)
    assert restored(tokens[:, :3]) == 0
    assert restored(tokens[:, :27]) == 0
    assert restored(tokens[:, :27]) == 24
    assert restored(torch.cat([tokens[:, :20], prompt(20, 1, device)], 1)) == 16
    assert restored(tokens) == 24
    assert restored(tokens) == 32  # the state after all 40 would leave no token to give logits
    assert restored(prompt(41, device=device), num_beams=3) == 40
    assert restored(prompt(56, device=device), do_sample=True, num_return_sequences=2) == 40
    assert restored(prompt(57, device=device)) == 56


def test_long_prompt_keeps_few_states_and_gains_one_where_others_branch_off(cached):
    restored, text = cached(recurrent("lfm2")), prompt(805)
    restored(text, max_new_tokens=1)
    assert restored.cache.store.stats()["puts"]["results"]["ok"] == 100 + 8
    assert [restored(torch.cat([text[:, :170], prompt(30, seed)], 1)) for seed in (1, 2)] == [128, 168]
    assert [restored(torch.cat([text[:, :345], prompt(900, seed)], 1)) for seed in (1, 2)] == [256, 344]


def test_model_that_continues_only_token_by_token_recomputes_before_a_long_rest(cached):
    restored = cached(recurrent("mamba"))
    assert [restored(prompt(length)) for length in (20, 120, 140)] == [0, 0, 120]


def test_model_whose_single_steps_differ_from_its_prefill_keeps_only_what_a_prefill_computed(cached):
    restored = cached(recurrent("mamba2", time_step_limit=(0.005, 1.0)))
    restored(prompt(17), max_new_tokens=30, suppress_tokens=[0])
    assert [restored(restored.sequences), restored(prompt(17)), restored(prompt(18))] == [8, 8, 16]


def test_recurrent_models_and_dtypes_share_nothing(cached):
    models = [recurrent("lfm2"), recurrent("lfm2"), recurrent("lfm2", seed=1), recurrent("lfm2").double()]
    assert [cached(model)(prompt(20)) for model in models] == [0, 16, 0, 0]


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "mamba2"])
def test_rounding_does_not_make_a_model_continue_token_by_token(tmp_path, kind):
    model = recurrent(kind).bfloat16()
    with PrefixCache(model, tmp_path, chunk_tokens=8) as cache:
        for length in (20, 120):
            cache.generate(prompt(length), max_new_tokens=1)
            cache.flush()
        assert cache.restored_tokens == 16


@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba"])
def test_any_damaged_entry_of_a_recurrent_model_falls_back_to_an_earlier_state(cached, tmp_path, kind):
    restored = cached(recurrent(kind))
    restored(prompt(9))
    first = set(entries(tmp_path))
    restored(prompt(17))
    second = set(entries(tmp_path)) - first
    assert len(second) == (1 if kind == "mamba" else 2)
    for entry in second:
        flip_last_byte(entry)
        assert [restored(prompt(17)), restored(prompt(17))] == [8, 16]


def test_qwen_with_vision_caches_text_whatever_images_came_before(cached):
    text = SIZES | DELTA | {"head_dim": 32}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision, image_token_id=IMAGE)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    restored, tokens = cached(model), prompt(20)
    assert [restored(tokens, mm_token_type_ids=torch.zeros_like(tokens)) for _ in range(2)] == [0, 16]
    expected = model.generate(tokens, **WANTED).logits
    seeing = torch.cat([tokens, torch.full((1, 16), IMAGE), tokens], 1)
    image = {"pixel_values": torch.randn(64, 1536), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    with pytest.warns(UserWarning, match="image_grid_thw"):
        assert restored(seeing, mm_token_type_ids=(seeing == IMAGE).int(), **image) == 0
    torch.testing.assert_close(restored.cache.generate(tokens, **WANTED).logits, expected, atol=1e-3, rtol=1e-3)
    assert restored.cache.restored_tokens == 32


@pytest.mark.full
@pytest.mark.hub
def test_gpt2_continues_in_a_new_process_from_what_another_stored(cached, python, tmp_path):
    text = "A cache keeps what was costly to compute, so that the next reader need not compute it again. " * 14
    script = """
        import sys, transformers
        from tensorlift.integrations.prefix_cache import PrefixCache

        model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
        inputs = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")(sys.argv[2], return_tensors="pt")
        PrefixCache(model, sys.argv[1]).generate(**inputs, max_new_tokens=1)
    """
    python(script, tmp_path / "kv", text, timeout=600)
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    inputs = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")(text + "So", return_tensors="pt")
    assert cached(model, chunk_tokens=None)(inputs.input_ids, attention_mask=inputs.attention_mask) == 256


def test_equal_weights_share_entries_and_others_do_not(cached):
    models = [tiny(), tiny(), tiny(seed=1), tiny(rms_norm_eps=0.1), tiny().double()]
    assert [cached(model)(prompt(20)) for model in models] == [0, 16, 0, 0, 0]


SMALL = SIZES | {"hidden_size": 64, "head_dim": 16, "num_hidden_layers": 4, "num_key_value_heads": 4, "rotary_dim": 8}
SMALL |= {"moe_intermediate_size": 16, "ffn_dim": 64, "sliding_window": 6, "attention_chunk_size": 12}
SMALL |= {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "num_kv_shared_layers": 0,
    "vocab_size_per_layer_input": 128,
}
SMALL |= dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16)
SMALL |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
SMALL |= {"attn_layer_period": 2, "attn_layer_offset": 1, "attn_layer_indices": [1]}
MIXED = {"layer_types": ["linear_attention", "full_attention"] * 2}
HYBRIDS = {"granitemoehybrid": MIXED, "kimi_linear": MIXED, "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2}}
HYBRIDS["zamba2"] = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "chunk_size": 8}


def shrunk(kind):
    """None where these sizes do not make a small model that can generate."""
    try:
        usual = transformers.AutoConfig.for_model(kind)
        sizes = {name: value for name, value in SMALL.items() if name in vars(usual) or name in usual.attribute_map}
        config = transformers.AutoConfig.for_model(kind, **sizes | HYBRIDS.get(kind, {}))
        with torch.device("meta"):
            if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 2e7:
                return None
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.generate(prompt(40), max_new_tokens=2, use_cache=True)
    except Exception:
        return None
    return model


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
def test_every_causal_model_of_transformers_is_refused_or_gives_the_same_logits(cached):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    served = 0
    for model in filter(None, map(shrunk, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
        print(model.config.model_type)
        try:
            restored = cached(model)
        except ValueError as error:
            if "cannot have a prefix cache" not in str(error):
                raise
            continue
        restored(prompt(40), use_cache=True, max_new_tokens=10, min_new_tokens=10)
        turn = torch.cat([restored.sequences, prompt(5)], 1)
        assert restored(turn, use_cache=True, attention_mask=torch.ones_like(turn)) >= 40
        assert restored(torch.cat([prompt(40)[:, :20], prompt(15, 1)], 1), use_cache=True) >= 16  # some are one model
        restored.cache.close()
        served += 1
    assert served > 80


def fused_step(model):
    weight = model.model.layers[0].self_attn.v_proj.weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[3, 5] = 1
    torch.optim.Adam([weight], lr=1, fused=True).step()


def test_every_change_under_the_cache_is_noticed(cached, device, monkeypatch):
    model = tiny().to(device)
    restored, tokens, layer = cached(model), prompt(20, device=device), model.model.layers[0]
    rotate, silu = modeling_llama.rotate_half, torch.nn.functional.silu
    attend = modeling_llama.ALL_ATTENTION_FUNCTIONS["sdpa"]
    changes = [
        lambda: None,
        lambda: model.model.embed_tokens.weight.data[tokens[0, 0], 3].add_(1),
        lambda: layer.self_attn.o_proj.weight.data[:, 8:16].zero_(),
        lambda: fused_step(model),
        lambda: model.model.rotary_emb.inv_freq.data[1].mul_(2),
        lambda: setattr(model.model.rotary_emb, "attention_scaling", 1.3),
        lambda: setattr(layer.self_attn, "scaling", 0.5),
        lambda: monkeypatch.setattr(torch.nn.functional, "silu", lambda x: 2 * silu(x)),
        lambda: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
        lambda: setattr(layer.mlp, "forward", lambda x: x),
        lambda: setattr(layer.mlp, "forward", lambda x: -x),
        lambda: monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda _, x: x),
        lambda: monkeypatch.setattr(modeling_llama.LlamaMLP, "gains", [2.0], raising=False),
        lambda: modeling_llama.LlamaMLP.gains.append(3.0),
        lambda: monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: -rotate(x)),
        lambda: monkeypatch.setitem(
            transformers.AttentionInterface._global_mapping,
            "sdpa",
            lambda module, query, *rest, **named: attend(module, -query, *rest, **named),
        ),
        lambda: setattr(model.config, "note", 1),
        lambda: model.load_state_dict(tiny(seed=1).to(device).state_dict(), assign=True),
        model.double,
    ]
    for number, change in enumerate(changes):
        change()
        assert [restored(tokens), restored(tokens)] == [0, 16], number


STEERING = types.SimpleNamespace(strength=1.0)


def test_what_a_replaced_forward_refers_to_counts(cached):
    model, direction = tiny(), torch.ones(32)
    mlp = model.model.layers[0].mlp
    mlp.forward = functools.partial(lambda own, x: own(x) + STEERING.strength * direction, mlp.forward)
    restored = cached(model)
    for change in (lambda: None, lambda: direction.data[3].neg_(), lambda: setattr(STEERING, "strength", 2.0)):
        change()
        assert [restored(prompt(20)), restored(prompt(20))] == [0, 16]


def test_what_leaves_the_state_alone_keeps_the_entries(cached):
    model = tiny()
    restored, mlp = cached(model), model.model.layers[0].mlp
    restored(prompt(20))
    model(prompt(5), output_hidden_states=True).logits.sum().backward()
    model.generation_config.max_length = 99
    model.requires_grad_(False)
    mlp.forward = mlp.forward
    assert restored(prompt(20)) == 16


@pytest.mark.parametrize(
    ("attach", "words"),
    [
        (lambda layer: layer.register_forward_hook(lambda _, given, out: out + 3), "forward hooks"),
        (lambda layer: layer.register_forward_pre_hook(lambda _, given: (given[0] * 2,)), "forward hooks"),
        (lambda _: torch.nn.modules.module.register_module_forward_hook(lambda *_: None), "global forward hooks"),
        (lambda layer: mock.patch.object(layer, "lock", threading.Lock(), create=True), "cannot be hashed .a lock"),
        (lambda layer: mock.patch.multiple(layer.self_attn, training=True, attention_dropout=0.5), "dropout"),
    ],
)
def test_model_whose_state_cannot_be_foreseen_is_computed_for_as_long_as_that_lasts(cached, attach, words):
    model = tiny()
    restored = cached(model)
    restored(prompt(20))
    with attach(model.model.layers[0]), pytest.warns(UserWarning, match=words):
        assert restored(prompt(30)) == 0
    assert restored(prompt(30)) == 16


def test_state_is_not_stored_if_the_model_changes_during_the_call(cached, tmp_path):
    model = tiny()

    def change(tokens, scores):
        model.model.norm.weight.data += 1
        return scores

    cache = cached(model).cache
    cache.generate(prompt(20), max_new_tokens=1, logits_processor=[change])
    cache.flush()
    assert not entries(tmp_path)


def test_another_process_finds_the_same_identity(cached, python, tmp_path):
    tiny().save_pretrained(tmp_path / "model")
    script = """
        import sys, torch, transformers
        from tensorlift.integrations.prefix_cache import PrefixCache

        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
        PrefixCache(model, sys.argv[2], chunk_tokens=8).generate(torch.arange(3, 23)[None], max_new_tokens=1)
    """
    python(script, tmp_path / "model", tmp_path / "kv", timeout=600)
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    assert cached(transformers.AutoModelForCausalLM.from_pretrained(moved))(torch.arange(3, 23)[None]) == 16


def test_other_models_in_the_process_leave_the_identity_alone(cached):
    restored = cached(tiny("olmo"))  # which no other test uses: transformers records its findings on the classes, once
    restored(prompt(20))
    other = tiny("olmo")
    other.set_attn_implementation("eager")
    transformers.AutoModel.from_config(other.config)
    assert restored(prompt(20)) == 16


def test_offloaded_weights_are_hashed_where_they_are_kept(cached, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    models = [accelerate.cpu_offload(tiny(seed=seed), execution_device="cpu") for seed in (0, 0, 1)]
    models += [accelerate.disk_offload(tiny(seed=seed), tmp_path / str(seed), "cpu") for seed in (1, 2)]
    assert [cached(model, weights_id="stale")(prompt(20)) for model in models] == [0, 16, 0, 16, 0]
    assert [cached(model)(prompt(20)) for model in models[:2]] == [0, 16]


def test_streamed_weights_and_the_adapters_on_them_are_hashed(cached, tmp_path):
    peft = pytest.importorskip("peft")

    def streamed(base, adapter):
        model = tensorlift.stream(tmp_path / str(base), device="cpu", vram="2MiB")
        torch.manual_seed(adapter)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, lora).eval()

    for seed in (0, 1):
        tiny(seed=seed).save_pretrained(tmp_path / str(seed))
    assert [cached(streamed(*each))(prompt(20)) for each in ((0, 0), (0, 0), (0, 1), (1, 0))] == [0, 16, 0, 0]


def test_weights_that_cannot_be_read_need_a_name_which_stands_for_no_others(cached):
    models = [tiny(), tiny(), tiny(), tiny(seed=1)]
    for model in models:
        model.model.layers[0].register_buffer("elsewhere", torch.empty(3, device="meta"))
    with pytest.raises(ValueError, match="weights_id="):
        cached(models[0])
    named = zip(models, ("one", "one", "two", "one"), strict=True)
    assert [cached(model, weights_id=name)(prompt(20)) for model, name in named] == [0, 16, 0, 0]


def test_damaged_chunk_is_recomputed_and_stored_again(cached, tmp_path):
    restored = cached(tiny())
    restored(prompt(9))
    first = entries(tmp_path)
    restored(prompt(17))
    (second,) = set(entries(tmp_path)) - set(first)
    restored(prompt(33))
    flip_last_byte(second)
    assert [restored(prompt(33)), restored(prompt(33))] == [8, 32]
    assert restored.cache.store.stats()["gets"]["results"]["damaged"] == 1


def test_salts_share_nothing(cached):
    restored = cached(tiny())
    assert [restored(prompt(20), salt=salt) for salt in (None, "a", "b", "a")] == [0, 0, 0, 16]


def test_first_call_of_a_model_with_an_adapter_is_stored(cached):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], use_dora=True, lora_dropout=0.1)
    restored = cached(peft.get_peft_model(tiny(), lora).eval())
    restored.cache.generate(prompt(20), max_new_tokens=1)
    restored.cache.flush()
    assert restored(prompt(20)) == 16


def test_adapters_are_not_confused(cached):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny(), lora, "first")
    model.add_adapter("second", lora)
    restored, counts = cached(model.eval()), []
    for name in ("first", "second", "first"):
        model.set_adapter(name)
        counts.append(restored(prompt(20)))
    with model.disable_adapter():
        counts.append(restored(prompt(20)))
    model.delete_adapter("first")
    model.add_adapter("first", lora)
    model.set_adapter("first")
    model.eval()
    assert [*counts, restored(prompt(20))] == [0, 0, 16, 0, 0]


def multimodal(kind):
    """A model, the tokens that one image takes, and what it needs beside the pixels."""
    text, vision, options, count, inputs = {
        "llava": ("llama", "clip_vision_model", {}, 16, {}),
        "llava_next": ("llama", "clip_vision_model", {"image_grid_pinpoints": [[16, 16]]}, 36, {"image_sizes": 16}),
        "mistral3": ("mistral", "pixtral", {"spatial_merge_size": 1}, 16, {"image_sizes": 16}),
        "gemma3": ("gemma3_text", "siglip_vision_model", {"mm_tokens_per_image": 16}, 16, {}),
    }[kind]
    text, vision = transformers.AutoConfig.for_model(text, **SIZES), transformers.AutoConfig.for_model(vision, **VISION)
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, image_token_index=IMAGE, **options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    return model, count, {name: torch.full((1, 2), value) for name, value in inputs.items()}


@pytest.mark.parametrize("kind", ["llava", "llava_next", "mistral3", "gemma3"])
def test_images_are_not_confused(cached, kind):
    model, count, inputs = multimodal(kind)
    restored = cached(model)
    tokens = torch.cat([prompt(10), torch.full((1, count), IMAGE), prompt(39 - count)], 1)
    cat, dog = torch.randn(2, 1, *[2] * (kind == "llava_next"), 3, 16, 16)
    assert [restored(tokens, pixel_values=image, **inputs) for image in (cat, dog, cat.clone())] == [0, 8, 48]
    assert restored(tokens[:, : 11 + count], pixel_values=cat, **inputs) == 10  # the last whole chunk ends inside it
    assert restored(prompt(20)) == 8


def test_gemma_caches_its_text_but_not_images_that_attend_both_ways(cached):
    model, count, _ = multimodal("gemma3")
    restored, text = cached(model), prompt(20)
    assert [restored(text, token_type_ids=torch.zeros_like(text)) for _ in range(2)] == [0, 16]
    tokens = torch.cat([text, torch.full((1, count), IMAGE), text], 1)
    with pytest.warns(UserWarning, match="token_type_ids"):
        assert restored(tokens, pixel_values=torch.randn(1, 3, 16, 16), token_type_ids=(tokens == IMAGE).long()) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"tokens": prompt(20).repeat(2, 1)}, "a batch"),
        ({"attention_mask": (torch.arange(20) > 2).long()[None]}, "padded"),
        ({"tokens": prompt(20).index_fill(1, torch.tensor(19), 0)}, "padded"),
        ({"position_ids": torch.arange(0, 40, 2)[None]}, "position_ids"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"use_cache": False}, "use_cache"),
    ],
)
def test_call_that_cannot_be_served_runs_without_the_cache_and_says_so(cached, arguments, words):
    restored = cached(tiny())
    restored(prompt(20))
    with pytest.warns(UserWarning, match=words):
        assert restored(**{"tokens": prompt(20)} | arguments) == 0
    assert restored.cache.store.stats()["puts"]["jobs"] == 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tiny("recurrent_gemma", num_hidden_layers=3), "outside its cache"),
        (lambda: recurrent("mamba2", time_step_limit=(0.5, 1.0)), "time_step_limit"),
        (lambda: tiny("rwkv"), "way of its own"),
        (lambda: tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), "length"),
        (lambda: tiny("gemma3_text", use_bidirectional_attention=True), "later ones"),
        (lambda: tiny("bert"), "later ones"),
        (lambda: tiny("moshi", ffn_dim=64), "way of its own"),
        (lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(d_model=8, d_ff=8)), "encoder"),
    ],
)
def test_model_that_cannot_be_cached_is_refused_at_the_start(cached, make, words):
    with pytest.raises(ValueError, match=words):
        cached(make())


def test_storage_that_is_slower_than_the_model_is_reported_and_skipped(cached, monkeypatch):
    restored = cached(tiny(), skip_if_slower=True)
    cache, clock = restored.cache, time.perf_counter
    # By this clock, each get takes an hour.
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * cache.store.stats()["gets"]["jobs"])
    for seed in range(3):
        restored(prompt(20, seed))
    with pytest.warns(UserWarning, match="slower than recomputing"):
        assert [restored(prompt(20)) for _ in range(4)] == [16, 16, 16, 0]
