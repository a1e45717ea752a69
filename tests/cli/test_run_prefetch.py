"""`tensorlift run` reads checkpoints into the page cache while the program starts."""

import contextlib
import ctypes
import json
import mmap
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.command import drop_from_page_cache, wait_for
from support.mounts import mounted_process

MIB = 1 << 20
COMMIT, OTHER_COMMIT = "a" * 40, "b" * 40
IDLE = ("sh", "-c", 'echo "$TENSORLIFT_PREFETCH_PIPE"; read line', "sh")

# Like most programs, it names its models in a file. It loads them once it has been told to go on.
LOADS_LIST = ("sh", "-c", 'echo "$TENSORLIFT_PREFETCH_PIPE"; read line && xargs -n1 "$0" load --device cpu <list')


def cached(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view:
        pages = np.zeros(-(-len(view) // mmap.PAGESIZE), np.uint8)
        address = np.frombuffer(view, np.uint8).ctypes.data
        arguments = ctypes.c_void_p(address), ctypes.c_size_t(len(view)), ctypes.c_void_p(pages.ctypes.data)
        assert ctypes.CDLL(None).mincore(*arguments) == 0
    return (pages & 1).mean()


def cold(path, size=2 * MIB, name="weight"):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: np.ones(size, np.uint8)}, path)
    drop_from_page_cache(path)
    if cached(path):
        pytest.skip("the temporary folder is in RAM")
    return path


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


def count_read(pid):
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])


@pytest.fixture
def cli(cli, linux_build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return cli.having(TENSORLIFT_PREFETCH=None, XDG_CACHE_HOME=tmp_path / "caches", HF_HUB_CACHE=tmp_path / "hub")


@pytest.fixture
def records(tmp_path):
    return tmp_path / "caches/tensorlift/prefetch"


@pytest.fixture
def last(tmp_path):
    """Named last, so that once it is cached the prefetcher has dealt with everything else."""
    return cold(tmp_path / "last/last.safetensors")


@contextlib.contextmanager
def started(cli, *words, until=None):
    """Yields a program that waits for a line, once the file `until` is cached. Then waits for its prefetcher's end."""
    if until:
        drop_from_page_cache(until)
    with cli.start("run", *words, stdin=subprocess.PIPE) as process:
        try:
            process.prefetcher = int(process.stdout.readline().split("/")[0])
            wait_for(lambda: not until or cached(until) == 1)
            yield process
        finally:
            process.kill()
    wait_for(lambda: state(process.prefetcher) == "Z")


def run_through(cli, *words):
    with started(cli, *words) as process:
        _, said = process.communicate("\n")
        assert process.returncode == 0, said


def prefetched(cli, words, last, *files):
    """Those of the files that a run reads, from a cold cache."""
    for file in files:
        drop_from_page_cache(file)
    with started(cli, *words, until=last):
        return [file for file in files if cached(file) == 1]


def test_files_on_the_command_line_are_read_however_they_are_given(cli, last, tmp_path):
    files = [cold(tmp_path / f"{name}.safetensors") for name in ("a b", "b", "c", "unnamed")]
    (pickle := tmp_path / "old.ckpt").write_bytes(os.urandom(2 * MIB))
    (data := tmp_path / "train.bin").write_bytes(os.urandom(2 * MIB))
    words = (*IDLE, files[0], "--model=b.safetensors", "vae=./c.safetensors", "", "missing.gguf", pickle, data, last)
    assert prefetched(cli, words, last, *files, pickle, data) == [*files[:3], pickle]


def test_a_folder_gives_the_shards_that_a_load_would_choose(cli, last, tmp_path):
    shards = [cold(tmp_path / f"m/model-0000{i}-of-00002.safetensors", name=f"w{i}") for i in (1, 2)]
    index = {"weight_map": {f"w{i}": shard.name for i, shard in enumerate(shards, 1)}}
    (tmp_path / "m/model.safetensors.index.json").write_text(json.dumps(index))
    half = cold(tmp_path / "m/model.fp16.safetensors")
    assert prefetched(cli, (*IDLE, "m", last), last, *shards, half) == shards
    assert prefetched(cli, (*IDLE, "m", "--variant", "fp16", last), last, *shards, half) == [half]


@pytest.mark.parametrize(
    ("folder", "words", "commit"),
    [
        ("org--repo", ["org/repo"], COMMIT),
        ("gpt2", ["--model=gpt2"], COMMIT),
        ("org--repo", ["org/repo", "--revision", "old"], OTHER_COMMIT),
        ("org--repo", [f"hf://org/repo@{OTHER_COMMIT}/model.safetensors"], OTHER_COMMIT),
    ],
)
def test_a_hub_id_is_found_in_the_hubs_cache(cli, last, tmp_path, folder, words, commit):
    root, blobs = tmp_path / f"hub/models--{folder}", {}
    for branch, each in (("main", COMMIT), ("old", OTHER_COMMIT)):
        blobs[each] = cold(root / "blobs" / each)
        (root / "snapshots" / each).mkdir(parents=True)
        (root / "snapshots" / each / "model.safetensors").symlink_to(f"../../blobs/{each}")
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / branch).write_text(each)
    assert prefetched(cli, (*IDLE, "org/absent", *words, last), last, *blobs.values()) == [blobs[commit]]


