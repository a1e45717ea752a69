"""Network file systems: a modelled volume that can fail and stall, and sshfs."""

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.command import loaded
from support.mounts import mounted
from system.remote.models import MIB, model


@pytest.fixture(scope="module")
def large():
    return model(tensors=8, size=8 * MIB + 13)


def most_at_once(trace):
    reads = [event for event in json.loads(trace.read_text())["traceEvents"] if event["name"] == "read"]
    return max(sum(other["ts"] <= read["ts"] < other["ts"] + other["dur"] for other in reads) for read in reads)


def test_sshfs_is_known_as_a_network_volume(user, sshfs, export, sharded):
    sharded.write(export)
    report = user.loads(sharded.digests, sshfs)
    assert "network volume" in max(report["paths"], key=lambda path: path["bytes"])["reason"]
    user.loads(sharded.digests, sshfs, "--io", "buffered")


def test_requests_in_flight_do_not_follow_the_cpu_cores(user, volume, export, large):
    large.write(export)
    point, trace = volume(100), export / "trace.json"
    user.loads(large.digests, point, "--threads", "1", "--trace", trace)
    assert most_at_once(trace) >= 12
    user.loads(large.digests, point, "--requests", "5", "--trace", trace)
    assert most_at_once(trace) <= 5


def test_a_bucket_mount_gets_a_handle_for_each_run(user, volume, export, large):
    large.write(export)
    path, most = volume(1, 100, 200, "gcsfuse") / "model.safetensors", 0
    with user.start(path, "--requests", "3") as process:
        while process.poll() is None:
            with contextlib.suppress(OSError):
                handles = Path(f"/proc/{process.pid}/fd").iterdir()
                most = max(most, sum(handle.readlink() == path for handle in handles))
            time.sleep(0.005)
        report = json.load(process.stdout)
    assert loaded(report) == large.digests
    assert "bucket" in report["paths"][-1]["reason"]
    assert 3 <= most <= 2 + 3  # beside the file's own two


@pytest.mark.full
def test_rclone_starts_one_download_for_each_handle(user, rclone, export, large, tmp_path):
    large.write(export)
    user.loads(large.digests, rclone / "model.safetensors")
    log = (tmp_path / "rclone.log").read_text()
    handles = log.count("model.safetensors: Open: flags=O_RDONLY")
    assert 0 < log.count("ReadFileHandle.seek from") <= handles + 8  # short reads share a handle


def test_a_bucket_mount_is_timed_in_steps_that_a_slow_link_can_finish(command, volume, export):
    model(tensors=1, size=8 * MIB).write(export)
    point, trace = volume(0, 5000, 5000, "gcsfuse"), export / "trace.json"
    subprocess.run([command, "bench", point, "--device", "cpu", "--requests", "1", "--trace", trace], check=True)
    reads = [event for event in json.loads(trace.read_text())["traceEvents"] if event["name"] == "read"]
    sizes = [read["args"]["bytes"] for read in sorted(reads, key=lambda read: read["ts"])]
    assert sizes[0] >= MIB  # of the load
    assert sizes[-1] <= MIB // 4


def test_reads_that_fail_now_and_then_are_retried(user, volume, export, large):
    large.write(export)
    point = volume(0.1)
    (export / ".flaky").touch()
    user.loads(large.digests, point)


def test_a_stalled_mount_ends_in_a_timeout_that_names_the_path(user, volume, export, single):
    single.write(export)
    path = volume() / "model.safetensors"
    (export / ".stall").touch()
    with user.start(path, "--timeout", "0.5") as process:
        message = process.stderr.readline()
        (export / ".stall").unlink()  # the kernel lets no process end inside a request that FUSE has accepted
        assert process.wait(30) == 1
    assert f"{path} has not answered for 0.5 seconds" in message


