"""The KV connector in a real vLLM. Chunks have 64 tokens and pages 32, unless a test says otherwise."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.command import wait_for
from support.kv import entries, flip_last_byte
from support.mounts import mounted_process

pytestmark = pytest.mark.full

SEPARATE_PROCESSES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
ENTRY_BYTES = 64 * 2 * 2 * 2 * 32 * 4  # tokens, layers, keys and values, heads, a head's numbers, float32
CHANCE = random.Random(0)


def new_prompt(length=300):
    return CHANCE.choices(range(3, 500), k=length)


def assert_same(answer, expected):
    assert answer[0] == expected[0]
    assert answer[1] == pytest.approx(expected[1], abs=1e-3)


def cached(engine, prompt, expected, **options):
    """Checks the answer, empties vLLM's own cache once all is saved, and returns the tokens that were cached."""
    (answer,) = engine.generate([prompt], **options)
    assert_same(answer, expected)
    engine.forget()
    return answer[2]


def by_transformers(folder, prompt):
    from transformers import AutoModelForCausalLM

    model, tokens, scores = AutoModelForCausalLM.from_pretrained(folder), [], []
    for _ in range(8):
        with torch.no_grad():
            best = model(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(0).max(0)
        tokens, scores = [*tokens, best.indices.item()], [*scores, best.values.item()]
    return tokens, scores


def save_in_order(engine, folder, prompt):
    """Each chunk's files."""
    files = []
    for end in range(64, len(prompt), 64):
        before = set(entries(folder))
        engine.generate([prompt[: end + 1]], 1)
        engine.forget()
        files.append(sorted(set(entries(folder)) - before))
    return files


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    weights = {name.format("A"): torch.randn(8, 128) / 4, name.format("B"): torch.randn(64, 8) / 4}
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}))
    return folder


@pytest.fixture(scope="module")
def llama(make_model):
    return make_model("llama")


@pytest.fixture(scope="module")
def plain(start, llama):
    """Answers without the connector."""
    with start(llama, enable_prefix_caching=False, num_gpu_blocks_override=200) as engine:
        yield lambda prompt, count=8: engine.generate([prompt], count)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapping steps"])
def engine(request, start, llama, folder):
    with start(llama, folder, async_scheduling=request.param) as engine:
        yield engine


@pytest.mark.parametrize(("length", "hit"), [(40, 0), (64, 0), (65, 64), (256, 192), (300, 256), (1000, 960)])
def test_a_prompt_is_computed_once_and_gives_the_same_tokens(engine, plain, length, hit):
    prompt = new_prompt(length)
    expected = plain(prompt)
    assert [cached(engine, prompt, expected) for _ in range(2)] == [0, hit]


def test_a_prompt_shares_only_the_chunks_before_its_first_difference(engine, plain):
    prompt = new_prompt()
    other = [*prompt[:150], 2, *prompt[151:]]
    assert [cached(engine, each, plain(each)) for each in (prompt, other)] == [0, 128]


def test_the_next_turn_finds_what_was_generated(engine, plain):
    prompt = new_prompt(100)
    first = plain(prompt, 100)
    cached(engine, prompt, first, count=100)
    turn = prompt + first[0] + new_prompt(10)
    assert cached(engine, turn, plain(turn)) == 192


def test_a_hit_continues_one_of_vllms_own_that_ends_within_a_chunk(engine, plain):
    prompt = new_prompt()
    expected = plain(prompt)
    cached(engine, prompt, expected)
    engine.generate([prompt[:100]], 1)
    before = engine.metrics()
    assert cached(engine, prompt, expected) == 256
    assert (engine.metrics() - before)["external_prefix_cache_hits"] == 256 - 96


def test_a_load_without_pages_to_spare_is_computed_instead(start, llama, plain, tmp_path):
    prompt = new_prompt(270)
    expected = plain(prompt)
    with start(llama, tmp_path, {"chunk_tokens": 256}, max_model_len=288, num_gpu_blocks_override=10) as engine:
        assert [cached(engine, prompt, expected) for _ in range(2)] == [0, 256]
        engine.generate([prompt[:100]], 1)
        before = engine.metrics()
        cached(engine, prompt, expected)
        assert not (engine.metrics() - before)["tensorlift_jobs get"]


