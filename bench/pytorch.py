"""Loads a Llama-shaped PyTorch checkpoint, beside the same weights as safetensors and beside torch.load.

    python bench/pytorch.py FOLDER [cached] [volume] [--device cuda:0] [--size 8e9] [--repeats 5] [--json FILE]

Checkpoints are written in FOLDER and left for the next run. `volume` loads a Lightning-style .ckpt from the simulated
2 ms volume, and needs no GPU.
"""

import argparse
import os
from pathlib import Path

import torch
from safetensors.torch import load_file

import checkpoints
import harness
import loaders


def _torch_load(mmap: bool, then_move: bool = False) -> loaders.Load:
    def load(path: str, device: str) -> loaders.Tensors:
        content = torch.load(path, "cpu" if then_move else device, mmap=mmap, weights_only=True)
        copy = mmap and device == "cpu"  # a mapping has read nothing yet
        return {name: each.to(device, copy=copy) for name, each in content.get("state_dict", content).items()}

    return load


def _unwrapping() -> loaders.Load:
    import tensorlift

    return lambda path, device: tensorlift.load(path, device, rename={"state_dict": ""})


TORCH = [
    loaders.Loader("torch", _torch_load, options)
    for options in ({"mmap": False}, {"mmap": True}, {"mmap": True, "then_move": True})
]


def _save(source: Path, path: Path) -> None:
    tensors = load_file(source)
    torch.save({"global_step": 1, "state_dict": tensors} if path.suffix == ".ckpt" else tensors, path)


class Cases:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.report = options, harness.Report(options.json)
        self.shapes = checkpoints.llama(options.size)
        self.safetensors = checkpoints.write(options.folder / "llama.safetensors", self.shapes)

    def saved(self, suffix: str) -> Path:
        path = self.safetensors.with_suffix(suffix)
        if not path.exists() or not 0 < path.stat().st_size - checkpoints.bytes_in(self.shapes) < harness.MIB:
            harness.in_child(_save, self.safetensors, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())  # writing back would slow the trials
        harness.warm(path)
        return path

    def rate(self, loader: loaders.Loader, path: Path) -> float:
        return loaders.trial(loader, path, self.shapes, self.options.device).rates[0]

    def best_of_torch(self, case: str, path: Path, ceiling: float | None = None) -> float:
        tried = [(self.rate(loader, path), loader) for loader in TORCH]
        first, best = max(tried, key=lambda pair: pair[0])
        rates = [first, *(self.rate(best, path) for _ in range(min(self.options.repeats, 3) - 1))]
        return self.report.add(case, "torch.load", rates, ceiling=ceiling, note=str(best))

    def cached(self) -> None:
        path = self.saved(".bin")
        harness.warm(self.safetensors)
        rates: dict[Path, list[float]] = {self.safetensors: [], path: []}
        for _ in range(self.options.repeats):
            for file, found in rates.items():
                found.append(self.rate(loaders.tensorlift(), file))
        same = self.report.add("cached", "as safetensors", rates[self.safetensors])
        ours = self.report.add("cached", "as .bin", rates[path], ceiling=same)
        self.report.add("cached", "against torch.load", [ours / self.best_of_torch("cached", path)], unit="x")

    def volume(self) -> None:
        name, rate = self.saved(".ckpt").name, 1e9
        with harness.volume(self.options.folder, 2, 200, rate / 1e6) as point:
            ours, same = [], []
            for _ in range(self.options.repeats):
                ours.append(self.rate(loaders.Loader("tensorlift", _unwrapping), point / name))
                same.append(self.rate(loaders.tensorlift(), point / self.safetensors.name))
            self.report.add("volume", "as safetensors", same, ceiling=rate)
            self.report.add("volume", "as .ckpt", ours, ceiling=rate)
            self.report.add("volume", "torch.load", [self.rate(TORCH[0], point / name)], ceiling=rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=["cached"], help="cached, volume")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--size", type=float, default=8e9)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    cases = Cases(options)
    for name in options.cases:
        getattr(cases, name)()


if __name__ == "__main__":
    main()
