"""Dequantising one of Wan 14B's feed-forward matrices to bfloat16, beside diffusers' copy of ComfyUI-GGUF's code.

    python bench/expand.py [--device cuda] [--rows 13824]

The peer works in float16, its default and its fastest, so its values are checked only for being close.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import torch
from diffusers.quantizers.gguf.utils import dequantize_functions

import harness
from tensorlift._io.transforms import dequantize, torch_forms

COLUMNS = 5120
TYPES = [kind.name for kind in gguf.quants._type_traits if kind.name != "BF16"]


def milliseconds(expand: Callable[[], torch.Tensor], repeats: int) -> list[float]:
    """Each figure is the mean of ten calls in a row, as a block makes them."""
    figures = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        for _ in range(10):
            result = expand()
        result.view(-1)[0].item()
        figures.append(100 * (time.perf_counter() - began))
    return figures[1:]


def peer(data: torch.Tensor, kind: gguf.GGMLQuantizationType) -> torch.Tensor:
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    return dequantize_functions[kind](data.view(-1, size), elements, size).view(-1, COLUMNS).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, default=13824)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a file for the results, as JSON")
    options = parser.parse_args()

    torch_forms.UNPACKERS.clear()  # so that the first call waits for its kernel
    report = harness.Report(options.output)
    for name in TYPES:
        kind = gguf.GGMLQuantizationType[name]
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        # Bytes below 48 make every scale finite and small.
        data = torch.randint(48, (options.rows, COLUMNS // elements * size), dtype=torch.uint8, device=options.device)
        ours = functools.partial(dequantize.from_blocks, data, name, (options.rows, COLUMNS), torch.bfloat16)
        expected = torch.from_numpy(gguf.quants.dequantize(data[-8:].cpu().numpy(), kind)).bfloat16()
        assert torch.equal(ours()[-8:].cpu(), expected), name
        theirs = None
        if kind in dequantize_functions:
            assert (peer(data, kind)[-8:].cpu() - expected).abs().max() <= expected.abs().max() / 50, name
            figures = milliseconds(functools.partial(peer, data, kind), options.repeats)
            theirs = report.add(name, "diffusers", figures, unit="ms")
        report.add(name, "tensorlift", milliseconds(ours, options.repeats), unit="ms", ceiling=theirs)


if __name__ == "__main__":
    main()
