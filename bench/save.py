"""Saves a Llama-shaped checkpoint, synced, beside the disk's best direct-write rate and the safetensors package.

    python bench/save.py FOLDER [--device cuda:0] [--size 8e9] [--repeats 2] [--json FILE]

FOLDER must be on the disk to be measured. Nothing is left there. It takes about a minute on a disk of 1.1 GB/s.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.torch
import torch

import checkpoints
import harness
import tensorlift

Tensors = dict[str, torch.Tensor]


def with_safetensors(tensors: Tensors, path: Path) -> None:
    safetensors.torch.save_file(tensors, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def trial(
    save: Callable[[Tensors, Path], None], path: Path, shapes: checkpoints.Shapes, device: str, check: bool
) -> tuple[float, int]:
    """The rate of a process's first save, and the host memory that it added."""
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device).normal_() for name, shape in shapes.items()
    }
    next(iter(tensors.values())).flatten()[:1].cpu()  # waits for the GPU
    host, began = harness.HostMemory(), time.perf_counter()
    save(tensors, path)
    seconds, added = time.perf_counter() - began, host.added()
    if check:
        harness.warm(path)
        found = safetensors.torch.load_file(path, device)
        if found.keys() != tensors.keys() or not all(torch.equal(found[name], tensors[name]) for name in tensors):
            raise AssertionError("the file has wrong bytes")
    return checkpoints.bytes_in(shapes) / seconds, added


def measure(options: argparse.Namespace, path: Path) -> None:
    shapes = checkpoints.llama(options.size)
    size = checkpoints.bytes_in(shapes)

    def run(save: Callable[[Tensors, Path], None], check: bool) -> tuple[float, int]:
        outcome = harness.in_child(trial, save, path, shapes, options.device, check)
        harness.discard(path)
        return outcome

    tries = {
        (threads, mib): harness.write_rate(path, size // 8, threads, mib << 20)
        for threads, mib in harness.WRITE_SETTINGS
    }
    threads, mib = max(tries, key=tries.__getitem__)
    bare, ours = [], []
    for number in range(options.repeats):  # a disk's rate drifts, so they take turns
        bare.append(harness.write_rate(path, size // 2, threads, mib << 20))
        ours.append(run(tensorlift.save, check=number == 0))

    report = harness.Report(options.json)
    ceiling = report.add("save", "direct writes", bare, note=f"{threads} threads, {mib} MiB each")
    report.add("save", "tensorlift", [rate for rate, _ in ours], ceiling=ceiling)
    report.add("save", "host memory added", [added for _, added in ours], unit="MiB")
    rate, added = run(with_safetensors, check=False)
    note = f"{safetensors.__version__} with a sync; {added >> 20} MiB of host memory"
    report.add("save", "safetensors", [rate], ceiling=ceiling, note=note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--size", type=float, default=8e9)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        measure(options, Path(folder) / "model.safetensors")


if __name__ == "__main__":
    main()
