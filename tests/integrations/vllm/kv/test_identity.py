"""State is found again by the weights, adapters, images and salts that made it, and by no others."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.kv import entries
from support.mounts import mounted
from support.prompts import assert_same, by_transformers, cached, new_prompt
from support.vllm import SEPARATE_PROCESSES

pytestmark = pytest.mark.full


def test_salts_keep_users_apart(engine, plain):
    prompt = new_prompt()
    expected = plain(prompt)
    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}]
    assert [cached(engine, prompt, expected, **salt) for salt in salts] == [0, 0, 0, 256]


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


def test_weights_that_came_from_the_local_cache_are_hashed_there(start, llama, plain, build, command, tmp_path):
    program, point, cache, prompt = build / "bench/slowfs", tmp_path / "volume", tmp_path / "cache", new_prompt()
    if not program.exists():
        pytest.skip(f"{program} is not built: it needs libfuse3-dev")
    with start(llama, tmp_path / "store") as engine:
        assert cached(engine, prompt, plain(prompt)) == 0
    variables = SEPARATE_PROCESSES | {"TENSORLIFT_CACHE": str(cache)}
    with (
        mounted([program, llama, point, 0], point),
        start(point, tmp_path / "store", environment=variables, load_format="tensorlift") as engine,
    ):
        assert cached(engine, prompt, plain(prompt)) == 256
    listed = subprocess.check_output([command, "cache", "list", "--cache", cache], text=True)
    assert "config.json" in listed  # which only the hash reads through Tensorlift


def test_weights_that_are_reloaded_in_place_neither_use_nor_spoil_the_old_state(start, llama, make_model, tmp_path):
    (old, new), other = (new_prompt(), new_prompt()), make_model("llama", seed=1)
    with start(llama, tmp_path) as engine:
        cached(engine, old, by_transformers(llama, old))
        engine.reload_weights(str(other))
        for answer, prompt in zip(engine.generate([new[:100], old]), [new[:100], old], strict=True):
            assert_same(answer, by_transformers(other, prompt))
        engine.reset_prefix_cache()
        assert [cached(engine, new, by_transformers(other, new)) for _ in range(2)] == [0, 256]
    with start(llama, tmp_path) as engine:
        assert [cached(engine, prompt, by_transformers(llama, prompt)) for prompt in (old, new)] == [256, 0]


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("load_weights", {}),
        ("collective_rpc", {"environment": SEPARATE_PROCESSES | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}}),
    ],
)
def test_weights_that_are_edited_without_notice_do_not_use_the_old_state(start, llama, plain, tmp_path, way, options):
    prompt = new_prompt()
    expected = plain(prompt)
    with start(llama, tmp_path, **options) as engine:
        assert [cached(engine, prompt, expected) for _ in range(2)] == [0, 256]
        engine.edit_weights(way)
        (answer,) = engine.generate([prompt])
        assert answer[2] == 0
        assert answer[1] != pytest.approx(expected[1], abs=1e-3)


def test_weights_from_outside_the_models_folder_are_hashed(start, llama, make_model):
    folders = [make_model("llama", seed=seed) for seed in (1, 1, 2)]
    with start(llama) as engine:
        first, same, other = (engine.outside_weights(str(folder)) for folder in folders)
    assert first == same != other


def test_ucms_store_learns_the_model_from_vllm(start, make_model, build, tmp_path):
    installed = Path(os.environ.get("TENSORLIFT_TEST_UCM", build / "ucm"))
    if not (installed / "ucm").exists():
        pytest.skip(f"{installed} is missing: run tools/install-ucm")
    model, places = (
        make_model("llama", tmp_path / "model"),
        ([str(installed), sysconfig.get_path("purelib")], str(tmp_path / "store")),
    )
    logs = {"UCM_LOG_PATH": str(tmp_path / "log")}
    with start(model, environment=logs) as engine:
        engine.open_ucm(*places)
        assert [engine.use_ucm() for _ in range(2)] == [(False, False), (True, True)]
    with start(model, environment=logs) as engine:
        engine.open_ucm(*places)
        assert engine.use_ucm() == (True, True)
        engine.open_ucm(*places, cache_dtype="fp8")
        assert [engine.use_ucm() for _ in range(2)] == [(True, False), (True, True)]
        engine.edit_weights("collective_rpc")
        assert engine.use_ucm() == (True, False)
    make_model("llama", model, seed=1)
    with start(model, environment=logs) as engine:
        engine.open_ucm(*places)
        assert engine.use_ucm() == (False, False)
    for _ in range(2):
        with start(model, environment=logs, **LORA) as engine:
            engine.open_ucm(*places)
            assert [engine.use_ucm() for _ in range(2)] == [(False, False), (True, True)]


def test_a_data_parallel_replica_under_ray_shares_the_state(start, llama, plain, tmp_path):
    prompt = new_prompt()
    for rank, hit in enumerate([0, 256]):
        with start(llama, tmp_path, replica=rank) as engine:
            assert cached(engine, prompt, plain(prompt)) == hit


def test_weights_that_cannot_be_read_need_a_name(start, llama, tmp_path):
    with pytest.raises(RuntimeError, match='Set "weights_id"'), start(llama, tmp_path, load_format="dummy"):
        pass
    with start(llama, tmp_path, {"weights_id": "random"}, load_format="dummy") as engine:
        prompt = new_prompt()
        (expected,) = engine.generate([prompt])
        engine.reset_prefix_cache()
        assert cached(engine, prompt, expected) == 256


LORA = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    weights = {name.format("A"): torch.randn(8, 128) / 4, name.format("B"): torch.randn(64, 8) / 4}
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}))
    return folder


def test_adapters_are_told_apart_by_their_weights(start, llama, tmp_path):
    prompt, store = new_prompt(), tmp_path / "store"
    first, second = (str(write_adapter(tmp_path / str(seed), seed)) for seed in range(2))

    def hits(engine, *lora):
        (answer,) = engine.generate([prompt], lora=lora or None)
        engine.reset_prefix_cache()
        return answer[2]

    with start(llama, store, **LORA) as engine:
        loras = [(), ("a", 1, first), ("b", 2, second), ("a", 1, first), ("other name", 3, second)]
        assert [hits(engine, *lora) for lora in loras] == [0, 0, 0, 256, 256]
        write_adapter(Path(first), seed=2)  # vLLM still holds the old one
        assert [hits(engine, "a", 1, first) for _ in range(2)] == [0, 0]
    with start(llama, store, **LORA) as engine:
        assert [hits(engine, *lora) for lora in [("a", 1, first), ("b", 2, second)]] == [0, 256]


@pytest.mark.parametrize("way", ["call", "request"])
def test_a_request_whose_adapter_is_replaced_under_it_saves_no_more(start, llama, tmp_path, way):
    first, second = (str(write_adapter(tmp_path / str(seed), seed)) for seed in range(2))
    with start(llama, tmp_path / "store", **LORA) as engine:
        engine.replace_adapter_after_a_step(new_prompt(1000), first, second, way)
        engine.reset_prefix_cache()
    assert len(entries(tmp_path / "store")) == 200 // 64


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
            engine.reset_prefix_cache()
        assert [answer[2] for answer in answers] == [0, 128]
        assert answers[0][1] != pytest.approx(answers[1][1], abs=1e-3)
        assert cached(engine, prompt, answers[0], multi_modal_data=black) == 256
        assert cached(engine, prompt, answers[1], multi_modal_data=white) == 256


def test_a_hit_never_ends_within_an_image_whose_tokens_attend_to_later_ones(start, llava, tmp_path):
    prompt, image = [*new_prompt(120), 511, *new_prompt(20)], {"image": torch.ones(32, 32, 3).byte().numpy()}
    with start(llava, tmp_path, skip_tokenizer_init=False, whole_media=True) as engine:
        (expected,) = engine.generate([prompt], multi_modal_data=image)
        engine.reset_prefix_cache()
        assert len(entries(tmp_path)) == 2
        assert cached(engine, prompt, expected, multi_modal_data=image) == 64
