"""Network file systems: a modelled volume that can fail and stall, and sshfs."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from remote import servers
from remote.models import MIB, model
from support.command import loaded, wait_for


@contextlib.contextmanager
def mounted(line, point):
    point.mkdir()
    with subprocess.Popen(list(map(str, line)), stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: process.poll() is not None or f" {point} " in Path("/proc/self/mounts").read_text())
        if process.poll() is not None:
            pytest.skip(f"cannot mount a FUSE file system: {process.stderr.read().strip()}")
        try:
            yield point
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def large():
    return model(tensors=8, size=8 * MIB + 13)


@pytest.fixture
def export(tmp_path):
    (tmp_path / "export").mkdir()
    return tmp_path / "export"


@pytest.fixture
def volume(build, export, tmp_path):
    """Mounts `export` with slowfs's settings, and returns the mount point."""
    program, point = build / "bench/slowfs", tmp_path / "volume"
    if not program.exists():
        pytest.skip(f"{program} is not built: it needs libfuse3-dev")
    with contextlib.ExitStack() as stack:
        yield lambda *settings: stack.enter_context(mounted([program, export, point, *settings], point))
        (export / ".stall").unlink(missing_ok=True)


@pytest.fixture
def sshfs(start, export, tmp_path):
    sftp, (port,) = Path("/usr/lib/openssh/sftp-server"), servers.free_ports(1)
    try:
        socat, client = servers.program("socat", "Debian's socat"), servers.program("sshfs", "Debian's sshfs")
        servers.program(str(sftp), "Debian's openssh-sftp-server")
    except servers.MissingProgram as missing:
        pytest.skip(str(missing))
    start(servers.serving([socat, f"TCP-LISTEN:{port},bind=127.0.0.1,fork", f"EXEC:{sftp}"], port, tmp_path / "log"))
    point = tmp_path / "sshfs"
    return start(mounted([client, "-f", f"-odirectport={port}", f"127.0.0.1:{export}", point], point))


def most_at_once(trace):
    reads = [event for event in json.loads(trace.read_text())["traceEvents"] if event["name"] == "read"]
    return max(sum(other["ts"] <= read["ts"] < other["ts"] + other["dur"] for other in reads) for read in reads)


def test_sshfs_is_known_as_a_network_volume(user, sshfs, export, sharded):
    sharded.write(export)
    report = user.loads(sharded.digests, sshfs)
    assert "network volume" in max(report["paths"], key=lambda path: path["bytes"])["reason"]
    user.loads(sharded.digests, sshfs, "--io", "buffered")


def test_requests_in_flight_do_not_follow_the_processors(user, volume, export, large):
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
    environment = os.environ | {"TENSORLIFT_TIMEOUT": "3" if how == "wait" else "3600"}
    with subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline(), process.stdout.readline()]
        (export / ".stall").unlink()
        assert process.wait(30) == 0
    assert lines[0].startswith(raised)
    assert lines[1] == "8 tensors from a disk\n"
