"""Requests through UCM's own connector, in a real vLLM on the CPU."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
import transformers
from support import vllm
from support.prompts import assert_same, by_transformers


@pytest.mark.full
@pytest.mark.parametrize("layerwise", [False, True])
def test_hits_and_damaged_blocks_give_the_models_own_answer(build, tmp_path, layerwise):
    installed = Path(os.environ.get("TENSORLIFT_TEST_UCM", build / "ucm"))
    if not (installed / "ucm").exists():
        pytest.skip(f"{installed} is missing: run make ucm")
    python, model = vllm.python(build), tmp_path / "model"
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(model)
    environment = vllm.environment(tmp_path) | {"TORCH_COMPILE_DISABLE": "1", "UCM_LOG_PATH": str(tmp_path / "log")}
    environment |= {"VLLM_CACHE_ROOT": str(build / "vllm-cache"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    del environment["VLLM_CPU_KVCACHE_SPACE"]
    places = (installed, sysconfig.get_path("purelib"), model, tmp_path / "store")
    line = [python, Path(__file__).with_name("serve.py"), *places, str(layerwise)]
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]

    answers = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("[[[")))
    expected = by_transformers(model, list(range(3, 153)))
    for answer in answers:
        assert_same(answer, expected)
    assert [answers[0][2], answers[1][2]] == [0, 128]
