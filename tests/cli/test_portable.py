"""What the portable build does in place of what it leaves out."""

import pytest
from support.command import Command, digests, loaded


@pytest.fixture(autouse=True)
def portable_only(portable):
    if not portable:
        pytest.skip("this is for the portable build: run make test-portable")


def test_gpudirect_storage_is_not_on_this_system_and_the_usual_path_takes_over(gpu, model):
    for io in ("gds", "cufile"):
        assert "not on this system" in gpu.error("load", model.path, "--io", io)
    preferring = gpu.having(TENSORLIFT_GDS="prefer", TENSORLIFT_GDS_MIN_FILE_SIZE=1)
    report = preferring.json("load", model.path, "--digest")
    assert loaded(report) == digests(model.tensors)
    assert all("not on this system" in path["reason"] for path in report["paths"])


def test_the_command_finds_its_own_files_when_it_is_started_by_its_bare_name(cli, command):
    by_name = Command(command.name, cli.environment).having(PATH=f"/nowhere:{command.parent}:/usr/bin:/bin")
    assert "_autopatch" in by_name("run", "--device", "cpu", "--", "printenv", "PYTHONPATH").stdout
