"""`--load-format tensorlift` in a real vLLM on the CPU, which tools/install-vllm sets up."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SCRIPT = """
import json, sys, tensorlift, vllm
model = vllm.LLM(sys.argv[1], load_format=sys.argv[2], dtype="float32", max_model_len=128, enforce_eager=True)
answer = model.generate("The capital of France is", vllm.SamplingParams(temperature=0, max_tokens=16))[0].outputs[0]
with open(sys.argv[3], "w") as file:
    json.dump([answer.text, list(answer.token_ids), tensorlift.stats()["bytes"]], file)
"""
SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that the statistics are this process's
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def declare_entry_points(folder):
    """What installing the package would write, from the project's own list."""
    group = "vllm.general_plugins"
    entry = (ROOT / "pyproject.toml").read_text().split(f'[project.entry-points."{group}"]')[1].split("\n\n")[0]
    (folder / "tensorlift-0.dist-info").mkdir()
    (folder / "tensorlift-0.dist-info" / "METADATA").write_text("Name: tensorlift\nVersion: 0\n")
    (folder / "tensorlift-0.dist-info" / "entry_points.txt").write_text(f"[{group}]" + entry.replace('"', ""))


@pytest.mark.full
@pytest.mark.hub
def test_it_generates_the_same_tokens_as_the_default_loader(build, tmp_path, stored_bytes):
    python = Path(os.environ.get("TENSORLIFT_TEST_VLLM", build / "vllm")) / "bin" / "python"
    if not python.exists():
        pytest.skip(f"{python} is missing: run tools/install-vllm {python.parents[1]}")
    hub = pytest.importorskip("huggingface_hub")
    model = Path(
        hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    )
    declare_entry_points(tmp_path)
    environment = os.environ | SETTINGS | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}

    def generate(load_format):
        line = [python, "-c", SCRIPT, model, load_format, tmp_path / "answer"]
        subprocess.run(line, env=environment, check=True, timeout=1200)
        return json.loads((tmp_path / "answer").read_text())

    text, tokens, _ = generate("auto")
    assert "Paris" in text
    assert generate("tensorlift") == [text, tokens, stored_bytes(model)]
