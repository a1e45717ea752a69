"""Times PyTorch's GPU allocators on a model shaped like Llama 3.2 1B, with prompts of varying length.

PyTorch fixes its allocator when it is imported, so each has a process of its own. They take turns on the GPU.
"""

import argparse
import functools
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness import Report

ALLOCATORS = {
    "native": "backend:native",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "expandable_segments": "backend:native,expandable_segments:True",
}
SHAPE: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
LENGTHS = random.Random(0).sample(range(128, 8192), 16)


def workloads(device: str) -> dict[str, Callable[[], list[int]]]:
    """Each returns the tokens that the model chose, which also waits for the GPU."""
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    # cuDNN plans anew for each length, which would be all that the first pass measures.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.set_default_dtype(torch.bfloat16)
    config = transformers.LlamaConfig(**SHAPE)
    with torch.device(device):
        model: Any = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        text = torch.randint(SHAPE["vocab_size"], (4, max(LENGTHS)))

    def prefill() -> list[int]:
        return [int(model(text[:1, :length]).logits[0, -1].argmax()) for length in LENGTHS]

    def decode() -> list[int]:
        prompts = text[:, : min(LENGTHS)]
        options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
        answers = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
        return [int(token) for token in answers[:, -1]]

    model.eval()
    model(text[:1, :16]).logits.sum().item()
    return {"prefill": prefill, "decode": decode}


def serve(settings: str, parent: Connection) -> None:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
    import torch

    cases = workloads("cuda")
    parent.send((torch.cuda.get_allocator_backend(), f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"))
    while True:
        work = cases[parent.recv()]
        began = time.perf_counter()
        tokens = work()
        parent.send(
            {
                "ms": (time.perf_counter() - began) * 1000,
                "tokens": tokens,
                "reserved": torch.cuda.max_memory_reserved(),
                "allocated": torch.cuda.max_memory_allocated(),
            }
        )


def start(settings: str) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=serve, args=(settings, theirs), daemon=True).start()
    theirs.close()
    return ours


def measure(report: Report, rounds: int) -> None:
    workers = {name: start(settings) for name, settings in ALLOCATORS.items()}
    for name, worker in workers.items():
        backend, machine = worker.recv()
        if f"backend:{backend}" not in ALLOCATORS[name]:
            sys.exit(f"asked for {ALLOCATORS[name]}, but PyTorch uses {backend}")
    print(machine)

    for case in ("prefill", "decode"):
        trials: dict[str, list[dict[str, Any]]] = {name: [] for name in workers}
        for _ in range(1 + rounds):
            for name, worker in workers.items():
                worker.send(case)
                trials[name].append(worker.recv())
        for name, (first, *later) in trials.items():
            same = all(trial["tokens"] == trials["native"][0]["tokens"] for trial in (first, *later))
            add = functools.partial(report.add, subject=name)
            add(f"first {case}", values=[first["ms"]], unit="ms")
            add(case, values=[trial["ms"] for trial in later], unit="ms", note="" if same else "OTHER TOKENS")
            if case == "prefill":
                add("peak in use", values=[later[-1]["allocated"]], unit="MiB")
                add("peak reserved", values=[later[-1]["reserved"]], unit="MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="passes after the first")
    parser.add_argument("--output", type=Path, help="a file for the figures, as JSON")
    options = parser.parse_args()
    try:
        measure(Report(options.output), max(options.rounds, 1))
    except EOFError:
        sys.exit("a worker failed; this needs a CUDA GPU, PyTorch and transformers")


if __name__ == "__main__":
    main()
