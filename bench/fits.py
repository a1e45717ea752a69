"""Decoding one sequence with a streamed model that fits its budget, in turns with the same model loaded whole.

    python bench/fits.py [--device cpu] [--cases dense merged listed Q8_0 Q4_0] [--width 1024]

The models have Qwen3's layers, random weights and 0.3 GB or so in BF16. They are narrow, with experts of 1.5 MB, so
that the cost of a call shows as much as it can; `--width 2048` is closer to real ones. Listed experts are called one by
one, as in transformers 4. The budget is the default one. Every token's logits are compared bit for bit.
"""

import argparse
import inspect
import statistics
import struct
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import harness
import tensorlift

DTYPE = torch.bfloat16
CASES = ["dense", "merged", "listed", "Q8_0", "Q4_0"]
GGML_TYPES = {"BF16": 30, "Q8_0": 8, "Q4_0": 2}
EXPERTS, PICKS, TOKENS = 32, 8, 4
WARM_UP = 34  # tokens; past the checksums of the first uses


class Listed(torch.nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        kind = transformers.models.qwen3.modeling_qwen3.Qwen3MLP
        self.gate = torch.nn.Linear(config.hidden_size, EXPERTS, bias=False)
        self.experts = torch.nn.ModuleList(kind(config) for _ in range(EXPERTS))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        flat = hidden.flatten(0, 1)
        weights, chosen = self.gate(flat).softmax(-1).topk(PICKS)
        result = torch.zeros_like(flat)
        for number in chosen.unique().tolist():
            tokens, places = torch.where(chosen == number)
            result.index_add_(0, tokens, self.experts[number](flat[tokens]) * weights[tokens, places, None])
        return result.view_as(hidden)


def build(case: str, width: int, device: torch.device) -> Any:
    has_experts = case in ("merged", "listed")
    sizes = {"vocab_size": 8 * width, "hidden_size": width, "head_dim": width // 8, "num_attention_heads": 8}
    sizes |= {"num_key_value_heads": 4, "num_hidden_layers": 6 if has_experts else 12}
    sizes |= {"intermediate_size": width // 4 if has_experts else 3 * width}
    if case == "merged":
        sizes |= {"moe_intermediate_size": width // 4, "num_experts": EXPERTS, "num_experts_per_tok": PICKS}
    config = transformers.AutoConfig.for_model("qwen3_moe" if case == "merged" else "qwen3", **sizes)
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
        for layer in model.model.layers if case == "listed" else ():
            layer.mlp = Listed(config).to(DTYPE)
    return model.eval()


def quantised(weight: torch.Tensor, kind: str) -> torch.Tensor:
    """Random blocks, whose values the weight is given."""
    count, device = weight.numel() // 32, weight.device
    data = torch.randint(256, (count, 32 if kind == "Q8_0" else 16), dtype=torch.uint8, device=device)
    numbers = data.view(torch.int8).float() if kind == "Q8_0" else torch.cat((data & 15, data >> 4), 1).float() - 8
    scales = (torch.rand(count, 1, device=device) / (2000 if kind == "Q8_0" else 125)).half()
    weight.copy_((numbers * scales.float()).view_as(weight))
    return torch.cat((scales.view(torch.uint8), data), 1)


def write_gguf(path: Path, tensors: dict[str, torch.Tensor], kind: str) -> None:
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), 0), bytearray()
    for name, tensor in tensors.items():
        code = GGML_TYPES[kind if tensor.ndim == 2 else "BF16"]
        header += struct.pack("<Q", len(name)) + name.encode()
        header += struct.pack(f"<I{tensor.ndim}QIQ", tensor.ndim, *reversed(tensor.shape), code, len(data))
        data += (quantised(tensor, kind) if tensor.ndim == 2 else tensor.view(torch.uint8)).cpu().numpy().tobytes()
    path.write_bytes(header + bytes(-len(header) % 32) + data)


def decode(model: Any, tokens: range) -> tuple[list[float], list[torch.Tensor]]:
    """With a KV cache, and a wait for each token's logits, as sampling has."""
    seconds, logits, cache = [], [], transformers.DynamicCache(config=model.config)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for number in tokens:
        token, began = torch.tensor([[number % 1000]], device=model.device), time.perf_counter()
        logits.append(model(token, use_cache=True, **{name: cache}).logits.cpu())
        seconds.append(time.perf_counter() - began)
    return seconds, logits


def compare(case: str, folder: Path, options: argparse.Namespace, report: harness.Report) -> None:
    resident = build(case, options.width, options.device)
    if case in GGML_TYPES:
        write_gguf(path := folder / "model.gguf", resident.state_dict(), case)
    else:
        tensorlift.save(resident.state_dict(), path := folder / "model.safetensors")
    streamed = tensorlift.stream(build(case, options.width, options.device), path, device=options.device)
    times: dict[Any, list[float]] = {resident: [], streamed: []}
    is_same = True
    for model in times:
        decode(model, range(WARM_UP))
    for turn in range(options.turns):  # since the difference is less than a machine's drift
        tokens = range(turn * TOKENS, (turn + 1) * TOKENS)
        runs = {model: decode(model, tokens) for model in list(times)[:: -1 if turn % 2 else 1]}
        for model, (seconds, logits) in runs.items():
            assert all(each.isfinite().all() for each in logits), "the logits are not finite"
            times[model].append(1e3 * statistics.mean(seconds))
        is_same &= all(map(torch.equal, runs[resident][1], runs[streamed][1]))
    ceiling = report.add(case, "resident", times[resident], unit="ms")
    paired = statistics.median(ours / theirs for ours, theirs in zip(times[streamed], times[resident], strict=True))
    streamer = tensorlift.Streamer.of(streamed)
    memory = streamer.stats()["used"]["vram"] / sum(each.nbytes for each in resident.parameters())
    note = f"{paired:.3f} turn by turn, {min(times[streamed]) / min(times[resident]):.3f} of the best time; "
    note += f"{memory:.2f} of the memory; {'bit-identical' if is_same else 'OUTPUT DIFFERS'}"
    report.add(case, "Tensorlift", times[streamed], ceiling=ceiling, unit="ms", note=note)
    streamer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    report = harness.Report(options.output)
    for case in options.cases:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            compare(case, Path(folder), options, report)


if __name__ == "__main__":
    main()
