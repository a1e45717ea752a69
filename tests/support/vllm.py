"""The vLLMs that `make vllm vllm-newest` sets up, each of which has a Python of its own."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that the statistics are this process's
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
SEPARATE_PROCESSES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}


def python(build, newest=False):
    variable, name = ("TENSORLIFT_TEST_VLLM_NEWEST", "vllm-newest") if newest else ("TENSORLIFT_TEST_VLLM", "vllm")
    path = Path(os.environ.get(variable, build / name)) / "bin" / "python"
    if not path.exists():
        pytest.skip(f"{path} is missing: run make {name}")
    return path


def environment(folder):
    """For that Python. `folder` gets what installing the package would write, from the project's own list."""
    group = "vllm.general_plugins"
    entry = (ROOT / "pyproject.toml").read_text().split(f'[project.entry-points."{group}"]')[1].split("\n\n")[0]
    (folder / "tensorlift-0.dist-info").mkdir()
    (folder / "tensorlift-0.dist-info" / "METADATA").write_text("Name: tensorlift\nVersion: 0\n")
    (folder / "tensorlift-0.dist-info" / "entry_points.txt").write_text(f"[{group}]" + entry.replace('"', ""))
    return os.environ | SETTINGS | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}