STALLS_BEHIND_A_LINK = """
import os, sys, numpy, tensorlift
folder = sys.argv[1]
tensorlift.save({"w": numpy.ones(3)}, f"{folder}/local.safetensors")
print(flush=True)
sys.stdin.readline()  # the volume is mounted after the engine has read the mount table
tensorlift.save({"w": numpy.ones(3)}, f"{folder}/local.safetensors")
assert tensorlift.load(f"{folder}/local.safetensors", framework="np")["w"].sum() == 3
for call in (tensorlift.metadata, lambda path: tensorlift.save({"w": numpy.ones(3)}, path)):
    try:
        call(f"{folder}/link.safetensors")
    except TimeoutError:
        print("timeout", flush=True)
"""


def test_a_local_link_into_a_stalled_mount_ends_in_a_timeout(volume, export, single, tmp_path):
    single.write(export)
    (folder := tmp_path / "links").mkdir()
    line, pipe = [sys.executable, "-c", STALLS_BEHIND_A_LINK, folder], subprocess.PIPE
    environment = os.environ | {"TENSORLIFT_TIMEOUT": "0.5"}
    with subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        process.stdout.readline()
        (folder / "link.safetensors").symlink_to(volume() / "model.safetensors")
        (export / ".stall").touch()
        print(file=process.stdin, flush=True)
        try:
            assert [process.stdout.readline() for _ in range(2)] == ["timeout\n"] * 2
        finally:
            (export / ".stall").unlink()
    assert process.returncode == 0


STALLS_IN_MID_LOAD = """
import os, signal, sys, tensorlift
def stall(done, total):
    if not os.path.exists(sys.argv[2]):
        open(sys.argv[2], "w").close()
        if sys.argv[3] == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
try:
    tensorlift.load(sys.argv[1], framework="np", progress=stall)
except BaseException as error:
    print(type(error).__name__, error)
print(len(tensorlift.load(sys.argv[4], framework="np")), "tensors from a disk", flush=True)
"""


@pytest.mark.parametrize(("how", "raised"), [("wait", "TimeoutError"), ("interrupt", "KeyboardInterrupt")])
def test_a_process_goes_on_after_its_mount_dies_in_mid_load(volume, export, large, how, raised):
    large.write(export)
    line = [sys.executable, "-c", STALLS_IN_MID_LOAD, volume(2, 20, 20), export / ".stall", how, export]
    environment = os.environ | {"TENSORLIFT_TIMEOUT": "3" if how == "wait" else "60"}
    with subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline(), process.stdout.readline()]
        (export / ".stall").unlink()
        assert process.wait(30) == 0
    assert lines[0].startswith(raised)
    assert lines[1] == "8 tensors from a disk\n"


RETRIES = """
import os, sys, tensorlift
for _ in sys.stdin:
    try:
        print(len(tensorlift.load(sys.argv[1], framework="np")), "tensors", flush=True)
    except TimeoutError:
        print(len(os.listdir("/proc/self/task")), "threads", flush=True)
"""


def test_retrying_a_dead_mount_strands_no_more_threads_and_finds_its_replacement(
    build, volume, export, large, tmp_path
):
    point, healthy = volume(), tmp_path / "healthy"
    healthy.mkdir()
    large.write(healthy)
    (export / ".stall").touch()
    line, environment = [sys.executable, "-c", RETRIES, point], os.environ | {"TENSORLIFT_TIMEOUT": "1"}
    with subprocess.Popen(line, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def attempt():
            print(file=process.stdin, flush=True)
            return process.stdout.readline()

        try:
            with open("/proc/self/mounts") as table:
                threads = [int(attempt().removesuffix(" threads\n")) for _ in range(4)]
                others_mounted = select.select([], [], [table], 0)[2]
            subprocess.run(["fusermount3", "-uz", point], check=True)
            point.rmdir()
            with mounted([build / "bench/slowfs", healthy, point], point):
                assert attempt() == "8 tensors\n"
        finally:
            (export / ".stall").unlink()
    assert others_mounted or threads[-1] <= threads[0] + 1  # each mount on this machine allows one more try


@pytest.mark.parametrize("when", [".fetch-on-open", ".fetch-on-read"])
def test_a_mount_that_fetches_a_whole_file_first_is_waited_for(user, volume, export, sharded, when):
    sharded.write(export)
    (export / when).write_text("2")
    user.loads(sharded.digests, volume(), "--timeout", "1")
