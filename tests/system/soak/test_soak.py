"""Everything at once, for a long time: no byte is wrong, nothing hangs, and no process grows.

Two processes live throughout and work in rounds: in_python.py on the CPU and on_gpu.c on a mock GPU, or both on a
real one. Beside them,
interpreters exit and commands are interrupted in mid-transfer. All share one cache and one KV folder.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import random
import re
import select
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.command import Command, digests, loaded
from system.remote.scripted import ScriptedServer

import tensorlift

SECONDS = float(os.environ.get("TENSORLIFT_TEST_SOAK_SECONDS", "600"))
ROUND_SECONDS = min(10, SECONDS / 6)
PATIENCE = 900  # seconds after which a process counts as hung
IN_PYTHON = Path(__file__).with_name("in_python.py")
MIB = 1 << 20

# Pools grow to the most that was ever needed at once, which a late round may still raise. Each activity runs hundreds
# of times after the warm-up, so a thread, a descriptor or a buffer lost in any of them goes far beyond this.
ALLOWANCE = {"threads": 8, "descriptors": 8, "mappings": 48, "heap": 2 * MIB, "resident": 16 * MIB}


class Soaker:
    """Takes a round's seconds and neighbours on a line, and answers once it is at rest, with its heap and its work."""

    def __init__(self, line, environment):
        self.process = subprocess.Popen(line, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.samples, self.done, self.seen = [], collections.Counter(), collections.Counter()

    def begin(self, line):
        print(line, file=self.process.stdin, flush=True)

    def sample(self):
        if not select.select([self.process.stdout], [], [], PATIENCE)[0]:
            self.process.send_signal(signal.SIGABRT)  # it hangs, and Python will print where
        answer = self.process.stdout.readline()
        assert answer, f"{self.process.args} ended with status {self.process.wait()}"
        counts, folder = json.loads(answer), Path("/proc", str(self.process.pid))
        self.samples.append(
            {
                "threads": len(os.listdir(folder / "task")),
                "descriptors": len(os.listdir(folder / "fd")),
                "mappings": len((folder / "maps").read_text().splitlines()),
                "heap": counts.pop("heap"),
                "resident": int(re.search(r"RssAnon:\s*(\d+)", (folder / "status").read_text())[1]) << 10,
            }
        )
        self.seen.update(counts.pop("seen", {}))
        self.done.update(counts)

    def finish(self):
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0

    def growth(self, measure):
        """From the first rounds after the warm-up, which is a third of them, to the last ones."""
        span = len(self.samples) // 6
        values = [sample[measure] for sample in self.samples[2 * span :]]
        early, late = statistics.median(values[:span]), statistics.median(values[-span:])
        print(f"  {measure}: {early:.0f}, then {late:.0f}")
        return late - early


@contextlib.contextmanager
def soaker(line, environment):
    started = Soaker(line, environment)
    with started.process:
        try:
            yield started
        finally:
            started.process.kill()


def rounds():
    """Their numbers. The first, in which PyTorch is imported, does not count towards the time."""
    yield 0
    deadline = time.monotonic() + SECONDS
    yield from itertools.takewhile(lambda number: number < 6 or time.monotonic() < deadline, itertools.count(1))


def write_models(folder, driver):
    """No tensor fills a whole number of sectors or staging buffers. on_gpu.c reads the raw copies."""
    import safetensors.torch
    import torch

    numbers = np.random.default_rng(0)
    tensors = {f"{i}.weight": numbers.standard_normal((300 + 37 * i, 401), np.float32) for i in range(8)}
    save_file(tensors, folder / "model.safetensors")
    for name, values in tensors.items():
        values.tofile(folder / name)
    views = {name: torch.from_numpy(values) for name, values in tensors.items()}
    torch.save(views | {"3.weight": views["3.weight"].T.contiguous().T}, folder / "model.pt")
    experts = {f"{i}.experts.weight": numbers.standard_normal((16, 64, 101), np.float32) for i in range(4)}
    save_file(experts, folder / "mixture.safetensors")

    torch.manual_seed(0)
    large = torch.randn(192, 140_001) if driver == "mock" else torch.randn(192, 1_000_001, device="cuda")
    large = large.bfloat16().cpu()
    large.view(torch.uint8).numpy().tofile(folder / "large")
    safetensors.torch.save_file({"large": large}, folder / "large.safetensors")
    for name in ("model", "mixture", "large"):
        tensorlift.convert(folder / f"{name}.safetensors", folder / f"{name}.tlpack")
        (folder / f"{name}.tlpack").read_bytes()  # into the page cache, for zero-copy
    (folder / "converted").mkdir()
    return tensors


def exit_an_interpreter(folder, address, environment):
    line = [sys.executable, IN_PYTHON, folder, address, "exit"]
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


def interrupt_the_command(command, address, tensors):
    with command.start("load", address, "--device", "cuda", "--digest", "--json") as process:
        time.sleep(random.expovariate(10))
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode in (0, -signal.SIGINT), err
    assert process.returncode or loaded(json.loads(out)) == digests(tensors)


def environment_for(base, folder):
    return base | {
        "TENSORLIFT_CACHE": str(folder / "cache"),
        "TENSORLIFT_CACHE_SIZE": "20MiB",  # three copies of the ten
        "TENSORLIFT_TIMEOUT": str(PATIENCE),
        "PYTHONFAULTHANDLER": "1",
        "OMP_NUM_THREADS": "1",
        "MOCK_CUDA_DELAY": "50",
        "MOCK_CUDA_MEMORY": str(8 << 30),
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def soakers(build, folder, driver, environment):
    """The server, the Python process and the C process."""
    device = "cpu" if driver == "mock" else "cuda:0"
    with (
        ScriptedServer() as server,
        soaker([sys.executable, IN_PYTHON, folder, server.url, device], environment) as in_python,
        soaker([build / "tests/soak_on_gpu", folder, server.url, driver], environment) as in_c,
    ):
        content = (folder / "model.safetensors").read_bytes()
        server.files = {f"/{copy}.safetensors": content for copy in range(8)}
        server.files |= {f"/{name}": (folder / name).read_bytes() for name in ("model.tlpack", "model.pt")}
        yield server, in_python, in_c
        for each in (in_python, in_c):
            each.finish()


def run_round(seconds, neighbours, *processes):
    for each in processes:
        each.begin(f"{seconds} {neighbours}")
    for each in processes:
        each.sample()


def count_compressed_entries(folder):
    """Of the C process's namespace, in version 2 of docs/stored-formats.md."""
    paths = folder.glob(f"kv/*/{hashlib.sha256(b'c').hexdigest()[:16]}-*.kv")
    return sum(path.read_bytes()[8] == 2 for path in paths)


@pytest.mark.full
@pytest.mark.usefixtures("linux_build")
@pytest.mark.parametrize("driver", ["mock", pytest.param("real", marks=pytest.mark.gpu)])
def test_every_byte_is_right_beside_a_busy_stream_and_on_a_full_gpu(request, build, command, driver, tmp_path):
    """Python rests while the GPU is full, which PyTorch would not bear. In the end nothing is excused any more."""
    write_models(tmp_path, driver)
    base = request.getfixturevalue("mock_env") if driver == "mock" else dict(os.environ)
    environment = environment_for(base, tmp_path) | {"TENSORLIFT_THREADS": "8"}  # which pins buffers in groups
    with soakers(build, tmp_path, driver, environment) as (server, in_python, in_c):
        for number in itertools.count():  # until every path has been taken, however slow the machine
            run_round(3, "busy", in_python, in_c)
            run_round(4, "busy full", in_c)
            in_c.seen["compressed_entry"] += count_compressed_entries(tmp_path)
            print("Python", dict(in_python.done), "\nC", dict(in_c.done), dict(in_c.seen), flush=True)
            server.requests.clear()
            if number and all((*in_python.done.values(), *in_c.done.values(), *in_c.seen.values())):
                break
            assert number < (100 if driver == "mock" else 3), "a path is never taken"
        run_round(2, "", in_python, in_c)
    assert Command(command, environment).json("kv", "verify", tmp_path / "kv")["damaged_entries"] == 0


@pytest.mark.full
@pytest.mark.usefixtures("linux_build")
def test_memory_descriptors_threads_and_mappings_stay_flat(build, command, mock_env, sanitizers, tmp_path):
    tensors = write_models(tmp_path, "mock")
    environment = environment_for(mock_env, tmp_path) | {
        "TENSORLIFT_CHUNK_SIZE": "1MiB",
        "TENSORLIFT_STAGING": "8MiB",
        "PYTHONMALLOC": "malloc",  # so that the heap counts Python's objects
        "MALLOC_ARENA_MAX": "1",  # the only one that gives back all that is free
    }
    with soakers(build, tmp_path, "mock", environment) as (server, in_python, gpu):
        for number in rounds():
            for each in (in_python, gpu):
                each.begin(ROUND_SECONDS)
            exit_an_interpreter(tmp_path, server.url, environment)
            interrupt_the_command(Command(command, environment), f"{server.url}/{number % 8}.safetensors", tensors)
            for each in (in_python, gpu):
                each.sample()
            server.requests.clear()

    assert Command(command, environment).json("kv", "verify", tmp_path / "kv")["damaged_entries"] == 0
    grown = []
    for name, each in (("Python", in_python), ("C", gpu)):
        print(name, len(each.samples), "rounds", dict(each.done))
        assert all(each.done.values())
        grown += [(name, measure) for measure, allowed in ALLOWANCE.items() if each.growth(measure) > allowed]
    assert sanitizers or not grown  # they keep freed memory, and map more
