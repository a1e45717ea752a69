"""The newest vLLM's engine, scheduler, cache manager and model runner, over the CPU kernels of an older one."""

import pytest
from support.kv import entries, flip_last_byte
from support.prompts import by_transformers, cached, new_prompt

pytestmark = pytest.mark.full


def test_hits_damage_and_aborts(start, llama, tmp_path):
    prompt = new_prompt(200)
    expected = [each[:3] for each in by_transformers(llama, prompt)]
    with start(llama, tmp_path, newest=True, async_scheduling=True) as engine:
        assert [cached(engine, prompt, expected, count=3) for _ in range(2)] == [0, 192]
        engine.abort_while_loading(prompt)
        engine.reset_prefix_cache()
        flip_last_byte(entries(tmp_path)[1])
        cached(engine, prompt, expected, count=3)
        assert engine.metrics()["tensorlift_entries get damaged"] == 1
        assert cached(engine, prompt, expected, count=3) == 192
        assert cached(engine, prompt, expected, count=3, sampling={"prompt_logprobs": 1}) == 0


def test_a_restarted_engine_finds_the_entries_whichever_loader_it_uses(start, llama, tmp_path):
    prompt = new_prompt(70)
    expected = [each[:1] for each in by_transformers(llama, prompt)]
    for loader, hit in [("auto", 0), ("tensorlift", 64)]:
        with start(llama, tmp_path, newest=True, load_format=loader) as engine:
            assert cached(engine, prompt, expected, count=1) == hit


def test_a_sliding_window_is_not_taken_for_full_attention(start, make_model, tmp_path):
    model = make_model("gemma3_text", sliding_window=20, layer_types=["sliding_attention", "full_attention"])
    prompt = new_prompt(200)
    expected = [each[:2] for each in by_transformers(model, prompt)]
    with start(model, tmp_path, newest=True, num_gpu_blocks_override=80) as engine:
        assert [cached(engine, prompt, expected, count=2) for _ in range(2)] == [0, 192]
        assert engine.metrics()["tensorlift_entries get ok"] == 3 + 1  # the window is within the last chunk


def test_a_draft_models_state_is_restored_too(start, llama, tmp_path):
    prompt, drafts = new_prompt(140), {"method": "draft_model", "model": str(llama), "num_speculative_tokens": 2}
    expected = [each[:4] for each in by_transformers(llama, prompt)]
    with start(llama, tmp_path, newest=True, speculative_config=drafts) as engine:
        assert [cached(engine, prompt, expected, count=4) for _ in range(2)] == [0, 128]
        counts = engine.metrics()
    assert counts["spec_decode_num_accepted_tokens"] == counts["spec_decode_num_draft_tokens"] > 0


def test_the_settings_that_vllm_gives_a_model_that_is_not_causal_are_refused(start, llama, tmp_path):
    options = {"enable_prefix_caching": False, "enable_chunked_prefill": False, "max_num_batched_tokens": 1024}
    with pytest.raises(RuntimeError, match="may not be causal"), start(llama, tmp_path, newest=True, **options):
        pass


@pytest.mark.parametrize(
    ("change", "name"), [("module", "cache_hit_source"), ("hook", "get_transfer_results"), ("field", "num_tokens")]
)
def test_an_interface_that_has_moved_is_named_before_anything_starts(unstarted, change, name):
    message = rf"^Tensorlift's KV connector does not work with vLLM \d.*{name}.* Upgrade Tensorlift"
    with unstarted(newest=True) as engine, pytest.raises(RuntimeError, match=message):
        engine.import_connector(change)
