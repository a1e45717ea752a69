"""The nodes load what the stock loaders load, with the same results. comparisons.py holds the cases."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tensorlift

CASES = [
    *(f"layout {kind}" for kind in ("flux", "sd3", "pixart", "auraflow", "z_image")),
    "sampled flux default fp8_e4m3fn_fast",
    "sampled sd3 default fp8_e4m3fn fp8_e5m2",
    "missing_part",
    *(f"trimmed {kind}" for kind in ("sd3", "wan")),
    *(f"packed_pickle {wrapper}" for wrapper in ("none", "state_dict", "params")),
    "packed_gguf",
    "weight_over_half_of_the_gpu",
    *(f"encoder {kind}" for kind in ("qwen3", "gemma3")),
    *(pytest.param(f"encoder {kind}", marks=pytest.mark.full) for kind in ("gemma2", "mistral3", "qwen2vl", "qwen3vl")),
]


@pytest.fixture(scope="module")
def failures(request, checkout, its_python, tmp_path_factory):
    """The selected cases share one process, since importing ComfyUI takes longer than most of them."""
    items, is_full = request.session.items, request.config.getoption("--full")
    wanted = [item for item in items if item.path == request.path and (is_full or not item.get_closest_marker("full"))]
    cases = [item.callspec.params["case"] for item in wanted]
    base = tmp_path_factory.mktemp("formats")
    (base / "package").mkdir()
    (base / "package/tensorlift").symlink_to(tensorlift.__path__[0])
    variables = {"PYTHONPATH": str(base / "package"), "TEST_PATH": json.dumps(sys.path), "OMP_NUM_THREADS": "1"}
    line = [its_python, Path(__file__).with_name("comparisons.py"), base, *cases]
    done = subprocess.run(line, cwd=checkout, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((base / "results.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_a_file_loads_as_in_the_stock_loader(checkout, failures, case):
    if case == "encoder qwen3vl" and not (checkout / "comfy/text_encoders/qwen3vl.py").exists():
        pytest.skip("this ComfyUI has no Qwen3-VL")
    if "MistralConverter.__init__" in (failures[case] or ""):
        pytest.skip("this ComfyUI cannot build Mistral's tokenizer with this transformers, in its own loader either")
    assert failures[case] is None, failures[case]
