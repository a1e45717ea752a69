"""The kinds of model, cache and parallelism that work in a real vLLM, and those that are refused as it starts."""

import pytest
from support.kv import entries, flip_last_byte
from support.prompts import by_transformers, cached, new_prompt, save_in_order
from support.vllm import SEPARATE_PROCESSES

pytestmark = pytest.mark.full


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_a_hit_needs_every_ranks_part(start, llama, plain, tmp_path, kind):
    with start(llama, tmp_path, environment=SEPARATE_PROCESSES, **{f"{kind}_parallel_size": 2}) as engine:
        prompt = new_prompt()
        expected, files = plain(prompt), save_in_order(engine, tmp_path, prompt)
        assert [len(parts) for parts in files] == [2] * 4
        assert cached(engine, prompt, expected) == 256
        for part in files[2]:
            part.unlink()
            assert cached(engine, prompt, expected) == 128
            flip_last_byte(part)
            cached(engine, prompt, expected)
            assert cached(engine, prompt, expected) == 256
        assert engine.metrics()["tensorlift_entries get damaged"] == 2


MIXED = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}


WINDOWS = {
    "all layers": ("mistral", {"sliding_window": 100}),
    "shorter than a chunk": ("gemma3_text", {"sliding_window": 20, **MIXED}),
    "longer than a chunk": ("gemma3_text", {"sliding_window": 150, **MIXED}),
}


@pytest.mark.parametrize("window", WINDOWS)
def test_sliding_windows(start, make_model, tmp_path, window):
    model, prompt = make_model(WINDOWS[window][0], **WINDOWS[window][1]), new_prompt(600)
    expected, branch = by_transformers(model, prompt), prompt[:330] + new_prompt(20)
    with start(model, tmp_path, num_gpu_blocks_override=80, dtype="float32") as engine:
        assert [cached(engine, prompt, expected) for _ in range(2)] == [0, 576]
        assert cached(engine, branch, by_transformers(model, branch)) == 320
        engine.generate([prompt[:490]], 1)
        assert cached(engine, prompt, expected) == 576
        for file in entries(tmp_path)[::2]:
            flip_last_byte(file)
        cached(engine, prompt, expected)
        assert engine.metrics()["tensorlift_entries get damaged"]


def test_speculation_saves_no_rejected_draft(start, llama, plain, tmp_path):
    prompt = new_prompt(10) * 10
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with start(llama, tmp_path, speculative_config=drafts) as engine:
        first = plain(prompt, 200)
        cached(engine, prompt, first, count=200)
        assert engine.metrics()["spec_decode_num_draft_tokens"]
        assert cached(engine, prompt + first[0], plain(prompt + first[0])) == 256


def test_latent_attention_is_stored_once_for_two_ranks(start, make_model, tmp_path):
    latent = {
        "kv_lora_rank": 512,
        "q_lora_rank": 64,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    }
    model = make_model("deepseek_v3", first_k_dense_replace=2, num_key_value_heads=4, head_dim=64, **latent)
    prompt, options = new_prompt(260), {"block_size": 16, "num_gpu_blocks_override": 80, "max_num_batched_tokens": 1024}
    refused = start(model, tmp_path, enable_prefix_caching=False, **options)
    with pytest.raises(RuntimeError, match="does not support MLA on a CPU"), refused:
        pass
    with start(model, tmp_path, tensor_parallel_size=2, enable_prefix_caching=True, **options) as engine:
        engine.generate([prompt], 1)
        (from_vllms_own_cache,) = engine.generate([prompt])
        engine.reset_prefix_cache()
        assert len(entries(tmp_path)) == 4
        assert cached(engine, prompt, from_vllms_own_cache) == 256


@pytest.mark.hub
def test_a_real_model_from_the_hub_with_the_usual_chunks(start, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = new_prompt(270)
    with start(name, tmp_path, {"chunk_tokens": None}) as engine:
        (expected,) = engine.generate([prompt])
        engine.reset_prefix_cache()
        assert cached(engine, prompt, expected) == 256
    (file,) = entries(tmp_path)
    assert 2 << 20 <= file.stat().st_size <= 32 << 20


REFUSED = {
    "a worker extension": {"worker_extension_cls": "__main__.Extension"},
    "sleep mode": {"enable_sleep_mode": True},
    "speculative decoding in a pipeline": {
        "pipeline_parallel_size": 2,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
    },
    "MultiConnector": {"combined": True},
}


@pytest.mark.parametrize("what", REFUSED)
def test_an_engine_that_could_store_wrong_state_or_hang_is_refused_at_start_up(start, llama, tmp_path, what):
    with pytest.raises(RuntimeError, match=f"does not support {what}"), start(llama, tmp_path, **REFUSED[what]):
        pass
