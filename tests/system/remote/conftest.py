import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.mounts import mounted
from system.remote import servers
from system.remote.models import model
from system.remote.scripted import ScriptedServer

INHERITED = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS")


class User:
    """Runs the command with an empty home, and with no proxy, token or certificate but those in `variables`."""

    def __init__(self, command, home):
        self.command, self.home = command, home
        self.variables = {name: os.environ[name] for name in INHERITED if name in os.environ}
        self.variables |= {"HOME": str(home), "TENSORLIFT_PYTHON": sys.executable, "AWS_EC2_METADATA_DISABLED": "true"}

    def start(self, source, *flags, **variables):
        line = [self.command, "load", source, "--device", "cpu", "--digest", "--json", *flags]
        environment = {name: str(value) for name, value in (self.variables | variables).items()}
        pipe = subprocess.PIPE
        return subprocess.Popen(line, env=environment, cwd=self.home, stdout=pipe, stderr=pipe, text=True)

    def run(self, source, *flags, **variables):
        with self.start(source, *flags, **variables) as process:
            try:
                output, errors = process.communicate(timeout=300)
            finally:
                process.kill()
        return process.returncode, output, errors

    def loads(self, expected, source, *flags, **variables):
        """Checks every tensor's bytes, and returns the report."""
        status, output, errors = self.run(source, *flags, **variables)
        assert status == 0, errors
        report = json.loads(output)
        assert {tensor["name"]: tensor["xxh3"] for tensor in report["tensors"]} == expected
        return report

    def fails(self, source, *flags, **variables):
        """Returns all that was printed."""
        status, output, errors = self.run(source, *flags, **variables)
        assert status in (1, 2), errors
        assert errors.startswith("error: "), errors
        return output + errors

    def remove_hub_cache(self):
        shutil.rmtree(self.home / ".cache/huggingface/hub")

    def in_private_mounts(self, setup, *line):
        """From now on the command is `line`, run after a shell script in a mount namespace that ends with it."""
        if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
            pytest.skip("this user cannot make a mount namespace")
        words = " ".join(map(str, line))
        self.command = self.program("wrapper", f"""exec unshare -m sh -ec '{setup}; exec {words} "$@"' - "$@" """)

    def without_privileges(self):
        """From now on, permissions bind the command even if root runs it."""
        if os.geteuid() == 0:
            line = "setpriv --bounding-set=-dac_override,-dac_read_search"
            if subprocess.run(f"{line} true", shell=True, capture_output=True).returncode:
                pytest.skip("root cannot give up its capabilities here")
            self.command = self.program("unprivileged", f'exec {line} {self.command} "$@"')

    def program(self, name, script):
        path = self.write(name, f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path


@pytest.fixture
def user(command, tmp_path_factory):
    return User(command, tmp_path_factory.mktemp("home"))


@pytest.fixture
def start():
    """Enters a server's context until the test ends, or skips the test if its program is missing."""
    with contextlib.ExitStack() as stack:

        def enter(server):
            try:
                return stack.enter_context(server)
            except servers.MissingProgram as missing:
                pytest.skip(str(missing))

        yield enter


@pytest.fixture(scope="session")
def single():
    return model()


@pytest.fixture(scope="session")
def sharded():
    """Its shards' names need encoding in a URL, a signature and XML."""
    return model(seed=1, names=("a b+c&d=é.safetensors", "100% #2?<'>.safetensors"))


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    try:
        return servers.certificate(tmp_path_factory.mktemp("tls"))
    except servers.MissingProgram as missing:
        pytest.skip(str(missing))


@pytest.fixture
def server(start, single):
    """A scripted server with one checkpoint, whose address is `server.model`."""
    started = start(ScriptedServer())
    started.files = single.under("")
    started.model = f"{started.url}/model.safetensors"
    return started


@pytest.fixture
def other(start):
    """A second origin."""
    return start(ScriptedServer())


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
def rclone(start, export, tmp_path):
    """A mount as rclone makes it by default, which only appends. Its log is `rclone.log`."""
    try:
        program = servers.program("rclone", "conda-forge's rclone")
    except servers.MissingProgram as missing:
        pytest.skip(str(missing))
    point, log = tmp_path / "rclone", tmp_path / "rclone.log"
    return start(mounted([program, "mount", export, point, "--config", "/dev/null", "-vv", "--log-file", log], point))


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
