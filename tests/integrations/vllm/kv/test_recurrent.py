"""Hybrid and recurrent models, whose state exists only where vLLM ends a step."""

import uuid

import pytest
from support.kv import entries, flip_last_byte
from support.prompts import assert_same, by_transformers, cached, new_prompt

pytestmark = pytest.mark.full

LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "lfm2": ({"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128}, "float32"),
    "qwen3_next": ({"shared_expert_intermediate_size": 64, **EXPERTS, **LINEAR}, "bfloat16"),
    "qwen3_5_text": (LINEAR, "bfloat16"),
    "mamba2": ({"num_heads": 8, "n_groups": 1, "state_size": 16, "intermediate_size": 256}, "float32"),
}
OPTIONS = {
    "enable_prefix_caching": True,
    "num_gpu_blocks_override": 80,
    "compilation_config": {"custom_ops": ["none"]},  # with the CPU's own, vLLM gets LFM2's attention wrong
}


@pytest.fixture(scope="module")
def lfm2(make_model):
    return make_model("lfm2", **MODELS["lfm2"][0])


def computed(engine, prompt, count=8):
    """The answer from no cache, since nothing was stored with that salt."""
    (answer,) = engine.generate([prompt], count, cache_salt=uuid.uuid4().hex)
    assert not answer[2]
    return answer


@pytest.mark.parametrize("kind", MODELS)
def test_a_hit_gives_the_very_same_answer_and_damage_is_recomputed(start, make_model, tmp_path, kind):
    (config, dtype), prompt = MODELS[kind], new_prompt(300)  # its last whole page ends within a chunk
    with start(make_model(kind, **config), tmp_path, dtype=dtype, **OPTIONS) as engine:
        (expected,) = engine.generate([prompt])
        engine.reset_prefix_cache()
        assert engine.generate([prompt]) == [(*expected[:2], 256)]
        engine.reset_prefix_cache()
        for file in entries(tmp_path):
            flip_last_byte(file)
        cached(engine, prompt, expected)
        assert engine.metrics()["tensorlift_entries get damaged"]


@pytest.mark.parametrize("overlapping", [False, True])
def test_branches_and_later_turns(start, lfm2, tmp_path, overlapping):
    stem = new_prompt(140)
    prompts = [stem + new_prompt(160) for _ in range(3)]
    with start(lfm2, tmp_path, async_scheduling=overlapping, **OPTIONS) as engine:
        # The first leaves no state where the second branches off. The second does.
        assert [cached(engine, each, by_transformers(lfm2, each)) for each in prompts] == [0, 0, 128]
        (answer,) = engine.generate([stem], 130)
        engine.reset_prefix_cache()
        turn = stem + answer[0][:117]  # so that the state decides the next token
        assert cached(engine, turn, by_transformers(lfm2, turn)) == 256


def test_many_requests_in_a_small_cache(start, lfm2, tmp_path):
    stem = new_prompt(300)
    prompts = [stem[:length] + new_prompt(length % 70 + 1) for length in (63, 64, 127, 128, 191, 200, 255, 300)]
    small = {"num_gpu_blocks_override": 30, "max_model_len": 512}
    with start(lfm2, tmp_path, async_scheduling=True, **OPTIONS | small) as engine:
        expected = [computed(engine, prompt, 70) for prompt in prompts]
        for _ in range(2):
            for answer, wanted in zip(engine.generate(prompts, 70), expected, strict=True):
                assert_same(answer, wanted)
            engine.reset_prefix_cache()
        assert engine.metrics()["num_preemptions"]
        assert engine.metrics()["tensorlift_entries get ok"]


@pytest.mark.parametrize("newest", [False, True], ids=["CPU build", "newest"])
def test_the_runner_that_gpus_use(start, lfm2, tmp_path, newest):
    prompt = new_prompt(126)
    tokens, scores = by_transformers(lfm2, prompt)
    with start(lfm2, tmp_path, newest=newest, runner=2, async_scheduling=True, **OPTIONS) as engine:
        assert [cached(engine, prompt, (tokens[:4], scores[:4]), count=4) for _ in range(2)] == [0, 64]
        assert cached(engine, prompt + tokens[:3], (tokens[3:4], scores[3:4]), count=1) == 128
        engine.save_only_offered_states()
        prompt = new_prompt(65)
        expected = [each[:1] for each in by_transformers(lfm2, prompt)]
        assert [cached(engine, prompt, expected, count=1) for _ in range(2)] == [0, 64]


def test_under_speculation_only_the_prompts_states_are_stored(start, make_model, tmp_path):
    (config, dtype), prompt = MODELS["qwen3_next"], new_prompt(126)
    draft = make_model("llama", num_key_value_heads=4, head_dim=128)  # with pages of the same size
    drafts = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    options = {"runner": 2, "dtype": dtype, "speculative_config": drafts, **OPTIONS}
    with start(make_model("qwen3_next", **config), tmp_path, **options) as engine:
        (expected,) = engine.generate([prompt], 5)
        engine.reset_prefix_cache()
        assert engine.metrics()["spec_decode_num_draft_tokens"]
        assert cached(engine, prompt, expected, count=5) == 64
        assert engine.generate([prompt + expected[0]], 1)[0][2] == 64


def test_without_prefix_caching_it_is_refused_with_the_way_out(start, lfm2, tmp_path):
    refused = start(lfm2, tmp_path, enable_prefix_caching=False)
    with pytest.raises(RuntimeError, match="Pass --enable-prefix-caching"), refused:
        pass
