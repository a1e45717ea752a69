"""The package as a user installs it: with gcc alone, in a new environment outside the checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import loaded

pytestmark = pytest.mark.full

ROOT = Path(__file__).resolve().parents[3]
SCRIPT = """
import numpy, tensorlift
tensorlift.save({"w": numpy.arange(6, dtype="f4").reshape(2, 3)}, "model.safetensors")
print(tensorlift.load("model.safetensors", framework="np")["w"].tolist())
print(open("/proc/self/maps").read())
"""


@pytest.fixture(autouse=True)
def gcc_alone(tmp_path, monkeypatch):
    """PATH has every program but the compilers that could build kernels, or C++."""
    others = re.compile(r"clang|llvm|\bllc|nvcc|ptxas|hipcc|[gc]\+\+")
    folder = tmp_path / "programs"
    folder.mkdir()
    found = {each.name: each for place in reversed(os.get_exec_path()) for each in Path(place).glob("*")}
    for name, program in found.items():
        if not others.search(name):
            (folder / name).symlink_to(program.absolute())
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("CC", "gcc")


def run(*line, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    environment |= variables
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_from_the_source_archive(folder):
    pytest.importorskip("build")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, folder=folder)
    (wheel,) = folder.glob("tensorlift-*-cp310-abi3-*.whl")
    return wheel


def git_address(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel_from_the_source_archive, git_address])
def test_installed_package_brings_all_that_it_needs(tmp_path, requirement, mock_env):
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent, folder=tmp_path)
    run(programs / "pip", "install", requirement(tmp_path), "numpy", folder=tmp_path)

    values, maps = run(programs / "python", "-c", SCRIPT, folder=tmp_path).split("\n", 1)
    assert values == "[[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]"
    for line in ([programs / "tensorlift"], [programs / "python", "-m", "tensorlift"]):
        report = json.loads(run(*line, "load", "model.safetensors", "--device", "cpu", "--json", folder=tmp_path))
        assert report["bytes"] == 24

    # The mock driver launches a kernel only if it was given PTX that has it.
    packed = ROOT / "tests/contracts/stored/tlpack-1/model.tlpack"
    load = [programs / "tensorlift", "load", packed, "--digest", "--json", "--device"]
    mock = {"LD_LIBRARY_PATH": mock_env["LD_LIBRARY_PATH"], "MOCK_CUDA_LOG": tmp_path / "calls"}
    on_gpu = loaded(json.loads(run(*load, "cuda", folder=tmp_path, **mock)))
    assert on_gpu == loaded(json.loads(run(*load, "cpu", folder=tmp_path)))
    assert "cuLaunchKernel" in (tmp_path / "calls").read_text()

    (command,) = tmp_path.glob("venv/lib/*/site-packages/tensorlift/bin/tensorlift")
    libraries = re.findall(r"/\S+/lib(?:tensorlift|jansson|xxhash)\S+", maps + run("ldd", command, folder=tmp_path))
    assert libraries
    assert all(Path(library).is_relative_to(tmp_path.resolve()) for library in libraries)

    kernels = re.compile(rb"\.entry (\w+)\(")
    committed = kernels.findall((ROOT / "src/codec/kernels/ptx.inc").read_bytes())
    assert committed
    assert set(kernels.findall(next(command.parents[1].glob("lib/libtensorlift.*")).read_bytes())) == set(committed)