def cut_short(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize("chunk", [0, 2])
@pytest.mark.parametrize("damage", [flip_last_byte, cut_short, Path.unlink])
def test_a_damaged_chunk_is_computed_again_and_replaced(engine, folder, plain, damage, chunk):
    prompt = new_prompt()
    expected, (file,) = plain(prompt), save_in_order(engine, folder, prompt)[chunk]
    damage(file)
    before = engine.metrics()
    cached(engine, prompt, expected)
    grown = engine.metrics() - before
    assert grown["tensorlift_entries get damaged"] + grown["tensorlift_entries lookup damaged"] == (
        damage != Path.unlink
    )
    assert cached(engine, prompt, expected) == 256
    assert (engine.metrics() - before - grown)["tensorlift_entries get ok"] == 4


def test_another_chunks_file_in_a_chunks_place_is_a_miss(engine, folder, plain):
    prompt = new_prompt()
    files = save_in_order(engine, folder, prompt)
    shutil.copy(files[2][0], files[1][0])
    assert cached(engine, prompt, plain(prompt)) == 64


def test_preempted_requests_resume_from_the_store(engine, plain):
    prompts = [new_prompt(200) for _ in range(5)]
    before = engine.metrics()
    answers = engine.generate(prompts, 220)
    engine.forget()
    grown = engine.metrics() - before
    assert grown["num_preemptions"]
    assert grown["tensorlift_entries get ok"]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, plain(prompt, 220))
        turn = prompt + answer[0]
        assert cached(engine, turn, plain(turn)) >= 192


def test_many_requests_with_shared_beginnings_in_a_small_cache(engine, plain):
    stem = new_prompt(400)
    prompts = [stem[: CHANCE.randrange(400)] + new_prompt(CHANCE.randrange(1, 300)) for _ in range(16)]
    expected = [plain(prompt) for prompt in prompts]
    for _ in range(2):
        for answer, wanted in zip(engine.generate(prompts), expected, strict=True):
            assert_same(answer, wanted)
    engine.forget()


def test_a_request_that_is_aborted_while_it_loads_frees_its_pages(engine, plain):
    prompt = new_prompt()
    expected = plain(prompt)
    cached(engine, prompt, expected)
    engine.abort_while_loading(prompt)
    engine.forget()
    assert cached(engine, prompt, expected) == 256


def test_salts_keep_users_apart(engine, plain):
    prompt = new_prompt()
    expected = plain(prompt)
    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}]
    assert [cached(engine, prompt, expected, **salt) for salt in salts] == [0, 0, 0, 256]


def test_a_request_for_the_prompts_probabilities_is_computed(engine, plain):
    prompt = new_prompt()
    expected = plain(prompt)
    assert [cached(engine, prompt, expected, sampling=each) for each in (None, {"prompt_logprobs": 1})] == [0, 0]


def test_the_counters_are_among_vllms_metrics(engine, folder, plain):
    prompt, before = new_prompt(), engine.metrics()
    for _ in range(2):
        cached(engine, prompt, plain(prompt))
    grown = engine.metrics() - before
    for operation in ("put", "get", "lookup"):
        assert grown[f"tensorlift_entries {operation} ok"] == 4
    assert grown["tensorlift_entries lookup absent"] == 1
    assert grown["tensorlift_bytes put"] == grown["tensorlift_bytes get"] == 4 * ENTRY_BYTES
    assert engine.metrics()["tensorlift_stored_bytes"] >= 4 * ENTRY_BYTES


def test_state_outlives_a_restart_and_a_move_but_not_new_weights(start, make_model, tmp_path):
    prompt, model, store = new_prompt(), make_model("llama", tmp_path / "model"), tmp_path / "store"
    expected = by_transformers(model, prompt)
    with start(model, store, environment=SEPARATE_PROCESSES) as engine:
        assert cached(engine, prompt, expected) == 0
    with start(shutil.copytree(model, tmp_path / "moved"), store, num_gpu_blocks_override=50) as engine:
        assert cached(engine, prompt, expected) == 256
        assert engine.reset_for_new_weights()
        assert [cached(engine, prompt, expected) for _ in range(2)] == [0, 256]
    file = model / "model.safetensors"
    old = file.stat()
    file.write_bytes((make_model("llama", seed=1) / file.name).read_bytes())
    os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))
    with start(model, store) as engine:
        assert cached(engine, prompt, by_transformers(model, prompt)) == 0