def test_a_named_pipe_is_left_to_the_program(cli, last, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.safetensors")
    with subprocess.Popen(["sh", "-c", "echo whole >pipe.safetensors"]), started(cli, *IDLE, pipe, last, until=last):
        assert pipe.read_text() == "whole\n"


def test_what_the_same_command_opened_last_time_is_read(cli, last, tmp_path):
    first, second = cold(tmp_path / "1.safetensors"), cold(tmp_path / "2.safetensors")
    words = (*LOADS_LIST, cli.path, last)
    for file in (first, second):
        Path("list").write_text(file.name)
        run_through(cli, *words)
        assert prefetched(cli, words, last, first, second) == [file]
    assert prefetched(cli, words, last, first, second) == [second], "a run that opened nothing erased the record"
    assert prefetched(cli, (*words, "other"), last, first, second) == []
    os.chdir(last.parent)
    assert prefetched(cli, words, last, first, second) == []


def test_the_record_decides_a_named_folders_variant(cli, last, tmp_path):
    full, half = cold(tmp_path / "m/model.safetensors"), cold(tmp_path / "m/model.fp16.safetensors")
    Path("list").write_text(str(half))
    run_through(cli, *(words := (*LOADS_LIST, cli.path, "m", last)))
    assert prefetched(cli, words, last, full, half) == [half]


@pytest.mark.parametrize(
    "load",
    [
        "import safetensors.numpy; safetensors.numpy.load_file('m.safetensors')",
        "import tensorlift; tensorlift.cached_path('m.safetensors')",  # before ComfyUI's own loader
    ],
)
def test_a_file_that_is_left_to_the_programs_own_loader_is_recorded(cli, last, tmp_path, load):
    file = cold(tmp_path / "m.safetensors")
    script = f"import os; print(os.environ['TENSORLIFT_PREFETCH_PIPE']); input(); {load}; os._exit(0)"
    run_through(cli, *(words := (sys.executable, "-uc", script, last)))
    assert prefetched(cli, words, last, file) == [file]


def test_files_that_any_descendant_holds_are_recorded_unless_it_writes_them(cli, records, tmp_path):
    held, mapped, written = (cold(tmp_path / name) for name in ("held.gguf", "mapped.pt", "written.safetensors"))
    script = """import ctypes, os
files = open('written.safetensors', 'r+b'), open('held.gguf', 'rb')
with open('mapped.pt', 'rb') as file:
    ctypes.CDLL(None).mmap(None, ctypes.c_size_t(4096), 1, 2, file.fileno(), ctypes.c_long(0))
print(os.environ['TENSORLIFT_PREFETCH_PIPE']); input()"""

    def recorded():
        return b"".join(path.read_bytes() for path in records.glob("?" * 32))

    with started(cli, "--no-patch", "sh", "-c", '"$@"; true', "sh", sys.executable, "-uc", script):
        wait_for(lambda: bytes(held) in recorded() and bytes(mapped) in recorded())
    assert bytes(written) not in recorded()


def test_the_record_is_private_in_order_of_use_and_holds_no_argument(cli, records, tmp_path):
    files = [cold(tmp_path / f"{name}.safetensors") for name in "cab"]
    Path("list").write_text("c.safetensors a.safetensors c.safetensors b.safetensors")
    run_through(cli.inside("sh", "-c", 'umask 0; exec "$@"', "sh"), *LOADS_LIST, cli.path, "--token=hf_secret")
    [record] = records.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (records, record)] == [0o700, 0o600]
    assert record.read_bytes().split(b"\0")[1:-1] == [bytes(file) for file in files]
    assert b"secret" not in bytes(record) + record.read_bytes()


