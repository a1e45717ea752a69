"""`--load-format tensorlift` in a real vLLM on the CPU, which tools/install-vllm sets up."""

import json
import subprocess
from pathlib import Path

import pytest
from support import vllm

SCRIPT = """
import json, sys, tensorlift, vllm
model = vllm.LLM(sys.argv[1], load_format=sys.argv[2], dtype="float32", max_model_len=128, enforce_eager=True)
answer = model.generate("The capital of France is", vllm.SamplingParams(temperature=0, max_tokens=16))[0].outputs[0]
with open(sys.argv[3], "w") as file:
    json.dump([answer.text, list(answer.token_ids), tensorlift.stats()["bytes"]], file)
"""


@pytest.mark.full
@pytest.mark.hub
def test_it_generates_the_same_tokens_as_the_default_loader(build, tmp_path, stored_bytes):
    python, environment = vllm.python(build), vllm.environment(tmp_path)
    hub = pytest.importorskip("huggingface_hub")
    model = Path(
        hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    )

    def generate(load_format):
        line = [python, "-c", SCRIPT, model, load_format, tmp_path / "answer"]
        subprocess.run(line, env=environment, check=True, timeout=1200)
        return json.loads((tmp_path / "answer").read_text())

    text, tokens, _ = generate("auto")
    assert "Paris" in text
    assert generate("tensorlift") == [text, tokens, stored_bytes(model)]
