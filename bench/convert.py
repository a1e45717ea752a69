"""Converts a checkpoint with a cast, beside the disk's best direct-write rate. It needs NumPy, and no GPU.

    python bench/convert.py FOLDER [--size 8e9] [--repeats 2] [--cold] [--json FILE]

The source is `size` bytes of F32 in the page cache, or with --cold on the disk, and the result is BF16. Rates are of
the bytes written, over the command's whole life. FOLDER must be on the disk to be measured. Nothing is left there.
"""

import argparse
import json
import math
import os
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import numpy.typing as npt

import harness

# Llama 3 8B's embedding, which is larger than the memory bound, and one of its layers.
EMBEDDING = (128256, 4096)
LAYER = [(4096,), (4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
POOL = 4_000_037  # values, which repeat; a prime, so that a misplaced part shows


def shapes_of(size: float) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"embed": (min(EMBEDDING[0], int(size / 16 / EMBEDDING[1])), EMBEDDING[1])}
    while 4 * sum(map(math.prod, shapes.values())) < size:
        shapes[f"layers.{len(shapes):04}"] = LAYER[len(shapes) % len(LAYER)]
    return shapes


def write_source(path: Path, shapes: dict[str, tuple[int, ...]], pool: npt.NDArray[np.float32]) -> int:
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [end, end := end + 4 * math.prod(shape)]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for at in range(0, end // 4, POOL):
            file.write(pool[: end // 4 - at].data)
        os.fsync(file.fileno())
    return end


def check(path: Path, count: int, pool: npt.NDArray[np.float32]) -> None:
    """The names sort in the source's order, so the result repeats the pool too, rounded to nearest even."""
    bits = pool.view(np.uint32)
    expected = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()
    with path.open("rb") as file:
        file.seek(8 + struct.unpack("<Q", file.read(8))[0])
        if not all(file.read(2 * POOL) == expected[: 2 * (count - at)] for at in range(0, count, POOL)):
            raise AssertionError("the file has wrong bytes")


def convert(source: Path, result: Path) -> tuple[float, int]:
    """The command's seconds and peak resident memory. Sampled, since wait4 would count what this process held."""
    began, peak = time.perf_counter(), 0
    line: list[str | Path] = [harness.BUILD / "tensorlift", "convert", source, result, "--dtype", "BF16"]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            fields = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")
            peak = int(fields[1].split()[0]) << 10 if len(fields) > 1 else peak
            time.sleep(0.002)
    if process.returncode:
        raise harness.TrialError("the conversion failed")
    return time.perf_counter() - began, peak


def measure(options: argparse.Namespace, folder: Path) -> None:
    source, result = folder / "source.safetensors", folder / "result.safetensors"
    pool = np.random.default_rng(0).standard_normal(POOL, dtype=np.float32)
    size = write_source(source, shapes_of(options.size), pool) // 2
    tries = {pair: harness.write_rate(result, size // 4, pair[0], pair[1] << 20) for pair in harness.WRITE_SETTINGS}
    threads, mib = max(tries, key=tries.__getitem__)
    bare, ours = [], []
    for number in range(options.repeats):  # a disk's rate drifts, so they take turns
        bare.append(harness.write_rate(result, size, threads, mib << 20))
        (harness.drop_cache if options.cold else harness.warm)(source)
        ours.append(convert(source, result))
        if number == options.repeats - 1:
            check(result, size // 2, pool)
        harness.discard(result)

    report, case = harness.Report(options.json), "convert, cold" if options.cold else "convert"
    ceiling = report.add(case, "direct writes", bare, note=f"{threads} threads, {mib} MiB each")
    report.add(case, "tensorlift", [size / seconds for seconds, _ in ours], ceiling=ceiling)
    report.add(case, "peak resident memory", [peak for _, peak in ours], unit="MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=float, default=8e9)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        measure(options, Path(folder))


if __name__ == "__main__":
    main()