def test_old_records_go_and_other_files_stay(cli, records, tmp_path):
    Path("list").write_text(str(cold(tmp_path / "m.safetensors")))
    run_through(cli, *LOADS_LIST, cli.path)
    [first] = records.iterdir()
    copies = [records / f"{age:032x}" for age in range(100)]
    foreign = [records / "notes", records / ("f" * 32)]
    for age, path in enumerate(copies + foreign):
        path.write_bytes(first.read_bytes() if path in copies else b"mine")
        os.utime(path, (0, 1000 - age))
    run_through(cli, *LOADS_LIST, cli.path)
    assert set(records.iterdir()) == {first, *copies[:63], *foreign}


@pytest.mark.parametrize("damage", ["noise", "cut", "pipe", "no folder"])
def test_a_damaged_record_costs_only_its_files(cli, records, last, tmp_path, damage):
    Path("list").write_text(str(file := cold(tmp_path / "m.safetensors")))
    run_through(cli, *(words := (*LOADS_LIST, cli.path, last)))
    [record] = records.iterdir()
    contents = record.read_bytes()
    record.unlink()
    if damage == "pipe":
        os.mkfifo(record)
    elif damage == "no folder":
        records.rmdir()
        records.touch()
    else:
        record.write_bytes(contents[:-3] if damage == "cut" else os.urandom(MIB))
    assert prefetched(cli, words, last, file) == []
    run_through(cli, *words)
    assert prefetched(cli, words, last, file) == ([] if damage == "no folder" else [file])


def test_concurrent_runs_leave_one_whole_record(cli, records, tmp_path):
    files = [cold(tmp_path / f"{name}.safetensors") for name in "ab"]
    Path("list").write_text("a.safetensors b.safetensors")
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(started(cli, *LOADS_LIST, cli.path)) for _ in range(4)]
        for process in runs:
            print(file=process.stdin, flush=True)
        assert [process.wait() for process in runs] == [0] * 4
    [record] = records.iterdir()
    assert record.read_bytes().split(b"\0")[1:-1] == [bytes(file) for file in files]


def test_it_can_be_turned_off(cli):
    assert "(turn off: --no-prefetch)" in cli("run", "true").stderr
    for done in (cli("run", "--no-prefetch", "env"), cli.having(TENSORLIFT_PREFETCH="off")("run", "env")):
        assert "TENSORLIFT_PREFETCH_PIPE" not in done.stdout
        assert "prefetched" not in done.stderr
    assert "choose on or off" in cli.having(TENSORLIFT_PREFETCH="maybe").error("run", "true")


LOOKS_FOR_CHILDREN = """import os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
prefetcher = int(os.environ['TENSORLIFT_PREFETCH_PIPE'].split('/')[0])
assert os.getsid(prefetcher) != os.getsid(0)
os.kill(prefetcher, signal.SIGKILL)
while os.path.exists(f'/proc/{prefetcher}/fd/0') or os.path.exists(f'/proc/{prefetcher}/exe'):
    time.sleep(0.01)
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    sys.exit(43 if signal.sigpending() else 42)"""
SUBREAPER = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); os.execvp(sys.argv[1], sys.argv[1:])"


@pytest.mark.parametrize(
    "wrapper",
    [("env",), (sys.executable, "-c", SUBREAPER), ("unshare", "--pid", "--fork", "--mount-proc")],
    ids=["plain", "subreaper", "first process of a container"],
)
def test_the_program_has_no_child_and_gets_no_signal(cli, wrapper):
    cli.inside(*wrapper)("run", "--no-patch", sys.executable, "-c", LOOKS_FOR_CHILDREN, status=42)


def test_the_program_inherits_what_it_would_have(cli):
    look = ("sh", "-c", "grep -E '^(Sig[IBP]|ShdPnd)' /proc/self/status; ls /proc/self/fd; ulimit -a; nice; ionice")
    setup = ("sh", "-c", 'trap "" INT PIPE; exec "$@" 7</dev/null <&-', "sh")
    alone = subprocess.run([*setup, *look], capture_output=True, text=True, check=True).stdout
    assert cli.inside(*setup)("run", *look).stdout == alone


