"""The source archive, made in a checkout that has been built in."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
SOURCES = {".gitignore", "LICENSE", "README.md", "include/tensorlift/base.h", "pyproject.toml"}


def test_links_in_build_folders_are_not_followed(tmp_path, monkeypatch):
    """Wine's folder holds a link to /, and a walk that reaches /sys does not end."""
    backend = pytest.importorskip("scikit_build_core.build")
    checkout = tmp_path / "checkout"
    for name in SOURCES:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, checkout / name)
    outside = tmp_path / "outside"
    outside.mkdir()
    (checkout / "build-windows").mkdir()
    (checkout / "build-windows" / "drive").symlink_to(outside)

    listed = set()
    scandir = os.scandir

    def recording_scandir(folder="."):
        if not isinstance(folder, int):
            listed.add(Path(folder).resolve())
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", recording_scandir)
    monkeypatch.chdir(checkout)
    name = backend.build_sdist(str(tmp_path))

    assert (checkout / "include").resolve() in listed
    assert outside.resolve() not in listed
    with tarfile.open(tmp_path / name) as archive:
        assert {member.name.split("/", 1)[1] for member in archive if member.isfile()} == SOURCES | {"PKG-INFO"}


@pytest.mark.full
def test_it_holds_every_committed_file(tmp_path, monkeypatch):
    """The kernels among them, which a user's compiler could not build."""
    backend = pytest.importorskip("scikit_build_core.build")
    listing = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode or not listing.stdout:
        pytest.skip("this is no git checkout")
    committed = {name for name in listing.stdout.split("\0") if (ROOT / name).is_file()}
    assert "src/codec/kernels/ptx.inc" in committed

    monkeypatch.chdir(ROOT)
    with tarfile.open(tmp_path / backend.build_sdist(str(tmp_path))) as archive:
        assert committed - {member.name.split("/", 1)[1] for member in archive} == set()
