"""tensorlift comfyui install, on folders that are laid out as ComfyUI's installers do it."""

import compileall
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support.command import WITHOUT_NODES

pytestmark = pytest.mark.skipif(
    not any(Path(__file__).parents[2].glob("python/tensorlift/_native.*.so")),
    reason="the command lends ComfyUI the checkout's package, whose extension is not built: run make test",
)
PACK = "custom_nodes/ComfyUI-Tensorlift"


def environment_at(folder, with_torch=True):
    """A real one, without Tensorlift."""
    venv.create(folder, symlinks=True)
    if with_torch:
        (next(folder.glob("lib/*/site-packages")) / "torch.py").touch()
    return folder / "bin/python"


@pytest.fixture
def cli(cli):
    return cli.having(VIRTUAL_ENV=None, CONDA_PREFIX=None, TENSORLIFT_PYTHON=None)


@pytest.fixture
def root(tmp_path):
    folder = tmp_path / "my models é/ComfyUI"
    (folder / "custom_nodes").mkdir(parents=True)
    (folder / "main.py").touch()
    return folder


@pytest.mark.parametrize("place", [".venv", "venv", "../venv"])
def test_the_environment_in_or_beside_a_checkout_is_found(cli, root, place):
    python = environment_at(root / place)
    assert repr(os.path.normpath(python)) in normalised(cli("comfyui", "install", root))
    assert (root / PACK / "__init__.py").is_file()


def normalised(done):
    return done.stdout.replace("ComfyUI/../", "")


def test_desktops_base_directory_has_no_main_py(cli, root):
    (root / "main.py").unlink()
    assert repr(str(environment_at(root / ".venv"))) in cli("comfyui", "install", root).stdout


def test_the_portable_build_is_found_from_its_outer_folder(cli, root):
    embedded = root.parent / "python_embeded/python.exe"
    embedded.parent.mkdir()
    embedded.write_text(f'#!/bin/sh\nexec "{environment_at(root.parent / "real")}" "$@"\n')
    embedded.chmod(0o755)
    assert "real/bin/python" in cli("comfyui", "install", root.parent).stdout
    assert (root / PACK).is_dir()


def test_the_active_environment_comes_last(cli, root, tmp_path):
    python = environment_at(tmp_path / "conda")
    assert str(python) in cli.having(CONDA_PREFIX=tmp_path / "conda")("comfyui", "install", root).stdout


def test_python_may_name_an_environments_folder(cli, root, tmp_path):
    python = environment_at(tmp_path / "envs/comfy")
    assert repr(str(python)) in cli("comfyui", "install", root, "--python", tmp_path / "envs/comfy").stdout


def test_a_cache_in_the_home_folder_stays_there(cli, root):
    cli("comfyui", "install", root, "--python", environment_at(root / "venv"), "--cache=~/models")
    assert json.loads((root / PACK / "installed.json").read_text())["variables"] == {"TENSORLIFT_CACHE": "~/models"}


def test_the_pack_borrows_the_package_and_keeps_its_settings(cli, root, tmp_path):
    python = environment_at(root / "venv")
    cli("comfyui", "install", root, "--stream", "on", "--cache", "kept", cwd=tmp_path)
    script = WITHOUT_NODES + "import os, runpy; runpy.run_path(sys.argv[1]); print(*map(os.getenv, sys.argv[2:]))"
    script += "; sys.modules['tensorlift'].load"
    line = [python, "-I", "-c", script, root / PACK / "__init__.py", "TENSORLIFT_CACHE", "TENSORLIFT_COMFYUI_STREAM"]
    done = subprocess.run(line, env={"TENSORLIFT_COMFYUI_STREAM": "off"}, capture_output=True, text=True)
    assert done.stdout == f"{tmp_path}/kept off\n", done.stderr


def test_installing_again_replaces_the_pack(cli, root):
    environment_at(root / "venv")
    cli("comfyui", "install", root, "--stream", "on")
    cli("comfyui", "install", root)
    assert json.loads((root / PACK / "installed.json").read_text())["variables"] == {}
    assert os.listdir(root / "custom_nodes") == ["ComfyUI-Tensorlift"]


