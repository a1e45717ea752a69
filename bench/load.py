"""Loads a Llama-shaped checkpoint with Tensorlift and with its peers, beside the ceiling of each case.

    python bench/load.py FOLDER [CASE...] [--device cuda:0] [--size 8e9] [--cores 2 4 16] [--repeats 5] [--json FILE]

FOLDER must be on the disk to be measured. Checkpoints are written there and left for the next run. The cases `cpu`,
`volume` and `far-volume` need no GPU.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

import checkpoints
import harness
import loaders


class Peers:
    """Tries each of the peers' settings once, and repeats the fastest of all."""

    def __init__(
        self,
        case: str,
        among: Sequence[list[loaders.Loader]],
        run: Callable[[loaders.Loader], loaders.Outcome],
        repeats: int,
    ) -> None:
        self._case, self._run, self._turns_left = case, run, repeats - 1
        self._best: list[tuple[loaders.Loader, list[loaders.Outcome]]] = []
        for candidates in among:
            tried = []
            for loader in candidates:
                try:
                    tried.append((loader, [run(loader)]))
                except harness.TrialError as error:
                    print(f"{case}: {loader.package} {loader.options} failed: {str(error).strip().splitlines()[-1]}")
            if tried:
                self._best.append(max(tried, key=lambda pair: pair[1][0].rates[0]))
        self._best.sort(key=lambda pair: -pair[1][0].rates[0])

    def settings(self) -> list[list[loaders.Loader]]:
        return [[loader] for loader, _ in self._best]

    def take_turn(self) -> None:
        if self._turns_left > 0:
            self._turns_left -= 1
            for loader, runs in self._best[:1]:
                runs.append(self._run(loader))

    def finish(self, report: harness.Report, ceiling: float | None) -> None:
        while self._turns_left > 0:
            self.take_turn()
        for loader, runs in self._best:
            note = f"{loader}; {runs[0].host_added >> 20} MiB of host memory"
            report.add(self._case, loader.package, [run.rates[0] for run in runs], ceiling=ceiling, note=note)


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def launch_times(path: Path, device: str, io: str) -> list[float]:
    """Of each launch of a tiny kernel, on a stream of its own, while another thread loads."""
    load, stream = loaders.tensorlift(io=io).prepare(io=io), torch.cuda.Stream(device)
    counter, times = torch.zeros(1, device=device).add_(1), []
    loading = threading.Thread(target=load, args=(str(path), device))
    loading.start()
    with torch.cuda.stream(stream):
        while loading.is_alive():
            began = time.perf_counter()
            counter.add_(1)
            times.append(time.perf_counter() - began)
            time.sleep(1e-4)
    return times


