"""Converting from URLs, and onto mounts that lack some of what a disk has."""

import json

import pytest
import safetensors.numpy
from support.command import Command, wait_for
from system.remote.models import digest
from system.remote.test_hub import FIRST, Hub

BESIDE = {"config.json": b'{"dtype": "float32"}', "tokenizer.json": b"{}", "merges.txt": b"a b"}


@pytest.fixture
def cli(user):
    return Command(user.command, user.variables)


def assert_converted(folder, model):
    assert {path.name for path in folder.iterdir()} == {"model.safetensors", *BESIDE}
    assert {name: (folder / name).read_bytes() for name in BESIDE} == BESIDE
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    assert {name: digest(array) for name, array in tensors.items()} == model.digests


def test_a_repository_of_the_hub_brings_its_tokenizer(cli, server, other, sharded, tmp_path):
    Hub(server, other, {FIRST: sharded.files | BESIDE | {"flax_model.msgpack": b"x", ".gitattributes": b""}})
    cli.having(HF_ENDPOINT=server.url)("convert", "hf://org/repo", tmp_path / "out")
    assert_converted(tmp_path / "out", sharded)


def test_a_folder_that_cannot_be_listed_gives_the_usual_files(cli, server, single, tmp_path):
    server.files |= {f"/{name}": content for name, content in BESIDE.items()}
    done = cli("convert", f"{server.url}/?key=s3cret", tmp_path / "out", "--json")
    assert "cannot be listed" in json.loads(done.stdout)["warnings"][0]
    assert "s3cret" not in done.stdout + done.stderr
    assert_converted(tmp_path / "out", single)


@pytest.fixture
def source(single, tmp_path):
    single.write(tmp_path / "source")
    for name, content in BESIDE.items():
        (tmp_path / "source" / name).write_bytes(content)
    return tmp_path / "source"


def test_a_folder_appears_on_a_mount_without_unnamed_files(cli, source, single, sshfs, export):
    cli("convert", source, sshfs / "out")
    wait_for(lambda: not list(export.rglob(".*")))  # FUSE closes files in the background
    assert_converted(export / "out", single)


def test_a_mount_that_cannot_rename_takes_a_file_and_refuses_a_folder(cli, source, single, volume, export, tmp_path):
    (export / ".writes").write_text("delete")
    point = volume(0, 5000, 5000, "mountpoint-s3")
    assert "cannot rename" in cli.error("convert", source, point / "out")
    cli.having(TMPDIR=tmp_path)("convert", source, point / "out.safetensors")
    assert {path.name for path in export.iterdir()} == {".writes", "out.safetensors"}
    tensors = safetensors.numpy.load_file(export / "out.safetensors")
    assert {name: digest(array) for name, array in tensors.items()} == single.digests