def test_a_consumer_only_loads_and_a_producer_only_saves(start, llama, plain, tmp_path):
    prompt, other = new_prompt(), new_prompt()
    by_path = {"kv_connector_module_path": "tensorlift.integrations.vllm_kv"}
    with start(llama, tmp_path, transfer={"kv_role": "kv_producer", **by_path}) as engine:
        assert [cached(engine, prompt, plain(prompt)) for _ in range(2)] == [0, 0]
    with start(llama, tmp_path, transfer={"kv_role": "kv_consumer"}) as engine:
        assert [cached(engine, each, plain(each)) for each in (prompt, other, other)] == [256, 0, 0]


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


def test_adapters_are_told_apart_by_their_weights(start, llama, tmp_path):
    prompt, store = new_prompt(), tmp_path / "store"
    first, second = (str(write_adapter(tmp_path / str(seed), seed)) for seed in range(2))
    options = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}

    def hits(engine, *lora):
        (answer,) = engine.generate([prompt], lora=lora or None)
        engine.forget()
        return answer[2]

    with start(llama, store, **options) as engine:
        loras = [(), ("a", 1, first), ("b", 2, second), ("a", 1, first), ("other name", 3, second)]
        assert [hits(engine, *lora) for lora in loras] == [0, 0, 0, 256, 256]
        write_adapter(Path(first), seed=2)  # vLLM still holds the old one
        assert [hits(engine, "a", 1, first) for _ in range(2)] == [0, 0]
    with start(llama, store, **options) as engine:
        assert [hits(engine, *lora) for lora in [("a", 1, first), ("b", 2, second)]] == [0, 256]


@pytest.fixture(scope="module")
def llava(tmp_path_factory, llama):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("llava")
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=32, patch_size=8, **vision),
        text_config=transformers.AutoConfig.from_pretrained(llama),
        image_token_index=511,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors").items()
    as_published = {re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): v for k, v in weights}
    save_file(as_published, folder / "renamed", {"format": "pt"})
    (folder / "renamed").replace(folder / "model.safetensors")
    words = {f"w{number}": number for number in range(511)} | {"<image>": 511}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")),
        extra_special_tokens={"image_token": "<image>"},
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    transformers.LlavaProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1).save_pretrained(folder)
    return folder


def test_images_are_told_apart_and_the_text_before_them_is_shared(start, llava, tmp_path):
    prompt = [*new_prompt(150), 511, *new_prompt(150)]
    black, white = ({"image": torch.full((32, 32, 3), shade, dtype=torch.uint8).numpy()} for shade in (0, 255))
    with start(llava, tmp_path, skip_tokenizer_init=False) as engine:
        answers = []
        for image in (black, white):
            answers += engine.generate([prompt], multi_modal_data=image)
            engine.forget()
        assert [answer[2] for answer in answers] == [0, 128]
        assert answers[0][1] != pytest.approx(answers[1][1], abs=1e-3)
        assert cached(engine, prompt, answers[0], multi_modal_data=black) == 256
        assert cached(engine, prompt, answers[1], multi_modal_data=white) == 256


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


def test_a_model_with_recurrent_layers_is_refused_at_start_up(start, make_model, tmp_path):
    model = make_model("lfm2", layer_types=["conv", "full_attention"], conv_dim=128, block_dim=128)
    with pytest.raises(RuntimeError, match=r"does not support .*MambaSpec"), start(model, tmp_path):
        pass


def test_weights_that_cannot_be_read_need_a_name(start, llama, tmp_path):
    with pytest.raises(RuntimeError, match='Set "weights_id"'), start(llama, tmp_path, load_format="dummy"):
        pass
    with start(llama, tmp_path, {"weights_id": "random"}, load_format="dummy") as engine:
        prompt = new_prompt()
        (expected,) = engine.generate([prompt])
        engine.forget()
        assert cached(engine, prompt, expected) == 256