def test_an_address_that_is_out_of_date_is_not_written_to(cli, tmp_path):
    file, (reader, writer) = cold(tmp_path / "m.safetensors"), os.pipe()
    cli.having(TENSORLIFT_PREFETCH_PIPE=f"{os.getpid()}/fd/{writer} pipe:[1]")("inspect", file)
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b""


def test_it_stays_within_available_ram(cli, tmp_path):
    first, second = cold(tmp_path / "1.safetensors", 8 * MIB), cold(tmp_path / "2.safetensors", 64 * MIB)
    Path("meminfo").write_text("MemTotal: 1048576 kB\nMemAvailable: 40960 kB\n")
    small = cli.inside("unshare", "--mount", "sh", "-c", 'mount --bind meminfo /proc/meminfo && exec "$@"', "sh")
    with started(small, *IDLE, first, second, until=first) as process:
        wait_for(lambda: not is_reading(process))
        assert 8 * MIB < cached(second) * 64 * MIB < 60 * MIB


def is_reading(process):
    with contextlib.suppress(OSError):
        return any(
            path.read_text() == "tl-prefetch\n" for path in Path(f"/proc/{process.prefetcher}").glob("task/*/comm")
        )
    return True


@pytest.fixture
def volume(build, tmp_path):
    """A network volume that shows the folder `server`, with a model of 16 MiB. Gives the bytes that it has sent."""
    if not (program := build / "bench/slowfs").exists():
        pytest.skip("slowfs is not built")
    cold(tmp_path / "server/m.safetensors", 16 * MIB)
    with mounted_process([program, tmp_path / "server", tmp_path / "volume", 0], tmp_path / "volume") as server:
        before = count_read(server.pid)
        try:
            yield lambda: count_read(server.pid) - before
        finally:
            (tmp_path / "server/.stall").unlink(missing_ok=True)


@pytest.mark.parametrize("kept_in", ["page cache", "local cache", "nothing"])
def test_bytes_cross_the_network_once(cli, volume, last, tmp_path, kept_in):
    if kept_in == "page cache":
        Path("server/.keep-cache").touch()
    flags = ("--cache", "local", "--cache-size", "100MB") if kept_in == "local cache" else ()
    Path("list").write_text("volume/m.safetensors")
    with started(cli, *flags, *LOADS_LIST, cli.path, "volume/m.safetensors", last, until=last) as process:
        ahead = volume()
        process.communicate("\n")
        assert process.returncode == 0
    assert 16 * MIB <= volume() < 20 * MIB
    if kept_in == "local cache":
        assert ahead >= 16 * MIB
        with started(cli, *flags, *LOADS_LIST, cli.path, "volume/m.safetensors", last, until=last):
            assert volume() < 24 * MIB
    elif kept_in == "page cache" and tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 5):  # for cachestat
        assert ahead >= 16 * MIB


def test_a_file_that_the_program_has_opened_is_left_to_it(cli, volume, records, last, tmp_path):
    """The volume holds the prefetcher up until the program has opened the file that comes next."""
    taken = cold(tmp_path / "taken.safetensors", 64 * MIB)
    Path("server/.stall").touch()
    script = 'echo "$TENSORLIFT_PREFETCH_PIPE"; "$0" inspect "$2" >/dev/null; read line'
    with started(cli, "sh", "-c", script, cli.path, "volume/m.safetensors", taken, last):
        wait_for(lambda: any(records.glob("*")))
        Path("server/.stall").unlink()
        wait_for(lambda: cached(last) == 1)
    assert cached(taken) < 0.75


def test_a_dead_mount_holds_up_neither_the_program_nor_its_pipes(cli, volume):
    Path("server/.stall").touch()
    dead = cli.having(XDG_CACHE_HOME=Path("volume").absolute())
    for each in (cli, dead):
        assert each("run", "sh", "-c", "echo ran; exit 3", "volume/m.safetensors", status=3).stdout == "ran\n"


def test_the_prefetcher_ends_with_a_killed_program(cli, last):
    with started(cli, *IDLE, last, until=last) as process:
        assert state(process.prefetcher) != "Z"
        process.send_signal(signal.SIGKILL)
        wait_for(lambda: state(process.prefetcher) == "Z")
