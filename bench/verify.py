"""`tensorlift verify` beside sha256sum and OpenSSL, from the page cache: one file, and the same bytes as shards.

python bench/verify.py FOLDER [--size 8e9] [--shards 4] [--repeats 3] [--json FILE]
"""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import checkpoints
import harness


def write(folder: Path, shapes: checkpoints.Shapes, count: int) -> list[Path]:
    by_size = sorted(shapes, key=lambda name: checkpoints.bytes_in({name: shapes[name]}))
    owners = {name: f"{i % count}.safetensors" for i, name in enumerate(by_size)}
    files = [
        checkpoints.write(folder / file, {name: shapes[name] for name in shapes if owners[name] == file})
        for file in sorted(set(owners.values()))
    ]
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": owners}))
    return files


def timed(line: Sequence[str | Path]) -> tuple[float, float]:
    """Seconds, and CPU seconds."""
    began = time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise harness.TrialError(f"{line} failed")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime


def measure(case: str, files: list[Path], repeats: int, report: harness.Report) -> None:
    folder, size = files[0].parent, sum(file.stat().st_size for file in files)
    verify = [harness.BUILD / "tensorlift", "verify", folder]
    sums = subprocess.check_output(["sha256sum", *(file.name for file in files)], cwd=folder)
    lines = {"openssl sha256": ["openssl", "sha256", *files], "sha256sum": ["sha256sum", *files]}
    lines |= {"verify": verify, "verify, with no hash": verify}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in lines}
    for _ in range(repeats):
        for name, line in lines.items():
            (folder / "SHA256SUMS").write_bytes(sums if name == "verify" else b"")
            times[name].append(timed(line))
    ceiling = None
    for name, trials in times.items():
        note = f"{size / min(cpu for _, cpu in trials) / 1e9:.2f} GB per CPU second"
        median = report.add(case, name, [size / seconds for seconds, _ in trials], ceiling=ceiling, note=note)
        ceiling = ceiling or median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=float, default=8e9)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    report, shapes = harness.Report(options.json), checkpoints.llama(options.size)
    for count in (1, options.shards):
        measure(f"{count} file(s)", write(options.folder / f"verify-{count}", shapes, count), options.repeats, report)


if __name__ == "__main__":
    main()