def test_a_full_disk_fails_saves_visibly_and_serving_goes_on(start, llama, plain, logged, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs")
    try:
        with start(llama, tmp_path / "store", {"min_free": 0}) as engine:
            with contextlib.suppress(OSError):
                (tmp_path / "filler").write_bytes(bytes(2 << 20))
            prompt = new_prompt()
            assert [cached(engine, prompt, plain(prompt)) for _ in range(2)] == [0, 0]
            assert engine.metrics()["tensorlift_entries put full"] == 8
            assert "could not save attention state" in logged()
            (tmp_path / "filler").unlink()
            wait_for(lambda: cached(engine, prompt, plain(prompt)) == 256)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.fixture
def sshfs(tmp_path):
    """A network volume, and the process without which it hangs."""
    sftp = "/usr/lib/openssh/sftp-server"
    if not (shutil.which("sshfs") and os.path.exists(sftp)):
        pytest.skip("Debian's sshfs and openssh-sftp-server are not installed")
    (tmp_path / "export").mkdir()
    (tmp_path / "ssh").write_text(f"#!/bin/sh\nexec {sftp}\n")
    (tmp_path / "ssh").chmod(0o700)
    options = f"-ossh_command={tmp_path / 'ssh'},dir_cache=no,entry_timeout=0,attr_timeout=0"
    line = ["sshfs", "-f", options, f"localhost:{tmp_path / 'export'}", tmp_path / "volume"]
    with mounted_process(line, tmp_path / "volume") as process:
        yield tmp_path / "volume", process
        process.send_signal(signal.SIGCONT)


def test_a_dead_mount_holds_up_no_request_for_long_and_others_not_at_all(start, llama, plain, logged, sshfs):
    (volume, process), prompt = sshfs, new_prompt()
    expected = plain(prompt)
    with start(llama, volume / "store", {"lookup_timeout": 5}) as engine:
        assert [cached(engine, prompt, expected) for _ in range(2)] == [0, 256]
        process.send_signal(signal.SIGSTOP)
        assert engine.race([prompt, new_prompt(20)]) == [1, 0]
        engine.forget()
        assert "does not answer in time" in logged()
        before = engine.metrics()
        assert cached(engine, prompt, expected) == 0
        assert not (engine.metrics() - before)["tensorlift_jobs put"]
        assert before["tensorlift_entries lookup timeout"]
        process.send_signal(signal.SIGCONT)
        wait_for(lambda: cached(engine, prompt, expected) == 256)


@pytest.fixture
def read_only(start, llama, build, tmp_path):
    """Saves a prompt, and returns its files and a function that starts an engine on a slow volume that holds them."""
    program, store, point = build / "bench/slowfs", tmp_path / "store", tmp_path / "slow"
    if not program.exists():
        pytest.skip(f"{program} is not built: it needs libfuse3-dev")
    prompt = new_prompt()
    with start(llama, store) as engine:
        files = save_in_order(engine, store, prompt)

    @contextlib.contextmanager
    def consumer(milliseconds, **settings):
        with (
            mounted_process([program, store, point, milliseconds], point),
            start(llama, point, settings, transfer={"kv_role": "kv_consumer"}) as engine,
        ):
            yield engine

    return prompt, files, consumer


def test_damage_that_cannot_be_removed_is_tried_once(read_only, plain):
    prompt, files, consumer = read_only
    flip_last_byte(files[0][0])
    with consumer(0) as engine:
        cached(engine, prompt, plain(prompt))
        assert engine.metrics()["tensorlift_jobs get"] == 1


def test_slow_storage_is_named_and_can_be_skipped(read_only, plain, logged):
    prompt, _, consumer = read_only
    with consumer(200, skip_if_slower=True) as engine:
        engine.generate([new_prompt(1000)], 1)
        assert [cached(engine, prompt, plain(prompt)) for _ in range(4)] == [256, 256, 256, 0]
        assert "slower than recomputing" in logged()


def test_the_ram_tier_serves_what_was_saved(start, llama, plain, tmp_path):
    prompt = new_prompt()
    with start(llama, tmp_path, {"ram": "16MiB"}) as engine:
        assert [cached(engine, prompt, plain(prompt)) for _ in range(2)] == [0, 256]
        assert engine.metrics()["tensorlift_ram_hits"] == 4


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
        engine.forget()
        assert len(entries(tmp_path)) == 4
        assert cached(engine, prompt, from_vllms_own_cache) == 256


@pytest.mark.hub
def test_a_real_model_from_the_hub_with_the_usual_chunks(start, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = new_prompt(270)
    with start(name, tmp_path, {"chunk_tokens": None}) as engine:
        (expected,) = engine.generate([prompt])
        engine.forget()
        assert cached(engine, prompt, expected) == 256
    (file,) = entries(tmp_path)
    assert 2 << 20 <= file.stat().st_size <= 32 << 20
