"""Unchanged programs that load a PyTorch checkpoint from a network volume, with and without `patch()`.

    python bench/torch_load.py FOLDER [--device cuda:0] [--size 2e9] [--link 1000] [--repeats 3] [--json FILE]

A model is saved in FOLDER and removed afterwards. The volume is simulated: 2 ms a round trip, 200 MB/s a stream, and
--link MB/s in all. Each trial is a new process, and ends when every page of every weight is on the device.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import harness
import tensorlift

State = dict[str, torch.Tensor]


def save(folder: Path, size: float) -> dict[str, int]:
    width = 1024
    layers = max(1, round(size / (32 * width * width)))
    config = LlamaConfig(
        vocab_size=1024, hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers, dtype="float16"
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in LlamaForCausalLM(config).state_dict().items()}
    noise = torch.randn(5 * width * width).half()
    state = {
        name: noise[start:][: shape.numel()].view(shape).clone() for start, (name, shape) in enumerate(shapes.items())
    }
    torch.save(state, folder / "pytorch_model.bin")
    torch.save(state, folder / "older.ckpt", _use_new_zipfile_serialization=False)
    return checksums(state)


def checksums(state: State) -> dict[str, int]:
    return {name: int(each.view(torch.int16).sum()) for name, each in state.items()}


def trial(load: Callable[[], State], device: str, is_patched: bool, expected: dict[str, int]) -> float:
    torch.zeros(1, device=device)
    if is_patched:
        tensorlift.patch()
    started = time.perf_counter()
    state = load()
    float(sum(each.view(-1)[::2048].sum() for each in state.values()))  # a mapping has read nothing yet
    seconds = time.perf_counter() - started
    assert checksums(state) == expected
    return sum(each.nbytes for each in state.values()) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--size", type=float, default=2e9)
    parser.add_argument("--link", type=float, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    report, device = harness.Report(options.json), options.device
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        (local := Path(name, "model")).mkdir()
        expected = harness.in_child(save, local, options.size)
        with harness.volume(local, link_mb=options.link) as remote:
            cases: dict[str, Callable[[], State]] = {
                "torch.load": lambda: torch.load(remote / "pytorch_model.bin", device),
                "older form": lambda: torch.load(remote / "older.ckpt", device, weights_only=False),
                "transformers": lambda: LlamaForCausalLM.from_pretrained(remote, device_map=device).state_dict(),
                "local file": lambda: torch.load(local / "pytorch_model.bin", device),
            }
            cached = {"TENSORLIFT_CACHE": os.path.join(name, "cache")}
            for case, load in cases.items():
                ceiling = None if case == "local file" else options.link * 1e6
                runs = [
                    ("stock", False, None, 1 if ceiling else options.repeats),
                    ("patched", True, None, options.repeats),
                ]
                if case == "torch.load":
                    runs += [("filling the cache", True, cached, 1), ("from the cache", True, cached, options.repeats)]
                for subject, is_patched, env, repeats in runs:
                    rates = [
                        harness.in_child(trial, load, device, is_patched, expected, env=env) for _ in range(repeats)
                    ]
                    report.add(case, subject, rates, ceiling=ceiling)


if __name__ == "__main__":
    main()