class Cases:
    def __init__(self, options: argparse.Namespace) -> None:
        self.folder, self.device, self.size = options.folder, options.device, options.size
        self.repeats, self.peer_repeats = options.repeats, options.peer_repeats
        self.cores, self.peer_settings = options.cores, loaders.PEERS
        self.report = harness.Report(options.json)
        self.shapes = checkpoints.llama(self.size)
        self.path = checkpoints.write(self.folder / "llama.safetensors", self.shapes)

    def pcie(self, case: str) -> float | None:
        return None if self.device == "cpu" else self.report.add(case, "link", harness.in_child(harness.pcie_rates))

    def peers(
        self,
        case: str,
        path: Path,
        *,
        cold: bool = False,
        among: Sequence[list[loaders.Loader]] = loaders.PEERS,
        device: str | None = None,
    ) -> Peers:
        def run(loader: loaders.Loader) -> loaders.Outcome:
            if cold:
                harness.drop_cache(self.path)
            return loaders.trial(loader, path, self.shapes, device or self.device)

        suited = [[each for each in peer if each.reads in ("any", "cold" if cold else "cached")] for peer in among]
        return Peers(case, suited if self.peer_repeats else [], run, self.peer_repeats)

    def from_memory(self, case: str, paths: dict[str, Path], cores: Sequence[int]) -> None:
        """A shared host's memory is faster at some times than at others, so the loaders take turns. The peers load the
        first path, with the settings that were their best in the first such case."""
        pcie = self.pcie(case)
        for count in cores:
            name = f"{case}, {count}"
            runs: dict[str, list[loaders.Outcome]] = {subject: [] for subject in paths}
            with on_cores(count):
                peers = self.peers(name, next(iter(paths.values())), among=self.peer_settings)
                self.peer_settings = peers.settings()
                for _ in range(self.repeats):
                    for subject, path in paths.items():
                        runs[subject].append(loaders.trial(loaders.tensorlift(), path, self.shapes, self.device))
                    peers.take_turn()
            for subject, found in runs.items():
                note = f"{found[0].host_added >> 20} MiB of host memory, {found[0].gpu_added >> 20} MiB of the GPU's"
                self.report.add(name, subject, [run.rates[0] for run in found], ceiling=pcie, note=note)
            peers.finish(self.report, pcie)

    def packed_path(self) -> Path:
        path = self.path.with_suffix(".tlpack")
        if not path.exists():
            subprocess.run([harness.BUILD / "tensorlift", "convert", self.path, path], check=True)
        return path

    def cached(self) -> None:
        """As Tensorlift's own cold load leaves the page cache. It also has the driver compile the kernels."""
        paths = {"tensorlift": self.path, "tensorlift, .tlpack": self.packed_path()}
        for path in paths.values():
            harness.drop_cache(path)
            loaders.trial(loaders.tensorlift(), path, self.shapes, self.device)
        self.from_memory("cached", paths, self.cores)

    def small_pages(self) -> None:
        harness.drop_cache(self.path)
        harness.read_rate(self.path, 16, 4 * harness.MIB, direct=False, advice=os.POSIX_FADV_RANDOM)
        self.from_memory("small pages", {"tensorlift": self.path}, self.cores[:1])

    def tmpfs(self) -> None:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            self.from_memory("tmpfs", {"tensorlift": Path(shutil.copy(self.path, folder))}, self.cores)

    def launches(self) -> None:
        """How long a cached load on 4 cores holds up another thread."""
        for io in ("auto", "buffered"):
            with on_cores(4):
                times = harness.in_child(launch_times, self.path, self.device, io)
            self.report.add("launches", f"io={io}", [1e3 * each for each in times], unit="ms")

    def large(self) -> None:
        """Host memory must not grow with the model."""
        shapes = checkpoints.llama(self.size * 30 / 8)
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            path = checkpoints.write(Path(folder) / "large.safetensors", shapes)
            runs = [loaders.trial(loaders.tensorlift(), path, shapes, self.device) for _ in range(3)]
        self.report.add("large", "tensorlift", [run.rates[0] for run in runs], ceiling=self.pcie("large"))
        self.report.add("large", "host memory added", [run.host_added for run in runs], unit="MiB")
        self.report.add("large", "GPU memory added", [run.gpu_added for run in runs], unit="MiB")

    def many(self) -> None:
        """The same bytes as 30,000 tensors, from C."""
        elements = math.ceil(checkpoints.bytes_in(self.shapes) / 2 / 30_000)
        path = checkpoints.write(self.folder / "many.safetensors", {f"t.{i}": (elements,) for i in range(30_000)})
        harness.warm(path)
        command = [harness.BUILD / "bench" / "many", path, self.device, str(2 * self.repeats)]
        rates = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        self.report.add("many", "tensorlift", rates, ceiling=self.pcie("many"))

    def gguf(self) -> None:
        path = checkpoints.write(self.folder / "llama.gguf", self.shapes)
        harness.warm(path)
        harness.warm(self.path)
        rates: dict[Path, list[float]] = {self.path: [], path: []}
        for _ in range(self.repeats):
            for file, found in rates.items():
                found += loaders.trial(loaders.tensorlift(), file, self.shapes, self.device).rates
        same = self.report.add("gguf", "as safetensors", rates[self.path])
        self.report.add("gguf", "as GGUF", rates[path], ceiling=same)

    def convert(self) -> None:
        """An F32 file to BF16 tensors, counted in the file's bytes."""
        shapes = checkpoints.llama(self.size, torch.float32)
        path = checkpoints.write(self.folder / "f32.safetensors", shapes, torch.float32)
        harness.warm(path)
        pcie, loader = self.pcie("convert"), loaders.tensorlift(dtype=torch.bfloat16)
        runs = [
            loaders.trial(loader, path, shapes, self.device, stored=torch.float32, loads=2) for _ in range(self.repeats)
        ]
        self.report.add("convert", "tensorlift", [run.rates[0] for run in runs], ceiling=pcie)
        self.report.add("convert", "tensorlift, later", [run.rates[1] for run in runs], ceiling=pcie)

    def cold(self) -> None:
        """A disk's rate drifts, so the ceiling and the loads take turns."""

        def load(path: Path) -> float:
            harness.drop_cache(path)
            return loaders.trial(loaders.tensorlift(), path, self.shapes, self.device).rates[0]

        bare, plain, packed = [], [], []
        for _ in range(min(self.repeats, 3)):
            harness.drop_cache(self.path)
            bare.append(harness.read_rate(self.path, 16, 4 * harness.MIB, direct=True))
            plain.append(load(self.path))
            packed.append(load(self.packed_path()))
        best = self.report.add("cold", "direct reads", bare, note="16 threads of 4 MiB")
        self.report.add("cold", "tensorlift", plain, ceiling=best)
        self.report.add("cold", "tensorlift, .tlpack", packed, ceiling=best)
        self.peers("cold", self.path, cold=True, among=[peer[:1] for peer in loaders.PEERS]).finish(self.report, best)

    def cpu(self) -> None:
        """On 2 CPU cores. The peer's tensors are copied out of its mapping."""
        threads = torch.get_num_threads()
        torch.set_num_threads(2)
        harness.warm(self.path)
        with on_cores(2):
            runs = [loaders.trial(loaders.tensorlift(), self.path, self.shapes, "cpu") for _ in range(self.repeats)]
            ours = self.report.add("cpu", "tensorlift", [run.rates[0] for run in runs])
            self.peers("cpu", self.path, among=loaders.PEERS[:1], device="cpu").finish(self.report, ours)
        torch.set_num_threads(threads)

    def on_volume(
        self, case: str, round_trip_ms: float, stream_mb: float, link_mb: float, max_background: int = 0
    ) -> None:
        harness.warm(self.path)
        bare, rates = [], []
        with harness.volume(self.folder, round_trip_ms, stream_mb, link_mb, max_background) as point:
            for _ in range(self.repeats):
                rates += loaders.trial(loaders.tensorlift(), point / self.path.name, self.shapes, self.device).rates
            bare.append(harness.read_rate(point / self.path.name, 64, harness.MIB, direct=True))
        self.report.add(case, "direct reads", bare, ceiling=link_mb * 1e6, note="64 threads of 1 MiB")
        self.report.add(case, "tensorlift", rates, ceiling=link_mb * 1e6)

    def volume(self) -> None:
        self.on_volume("volume", 2, 200, 1000)
        usable = [peer for peer in loaders.PEERS if self.device != "cpu" or peer[0].package != "instanttensor"]
        suited = [[loader for loader in peer if loader.reads == "any"] for peer in usable]
        with harness.volume(self.folder, 2, 200, 1000) as point:
            self.peers("volume", point / self.path.name, among=suited).finish(self.report, 1e9)

    def packed_volume(self) -> None:
        path = self.packed_path()
        harness.warm(path)
        with harness.volume(self.folder, 2, 200, 1000) as point:
            runs = [loaders.trial(loaders.tensorlift(), point / path.name, self.shapes, self.device) for _ in range(2)]
        self.report.add("volume", "tensorlift, .tlpack", [run.rates[0] for run in runs], ceiling=1e9)

    def far_volume(self) -> None:
        """With FUSE's default limit on parallel reads, which no reader can exceed, and then without it."""
        self.on_volume("far-volume", 20, 50, 500)
        self.on_volume("far, lifted", 20, 50, 500, max_background=64)


def main() -> None:
    usual = ["cached", "launches", "many", "gguf", "convert", "cpu", "small-pages", "tmpfs", "large", "cold"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "cases", nargs="*", default=usual, help=", ".join([*usual, "volume", "packed-volume", "far-volume"])
    )
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--size", type=float, default=8e9)
    parser.add_argument("--cores", type=int, nargs="+", default=[2, 4, 16], help="for loads from RAM")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peer-repeats", type=int, default=3, help="0 leaves the peers out")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    cases = Cases(options)
    for name in options.cases:
        getattr(cases, name.replace("-", "_"))()


if __name__ == "__main__":
    main()
