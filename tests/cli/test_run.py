import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support.command import Command

ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"


def changes(cli, *flags, program=(), **options):
    """The variables that a program sees changed, and what the command said."""
    done = cli("run", *flags, "--", *program, "env", "-0", **options)
    seen = dict(entry.split("=", 1) for entry in done.stdout.split("\0")[:-1])
    return {name: value for name, value in seen.items() if cli.environment.get(name) != value}, done.stderr


def test_arguments_streams_and_exit_status_pass_through(gpu, tmp_path):
    (tmp_path / "input").write_text("typed\n")
    with open(tmp_path / "input") as given:
        done = gpu(
            "run",
            "sh",
            "-c",
            'cat; printf "[%s]" "$@"; exit 42',
            "sh",
            "--help",
            "a b",
            "",
            "--",
            status=42,
            stdin=given,
        )
    assert done.stdout == "typed\n[--help][a b][][--]"


def test_the_program_takes_the_commands_place_and_gets_its_signals(gpu):
    with gpu.start("run", "--", "sh", "-c", "echo $$; exec sleep 60") as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(signal.SIGTERM)
    assert process.returncode == -signal.SIGTERM


def test_a_program_that_cannot_start_gives_a_shells_status(gpu, tmp_path):
    assert "cannot run no-such-program" in gpu.error("run", "--", "no-such-program", status=127)
    assert "Permission denied" in gpu.error("run", "--", tmp_path, status=126)


def test_one_line_says_what_was_set_and_how_to_turn_it_off(gpu):
    changed, said = changes(gpu)
    assert changed.keys() == {ALLOCATOR, "PYTHONPATH"}
    assert said.count("\n") == 1
    assert f"{ALLOCATOR}=backend:cudaMallocAsync (off: --disable-cuda-malloc)" in said
    assert "(off: --no-patch)" in said
    assert changes(gpu, "--disable-cuda-malloc", "--no-patch")[0] == {"TENSORLIFT_ALLOCATOR": "off"}


def test_the_program_sees_only_the_chosen_device(gpu):
    machine = gpu.having(STANDIN_CUDA_DEVICES="h100,gtx1650", STANDIN_VULKAN_DEVICES="llvmpipe,h100")
    [seen] = json.loads(machine("run", "--device", "h100", "--", gpu.path, "devices", "--json").stdout)["devices"]
    assert (seen["name"], seen["as"]) == ("NVIDIA H100 80GB HBM3", ["cuda:0", "vulkan:0"])
    assert json.loads(machine("run", "--device", "cpu", "--", gpu.path, "devices", "--json").stdout)["devices"] == []


def test_the_device_is_translated_for_ggml_too(gpu):
    order = "vega11,rx7600xt"
    machine = gpu.having(STANDIN_CUDA_DEVICES="", STANDIN_HIP_DEVICES=order, STANDIN_VULKAN_DEVICES=order)
    changed, said = changes(machine, "--device", "7600")
    assert (changed["GGML_VK_VISIBLE_DEVICES"], changed["SD_VK_DEVICE"]) == ("1", "0")
    assert "RX 7600 XT" in said


def test_an_unknown_device_runs_nothing(gpu):
    assert "H100" in gpu.error("run", "--device", "voodoo", "--", "echo", "ran")


def test_the_allocator_is_judged_by_the_chosen_device(gpu):
    machine = gpu.having(STANDIN_CUDA_DEVICES="h100,gtx1650")
    assert ALLOCATOR not in changes(machine)[0]
    assert ALLOCATOR in changes(machine, "--device", "h100")[0]
    changed, said = changes(machine, "--cuda-malloc")
    assert changed[ALLOCATOR] == "backend:cudaMallocAsync"
    assert said.startswith("warning: ")


@pytest.mark.parametrize("name", ["vllm", "torchrun", "sglang"])
def test_the_allocator_is_left_alone_for_programs_that_conflict(gpu, tmp_path, name):
    (tmp_path / name).write_text('#!/bin/sh\nexec "$@"\n')
    (tmp_path / name).chmod(0o755)
    changed, said = changes(gpu, program=[tmp_path / name])
    assert ALLOCATOR not in changed
    assert name in said.lower()


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("--disable-mmap", {"DISABLE_MMAP": "1"}),
        ("--enable-gds --gds-stats", {"GDS": "prefer", "STATS": "1"}),
        ("--enable-gds --gds-no-fallback", {"GDS": "prefer", "IO": "gds"}),
        ("--disable-gds", {"GDS": "off"}),
        ("--gds-min-file-size 100 --gds-chunk-size 64", {"GDS_MIN_FILE_SIZE": "104857600", "CHUNK_SIZE": "67108864"}),
        ("--gds-min-file-size=1GB --gds-streams 4", {"GDS_MIN_FILE_SIZE": "1000000000", "REQUESTS": "4"}),
        ("--gds-prefetch", {"READ_AHEAD": "268435456"}),
        ("--gds-prefetch --read-ahead 1MB", {"READ_AHEAD": "1000000"}),
        ("--io direct --threads 3 --timeout 2.5", {"IO": "direct", "THREADS": "3", "TIMEOUT": "2.5"}),
    ],
)
def test_flags_become_variables(gpu, flags, variables):
    changed, said = changes(gpu, *flags.split())
    expected = {f"TENSORLIFT_{name}": value for name, value in variables.items()}
    assert {name: value for name, value in changed.items() if name.startswith("TENSORLIFT_")} == expected
    assert all(f"{name}={value}" in said for name, value in expected.items())


def test_a_relative_folder_stays_the_same_when_the_program_moves(gpu, tmp_path):
    assert changes(gpu, "--cache", "copies", cwd=tmp_path)[0]["TENSORLIFT_CACHE"] == str(tmp_path / "copies")


def test_the_users_python_path_is_kept_behind_ours(gpu):
    ours, theirs = changes(gpu.having(PYTHONPATH="/their/own"))[0]["PYTHONPATH"].split(os.pathsep)
    assert (Path(ours) / "sitecustomize.py").is_file()
    assert theirs == "/their/own"
    assert changes(gpu.having(PYTHONPATH=""))[0]["PYTHONPATH"] == ours


def test_a_command_without_its_python_hook_says_so_and_runs(gpu, build, tmp_path):
    lone = Command(shutil.copy(gpu.path, tmp_path), gpu.environment)
    changed, said = changes(lone.having(LD_LIBRARY_PATH=f"{build}:{gpu.environment['LD_LIBRARY_PATH']}"))
    assert "PYTHONPATH" not in changed
    assert "no patch() in Python" in said


def test_an_unchanged_python_program_loads_through_the_engine(cli, model):
    pytest.importorskip("tensorlift", reason="the Python extension is not built", exc_type=ImportError)
    script = "import sys, safetensors.numpy; print(safetensors.numpy.load_file(sys.argv[1])['unet.steps'].sum())"
    done = cli("run", "--disable-mmap", "--gds-stats", "--", sys.executable, "-c", script, model.path)
    assert done.stdout == "10\n"
    assert "4.48 MB" in done.stderr
    assert "buffered" in done.stderr
