"""Runs scenarios.py in a real SGLang, which tools/install-sglang unpacks for vLLM's Python."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from support import vllm

SCENARIOS = Path(__file__).with_name("scenarios.py")

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def outcomes(build, tmp_path_factory):
    """All in one process, since importing SGLang takes longer than they do."""
    installed, home = Path(os.environ.get("TENSORLIFT_TEST_SGLANG", build / "sglang")), tmp_path_factory.mktemp("home")
    if not (installed / "sglang").exists():
        pytest.skip(f"{installed} is missing: run make sglang")
    python = vllm.python(build)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(installed), os.environ["PYTHONPATH"]]),
        "PATH": os.pathsep.join([str(python.parent), os.environ["PATH"]]),  # for ninja: SGLang compiles its hash
        "TORCH_EXTENSIONS_DIR": str(installed / "extensions"),
        "HOME": str(home),
        "XDG_CACHE_HOME": str(home / "cache"),
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_HOST_IP": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run([python, SCENARIOS, home], env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    return home


@pytest.mark.parametrize("name", re.findall(r"^def check_(\w+)", SCENARIOS.read_text(), re.MULTILINE))
def test_in_sglang(outcomes, name):
    outcome = (outcomes / f"check_{name}" / "outcome").read_text()
    assert outcome == "passed", outcome