def test_someone_elses_folder_is_never_replaced(cli, root):
    (root / PACK).mkdir()
    assert "was not put there by Tensorlift" in cli.error("comfyui", "install", root, "--python", sys.executable)


def test_a_wrong_folder_or_python_changes_nothing(cli, root, tmp_path):
    assert "has no custom_nodes" in cli.error("comfyui", "install", tmp_path / "absent", "--python", sys.executable)
    assert "cannot run" in cli.error("comfyui", "install", root, "--python", tmp_path / "absent")
    environment_at(root / "venv", with_torch=False)
    assert "has no PyTorch" in cli.error("comfyui", "install", root)
    assert not os.listdir(root / "custom_nodes")


def test_the_python_that_runs_the_command_comes_before_the_active_environment(cli, root, tmp_path):
    running, active = environment_at(tmp_path / "running"), environment_at(tmp_path / "conda")
    cli = cli.having(CONDA_PREFIX=tmp_path / "conda")
    assert str(running) in cli.having(TENSORLIFT_PYTHON=running)("comfyui", "install", root).stdout
    pipx = environment_at(tmp_path / "pipx", with_torch=False)
    assert str(active) in cli.having(TENSORLIFT_PYTHON=pipx)("comfyui", "install", root, "--stream", "on").stdout
    assert json.loads((root / PACK / "installed.json").read_text())["variables"] == {"TENSORLIFT_COMFYUI_STREAM": "on"}


@pytest.mark.parametrize(
    ("version", "works"), [("0.3.64", False), ("0.19.3", True), ("0.120.1", True), ("1.0.0", True)]
)
def test_the_version_is_named_and_an_old_one_is_no_plain_success(cli, root, version, works):
    environment_at(root / "venv")
    (root / "comfyui_version.py").write_text(f'# generated\n__version__ = "{version}"\n')
    text = cli("comfyui", "install", root).stdout
    assert f"ComfyUI: {version}\n" in text
    assert ("too old" not in text, "Restart ComfyUI" in text) == (works, works)


def test_uninstalling_leaves_nothing_and_needs_no_pytorch(cli, root, tmp_path):
    cli("comfyui", "install", root, "--python", environment_at(tmp_path / "gone"))
    compileall.compile_dir(root / PACK, quiet=1)
    cli("comfyui", "uninstall", root, "--python", environment_at(tmp_path / "bare", with_torch=False))
    assert not os.listdir(root / "custom_nodes")
    assert "nothing was removed" in cli("comfyui", "uninstall", root).stdout


def test_the_users_files_outlive_installing_and_uninstalling(cli, root, tmp_path):
    environment_at(root / "venv")
    cli("comfyui", "install", root)
    (root / PACK / "example_workflows/mine.json").write_text("mine")
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").touch()
    (root / PACK / "link").symlink_to(tmp_path / "outside")
    cli("comfyui", "install", root)
    (root / PACK / "__init__.py").write_text("edited")
    assert "__init__.py' was edited" in cli.error("comfyui", "install", root)

    text = cli("comfyui", "uninstall", root).stdout
    (kept,) = (root / "custom_nodes").iterdir()
    assert kept.name.endswith(".disabled")
    assert str(kept) in text
    assert sorted(os.listdir(kept)) == ["__init__.py", "example_workflows", "link"]
    assert [path.read_text() for path in (kept / "__init__.py", *kept.glob("example_workflows/*"))] == [
        "edited",
        "mine",
    ]
    assert (kept / "link").readlink() == tmp_path / "outside"
    assert (tmp_path / "outside/file").exists()


@pytest.mark.parametrize("record", [None, "{}", "[", '{"name": "another installer"}'])
def test_someone_elses_folder_is_never_removed(cli, root, record):
    (root / PACK).mkdir()
    (root / PACK / ("installed.json" if record else "notes")).write_text(record or "")
    assert "was not put there by Tensorlift" in cli.error("comfyui", "uninstall", root)
    assert len(os.listdir(root / PACK)) == 1


@pytest.mark.parametrize("words", [["install"], ["uninstall"], ["remove", "x"], ["install", "x", "--stream", "always"]])
def test_wrong_usage(cli, words):
    cli.error("comfyui", *words, status=2)
